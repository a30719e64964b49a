"""Tuning parameters that depend on the hardware or on the size of the data."""

from bayescate.runtime.context import get_device
from bayescate.runtime.resources import get_cpu_limit


def get_thread_count() -> int:
    """Return the number of host cores that this process may use."""
    return get_cpu_limit()


def get_numpy_thread_count(num_rows: int) -> int:
    """Return the threads for NumPy passes over `num_rows` rows.

    Operations on short arrays contend for the interpreter, and each thread copies long ones.
    """
    return 1 if num_rows <= 2048 else min(get_thread_count(), max(2**19 // num_rows, 1))


def get_compiler_options() -> dict[str, int | str]:
    """Return the XLA options for a top-level `jit` on the current device."""
    options: dict[str, int | str] = {
        # The lower optimisation level both compiles and runs faster.
        "xla_backend_optimization_level": 1,
        "xla_cpu_prefer_vector_width": 512,
        # Kernels run for microseconds, so the cost of parallelising one exceeds the saving.
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        # This schedule has little concurrency, so XLA compiles whole loops as one kernel.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    return options if get_device().platform == "cpu" else {}


def get_matmul_precision() -> str:
    """Return the `precision` for full float32 matrix products on the current device.

    A GPU's default is TF32. A CPU's is full precision, and requesting it can disable vectorisation.
    """
    return "default" if get_device().platform == "cpu" else "highest"


def get_default_max_bins(num_rows: int, num_features: int) -> int:
    """Return the largest bin count at which scoring the bins costs less than filling them."""
    if num_rows > 16_384 or num_features <= 2:
        return 256
    return 128 if num_rows > 2_048 or num_features <= 5 else 64


def get_padded_rows(num_rows: int) -> int:
    """Round `num_rows` up to one of a few sizes, so that similar data sets share a program."""
    power_of_two = 1 << (max(num_rows - 1, 1).bit_length() - 1)
    step = max(128, power_of_two // (4 if power_of_two < 8192 else 8))
    return -(-num_rows // step) * step


def get_block_rows(num_rows: int, max_rows: int = 8192) -> int:
    """Return a divisor of `num_rows` such that a block of that many rows fits a CPU's cache."""
    num_blocks = -(-num_rows // max_rows)
    while num_rows % num_blocks:
        num_blocks += 1
    return num_rows // num_blocks


def get_mcmc_max_leaves(num_rows: int, num_trees: int) -> int:
    """Return a tree's leaf capacity under MCMC, where every step scans the whole node pool."""
    return min(max(32, 1 << (get_padded_rows(num_rows) // (8 * num_trees)).bit_length()), 128)


def get_default_max_leaves(num_rows: int, rows_per_leaf: int = 32) -> int:
    """Return a tree's leaf capacity: several times the size of a forest's largest tree."""
    return min(max(128, 1 << ((get_padded_rows(num_rows) - 1) // rows_per_leaf).bit_length()), 8192)


def get_weight_chunk_rows(num_rows: int, num_fitted: int) -> int:
    """Return the chunk size for forest weights. Each chunk routes the training rows again."""
    return min(128 if num_rows <= 256 else 1024, max(32, (1 << 22) // num_fitted))

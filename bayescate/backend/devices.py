"""Device selection, and checks of the available device memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from bayescate.errors import InputError
from bayescate.runtime.context import BACKEND_OVERRIDE, get_device

# The remainder covers fragmentation, and the small computations of other threads.
_USABLE_FRACTION = 0.85


def list_devices() -> list[jax.Device]:
    """Return the device given to `jax.default_device`, or else all local ones of its platform."""
    device = jax.config.jax_default_device
    return [device] if isinstance(device, jax.Device) else jax.local_devices(backend=device)


@contextmanager
def use_host() -> Iterator[None]:
    """Compute on the host's CPU with its own backend, unless JAX was started without a CPU."""
    device = get_device()
    if device.platform != "cpu":
        with suppress(RuntimeError):
            device = jax.local_devices(backend="cpu")[0]
    with jax.default_device(device), BACKEND_OVERRIDE(None):
        yield


def get_free_bytes() -> float:
    """Return the bytes that a computation may allocate on the default device.

    A CPU reports no limit, and gives infinity: `data.memory` checks the host's memory.
    """
    statistics = get_device().memory_stats() or {}
    if "bytes_limit" not in statistics:
        return math.inf
    return _USABLE_FRACTION * (statistics["bytes_limit"] - statistics["bytes_in_use"])


def require_device_memory(num_bytes: float, request: str, remedy: str) -> None:
    """Raise `InputError` if `request` needs more than the default device's free memory."""
    if num_bytes > (free_bytes := get_free_bytes()):
        raise create_memory_error(num_bytes, free_bytes, request, remedy)


def create_memory_error(
    num_bytes: float, free_bytes: float, request: str, remedy: str
) -> InputError:
    return InputError(
        f"{request} would take {num_bytes / 1e9:,.3g} GB of memory on {get_device()}, which has "
        f"{free_bytes / 1e9:,.3g} GB available. {remedy}"
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is XLA's report of a failed allocation. Its type varies with the call."""
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


@contextmanager
def translate_memory_errors(request: str, remedy: str) -> Iterator[None]:
    """Convert an out-of-memory error that no estimate predicted into an `InputError`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"{request} ran out of memory on {get_device()}. {remedy}") from error


def choose_batch_size(
    count: int, estimated_bytes: float, measure_bytes: Callable[[int], float], free_bytes: float
) -> int:
    """Return the batch size that divides `count` items into the fewest batches that fit, or 0.

    Parameters
    ----------
    estimated_bytes
        The estimate for one item. If it is not too low, only one size is measured.
    measure_bytes
        Compiles for a batch size, and returns the memory that the program needs.
    """
    max_size = max(int(min(free_bytes / estimated_bytes, count)), 1)
    while True:
        batch_size = math.ceil(count / math.ceil(count / max_size))
        try:
            num_bytes = measure_bytes(batch_size)
        except Exception as error:
            # The compiler allocates buffers on the device to tune its kernels.
            if not is_out_of_memory(error):
                raise
            max_size = batch_size // 2
        else:
            if num_bytes <= free_bytes:
                return batch_size
            max_size = int(batch_size * free_bytes / num_bytes)
        if batch_size == 1:
            return 0
        max_size = max(max_size, 1)


def count_bytes(arrays: Any) -> int:
    """Return the total size of a pytree of arrays, scalars or shapes."""
    types = map(jax.typeof, jax.tree.leaves(arrays))
    return sum(each.size * each.dtype.itemsize for each in types)

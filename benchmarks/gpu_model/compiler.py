"""Compile for an H100 with XLA's real GPU compiler, on a machine with no GPU or driver.

Import this module before anything else uses JAX.
"""

import importlib.util
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CUDA_DIRECTORY = next(
    directory
    for root in importlib.util.find_spec("nvidia").submodule_search_locations
    if (directory := Path(root, "cu13")).exists()
)
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={_CUDA_DIRECTORY}"
# The plugin logs a traceback about the runtime libraries, which compilation does not need.
logging.getLogger("jax._src.xla_bridge").disabled = True

import jax  # noqa: E402
from jax.experimental import topologies  # noqa: E402

_H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
"""

# Programs share many kernels. XLA rewrites the file without a lock, so each process has its own.
_KERNEL_CACHE_DIRECTORY = tempfile.TemporaryDirectory()
_COMPILER_OPTIONS = {
    "xla_gpu_kernel_cache_file": str(Path(_KERNEL_CACHE_DIRECTORY.name, "kernels")),
    # The autotuner compiles trial kernels to choose a fusion's emitter, which no count depends on.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}


def compile_for_gpu(function: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
    """Compile `function`. The arguments are pytrees of arrays or of `jax.ShapeDtypeStruct`s."""
    jax.devices()  # Registers the plugin.
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "device"), jax.P())
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        jax.eval_shape(lambda *arrays: arrays, *arguments),
    )
    return jax.jit(function).lower(*shapes).compile(_COMPILER_OPTIONS)

"""Backend selection."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from bayescate.backend import deep_forest, prediction, reductions, regression, scheduling, tree_loop
from bayescate.backend.cpu_partitioner import CpuPartitioner
from bayescate.backend.frontier import AbstractPartitioner
from bayescate.backend.gpu_partitioner import GpuPartitioner
from bayescate.backend.gpu_tree_loop import GpuTreeLoop
from bayescate.errors import check_option
from bayescate.runtime.context import BACKEND_OVERRIDE, get_device


class Backend(NamedTuple):
    """One implementation of each group of primitives."""

    name: str
    reductions: reductions.AbstractReductions
    partitioner: type[AbstractPartitioner]
    tree_loop: tree_loop.AbstractTreeLoop
    prediction: prediction.AbstractPrediction
    deep_forest: deep_forest.AbstractDeepForest
    regression: regression.AbstractRegression
    scheduling: scheduling.AbstractScheduling


_BACKENDS = {
    "cpu": Backend(
        "cpu",
        reductions.CpuReductions(),
        CpuPartitioner,
        tree_loop.CpuTreeLoop(),
        prediction.CpuPrediction(),
        deep_forest.CpuDeepForest(),
        regression.CpuRegression(),
        scheduling.CpuScheduling(),
    ),
    "gpu": Backend(
        "gpu",
        reductions.GpuReductions(),
        GpuPartitioner,
        GpuTreeLoop(),
        prediction.GpuPrediction(),
        deep_forest.GpuDeepForest(),
        regression.GpuRegression(),
        scheduling.GpuScheduling(),
    ),
}


def get_backend() -> Backend:
    """Return the backend named by `use_backend`, or else that of JAX's default device."""
    name = BACKEND_OVERRIDE.value or ("cpu" if get_device().platform == "cpu" else "gpu")
    return _BACKENDS[name]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Use one implementation of the row primitives in this thread, on whatever device JAX uses.

    The device is not changed: select that with `jax.default_device`. The library's worker threads
    inherit both settings.

    Parameters
    ----------
    name : {"cpu", "gpu"}
        By default, "cpu" on a CPU and "gpu" on any other device.
    """
    check_option("name", name, list(_BACKENDS))
    with BACKEND_OVERRIDE(name):
        yield


def multiply_matrices(first: Array | np.ndarray, second: Array | np.ndarray) -> Array:
    """Multiply matrices at float32's full precision."""
    return get_backend().reductions.multiply_matrices(first, second)


def compute_prefix_sum(values: Float[Array, "*batch length"]) -> Float[Array, "*batch length"]:
    """Compute the cumulative sum over the last axis."""
    return get_backend().reductions.compute_prefix_sum(values)


def sum_last_axis(values: Float[Array, "*batch rows"]) -> Float[Array, "*batch"]:
    """Sum over the last axis."""
    return get_backend().reductions.sum_rows(values)

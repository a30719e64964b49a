"""Evaluate stored forests at rows, and sum the values by group."""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_Values = Float[Array | np.ndarray, "draws rows"]
_GroupIndex = Int[Array | np.ndarray, " rows"]


class AbstractPrediction(abc.ABC):
    """How draws of a forest are evaluated.

    Attributes
    ----------
    is_on_device
        If true, rows descend all trees a level at a time, and the draws are reduced in the same
        compiled function. If false, splits are applied one at a time, and NumPy reduces the draws.
    """

    is_on_device: bool

    @abc.abstractmethod
    def get_chunk_rows(self, num_rows: int, max_rows: int) -> int:
        """Return the number of rows to evaluate at a time. Each size compiles once."""

    @abc.abstractmethod
    def sum_groups(
        self, values: _Values, group_index: _GroupIndex, max_groups: int
    ) -> Float[Array | np.ndarray, "draws groups"]:
        """Sum each draw's values in groups that are numbered from 0 without gaps.

        The result may have columns of zeros after the last group, up to `max_groups` in all.
        """


class CpuPrediction(AbstractPrediction):
    is_on_device = False

    def get_chunk_rows(self, num_rows: int, max_rows: int) -> int:
        # Larger chunks pad more and leave cores idle, unless the rows are many.
        large_size = 1024 if num_rows < 32_768 else max_rows
        return min(next((size for size in (32, 256) if size >= num_rows), large_size), max_rows)

    def sum_groups(self, values: Any, group_index: Any, max_groups: int) -> np.ndarray:
        order = np.argsort(group_index, kind="stable")
        _, starts = np.unique(group_index[order], return_index=True)
        return np.add.reduceat(values.take(order, axis=1), starts, axis=1)


class GpuPrediction(AbstractPrediction):
    is_on_device = True

    def get_chunk_rows(self, num_rows: int, max_rows: int) -> int:
        sizes = (32, 256, 512, 1024)
        return min(next((size for size in sizes if size >= num_rows), max_rows), max_rows)

    def sum_groups(self, values: _Values, group_index: _GroupIndex, max_groups: int) -> Array:
        # Unlike a scatter's atomic additions, a product adds in a reproducible order.
        indicators = group_index[:, None] == jnp.arange(max_groups)
        return jnp.matmul(values, indicators.astype(values.dtype), precision="highest")

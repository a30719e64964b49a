"""A discontinuity's rows sorted by distance, so that a window is a contiguous range.

A window is given by its side of the cutoff and its `depth`, which is its row count. It is read in
fixed-size blocks, so the work is proportional to the depth although the shapes are static.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import gather_values
from bayescate.learners.local_polynomial.neighbours import DistinctPoints

SIDES: Any = np.arange(2)
"""The untreated side and the treated one, in the order of every axis of sides."""


class RowBlock(NamedTuple):
    """Consecutive rows. Those with zero weight have zero distance, so their powers are finite.

    Attributes
    ----------
    columns
        The outcome, the treatment and the covariates.
    point
        The row's index among the distinct distances.
    """

    distance: Float[Array, " rows"]
    weight: Float[Array, " rows"]
    columns: Float[Array, "rows columns"]
    point: Int[Array, " rows"]
    cluster: Int[Array, " rows"] | None


class SortedRows(NamedTuple):
    """The untreated rows, the treated rows and the padding.

    Attributes
    ----------
    origin
        The values subtracted from the columns.
    side_counts
        The number of rows on each side.
    """

    table: RowBlock
    origin: Float[Array, " columns"]
    side_counts: Int[Array, " 2"]
    points: DistinctPoints

    @classmethod
    def from_unsorted(
        cls,
        distance: Float[Array, " rows"],
        assigned: Bool[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Float[Array, "rows columns"],
        cluster: Int[Array, " rows"] | None,
    ) -> "SortedRows":
        """Sort the rows by `distance`. Rows with zero `weight` are padding, and are ignored."""
        is_valid = weight > 0
        key = jnp.where(is_valid, distance, jnp.inf)
        is_on_side = is_valid & (assigned == SIDES[:, None])
        # A row's side is inferred from its sorted index. If that contradicts `assigned`, both sides
        # are made empty.
        last_untreated = jnp.where(is_on_side[0], distance, -jnp.inf).max()
        is_misplaced = is_on_side[1] & (distance <= last_untreated)
        is_inconsistent = (is_valid & ~jnp.isfinite(distance)) | is_misplaced
        side_counts = _count_true(is_on_side) * (_count_true(is_inconsistent) == 0)
        # NumPy sorts ten times as fast as XLA does on a CPU, so a caller may have done it already.
        order = jax.lax.cond(
            _count_true(key[:-1] > key[1:]) == 0,
            lambda: jnp.arange(len(key)),
            lambda: jnp.argsort(key, stable=False),
        )
        distance, weight, columns, cluster = jax.tree.map(
            lambda values: gather_values(values, order), (distance, weight, columns, cluster)
        )
        # Relative to a row adjacent to the cutoff, a locally constant column is exactly zero.
        is_valid, origin = weight > 0, columns[side_counts[0]]
        distance, weight = jnp.where(is_valid, distance, 0), jnp.where(is_valid, weight, 0)
        columns = jax.lax.optimization_barrier(jnp.where(is_valid[:, None], columns - origin, 0))
        points, point = DistinctPoints.from_sorted_rows(distance, is_valid, columns)
        return cls(RowBlock(distance, weight, columns, point, cluster), origin, side_counts, points)

    def get_row_range(
        self, side: Int[Array, "*windows"], row_count: Int[Array, "*windows"]
    ) -> tuple[Int[Array, "*windows"], Int[Array, "*windows"]]:
        """Return a window's start index and its exclusive stop index."""
        start = self.side_counts[0] - row_count * (1 - side)
        return start, start + row_count

    def count_rows_where(self, predicate: Callable[[Array], Array]) -> Int[Array, "2 2"]:
        """Count by bisection the rows whose distance satisfies `predicate`, by fit and side."""
        bit_count = len(self.table.weight).bit_length()

        def bisect_range(step: Array, row_count: Array) -> Array:
            candidate = jnp.minimum(row_count + (1 << (bit_count - 1 - step)), self.side_counts)
            start, stop = self.get_row_range(SIDES, candidate)
            edge = self.table.distance[jnp.where(SIDES, stop - 1, start)]
            return jnp.where(predicate(edge), candidate, row_count)

        return jax.lax.fori_loop(0, bit_count, bisect_range, jnp.zeros((2, 2), int))

    def get_end_points(
        self, side: Int[Array, "*windows"], row_count: Int[Array, "*windows"]
    ) -> tuple[Int[Array, "*windows"], Int[Array, "*windows"]]:
        """Return the point indices of a window's first and last rows."""
        start, stop = self.get_row_range(side, row_count)
        return self.table.point[start], self.table.point[stop - 1]

    def count_distinct(self, row_count: Int[Array, "*fits 2"]) -> Int[Array, "*fits 2"]:
        """Count the distinct distances in each side's window."""
        first, last = self.get_end_points(SIDES, row_count)
        return jnp.where(row_count > 0, last - first + 1, 0)

    def count_clusters(self, side: Int[Array, ""], row_count: Int[Array, ""]) -> Int[Array, ""]:
        """Count the clusters in a window. Without clusters, each row counts as one."""
        if self.table.cluster is None:
            return row_count
        start, stop = self.get_row_range(side, row_count)
        indices = jnp.arange(len(self.table.cluster))
        is_inside = (start <= indices) & (indices < stop)
        return _count_true(jnp.zeros_like(is_inside).at[self.table.cluster].max(is_inside))

    def reduce_window(
        self,
        side: Int[Array, ""],
        row_count: Int[Array, ""],
        add: Callable[[Array, RowBlock], Array],
        initial: Array,
    ) -> Array:
        """Reduce a window's blocks with `add`. Rows outside the window have zero weight."""
        (start, stop), length = self.get_row_range(side, row_count), len(self.table.weight)
        block_size = get_backend().regression.get_window_rows(length)

        def reduce_block(block_index: Array, sums: Array) -> Array:
            next_row = start + block_index * block_size
            # A block that would pass the end of the table starts among rows already read.
            first = jnp.minimum(next_row, length - block_size)
            take = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
            block = jax.tree.map(lambda values: take(values, first, block_size), self.table)
            indices = first + jnp.arange(block_size)
            is_new = (next_row <= indices) & (indices < stop)
            distance, weight = (jnp.where(is_new, values, 0) for values in block[:2])
            return add(sums, block._replace(distance=distance, weight=weight))

        block_count = jax.lax.div(row_count + block_size - 1, block_size)
        return jax.lax.fori_loop(0, block_count, reduce_block, initial)


def map_windows[Result](function: Callable[..., Result], shape: tuple[int, ...]) -> Result:
    """Call `function` for each index sequentially. Under `vmap`, all would cost the maximum."""
    flat = jax.lax.map(lambda index: function(*index), np.array(list(np.ndindex(shape))))
    return jax.tree.map(lambda values: values.reshape(shape + values.shape[1:]), flat)


def _count_true(flags: Bool[Array, "*batch rows"]) -> Int[Array, "*batch"]:
    """Count in floats: XLA calls a library for a float sum, but compiles kernels for integers."""
    return flags.sum(axis=-1, dtype=float).astype(int)

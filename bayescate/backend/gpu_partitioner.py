"""Tree growth on a GPU: a level at a time, with one scatter over all rows and features."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from bayescate.backend.arrays import create_indices, gather_values, route_to_children, stack_scalars
from bayescate.backend.frontier import (
    AbstractPartitioner,
    BinnedRows,
    Frontier,
    Histogram,
    RowPartition,
)

_Sums = Int[Array, "nodes statistics features bins"]


class GpuPartitioner(AbstractPartitioner):
    """Integer additions commute, so the order of the atomic operations changes nothing."""

    uses_narrow_features = False

    def __init__(
        self,
        features: BinnedRows,
        statistics: Sequence[Int[Array, " rows"]],
        mask: Bool[Array, " rows"] | None,
    ):
        super().__init__(features, statistics, mask)
        self._values = jax.vmap(stack_scalars)(statistics)

    @staticmethod
    def get_frontier_width(num_rows: int, max_leaves: int) -> int:
        # Small data sets come in studies, whose time goes to the frontier's empty slots.
        return min(max(num_rows // 512, 2), 16, max_leaves)

    def initialize_partition(self, max_leaves: int, width: int, node_dtype: Any) -> RowPartition:
        num_features, num_rows = self.features.bins.shape
        shape = 2 * width, len(self.statistics), num_features, self._width
        shapes = jax.eval_shape(self._to_histogram, jax.ShapeDtypeStruct(shape, jnp.int32))
        empty = jax.tree.map(jnp.zeros_like, shapes)
        return RowPartition(jnp.zeros(num_rows, node_dtype), empty, empty)

    def apply_splits(self, partition: RowPartition, frontier: Frontier) -> RowPartition:
        node_of_row, first = partition.node_of_row, frontier.first_child
        left_child = frontier.get_left_child(node_of_row)
        is_parent = (left_child > 0) & (left_child < first + 2 * frontier.num_splits)
        goes_left = frontier.goes_left(node_of_row)
        node_of_row = route_to_children(
            node_of_row, is_parent, goes_left, left_child.astype(node_of_row.dtype)
        )

        child = create_indices(2 * frontier.parent.size)
        slot, left_is_smaller = frontier.cache_slot.repeat(2), frontier.left_is_smaller.repeat(2)
        is_summed = (slot < 0) | (left_is_smaller == (child % 2 == 0))
        summed_bits = jnp.where(is_summed, 1 << child, 0).sum(dtype=jnp.int32)
        child_of_row = node_of_row.astype(jnp.int32) - first
        is_counted = (child_of_row >= 0) & ((summed_bits >> child_of_row) & 1 == 1)
        if self.mask is not None:
            is_counted &= self.mask
        sums = self._sum_rows(jnp.where(is_counted, child_of_row, -1), child.size)

        def subtract_siblings(sums: _Sums, cache: _Sums) -> _Sums:
            difference = gather_values(cache, jnp.maximum(slot, 0)) - gather_values(sums, child ^ 1)
            return jnp.where(is_summed[:, None, None, None], sums, difference)

        children = jax.tree.map(subtract_siblings, self._to_histogram(sums), partition.cache)
        return RowPartition(node_of_row, children, partition.cache)

    def map_children(
        self, function: Callable[[Any], Array], inputs: Any, frontier: Frontier
    ) -> Array:
        return jax.vmap(function)(inputs)

    def cache_children(
        self, partition: RowPartition, slot: Int[Array, " children"]
    ) -> RowPartition:
        def store_children(cache: _Sums, children: _Sums) -> _Sums:
            return cache.at[slot].set(children, mode="drop", wrap_negative_indices=False)

        return partition._replace(
            cache=jax.tree.map(store_children, partition.cache, partition.children)
        )

    @property
    def _width(self) -> int:
        return max(self.features.ordered_width, self.features.category_width)

    def _sum_rows(self, child_of_row: Int[Array, " rows"], num_children: int) -> _Sums:
        """Sum the rows of each child, leaving out those of child -1."""
        bins, values = jnp.asarray(self.features.bins), self._values
        (num_features, num_rows), num_statistics = bins.shape, len(self.statistics)
        # Several copies of the table, so that few additions queue on one bin.
        copies = min(max(num_rows // 65_536, 1), 8)
        shape = copies, num_children, num_features, self._width, num_statistics
        table = create_indices(num_rows) % copies * num_children + child_of_row
        cell = (table * num_features + create_indices(num_features)[:, None]) * self._width + bins
        cell = jnp.where(child_of_row < 0, -1, cell)
        # A row's statistics are adjacent, so that its additions share a memory transaction.
        sums = jnp.zeros(shape, jnp.int32).reshape(-1, num_statistics)
        sums = sums.at[cell].add(values, mode="drop", wrap_negative_indices=False)
        return jnp.moveaxis(sums.reshape(shape).sum(axis=0, dtype=jnp.int32), -1, 1)

    def _to_histogram(self, sums: _Sums) -> Histogram:
        features = self.features
        ordered, by_level = jnp.split(sums, [features.num_ordered], axis=2)
        return Histogram(
            wide=lax.cumsum(ordered[..., : features.ordered_width], axis=3),
            narrow=jnp.zeros((*sums.shape[:2], 0, features.narrow_width), jnp.int32),
            by_level=by_level[..., : features.category_width],
        )

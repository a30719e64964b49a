"""Tree growth on a CPU: one split at a time, reading only the rows of its smaller child."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from bayescate.backend.arrays import (
    allocate_zeros,
    put_entry,
    route_to_children,
    stack_columns,
    take_entry,
)
from bayescate.backend.cpu_histogram import (
    RowTable,
    accumulate_bins,
    add_node_rows,
    add_rows,
    pack_narrow_features,
    unpack_digits,
)
from bayescate.backend.devices import count_bytes
from bayescate.backend.frontier import (
    AbstractPartitioner,
    BinnedRows,
    Frontier,
    Histogram,
    RowPartition,
)

# The cache of histograms is zeroed for every tree, however small.
_MAX_CACHE_BYTES = 2**20


class CpuPartitioner(AbstractPartitioner):
    """Makes no library calls, so XLA compiles a tree's whole growth as one kernel."""

    uses_narrow_features = True

    def __init__(
        self,
        features: BinnedRows,
        statistics: Sequence[Int[Array, " rows"]],
        mask: Bool[Array, " rows"] | None,
    ):
        super().__init__(features, statistics, mask)
        self._table = RowTable(stack_columns(statistics), pack_narrow_features(features))
        has_narrow = features.num_wide < features.num_ordered
        self._width = max(features.ordered_width, features.category_width, 256 * has_narrow)

    @staticmethod
    def get_frontier_width(num_rows: int, max_leaves: int) -> int:
        return 1

    def initialize_partition(self, max_leaves: int, width: int, node_dtype: Any) -> RowPartition:
        node_of_row = jnp.zeros(len(self._table.packed_statistics), node_dtype)
        node = jax.eval_shape(self._sum_rows, node_of_row == 0, jnp.bool(True))
        cache_size = min(max_leaves // 64, _MAX_CACHE_BYTES // count_bytes(node))
        return RowPartition(
            node_of_row, allocate_zeros(node, 2), allocate_zeros(node, max(cache_size, 8))
        )

    def apply_splits(self, partition: RowPartition, frontier: Frontier) -> RowPartition:
        left, dtype = frontier.first_child, partition.node_of_row.dtype
        (parent,), (slot,) = frontier.parent, frontier.cache_slot
        is_root = left < 0
        smaller_side = jnp.where(frontier.left_is_smaller[0] & ~is_root, 0, 1)
        # Under `vmap`, a finished tree still takes steps, with no splits.
        is_split = (left > 0) & (frontier.num_splits > 0)
        is_parent = (partition.node_of_row == parent.astype(dtype)) & is_split
        goes_left = frontier.goes_left(parent)
        node_of_row = route_to_children(
            partition.node_of_row, is_parent, goes_left, left.astype(dtype)
        )

        def sum_child(index: Int[Array, ""], children: Histogram) -> Histogram:
            side = smaller_side ^ index
            is_child = node_of_row == (left + side).astype(dtype)
            sums = self._sum_rows(is_child, is_root)
            # Overwritten in the second iteration, if there is one.
            sibling = jax.tree.map(
                jnp.subtract, take_entry(partition.cache, jnp.maximum(slot, 0)), sums
            )
            return put_entry(put_entry(children, 1 - smaller_side, sibling), side, sums)

        num_summed = jnp.where(is_split, 1 + (slot < 0), is_root)
        children = lax.fori_loop(0, num_summed, sum_child, partition.children)
        return RowPartition(node_of_row, children, partition.cache)

    def map_children(
        self, function: Callable[[Any], Array], inputs: Any, frontier: Frontier
    ) -> Array:
        function = jax.jit(function)  # Traced once for both uses.

        def evaluate_child(side: Int[Array, ""], results: Array) -> Array:
            return put_entry(results, side, function(take_entry(inputs, side)))

        results = allocate_zeros(jax.eval_shape(function, take_entry(inputs, 0)), 2)
        return lax.fori_loop(
            jnp.int32(frontier.first_child < 0), jnp.int32(2), evaluate_child, results
        )

    def cache_children(
        self, partition: RowPartition, slot: Int[Array, " children"]
    ) -> RowPartition:
        def copy_child(side: Int[Array, ""], cache: Histogram) -> Histogram:
            return put_entry(cache, take_entry(slot, side), take_entry(partition.children, side))

        first, end = jnp.int32(slot[0] < 0), 2 - jnp.int32(slot[1] < 0)
        return partition._replace(cache=lax.fori_loop(first, end, copy_child, partition.cache))

    def _sum_rows(self, is_member: Bool[Array, " rows"], is_root: Bool[Array, ""]) -> Histogram:
        sums = jnp.zeros(
            (len(self._table.columns), self._width, self._table.packed_statistics.shape[1]),
            jnp.int32,
        )
        if self.mask is None:
            sums = add_node_rows(sums, self._table, is_member, is_root)
        else:
            sums = add_rows(sums, self._table, is_member & self.mask)
        features = self.features
        ends = np.cumsum([features.num_wide, len(features.bins) - features.num_ordered])
        wide, by_level, packed = jnp.split(sums, ends)
        narrow = unpack_digits(packed, features.narrow_width)
        blocks = (
            accumulate_bins(wide[:, : features.ordered_width]),
            accumulate_bins(narrow[: features.num_ordered - features.num_wide]),
            by_level[:, : features.category_width],
        )
        histogram = Histogram(
            *(jnp.moveaxis(block, -1, 0)[: len(self.statistics)] for block in blocks)
        )
        # The barrier stops XLA from transposing the sums again for the sibling.
        return lax.optimization_barrier(histogram)

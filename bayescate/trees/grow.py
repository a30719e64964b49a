"""Grow one tree from its root, breadth first, a frontier of splits at a time."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt

from bayescate.backend import get_backend
from bayescate.backend.arrays import (
    create_indices,
    is_any_in_batch,
    read_across_blocks,
    stack_scalars,
    take_entry,
)
from bayescate.backend.frontier import (
    AbstractPartitioner,
    Frontier,
    Histogram,
    RowPartition,
)
from bayescate.backend.records import pack_record, unpack_records
from bayescate.trees.admissibility import AbstractAdmissibility
from bayescate.trees.candidates import LevelOrders, SplitCandidates, list_ordered_candidates
from bayescate.trees.choice import AbstractChooser, ScoredCandidates
from bayescate.trees.features import Features
from bayescate.trees.histogram import FixedPointStatistics
from bayescate.trees.leaves import AbstractScore
from bayescate.trees.stream import Stream
from bayescate.trees.tree import Split, Tree

# The labels of a node's random streams. Each child's seed is derived from its parent's.
_LEVEL_ORDER, _CHOICE, _ABSENT_LEVELS, _LEFT_CHILD = range(4)


class GrowthResult(NamedTuple):
    """A tree's structure, with the statistics needed to draw its leaf values.

    Attributes
    ----------
    sums
        The score's statistics summed over each node.
    is_capped
        Whether a split was rejected because the node pool was full.
    invalid_leaf_count
        The number of leaves that the admissibility rule required to split, but that could not.
    """

    tree: Tree
    leaf_of_row: UInt[Array, " rows"]
    sums: Float[Array, "statistics nodes"]
    is_leaf: Bool[Array, " nodes"]
    is_capped: Bool[Array, ""]
    invalid_leaf_count: Int[Array, ""]


class _InheritedState(NamedTuple):
    """The state that a node inherits from its ancestors."""

    stream: Stream
    depth: Int[Array, ""]
    flag: Bool[Array, ""]


class _GrowingNode(NamedTuple):
    """`requests_split` is the chooser's decision, whether or not the pool is full."""

    path: _InheritedState
    totals: Float[Array, " statistics"]
    must_split: Bool[Array, ""]
    requests_split: Bool[Array, ""]
    split: Split
    left_is_smaller: Bool[Array, ""]


class _NodeRecord(NamedTuple):
    """A node, with its left child or 0, and the cache slot of its histogram or -1."""

    left_child: Int[Array, ""]
    cache_slot: Int[Array, ""]
    node: _GrowingNode


class _TreeGrowthState(NamedTuple):
    """The splits form a queue, and the one at position q has the children 2q - 1 and 2q.

    Position 0 is a virtual split that creates the root. Nodes are therefore numbered, and the
    pool's last nodes are allocated, in an order that does not depend on the frontier's width.

    Attributes
    ----------
    records
        Row i + 1 holds the packed `_NodeRecord` of node i.
    queue
        The node of each split.
    bounds
        The first position that has not been applied, and the first that is free.
    """

    partition: RowPartition
    records: Int[Array, "nodes words"]
    queue: Int[Array, " splits"]
    bounds: Int[Array, " 2"]


class Grower(eqx.Module):
    """Grows trees for one split score, admissibility rule and split chooser.

    A node's random numbers depend only on its path from the root.

    Attributes
    ----------
    sparse_mask
        Whether to list the rows in the mask before summing them, which is faster if they are few.
    """

    score: AbstractScore
    rule: AbstractAdmissibility
    chooser: AbstractChooser
    sparse_mask: bool = eqx.field(static=True, default=False)

    def grow_tree(
        self,
        stream: Stream,
        stump: Tree,
        features: Features,
        mask: Bool[Array, " rows"],
        statistics: list[Float[Array, " rows"]],
    ) -> GrowthResult:
        """Grow `stump` on the rows in `mask`; the other rows are routed but not counted."""
        partitioner_type, num_nodes = get_backend().partitioner, stump.left_child.size
        if not partitioner_type.uses_narrow_features:
            features = features.disable_narrow_features()
        count_masks = [
            mask,
            *(mask & row_statistics for row_statistics in self.rule.get_counted_rows(features)),
        ]
        row_statistics = FixedPointStatistics.from_columns(
            count_masks, [jnp.where(mask, s, 0) for s in statistics]
        )
        partitioner = partitioner_type(
            features, row_statistics.columns, mask if self.sparse_mask else None
        )
        search = _NodeSearch(self, features, row_statistics, len(count_masks))
        max_leaves = (num_nodes + 1) // 2
        width = partitioner.get_frontier_width(features.num_rows, max_leaves)

        zero, false = jnp.int32(0), jnp.bool(False)
        root = _InheritedState(stream, zero, ~false)
        template = _NodeRecord(
            zero,
            zero,
            _GrowingNode(
                root, row_statistics.unit, false, false, Split.create_empty(features), false
            ),
        )
        initial_state = _TreeGrowthState(
            partition=partitioner.initialize_partition(max_leaves, width, stump.left_child.dtype),
            records=jnp.zeros((2 * (max_leaves + width), pack_record(template).size), jnp.int32),
            queue=jnp.zeros(max_leaves + width, jnp.int32),
            bounds=create_indices(2),
        )
        step = functools.partial(_advance_frontier, partitioner, search, template, width)
        final_state = lax.while_loop(
            lambda state: is_any_in_batch(jnp.less(*state.bounds)), step, initial_state
        )

        left_child, _, nodes = unpack_records(final_state.records[1 : 1 + num_nodes], template)
        is_leaf = (create_indices(num_nodes) < 2 * final_state.bounds[1] - 1) & (left_child == 0)
        return GrowthResult(
            tree=Tree(nodes.split, left_child.astype(stump.left_child.dtype), stump.value),
            leaf_of_row=final_state.partition.node_of_row,
            sums=nodes.totals.T[len(count_masks) :],
            is_leaf=is_leaf,
            is_capped=jnp.any(is_leaf & nodes.requests_split),
            invalid_leaf_count=jnp.sum(is_leaf & nodes.must_split, dtype=jnp.int32),
        )


def _advance_frontier(
    partitioner: AbstractPartitioner,
    search: "_NodeSearch",
    template: _NodeRecord,
    width: int,
    state: _TreeGrowthState,
) -> _TreeGrowthState:
    """Apply the next `width` splits, and queue those that their children choose.

    A finished tree is left unchanged.
    """
    partition, records, queue, (head, tail) = state
    split_count, first_child = jnp.minimum(tail - head, width), 2 * head - 1

    def read_records(node: Array) -> _NodeRecord:
        return unpack_records(records, template, node.astype(jnp.int32) + 1)

    parent = lax.dynamic_slice_in_dim(queue, head, width, allow_negative_indices=False)
    frontier = Frontier(
        first_child=first_child,
        num_splits=split_count,
        parent=parent,
        left_is_smaller=read_records(parent).node.left_is_smaller,
        cache_slot=jnp.where(head == 0, -1, read_records(parent).cache_slot),
        get_left_child=lambda node: read_records(node).left_child,
        goes_left=lambda node: read_records(node).node.split.goes_left(search.features),
    )
    partition = partitioner.apply_splits(partition, frontier)

    def evaluate_child(inputs: tuple[Int[Array, ""], Int[Array, ""], Histogram]) -> Array:
        node, parent, histogram = inputs
        path = search.extend_path(read_records(parent).node, is_left=node % 2 == 1)
        path = jax.tree.map(functools.partial(jnp.where, node == 0), template.node.path, path)
        return pack_record(search.evaluate_node(path, histogram))

    node = first_child + create_indices(2 * width)
    inputs = node, parent.repeat(2), partition.children
    children = partitioner.map_children(evaluate_child, inputs, frontier)

    is_valid = (node >= 0) & (node < first_child + 2 * split_count)
    requests_split = is_valid & unpack_records(children, template.node).requests_split
    position = tail + (requests_split & (node < node[:, None])).sum(axis=1, dtype=jnp.int32)
    is_split, head = requests_split & (position < len(queue) - width), head + split_count
    # The cache is a ring buffer. No histogram overwrites one that is still needed.
    cache_size = len(partition.cache.wide)
    slot = jnp.where(is_split & (position < head + cache_size), position % cache_size, -1)
    children = jnp.column_stack([jnp.where(is_split, 2 * position - 1, 0), slot, children])
    return _TreeGrowthState(
        partition=partitioner.cache_children(partition, slot),
        records=lax.dynamic_update_slice_in_dim(
            records, children * is_valid[:, None], first_child + 1, 0, allow_negative_indices=False
        ),
        queue=queue.at[jnp.where(is_split, position, len(queue))].set(node, mode="drop"),
        bounds=stack_scalars([head, tail + is_split.sum(dtype=jnp.int32)]),
    )


class _NodeSearch(NamedTuple):
    """The search for one node's split. The first `num_counts` statistics are the rule's counts."""

    grower: Grower
    features: Features
    statistics: FixedPointStatistics
    num_counts: int

    def extend_path(self, parent: _GrowingNode, is_left: Bool[Array, ""]) -> _InheritedState:
        (stream, depth, flag), split = parent.path, parent.split
        flag = jnp.where(
            is_left, *self.grower.rule.compute_child_flags(flag, split.feature, split.cut)
        )
        return _InheritedState(stream.fork(_LEFT_CHILD + ~is_left), depth + 1, flag)

    def evaluate_node(self, path: _InheritedState, histogram: Histogram) -> _GrowingNode:
        grower, features, (stream, depth, flag) = self.grower, self.features, path
        totals, histogram = self.statistics.restore_units(histogram)
        may_stop = grower.rule.allows_leaf(flag, totals)
        blocks = {
            first_feature: list_ordered_candidates(sums, totals, features.has_missing)
            for first_feature, sums in [(0, histogram.wide), (features.num_wide, histogram.narrow)]
            if sums.size
        }
        if features.num_categorical:
            by_level, parent = histogram.by_level, totals[self.num_counts :]
            key = grower.score.compute_level_key(by_level[self.num_counts :], parent)
            orders = LevelOrders.from_keys(stream.fork(_LEVEL_ORDER), key, by_level[0] > 0)
            blocks[features.num_ordered] = orders.list_candidates(by_level)
        scored = [
            self._score_candidates(flag, totals, block, first_feature)
            for first_feature, block in blocks.items()
        ]
        should_split, feature, candidate = grower.chooser.choose_split(
            stream.fork(_CHOICE), scored, depth, may_stop
        )

        empty_split = Split.create_empty(features)
        categories = empty_split.categories
        if features.num_categorical:
            position = jnp.maximum(feature - features.num_ordered, 0)
            bitset = orders.build_bitset(stream.fork(_ABSENT_LEVELS), position, candidate)
            categories = jnp.where(feature < features.num_ordered, 0, bitset)
        width = jnp.where(
            feature < features.num_wide, features.ordered_width, features.narrow_width
        )
        width = jnp.where(feature < features.num_ordered, width, features.category_width)
        split = Split(
            feature=feature.astype(empty_split.feature.dtype),
            cut=(candidate % width).astype(empty_split.cut.dtype),
            missing_left=candidate < width,
            categories=categories,
        )
        sizes = [block.left[0] for block in blocks.values()]
        left_size = read_across_blocks(sizes, feature, lambda row: take_entry(row, candidate))
        return _GrowingNode(
            path, totals, ~may_stop, should_split, split, 2 * left_size <= totals[0]
        )

    def _score_candidates(
        self,
        flag: Bool[Array, ""],
        parent: Float[Array, " statistics"],
        block: SplitCandidates,
        first_feature: int,
    ) -> ScoredCandidates:
        rule, left, right, num_counts = self.grower.rule, block.left, block.right, self.num_counts
        feature, candidate = jnp.indices(left.shape[1:], jnp.int32, sparse=True)
        flags = rule.compute_child_flags(flag, first_feature + feature, candidate % block.width)
        is_allowed = rule.allows_child(flags[0], left, parent)
        is_allowed &= rule.allows_child(flags[1], right, parent)
        gain = self.grower.score.compute_gain(
            left[num_counts:], right[num_counts:], parent[num_counts:]
        )
        weight = get_backend().reductions.share_value(jnp.where(is_allowed, block.weight, 0))
        return ScoredCandidates(gain + block.log_remainder, weight, block.width)

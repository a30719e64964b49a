"""Grow many deep trees at once, at a cost proportional to the rows still in open nodes.

All the trees' open nodes are in one queue, and their rows are in a ring buffer in the same order. A
step dequeues nodes, splits them, and enqueues the children that can split. A node's random numbers
are keyed by its path and its sums are integers, so the trees do not depend on the number of nodes
in a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from bayescate.backend import compute_prefix_sum, get_backend
from bayescate.backend.arrays import (
    create_indices,
    gather_values,
    put_entry,
    scatter_values,
    stack_columns,
    take_entry,
)
from bayescate.backend.deep_forest import StepShape
from bayescate.backend.fixed_point import (
    SegmentedRows,
    loop_over_chunks,
    quantize_segments,
    sum_segments,
)
from bayescate.trees.deep.levels import Ranks, count_bins, rank_levels
from bayescate.trees.deep.pool import ALL_LEFT, NodePool, apply_rules
from bayescate.trees.deep.sampling import hash_label
from bayescate.trees.deep.search import BestSplits, LabelledRows, SplitSearch, compute_poisson_cdf
from bayescate.trees.deep.targets import AbstractTarget, unstack_columns
from bayescate.trees.features import Features

_Columns = Sequence[Float[Array, " rows"]]
_Buffers = tuple[Array, Array, Array]


class _QueuedNodes(NamedTuple):
    """The columns of the queue."""

    pool_index: Int[Array, " nodes"]
    size: Int[Array, " nodes"]
    tree: Int[Array, " nodes"]
    depth: Int[Array, " nodes"]
    seed: Int[Array, " nodes"]


class _Workspace(NamedTuple):
    """Buffers for the rows of a step. `labels` holds `float_labels` in fixed point."""

    row: Int[Array, "chunks chunk"]
    slot: Int[Array, "chunks chunk"]
    moments: Float[Array, "chunks chunk moments"]
    float_labels: Float[Array, "chunks chunk labels"]
    labels: Int[Array, "chunks chunk labels"]


class _GrowthState(NamedTuple):
    """The last entry of the pool, the queue and the ring buffer is a sink for masked writes.

    Attributes
    ----------
    ring_buffer
        Each queued row, and its node's index in the queue.
    workspace
        Carried between steps so that it is not cleared. None if every step overwrites all of it.
    """

    pool: NodePool
    node_count: Int[Array, ""]
    queue: Int[Array, "entries 5"]
    queue_head: Int[Array, ""]
    queue_tail: Int[Array, ""]
    ring_buffer: Int[Array, "queued 2"]
    ring_head: Int[Array, ""]
    ring_tail: Int[Array, ""]
    workspace: _Workspace | None


class _TrainingRows(NamedTuple):
    """The inputs of every step. `max_node_rows` is a static bound on a node's size."""

    columns: _Columns
    moments: Float[Array, "rows columns"]
    max_node_rows: int


class DeepGrower(eqx.Module):
    """Greedy trees of unlimited depth, which split as those of a generalized random forest do.

    Attributes
    ----------
    min_leaf, alpha
        The minimum size of a child, as the target counts it, and its minimum fraction of the
        parent.
    mtry
        The mean of the Poisson number of features that a node tries.
    """

    target: AbstractTarget
    min_leaf: Int[ArrayLike, ""]
    alpha: Float[ArrayLike, ""]
    mtry: Float[ArrayLike, ""]

    def grow_trees(
        self,
        seeds: UInt32[Array, " trees"],
        features: Features,
        columns: _Columns,
        rows: Int[Array, "trees capacity"],
        counts: Int[Array, " trees"],
        grown_count: Int[Array, ""],
        max_leaves: int,
    ) -> tuple[NodePool, Int[Array, ""]]:
        """Grow a tree on the first `counts` of each list of `rows`. Return the node count, too.

        Only the first `grown_count` trees allocate nodes, and the others' `counts` must be zero.
        `max_leaves` sizes the pool. It must be at least the number of leaves that a tree can have.
        """
        training_rows = _TrainingRows(
            columns, stack_columns(self.target.compute_moments(columns)), rows.shape[1]
        )
        search = SplitSearch(
            self.target,
            features,
            self._rank_levels(seeds, features, training_rows, rows, counts),
            jnp.asarray(self.min_leaf, jnp.int32),
            jnp.asarray(self.alpha, jnp.float32),
            compute_poisson_cdf(jnp.asarray(self.mtry, jnp.float32), features.num_features),
            get_backend().deep_forest.get_step_shape(
                len(rows), rows.shape[1], features.num_features, count_bins(features)
            ),
        )
        state = _initialize_state(search, seeds, rows, counts, grown_count, max_leaves)
        if search.shape.chunk_count > 1:
            state = state._replace(workspace=_allocate_workspace(search, training_rows))
        state = lax.while_loop(
            lambda state: state.queue_head < state.queue_tail,
            lambda state: _split_nodes(state, search, training_rows),
            state,
        )
        return state.pool, state.node_count

    def _rank_levels(
        self,
        seeds: UInt32[Array, " trees"],
        features: Features,
        training_rows: _TrainingRows,
        rows: Int[Array, "trees capacity"],
        counts: Int[Array, " trees"],
    ) -> Ranks:
        """Order each category's levels by the labels at each tree's root."""
        tree_count, capacity = rows.shape
        is_valid = create_indices(capacity) < counts[:, None]
        tree = jnp.where(is_valid, create_indices(tree_count)[:, None], tree_count).reshape(1, -1)
        moments = gather_values(training_rows.moments, rows.reshape(1, -1))
        copy_count = get_backend().deep_forest.accumulator_copies
        segments = SegmentedRows(tree, moments, 1, tree_count, copy_count)
        fit = self.target.fit_nodes(
            unstack_columns(sum_segments(segments, counts, capacity)[:, None])
        )
        columns = [gather_values(column, rows) for column in training_rows.columns]
        label = self.target.compute_labels(columns, fit)[2]
        weight, label = (jnp.where(is_valid, values, 0) for values in (columns[0], label))
        return rank_levels(hash_label(seeds, 5), features, rows, weight, label)


def _initialize_state(
    search: SplitSearch,
    seeds: UInt32[Array, " trees"],
    rows: Int[Array, "trees capacity"],
    counts: Int[Array, " trees"],
    grown_count: Int[Array, ""],
    max_leaves: int,
) -> _GrowthState:
    (tree_count, capacity), shape = rows.shape, search.shape
    tree, zero = create_indices(tree_count), jnp.int32(0)
    node = create_indices(2 * tree_count * max_leaves + 1)
    pool = NodePool(jnp.full_like(node, ALL_LEFT), node, tree, jnp.zeros_like(tree), search.ranks)
    roots = jnp.stack(_QueuedNodes(tree, counts, tree, pool.depth, seeds.astype(jnp.int32)), axis=1)
    queue_length = tree_count * min(2 * max_leaves, capacity) + shape.node_count
    queue = jnp.pad(roots, [(0, queue_length), (0, 0)])

    sink_index = max(rows.size, shape.chunk_count * shape.chunk_rows)
    rank = create_indices(capacity)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.where(rank < counts[:, None], (ends - counts)[:, None] + rank, sink_index)
    entries = jnp.stack([rows, jnp.broadcast_to(tree[:, None], rows.shape)], axis=-1)
    ring = scatter_values(jnp.zeros((sink_index + 1, 2), jnp.int32), index, entries)
    return _GrowthState(pool, grown_count, queue, zero, grown_count, ring, zero, ends[-1], None)


def _allocate_workspace(search: SplitSearch, training_rows: _TrainingRows) -> _Workspace:
    indices = jnp.zeros((search.shape.chunk_count, search.shape.chunk_rows), jnp.int32)
    moments, labels = (
        jnp.zeros((*indices.shape, width), jnp.float32)
        for width in (training_rows.moments.shape[1], search.target.label_width)
    )
    return _Workspace(indices, indices, moments, labels, labels.astype(jnp.int32))


def _split_nodes(
    state: _GrowthState, search: SplitSearch, training_rows: _TrainingRows
) -> _GrowthState:
    """Dequeue one batch of nodes, split them, and enqueue their children."""
    nodes, dequeued_count = _peek_nodes(state, search.shape)
    seed, row_count = nodes.seed.astype(jnp.uint32), nodes.size.sum(dtype=jnp.int32)
    rows, sums, workspace = _label_rows(state, search, training_rows, nodes.size)
    min_rows = search.target.get_min_split_rows(search.min_leaf)
    best_splits = search.find_best_splits(rows, nodes.tree, seed, sums, nodes.size >= min_rows)

    is_split = best_splits.gain_bits > 0
    left_child = state.node_count + 2 * get_backend().deep_forest.compute_offsets(is_split)
    index = jnp.where(is_split, nodes.pool_index, len(state.pool.rule) - 1)
    pool = state.pool._replace(
        rule=scatter_values(state.pool.rule, index, best_splits.rule),
        left_child=scatter_values(
            state.pool.left_child, index, jnp.where(is_split, left_child, index)
        ),
        depth=state.pool.depth.at[nodes.tree].max(nodes.depth + is_split),
    )
    side, left_rows = create_indices(2), jnp.where(is_split, best_splits.left_rows, nodes.size)
    children = _QueuedNodes(
        left_child[:, None] + side,
        jnp.stack([left_rows, nodes.size - left_rows], axis=1),
        nodes.tree[:, None],
        nodes.depth[:, None] + 1,
        hash_label(seed[:, None], side).astype(jnp.int32),
    )
    state = state._replace(
        pool=pool,
        node_count=state.node_count + 2 * is_split.sum(dtype=jnp.int32),
        queue_head=state.queue_head + dequeued_count,
        ring_head=_wrap_index(state.ring_head + row_count, state.ring_buffer),
        workspace=None if state.workspace is None else workspace,
    )
    is_open = is_split[:, None] & (children.size >= min_rows)
    return _enqueue_children(state, rows, search, best_splits, children, is_open)


def _peek_nodes(state: _GrowthState, shape: StepShape) -> tuple[_QueuedNodes, Int[Array, ""]]:
    """Return the leading nodes that fit in a step, followed by zeros, and their count."""
    entries = lax.dynamic_slice_in_dim(state.queue, state.queue_head, shape.node_count)
    sizes = _QueuedNodes(*entries.T).size
    ends = get_backend().deep_forest.compute_offsets(sizes) + sizes
    is_dequeued = create_indices(shape.node_count) < state.queue_tail - state.queue_head
    is_dequeued &= ends <= shape.chunk_count * shape.chunk_rows
    return _QueuedNodes(*jnp.where(is_dequeued[:, None], entries, 0).T), is_dequeued.sum(
        dtype=jnp.int32
    )


def _wrap_index(index: Int[Array, "*shape"], ring: Array) -> Int[Array, "*shape"]:
    length = len(ring) - 1
    return jnp.where(index >= length, index - length, index)


def _label_rows(
    state: _GrowthState,
    search: SplitSearch,
    training_rows: _TrainingRows,
    sizes: Int[Array, " slots"],
) -> tuple[LabelledRows, Float[Array, "slots moments"], _Workspace]:
    """Copy a step's rows from the ring buffer, sum their moments by node, and compute labels."""
    shape, target, row_count = search.shape, search.target, sizes.sum(dtype=jnp.int32)
    chunk_count = -(-row_count // shape.chunk_rows)
    workspace = state.workspace or _allocate_workspace(search, training_rows)

    def load_chunk(index: Int[Array, ""], buffers: _Buffers) -> _Buffers:
        position = index * shape.chunk_rows + create_indices(shape.chunk_rows)
        row, entry = gather_values(
            state.ring_buffer, _wrap_index(state.ring_head + position, state.ring_buffer)
        ).T
        slot = jnp.where(position < row_count, entry - state.queue_head, shape.node_count)
        return put_entry(buffers, index, (row, slot, gather_values(training_rows.moments, row)))

    row, slot, moments = loop_over_chunks(shape.chunk_count, chunk_count, load_chunk, workspace[:3])
    copy_count = get_backend().deep_forest.accumulator_copies
    segments = SegmentedRows(slot, moments, chunk_count, shape.node_count, copy_count)
    sums = sum_segments(segments, sizes, training_rows.max_node_rows)
    fit = target.fit_nodes(unstack_columns(sums))

    def label_chunk(index: Int[Array, ""], values: Array) -> Array:
        chunk_row = take_entry(row, index)
        chunk_slot = jnp.minimum(take_entry(slot, index), len(sums) - 1)
        labels = target.compute_labels(
            [gather_values(column, chunk_row) for column in training_rows.columns],
            [gather_values(parameter, chunk_slot) for parameter in fit],
        )
        return put_entry(values, index, stack_columns(labels))

    values = loop_over_chunks(shape.chunk_count, chunk_count, label_chunk, workspace.float_labels)
    labels, unit = quantize_segments(segments._replace(values=values), sizes, workspace.labels)
    rows = LabelledRows(row, slot, labels, unit, chunk_count)
    return rows, sums, _Workspace(row, slot, moments, values, labels)


def _enqueue_children(
    state: _GrowthState,
    rows: LabelledRows,
    search: SplitSearch,
    best_splits: BestSplits,
    children: _QueuedNodes,
    is_open: Bool[Array, "slots 2"],
) -> _GrowthState:
    """Append the open children to the queue, and their rows to the ring buffer."""
    shape, compute_offsets = search.shape, get_backend().deep_forest.compute_offsets
    is_open, open_sizes = is_open.ravel(), (children.size * is_open).ravel()
    entry = jnp.where(is_open, state.queue_tail + compute_offsets(is_open), len(state.queue) - 1)
    entries = jnp.stack(jnp.broadcast_arrays(*children), axis=-1).reshape(len(entry), -1)
    # A row's index is this, plus the number of the step's earlier rows on the same side.
    offset = state.ring_tail + compute_offsets(open_sizes) - compute_offsets(children.size).ravel()

    def move_chunk(index: Int[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
        ring, earlier_right_count = carry
        row, slot = take_entry((rows.row, rows.slot), index)
        is_valid, slot = slot < shape.node_count, jnp.minimum(slot, shape.node_count - 1)
        rule, tree = gather_values(best_splits.rule, slot), gather_values(children.tree[:, 0], slot)
        is_right = apply_rules(rule, search.features, search.ranks, tree, row)
        right_count = compute_prefix_sum(is_right.astype(jnp.float32)).astype(jnp.int32)
        right_count += earlier_right_count
        child = 2 * slot + is_right
        position = index * shape.chunk_rows + create_indices(shape.chunk_rows)
        rank = jnp.where(is_right, right_count - 1, position - right_count)
        destination = _wrap_index(gather_values(offset, child) + rank, ring)
        destination = jnp.where(
            gather_values(is_open, child) & is_valid, destination, len(ring) - 1
        )
        ring_entries = jnp.stack([row, gather_values(entry, child)], axis=1)
        return scatter_values(ring, destination, ring_entries), right_count[-1]

    initial = state.ring_buffer, jnp.int32(0)
    ring, _ = loop_over_chunks(shape.chunk_count, rows.chunk_count, move_chunk, initial)
    return state._replace(
        queue=scatter_values(state.queue, entry, entries),
        queue_tail=state.queue_tail + is_open.sum(dtype=jnp.int32),
        ring_buffer=ring,
        ring_tail=_wrap_index(state.ring_tail + open_sizes.sum(dtype=jnp.int32), ring),
    )

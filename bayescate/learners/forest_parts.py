"""A large forest as parts of one shape, so that forests of any size share their programs.

A part is a `DeepForest` whose unused nodes and trees are zero. It has the node capacity of one
batch, which uses only a fraction of it, so consecutive batches are merged on the device.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int, Shaped

from bayescate.backend import get_backend
from bayescate.backend.arrays import create_indices, gather_values, take_entry
from bayescate.backend.deep_forest import GROWTH_BYTES
from bayescate.learners.forest import DeepForest, ForestData, ForestSettings, grow_forest
from bayescate.learners.forest_estimates import LeafSums, sum_leaf_summaries
from bayescate.learners.forest_inputs import ForestPlan
from bayescate.trees.deep import AbstractTarget, NodePool
from bayescate.trees.deep.levels import count_bins
from bayescate.trees.stream import Stream

# A slope's node, and its histogram's bin together with that bin's cumulative sums.
_NODE_BYTES, _BIN_BYTES = 40, 64


def grow_part(
    stream: Stream,
    data: ForestData,
    settings: ForestSettings,
    first_tree: Int[ArrayLike, ""],
    end_tree: Int[ArrayLike, ""],
    batch_size: int,
    split_target: AbstractTarget | None = None,
) -> DeepForest:
    """Grow at most `batch_size` trees, from `first_tree` up to `end_tree`, as a part."""
    batch = grow_forest(
        stream, data, settings, batch_size, first_tree, end_tree=end_tree, split_target=split_target
    )
    tree_capacity = max(get_backend().deep_forest.part_trees, batch_size)
    empty = NodePool(
        *(jnp.zeros_like(array) for array in batch.pool[:2]),
        *(jnp.zeros((tree_capacity, *array.shape[1:]), array.dtype) for array in batch.pool[2:]),
    )
    zero, summary = jnp.int32(0), jnp.zeros_like(batch.summary)
    part = batch._replace(pool=empty, summary=summary, num_nodes=zero, num_trees=zero)
    return append_trees(part, batch)


def append_trees(part: DeepForest, batch: DeepForest) -> DeepForest:
    """Append the trees of `batch`, which must follow those of `part` and fit in its capacity."""

    def append_nodes(target: Array, source: Array) -> Array:
        return _append_entries(target, part.num_nodes, source, batch.num_nodes)

    def append_per_tree(target: Array, source: Array) -> Array:
        return _append_entries(target, part.num_trees, source, batch.num_trees)

    pool = NodePool(
        append_nodes(part.pool.rule, batch.pool.rule),
        append_nodes(part.pool.left_child, batch.pool.left_child + part.num_nodes),
        append_per_tree(part.pool.root, batch.pool.root + part.num_nodes),
        append_per_tree(part.pool.depth, batch.pool.depth),
        append_per_tree(part.pool.ranks, batch.pool.ranks),
    )
    return part._replace(
        pool=pool,
        summary=append_nodes(part.summary, batch.summary),
        num_nodes=part.num_nodes + batch.num_nodes,
        num_trees=part.num_trees + batch.num_trees,
    )


def add_sums[Sums](first: Sums, second: Sums) -> Sums:
    """Add the sums over the trees of two parts."""
    return jax.tree.map(operator.add, first, second)


def count_filled_leaves(part: DeepForest) -> Int[Array, ""]:
    """Count the leaves that hold rows. It works in NumPy or in JAX."""
    return (part.summary[:, 0] > 0).sum()


def grow_all_parts(plan: ForestPlan, data: ForestData) -> tuple[tuple[DeepForest, ...], LeafSums]:
    """Grow the planned forest in one pure function. Also return its out-of-bag sums."""
    batch_size = _choose_batch_size(plan)
    max_leaves = _bound_leaves(plan, data.treatment is not None)

    def grow_batch(first_tree: Int[Array, ""]) -> tuple[DeepForest, LeafSums]:
        arguments = plan.stream, data, plan.settings, batch_size, first_tree
        batch = grow_forest(
            *arguments,
            end_tree=plan.tree_count,
            max_leaves=max_leaves,
            split_target=plan.split_target,
        )
        return batch, sum_leaf_summaries(batch, data.features, data.unit)

    first_trees = jnp.arange(0, plan.tree_count, batch_size, dtype=jnp.int32)
    batches, sums = lax.map(grow_batch, first_trees)
    indices = range(len(first_trees))
    total = functools.reduce(add_sums, (take_entry(sums, index) for index in indices))
    return tuple(take_entry(batches, index) for index in indices), total


def estimate_forest_bytes(plan: ForestPlan) -> int:
    """Estimate the device memory that `grow_all_parts` needs for a slope."""
    features, batch_size = plan.features, _choose_batch_size(plan)
    shape = plan.settings.capacity or features.num_rows, features.num_features, count_bins(features)
    step = get_backend().deep_forest.get_step_shape(batch_size, *shape)
    histogram_bytes = _BIN_BYTES * step.node_count * step.feature_count * count_bins(features)
    # The nodes are held stacked, and again as separate parts.
    node_bytes = 2 * _NODE_BYTES * plan.tree_count * 2 * _bound_leaves(plan, is_slope=True)
    return histogram_bytes + node_bytes + GROWTH_BYTES * batch_size * features.num_rows


def _choose_batch_size(plan: ForestPlan) -> int:
    """Return the even batch size that gives the minimum number of equal batches."""
    max_size = get_backend().deep_forest.get_batch_trees(plan.features.num_rows)
    batch_count = -(-plan.tree_count // max_size)
    return 2 * -(-plan.tree_count // (2 * batch_count))


def _bound_leaves(plan: ForestPlan, is_slope: bool) -> int:
    """Bound the leaf count. A slope's leaf has `min_leaf` rows on each side of a mean."""
    min_rows = max(2 * plan.min_leaf, 1) if is_slope else 1
    return max((plan.settings.capacity or plan.features.num_rows) // min_rows, 1)


def _append_entries(
    target: Shaped[Array, "capacity ..."],
    target_count: Int[Array, ""],
    source: Shaped[Array, "entries ..."],
    source_count: Int[Array, ""],
) -> Shaped[Array, "capacity ..."]:
    index = create_indices(len(target)) - target_count
    is_appended = ((index >= 0) & (index < source_count)).reshape(-1, *(1,) * (target.ndim - 1))
    appended = gather_values(source, jnp.clip(index, 0, len(source) - 1))
    return jnp.where(is_appended, appended, target)

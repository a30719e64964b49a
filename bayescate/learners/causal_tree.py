"""The structure of an honest causal tree: grown on doubly robust scores, and pruned.

It uses Athey and Imbens's (2016) criterion, with a leaf's mean score instead of its difference in
means, so that it is valid under confounding. Estimate the leaves from a separate sample.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bayescate.backend import get_backend
from bayescate.backend.arrays import put_entry
from bayescate.learners.cart import SquaredError, compute_node_mean
from bayescate.trees import AbstractScore, ArmSizes, BestSplit, Features, Grower, Stream, Tree
from bayescate.trees.choice import UNLIMITED_DEPTH
from bayescate.trees.grow import GrowthResult
from bayescate.trees.leaves import Sums

MAX_LEAF_COUNT = 256
# For scores of unit variance: from a penalty that prunes every split, down to zero.
_PENALTIES = np.append(np.geomspace(1e8, 0.25, 120), 0).astype(np.float32)


class HonestScore(AbstractScore):
    """A leaf's weight times its squared effect minus that effect's variance in both samples.

    Attributes
    ----------
    size_ratio
        The size of the structure sample divided by that of the estimation sample.
    """

    size_ratio: Float[ArrayLike, ""]

    @staticmethod
    def compute_row_statistics(
        score: Float[Array, " rows"], weight: Float[Array, " rows"]
    ) -> list[Float[Array, " rows"]]:
        return [weight, weight * score, *(weight**2 * score**power for power in range(3))]

    def compute_gain(self, left: Sums, right: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        between_gain = SquaredError().compute_gain(left, right, parent)
        first, second, total = map(_compute_weighted_variance, (left, right, parent))
        return between_gain - (1 + self.size_ratio) * (first + second - total)

    def compute_level_key(self, sums: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        return compute_node_mean(sums)


class PrunedTree(NamedTuple):
    """A pruned tree, each row's leaf, and the held-out loss of each penalty."""

    tree: Tree
    leaf_of_row: Int[Array, " rows"]
    losses: Float[Array, " penalties"]


def grow_causal_tree(
    key: PRNGKeyArray,
    features: Features,
    score: Float[ArrayLike, " rows"],
    weight: Float[ArrayLike, " rows"],
    fold: Int[ArrayLike, " rows"],
    size_ratio: Float[ArrayLike, ""] = 1.0,
    min_leaf: Int[ArrayLike, ""] = 20,
    max_depth: Int[ArrayLike, ""] = UNLIMITED_DEPTH,
    prune: Bool[ArrayLike, ""] = True,
    num_folds: int = 10,
) -> PrunedTree:
    """Grow on the rows with positive weight, and prune with the cross-validated penalty.

    Parameters
    ----------
    features
        Feature 0 is the treatment, with the treated in bin 2 and the controls in bin 1.
    score
        Scaled to approximately unit variance.
    weight
        Zero for the estimation sample and for padding. Those rows are only routed.
    min_leaf
        The minimum number of rows of each arm in a leaf.
    """
    score, weight = jnp.float32(score), jnp.float32(weight)
    row_count = jnp.sum(weight > 0)
    weight *= row_count / weight.sum()
    # A minimum total leaf size keeps the tree within `MAX_LEAF_COUNT`, which greedy growth would
    # otherwise allocate poorly.
    rule = ArmSizes(-(-row_count // MAX_LEAF_COUNT), min_leaf, min_leaf)
    criterion = HonestScore(jnp.float32(size_ratio))
    grower, stream = Grower(criterion, rule, BestSplit(max_depth)), Stream.from_key(key)

    def grow_without_fold(
        fold_index: Int[Array, ""],
    ) -> tuple[GrowthResult, Bool[Array, "nodes penalties"], Array]:
        is_held_out = (fold == fold_index) & (weight > 0)
        statistics = criterion.compute_row_statistics(score, weight)
        stump, rows = Tree.create_stump(features, MAX_LEAF_COUNT), (weight > 0) & ~is_held_out
        grown = grower.grow_tree(stream.fork(fold_index), stump, features, rows, statistics)
        held_out = jnp.stack(statistics[:2], axis=1) * is_held_out[:, None]
        zeros = jnp.zeros((grown.is_leaf.size, 2), held_out.dtype)
        leaf_sums = get_backend().reductions.add_by_index(zeros, grown.leaf_of_row, held_out)
        return grown, *_prune_tree(criterion, grown, leaf_sums)

    # The last index matches no fold, so that tree is grown on all rows.
    grown, splits, losses = jax.lax.map(grow_without_fold, jnp.arange(num_folds + 1))
    full_tree, losses = jax.tree.map(lambda array: array[-1], grown), losses[:-1].sum(axis=0)
    is_retained = splits[-1, :, jnp.where(prune, losses.argmin(), len(_PENALTIES) - 1)]
    left_child = jnp.where(is_retained, full_tree.tree.left_child, 0)
    pruned_nodes = _map_to_pruned_nodes(full_tree.tree.left_child, is_retained)
    left_child = jnp.where(pruned_nodes == jnp.arange(pruned_nodes.size), left_child, 0)
    tree = replace(full_tree.tree, left_child=left_child)
    return PrunedTree(tree, pruned_nodes[full_tree.leaf_of_row], losses)


def _prune_tree(
    criterion: HonestScore, grown: GrowthResult, held_out: Float[Array, "nodes 2"]
) -> tuple[Bool[Array, "nodes penalties"], Float[Array, " penalties"]]:
    """Prune bottom-up. Return the retained splits and the held-out loss for each leaf penalty."""
    left, sums = grown.tree.left_child.astype(jnp.int32), grown.sums
    gains = criterion.compute_gain(sums[:, left], sums[:, left + 1], sums)
    means = compute_node_mean(sums)

    def evaluate_node(carry: tuple[Array, ...], node: Array) -> tuple[tuple[Array, ...], Array]:
        net_gain, loss, held_out_sums = (
            array[left[node]] + array[left[node] + 1] for array in carry
        )
        is_leaf = left[node] == 0
        held_out_sums = jnp.where(is_leaf, held_out[node], held_out_sums)
        net_gain += gains[node] - _PENALTIES
        splits = ~is_leaf & (net_gain > 0)
        leaf_loss = means[node] * (held_out_sums[0] * means[node] - 2 * held_out_sums[1])
        totals = jnp.where(splits, net_gain, 0), jnp.where(splits, loss, leaf_loss), held_out_sums
        return put_entry(carry, node, totals), splits

    zeros = jnp.zeros((left.size, len(_PENALTIES)), jnp.float32)
    initial_carry: tuple[Array, ...] = (zeros, zeros, held_out)
    (_, losses, _), splits = jax.lax.scan(
        evaluate_node, initial_carry, jnp.arange(left.size), reverse=True
    )
    return splits, losses[0]


def _map_to_pruned_nodes(
    left_child: Int[Array, " nodes"], is_retained: Bool[Array, " nodes"]
) -> Int[Array, " nodes"]:
    """Map each node to itself if the pruned tree has it, and otherwise to its ancestor leaf."""
    nodes = jnp.arange(left_child.size, dtype=jnp.int32)

    def propagate_to_children(node: Array, pruned_nodes: Array) -> Array:
        left_index = left_child[node].astype(jnp.int32)
        is_child = (left_index > 0) & (nodes >= left_index) & (nodes <= left_index + 1)
        is_kept = is_retained[node] & (pruned_nodes[node] == node)
        return jnp.where(is_child & ~is_kept, pruned_nodes[node], pruned_nodes)

    return jax.lax.fori_loop(0, left_child.size, propagate_to_children, nodes)


def _compute_weighted_variance(sums: Sums) -> Float[Array, "*nodes"]:
    """Compute the variance of a node's mean, times its weight."""
    mean = compute_node_mean(sums)
    return (sums[4] - 2 * mean * sums[3] + mean**2 * sums[2]) / jnp.maximum(sums[0], 1e-6)

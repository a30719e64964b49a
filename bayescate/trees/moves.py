"""Birth, death and change moves: Metropolis-Hastings proposals for one tree.

Every move acts on one node that is, or would become, a prunable node: the parent of two leaves. The
pool stays contiguous, with children after their parents, so a death shifts later nodes down and a
birth appends.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt

from bayescate.backend import compute_prefix_sum, get_backend
from bayescate.backend.arrays import (
    is_any_in_batch,
    route_to_children,
    sample_index,
    select_pytree,
    take_entry,
)
from bayescate.trees.admissibility import AbstractAdmissibility
from bayescate.trees.choice import SplitPrior
from bayescate.trees.features import Features
from bayescate.trees.rules import BinRange, propose_rule
from bayescate.trees.stream import Stream
from bayescate.trees.tree import Split, Tree

# A stump always proposes a birth. The remaining probability goes to changes drawn from the prior.
BIRTH_PROBABILITY, DEATH_PROBABILITY, PERTURB_PROBABILITY = 0.25, 0.25, 0.3


class Move(NamedTuple):
    """A proposal. If it is neither a birth nor a death, it changes a prunable node's rule.

    Attributes
    ----------
    left_child
        The prunable node's left child; for a birth, the first free node.
    split
        The proposed rule.
    flags
        The admissibility flags of the node, and of the two children that `split` makes.
    value
        The two leaves' current coefficients; for a birth, those of the one leaf, twice.
    log_ratio
        The log acceptance ratio, excluding the likelihood.
    """

    is_birth: Bool[Array, ""]
    is_death: Bool[Array, ""]
    node: UInt[Array, ""]
    left_child: UInt[Array, ""]
    split: Split
    flags: Bool[Array, " 3"]
    value: Float[Array, "2 basis"]
    log_ratio: Float[Array, ""]

    def get_leaf_masks(
        self, leaf_of_row: UInt[Array, " rows"], features: Features
    ) -> tuple[Bool[Array, " rows"], ...]:
        """Return row masks of the current left and right leaves, then of the proposed ones.

        Before a birth, the one leaf counts as the left.
        """
        left = leaf_of_row == jnp.where(self.is_birth, self.node, self.left_child)
        right = (leaf_of_row == self.left_child + 1) & ~self.is_birth
        goes_left = self.split.goes_left(features)
        return left, right, (left | right) & goes_left, (left | right) & ~goes_left

    def reroute_rows(
        self, leaf_of_row: UInt[Array, " rows"], features: Features
    ) -> UInt[Array, " rows"]:
        """Return each row's leaf if the move is accepted."""
        left, right, goes_left, _ = self.get_leaf_masks(leaf_of_row, features)
        merged = jnp.where(left | right, self.node, _renumber_nodes(leaf_of_row, self.left_child))
        split = route_to_children(leaf_of_row, left | right, goes_left, self.left_child)
        return jnp.where(self.is_death, merged, split)

    def is_split_after(self, accepted: Bool[Array, ""]) -> Bool[Array, ""]:
        return ~jnp.where(accepted, self.is_death, self.is_birth)

    def apply_to_tree(
        self, tree: Tree, accepted: Bool[Array, ""], value: Float[Array, "2 basis"]
    ) -> Tree:
        """Return the tree after acceptance or rejection, with `value` in the affected leaves."""
        nodes = jnp.arange(tree.left_child.size, dtype=tree.left_child.dtype)
        is_target, is_split = nodes == self.node, self.is_split_after(accepted)
        values = _select_nodes(is_target, jnp.where(is_split, 0, value[0]), tree.value)
        for side in range(2):
            values = _select_nodes(
                is_split & (nodes == self.left_child + side), value[side], values
            )
        updated = Tree(
            jax.tree.map(
                lambda new, old: _select_nodes(is_target & accepted, new, old),
                self.split,
                tree.split,
            ),
            jnp.where(is_target, jnp.where(is_split, self.left_child, 0), tree.left_child),
            values,
        )
        gap = jnp.where(accepted & self.is_death, self.left_child, nodes.size)

        def shift_nodes(new: Array, old: Array) -> Array:
            shifted = jnp.pad(old, [(0, 2)] + [(0, 0)] * (old.ndim - 1))[2:]
            return _select_nodes(nodes >= gap, shifted, new)

        updated = jax.tree.map(shift_nodes, updated, tree)
        return Tree(updated.split, _renumber_nodes(updated.left_child, gap), updated.value)


def propose_move(
    stream: Stream,
    tree: Tree,
    features: Features,
    bin_ranges: BinRange,
    prior: SplitPrior,
    rule: AbstractAdmissibility,
) -> Move:
    """Draw a move. It reads no rows, so all of a forest's moves can be drawn at once."""
    nodes = jnp.arange(tree.left_child.size)
    num_leaves = tree.num_leaves
    num_nodes = 2 * num_leaves - 1
    is_leaf = (tree.left_child == 0) & (nodes < num_nodes)
    is_prunable_left = is_leaf & jnp.pad(is_leaf[1:], (0, 1)) & (np.arange(nodes.size) % 2 == 1)

    move_uniform, feature_uniform = stream.fork(0).draw_uniform((2,))
    is_birth = (num_leaves == 1) | (move_uniform < BIRTH_PROBABILITY)
    is_death = ~is_birth & (move_uniform < BIRTH_PROBABILITY + DEATH_PROBABILITY)
    is_perturbation = ~is_birth & (move_uniform > 1 - PERTURB_PROBABILITY)
    leaf_index = sample_index(
        stream.fork(1).draw_bits(nodes.shape), jnp.where(is_birth, is_leaf, is_prunable_left)
    )
    parents = _list_parents(tree)
    node = jnp.where(is_birth, leaf_index, _get_parent(parents, leaf_index))
    left_child = jnp.where(is_birth, num_nodes, leaf_index)

    current = take_entry(tree.split, node)
    cumulative_weights = compute_prefix_sum(jnp.asarray(prior.feature_weight))
    sampled_feature = jnp.sum(
        cumulative_weights[:-1] <= feature_uniform * cumulative_weights[-1], dtype=jnp.int32
    )
    feature = jnp.where(is_perturbation, current.feature, sampled_feature)
    depth, flag, bin_range = _traverse_ancestors(
        tree, parents, node, feature, take_entry(bin_ranges, feature), features, rule
    )
    split, rule_ratio = propose_rule(
        stream.fork(2), features, feature, bin_range, current, is_perturbation
    )

    # Prunable nodes are counted in the larger of the two trees, and leaves in the smaller.
    sibling_is_leaf = (node > 0) & (
        take_entry(tree.left_child, _get_left_sibling(node) + node % 2) == 0
    )
    prunable_count = is_prunable_left.sum() + (is_birth & ~sibling_is_leaf)
    leaf_count = num_leaves - is_death
    proposal_ratio = DEATH_PROBABILITY / prunable_count * leaf_count
    proposal_ratio /= jnp.where(leaf_count == 1, 1, BIRTH_PROBABILITY)
    log_children_stop = -2 * jax.nn.softplus(prior.compute_log_odds(depth + 1))
    birth_ratio = prior.compute_log_odds(depth) + log_children_stop + jnp.log(proposal_ratio)
    has_capacity = num_nodes < nodes.size
    rule_ratio = jnp.where(
        take_entry(jnp.asarray(prior.feature_weight), feature) > 0, rule_ratio, -jnp.inf
    )
    log_ratio = jnp.where(is_birth, jnp.where(has_capacity, birth_ratio, -jnp.inf), 0) + rule_ratio
    return Move(
        is_birth=is_birth,
        is_death=is_death,
        node=node.astype(tree.left_child.dtype),
        left_child=left_child.astype(tree.left_child.dtype),
        split=split,
        flags=jnp.stack([flag, *rule.compute_child_flags(flag, split.feature, split.cut)]),
        value=jnp.stack(
            [take_entry(tree.value, leaf_index), take_entry(tree.value, leaf_index + ~is_birth)]
        ),
        log_ratio=jnp.where(is_death, -birth_ratio, log_ratio).astype(jnp.float32),
    )


_PathSummary = tuple[Int[Array, ""], Bool[Array, ""], BinRange]
_TraversalState = tuple[Int[Array, ""], _PathSummary]


def _traverse_ancestors(
    tree: Tree,
    parents: UInt[Array, " pairs"],
    node: Int[Array, ""],
    feature: Int[Array, ""],
    bin_range: BinRange,
    features: Features,
    rule: AbstractAdmissibility,
) -> _PathSummary:
    """Return the depth and flag of `node`, and the bin range of `feature` that can reach it."""

    def visit_parent(carry: _TraversalState) -> _TraversalState:
        node, (depth, flag, bin_range) = carry
        parent, is_left = _get_parent(parents, node), node % 2 == 1
        split = take_entry(tree.split, parent)
        is_restricted = (split.feature == feature) & (feature < features.num_ordered)
        flag = jnp.where(is_left, *rule.compute_child_flags(flag, split.feature, split.cut))
        depth, child_range = depth + 1, bin_range.restrict_to_child(split, is_left)
        path = depth, flag, select_pytree(is_restricted, child_range, bin_range)
        return select_pytree(node > 0, (parent, path), carry)

    def visit_ancestors(carry: _TraversalState) -> _TraversalState:
        for _ in range(get_backend().tree_loop.ancestors_per_iteration):
            carry = visit_parent(carry)
        return carry

    start = node, (jnp.int32(0), jnp.bool(True), bin_range)
    return lax.while_loop(lambda carry: is_any_in_batch(carry[0] > 0), visit_ancestors, start)[1]


def _get_left_sibling(node: Int[Array, ""]) -> Int[Array, ""]:
    return (node - 1) | 1


def _list_parents(tree: Tree) -> UInt[Array, " pairs"]:
    """Return the parent of each pair of siblings. Pair k is the nodes 2k + 1 and 2k + 2."""
    nodes, dtype = tree.left_child.size, tree.left_child.dtype
    pair = jnp.where(tree.left_child > 0, tree.left_child // 2, nodes)
    return (
        jnp.zeros(nodes // 2 + 1, dtype).at[pair].set(jnp.arange(nodes, dtype=dtype), mode="drop")
    )


def _get_parent(parents: UInt[Array, " pairs"], node: Int[Array, ""]) -> Int[Array, ""]:
    return take_entry(parents, jnp.maximum(node - 1, 0) // 2).astype(jnp.int32)


def _renumber_nodes(node: UInt[Array, " any"], gap: UInt[Array, ""]) -> UInt[Array, " any"]:
    """Renumber nodes after the removal of the pair that starts at index `gap`."""
    return jnp.where(node > gap, node - 2, node)


def _select_nodes(mask: Bool[Array, " nodes"], new: Array, old: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(1, old.ndim)), new, old)

"""Deep trees in one shared pool of nodes: routing rows, pruning, and counting splits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import create_indices, gather_values, scatter_add
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.deep.levels import Ranks, read_bins
from bayescate.trees.features import MISSING_BIN, Features

# A rule packs a split into one word, so that a traversal step needs one read: the last bin to go
# left, a flag that sends missing values right, and the feature.
CUT_MASK = 255
MISSING_RIGHT = 256
FEATURE_SHIFT = 9
ALL_LEFT = CUT_MASK


def apply_rules(
    rule: Int[Array, "*rows"],
    features: Features,
    ranks: Ranks,
    tree: Int[Array, "*#rows"],
    row: Int[Array, "*#rows"],
) -> Bool[Array, "*rows"]:
    """Return whether each row goes right under its entry of `rule`."""
    bins = read_bins(features, ranks, tree, rule >> FEATURE_SHIFT, row)
    is_right = bins > rule & CUT_MASK
    if features.has_missing:
        is_right = jnp.where(bins == MISSING_BIN, rule & MISSING_RIGHT > 0, is_right)
    return is_right


@store_as("deep_pool")
class NodePool(NamedTuple):
    """Trees whose nodes share one array.

    Attributes
    ----------
    left_child
        The right child is the next node. A leaf sends every row left, to itself.
    depth
        At least the number of splits on each tree's longest path.
    ranks
        Each tree's order of each category's levels.
    """

    rule: Int[Array, " nodes"]
    left_child: Int[Array, " nodes"]
    root: Int[Array, " trees"]
    depth: Int[Array, " trees"]
    ranks: Ranks

    def find_leaves(
        self, features: Features, tree: Int[Array, " trees"], row: Int[Array, "#trees rows"]
    ) -> Int[Array, "trees rows"]:
        """Route each row to its leaf in each tree, one level of all the trees at a time."""
        level_count = get_backend().deep_forest.unrolled_levels

        def descend_levels(_: Array, node: Int[Array, "trees rows"]) -> Int[Array, "trees rows"]:
            for _level in range(level_count):
                rule = gather_values(self.rule, node)
                is_right = apply_rules(rule, features, self.ranks, tree[:, None], row)
                node = gather_values(self.left_child, node) + is_right
            return node

        root = jnp.broadcast_to(gather_values(self.root, tree)[:, None], (len(tree), row.shape[-1]))
        return lax.fori_loop(
            0, -(-gather_values(self.depth, tree).max() // level_count), descend_levels, root
        )

    def prune_empty_leaves(self, is_populated: Bool[Array, " nodes"]) -> "NodePool":
        """Replace each split that has an empty child by its other child. Leaves keep their IDs."""
        node = create_indices(len(is_populated))
        is_leaf = self.left_child == node

        def update_replacements(state: tuple[Array, Array]) -> tuple[Array, Array]:
            replacement = state[0]
            left, right = (
                gather_values(replacement, self.left_child + (side & ~is_leaf)) for side in (0, 1)
            )
            updated = jnp.where(jnp.minimum(left, right) < 0, jnp.maximum(left, right), node)
            return updated, jnp.any(updated != replacement)

        start = jnp.where(is_leaf & ~is_populated, -1, node), jnp.array(True)
        replacement, _ = lax.while_loop(lambda state: state[1], update_replacements, start)
        replacement = jnp.where(replacement < 0, node, replacement)
        return self._replace(
            rule=gather_values(self.rule, replacement),
            left_child=gather_values(self.left_child, replacement),
        )

    def count_splits(
        self, is_counted: Bool[Array, " trees"], num_features: int, num_depths: int
    ) -> Int[Array, "depths features"]:
        """Count the splits on each feature at each of the first depths."""
        node, flat_indices, flags = self.root, [], []
        for depth in range(num_depths):
            rule, left = gather_values(self.rule, node), gather_values(self.left_child, node)
            is_counted &= rule != ALL_LEFT
            flat_indices.append(depth * num_features + (rule >> FEATURE_SHIFT))
            flags.append(is_counted)
            node, is_counted = jnp.concatenate([left, left + is_counted]), jnp.tile(is_counted, 2)
        counts = jnp.zeros(num_depths * num_features, jnp.int32)
        counts = scatter_add(
            counts, jnp.concatenate(flat_indices), jnp.concatenate(flags).astype(jnp.int32)
        )
        return counts.reshape(num_depths, num_features)

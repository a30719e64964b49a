"""Trees as pools of nodes with child pointers."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt, UInt32

from bayescate.backend import get_backend
from bayescate.backend.arrays import allocate_zeros, create_indices, gather_entries, gather_values
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import MISSING_BIN, Features


@store_as("split")
class Split(eqx.Module):
    """A rule that sends rows left or right.

    On an ordered feature, bins up to `cut` go left, and missing values follow `missing_left`. On a
    categorical one, the levels whose bit is set in `categories` go left.
    """

    feature: UInt[Array, "*nodes"]
    cut: UInt[Array, "*nodes"]
    missing_left: Bool[Array, "*nodes"]
    categories: UInt32[Array, "*nodes words"]

    @classmethod
    def create_empty(cls, features: Features) -> "Split":
        return cls(
            feature=jnp.zeros((), np.min_scalar_type(features.num_features - 1)),
            cut=jnp.zeros((), features.bins.dtype),
            missing_left=jnp.zeros((), bool),
            categories=jnp.zeros(features.category_words, jnp.uint32),
        )

    def goes_left(self, features: Features) -> Bool[Array, " rows"]:
        """Apply one rule to every row or, given a rule for each row, apply them elementwise."""
        bins, rows = jnp.asarray(features.bins), create_indices(features.num_rows)
        bins = (
            gather_values(bins, (self.feature, rows))
            if self.feature.ndim
            else gather_entries(bins, self.feature)
        )
        left = bins <= self.cut
        if features.has_missing:
            left = jnp.where(bins == MISSING_BIN, self.missing_left, left)
        if features.num_categorical:
            level = bins.astype(jnp.uint32)
            last_word = features.category_words - 1
            word = self.categories[..., 0]
            if last_word:
                index = jnp.minimum(level >> 5, last_word)
                word = gather_values(self.categories, (rows, index) if self.feature.ndim else index)
            is_in_set = (word >> (level & 31)) & 1 == 1
            left = jnp.where(self.feature >= features.num_ordered, is_in_set, left)
        return left


class Tree(eqx.Module):
    """A pool of nodes rooted at node 0. Leading axes make a forest, or draws of one.

    Attributes
    ----------
    left_child
        The right child is the next node. Leaves and unused nodes hold 0.
    value
        A leaf's coefficients on the basis; zero at every other node.
    """

    split: Split
    left_child: UInt[Array, "*trees nodes"]
    value: Float[Array, "*trees nodes basis"]

    @classmethod
    def create_stump(cls, features: Features, max_leaves: int, basis_size: int = 1) -> "Tree":
        """Return a single leaf of value zero, in a pool with a capacity of `max_leaves` leaves."""
        num_nodes = 2 * max_leaves - 1
        return cls(
            split=allocate_zeros(Split.create_empty(features), num_nodes),
            left_child=jnp.zeros(num_nodes, np.min_scalar_type(num_nodes)),
            value=jnp.zeros((num_nodes, basis_size), jnp.float32),
        )

    @property
    def num_leaves(self) -> Int[Array, "*trees"]:
        return 1 + jnp.sum(self.left_child > 0, axis=-1, dtype=jnp.int32)

    def count_splits(self, num_features: int) -> Int[Array, " features"]:
        """Count the splits on each feature, over all leading axes."""
        feature = jnp.where(self.left_child > 0, self.split.feature.astype(jnp.int32), num_features)
        return get_backend().reductions.count_values(feature.ravel(), num_features)


def compute_fitted_values(
    value: Float[Array, "nodes basis"],
    leaf_of_row: UInt[Array, " rows"],
    basis: Float[Array, "basis rows"],
) -> Float[Array, " rows"]:
    """Return the dot product of each row's leaf coefficients and its `basis`."""
    return jnp.asarray(
        sum(gather_values(value[:, i], leaf_of_row) * row for i, row in enumerate(basis))
    )

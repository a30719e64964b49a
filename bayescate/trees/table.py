"""Draws of a forest reduced to their leaf sums at fixed rows, which stay on the device."""

from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt

from bayescate.backend.arrays import gather_entries, take_entry
from bayescate.trees.features import Features
from bayescate.trees.stored import AbstractForestDraws
from bayescate.trees.traversal import AbstractDeviceForest, find_leaves
from bayescate.trees.tree import Tree


class TabulatedForest(AbstractForestDraws, AbstractDeviceForest):
    """A forest's leaf sums, looked up by a row's bins. A row that is not in the table gets NaN.

    Attributes
    ----------
    is_splittable
        The features on which the forest may split. A lookup ignores the others.
    stack_index
        The entry to read, if the arrays are those of a whole stack of problems. Slicing them in the
        function that reads them saves a dispatch and a copy for each problem.
    """

    sums: Float[Array, "*stack draws basis entries"]
    bins: UInt[Array, "*stack features entries"]
    is_splittable: Bool[Array, "*stack features"]
    _num_trees: int = eqx.field(static=True)
    stack_index: Int[np.ndarray, ""] | None = None

    @property
    def num_draws(self) -> int:
        return self.sums.shape[-3]

    @property
    def num_trees(self) -> int:
        return self._num_trees

    def to_device(self) -> Self:
        return self

    def select_problem(self, index: int) -> Self:
        """Return the table of one problem in a stack, which shares the stack's arrays."""
        return replace(self, stack_index=np.asarray(index, np.int32))

    def sum_leaves(self, features: Features) -> Float[Array, "draws basis rows"]:
        arrays = self.sums, self.bins, self.is_splittable
        if self.stack_index is not None:
            arrays = take_entry(arrays, self.stack_index)
        sums, bins, is_splittable = arrays
        is_different = (features.bins[:, :, None] != bins[:, None, :]) & is_splittable[
            :, None, None
        ]
        num_entries = bins.shape[1]
        entry = jnp.where(is_different.any(axis=0), num_entries, jnp.arange(num_entries)).min(
            axis=1
        )
        return jnp.take(sums, entry, axis=2, fill_value=jnp.nan)


def route_rows(trees: Tree, features: Features) -> UInt[Array, "trees rows"]:
    """Return the leaf of each row in each tree of one forest."""
    root = jnp.zeros((), trees.left_child.dtype)
    return jax.vmap(lambda tree: find_leaves(tree, root, features))(trees)


def sum_leaf_values(
    trees: Tree, leaf_of_row: UInt[Array, "trees rows"]
) -> Float[Array, "basis rows"]:
    """Sum the coefficients of each row's leaves over the trees of one forest."""
    values = jnp.unstack(trees.value, axis=-1)
    return jnp.stack([jax.vmap(gather_entries)(value, leaf_of_row).sum(axis=0) for value in values])

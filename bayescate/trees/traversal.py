"""Prediction by traversal: each step moves every row one level down in every tree."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt

from bayescate.backend.arrays import (
    gather_entries,
    gather_values,
    is_any_in_batch,
    route_to_children,
)
from bayescate.trees.features import Features
from bayescate.trees.tree import Tree

# Levels between two tests of whether all rows have reached a leaf. Most trees have no more.
_LEVELS_PER_ITERATION = 2
MAX_TRAVERSED_NODES = 2**24
"""The limit on draws x trees x rows in one block of a traversal, which holds at least one tree."""


class AbstractDeviceForest(eqx.Module):
    """Draws of a forest in a form that a compiled function evaluates."""

    @abc.abstractmethod
    def sum_leaves(self, features: Features) -> Float[Array, "draws basis rows"]:
        """Sum the coefficients of each row's leaves over the trees of each draw."""


class PooledForest(AbstractDeviceForest):
    """All draws' trees in one pool of nodes.

    Attributes
    ----------
    roots
        Each draw's trees, largest first, so that those in a block have about the same depth. They
        are padded to a power of two with leaves of value zero.
    num_trees
        The number of trees in a draw, before that padding.
    """

    pool: Tree
    roots: UInt[Array, "draws capacity"]
    num_trees: Int[Array, ""]

    def sum_leaves(self, features: Features) -> Float[Array, "draws basis rows"]:
        num_draws, capacity = self.roots.shape
        max_trees = max(MAX_TRAVERSED_NODES // max(num_draws * features.num_rows, 1), 1)
        block_size = min(1 << (max_trees.bit_length() - 1), capacity)

        def add_block(index: Int[Array, ""], sums: Array) -> Float[Array, "draws basis rows"]:
            roots = lax.dynamic_slice_in_dim(self.roots, index * block_size, block_size, axis=1)
            leaves = find_leaves(self.pool, roots, features)
            return sums + jnp.stack(
                [gather_values(value, leaves).sum(axis=1) for value in values], axis=1
            )

        values = jnp.unstack(self.pool.value, axis=-1)
        sums = jnp.zeros((num_draws, len(values), features.num_rows), jnp.float32)
        return lax.fori_loop(0, -(-self.num_trees // block_size), add_block, sums)


def find_leaves(
    pool: Tree, roots: UInt[Array, "*trees"], features: Features
) -> UInt[Array, "*trees rows"]:
    """Return the leaf of each row in each tree of `pool` that starts at one of `roots`."""

    def descend_tree(nodes: UInt[Array, " rows"]) -> UInt[Array, " rows"]:
        for _ in range(_LEVELS_PER_ITERATION):
            split, left_child = jax.tree.map(
                lambda table, nodes=nodes: gather_entries(table, nodes),
                (pool.split, pool.left_child),
            )
            nodes = route_to_children(nodes, left_child > 0, split.goes_left(features), left_child)
        return nodes

    descend_all = jax.vmap(descend_tree)
    nodes = lax.while_loop(
        lambda nodes: is_any_in_batch(gather_entries(pool.left_child, nodes).any()),
        descend_all,
        descend_all(jnp.tile(roots.reshape(-1, 1), features.num_rows)),
    )
    return nodes.reshape(*roots.shape, features.num_rows)

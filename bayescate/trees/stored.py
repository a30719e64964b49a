"""Draws of a forest without their unused nodes, and prediction from them."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt

from bayescate.backend import get_backend
from bayescate.backend.arrays import put_entry, route_to_children, take_entry
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.programs import CompiledFunction
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import Features
from bayescate.trees.traversal import AbstractDeviceForest, PooledForest
from bayescate.trees.tree import Split, Tree

# The number of splits in one compiled call. It is fixed, so all forests share one program.
_BLOCK_SIZE = 8192

_Sums = Float[Array, "draws basis rows"]
_Carry = tuple[UInt[Array, " rows"], _Sums]
_Predictor = Callable[[Features], Float[np.ndarray, "draws basis rows"]]


@store_as("branches")
class Branches(NamedTuple):
    """Internal nodes, ordered by tree, each listed before its children.

    Attributes
    ----------
    child_value
        The two children's leaf coefficients, zero for a child that splits again.
    """

    node: UInt[np.ndarray, " branches"]
    split: Split
    left_child: UInt[np.ndarray, " branches"]
    child_value: Float[np.ndarray, "branches 2 basis"]


class AbstractForestDraws(eqx.Module):
    """The draws of a forest, as a fit stores them."""

    @property
    @abc.abstractmethod
    def num_draws(self) -> int: ...

    @property
    @abc.abstractmethod
    def num_trees(self) -> int: ...

    @abc.abstractmethod
    def to_device(self) -> AbstractDeviceForest:
        """Return the form that a compiled function evaluates, on the default device."""


@store_as("stored_forest")
class StoredForest(AbstractForestDraws):
    """Draws of a forest in NumPy arrays that hold only the nodes in use.

    Attributes
    ----------
    root_value
        The coefficients of a tree that is a single leaf; zero for the others.
    """

    num_branches: Int[np.ndarray, "draws trees"]
    root_value: Float[np.ndarray, "draws trees basis"]
    branches: Branches

    @classmethod
    def from_trees(cls, trees: Tree) -> "StoredForest":
        """Pack trees whose last leading axis is the forest; the axes before it become the draws.

        Children must have higher numbers than their parents, which both samplers guarantee.
        """
        draw_ndim = trees.left_child.ndim - 2
        pools = jax.tree.map(
            lambda array: np.asarray(array).reshape(
                np.prod(array.shape[:draw_ndim], dtype=int), *array.shape[draw_ndim:]
            ),
            trees,
        )
        is_split = pools.left_child > 0
        draw, tree, node = indices = np.unravel_index(np.flatnonzero(is_split), is_split.shape)
        left = pools.left_child[indices]
        branches = Branches(
            node=node.astype(left.dtype),
            split=jax.tree.map(lambda array: array[indices], pools.split),
            left_child=left,
            child_value=pools.value[draw[:, None], tree[:, None], left[:, None] + np.arange(2)],
        )
        return cls(is_split.sum(axis=-1, dtype=np.int32), pools.value[:, :, 0].copy(), branches)

    @property
    def num_draws(self) -> int:
        return len(self.num_branches)

    @property
    def num_trees(self) -> int:
        return self.num_branches.shape[1]

    def count_splits(self, num_features: int) -> Int[np.ndarray, "draws features"]:
        """Count each draw's splits on each feature."""
        index = self._get_draw_indices().astype(np.int64) * num_features
        index = index + self.branches.split.feature
        return np.bincount(index, minlength=self.num_draws * num_features).reshape(-1, num_features)

    def _get_draw_indices(self) -> Int[np.ndarray, " branches"]:
        return np.repeat(np.arange(self.num_draws, dtype=np.int32), self.num_branches.sum(axis=1))

    def predictor(self) -> _Predictor:
        """Return a function that sums each draw's leaf coefficients for a chunk of rows.

        It compiles for each number of rows, so pad the chunks to a few sizes.
        """
        if not get_backend().prediction.is_on_device:
            return self._create_sequential_predictor()
        forest = self.to_device()
        return lambda features: np.asarray(
            CompiledFunction(PooledForest.sum_leaves)(forest, features)
        )

    def to_device(self) -> PooledForest:
        """Pool the nodes: first every root, then the two children of each branch in turn."""
        branches, counts = self.branches, self.num_branches.ravel()
        num_roots, num_children = len(counts), 2 * len(branches.node)
        tree = np.repeat(np.arange(num_roots), counts)
        # Branches are sorted by tree and node, so a search finds the children that split again.
        stride = int(branches.left_child.max(initial=0)) + 2
        keys = tree * stride + branches.node
        child_keys = ((tree * stride + branches.left_child)[:, None] + np.arange(2)).ravel()
        child_branch = keys.searchsorted(child_keys).clip(max=len(keys) - 1)
        (splitting_children,) = np.nonzero(keys[child_branch] == child_keys)
        pool_index = tree.copy()
        pool_index[child_branch[splitting_children]] = num_roots + splitting_children

        # A power of two, so that forests of similar sizes share a program. The last node is unused.
        capacity = max(_BLOCK_SIZE, 1 << (num_roots + num_children).bit_length())

        def scatter_branches(values: np.ndarray) -> np.ndarray:
            pooled = np.zeros((capacity, *values.shape[1:]), values.dtype)
            pooled[pool_index] = values
            return pooled

        basis_size = self.root_value.shape[-1]
        values = [
            array.reshape(-1, basis_size) for array in (self.root_value, branches.child_value)
        ]
        left_child = num_roots + np.arange(0, num_children, 2, dtype=np.uint32)
        split, left_child = jax.tree.map(scatter_branches, (branches.split, left_child))
        pool = Tree(split, left_child, pad_axis(np.concatenate(values), capacity, axis=0))
        num_draws, num_trees = self.num_branches.shape
        roots = np.full((num_draws, 1 << (num_trees - 1).bit_length()), capacity - 1, np.uint32)
        order = np.argsort(-self.num_branches, axis=1, kind="stable")
        roots[:, :num_trees] = order + num_trees * np.arange(num_draws)[:, None]
        return PooledForest(*jax.device_put((pool, roots, np.int32(num_trees))))

    def _create_sequential_predictor(self) -> _Predictor:
        """Apply each split to all rows at once. A CPU vectorises that, and not a traversal."""
        arrays = (self._get_draw_indices(), self.branches)
        branch_count = len(self.branches.node)
        blocks = [
            (
                np.int32(min(_BLOCK_SIZE, branch_count - start)),
                _slice_block(arrays, start, _BLOCK_SIZE),
            )
            for start in range(0, max(branch_count, 1), _BLOCK_SIZE)
        ]
        root_sums = self.root_value.sum(axis=1)[..., None]

        def predict_sums(features: Features) -> Float[np.ndarray, "draws basis rows"]:
            node_of_row = np.zeros(features.num_rows, self.branches.node.dtype)
            carry: Any = node_of_row, root_sums.repeat(features.num_rows, -1)
            for split_count, block in blocks:
                carry = CompiledFunction(_apply_splits, donates_first_argument=True)(
                    carry, split_count, *block, features
                )
            return np.asarray(carry[1])

        return predict_sums


def concatenate_draws(parts: Sequence[Any]) -> Any:
    """Concatenate pytrees of draws, stored forests included, along the draws."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _slice_block(arrays: Any, start: int, size: int) -> Any:
    return jax.tree.map(lambda array: pad_axis(array[start : start + size], size, axis=0), arrays)


def _apply_branch(
    branch: Branches, node_of_row: UInt[Array, " rows"], features: Features
) -> tuple[UInt[Array, " rows"], Float[Array, "basis rows"]]:
    """Route a branch's rows to its children. Return each row's node and its sum's increment."""
    # A root starts a new tree, so it applies to every row, whatever its node in the previous tree.
    in_node = (node_of_row == branch.node) | (branch.node == 0)
    left = branch.split.goes_left(features)
    value = jnp.where(left, branch.child_value[0, :, None], branch.child_value[1, :, None])
    next_node = route_to_children(node_of_row, in_node, left, jnp.asarray(branch.left_child))
    return next_node, jnp.where(in_node, value, 0)


def _apply_splits(
    carry: _Carry,
    split_count: Int[Array, ""],
    draws: Int[Array, " branches"],
    branches: Branches,
    features: Features,
) -> _Carry:
    def apply_split(index: Int[Array, ""], carry: _Carry) -> _Carry:
        draw, branch = take_entry((draws, branches), index)
        node_of_row, increment = _apply_branch(branch, carry[0], features)
        return node_of_row, put_entry(carry[1], draw, take_entry(carry[1], draw) + increment)

    return lax.fori_loop(0, split_count, apply_split, carry)

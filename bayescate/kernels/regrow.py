"""Grow-from-root: a fast, approximate update of a forest."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt

from bayescate.backend import get_backend
from bayescate.backend.arrays import put_entry, take_entry
from bayescate.backend.records import pack_record, unpack_records
from bayescate.kernels.base import AbstractKernel, Data, Info, State, derive_key
from bayescate.kernels.forest import AbstractForestKernel, Forest
from bayescate.trees.choice import SplitPrior
from bayescate.trees.grow import Grower, GrowthResult
from bayescate.trees.stream import Stream
from bayescate.trees.tree import compute_fitted_values

_FailureCounts = tuple[Int[Array, ""], Int[Array, ""]]
"""The numbers of capped trees and of invalid leaves."""
_Leaves = tuple[Float[Array, "nodes basis"], UInt[Array, " rows"]]


class GrowFromRoot(AbstractForestKernel):
    """Discard and regrow each tree of a forest in turn (He and Hahn, 2021).

    This has no accept-reject step, so it approximates the posterior rather than sampling it.

    Attributes
    ----------
    after_tree
        A kernel to step after every tree. Its term must be added by the enclosing sweep.
    subsets_from
        The iteration at which the prior's feature subsets begin. The other trees' split counts
        are added to their Dirichlet weights.
    """

    after_tree: AbstractKernel | None = None
    subsets_from: Int[ArrayLike, ""] = 0

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        forest: Forest = state.terms[self.name]
        is_packed = get_backend().tree_loop.packs_regrown_trees

        def update_tree(carry: tuple[State, Array, _FailureCounts], _: None) -> tuple[Any, Any]:
            state, index, failures = carry
            source: Forest = forest if is_packed else state.terms[self.name]
            old_leaves = take_entry((source.trees.value, source.leaf_of_row), index)
            stream = Stream.from_key(key).fork(2 * index)
            state, result = self._regrow_tree(stream, state, data, index, old_leaves)
            if self.after_tree is not None:
                state = self.after_tree.step(derive_key(key, 2 * index + 1), state, data)[0]
            failures = failures[0] + result.is_capped, failures[1] + result.invalid_leaf_count
            packed = jax.vmap(pack_record)(result.tree), result.leaf_of_row
            return (state, index + 1, failures), packed

        # Each tree is written to the state and also returned packed. JAX removes the unread form.
        start = state, jnp.int32(0), (jnp.int32(0), jnp.int32(0))
        carry, (records, leaf_of_row) = lax.scan(update_tree, start, length=self.num_trees)
        state, _, (capped_count, invalid_count) = carry
        if is_packed:
            trees = jax.vmap(unpack_records, (0, None))(
                records, take_entry(self._create_stump(data), 0)
            )
            regrown = replace(state.terms[self.name], trees=trees, leaf_of_row=leaf_of_row)
            state = state.replace_term(self.name, regrown)
        info = {"capped_trees": capped_count, "invalid_leaves": invalid_count}
        return state, self._summarize_tree_sizes(state) | info

    def _regrow_tree(
        self, stream: Stream, state: State, data: Data, index: Int[Array, ""], old_leaves: _Leaves
    ) -> tuple[State, GrowthResult]:
        basis = data.get_basis(self.basis)
        state = state.terms[self.name].shift_fit(
            self.name, state, -compute_fitted_values(*old_leaves, basis)
        )
        forest: Forest = state.terms[self.name]
        dependent, fixed = forest.expand_statistic(*forest.compute_row_terms(state, data), basis)
        grower = Grower(forest.leaf, self.rule, self._get_split_prior(state, data, index))
        stump = self._create_stump(data)
        result = grower.grow_tree(
            stream.fork(0), stump, data.features, data.mask, dependent + fixed
        )

        noise = forest.leaf.draw_noise(stream.fork(1), result.is_leaf.size)
        noise = forest.leaf.condition_noise(noise, result.sums)
        value = jnp.where(
            result.is_leaf[:, None], forest.leaf.draw_coefficients(result.sums, noise), 0
        )
        # The barrier stops XLA from repeating the leaf draw for every row.
        result = result._replace(tree=replace(result.tree, value=lax.optimization_barrier(value)))
        forest = replace(
            forest,
            trees=put_entry(forest.trees, index, result.tree),
            leaf_of_row=put_entry(forest.leaf_of_row, index, result.leaf_of_row),
        )
        fitted = compute_fitted_values(result.tree.value, result.leaf_of_row, basis)
        return forest.shift_fit(self.name, state, fitted), result

    def _get_split_prior(self, state: State, data: Data, index: Int[Array, ""]) -> SplitPrior:
        forest: Forest = state.terms[self.name]
        prior = replace(self.prior, feature_weight=forest.feature_weight)
        if prior.subset_size is None:
            return prior
        num_features, trees = data.features.num_features, forest.trees
        counts = trees.count_splits(num_features) - take_entry(trees, index).count_splits(
            num_features
        )
        subset_size = jnp.where(
            state.iteration < self.subsets_from, num_features, prior.subset_size
        )
        return replace(prior, subset_size=subset_size, subset_weight=prior.subset_weight + counts)

"""A forest's predictions: estimates, variances, training-row weights and variable importance."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import erfc
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import create_indices, gather_values, sum_terms, take_entry
from bayescate.learners.forest import DeepForest, ForestData
from bayescate.learners.precision import enable_float64
from bayescate.trees.deep import AbstractTarget
from bayescate.trees.deep.lists import list_rows
from bayescate.trees.deep.sampling import NO_UNIT
from bayescate.trees.features import Features

IMPORTANCE_DEPTHS = 4


class LocalEstimates(NamedTuple):
    """Each row's estimate, its variance, and the numbers of trees and complete groups used.

    With no trees the estimate is NaN, and with no groups the variance is.
    """

    estimate: Float[Array, " rows"]
    variance: Float[Array, " rows"]
    num_trees: Float[Array, " rows"]
    num_groups: Float[Array, " rows"]

    def rescale(self, offset: Float[Any, ""], scale: Float[Any, ""]) -> "LocalEstimates":
        """Convert to the units in which an estimate is `offset + scale * estimate`."""
        estimate, variance = offset + scale * self.estimate, scale**2 * self.variance
        return self._replace(estimate=estimate, variance=variance)


class LeafSums(NamedTuple):
    """Sums over trees of each row's leaf summary. They are additive over a forest's parts.

    A tree's influence on an estimate is linear in its summary, so products of summaries give the
    variance in the same pass, before the estimate is known.

    Attributes
    ----------
    products
        Over the pairs whose trees are both usable: the outer products of half the pair's sum, and
        of half its difference. A forest without pairs has none.
    """

    num_trees: Float[Array, " rows"]
    moments: Float[Array, "moments rows"]
    num_groups: Float[Array, " rows"]
    products: Float[Array, "halves moments moments rows"]

    def compute_estimates(self, target: AbstractTarget) -> LocalEstimates:
        """Solve the pooled moments; never average the trees' own estimates."""
        means = self.moments / self.num_trees
        estimate, vjp = jax.vjp(lambda means: target.solve_moments(list(means)), means)
        (slope,) = vjp(jnp.ones_like(estimate))
        variance = jnp.full_like(estimate, jnp.nan)
        if len(self.products):
            # Unrolled, since the order of a reduction depends on how the compiler tiles it.
            terms = (self.products * slope * slope[:, None]).transpose(1, 2, 0, 3)
            squares = sum_terms(sum_terms(terms)) / self.num_groups
            variance = compute_debiased_variance(squares[0], squares[1], self.num_groups)
        return LocalEstimates(estimate, variance, self.num_trees, self.num_groups)


def compute_debiased_variance(
    between: Float[Array, "*rows"], within: Float[Array, "*rows"], num_groups: Float[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Compute the bootstrap-of-little-bags variance: `between` minus `within`.

    That difference can be negative, so this is its posterior mean under a flat prior on variances.
    """
    standard_error = jnp.maximum(jnp.maximum(between, within), 0) * jnp.sqrt(2 / num_groups)
    # The floor keeps the normal tail within float64.
    ratio = jnp.maximum((between - within) / standard_error, -35)
    hazard = math.sqrt(2 / math.pi) * jnp.exp(-(ratio**2) / 2) / erfc(-ratio / math.sqrt(2))
    return jnp.where(standard_error == 0, 0, standard_error * (ratio + hazard))


def predict_forest(
    forest: DeepForest, features: Features, unit: Int[ArrayLike, " rows"] | None = None
) -> LocalEstimates:
    """Compute estimates and their variances; out of bag if each row's `unit` is given.

    It is pure, and works in float64, so transform it inside ``with jax.enable_x64():``.
    """
    with enable_float64(forest, features, unit):
        return sum_leaf_summaries(forest, features, unit).compute_estimates(forest.target)


def sum_leaf_summaries(
    forest: DeepForest, features: Features, unit: Int[ArrayLike, " rows"] | None
) -> LeafSums:
    is_paired, width = forest.sampling.group_size == 2, forest.summary.shape[1]
    summary, moment_offsets = jnp.ravel(forest.summary), create_indices(width - 2)[:, None] + 1

    def add_summaries(sums: LeafSums, tree: Array, leaf: Array, is_usable: Array) -> LeafSums:
        values = gather_values(summary, leaf[:, None] * width + moment_offsets).astype(float)
        sums = sums._replace(
            num_trees=sums.num_trees + sum_terms(is_usable.astype(float)),
            moments=sums.moments + sum_terms(jnp.where(is_usable[:, None], values, 0)),
        )
        return _add_pairs(sums, values, is_usable) if is_paired else sums

    count, moments = jnp.zeros(features.num_rows), jnp.zeros((width - 2, features.num_rows))
    products = jnp.zeros((2 * is_paired, width - 2, *moments.shape))
    initial_sums = LeafSums(count, moments, count, products)
    return _reduce_trees(forest, features, unit, add_summaries, initial_sums)


def _add_pairs(
    sums: LeafSums, values: Float[Array, "trees moments rows"], is_usable: Bool[Array, "trees rows"]
) -> LeafSums:
    is_complete_pair, signs = is_usable[::2] & is_usable[1::2], np.array([1, -1])[:, None, None]
    halves = (values[::2, None] + signs * values[1::2, None]) / 2
    halves = jnp.where(is_complete_pair[:, None, None], halves, 0)

    def add_pair(pair: Int[Array, ""], products: Array) -> Array:
        half = take_entry(halves, pair)
        return products + half[:, None] * half[:, :, None]

    iterate = get_backend().deep_forest.iterate_elementwise
    num_groups = sums.num_groups + sum_terms(is_complete_pair.astype(float))
    products = iterate(len(is_complete_pair), add_pair, sums.products)
    return sums._replace(num_groups=num_groups, products=products)


def _reduce_trees[Sums](
    forest: DeepForest,
    features: Features,
    unit: Int[ArrayLike, " rows"] | None,
    add: Callable[[Sums, Array, Array, Array], Sums],
    initial_sums: Sums,
) -> Sums:
    """Reduce batches of trees with `add`, which receives each row's leaves and a validity mask."""
    batch_size, row = get_backend().deep_forest.routed_trees, create_indices(features.num_rows)
    units = jnp.full_like(row, NO_UNIT) if unit is None else jnp.asarray(unit, jnp.int32)
    forest = jax.tree.map(jnp.asarray, forest)

    def reduce_batch(index: Int[Array, ""], sums: Sums) -> Sums:
        tree = index.astype(jnp.int32) * batch_size + create_indices(batch_size)
        is_usable = ~forest.sampling.is_in_bag(forest.first_tree + tree, units)
        is_usable &= (tree < forest.num_trees)[:, None]
        tree = jnp.minimum(tree, forest.num_trees - 1)
        leaf = forest.pool.find_leaves(features, tree, row)
        is_non_empty = gather_values(forest.summary.ravel(), leaf * forest.summary.shape[1]) > 0
        return add(sums, tree, leaf, is_usable & is_non_empty)

    return lax.fori_loop(0, -(-forest.num_trees // batch_size), reduce_batch, initial_sums)


def forest_weights(
    forest: DeepForest,
    data: ForestData,
    features: Features,
    unit: Int[ArrayLike, " rows"] | None = None,
) -> Float[Array, "rows fitted"]:
    """Compute each row's weights on the training `data`, including the sampling weights.

    They sum to one. The estimate is the outcome's weighted mean, or its weighted slope with an
    intercept. Given each row's `unit`, the weights are out of bag. It is pure.
    """
    weights = sum_leaf_weights(forest, data, features, unit)
    return weights / weights.sum(axis=1, keepdims=True)


def sum_leaf_weights(
    forest: DeepForest, data: ForestData, features: Features, unit: Int[ArrayLike, " rows"] | None
) -> Float[Array, "rows fitted"]:
    forest, num_fitted = jax.tree.map(jnp.asarray, forest), data.features.num_rows
    block_size = get_backend().deep_forest.get_weight_block_rows(num_fitted)

    def add_weights(sums: Array, tree: Array, leaf: Array, is_usable: Array) -> Array:
        roles = forest.sampling.assign_roles(forest.first_tree + tree, data.get_unit_indices())
        rows, counts = list_rows(roles[1], -(-num_fitted // block_size) * block_size)
        leaf_weight = gather_values(forest.summary.ravel(), leaf * forest.summary.shape[1])
        leaf_weight = jnp.where(is_usable, leaf_weight, 0)

        def add_block(index: Int[Array, ""], sums: Array) -> Array:
            block = lax.dynamic_slice_in_dim(rows, index * block_size, block_size, axis=1)
            fitted_leaf = forest.pool.find_leaves(data.features, tree, block)
            is_listed = index * block_size + create_indices(block_size) < counts[:, None]
            destination = jnp.where(is_listed, block, num_fitted)
            per_tree = block, destination, fitted_leaf, leaf, leaf_weight
            return lax.scan(_add_tree_weights, sums, per_tree)[0]

        return lax.fori_loop(0, -(-counts.max() // block_size), add_block, sums)

    initial_sums = jnp.zeros((num_fitted, features.num_rows), jnp.float32)
    sums = _reduce_trees(forest, features, unit, add_weights, initial_sums)
    return sums.T * data.get_columns()[0]


def _add_tree_weights(
    sums: Float[Array, "fitted rows"], tree: tuple[Array, ...]
) -> tuple[Float[Array, "fitted rows"], None]:
    """Add one tree's weights. Its training rows are distinct, so the scatter needs no atomics."""
    fitted_row, destination, fitted_leaf, leaf, leaf_weight = tree
    is_neighbour = fitted_leaf[:, None] == leaf
    updated = gather_values(sums, fitted_row) + jnp.where(is_neighbour, leaf_weight, 0)
    return sums.at[destination].set(updated, mode="drop", wrap_negative_indices=False), None


def split_counts(forest: DeepForest, num_features: int) -> Int[Array, "depths features"]:
    """Count the splits on each feature at each of the first `IMPORTANCE_DEPTHS` depths."""
    is_active_tree = create_indices(len(forest.pool.root)) < forest.num_trees
    return forest.pool.count_splits(is_active_tree, num_features, IMPORTANCE_DEPTHS)


def split_importance(
    counts: Int[Array | np.ndarray, "depths features"],
) -> Float[Array | np.ndarray, " features"]:
    """Average each feature's fraction of the splits at depth d, with weights 1 / d^2.

    It works in NumPy or in JAX. The fractions sum to one, unless no tree split.
    """
    splits = counts.sum(axis=1, keepdims=True)
    weight = (splits > 0) / np.arange(1, len(counts) + 1)[:, None] ** 2
    return (weight * counts / splits.clip(1)).sum(axis=0) / weight.sum().clip(1)

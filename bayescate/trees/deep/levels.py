"""Categorical features, whose levels each tree ranks and then splits like an ordered feature.

Sorting levels by their mean label would bias selection towards features with many levels. Here the
order is that of a posterior draw of the level effects under a random-effects model. It follows the
means where they differ by more than noise, and is a random permutation where they do not.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8, UInt32

from bayescate.backend.arrays import create_indices, gather_values, stack_columns
from bayescate.backend.fixed_point import sum_by_index
from bayescate.trees.deep.targets import unstack_columns
from bayescate.trees.features import Features
from bayescate.trees.stream import Stream

MAX_BINS = 256

Ranks = UInt8[Array, "trees categorical levels"]


def count_bins(features: Features) -> int:
    """Return the maximum number of bins of any feature, once its levels are ranked."""
    return max(features.ordered_width, min(features.category_width, MAX_BINS))


def read_bins(
    features: Features,
    ranks: Ranks,
    tree: Int[Array, "*#rows"],
    feature: Int[Array, "*rows"],
    row: Int[Array, "*#rows"],
) -> Int[Array, "*rows"]:
    """Return each row's bin of `feature`; for a category, its level's rank in `tree`."""
    flat_index = feature.astype(jnp.uint32) * features.num_rows + row.astype(jnp.uint32)
    bins = gather_values(jnp.ravel(features.bins), flat_index).astype(jnp.int32)
    if not features.num_categorical:
        return bins
    category = feature - features.num_ordered
    entry = (tree * features.num_categorical + category) * features.category_width + bins
    return jnp.where(
        category < 0, bins, gather_values(ranks.ravel(), jnp.where(category < 0, 0, entry))
    )


def rank_levels(
    seeds: UInt32[Array, " trees"],
    features: Features,
    rows: Int[Array, "trees capacity"],
    weight: Float[Array, "trees capacity"],
    weighted_label: Float[Array, "trees capacity"],
) -> Ranks:
    """Order each category's levels for each tree, from the rows that choose its splits."""
    num_trees, width = len(seeds), features.category_width
    if not features.num_categorical:
        return jnp.zeros((num_trees, 0, 0), jnp.uint8)
    is_valid = weight > 0
    squares = jnp.where(is_valid, weighted_label**2 / weight, 0)
    statistics = stack_columns([weight, weighted_label, squares, weight**2])
    tree_offset = create_indices(num_trees)[:, None] * width

    def sum_by_level(levels: Int[Array, " rows"]) -> Float[Array, "trees levels 4"]:
        flat_index = jnp.where(
            is_valid, tree_offset + gather_values(levels, rows), num_trees * width
        )
        sums = sum_by_index(flat_index, statistics, num_trees * width, rows.shape[1])
        return sums.reshape(num_trees, width, 4)

    sums = jax.lax.map(sum_by_level, features.bins[features.num_ordered :]).swapaxes(0, 1)
    noise = jax.vmap(lambda seed: Stream(jnp.stack([seed, ~seed])).draw_normal(sums.shape[1:3]))(
        seeds
    )
    draws = _draw_effects(sums, is_valid.sum(axis=1, dtype=jnp.float32)[:, None, None], noise)
    rank = jnp.argsort(jnp.argsort(draws))
    return (rank * min(width, MAX_BINS) // width).astype(jnp.uint8)


def _draw_effects(
    sums: Float[Array, "*features levels 4"],
    num_rows: Float[Array, "*#features 1"],
    noise: Float[Array, "*features levels"],
) -> Float[Array, "*features levels"]:
    """Draw the effects, in units of their standard deviation. The labels have mean zero."""
    weight, label, squares, squared_weight = unstack_columns(sums)
    is_observed = weight > 0

    def sum_over_levels(values: Array) -> Array:
        return _sum_pairwise(jnp.where(is_observed, values, 0).astype(jnp.float32))

    mean, level_count = jnp.where(is_observed, label / weight, 0), sum_over_levels(is_observed)
    within_squares = jnp.maximum(
        sum_over_levels(squares - mean * label), 1e-6 * sum_over_levels(squares)
    )
    variance = within_squares / sum_over_levels(weight) * num_rows / (num_rows - level_count)
    precision = jnp.where(is_observed, weight**2 / squared_weight / variance, 0)
    # DerSimonian and Laird's excess chi-square, minus a standard error to limit false positives.
    excess = (
        sum_over_levels(precision * mean**2) - (level_count - 1) - jnp.sqrt(2 * (level_count - 1))
    )
    between_variance = excess / sum_over_levels(precision)
    posterior_precision = 1 + between_variance * precision
    draws = jnp.sqrt(between_variance) * mean * precision / posterior_precision
    draws += noise / jnp.sqrt(posterior_precision)
    return jnp.where(excess > 0, draws, noise)


def _sum_pairwise(values: Float[Array, "*batch length"]) -> Float[Array, "*batch 1"]:
    """Sum the last axis in a fixed order. That of a reduction depends on the batch's shape."""
    while (length := values.shape[-1]) > 1:
        padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, length % 2)])
        values = jnp.add(*jnp.split(padded, 2, axis=-1))
    return values

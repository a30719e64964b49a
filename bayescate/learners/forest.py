"""Growth of generalized random forests (Athey, Tibshirani and Wager 2019).

One grower serves the regression, causal and instrumental forests. The columns of `ForestData`
select the type.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bayescate.backend.arrays import create_indices, gather_values, stack_columns
from bayescate.backend.fixed_point import sum_by_index
from bayescate.errors import InputError, check_count
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.deep import (
    AbstractTarget,
    DeepGrower,
    MeanTarget,
    NodePool,
    SamplingPlan,
    SlopeTarget,
)
from bayescate.trees.deep.levels import MAX_BINS
from bayescate.trees.deep.lists import list_rows
from bayescate.trees.deep.sampling import NO_UNIT
from bayescate.trees.features import Features
from bayescate.trees.stream import Stream


@store_as("deep_forest_data")
class ForestData(NamedTuple):
    """A forest's training data. Trees use float32, so the columns should be roughly centred.

    Attributes
    ----------
    weight
        Also the row mask: a row with zero weight is in no tree, but its values must be finite.
    treatment
        If given, the forest estimates the outcome's local slope on it; otherwise, the outcome's
        mean. For a causal effect, residualise both on the features.
    instrument
        If given, the slope is the instrumental-variables estimate. Residualise it likewise.
    unit
        Each row's cluster index, consecutive from 0, or -1 for none. By default each row with
        positive weight is a separate cluster.
    """

    features: Features
    outcome: Float[ArrayLike, " rows"]
    weight: Float[ArrayLike, " rows"]
    treatment: Float[ArrayLike, " rows"] | None = None
    instrument: Float[ArrayLike, " rows"] | None = None
    unit: Int[ArrayLike, " rows"] | None = None

    @property
    def target(self) -> AbstractTarget:
        return MeanTarget() if self.treatment is None else SlopeTarget()

    def get_columns(self) -> list[Float[Array, " rows"]]:
        columns = [self.weight, self.outcome]
        if self.treatment is not None:
            instrument = self.treatment if self.instrument is None else self.instrument
            columns += [self.treatment, instrument]
        return [jnp.asarray(column, jnp.float32) for column in columns]

    def get_unit_indices(self) -> Int[Array, " rows"]:
        if self.unit is not None:
            return jnp.asarray(self.unit, jnp.int32)
        is_valid = jnp.asarray(self.weight) > 0
        return jnp.where(is_valid, jnp.cumsum(is_valid, dtype=jnp.int32) - 1, NO_UNIT)


@store_as("deep_forest_settings", capacity="room")
class ForestSettings(eqx.Module):
    """How trees are grown. The defaults are grf's. Only the last two fields are static.

    Attributes
    ----------
    min_leaf
        For a slope, the splitting rows that a child needs on each side of its parent's mean
        treatment or instrument. For a mean, the size at which a node stops splitting.
    mtry
        The mean number of features that a node tries; by default sqrt(p) + 20, and at most p.
    alpha
        A child's minimum fraction of its parent's rows or, for a slope, of its sum of squares.
    sample_fraction
        The fraction of units sampled for each tree. At most 0.5 if `group_size` is 2.
    honesty, honesty_fraction
        Whether separate units choose the splits and estimate the leaves, and the fraction that
        chooses the splits.
    prune_leaves
        Whether to remove the splits that lead to empty leaves. If not, rows there skip the tree.
    group_size : {1, 2}
        The number of trees that share a half-sample. With 1, no variance is estimated.
    capacity
        The capacity of a tree's splitting sample and of its estimation sample, which saves time and
        memory. Excess rows are dropped. The default is the number of rows.
    """

    min_leaf: Int[ArrayLike, ""] = 5
    mtry: Float[ArrayLike, ""] | None = None
    alpha: Float[ArrayLike, ""] = 0.05
    sample_fraction: Float[ArrayLike, ""] = 0.5
    honesty: Bool[ArrayLike, ""] = True
    honesty_fraction: Float[ArrayLike, ""] = 0.5
    prune_leaves: Bool[ArrayLike, ""] = True
    group_size: int = eqx.field(static=True, default=2)
    capacity: int | None = eqx.field(static=True, default=None)

    def plan_sampling(self, stream: Stream, unit: Int[Array | np.ndarray, " rows"]) -> SamplingPlan:
        fractions = self.sample_fraction, self.honesty, self.honesty_fraction
        return SamplingPlan.from_units(stream, unit, *fractions, self.group_size)


@store_as("deep_forest_part")
class DeepForest(NamedTuple):
    """Honest trees with their leaf summaries.

    Attributes
    ----------
    summary
        The reciprocal of each leaf's row count, followed by its means of the target's moments. All
        zero for an empty leaf.
    num_nodes, num_trees
        The numbers of nodes and trees of `pool` that are in use.
    first_tree
        The index of the first tree, which with the seed determines its random draws.
    """

    pool: NodePool
    summary: Float[Array, "nodes moments"]
    num_nodes: Int[Array, ""]
    num_trees: Int[Array, ""]
    first_tree: Int[Array, ""]
    sampling: SamplingPlan
    target: AbstractTarget


def get_default_mtry(num_features: int) -> int:
    return min(math.ceil(math.sqrt(num_features) + 20), num_features)


def grow_forest(
    key: PRNGKeyArray | Stream,
    data: ForestData,
    settings: ForestSettings,
    num_trees: int,
    first_tree: Int[ArrayLike, ""] = 0,
    *,
    end_tree: Int[ArrayLike, ""] | None = None,
    max_leaves: int | None = None,
    split_target: AbstractTarget | None = None,
) -> DeepForest:
    """Grow a static `num_trees` in one batch. Memory is proportional to trees times rows.

    It is pure. A larger forest can be grown in parts, with one key and each part's `first_tree`.

    Parameters
    ----------
    end_tree
        Trees with this index or higher are not grown, so that the last part can be shorter.
    max_leaves
        A static bound on a tree's leaves, which saves memory. It must hold for the `settings`.
    split_target
        A target with the same moments as that of `data`, to choose the splits in its place.
    """
    features = data.features
    target = data.target
    unit = data.get_unit_indices()
    columns = data.get_columns()
    _check_shapes(features, num_trees, settings.group_size)
    stream = key if isinstance(key, Stream) else Stream.from_key(key)
    sampling = settings.plan_sampling(stream, unit)
    tree, capacity = create_indices(num_trees), settings.capacity or features.num_rows
    first_tree, grown_count = jnp.asarray(first_tree, jnp.int32), jnp.int32(num_trees)
    if end_tree is not None:
        grown_count = jnp.clip(jnp.asarray(end_tree, jnp.int32) - first_tree, 0, num_trees)
    roles = sampling.assign_roles(first_tree + tree, unit) & (columns[0] > 0)
    rows, counts = list_rows(roles & (tree < grown_count)[:, None], capacity)

    mtry = get_default_mtry(features.num_features) if settings.mtry is None else settings.mtry
    grower = DeepGrower(split_target or target, settings.min_leaf, settings.alpha, mtry)
    seeds = sampling.derive_seeds(2, first_tree + tree)
    pool, node_count = grower.grow_trees(
        seeds, features, columns, rows[0], counts[0], grown_count, max_leaves or capacity
    )

    moments, pool_size = stack_columns(target.compute_moments(columns)), len(pool.rule)
    is_valid = create_indices(capacity) < counts[1][:, None]
    leaf = jnp.where(is_valid, pool.find_leaves(features, tree, rows[1]), pool_size)
    sums = sum_by_index(leaf, gather_values(moments, rows[1]), pool_size, capacity)
    count = sums[:, :1]
    is_count = create_indices(moments.shape[1]) == 0
    summary = jnp.where(is_count, count > 0, sums) / jnp.maximum(count, 1)
    pool = pool.prune_empty_leaves((count[:, 0] > 0) | jnp.logical_not(settings.prune_leaves))
    return DeepForest(pool, summary, node_count, grown_count, first_tree, sampling, target)


def _check_shapes(features: Features, num_trees: int, group_size: int) -> None:
    check_count("group_size", group_size, 1, 2)
    if num_trees < 1 or num_trees % group_size:
        raise InputError(f"num_trees must be a multiple of {group_size}, not {num_trees}.")
    if features.ordered_width > MAX_BINS or not features.num_features:
        raise InputError(f"A forest needs features, and ordered ones of at most {MAX_BINS} bins.")
    if features.num_rows > 2**24 or features.num_rows * features.num_features >= 2**32:
        raise InputError(
            "A forest takes at most 16 million rows, and 4 billion values in all. Fit a sample."
        )

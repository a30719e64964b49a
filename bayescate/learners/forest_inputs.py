"""Padding and standardisation of a forest's columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from bayescate.learners.forest import ForestData, ForestSettings, get_default_mtry
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.trees.deep import AbstractTarget
from bayescate.trees.deep.sampling import NO_UNIT
from bayescate.trees.features import Features
from bayescate.trees.stream import Stream


class StandardizedData(NamedTuple):
    """The rows in float32. An estimate in the original units is `offset + scale * estimate`."""

    data: ForestData
    offset: Float[Any, ""]
    scale: Float[Any, ""]


class ForestPlan(eqx.Module):
    """A forest's inputs other than its columns, padded to one of a few row counts.

    Attributes
    ----------
    weight
        Normalised to a mean of one over the rows with positive weight.
    unit
        Consecutive cluster indices, or row indices.
    row_count
        The number of rows before padding.
    tree_count
        A multiple of the group size.
    min_leaf
        A static copy of the setting, which bounds the number of leaves in a traced forest.
    split_target
        As in `grow_forest`.
    """

    stream: Stream
    features: Features
    weight: Float[np.ndarray, " rows"]
    unit: Int[np.ndarray, " rows"]
    row_count: Int[np.ndarray, ""]
    settings: ForestSettings
    tree_count: int = eqx.field(static=True)
    min_leaf: int = eqx.field(static=True)
    split_target: AbstractTarget | None = None

    @classmethod
    def create(
        cls,
        seed: int | Sequence[int],
        features: Features,
        weight: Float[ArrayLike, " rows"],
        cluster: Int[ArrayLike, " rows"] | None,
        settings: ForestSettings,
        tree_count: int,
    ) -> "ForestPlan":
        """Build a plan from NumPy arrays. `cluster` may hold any integer labels."""
        weights = np.asarray(weight, float)
        is_valid, padded_count = weights > 0, strategy.get_padded_rows(len(weights))
        labels = np.arange(len(weights))
        if cluster is not None:
            # A cluster's first row identifies it, so that relabelling changes no tree.
            _, first_rows, inverse = np.unique(cluster, return_index=True, return_inverse=True)
            labels = first_rows[inverse]
        unique_labels = np.unique(labels[is_valid])
        unit = np.full(padded_count, NO_UNIT, np.int32)
        is_listed = np.isin(labels, unique_labels)
        unit[: len(labels)] = np.where(is_listed, unique_labels.searchsorted(labels), NO_UNIT)
        weights = pad_axis(weights / weights[is_valid].mean())
        # The grower has no path for narrow features, so they need no separate program.
        features = features.pad_rows(padded_count).disable_narrow_features()
        stream = Stream(np.random.SeedSequence(seed).generate_state(2))  # type: ignore[arg-type]
        settings = _resolve_settings(settings, features, unit, weights, stream)
        tree_count = -(-tree_count // settings.group_size) * settings.group_size
        row_count, min_leaf = np.array(len(labels), np.int32), np.asarray(settings.min_leaf).item()
        return cls(
            stream, features, weights, unit, row_count, settings, int(tree_count), int(min_leaf)
        )

    def standardize(self, columns: Sequence[Float[Any, " rows"]]) -> StandardizedData:
        """Standardise `columns` and remove the global slope before the cast to float32.

        `columns` are the padded outcome, and then any treatment and any instrument, in float64.
        They may be NumPy or JAX arrays.
        """
        xp, weight, is_valid = columns[0].__array_namespace__(), self.weight, self.weight > 0

        def standardize_column(values: Any) -> tuple[Any, Any, Any]:
            mean = xp.average(xp.where(is_valid, values, 0), weights=weight)
            centred = xp.where(is_valid, values - mean, 0)
            standard_deviation = xp.sqrt(xp.average(centred**2, weights=weight))
            standard_deviation = xp.where(standard_deviation == 0, 1, standard_deviation)
            return centred / standard_deviation, mean, standard_deviation

        def make_data(outcome: Any, *other_columns: Any) -> ForestData:
            converted = (values.astype(np.float32) for values in (outcome, weight, *other_columns))
            return ForestData(self.features, *converted)._replace(unit=self.unit)

        outcome, offset, scale = standardize_column(columns[0])
        if len(columns) == 1:
            return StandardizedData(make_data(outcome), offset, scale)
        treatment, _, treatment_scale = standardize_column(columns[1])
        # Ties between levels break by the sign, so swapping the arms would change the trees.
        sign = xp.copysign(1, treatment[is_valid.argmax()])
        treatment, scale = sign * treatment, sign * scale / treatment_scale
        instrument = treatment if len(columns) == 2 else standardize_column(columns[2])[0]
        slope = xp.average(outcome * treatment, weights=weight)
        outcome, _, residual_scale = standardize_column(outcome - slope * treatment)
        data = make_data(outcome, treatment, instrument)
        return StandardizedData(data, slope * scale, residual_scale * scale)


def _resolve_settings(
    settings: ForestSettings,
    features: Features,
    unit: Int[np.ndarray, " rows"],
    weight: Float[np.ndarray, " rows"],
    stream: Stream,
) -> ForestSettings:
    """Return settings that share a program, with the smallest capacity that holds any tree."""
    sampling: Any = settings.plan_sampling(stream, unit)
    unit_count = max(sampling.splitting_units, sampling.tree_units - sampling.estimation_start)
    max_rows = np.sort(np.bincount(unit[weight > 0]))[::-1][:unit_count].sum()
    capacity = next(len(unit) // k for k in (4, 2, 1) if len(unit) // k >= max_rows)
    mtry = get_default_mtry(features.num_features) if settings.mtry is None else settings.mtry
    min_leaf = np.minimum(settings.min_leaf, len(unit))
    settings = replace(settings, mtry=mtry, min_leaf=min_leaf, capacity=capacity)
    return jax.tree.map(lambda value: np.asarray(value, np.float32), settings)

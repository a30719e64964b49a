"""Fixed effects of categorical covariates whose levels a cross-fitted regression cannot learn.

A regression shrinks the effects of many small levels, which leaves confounding, and with
whole-cluster folds it never sees a level that lies within one cluster. So each row gets its levels'
effects from the other rows of those levels, whatever their folds.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from bayescate.data.assignment import find_matched_sets, intersect_groups, is_assigned_by_group
from bayescate.data.columns import CategoricalColumn
from bayescate.data.dictionary import get_max_indicator_count
from bayescate.data.observations import Observations
from bayescate.data.regressors import Regressors
from bayescate.data.sampling import draw_folds
from bayescate.learners.averages import sum_by_label
from bayescate.learners.scores import AnyArray, RowVector, get_array_namespace
from bayescate.models.regressions import Regression, Target
from bayescate.runtime.padding import pad_axis

_MIN_LEVELS = 12
# With more clusters than this in a level, its training folds almost surely include one.
_MAX_CLUSTERS_PER_LEVEL = 6
_FOLD_COUNT = 10
_MIN_RETAINED_SHARE = 0.1
_MAX_SWEEPS, _TOLERANCE = 200, 1e-4
_MIN_CORRELATION, _MAX_CORRELATION = 1e-6, 0.5

_Codes = Int[np.ndarray, " rows"]
_Values = Float[np.ndarray, " rows"]
_Table = Float[np.ndarray, "rows columns"]


class Factor(eqx.Module):
    """One covariate's level codes. A cell is the rows of a level that are held out together."""

    level: Int[AnyArray, " rows"]
    cell: Int[AnyArray, " rows"]

    def sum_other_cells(self, values: RowVector) -> RowVector:
        """For each row, sum `values` over the other cells of its level."""
        level_sums = sum_by_label(self.level, values, len(values))
        return level_sums[self.level] - sum_by_label(self.cell, values, len(values))[self.cell]

    def estimate_correlation(self, residual: RowVector, scale: RowVector) -> Float[AnyArray, ""]:
        """Estimate the intraclass correlation of `residual`, of standard deviation `scale`."""
        # As in an analysis of variance, a level counts by its size and not by its number of pairs.
        size = sum_by_label(self.level, scale, len(scale))[self.level] + 1e-30
        products = ((part / size) @ self.sum_other_cells(part) for part in (residual, scale))
        covariance, variance = products
        return (covariance / (variance + 1e-30)).clip(_MIN_CORRELATION, 1 - _MIN_CORRELATION)

    def normalise_weight(self, weight: RowVector) -> RowVector:
        """Scale `weight` so that the cells that have any average one."""
        return weight * ((sum_by_label(self.cell, weight, len(weight)) > 0).sum() / weight.sum())

    def update_probability(
        self, probability: RowVector, target: Target, prior_scale: float
    ) -> RowVector:
        """Multiply the odds by the level's beta-binomial odds ratio, from its other cells."""
        xp, weight = get_array_namespace(probability), self.normalise_weight(target.weight)
        probability = probability.clip(1e-6, 1 - 1e-6)
        residual = weight * (target.values - probability)
        scale = weight * xp.sqrt(probability * (1 - probability))
        correlation = xp.minimum(self.estimate_correlation(residual, scale), _MAX_CORRELATION)
        count = self.sum_other_cells(weight)
        prior = (self.sum_other_cells(weight * probability) + 1e-3 * probability) / (count + 1e-3)
        prior_count = prior_scale * (1 / correlation - 1)
        posterior = prior + self.sum_other_cells(residual) / (count + prior_count)
        prior, posterior = prior.clip(1e-6, 1 - 1e-6), posterior.clip(1e-6, 1 - 1e-6)
        positive = probability * posterior / prior
        return positive / (positive + (1 - probability) * (1 - posterior) / (1 - prior))


class LevelAdjustment(eqx.Module):
    """Adds level effects to held-out predictions: as an offset, or to a probability's odds.

    Attributes
    ----------
    masks_covariates
        Whether the regression must be fitted without the absorbed covariates.
    """

    offset: RowVector | None = None
    factors: tuple[Factor, ...] = ()
    prior_scales: tuple[float, ...] = ()
    masks_covariates: bool = eqx.field(static=True, default=False)

    def apply(self, prediction: RowVector, target: Target) -> RowVector:
        for factor, prior_scale in zip(self.factors, self.prior_scales, strict=True):
            prediction = factor.update_probability(prediction, target, prior_scale)
        return prediction if self.offset is None else prediction + self.offset


@dataclass(frozen=True, eq=False)
class FixedEffects:
    """The covariates to absorb.

    Attributes
    ----------
    unit
        The rows that are held out together: a cluster if it has one treatment, a matched set, or
        else one row.
    matched_set
        Each row's matched set, if there are any. The rest of a set reveals a row's treatment, so an
        offset from their outcomes would exaggerate the differences between the sets' effects.
    """

    observations: Observations
    regressors: Regressors
    levels: dict[Hashable, _Codes]
    unit: _Codes
    matched_set: _Codes | None
    seed: tuple[int, ...]
    _offsets: dict[tuple[bytes, bool, bool], _Values] = field(default_factory=dict)

    @classmethod
    def from_covariates(
        cls, observations: Observations, regressors: Regressors, seed: tuple[int, ...]
    ) -> "FixedEffects | None":
        """Select the covariates with many levels, or with few clusters in a level."""
        row_count, cluster = len(regressors.frame), observations.design.cluster
        codings = [c for c in regressors.codings if isinstance(c, CategoricalColumn)]
        # A regression's bias is of order (levels / rows)^2, and the standard error rows^-1/2.
        max_levels = min(row_count**0.75 / 10, get_max_indicator_count(codings, row_count))
        levels, treatment = {}, observations.assignment_codes
        arm_count = len(observations.levels)
        contrasts = (
            [1 * (treatment == k) for k in range(arm_count)] if arm_count > 2 else [treatment]
        )
        for coding, codes in zip(codings, regressors.iterate_columns(codings), strict=True):
            should_absorb = coding.width > max(max_levels, _MIN_LEVELS)
            if cluster is not None and coding.width > 1:
                cell_count = intersect_groups(cluster, codes).max() + 1
                should_absorb |= cell_count <= _MAX_CLUSTERS_PER_LEVEL * coding.width
            if should_absorb and not any(is_assigned_by_group(each, codes) for each in contrasts):
                levels[coding.name] = codes
        if not levels:
            return None
        if cluster is not None and is_assigned_by_group(treatment, cluster):
            return cls(observations, regressors, levels, cluster, None, seed)
        matched_set = find_matched_sets(regressors, treatment)
        unit = np.arange(row_count) if matched_set is None else matched_set
        return cls(observations, regressors, levels, unit, matched_set, seed)

    @cached_property
    def other_regressors(self) -> Regressors:
        return self.regressors.mask_covariates(self.levels)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The factors of the padded rows."""
        return tuple(
            Factor(*(pad_axis(array.astype(np.int32)) for array in (factor.level, factor.cell)))
            for factor in self._factors
        )

    def get_offset(self, values: _Values, is_outcome: bool, controls_arm: bool) -> _Values:
        """Return the cached offset, since every arm's target has the same `values`."""
        key = values.tobytes(), is_outcome, controls_arm
        if key not in self._offsets:
            self._offsets[key] = self._estimate_offset(values, is_outcome, controls_arm)
        return self._offsets[key]

    def _estimate_offset(self, values: _Values, is_outcome: bool, controls_arm: bool) -> _Values:
        """Estimate the sum of each row's level effects on padded `values`, from the other units.

        Effects on a treatment are shrunk as random effects, which keeps it calibrated. Effects on
        the outcome are shrunk less, the more they covary with the levels' treatments.
        """
        weight = self.observations.design.weight
        values = values[: len(weight)]
        residual = self._remove_within_slopes(values, controls_arm)
        scale = np.sqrt(np.average(residual**2, weights=weight)) or 1
        set_effects = self._predict_set_effects(residual) if is_outcome else 0.0
        residual, penalties, singleton_penalties = (residual - set_effects) / scale, [], []
        for factor in self._factors:
            cell_weight = factor.normalise_weight(weight)
            correlation = factor.estimate_correlation(cell_weight * residual, cell_weight)
            penalty = (1 / correlation - 1) * weight.sum() / cell_weight.sum()
            chi_square = self._test_confounding(factor, weight * residual) if is_outcome else 0.0
            penalties.append(penalty / (1 + chi_square))
            # No other row corrects a singleton's confounding, so its penalty must fall faster.
            singleton_penalties.append(penalty * np.exp(-chi_square / 2))
        stratum = max(self.levels.values(), key=np.max)
        generator = np.random.default_rng(self.seed)
        fold = draw_folds(generator, _FOLD_COUNT, stratum, self.unit)
        training_weight = weight[:, None] * (fold[:, None] != np.arange(_FOLD_COUNT))
        effects = self._fit_effects(residual[:, None], training_weight, penalties)
        offset = set_effects + scale * effects[np.arange(len(fold)), fold]
        if is_outcome and "instrument" not in self.observations.values:
            offset += self._discount_singletons(offset, values, singleton_penalties)
        return pad_axis(offset)

    def compute_prior_scales(self, outcome: _Values) -> tuple[float, ...]:
        """Compute, for each factor, the multiplier of the outcome's random-effect penalty."""
        weight = self.observations.design.weight
        residual = weight * self._remove_within_slopes(outcome[: len(weight)], True)
        return tuple(1 / (1 + self._test_confounding(each, residual)) for each in self._factors)

    def _discount_singletons(
        self, offset: _Values, values: _Values, penalties: list[float]
    ) -> _Values | float:
        """Return the addition to `offset` that moves singletons' influence to the other rows.

        As in a fixed-effects regression, a level with one unit explains that unit's outcome. The
        other residuals then decide the estimate for it too, so they are scaled up.
        """
        weight = self.observations.design.weight
        retained = np.ones_like(weight)
        for factor, penalty in zip(self._factors, penalties, strict=True):
            retained *= 1 - (factor.sum_other_cells(np.ones_like(weight)) == 0) / (1 + penalty)
        if retained.min() == 1:
            return 0.0
        retained /= max(np.average(retained, weights=weight), _MIN_RETAINED_SHARE)
        return (1 - retained) * (self._remove_within_slopes(values, True) - offset)

    @cached_property
    def _factors(self) -> list[Factor]:
        return [Factor(level, intersect_groups(self.unit, level)) for level in self.levels.values()]

    @cached_property
    def _treatment_columns(self) -> _Table:
        rows = self.observations
        columns = rows.treatment_values[:, None]
        columns = columns == np.arange(len(rows.levels)) if len(rows.levels) else columns
        return (columns - np.average(columns, 0, rows.design.weight)) / columns.std(axis=0)

    def _get_columns(self, controls_arm: bool) -> tuple[_Table, Float[np.ndarray, " columns"]]:
        """Return the other covariates' columns and any treatment columns, with ridge penalties."""
        row_count = len(self.unit)
        columns = self.other_regressors.extended_columns.values[:row_count]
        if controls_arm and self.matched_set is not None:
            # Otherwise a covariate that is unbalanced within sets would absorb the heterogeneity.
            parents = self.other_regressors.extended_columns.parents[0]
            products = (
                columns[:, parents == np.arange(len(parents)), None]
                * self._treatment_columns[:, None]
            )
            columns = np.hstack([columns, products.reshape(row_count, -1)])
        penalties = np.full(columns.shape[1], columns.shape[1] ** 2 / row_count)
        if controls_arm:
            columns = np.hstack([columns, self._treatment_columns])
            penalties = np.append(penalties, [1e-6] * self._treatment_columns.shape[1])
        return columns, penalties

    def _remove_within_slopes(self, values: _Values, controls_arm: bool) -> _Values:
        """Subtract the other covariates' effects, estimated within levels, and then the mean."""
        weight, (columns, penalties) = (
            self.observations.design.weight,
            self._get_columns(controls_arm),
        )
        within = columns - self._fit_effects(columns, weight[:, None], [0] * len(self.levels))
        residual = values - columns @ _solve_ridge(within, values, weight, penalties)
        return residual - np.average(residual, weights=weight)

    def _predict_set_effects(self, residual: _Values) -> _Values | float:
        """Regress `residual` on each matched set's mean covariates and treatment, as Mundlak does.

        The rest of a set's effect is unrelated to the treatment, and cancels in its cluster's sum.
        """
        if (group := self.matched_set) is None:
            return 0.0
        weight, (columns, penalties) = self.observations.design.weight, self._get_columns(True)
        sums = sum_by_label(group, weight[:, None] * columns, group.max() + 1)
        means = (sums / np.bincount(group, weight)[:, None])[group]
        means -= np.average(means, 0, weight)
        return means @ _solve_ridge(means, residual, weight, penalties)

    def _test_confounding(self, factor: Factor, weighted_residual: _Values) -> float:
        """Compute the squared z-score of the covariance of the levels' outcomes and treatments."""
        weight = self.observations.design.weight
        # Each level counts about equally, or a few large ones would hide the evidence of the rest.
        scale = weight / np.bincount(factor.level, weight)[factor.level] ** 2
        treatments = self._treatment_columns * scale[:, None]
        products = treatments * factor.sum_other_cells(weighted_residual)[:, None]
        sums = sum_by_label(factor.level, products, factor.level.max() + 1)
        return np.max(sums.sum(axis=0) ** 2 / ((sums**2).sum(axis=0) + 1e-30))

    def _fit_effects(self, values: _Table, weight: _Table, penalties: list[float]) -> _Table:
        """Fit each column's ridge regression on all factors by backfitting. Columns broadcast."""
        rows = np.arange(len(values))
        indicators = [sparse.csr_array((rows * 0.0 + 1, (f.level, rows))) for f in self._factors]
        fitted = np.zeros(np.broadcast_shapes(values.shape, weight.shape))
        effects = [matrix @ fitted for matrix in indicators]
        for _ in range(_MAX_SWEEPS if len(indicators) > 1 else 1):
            previous = fitted
            for index, (matrix, penalty) in enumerate(zip(indicators, penalties, strict=True)):
                others = fitted - matrix.T @ effects[index]
                sums = matrix @ (weight * (values - others))
                effects[index] = sums / (matrix @ weight + penalty + 1e-30)
                fitted = others + matrix.T @ effects[index]
            if np.abs(fitted - previous).max() < _TOLERANCE:
                break
        return fitted


def _solve_ridge(
    columns: _Table, values: _Values, weight: _Values, penalties: Float[np.ndarray, " columns"]
) -> Float[np.ndarray, " columns"]:
    weighted = columns.T * weight
    return np.linalg.solve(weighted @ columns + np.diag(penalties), weighted @ values)


def adjust_target(
    target: Target, model: Regression, fixed_effects: FixedEffects | None, is_by_arm: bool
) -> tuple[Target, LevelAdjustment]:
    """Remove any fixed effects from `target`. Also return the step that restores them."""
    if fixed_effects is None:
        return target, LevelAdjustment()
    is_outcome = target.option != "propensity_model"
    # A classifier's target must stay binary.
    if target.is_binary and (model.is_classifier or not is_outcome):
        factors = fixed_effects.factors
        scales = (1.0,) * len(factors)
        if is_outcome:
            scales = fixed_effects.compute_prior_scales(target.values)
        return target, LevelAdjustment(None, factors, scales, masks_covariates=True)
    offset = fixed_effects.get_offset(target.values, is_outcome, is_outcome and is_by_arm)
    adjusted = Target(target.option, target.values - offset, target.weight)
    # A penalised model keeps the covariates, and can learn how the arms' level effects differ.
    return adjusted, LevelAdjustment(offset, masks_covariates=not model.is_penalised)

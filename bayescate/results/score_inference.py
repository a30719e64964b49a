"""Frequentist inference on averages of the effect, from each row's influence score."""

import abc
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayescate.data.assignment import is_assigned_by_group
from bayescate.data.memory import require_memory
from bayescate.data.missing import summarise_dropped_rows
from bayescate.data.observations import Observations
from bayescate.data.reported import Bins, Grouping
from bayescate.data.table import Role
from bayescate.data.values import factorize_sorted, to_floats
from bayescate.errors import format_values, raise_warnings
from bayescate.inference import formulas, smoothing
from bayescate.inference.error_shape import CONTROL, NEITHER, TREATED, ErrorMoments, ScoreSample
from bayescate.inference.identification import IdentificationCheck
from bayescate.inference.intervals import ErrorShape, ShapedEstimate
from bayescate.inference.populations import TARGETS, format_arm_counts
from bayescate.inference.sample_size import check_group_sizes, check_sample_size
from bayescate.learners import averages
from bayescate.learners.averages import Estimate
from bayescate.learners.scores import Score
from bayescate.results.components import (
    AbstractEffectFunction,
    AbstractInference,
    BasisSpec,
    GroupSpec,
)
from bayescate.results.curves import Curve, build_confidence_band, report_missing_rows
from bayescate.results.effect import Effect
from bayescate.results.query import Query
from bayescate.results.subgroups import SubgroupInputs

Influence = tuple[Float[np.ndarray, " groups"], Float[np.ndarray, " rows"]]
"""Each group's estimate, and each row's contribution to the error of its group's."""

Policy = int | Int[np.ndarray, " rows"]
"""The index of the level that every row, or each row, is assigned."""


@dataclass(frozen=True, eq=False, repr=False)
class AbstractScoreInference(AbstractInference):
    """Weighted means and regressions of a score, with sandwich standard errors.

    The limits allow for each estimate's `ErrorShape`, unless `errors` asks for a plain sandwich.
    """

    observations: Observations
    seed: int

    unsupported_options = ("population", "scale")

    @abc.abstractmethod
    def compute_score(self, target: str, arm_index: int) -> Score:
        """Compute the score of an arm against the control. Reject a target that has none."""

    def compute_bias(self, target: str, arm_index: int) -> Float[np.ndarray, " rows"] | None:
        """Estimate the signed bias that nuisance errors leave in each row's effect, if any.

        Each answer applies its linear functional to this vector, and adds the outer product of the
        result to its covariance, unless `errors` asks for a plain sandwich.
        """
        return None

    def compute_adjustment(self, target: str, arm_index: int) -> Float[np.ndarray, " rows"] | None:
        """Compute the `adjustment` of a `ScoreSample`, which is zero outside the two arms."""
        return None

    def get_treatment_residuals(self) -> Sequence[Float[np.ndarray, " rows"]]:
        """Return a continuous treatment and any instrument, minus their fitted means."""
        return ()

    def compute_loss_scores(self, arm: Hashable | None) -> dict[str, Score]:
        """Compute the score of the DR-loss, "dr", and if there is one that of the R-loss, "r"."""
        return {"dr": self.compute_score("all", self.get_arm_index(arm))}

    def compute_influence(
        self,
        target: str,
        arm_index: int,
        group: Int[np.ndarray, " rows"],
        group_count: int,
        errors: str,
    ) -> Influence:
        score, design = self.compute_score(target, arm_index), self.observations.design
        return averages.compute_influence(score, design, group, group_count, errors)

    @property
    def levels(self) -> list[Hashable]:
        return self.observations.levels.tolist()

    @property
    def arms(self) -> pd.Index | None:
        """The levels other than the control, if there are several."""
        return self.observations.levels[1:] if len(self.levels) > 2 else None

    def estimate_arm_effects(self, query: Query) -> ShapedEstimate:
        """Estimate the joint distribution of the average effects of `query.arm`, or of all arms."""
        errors = _resolve_errors(query, "HC1")
        single_group = np.zeros(len(self.observations.treatment_values), int)
        is_all_arms = query.arm is None and self.arms is not None
        indices = range(1, len(self.levels)) if is_all_arms else [self.get_arm_index(query.arm)]
        parts = [self.compute_influence(query.target, k, single_group, 1, errors) for k in indices]
        sandwich = averages.combine_estimates(parts, self.observations.design)
        if query.errors:
            return ShapedEstimate(*sandwich)
        moments, bias = zip(
            *(self._estimate_moments(query.target, k, single_group, 1) for k in indices),
            strict=True,
        )
        estimate = ErrorMoments.concatenate(moments).complete_estimate(sandwich, np.concat(bias))
        if is_all_arms and query.target == "all":
            return estimate._replace(
                difference_shape=partial(self._estimate_difference_shape, indices)
            )
        return estimate

    def estimate_ate(self, query: Query) -> Effect:
        estimand, index = self.describe_estimand(query), self.arms if query.arm is None else None
        return Effect.from_estimate(self.estimate_arm_effects(query), index, estimand, query.level)

    def estimate_gate(self, by: GroupSpec, bins: Bins | None, query: Query) -> Effect:
        groups = self.observations.get_reported_rows().group_rows(by, bins)
        return self.estimate_group_effects(groups, query)

    def estimate_group_effects(self, groups: Grouping, query: Query) -> Effect:
        (group, labels), arm_index = groups, self.get_arm_index(query.arm)
        estimand = f"{self.describe_estimand(query)}, by {groups.name}"
        require_memory(
            8 * len(labels) ** 2,
            f"The covariance of {len(labels):,} groups",
            "Merge groups, or cut a continuous column with bins=.",
        )
        messages = check_group_sizes(self.observations, group, labels, arm_index)
        self._build_identification_check(arm_index).check_groups(groups)
        raise_warnings(messages)
        group_count, errors = len(labels), _resolve_errors(query, "HC2")
        effects, terms = self.compute_influence(query.target, arm_index, group, group_count, errors)
        design = self.observations.design
        covariance = averages.compute_group_covariance(terms, design, group, group_count)
        estimate = ShapedEstimate(effects, covariance)
        if not query.errors:
            moments, bias = self._estimate_moments(query.target, arm_index, group, group_count)
            estimate = moments.complete_estimate(Estimate(effects, covariance), bias)
        return Effect.from_estimate(estimate, labels, estimand, query.level)

    def estimate_projection(self, on: BasisSpec, query: Query) -> Effect:
        estimand = f"{self.describe_estimand(query)}: coefficients of its best linear predictor"
        arm_index, rows = self.get_arm_index(query.arm), self.observations
        table = formulas.build_basis(rows.get_reported_rows(arm_index), on)
        self._build_identification_check(arm_index).check_basis(table)
        score, basis = self.compute_score(query.target, arm_index), table.to_numpy()
        fit = averages.project(score, rows.design, basis, _resolve_errors(query, "HC2"))
        formulas.check_leverage(fit.leverage, rows.get_reported_rows())
        estimate = ShapedEstimate(*(sandwich := fit.coefficients.estimate))
        if not query.errors:
            residual = score.numerator - score.denominator * (basis @ sandwich.value)
            # A cluster's rows share its leverage equally.
            sizes = rows.design.sum_by_cluster(np.ones(len(basis)))
            leverage = rows.design.broadcast_to_rows(fit.leverage / sizes)
            weights = averages.compute_projection_weights(score, rows.design, basis)
            quantities = ((weight, weight * residual) for weight in weights.T)
            estimate = self.complete_estimate(
                sandwich, quantities, query.target, arm_index, leverage
            )
        return Effect.from_estimate(estimate, table.columns, estimand, query.level)

    def estimate_curve(self, along: Role, query: Query) -> Curve:
        estimand, rows = self.describe_estimand(query), self.observations
        score = self.compute_score(query.target, arm_index := self.get_arm_index(query.arm))
        values = rows.get_reported_rows().resolve_values(along)
        data = smoothing.read_curve_data(score, rows.design, values, query.at)
        check = self._build_identification_check(arm_index)
        check.check_variable(to_floats("variable", values), data.points)
        smoothed = smoothing.smooth_scores(data, query.method, query.knots, query.bandwidth)
        fit = smoothed.band
        band = self.complete_estimate(fit.estimate, fit.iterate_rows(), query.target, arm_index)
        curve = build_confidence_band(smoothed, band, estimand, query, self.seed)
        return report_missing_rows(curve, data.is_present, self.estimate_group_effects, query)

    def complete_estimate(
        self,
        sandwich: Estimate,
        quantities: Iterable[tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]],
        target: str,
        arm_index: int,
        leverage: Float[np.ndarray, " rows"] | None = None,
    ) -> ShapedEstimate:
        """Add the shape and the bias of weighted sums of a score, given their weights and terms."""
        score = self.compute_score(target, arm_index)
        bias = self._compute_bias_numerator(score, target, arm_index)
        sample = self._build_sample(arm_index, target)
        return sample.estimate_shape(quantities, sandwich, bias, leverage)

    def estimate_subset_effects(
        self, group: Int[np.ndarray, " rows"], group_count: int, is_used: Bool[np.ndarray, " rows"]
    ) -> ShapedEstimate:
        """Estimate each group's effect of the first arm from the `is_used` rows alone."""
        score, design = self.compute_score("all", 1), self._restrict_design(is_used)
        sandwich = averages.group_effects(score, design, group, group_count)
        weight = design.weight / np.bincount(group, design.weight)[group]
        terms = weight * (score.numerator - sandwich.value[group])
        moments = self._build_sample(1, "all").estimate_moments(
            weight, terms, (group, group_count), weight
        )
        return moments.complete_estimate(
            sandwich, np.bincount(group, weight * self._stack_arms(self.compute_bias)[1])
        )

    def estimate_policy_effects(
        self,
        pairs: Sequence[tuple[Policy, Policy]],
        gains: Float[np.ndarray, "levels rows"],
        is_used: Bool[np.ndarray, " rows"] | bool = True,
    ) -> ShapedEstimate:
        """Estimate the mean gain of each pair's first policy over its second.

        `gains` holds each level's scores, up to a term that is common to the levels.
        """
        design, biases = self._restrict_design(is_used), self._stack_arms(self.compute_bias)
        weight, row = design.weight / design.weight.sum(), np.arange(len(design.weight))
        adjustment, stratum = self._compute_arm_adjustments(), self.observations.stratum
        columns = [gains[first, row] - gains[second, row] for first, second in pairs]
        sandwich = averages.estimate_means(columns, design)
        moments = ErrorMoments.concatenate(
            self._label_rows(
                first, second, adjustment * (1 * (stratum == first) - (stratum == second))
            ).estimate_moments(
                weight * (first != second), weight * (column - mean), leverage=weight
            )
            for (first, second), column, mean in zip(pairs, columns, sandwich.value, strict=True)
        )
        bias = [weight @ (biases[first, row] - biases[second, row]) for first, second in pairs]
        return moments.complete_estimate(sandwich, np.array(bias))

    def estimate_arm_means(self, scores: Float[np.ndarray, "levels rows"]) -> ShapedEstimate:
        """Estimate the mean potential outcomes from each level's `scores`."""
        design = self.observations.design
        weight, sandwich = (
            design.weight / design.weight.sum(),
            averages.estimate_means(scores, design),
        )
        adjustment, stratum = self._compute_arm_adjustments(), self.observations.stratum
        terms = weight * (scores - sandwich.value[:, None])
        moments = ErrorMoments.concatenate(
            self._label_rows(k, donor := int(k == 0), adjustment * (stratum == k)).estimate_moments(
                weight, terms[k], leverage=weight, effect_terms=terms[k] - terms[donor]
            )
            for k in range(len(scores))
        )
        # Only differences of the biases are estimated, so the arms share them.
        bias = self._stack_arms(self.compute_bias) @ weight
        estimate = moments.complete_estimate(sandwich, bias - bias.mean())
        shape = partial(self._estimate_difference_shape, range(len(scores)))
        return estimate._replace(difference_shape=shape)

    def build_subgroup_inputs(
        self, effect_function: AbstractEffectFunction, query: Query
    ) -> SubgroupInputs:
        rows, arm_index = self.observations, self.get_arm_index(query.arm)
        if are_scores := effect_function.is_constant:
            values = self.compute_score("all", arm_index).numerator
            name = "scores, which are mostly noise"
        else:
            values = effect_function.predict(None, query).estimate.to_numpy()
            name = "estimated effects"
        reported, estimate = rows.get_reported_rows(arm_index), self.estimate_group_effects
        return SubgroupInputs(
            reported, values, rows.design.weight, name, estimate, query, are_scores
        )

    def describe_estimand(self, query: Query) -> str:
        return f"Average treatment effect{TARGETS[query.target]}{self.describe_contrast(query.arm)}"

    def describe_contrast(self, arm: Hashable | None) -> str:
        if not self.levels:
            return " per unit of treatment"
        if self.arms is None:
            return ""
        return f", {'each arm' if arm is None else arm} minus {self.levels[0]}"

    def list_warnings(self) -> list[str]:
        rows, messages = self.observations, []
        cluster = rows.design.cluster if rows.has_detected_clusters else None
        if cluster is not None and is_assigned_by_group(rows.assignment_codes, cluster):
            messages.append(
                f"The treatment is constant within {rows.design.num_clusters:,} groups of rows "
                "that share covariate values, so they are used as clusters. The arms do not "
                "overlap within a group: the estimate assumes that, given the covariates' smooth "
                "effects, groups were assigned at random. Pass cluster= to name the groups."
            )
        return messages + check_sample_size(rows)

    def list_facts(self) -> dict[str, str]:
        """List the entries of a summary that describe the rows and the scores."""
        rows, levels = self.observations, self.levels
        contrast = "the effect of one more unit of treatment"
        counts = f"{len(rows.treatment_values):,}"
        if len(levels) == 2:
            contrast = f"{levels[1]!r} minus {levels[0]!r}"
            counts = format_arm_counts(rows.treatment_values == 1)
        elif levels:
            sizes = zip(levels, np.bincount(rows.treatment_values), strict=True)
            contrast = f"each arm minus {levels[0]!r}"
            counts += f" ({', '.join(f'{size:,} in {level!r}' for level, size in sizes)})"
        if "weights" in rows.values:
            counts += ", with sampling weights"
        if zero_weight_count := np.sum(~rows.is_retained) - len(rows.dropped or ()):
            counts += f"; {zero_weight_count:,} more have zero weight"
        if rows.design.num_clusters:
            counts += f", in {rows.design.num_clusters:,} clusters"
        name = "" if rows.treatment.name is None else f"{rows.treatment.name}: "
        return {
            "Estimand": f"{name}{contrast}, averaged over the population",
            "Rows": counts,
            **summarise_dropped_rows(rows.dropped),
            "Covariates": format_values(rows.covariates.columns.tolist(), 10),
        }

    def _estimate_difference_shape(
        self, arm_indices: Sequence[int], first: int, second: int
    ) -> ErrorShape:
        """Estimate the shape of the contrast of two arms, in which the control's scores cancel."""
        scores = [self.compute_score("all", k).numerator for k in range(1, len(self.levels))]
        gains = np.array([np.zeros_like(scores[0]), *scores])
        return self.estimate_policy_effects(
            [(arm_indices[first], arm_indices[second])], gains
        ).shape

    def _estimate_moments(
        self, target: str, arm_index: int, group: Int[np.ndarray, " rows"], group_count: int
    ) -> tuple[ErrorMoments, Float[np.ndarray, " groups"]]:
        """Estimate the sampling error and the bias of each group's average effect."""
        score, weight = self.compute_score(target, arm_index), self.observations.design.weight
        weight = weight / np.bincount(group, weight * score.denominator)[group]
        _, terms = self.compute_influence(target, arm_index, group, group_count, "HC0")
        moments = self._build_sample(arm_index, target).estimate_moments(
            weight, terms, (group, group_count), weight * score.denominator
        )
        bias = self._compute_bias_numerator(score, target, arm_index)
        return moments, np.zeros(group_count) if bias is None else np.bincount(group, weight * bias)

    def _compute_bias_numerator(
        self, score: Score, target: str, arm_index: int
    ) -> Float[np.ndarray, " rows"] | None:
        bias = self.compute_bias(target, arm_index)
        return None if bias is None else bias * score.denominator

    def _stack_arms(
        self, compute: Callable[[str, int], Float[np.ndarray, " rows"] | None]
    ) -> Float[np.ndarray, "levels rows"]:
        """Evaluate a method for each level against the control, with zeros for None."""
        zero = np.zeros(len(self.observations.treatment_values))
        parts = (compute("all", k) for k in range(1, max(len(self.levels), 2)))
        return np.array([zero, *(zero if part is None else part for part in parts)])

    def _restrict_design(self, is_used: Bool[np.ndarray, " rows"] | bool) -> averages.Design:
        design = self.observations.design
        return design._replace(weight=design.weight * is_used)

    def _build_sample(self, arm_index: int, target: str) -> ScoreSample:
        adjustment = self.compute_adjustment(target, arm_index)
        return self._label_rows(arm_index, 0, 0.0 if adjustment is None else adjustment)

    def _label_rows(
        self, treated: Policy, control: Policy, adjustment: Float[np.ndarray, " rows"] | float
    ) -> ScoreSample:
        rows = self.observations
        arm = np.where(rows.stratum == control, CONTROL, NEITHER)
        arm[rows.stratum == treated] = TREATED
        return ScoreSample(
            arm, rows.design.cluster, rows.outcome.values, adjustment, rows.has_normal_intervals
        )

    def _compute_arm_adjustments(self) -> Float[np.ndarray, " rows"]:
        """Compute the adjustment of each row's score for the mean outcome of its own level."""
        contrasts, stratum = self._stack_arms(self.compute_adjustment), self.observations.stratum
        contrasts[0] = -contrasts[1]
        return np.choose(stratum, contrasts)

    def _build_identification_check(self, arm_index: int) -> IdentificationCheck:
        rows = self.observations
        sources = {} if self.levels else {"treatment": rows.treatment_values}
        if "instrument" in rows.values:
            sources["instrument"] = 1.0 * factorize_sorted(rows.values["instrument"])[0]
        reported = rows.get_reported_rows(arm_index)
        return IdentificationCheck(reported, sources, self.get_treatment_residuals())


def _resolve_errors(query: Query, default: str) -> str:
    return query.errors or ("HC3" if query.target == "overlap" else default)

"""Bayesian inference on effects and their averages, from posterior draws."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.reported import Bins, Grouping, ReportedRows
from bayescate.data.table import Role, Table
from bayescate.data.values import to_floats
from bayescate.errors import InputError
from bayescate.inference import formulas, smoothing
from bayescate.inference.identification import IdentificationCheck
from bayescate.inference.populations import TARGETS, require_both_arms
from bayescate.results.components import (
    AbstractEffectFunction,
    AbstractInference,
    BasisSpec,
    GroupSpec,
)
from bayescate.results.curves import Curve, build_credible_band, report_missing_rows
from bayescate.results.diagnostics import Draws
from bayescate.results.effect import Effect
from bayescate.results.inputs import Inputs, annotate_new_groups, reject_new_row_roles
from bayescate.results.query import Query
from bayescate.results.subgroups import SubgroupInputs
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows

_Vector = Float[np.ndarray, " rows"]


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorInference(AbstractInference):
    """Averages and regressions of each draw of the effects, under the Bayesian bootstrap.

    Attributes
    ----------
    means
        The mean outcome at the `rows` whose effects are reported.
    treatment_levels
        The control and the treated level. A continuous treatment has none.
    treatment_unit
        For a continuous treatment, the increase that raises the contrast by one.
    propensity
        The propensity scores of `rows`. A sharp discontinuity has none.
    population_weight
        Weights under which `rows` represent the population, if they need any.
    location
        The estimand's suffix, which says where the effects apply.
    """

    inputs: Inputs
    means: PosteriorFunction
    rows: ReportedRows
    treatment_levels: tuple[Hashable, ...] = (0, 1)
    treatment_unit: float | None = None
    propensity: _Vector | None = None
    population_weight: _Vector | None = None
    location: str = ""

    unsupported_options = ("errors", "method", "bandwidth")

    @property
    def levels(self) -> list[Hashable]:
        return list(self.treatment_levels)

    def build_effects(
        self, scale: str = "difference", rows: Rows | None = None
    ) -> PosteriorFunction:
        """Build the posterior of the CATE at `rows`, by default the reported ones."""
        means = self.means if rows is None else replace(self.means, rows=rows)
        return self.inputs.likelihood.build_effect_function(means, scale, self.treatment_unit)

    @cached_property
    def ate_draws(self) -> dict[str, Draws]:
        weight = self._compute_target_weight(Query())
        group, seed = np.zeros(len(weight), int), self.inputs.run.seed
        effects = self.build_effects()
        sample, population = effects.compute_averages(group, weight, seed, self.population_weight)
        return {"ate": population[..., 0], "sample_ate": sample[..., 0]}

    def estimate_ate(self, query: Query) -> Effect:
        estimand = self._describe_estimand(query)
        if query.target == "all" and query.scale == "difference":
            draws = self.ate_draws["ate" if query.population else "sample_ate"][..., None].copy()
        else:
            draws = self._draw_averages(np.zeros(self.means.rows.features.num_rows, int), query)
        return Effect.from_draws(draws, None, estimand, query.level)

    def estimate_gate(self, by: GroupSpec, bins: Bins | None, query: Query) -> Effect:
        groups, cluster = self.rows.group_rows(by, bins), self.means.rows.group
        # A question about whole random-effect groups is about their effects too.
        if (
            self.inputs.groups is None
            or cluster is None
            or not self.inputs.groups.find_varying(cluster, groups.group_index).any()
        ):
            return self.estimate_group_effects(groups, query)
        return self._marginal.estimate_group_effects(groups, query)

    def estimate_group_effects(self, groups: Grouping, query: Query) -> Effect:
        estimand = f"{self._describe_estimand(query)}, by {groups.name}"
        if self.rows.arms:
            require_both_arms(*groups, self.rows.arms["treated"])
        self._identification_check.check_groups(groups)
        draws = self._draw_averages(groups.group_index, query)
        return Effect.from_draws(draws, groups.labels, estimand, query.level)

    def estimate_projection(self, on: BasisSpec, query: Query) -> Effect:
        estimand = f"{self._describe_estimand(query)}: coefficients of its best linear predictor"
        basis = formulas.build_basis(self.rows, on)
        self._identification_check.check_basis(basis)
        draws = self._marginal._draw_coefficients(basis.to_numpy(), query)
        return Effect.from_draws(draws, basis.columns, estimand, query.level)

    def estimate_curve(self, along: Role, query: Query) -> Curve:
        estimand = self._describe_estimand(query)
        weight, values = self._compute_target_weight(query), self.rows.resolve_values(along)
        effects = self._mean_effects
        basis = smoothing.select_spline_basis(effects, weight, values, query.at, query.knots)
        numbers = to_floats("variable", values)
        self._identification_check.check_variable(numbers, basis.points.to_numpy())
        coefficients = self._marginal._draw_coefficients(basis.at_rows, query)
        curve = build_credible_band(basis, coefficients, estimand, query.level, query.uniform)
        return report_missing_rows(
            curve, ~np.isnan(numbers), self._marginal.estimate_group_effects, query
        )

    def build_subgroup_inputs(
        self, effect_function: AbstractEffectFunction, query: Query
    ) -> SubgroupInputs:
        effects, weight = self._mean_effects, np.ones(len(self._mean_effects))
        return SubgroupInputs(
            self.rows,
            effects,
            weight,
            "estimated effects",
            self._marginal.estimate_group_effects,
            query,
        )

    def describe_scale(self, scale: str) -> str:
        """Return the estimand's suffix for `scale`, or reject a scale that the model lacks."""
        return self.inputs.likelihood.describe_scale(
            self.inputs.outcome, scale, self.treatment_unit is not None
        )

    @cached_property
    def _identification_check(self) -> IdentificationCheck:
        treatment = np.asarray(self.means.rows.contrast, float)
        return IdentificationCheck(self.rows, {} if self.rows.arms else {"treatment": treatment})

    @cached_property
    def _mean_effects(self) -> _Vector:
        return self._marginal.build_effects().compute_mean()

    @cached_property
    def _marginal(self) -> Self:
        """The same inference averaged over the random effects, for questions about covariates."""
        if self.inputs.groups is None:
            return self
        return replace(self, means=self.inputs.marginalize_groups(self.means))

    def _describe_estimand(self, query: Query) -> str:
        kind = "Average" if query.population else "Sample average"
        suffix = self.location + TARGETS[query.target] + self.describe_scale(query.scale)
        return f"{kind} treatment effect{suffix}"

    def _compute_target_weight(self, query: Query) -> _Vector:
        # At a cutoff, the treated and the controls are one population.
        is_one_population = query.population and self.population_weight is not None
        if query.target == "all" or (is_one_population and query.target != "overlap"):
            return np.ones_like(np.asarray(self.means.rows.contrast))
        if not self.rows.arms:
            raise InputError("A continuous treatment has no arms. Use target='all'.")
        if query.target != "overlap":
            return self.rows.arms[query.target]
        if self.propensity is None:
            raise InputError("A sharp discontinuity has no overlap population. Use target='all'.")
        propensity = np.clip(self.propensity, 1e-12, 1 - 1e-12)
        return propensity * (1 - propensity)

    def _draw_averages(
        self, group: Int[np.ndarray, " rows"], query: Query
    ) -> Float[np.ndarray, "chain draw groups"]:
        weight = self._compute_target_weight(query)
        seed = self.inputs.run.seed if query.population else None

        def average_function(function: PosteriorFunction) -> Float[np.ndarray, "chain draw groups"]:
            return function.compute_averages(group, weight, seed, self.population_weight)[-1]

        if query.scale == "difference":
            return average_function(self.build_effects())
        arms = (self.inputs.likelihood.build_arm_function(self.means, arm) for arm in (-0.5, 0.5))
        control, treated = map(average_function, arms)
        return treated / control

    def _draw_coefficients(
        self, basis: Float[np.ndarray, "rows columns"], query: Query
    ) -> Float[np.ndarray, "chain draw columns"]:
        weight = 1.0 * self._compute_target_weight(query)
        if query.population and self.population_weight is not None:
            weight = weight * self.population_weight
        seed = self.inputs.run.seed if query.population else None
        return self.build_effects().compute_regressions(basis, weight, seed)


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorEffect(AbstractEffectFunction):
    """The posterior of the CATE. `encode_rows` converts new rows to the model's features."""

    inference: PosteriorInference
    training_index: pd.Index
    encode_rows: Callable[[pd.DataFrame, Query], Rows]
    takes_propensity: bool = False

    @property
    def row_roles(self) -> tuple[str, ...]:
        roles = ("propensity",) if self.takes_propensity else ()
        return roles if self.inference.inputs.groups is None else (*roles, "random_effects")

    def predict(self, new_data: Table | None, query: Query) -> Effect:
        inference = self.inference
        suffix = inference.location + inference.describe_scale(query.scale)
        if new_data is None:
            reject_new_row_roles(propensity=query.propensity, random_effects=query.random_effects)
            index, rows = self.training_index, inference.means.rows
        else:
            frame = inference.inputs.schema.read_frame(new_data)
            index, rows = frame.index, self.encode_rows(frame, query)
        estimand = annotate_new_groups(f"Conditional average treatment effect{suffix}", rows)
        effects = inference.build_effects(query.scale, rows)
        effect = effects.summarize_rows(index, estimand, query.level)
        if query.scale == "ratio" and (count := np.sum(np.asarray(effect.lower) < 0)):
            raise InputError(
                f"scale='ratio' is undefined in {count:,} rows, whose mean may be negative. "
                "Use gate, or a likelihood with a log link."
            )
        return effect

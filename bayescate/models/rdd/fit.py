"""A Bayesian fit of a sharp regression discontinuity."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayescate.data.table import Role, Table, resolve_role
from bayescate.errors import InputError
from bayescate.inference.populations import format_arm_counts
from bayescate.models.rdd.local_polynomial.jump import Jump, estimate_jump
from bayescate.models.rdd.strips import Discontinuity, Distance
from bayescate.results.causal import CausalFit
from bayescate.results.diagnostics import Draws
from bayescate.results.effect import Effect
from bayescate.results.fit import PosteriorFit
from bayescate.results.formatting import format_number
from bayescate.results.inputs import annotate_new_groups, reject_new_row_roles
from bayescate.results.plot_data import CutoffPlotData
from bayescate.results.posterior_inference import PosteriorEffect, PosteriorInference
from bayescate.results.query import Query
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term
from bayescate.results.training_data import TrainingData
from bayescate.runtime.stored_classes import store_as

_MAX_INVALID_SHARE = 0.01
_MIN_DISTINCT_VALUES = 3
_POINTS, _MAX_AVERAGED_ROWS, _WINDOWS = 20, 500, 10


@store_as("given_rows")
@dataclass(frozen=True, eq=False, repr=False)
class InputRows:
    """Every complete row that was given, whether or not the model describes it."""

    covariates: pd.DataFrame
    distance: Distance
    outcome: Float[np.ndarray, " rows"]
    rule_checked: bool


@store_as("discontinuity_fit", input_rows="given", extra_facts="remarks")
@dataclass(frozen=True, eq=False, repr=False)
class DiscontinuityFit(PosteriorFit, CausalFit):
    """A Bayesian fit of a sharp regression discontinuity.

    Its effects are at the cutoff, and are reported for the rows in the identification strip.

    Attributes
    ----------
    extra_facts : dict of str
        The summary's entries about this model's settings and limitations.

    References
    ----------
    Alcantara, Wang, Hahn and Lopes (2024). Modified BART for learning heterogeneous effects
    in regression discontinuity designs. arXiv:2407.14365.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.lee_rd(1000)
    >>> fit = bc.spline_rdd(sample.data, **sample.roles, progress=False)
    >>> effect, baseline = fit.ate(), fit.local_polynomial.estimate
    >>> lines = fit.fitted_lines()
    """

    contrast: Float[np.ndarray, " rows"]
    design: Discontinuity
    input_rows: InputRows
    mean_terms: tuple[Term, ...]
    extra_facts: dict[str, str]

    _row_quantity = "cate"

    @property
    def treated(self) -> Bool[np.ndarray, " rows"]:
        """Which of the training rows were treated."""
        return self.contrast > 0

    @property
    def bandwidth(self) -> float:
        """The strip's half-width."""
        return self.design.bandwidth

    @property
    def invalid_leaves(self) -> int:
        """Stored leaves that touch the strip, have too small a share in it, and could not split."""
        return self._sum_diagnostic("invalid_leaves")

    @cached_property
    def local_polynomial(self) -> Jump:
        """The local linear fit of the same rows, without covariates, at its own bandwidth."""
        distance = self.input_rows.distance
        return estimate_jump(
            distance, self.design.cutoff.is_treated(distance), self.input_rows.outcome
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        messages = list(super().warnings)
        messages += self.inputs.likelihood.list_warnings(self._fitted_model)
        cutoff = self.design.cutoff
        distance = self._strip_distance
        if self.invalid_leaves > _MAX_INVALID_SHARE * self._sum_diagnostic("leaves"):
            messages.append(
                f"{self.invalid_leaves / self._sum_diagnostic('leaves'):.1%} of leaves touch the "
                "strip but have under strip_share of their rows in it, so distant rows affect the "
                "estimate. Lower min_leaf, or raise min_side or bandwidth."
            )
        distinct = np.bincount(cutoff.is_treated(np.unique(distance)), minlength=2).min()
        if distinct < _MIN_DISTINCT_VALUES:
            messages.append(
                f"One half of the strip holds only {distinct} distinct values of the running "
                "variable, so the effect is weakly identified apart from the trend."
            )
        if not self.input_rows.rule_checked:
            nearby = np.sum(np.abs(distance) <= self.design.near)
            messages += cutoff.list_heaping_warnings(int(np.sum(distance == 0)), int(nearby))
        return tuple(messages)

    def predict(
        self,
        new_data: Table | None = None,
        *,
        running: Role | None = None,
        random_effects: Role | None = None,
        level: float = 0.95,
    ) -> Effect:
        """Estimate the mean outcome at each row's running value, in the arm assigned to it.

        Parameters
        ----------
        new_data : data frame or 2-D array, optional
            Rows whose columns are matched by name. By default, the training rows.
        running : column name or vector, optional
            The running variable of `new_data`. By default, the column that the fit used.
        random_effects : column name or vector, optional
            The group labels of `new_data`. By default, the column that the fit used. A row with
            a missing or new label gets the average over groups.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed like the rows. The default `bart_rdd` models only the strip, so it gives NaN for
            new rows outside it.
        """
        if new_data is None:
            reject_new_row_roles(running=running, random_effects=random_effects)
            index = self.inputs.covariates.index
            return self._build_means(self._fitted_rows).summarize_rows(index, "Mean outcome", level)
        frame, name = self.inputs.schema.read_frame(new_data), self.design.cutoff.name
        if running is None and name is None:
            raise InputError("The fit took running as a vector, so new rows need running= too.")
        values = resolve_role(frame, "running", name if running is None else running)
        distance = self.design.compute_distance(values)
        rows = self._encode_rows(frame, distance, random_effects)
        is_outside = ~self.design.is_modelled(distance)
        rows = rows._replace(contrast=np.where(is_outside, np.nan, np.asarray(rows.contrast)))
        note = f" (NaN for {is_outside.sum():,} rows beyond the strip)" if is_outside.any() else ""
        estimand = annotate_new_groups(f"Mean outcome{note}", rows)
        return self._build_means(rows).summarize_rows(frame.index, estimand, level)

    def fitted_lines(self, *, level: float = 0.95) -> pd.DataFrame:
        """Estimate the mean outcome along the running variable, on each side across the strip.

        Each point averages the model over the covariates of the rows near it, on either side.

        Parameters
        ----------
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        pandas.DataFrame
            The columns of an `Effect`, with "running" and "treated".
        """
        distance, frame = self._strip_distance, self.inputs.covariates.iloc[self._strip_indices]
        is_treated = self.design.cutoff.is_treated
        limits = np.array([distance.min(), np.nextafter(0, -1), np.nextafter(0, 1), distance.max()])
        grid = np.concatenate([np.linspace(a, b, _POINTS) for a, b in limits.reshape(2, 2)])
        subsample = np.argsort(distance)[:: -(-len(distance) // _MAX_AVERAGED_ROWS)]
        squares = ((distance[subsample] - grid[:, None]) * _WINDOWS / np.ptp(distance)) ** 2
        weight = np.exp((squares.min(axis=1, keepdims=True) - squares) / 2).ravel()
        point = np.arange(len(grid)).repeat(len(subsample))
        rows = self._encode_rows(frame.iloc[np.tile(subsample, len(grid))], grid[point], None)
        (draws,) = self._build_means(rows).compute_averages(point, weight)
        running = pd.Index(self.design.cutoff.to_running_values(grid), name="running")
        table = Effect.from_draws(draws, running, "Mean outcome", level).to_frame()
        return table.assign(treated=is_treated(grid)).reset_index()

    @cached_property
    def inference(self) -> PosteriorInference:
        in_strip = self.design.is_in_strip(self.input_rows.distance)
        treated = self.treated[self._strip_indices]
        rows = self._select_reported_rows(self.input_rows.covariates, in_strip, treated)
        weight = self.design.compute_population_weight(self._strip_distance)
        return PosteriorInference(
            self.inputs,
            self._build_means(self._build_effect_rows()),
            replace(rows, quantile_weight=weight),
            population_weight=weight,
            location=" at the cutoff",
        )

    @property
    def effect_function(self) -> PosteriorEffect:
        index = self.inputs.covariates.index[self._strip_indices]
        return PosteriorEffect(self.inference, index, self._encode_effect_rows)

    def get_cutoff_data(self) -> CutoffPlotData:
        distance, lines, ate = self.input_rows.distance, self.fitted_lines(), self.ate()
        outcome = pd.Series(self.input_rows.outcome, name=self.inputs.outcome.name)
        rows = distance, outcome, np.ones(len(distance))
        return CutoffPlotData(self.design.cutoff, *rows, lines, ate, self.bandwidth, "Strip")

    def get_refit_options(self) -> dict[str, Any]:
        # Selected again among a strip's rows alone, the bandwidth would be far too narrow.
        rule = self.design.cutoff
        max_distance = np.abs(rule.to_running_values(self._distance) - rule.cutoff).max()
        return {"bandwidth": min(self.local_polynomial.bandwidth, max_distance)}

    def get_training_data(self) -> TrainingData:
        rule, index = self.design.cutoff, self.inputs.covariates.index
        running = pd.Series(rule.to_running_values(self._distance), index, name=rule.name)
        roles = {"running": running}
        return self._build_training_data(roles, cutoff=rule.cutoff, side=rule.side, ties=rule.ties)

    @cached_property
    def _distance(self) -> Distance:
        return self.input_rows.distance[self.design.is_modelled(self.input_rows.distance)]

    @property
    def _strip_distance(self) -> Distance:
        return self._distance[self._strip_indices]

    @cached_property
    def _strip_indices(self) -> Int[np.ndarray, " chosen"]:
        return np.flatnonzero(self.design.is_in_strip(self._distance))

    @property
    def _fitted_rows(self) -> Rows:
        columns = self.design.build_columns(self.inputs.covariates, self._distance)
        return super()._fitted_rows._replace(contrast=self.contrast, columns=columns)

    def _build_effect_rows(self) -> Rows:
        """Move the rows in the strip to the cutoff."""
        rows = super()._fitted_rows._replace(contrast=self.contrast).take(self._strip_indices)
        frame = self.inputs.covariates.iloc[self._strip_indices]
        zeros = np.zeros(len(self._strip_indices))
        leading = self.design.encode_leading_features(zeros).astype(rows.features.bins.dtype)
        bins = np.vstack([leading, rows.features.bins[len(leading) :]])
        columns = self.design.build_columns(frame, zeros)
        return rows._replace(features=replace(rows.features, bins=bins), columns=columns)

    def _build_model_terms(self, part_index: int) -> tuple[Term, ...]:
        size = len(self.mean_terms) // len(self.inputs.list_parts())
        return self.mean_terms[part_index * size : (part_index + 1) * size]

    def _encode_effect_rows(self, frame: pd.DataFrame, query: Query) -> Rows:
        return self._encode_rows(frame, np.zeros(len(frame)), query.random_effects)

    def _build_row_function(self) -> PosteriorFunction:
        return self.inference.build_effects()

    def _draw_estimates(self) -> dict[str, Draws]:
        return self.inference.ate_draws

    def _encode_rows(
        self, frame: pd.DataFrame, distance: Distance, random_effects: Role | None
    ) -> Rows:
        design, columns = self.design, self.design.build_columns(frame, distance)
        rows = self.inputs.encode_rows(
            frame, random_effects, design.encode_leading_features(distance)
        )
        return rows._replace(contrast=design.cutoff.is_treated(distance) - 0.5, columns=columns)

    def _list_facts(self) -> dict[str, str]:
        design, population = self.design, "the strip's rows"
        scale = self.inference.describe_scale("difference")
        if self.inference.population_weight is not None:
            population += (
                ": evenly in sample_ate, and weighted to represent those at the cutoff in ate"
            )
        return {
            "Estimand": f"treated minus untreated at the cutoff{scale}, averaged over {population}",
            "Treated": design.cutoff.rule,
            "Rows": format_arm_counts(design.cutoff.is_treated(self.input_rows.distance)),
            "Strip": f"within {design.bandwidth:.4g} of the cutoff: "
            + format_arm_counts(self.treated[self._strip_indices]),
            **self.extra_facts,
            "Local polynomial": self._describe_local_polynomial(),
        }

    def _describe_local_polynomial(self) -> str:
        try:
            jump = self.local_polynomial
        except InputError:
            return "none: too few rows or distinct values lie near the cutoff"
        estimate, lower, upper = map(format_number, (jump.estimate, *jump.compute_interval()))
        return (
            f"{estimate}, with robust 95% interval {lower} to {upper} (linear, without covariates, "
            f"bandwidth {jump.bandwidth:.4g})"
        )

"""The steps that every Bayesian discontinuity estimator shares, before and after its own model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayescate.data.schema import Schema, resolve_max_bins
from bayescate.data.table import Role, Roles
from bayescate.data.treatment import check_arm_sizes
from bayescate.data.values import Outcome
from bayescate.errors import InputError, check_number
from bayescate.likelihoods import resolve_likelihood
from bayescate.models.builders import INSTRUMENT
from bayescate.models.estimator import KernelFactory, Prepared, make_problem
from bayescate.models.options import SamplerOptions, gather_inputs
from bayescate.models.rdd.cutoff import Cutoff, read_design
from bayescate.models.rdd.fit import DiscontinuityFit, InputRows
from bayescate.models.rdd.strips import Discontinuity, Distance, find_covering_bandwidth
from bayescate.models.sampler_problem import Output, Problem
from bayescate.results.inputs import Inputs, Run
from bayescate.results.likelihood import AbstractLikelihood, select_part_draws
from bayescate.results.terms import Term, set_arm

_REPORTED_SHARE_OF_SD = 0.1
_MIN_REPORTED = 20, 3  # Rows and distinct values.


@dataclass(frozen=True, eq=False, kw_only=True)
class DiscontinuityOptions(SamplerOptions):
    """The arguments of the Bayesian estimators of a discontinuity."""

    running: Role
    cutoff: float
    side: str
    ties: str
    bandwidth: float | None = None


@dataclass(frozen=True, eq=False)
class Assignment:
    """Checked roles, with the rule that assigns their rows to the arms."""

    options: DiscontinuityOptions
    roles: Roles
    cutoff: Cutoff
    likelihood: AbstractLikelihood
    outcome: Outcome
    schema: Schema
    max_bins: int

    @classmethod
    def from_options(cls, options: DiscontinuityOptions) -> "Assignment":
        data, rule = options.data, (options.cutoff, options.side, options.ties)
        provided = {"outcome": options.outcome, "running": options.running}
        provided |= {"treatment": options.treatment} | options.noise_roles
        roles, cutoff = read_design(data, provided, options.covariates, rule, options.missing)
        likelihood, outcome = resolve_likelihood(options.likelihood, roles.values["outcome"])
        by_rule = cutoff.is_treated(cutoff.compute_distance(roles.values["running"]))
        cutoff.check_treatment(roles.values.get("treatment"), options.treated, by_rule)
        check_arm_sizes(by_rule)
        frame, transformed = roles.covariates, likelihood.transform_outcome(outcome)
        max_bins = resolve_max_bins(options.max_bins, frame)
        schema = Schema.from_table(data, frame, transformed, options.categorical, max_bins)
        return cls(options, roles, cutoff, likelihood, outcome, schema, max_bins)

    @property
    def running(self) -> pd.Series:
        return self.roles.values["running"]

    @cached_property
    def distance(self) -> Distance:
        return self.cutoff.compute_distance(self.running)

    def find_min_bandwidth(self, rows: int, distinct: int = 1) -> float:
        """The minimum bandwidth with this many rows and distinct values on each side, or all."""
        requirements = (self.distance, rows), (np.unique(self.distance), distinct)
        is_treated = self.cutoff.is_treated
        return max(find_covering_bandwidth(v, is_treated(v), count) for v, count in requirements)

    def resolve_reported_bandwidth(self) -> float:
        """For a model of all rows, whose strip only selects the effects to report."""
        if (provided := self.options.bandwidth) is None:
            min_bandwidth = self.find_min_bandwidth(*_MIN_REPORTED)
            return max(_REPORTED_SHARE_OF_SD * self.distance.std(), min_bandwidth)
        self.check_strip(provided, 1, "a row")
        return provided

    def check_strip(self, bandwidth: float, min_rows: int, requirement: str) -> None:
        check_number("bandwidth", bandwidth, 0)
        strip = Discontinuity(self.cutoff, bandwidth)
        distance = strip.compute_distance(self.running)
        inside = self.cutoff.is_treated(distance[strip.is_in_strip(distance)])
        if min(inside.sum(), (~inside).sum()) < min_rows:
            raise InputError(
                f"Within bandwidth={bandwidth:g} of the cutoff there are {inside.sum():,} treated "
                f"and {(~inside).sum():,} untreated rows; each side needs {requirement}. "
                "Widen the strip."
            )

    def build_inputs(self, design: Discontinuity, run: Run) -> Inputs:
        """The rows that the model describes."""
        distance = design.compute_distance(self.running)
        schema = replace(self.schema, leading_widths=design.widths)
        features = schema.encode(self.roles.covariates, design.encode_leading_features(distance))
        inputs = gather_inputs(
            self.roles, self.likelihood, self.outcome, schema, features, run, False
        )
        return inputs.take(design.is_modelled(distance))

    def prepare(
        self,
        method: str,
        design: Discontinuity,
        inputs: Inputs,
        factories: Sequence[KernelFactory],
        mean_terms: Callable[[Mapping[str, Any]], tuple[Term, ...]],
        extra_facts: Callable[[DiscontinuityFit], dict[str, str]] = lambda fit: {},
        splits_on_arm: bool = False,
    ) -> Prepared[DiscontinuityFit]:
        """Make the problem. `mean_terms` says how its draws add up to the mean.

        `splits_on_arm` says that an effect is a forest's difference between the arms in feature 0.
        """
        distance = design.compute_distance(self.running)
        is_rule_checked = "treatment" in self.roles.values
        all_rows = InputRows(self.roles.covariates, distance, self.outcome.values, is_rule_checked)
        distance = distance[design.is_modelled(distance)]
        treated = self.cutoff.is_treated(distance)
        columns = {
            name: np.where(treated, values[1], values[0]) if values.ndim == 3 else values
            for name, values in design.build_columns(inputs.covariates, distance).items()
        }
        is_near = np.abs(distance) <= design.near
        columns[INSTRUMENT] = np.float32(
            is_near * (treated - treated[is_near].sum() / max(is_near.sum(), 1))
        )

        def build_fit(output: Output) -> DiscontinuityFit:
            draws, info, _ = output.trace
            parts = (select_part_draws(draws, index) for index in range(len(factories)))
            terms = tuple(term for part in parts for term in mean_terms(part))
            fit = DiscontinuityFit(
                method, inputs, draws, info, treated - 0.5, design, all_rows, terms, {}
            )
            return replace(fit, extra_facts=extra_facts(fit))

        def tabulate_at_cutoff(problem: Problem) -> Problem:
            leading = design.encode_leading_features(np.zeros(len(all_rows.distance)))
            features = inputs.schema.encode(all_rows.covariates, leading)
            arms = (0, 1) if splits_on_arm else (None,)
            return problem.tabulate_forests(np.hstack([set_arm(features, z).bins for z in arms]))

        problem = make_problem(factories, inputs, treated - 0.5, columns)
        return Prepared(problem, build_fit, self.options.progress, tabulate_at_cutoff)

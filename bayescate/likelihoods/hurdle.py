"""A two-part model, for an outcome that is often exactly zero."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bayescate.data.values import Outcome, describe_role
from bayescate.errors import InputError
from bayescate.likelihoods.log_normal import LogNormalLikelihood
from bayescate.likelihoods.normal import NormalLikelihood
from bayescate.likelihoods.probit import ProbitLikelihood
from bayescate.likelihoods.semiparametric import clip_at_zero
from bayescate.results.composition import combine_functions, divide_function
from bayescate.results.diagnostics import Draws
from bayescate.results.likelihood import (
    AbstractLikelihood,
    FittedModel,
    Part,
    RowDraws,
    select_part_draws,
)
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Values
from bayescate.runtime.stored_classes import store_as

_INDICATOR = ProbitLikelihood(0.0, 1.0)


@store_as("hurdle_likelihood")
@dataclass(frozen=True)
class HurdleLikelihood(AbstractLikelihood):
    """A probit model of whether the outcome is nonzero, and an independent model of it if so.

    Attributes
    ----------
    nonzero
        The likelihood of the nonzero values. The outcome has the centre and scale that it needs.
    """

    nonzero: AbstractLikelihood

    has_noise_scale = False
    has_equal_precision = False

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> tuple[Self, Outcome]:
        values = outcome.values[outcome.values != 0]
        if len(values) == len(outcome.values) or not np.ptp(values):
            raise InputError(
                f"{describe_role('outcome', pd.Series(name=outcome.name))} needs zeros and at "
                "least two other values for likelihood='hurdle'. Use likelihood='auto'."
            )
        kind = LogNormalLikelihood if values.min() > 0 else NormalLikelihood
        nonzero, scaled = kind.from_outcome(outcome.replace_values(values))
        return cls(nonzero), replace(outcome, centre=scaled.centre, scale=scaled.scale)

    def list_parts(self, outcome: Outcome) -> list[Part]:
        is_nonzero = outcome.values != 0
        # The first part ignores the other rows, but its priors are calibrated on all of them.
        values = np.where(
            is_nonzero, outcome.values, np.resize(outcome.values[is_nonzero], len(is_nonzero))
        )
        return [
            Part(self.nonzero, replace(outcome, values=values), is_nonzero),
            *_INDICATOR.list_parts(Outcome(outcome.name, 1.0 * is_nonzero, 0.0, 1.0)),
        ]

    def transform_outcome(self, outcome: Outcome) -> Outcome:
        return outcome.replace_values(outcome.values)

    def build_mean_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        return self._combine_parts(operator.mul, model, rows)

    def build_noise_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        noise = self.nonzero.build_noise_function(self._split_model(model)[0], rows)
        return self._combine_parts(_compute_sd, model, rows, noise)

    def describe_distribution(self, model: FittedModel) -> str:
        nonzero = self.nonzero.describe_distribution(model)
        return f"hurdle: probit for being nonzero, then {nonzero}"

    def summarize_parameters(self, model: FittedModel) -> dict[str, Draws]:
        return self.nonzero.summarize_parameters(model)

    def compute_log_density(self, model: FittedModel) -> RowDraws:
        nonzero, indicator = self._split_model(model)
        conditional = indicator.outcome.values * self.nonzero.compute_log_density(nonzero)
        return _INDICATOR.compute_log_density(indicator) + conditional

    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        nonzero, indicator = self._split_model(model)
        values = self.nonzero.simulate_outcomes(nonzero, generator)
        return _INDICATOR.simulate_outcomes(indicator, generator) * values

    def _split_model(self, model: FittedModel) -> list[FittedModel]:
        return [
            model._replace(
                outcome=part.outcome,
                terms=select_part_draws(model.terms, index),
                predictors=(model.predictors[index],),
            )
            for index, part in enumerate(self.list_parts(model.outcome))
        ]

    def _combine_parts(
        self,
        operation: Callable[..., Values],
        model: FittedModel,
        rows: Rows,
        *others: PosteriorFunction,
    ) -> PosteriorFunction:
        """Apply `operation` to the probability, the nonzero mean and `others`, in a common unit."""
        nonzero, indicator = self._split_model(model)
        means = self.nonzero.build_mean_function(nonzero, rows)
        if self.nonzero.has_identity_link and model.outcome.values.min() >= 0:
            means = clip_at_zero(means)
        operands = (divide_function(each, means.scale) for each in (means, *others))
        probability = _INDICATOR.build_mean_function(indicator, rows)
        return replace(combine_functions(operation, probability, *operands), scale=means.scale)


def _compute_sd(probability: Values, mean: Values, sd: Values) -> Values:
    return (probability * (sd**2 + (1 - probability) * mean**2)) ** 0.5

"""Counts, under a log link."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from jaxtyping import Float
from scipy.special import betaln, xlogy

from bayescate.data.values import Outcome, describe_role
from bayescate.errors import InputError
from bayescate.kernels import NegativeBinomial
from bayescate.likelihoods.log_normal import read_exponential
from bayescate.results.composition import combine_functions
from bayescate.results.diagnostics import Draws
from bayescate.results.likelihood import AbstractLikelihood, FittedModel, Kernels, RowDraws
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term, Values
from bayescate.runtime.stored_classes import store_as


@store_as("negative_binomial_likelihood")
@dataclass(frozen=True)
class NegativeBinomialLikelihood(AbstractLikelihood):
    """The mean m is the average count times ``exp(predictor)``; the variance, ``m + m**2 / k``."""

    has_noise_scale = False
    has_equal_precision = False

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> tuple[Self, Outcome]:
        if not is_count(outcome.values):
            raise InputError(
                f"{describe_role('outcome', pd.Series(name=outcome.name))} has negative or "
                "fractional values, but likelihood='negative_binomial' needs counts."
            )
        return cls(), outcome

    def encode_outcome(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return outcome.values.astype(np.float32)

    def build_kernels(
        self, outcome: Outcome, noise_kernels: Kernels, treatment: tuple[str, str] | None
    ) -> Kernels:
        return {"shape": NegativeBinomial("shape", np.float32(np.log(outcome.values.mean())))}

    def get_predictor_unit(self, outcome: Outcome) -> float:
        return 1.0

    def build_mean_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        read, average = Partial(read_exponential, 1.0), float(model.outcome.values.mean())
        return replace(model.build_predictor(rows), read=read, scale=average)

    def build_noise_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        shape = PosteriorFunction((Term(None, model.terms["shape"][:, None]),), rows, model.chains)
        return combine_functions(_compute_sd, self.build_mean_function(model, rows), shape)

    def describe_distribution(self, model: FittedModel) -> str:
        return "negative binomial"

    def summarize_parameters(self, model: FittedModel) -> dict[str, Draws]:
        return {"shape": model.terms["shape"].astype(float).reshape(model.chains, -1)}

    def compute_log_density(self, model: FittedModel) -> RowDraws:
        (mean, shape), count = self._compute_draws(model), model.outcome.values
        log_coefficient = -betaln(shape, count + 1) - np.log(shape + count)
        return (
            log_coefficient + xlogy(count, mean / (mean + shape)) - shape * np.log1p(mean / shape)
        )

    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        mean, shape = self._compute_draws(model)
        return generator.poisson(generator.gamma(shape, mean / shape)).astype(float)

    def _compute_draws(self, model: FittedModel) -> tuple[RowDraws, RowDraws]:
        mean = self.build_mean_function(model, model.rows).compute_draws()
        return mean, self.summarize_parameters(model)["shape"][..., None]


def is_count(values: Float[np.ndarray, " rows"]) -> bool:
    return bool(values.min() >= 0 and (values == values.round()).all())


def _compute_sd(mean: Values, shape: Values) -> Values:
    return (mean + mean**2 / shape) ** 0.5

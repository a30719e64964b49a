"""A positive outcome whose logarithm has normal noise."""

import operator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from jaxtyping import Float

from bayescate.data.values import Outcome, describe_role
from bayescate.errors import InputError
from bayescate.kernels import Smearing
from bayescate.likelihoods.normal import NormalLikelihood, build_sigma_function, describe_variance
from bayescate.results.composition import combine_functions
from bayescate.results.diagnostics import Draws
from bayescate.results.likelihood import AbstractLikelihood, FittedModel, Kernels, RowDraws
from bayescate.results.namespace import get_namespace, promote_on_host
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Chunk, Rows, Term, Values
from bayescate.runtime.stored_classes import store_as


@store_as("log_normal_likelihood")
@dataclass(frozen=True)
class LogNormalLikelihood(AbstractLikelihood):
    """``log(y) ~ Normal(predictor, sigma)``. The outcome's centre and scale are those of its logs.

    The mean is ``exp(predictor)`` times a smearing factor, which does not assume normal noise.
    """

    has_noise_scale = True
    has_equal_precision = True

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> tuple[Self, Outcome]:
        if count := np.sum(outcome.values <= 0):
            raise InputError(
                f"{describe_role('outcome', pd.Series(name=outcome.name))} is zero or negative in "
                f"{count:,} rows, so likelihood='log_normal' cannot apply. Use likelihood='auto'."
            )
        logs = outcome.replace_values(np.log(outcome.values))
        return cls(), replace(logs, values=outcome.values)

    def transform_outcome(self, outcome: Outcome) -> Outcome:
        return replace(outcome, values=np.log(outcome.values))

    def encode_outcome(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        return self.transform_outcome(outcome).standardize()

    def build_kernels(
        self, outcome: Outcome, noise_kernels: Kernels, treatment: tuple[str, str] | None
    ) -> Kernels:
        smearing = Smearing("smearing", treatment, np.float32(outcome.scale))
        return noise_kernels | {"smearing": smearing}

    def build_mean_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        predictor, outcome = model.build_predictor(rows), model.outcome
        terms = (*predictor.terms, Term(None, *np.hsplit(model.terms["smearing"], 2)))
        read = Partial(read_exponential, outcome.scale)
        return replace(predictor, terms=terms, read=read, scale=float(np.exp(outcome.centre)))

    def build_noise_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        means = self.build_mean_function(model, rows)
        variation = combine_functions(_compute_variation, build_sigma_function(model, rows))
        product = combine_functions(operator.mul, replace(means, scale=1.0), variation)
        return replace(product, scale=means.scale)

    def describe_distribution(self, model: FittedModel) -> str:
        return f"log-normal{describe_variance(model)}"

    def summarize_parameters(self, model: FittedModel) -> dict[str, Draws]:
        sigmas = NormalLikelihood().summarize_parameters(model)
        return {name.replace("sigma", "sigma_of_log"): draws for name, draws in sigmas.items()}

    def compute_log_density(self, model: FittedModel) -> RowDraws:
        logs = self.transform_outcome(model.outcome)
        return NormalLikelihood().compute_log_density(model._replace(outcome=logs)) - logs.values

    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        return np.exp(NormalLikelihood().simulate_outcomes(model, generator))


def read_exponential(unit: float, chunk: Chunk, contrast: float | None = None) -> Values:
    """Invert a log link. A new group's random effects have the fitted groups' mean and variance.

    Under their population's posterior, the mean would be infinite.
    """
    logs = promote_on_host(unit * chunk.mean(contrast))
    for draw, factor in chunk.list_new_group_terms(contrast):
        shift, variance = draw.effects.mean(axis=1) - draw.mean, draw.effects.var(axis=1)
        logs = logs + unit * factor * (shift[:, None] + unit * factor * variance[:, None] / 2)
    return get_namespace(logs).exp(logs)


def _compute_variation(sigma: Values) -> Values:
    """Return the coefficient of variation of a log-normal variable."""
    return get_namespace(sigma).expm1(sigma**2) ** 0.5

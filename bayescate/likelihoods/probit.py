"""An outcome with two levels, under a probit link."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import log_ndtr, ndtri

from bayescate.data.values import Outcome, describe_role
from bayescate.errors import InputError
from bayescate.kernels import Probit
from bayescate.results.likelihood import AbstractLikelihood, FittedModel, Kernels, RowDraws
from bayescate.results.namespace import (
    get_namespace,
    get_special_functions,
    promote_on_host,
)
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Chunk, Rows, Term, Values
from bayescate.runtime.stored_classes import store_as


@store_as("probit_likelihood")
@dataclass(frozen=True)
class ProbitLikelihood(AbstractLikelihood):
    """``P(y = high) = Phi(offset + predictor)``, where Phi(offset) is the share of such rows."""

    low: float
    high: float

    has_noise_scale = False
    has_equal_precision = True

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> tuple[Self, Outcome]:
        if not is_binary(outcome.values):
            subject = describe_role("outcome", pd.Series(name=outcome.name))
            count = len(np.unique(outcome.values))
            raise InputError(
                f"{subject} has {count:,} distinct values; likelihood='probit' needs two."
            )
        return cls(outcome.values.min(), outcome.values.max()), outcome

    def build_kernels(
        self, outcome: Outcome, noise_kernels: Kernels, treatment: tuple[str, str] | None
    ) -> Kernels:
        return {"probit": Probit(np.float32(self._compute_offset(outcome)))}

    def get_predictor_unit(self, outcome: Outcome) -> float:
        return 1.0

    def build_mean_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        predictor = model.build_predictor(rows)
        terms = (*predictor.terms, Term(None, self._compute_offset(model.outcome)))
        return replace(
            predictor, terms=terms, read=_read_risk, scale=self.high - self.low, offset=self.low
        )

    def build_effect_function(
        self, means: PosteriorFunction, scale: str, treatment_unit: float | None
    ) -> PosteriorFunction:
        if scale == "ratio" and self.low == 0:
            return replace(means, read=_read_risk_ratio, scale=1)
        if treatment_unit is None:
            return super().build_effect_function(means, scale, treatment_unit)
        return replace(means, read=_read_risk_slope, scale=means.scale / treatment_unit, offset=0)

    def describe_scale(self, outcome: Outcome, scale: str, is_continuous: bool) -> str:
        is_risk = not is_continuous and (self.low == 0 or scale == "difference")
        suffix = super().describe_scale(outcome, scale, is_continuous)
        return f", as a risk {scale}" if is_risk else suffix

    def describe_distribution(self, model: FittedModel) -> str:
        return "probit"

    def compute_log_density(self, model: FittedModel) -> RowDraws:
        probit = self._compute_probit_draws(model)
        return log_ndtr(np.where(model.outcome.values == self.high, probit, -probit))

    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        latent = generator.normal(self._compute_probit_draws(model))
        return np.where(latent > 0, self.high, self.low)

    def _compute_offset(self, outcome: Outcome) -> float:
        # In a strip around a cutoff, a hurdle's indicator can be constant.
        size = len(outcome.values)
        return float(ndtri(np.clip(np.sum(outcome.values == self.high), 0.5, size - 0.5) / size))

    def _compute_probit_draws(self, model: FittedModel) -> RowDraws:
        means = self.build_mean_function(model, model.rows)
        return replace(means, read=_read_probit, scale=1, offset=0).compute_draws()


def is_binary(values: Float[np.ndarray, " rows"]) -> bool:
    return bool(np.isin(values, (values.min(), values.max())).all())


def _compute_latent_sd(chunk: Chunk, contrast: float | None) -> Values | float:
    """Return the latent noise's standard deviation, which includes a new group's random effects."""
    terms = chunk.list_new_group_terms(contrast)
    return (
        1 + sum((draw.standard_deviation[:, None] * factor) ** 2 for draw, factor in terms)
    ) ** 0.5


def _read_probit(chunk: Chunk, contrast: float | None = None) -> Values:
    """Return the normal quantile of the probability of the upper level."""
    return chunk.mean(contrast) / _compute_latent_sd(chunk, contrast)


def _read_risk(chunk: Chunk, contrast: float | None = None) -> Values:
    probit = _read_probit(chunk, contrast)
    return get_special_functions(probit).ndtr(probit)


def _read_risk_ratio(chunk: Chunk) -> Values:
    # Through logarithms, since a small risk underflows in float32.
    treated, control = (promote_on_host(_read_probit(chunk, arm)) for arm in (0.5, -0.5))
    log_cdf = get_special_functions(treated).log_ndtr
    return get_namespace(treated).exp(log_cdf(treated) - log_cdf(control))


def _read_risk_slope(chunk: Chunk) -> Values:
    probit = _read_probit(chunk, 0.0)
    density = get_namespace(probit).exp(-(probit**2) / 2) / (2 * np.pi) ** 0.5
    return density * chunk.slope / _compute_latent_sd(chunk, 0.0)

"""A location-scale model of the mean, for noise that is heteroskedastic, heavy-tailed or skewed."""

import operator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayescate.data.values import Outcome
from bayescate.kernels import SkewCorrection, StudentNoise
from bayescate.likelihoods.normal import build_sigma_function, describe_variance
from bayescate.likelihoods.student_t import AbstractStudentLikelihood, reject_repeated_value
from bayescate.results.composition import combine_functions
from bayescate.results.diagnostics import Draws
from bayescate.results.likelihood import FittedModel, Kernels
from bayescate.results.namespace import get_namespace
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term, Values
from bayescate.runtime.stored_classes import store_as

# Equally likely. Below 3 the variance is infinite, and sigma can collapse onto a repeated value.
_DOF_GRID = np.array([3, 4, 5, 7, 10, 15, 30, 100], np.float32)
# Of the outcome's standard deviation. It keeps an outlier's square finite in float32.
_MIN_RELATIVE_SCALE = 1e-5
_MIN_RELATIVE_MEAN = 1e-3


@store_as("semiparametric_likelihood")
@dataclass(frozen=True)
class SemiparametricLikelihood(AbstractStudentLikelihood):
    """``y = predictor + sigma(x) * error``, where the error's distribution is unknown in each arm.

    The forests are fitted under a t distribution, and `SkewCorrection` adds the error's mean.

    Attributes
    ----------
    is_nonnegative
        Whether the outcome, and so its mean, has zero as a lower bound.
    fences
        The outcome is clipped to these bounds to calibrate the priors, and the rows beyond them
        start as outliers.
    """

    is_nonnegative: bool
    fences: tuple[float, float]

    needs_variance_forest = True

    @property
    def has_identity_link(self) -> bool:
        return not self.is_nonnegative

    @classmethod
    def from_outcome(
        cls, outcome: Outcome, fences: tuple[float, float] = (-np.inf, np.inf)
    ) -> tuple[Self, Outcome]:
        reject_repeated_value(outcome, "semiparametric")
        likelihood = cls(bool(outcome.values.min() >= 0), fences)
        rescaled = likelihood.rescale_outcome(outcome)
        scale = max(rescaled.scale, _MIN_RELATIVE_SCALE * outcome.scale)
        return likelihood, replace(rescaled, scale=scale)

    def transform_outcome(self, outcome: Outcome) -> Outcome:
        return replace(outcome, values=outcome.values.clip(*self.fences))

    def build_kernels(
        self, outcome: Outcome, noise_kernels: Kernels, treatment: tuple[str, str] | None
    ) -> Kernels:
        max_inlier = np.abs(self.transform_outcome(outcome).standardize()).max()
        return noise_kernels | {
            "tails": StudentNoise("tails", _DOF_GRID, max_inlier),
            "skew": SkewCorrection("skew", treatment, "tails"),
        }

    def build_mean_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        outcome, predictor = model.outcome, model.build_predictor(rows)
        error_mean, shift = (
            Term(None, *np.hsplit(line, 2)) for line in model.terms["skew"].swapaxes(0, 1)
        )
        operands = (
            replace(predictor, terms=(*predictor.terms, shift)),
            replace(build_sigma_function(model, rows), scale=1.0),
            replace(predictor, terms=(error_mean,)),
        )
        means = combine_functions(_add_error_mean, *operands)
        means = replace(means, scale=outcome.scale, offset=outcome.centre)
        return clip_at_zero(means) if self.is_nonnegative else means

    def build_noise_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        sigma = build_sigma_function(model, rows)
        factor = PosteriorFunction((Term(None, _compute_t_sd(model)),), rows, model.chains)
        product = combine_functions(operator.mul, replace(sigma, scale=1.0), factor)
        return replace(product, scale=sigma.scale)

    def describe_distribution(self, model: FittedModel) -> str:
        dof = np.median(model.terms["tails"])
        return (
            f"semiparametric (tails of t on {dof:g} degrees of freedom){describe_variance(model)}"
        )

    def summarize_parameters(self, model: FittedModel) -> dict[str, Draws]:
        factor = _compute_t_sd(model).reshape(model.chains, -1)
        return {name: factor * each for name, each in super().summarize_parameters(model).items()}


def clip_at_zero(function: PosteriorFunction) -> PosteriorFunction:
    """Clip just above zero, so that ratios are finite. Values stay standardised, for float32."""
    minimum = _MIN_RELATIVE_MEAN - function.offset / function.scale
    bound = PosteriorFunction((Term(None, 0.0),), function.rows, function.chains, offset=minimum)
    clipped = combine_functions(_compute_maximum, replace(function, scale=1.0, offset=0.0), bound)
    return replace(clipped, scale=function.scale, offset=function.offset)


def _compute_t_sd(model: FittedModel) -> Values:
    dof = model.terms["tails"][:, None]
    return np.sqrt(dof / (dof - 2))


def _add_error_mean(location: Values, sigma: Values, error_mean: Values) -> Values:
    return location + sigma * error_mean


def _compute_maximum(values: Values, bound: Values) -> Values:
    return get_namespace(values).maximum(values, bound)

"""A sparse single-index regression with a learnt link, and its linearisation as a basis.

For regressors x and a contrast d, the index is ``u = beta @ x`` and the mean is

    u + s d u + (k + m d) q(u) + (delta + d gamma) @ x,   with q(u) = (exp(r u) - 1 - r u) / r^2.

It includes linear, quadratic and exponential links, and a different one in each arm.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import least_squares

from bayescate.inference.sparse_regression import SLAB_VARIANCE, select_terms
from bayescate.runtime.stored_classes import store_as

_ALWAYS_ACTIVE, _COUPLING, _LINK, _LINEAR, _CURVED, _EFFECT, _ADDITIVE = range(7)
_MAX_ROUNDS, _MAX_EVALUATIONS = 6, 25
# In standard deviations of the index: the prior scale of 1 / r, and the clipping margin.
_RATE_SD, _INDEX_MARGIN = 1.0, 0.5
_MIN_RATE = 1e-3

_Rows = Float[np.ndarray, " rows"]
_Regressors = Float[np.ndarray, "regressors rows"]
_Terms = Float[np.ndarray, "terms rows"]


@store_as("single_index")
@dataclass(frozen=True, eq=False)
class SingleIndex:
    """The nonlinear parameters, at which the model is linearised.

    Attributes
    ----------
    link
        s, k and m.
    rate
        r, which is never zero.
    limits
        The index is clipped to these in q, so that no new row gets an extreme exponential.
    """

    beta: Float[np.ndarray, " regressors"]
    link: Float[np.ndarray, " 3"]
    rate: float
    limits: tuple[float, float] = (-np.inf, np.inf)

    def compute_curve(self, index: _Rows) -> tuple[_Rows, _Rows]:
        """Return q and its derivative."""
        exponent = (self.rate * index.clip(*self.limits)).clip(max=30)
        expm1_values = np.expm1(exponent)
        return (expm1_values - exponent) / self.rate**2, expm1_values / self.rate

    def linearize(self, x: _Regressors, contrast: _Rows | float) -> _Terms:
        """Return 1, d, u, d u, q and d q, and then the derivatives by beta, gamma and delta."""
        index, (s, k, m) = self.beta @ x, self.link
        curve, derivative = self.compute_curve(index)
        link_terms = [
            each * d for each in (np.ones_like(index), index, curve) for d in (1, contrast)
        ]
        gradient = 1 + s * contrast + (k + m * contrast) * derivative
        return np.vstack([*link_terms, gradient * x, contrast * x, x])


class Candidates(NamedTuple):
    """The regressors, which are standardised, and the roles that they may take.

    Attributes
    ----------
    is_coupled
        Whether the effect may depend on the index.
    """

    x: _Regressors
    is_linear: Bool[np.ndarray, " regressors"]
    is_prognostic: Bool[np.ndarray, " regressors"]
    is_moderator: Bool[np.ndarray, " regressors"]
    is_coupled: bool


class Sample(NamedTuple):
    """The rows' standardised outcome, and the square roots of their relative precisions."""

    target: _Rows
    contrast: _Rows
    weight: _Rows


class IndexFit(NamedTuple):
    """The selected model. Its arrays are in the order of the terms of `SingleIndex.linearize`.

    Attributes
    ----------
    terms, residual
        They are multiplied by the rows' weights.
    importance
        Each term's prior variance over its sampling variance, or infinity if it is active.
    """

    model: SingleIndex
    terms: _Terms
    is_active: Bool[np.ndarray, " terms"]
    prior_variance: Float[np.ndarray, " terms"]
    importance: Float[np.ndarray, " terms"]
    residual: _Rows

    @property
    def coupling(self) -> float:
        """The slope of the index's part of the effect, regressed on its part of the prognosis."""
        (s, k, m), index, curve = self.model.link, self.terms[2], self.terms[4]
        covariance = np.cov(index + k * curve, s * index + m * curve)
        # At 2, one arm's outcome is already unrelated to the prognosis.
        return float(np.clip(covariance[0, 1] / (covariance[0, 0] + 1e-30), -2, 2))


def fit_single_index(candidates: Candidates, sample: Sample) -> IndexFit:
    """Alternate between selecting terms of the linearised model, and refitting the link."""
    x, is_coupled, regressor_count = candidates.x, candidates.is_coupled, len(candidates.x)
    family = np.concatenate(
        [
            [*[_ALWAYS_ACTIVE] * 3, _COUPLING, _LINK, _LINK],
            np.where(candidates.is_linear, _LINEAR, _CURVED),
            np.repeat([_EFFECT, _ADDITIVE], regressor_count),
        ]
    )
    model = SingleIndex(np.zeros(regressor_count), np.zeros(3), _MIN_RATE)
    is_active, coefficients = family == _ALWAYS_ACTIVE, np.zeros(len(family))
    residual, beta = sample.weight * sample.target, slice(6, 6 + regressor_count)
    for round_index in range(_MAX_ROUNDS):
        # u is in the span of the other terms, m needs k, and without a link x is in the index.
        is_allowed = np.concatenate(
            [
                [True, True, False, is_coupled, True, is_coupled and is_active[4]],
                candidates.is_prognostic,
                candidates.is_moderator & candidates.is_linear,
                candidates.is_prognostic & candidates.is_linear & model.link.any(),
            ]
        )
        if round_index < 2:
            # The simplest terms first, or many others would each fit part of the link.
            is_allowed &= family <= _LINEAR
        # The index's scale is not identified separately from the link. So its largest coefficient
        # stays active and, given a link, is fixed.
        is_largest = (np.arange(len(family)) == 6 + np.abs(model.beta).argmax()) & model.beta.any()
        is_fixed = is_largest & model.link.any()
        terms = model.linearize(x, sample.contrast) * sample.weight
        free_terms = terms * ((is_allowed | is_active) & ~is_fixed)[:, None]
        working_target = residual + coefficients @ free_terms
        selection = select_terms(
            free_terms, working_target, family * ~is_largest, is_active, residual
        )
        is_stable = np.array_equal(is_active, selection.is_active | is_fixed)
        is_active = selection.is_active | is_fixed
        coefficients = np.where(is_fixed, coefficients, selection.coefficients)
        model = replace(model, beta=coefficients[beta], link=coefficients[3:6])
        if model.link.any():
            coefficients, rate, residual = _refit_link(x, sample, terms, model, coefficients)
            model = SingleIndex(coefficients[beta], coefficients[3:6], rate)
        else:
            residual = sample.weight * (
                sample.target - coefficients @ model.linearize(x, sample.contrast)
            )
        if round_index >= 2 and is_stable:
            break
    index = model.beta @ x
    margin = _INDEX_MARGIN * index.std()
    model = replace(model, limits=(float(index.min() - margin), float(index.max() + margin)))
    terms = model.linearize(x, sample.contrast) * sample.weight
    variance = np.where(is_largest, SLAB_VARIANCE, selection.prior_variance)
    importance = np.where(is_active, np.inf, variance * selection.precision)
    variance /= np.mean(terms**2, axis=1) + 1e-30
    # With a link, the linearised model is exact only if u itself has a coefficient of 1.
    variance[2], importance[2] = (4, np.inf) if model.link.any() else (0, 0)
    return IndexFit(model, terms, is_active, variance, importance, residual)


def _avoid_zero(rate: float) -> float:
    return rate if abs(rate) > _MIN_RATE else _MIN_RATE


def _refit_link(
    x: _Regressors,
    sample: Sample,
    terms: _Terms,
    start: SingleIndex,
    coefficients: Float[np.ndarray, " terms"],
) -> tuple[Float[np.ndarray, " terms"], float, _Rows]:
    """Refit the nonzero coefficients and the rate by least squares. Also return the residuals."""
    target, contrast, weight = sample
    active, is_indexed = np.flatnonzero(coefficients), start.beta != 0
    is_nonlinear = (active >= 3) & (active < 6 + len(x))
    linear_terms, x = terms[active[~is_nonlinear]], x[is_indexed]
    # The rows of `linearize` that belong to the nonlinear parameters, for the active regressors.
    rows = np.concatenate([3 + np.flatnonzero(start.link), 6 + np.arange(len(x))])
    prior_sd = np.sqrt(SLAB_VARIANCE / np.mean(terms[active] ** 2, axis=1))
    prior_sd = np.append(10 * prior_sd, _RATE_SD / np.std(start.beta[is_indexed] @ x))

    @functools.lru_cache(maxsize=1)
    def evaluate_model(*arguments: float) -> tuple[_Rows, _Terms]:
        """Return the residuals and the Jacobian, which the solver requests separately."""
        parameters, values = np.array(arguments), np.zeros(6 + len(x))
        values[rows] = parameters[:-1][is_nonlinear]
        model = SingleIndex(values[6:], values[3:6], _avoid_zero(parameters[-1]))
        derivatives = model.linearize(x, contrast) * weight
        index = model.beta @ x
        curve, curve_slope = model.compute_curve(index)
        mean = (
            derivatives[2]
            + model.link @ derivatives[3:6]
            + parameters[:-1][~is_nonlinear] @ linear_terms
        )
        jacobian = np.empty((len(parameters), len(target)))
        jacobian[:-1][is_nonlinear], jacobian[:-1][~is_nonlinear] = derivatives[rows], linear_terms
        rate_derivative = (index * curve_slope - 2 * curve) / model.rate
        jacobian[-1] = weight * (model.link[1] + model.link[2] * contrast) * rate_derivative
        return weight * target - mean, jacobian

    initial = np.append(coefficients[active], start.rate)
    penalty = np.std(evaluate_model(*initial)[0]) / prior_sd
    solution = least_squares(
        lambda values: np.append(evaluate_model(*values)[0], -penalty * values),
        initial,
        lambda values: -np.vstack([evaluate_model(*values)[1].T, np.diag(penalty)]),
        method="lm",
        ftol=1e-4,
        max_nfev=_MAX_EVALUATIONS,
    )
    refitted = np.zeros_like(coefficients)
    refitted[active] = solution.x[:-1]
    return refitted, _avoid_zero(float(solution.x[-1])), solution.fun[: len(target)]

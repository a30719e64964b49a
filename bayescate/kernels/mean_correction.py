"""Corrections that turn a fitted median or geometric mean into the outcome's mean.

Each is a function of the residuals' distribution, drawn by the Bayesian bootstrap. No other kernel
reads it, so it cannot distort the forests. It is a line in the treatment's contrast: a level and a
slope.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bayescate.kernels.base import AbstractKernel, Data, Info, Parameter, State
from bayescate.kernels.student import RowScales
from bayescate.trees.stream import Stream

# A small arm often has no value from a long tail, so its correction is shrunk to the pooled one:
# by half at this size. The bias falls as the square of the size, faster than the variance.
_HALF_WEIGHT_ROWS = 25.0
_MAX_VARIANCE_RATIO = 4.0
_MIN_SMEARING_FACTOR = 1e-3
_EPSILON = 1e-30

_Rows = Float[Array, " rows"]
_Lines = Float[Array, "*lines 2"]


class SkewCorrection(AbstractKernel):
    """Draw the mean of the noise, where a `StudentNoise` fit finds only its robust centre.

    A residual is split into the t distribution's influence function and a remainder, which is zero
    under normal noise. The remainder's mean is proportional to sigma, and is the first line. The
    second is the mean of the influence, a shift that undoes the weighting of the rows; it is zero
    if there is no treatment. With both, the residuals have mean zero and no relation to treatment.

    Attributes
    ----------
    treatment
        As in `Smearing`.
    tails
        The term of the `StudentNoise`.
    """

    name: str = eqx.field(static=True)
    treatment: tuple[str, str] | None = eqx.field(static=True)
    tails: str = eqx.field(static=True)

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        return state.replace_term(self.name, Parameter(jnp.zeros((2, 2), jnp.float32)))

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        tails: RowScales = state.terms[self.tails]
        design, residual = _Design.from_data(data, self.treatment), state.residual
        precision = state.precision * tails.variance
        influence = residual * (tails.dof + 3) / (tails.dof + precision * residual**2)
        sigma = jnp.sqrt(jnp.where(precision > 0, data.precision / precision, 0))

        def estimate_lines(weight: _Rows) -> _Lines:
            error_mean = design.fit_line(weight, sigma, residual - influence)
            shift = design.fit_line(weight, jnp.ones_like(sigma), influence)
            return jnp.stack([error_mean, shift * (self.treatment is not None)])

        lines = design.draw_lines(Stream.from_key(key), estimate_lines, residual * precision**0.5)
        return state.replace_term(self.name, Parameter(lines)), {}


class Smearing(AbstractKernel):
    """Draw the log of the factor that retransforms a fit of logarithms to the mean (Duan, 1983).

    It makes the fitted means sum to the outcomes, and is in the predictor's units.

    Attributes
    ----------
    treatment
        The names in `data.columns` of the contrast and of its unconfounded part, such as its
        residual from the propensity score. None if there is no treatment.
    unit
        The change in the logarithm for one unit of `Data.outcome`.
    """

    name: str = eqx.field(static=True)
    treatment: tuple[str, str] | None = eqx.field(static=True)
    unit: Float[ArrayLike, ""]

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        return state.replace_term(self.name, Parameter(jnp.zeros(2, jnp.float32)))

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        design, observed = (
            _Design.from_data(data, self.treatment),
            jnp.exp(self.unit * state.outcome),
        )
        fitted = jnp.exp(self.unit * (state.outcome - state.residual))

        def estimate_line(weight: _Rows) -> _Lines:
            level, slope = design.fit_line(weight, fitted, observed - fitted)
            factors = 1 + level + slope * jnp.array([-0.5, 0.5])
            control, treated = jnp.log(jnp.maximum(factors, _MIN_SMEARING_FACTOR)) / self.unit
            return jnp.stack([(control + treated) / 2, treated - control])

        line = design.draw_lines(Stream.from_key(key), estimate_line, observed / fitted)
        return state.replace_term(self.name, Parameter(line)), {}


class _Design(NamedTuple):
    """The rows' known weights, their contrast, and its unconfounded part."""

    weight: _Rows
    contrast: _Rows
    instrument: _Rows

    @classmethod
    def from_data(cls, data: Data, names: tuple[str, str] | None) -> "_Design":
        weight = jnp.where(data.mask, data.precision, 0).astype(jnp.float32)
        if names is None:
            return cls(weight, jnp.zeros_like(weight), jnp.zeros_like(weight))
        return cls(weight, *(data.get_basis(name)[0] for name in names))

    def fit_line(self, weight: _Rows, unit: _Rows, target: _Rows) -> Float[Array, " 2"]:
        """Make ``target - unit * (level + slope * contrast)`` orthogonal to 1 and `instrument`."""
        total = jnp.sum(weight * unit) + _EPSILON
        centred = self.instrument - jnp.sum(weight * unit * self.instrument) / total
        covariance, variance = (
            jnp.sum(weight * unit * centred * v) for v in (self.contrast, centred)
        )
        # The two are about equal. The floor bounds the slope if an arm has few rows or none.
        slope = jnp.sum(weight * centred * target) / (
            jnp.maximum(covariance, variance / 2) + 1e-7 * total
        )
        return jnp.stack([jnp.sum(weight * (target - slope * unit * self.contrast)) / total, slope])

    def draw_lines(
        self, stream: Stream, estimate_lines: Callable[[_Rows], _Lines], error: _Rows
    ) -> _Lines:
        """Draw under the Bayesian bootstrap, and shrink the slopes if an arm is small.

        `error` holds the rows' noise in a common unit, in which the arms can be pooled.
        """
        bootstrap_weight = -self.weight * jnp.log(stream.draw_uniform(self.weight.shape))
        estimate, draw = jax.vmap(estimate_lines)(jnp.stack([self.weight, bootstrap_weight]))
        is_observed = self.weight > 0

        def compute_mean(values: _Rows) -> Float[Array, ""]:
            return jnp.where(is_observed, values, 0).sum() / jnp.maximum(is_observed.sum(), 1)

        centred = self.instrument - compute_mean(self.instrument)
        effective_rows = is_observed.sum() * compute_mean(centred * self.contrast)
        slope_weight = effective_rows**2 / (effective_rows**2 + _HALF_WEIGHT_ROWS**2)
        # An arm with no extreme value underestimates its variance, so the pooled one is a floor.
        squares = (error - compute_mean(error)) ** 2
        pooled_variance = compute_mean(centred**2) * compute_mean(squares)
        variance_ratio = pooled_variance / (compute_mean(centred**2 * squares) + _EPSILON)
        # The estimate cancels `slope_weight` of the forests' deviation in this draw. The noise
        # restores that variance.
        variance_factor = (
            slope_weight * (2 - slope_weight) * variance_ratio.clip(1, _MAX_VARIANCE_RATIO)
        )
        slope = (slope_weight * estimate + jnp.sqrt(variance_factor) * (draw - estimate))[..., 1]
        level = draw[..., 0] + (draw[..., 1] - slope) * compute_mean(self.contrast)
        return jnp.stack([level, slope], axis=-1)

"""Counts, by augmentation with Pólya-gamma variables."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bayescate.kernels.base import AbstractKernel, Data, Info, Parameter, State
from bayescate.trees.stream import Stream

_EXACT_TERMS = 2
# Relative to its count. A smaller precision would make the latent outcome too large for float32.
_MIN_PRECISION = 1e-3
# The log of the proposal's standard deviation is uniform over this range, to suit any data size.
_LOG_STEP_RANGE = -4.5, 0.5

_Rows = Float[Array, " rows"]


class NegativeBinomial(AbstractKernel):
    """Make the outcome negative binomial, with the log mean `offset` plus the model's mean.

    Each step updates the shape at fixed means, and then redraws a latent outcome and its precision
    (Polson, Scott and Windle, 2013). The model needs no noise kernel.

    Attributes
    ----------
    log_shape_mean, log_shape_sd
        The normal prior of the log of the shape k. The variance is ``mean + mean**2 / k``.
    """

    name: str = eqx.field(static=True)
    offset: Float[ArrayLike, ""] = 0.0
    log_shape_mean: Float[ArrayLike, ""] = 1.0
    log_shape_sd: Float[ArrayLike, ""] = 1.5

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        shape = jnp.exp(jnp.float32(self.log_shape_mean))
        return self._redraw_latent(Stream.from_key(key), state, data, shape)

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        stream, shape = Stream.from_key(key), state.terms[self.name].value
        log_mean, count = self.offset + state.outcome - state.residual, data.outcome

        def compute_row_terms(shape: Float[Array, ""]) -> _Rows:
            log_odds = log_mean - jnp.log(shape)
            log_coefficient = lax.lgamma(count + shape) - lax.lgamma(shape)
            return log_coefficient + count * log_odds - (count + shape) * jax.nn.softplus(log_odds)

        low, high = _LOG_STEP_RANGE
        step_size = jnp.exp(low + (high - low) * stream.fork(0).draw_uniform(()))
        step = step_size * stream.fork(1).draw_normal(())
        proposal = shape * jnp.exp(step)
        changes = compute_row_terms(proposal) - compute_row_terms(shape)
        log_ratio = jnp.sum(jnp.where(state.precision > 0, changes, 0))
        log_ratio -= step * (jnp.log(shape) + step / 2 - self.log_shape_mean) / self.log_shape_sd**2
        accepted = jnp.log(stream.fork(2).draw_uniform(())) < log_ratio
        shape = jnp.where(accepted, proposal, shape)
        return self._redraw_latent(stream.fork(3), state, data, shape), {}

    def _redraw_latent(
        self, stream: Stream, state: State, data: Data, shape: Float[Array, ""]
    ) -> State:
        mean, count = state.outcome - state.residual, jnp.float32(data.outcome)
        shift, total = self.offset - jnp.log(shape), count + shape
        precision = jnp.maximum(
            draw_polya_gamma(stream, total, mean + shift), _MIN_PRECISION * total
        )
        latent = (count - shape) / (2 * precision) - shift
        return state.replace_term(
            self.name,
            Parameter(shape),
            outcome=latent,
            residual=latent - mean,
            precision=jnp.where(state.precision > 0, precision, 0),
        )


def draw_polya_gamma(stream: Stream, count: _Rows, tilt: _Rows) -> _Rows:
    """Draw approximately from PG(`count`, `tilt`), which is an infinite sum of gamma variates.

    The first terms are exact. One more gamma variate has the mean of the rest, and its variance to
    within a few percent.
    """
    half_tilt = jnp.maximum(jnp.abs(tilt) / 2, 1e-4)
    frequencies = np.pi * (np.arange(_EXACT_TERMS, dtype=np.float32)[:, None] + 0.5)
    exact_weights = 0.5 / (half_tilt**2 + frequencies**2)
    remaining_weight = jnp.tanh(half_tilt) / (4 * half_tilt) - exact_weights.sum(axis=0)
    remaining_terms = jnp.hypot(3 * _EXACT_TERMS, half_tilt)
    weights = jnp.vstack([exact_weights, remaining_weight / remaining_terms])
    concentrations = jnp.stack([*[count] * _EXACT_TERMS, count * remaining_terms])
    return jnp.sum(weights * jnp.exp(stream.draw_log_gamma(concentrations)), axis=0)

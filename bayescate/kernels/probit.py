"""Binary outcomes, by augmentation with latent normal variables."""

from dataclasses import replace

import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bayescate.kernels.base import AbstractKernel, Data, Info, State
from bayescate.trees.stream import Stream

# Beyond this bound, the tail probabilities underflow in float32.
_TAIL_THRESHOLD = 10.0


class Probit(AbstractKernel):
    """Make P(outcome > 0) the normal distribution function of `offset` plus the model's mean.

    Each step redraws a latent outcome with unit noise (Albert and Chib, 1993), so a probit model
    has no noise kernel.
    """

    offset: Float[ArrayLike, ""] = 0.0

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        sign = _get_outcome_sign(data)
        latent = sign * draw_truncated_normal(Stream.from_key(key), -sign * self.offset)
        return replace(state, outcome=latent, residual=state.residual + latent - state.outcome)

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        mean, sign = state.outcome - state.residual, _get_outcome_sign(data)
        noise = sign * draw_truncated_normal(Stream.from_key(key), -sign * (self.offset + mean))
        return replace(state, outcome=mean + noise, residual=noise), {}


def _get_outcome_sign(data: Data) -> Float[Array, " rows"]:
    return jnp.where(data.outcome > 0, jnp.float32(1), jnp.float32(-1))


def draw_truncated_normal(stream: Stream, bound: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """Draw standard normal variates truncated below at `bound`, which may be arbitrarily large."""
    uniform = stream.draw_uniform(bound.shape)
    exact = -ndtri(uniform * ndtr(-jnp.minimum(bound, _TAIL_THRESHOLD)))
    # For large x the tail is proportional to exp(-x^2 / 2) / x; this inverts it to first order.
    asymptotic = jnp.sqrt(bound**2 - 2 * jnp.log(uniform) / (1 + 1 / bound**2))
    return jnp.maximum(jnp.where(bound < _TAIL_THRESHOLD, exact, asymptotic), bound)

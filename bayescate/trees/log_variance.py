"""The leaf model of a variance forest."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayescate.trees.leaves import AbstractLeaf, Sums
from bayescate.trees.stream import Stream

_MIN_SERIES_ARGUMENT = 3.0


class LogVarianceLeaf(AbstractLeaf):
    r"""A leaf holds :math:`\log h`, where :math:`h \sim IG(b + 1/2, b)` scales the noise variance.

    With :math:`b` the inverse of `variance`, :math:`\log h` has about that variance and mean zero.
    A node sums its rows' squared standardised residuals :math:`S` and count :math:`n`, and then
    :math:`h \sim IG(b + 1/2 + n/2, b + S/2)` (Pratola, Chipman, George and McCulloch, 2020).
    """

    variance: Float[Array, " 1"]

    def compute_gain(self, left: Sums, right: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        # Expanded around the parent's variance: log gammas of large counts cancel badly in float32.
        prior_rate = 1 / self.variance[0]
        count, rate = self._compute_posterior(parent)
        ratio = rate / count
        gain = jnp.log(prior_rate * rate) / 2 + _compute_stirling_error(prior_rate)
        gain += _compute_stirling_error(count)
        gain -= prior_rate * (jnp.log(ratio) + 1 / ratio - 1)
        for child in (left, right):
            count, rate = self._compute_posterior(child)
            relative_rate = rate / (count * ratio)
            gain += count * (relative_rate - 1 - jnp.log(relative_rate))
            gain -= jnp.log(rate) / 2 + _compute_stirling_error(count)
        return gain

    def compute_level_key(self, sums: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        count, rate = self._compute_posterior(sums)
        return rate / count

    def draw_noise(self, stream: Stream, num_nodes: int) -> Stream:
        return stream

    def condition_noise(self, noise: Stream, sums: Sums) -> Float[Array, "1 nodes"]:
        return noise.draw_log_gamma(self._add_prior(sums[-1]) + 0.5)[None]

    def draw_coefficients(
        self, sums: Sums, noise: Float[Array, " 1 *nodes"]
    ) -> Float[Array, "*nodes 1"]:
        return (jnp.log(self._add_prior(sums[0])) - noise[0])[..., None]

    def compute_squares(self, value: Float[Array, "*nodes 1"]) -> Float[Array, "*nodes 1"]:
        return 2 * (jnp.expm1(-value) + value)

    def compute_log_remainder(self) -> Float[Array, " 1"]:
        return _compute_stirling_error(1 / self.variance)

    def _compute_posterior(
        self, sums: Sums
    ) -> tuple[Float[Array, "*nodes"], Float[Array, "*nodes"]]:
        """Return the posterior's shape minus 1/2, and its rate."""
        return self._add_prior(sums[1]), self._add_prior(sums[0])

    def _add_prior(self, total: Float[Array, "*nodes"]) -> Float[Array, "*nodes"]:
        # Subtracted sums can round to below zero.
        return 1 / self.variance[0] + jnp.maximum(total, 0) / 2


def _compute_stirling_error(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """``x log x - x + log(2 pi) / 2 - lgamma(x + 1/2)``, which is near 1 / (24 x)."""
    # Small x uses the gamma function's recurrence, because `lgamma` is a separate GPU kernel.
    is_small = x < _MIN_SERIES_ARGUMENT
    shifted = jnp.where(is_small, x + 3, x)
    recurrence = (
        x * jnp.log(x / shifted) + 3 + jnp.log((x + 0.5) * (x + 1.5) * (x + 2.5) / shifted**3)
    )
    return (1 - 7 / (120 * shifted**2)) / (24 * shifted) + jnp.where(is_small, recurrence, 0)

"""Counter-based random numbers for the inner loops.

Each `jax.random` call site costs microseconds to run and tenths of a second to compile, which is
more than a whole tree node. A stream takes its seed from a JAX key once, then hashes counters with
arithmetic that fuses into the consuming operation.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from bayescate.backend import get_backend
from bayescate.runtime.stored_classes import store_as

_GAMMA_PROPOSALS = 8
# The fractional parts of the square roots of 2 and 3, in 32 bits: odd, with no pattern.
_FORK_INCREMENTS = np.array([0x6A09E667, 0xBB67AE85], np.uint32)


@jax.jit  # Traced once for its hundreds of uses.
def mix_bits(word: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Apply MurmurHash3's finaliser, a bijection in which each input bit affects all outputs."""
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


@store_as("random_stream")
class Stream(eqx.Module):
    """A 64-bit seed. As with a JAX key, draw from it once, or derive others with `fork`."""

    seed: UInt32[Array, " 2"]

    @classmethod
    def from_key(cls, key: PRNGKeyArray) -> "Stream":
        return cls(jax.random.key_data(key)[-2:])

    def fork(self, label: Int[ArrayLike, ""]) -> "Stream":
        """Return an independent stream for each distinct label."""
        seed = mix_bits(self.seed + (jnp.uint32(label) + 1) * _FORK_INCREMENTS)
        return Stream(get_backend().reductions.share_value(seed))

    def draw_bits(self, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
        counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return mix_bits(mix_bits(counter * jnp.uint32(0x9E3779B9) + self.seed[0]) ^ self.seed[1])

    def draw_uniform(self, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
        """Draw from the open interval (0, 1)."""
        return ((self.draw_bits(shape) >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23

    def draw_gumbel(self, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
        return -jnp.log(-jnp.log(self.draw_uniform(shape)))

    def draw_normal(self, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
        return math.sqrt(2) * lax.erf_inv(2 * self.draw_uniform(shape) - 1)

    def draw_gamma(self, concentration: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Draw unit-rate gamma variates for concentrations of at least 1.

        Marsaglia and Tsang's method, with the proposals drawn in parallel. Each is accepted at
        least 95% of the time, so all fail less than once in 10^10 draws.
        """
        shape = (_GAMMA_PROPOSALS, *concentration.shape)
        centre = concentration - 1 / 3
        normal = self.fork(0).draw_normal(shape)
        step = normal * lax.rsqrt(9 * centre)
        # Expanded in `step`: the textbook form in its cube cancels badly at large concentrations.
        log_ratio = 3 * centre * (jnp.log1p(step) - step + step**2 / 2 - step**3 / 3)
        accepted = (step > -1) & (jnp.log(self.fork(1).draw_uniform(shape)) < log_ratio)
        accepted_step = jnp.zeros_like(centre)
        for proposal, is_accepted in zip(step, accepted, strict=True):
            accepted_step = jnp.where(is_accepted, proposal, accepted_step)
        return centre * (1 + accepted_step) ** 3

    def draw_log_gamma(self, concentration: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Draw the logs of gamma variates, for any positive concentrations."""
        shrinkage = jnp.log(self.fork(2).draw_uniform(concentration.shape)) / concentration
        return jnp.log(self.draw_gamma(concentration + 1)) + shrinkage

    def draw_inverse_chi_square(
        self, dof: Float[ArrayLike, "*shape"], sum_of_squares: Float[ArrayLike, "*shape"]
    ) -> Float[Array, "*shape"]:
        """Draw variances from IG(`dof` / 2, `sum_of_squares` / 2), for `dof` of at least 2."""
        return jnp.float32(sum_of_squares) / 2 / self.draw_gamma(jnp.float32(dof) / 2)

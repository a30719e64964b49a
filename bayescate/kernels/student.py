"""Heavy-tailed noise, as a scale mixture of normals."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bayescate.kernels.base import AbstractKernel, AbstractTerm, Data, Info, State
from bayescate.trees.stream import Stream


class RowScales(AbstractTerm):
    """The degrees of freedom, and each row's factor on its noise variance."""

    dof: Float[Array, ""]
    variance: Float[Array, " rows"]

    def get_draw(self) -> Float[Array, ""]:
        return self.dof


class StudentNoise(AbstractKernel):
    """Make the noise Student's t; other kernels set its squared scale.

    Attributes
    ----------
    dof
        The degrees of freedom, at least 2. Several values are equally likely, from the first on.
    max_inlier
        A row starts with less weight, the further its absolute residual is beyond this.
    """

    name: str = eqx.field(static=True)
    dof: Float[ArrayLike, "*grid"]
    max_inlier: Float[ArrayLike, ""] = 0.0

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        # At equal weights, the first sweep would fit an outlier, and inflate the leaf variances for
        # thousands of steps.
        dof = jnp.float32(self.dof).ravel()[0]
        excess = jnp.maximum(jnp.abs(state.residual) - self.max_inlier, 0)
        variance = jnp.maximum(state.precision * excess**2 / (dof + 1), 1)
        term = RowScales(dof, variance)
        return state.replace_term(self.name, term, precision=state.precision / variance)

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        term: RowScales = state.terms[self.name]
        stream, base_precision = Stream.from_key(key), state.precision * term.variance
        squares = base_precision * (state.residual**2 + data.resolution**2)
        is_observed, dof = base_precision > 0, term.dof
        if jnp.ndim(self.dof):
            dof = _draw_dof(stream.fork(2), jnp.float32(self.dof), squares, is_observed.sum())
        variance = stream.draw_inverse_chi_square(dof + is_observed, dof + squares)
        term = RowScales(dof, variance)
        return state.replace_term(self.name, term, precision=base_precision / variance), {}


def _draw_dof(
    stream: Stream,
    grid: Float[Array, " grid"],
    squares: Float[Array, " rows"],
    row_count: Int[Array, ""],
) -> Float[Array, ""]:
    """Draw with the rows' variances integrated out; given them, it would hardly ever change."""
    constant = lax.lgamma((grid + 1) / 2) - lax.lgamma(grid / 2) - jnp.log(grid) / 2
    # Not `log1p`, which XLA does not vectorise on a CPU.
    penalty = (grid + 1) / 2 * jnp.log(1 + squares / grid[:, None]).sum(axis=1)
    return grid[jnp.argmax(row_count * constant - penalty + stream.draw_gumbel(grid.shape))]

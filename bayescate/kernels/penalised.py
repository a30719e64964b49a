"""A regression whose prior scales are sampled: splines, and other penalised bases."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bayescate.backend import multiply_matrices
from bayescate.backend.arrays import select_pytree
from bayescate.kernels.base import AbstractKernel, AbstractTerm, Data, Info, State
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.stream import Stream

_PROPOSAL_COUNT = 3
_JITTER = 1e-5

_Scales = Float[Array, " scales"]
_TriangularFactor = Float[Array, "basis+1 basis+1"]


def compute_normal_log_prior(scales: _Scales) -> Float[Array, ""]:
    return -jnp.sum(scales**2) / 2


@store_as("penalised_draws")
class PenalisedDraw(NamedTuple):
    """The coefficients, and the parameters of their prior."""

    coefficients: Float[Array, "*draws basis"]
    scales: Float[Array, "*draws scales"]


class PenalisedTerm(AbstractTerm):
    """The current draw, and the basis as ``r_factor' q_factor``.

    A spline's columns are so nearly collinear that float32 cannot represent their Gram matrix.
    """

    current: PenalisedDraw
    q_factor: Float[Array, "rank rows"]
    r_factor: Float[Array, "rank basis"]

    def get_draw(self) -> PenalisedDraw:
        return self.current


class PenalisedRegression(AbstractKernel):
    """Add a regression on a (basis, rows) array of `data.columns`, drawn as one block.

    The coefficients are independent centred normals, with the log standard deviations ``log_sd +
    loadings @ scales``. The scales take Metropolis steps with the coefficients integrated out, so a
    chain mixes well between smooth and rough fits.

    Attributes
    ----------
    log_prior
        The scales' log density.
    """

    name: str = eqx.field(static=True)
    basis: str = eqx.field(static=True)
    log_sd: Float[ArrayLike, " basis"]
    loadings: Float[ArrayLike, "basis scales"]
    log_prior: Callable[[_Scales], Float[Array, ""]] = eqx.field(
        static=True, default=compute_normal_log_prior
    )

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        q_factor, r_factor = jnp.linalg.qr(jnp.where(data.mask, data.get_basis(self.basis), 0).T)
        zeros = (jnp.zeros(dimension, jnp.float32) for dimension in jnp.shape(self.loadings))
        return state.replace_term(
            self.name, PenalisedTerm(PenalisedDraw(*zeros), q_factor.T, r_factor)
        )

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        term: PenalisedTerm = state.terms[self.name]
        stream, (old_coefficients, scales) = Stream.from_key(key), term.current
        weighted = term.q_factor * state.precision
        gram = multiply_matrices(weighted, term.q_factor.T)
        cholesky_factor = jnp.linalg.cholesky(gram + jnp.diag(_JITTER * jnp.diag(gram) + 1e-20))
        # A few unit-variance observations with the same likelihood as all the rows.
        design = multiply_matrices(cholesky_factor.T, term.r_factor)
        whitened_residual = solve_triangular(
            cholesky_factor, multiply_matrices(weighted, state.residual), lower=True
        )
        scales, factor = self._update_scales(
            stream.fork(0),
            scales,
            design,
            whitened_residual + multiply_matrices(design, old_coefficients),
        )

        perturbed_target = factor[:-1, -1] + stream.fork(1).draw_normal(old_coefficients.shape)
        new_coefficients = self._compute_prior_sd(scales) * solve_triangular(
            factor[:-1, :-1], perturbed_target
        )
        residual = state.residual - multiply_matrices(
            multiply_matrices(term.r_factor, new_coefficients - old_coefficients), term.q_factor
        )
        term = replace(term, current=PenalisedDraw(new_coefficients, scales))
        return state.replace_term(self.name, term, residual=residual), {}

    def _compute_prior_sd(self, scales: _Scales) -> Float[Array, " basis"]:
        return jnp.exp(self.log_sd + multiply_matrices(jnp.asarray(self.loadings), scales)).astype(
            "float32"
        )

    def _update_scales(
        self,
        stream: Stream,
        start: _Scales,
        design: Float[Array, "rank basis"],
        target: Float[Array, " rank"],
    ) -> tuple[_Scales, _TriangularFactor]:
        """Update the scales. Also return the R factor of the whitened least squares problem."""
        dimension = design.shape[1]

        def propose_scales(
            iteration: Int[Array, ""], current: tuple[Array, ...]
        ) -> tuple[Array, ...]:
            index_uniform, size_uniform, accept_uniform = stream.fork(2 * iteration).draw_uniform(
                (3,)
            )
            step = 3 * 0.1**size_uniform * stream.fork(2 * iteration + 1).draw_normal(())
            # Iteration 0 only scores `start`, so that the factorisation is compiled once.
            is_updated = (iteration > 0) & (
                jnp.arange(start.size) == jnp.int32(index_uniform * start.size)
            )
            scales = current[0] + jnp.where(is_updated, step, 0)
            augmented = jnp.column_stack([design * self._compute_prior_sd(scales), target])
            factor = jnp.linalg.qr(
                jnp.vstack([augmented, jnp.eye(dimension, dimension + 1, dtype="float32")]), "r"
            )
            pivots = jnp.abs(jnp.diag(factor))
            log_density = self.log_prior(scales) - jnp.log(pivots[:-1]).sum() - pivots[-1] ** 2 / 2
            return select_pytree(
                jnp.log(accept_uniform) < log_density - current[2],
                (scales, factor, log_density),
                current,
            )

        initial = start, jnp.eye(dimension + 1, dtype=jnp.float32), jnp.float32(-jnp.inf)
        return lax.fori_loop(0, 1 + _PROPOSAL_COUNT, propose_scales, initial)[:2]

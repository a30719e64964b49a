"""Updates of a forest's hyperparameters: its leaf variances and its feature weights."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bayescate.kernels.base import AbstractKernel, AbstractTerm, Data, Info, State
from bayescate.kernels.forest import Forest
from bayescate.trees.stream import Stream

_BETA_QUANTILES = ((np.arange(24, dtype=np.float32) + 0.5) / 24) ** 2
LINERO_GRID = _BETA_QUANTILES / (1 - _BETA_QUANTILES)
"""Equally likely values of theta / p, when theta / (theta + p) is Beta(1/2, 1)."""


class LeafVariance(AbstractKernel):
    """Draw a forest's leaf variances, each with the prior IG(`dof` / 2, `sum_of_squares` / 2)."""

    forest: str = eqx.field(static=True)
    dof: Float[ArrayLike, ""]
    sum_of_squares: Float[ArrayLike, "#basis"]

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        forest: Forest = state.terms[self.forest]
        stream, num_leaves = Stream.from_key(key), forest.trees.num_leaves.sum()
        squares = self.sum_of_squares + forest.leaf.compute_squares(forest.trees.value).sum(
            axis=(0, 1)
        )
        variance = stream.draw_inverse_chi_square(
            jnp.full_like(squares, self.dof + num_leaves), squares
        )
        if (old_remainder := forest.leaf.compute_log_remainder()) is not None:
            # The draw was conjugate to all but the remainder, so it is only a proposal.
            new_remainder = replace(forest.leaf, variance=variance).compute_log_remainder()
            assert new_remainder is not None
            accepted = jnp.log(stream.fork(2).draw_uniform(old_remainder.shape)) < num_leaves * (
                new_remainder - old_remainder
            )
            variance = jnp.where(accepted, variance, forest.leaf_variance)
        return state.replace_term(self.forest, replace(forest, leaf_variance=variance)), {}


class SparsityTerm(AbstractTerm):
    """The Dirichlet prior's mean weights, and its current concentration."""

    mean: Float[Array, " features"]
    concentration: Float[Array, ""]

    def get_draw(self) -> Float[Array, ""]:
        return self.concentration


class SparseSplits(AbstractKernel):
    """Draw a forest's feature weights under a Dirichlet prior (DART: Linero, 2018).

    The prior's mean is the forest's initial weights. Its concentration is drawn with the weights
    integrated out, which mixes far faster than drawing it conditional on them.

    Attributes
    ----------
    per_feature
        Equally likely values of the concentration, divided by the number of usable features.
    """

    name: str = eqx.field(static=True)
    forest: str = eqx.field(static=True)
    per_feature: Float[ArrayLike, " grid"] = eqx.field(default_factory=LINERO_GRID.copy)

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        weight = state.terms[self.forest].feature_weight
        mean = weight / jnp.maximum(weight.sum(), 1e-30)
        return state.replace_term(
            self.name, SparsityTerm(mean, jnp.sum(mean > 0, dtype=jnp.float32))
        )

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        forest: Forest = state.terms[self.forest]
        stream, mean = Stream.from_key(key), state.terms[self.name].mean
        counts = forest.trees.count_splits(len(mean)).astype(jnp.float32)
        grid = jnp.asarray(self.per_feature, jnp.float32) * jnp.maximum(jnp.sum(mean > 0), 1)

        # The last column is the total, whose rising factorial divides those of the features.
        prior_counts = grid[:, None] * jnp.append(jnp.where(counts > 0, mean, 1), 1)
        log_rising_factorial = lax.lgamma(
            prior_counts + jnp.append(counts, counts.sum())
        ) - lax.lgamma(prior_counts)
        log_evidence = log_rising_factorial[:, :-1].sum(axis=1) - log_rising_factorial[:, -1]
        concentration = grid[jnp.argmax(log_evidence + stream.fork(0).draw_gumbel(grid.shape))]

        log_weight = stream.fork(1).draw_log_gamma(concentration * mean + counts)
        weight = jnp.where(mean > 0, jax.nn.softmax(log_weight), 0)
        state = state.replace_term(self.forest, replace(forest, feature_weight=weight))
        return state.replace_term(self.name, SparsityTerm(mean, concentration)), {}

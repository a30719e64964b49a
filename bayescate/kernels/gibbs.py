"""Conjugate updates of the noise variances and of the coefficients that scale a forest."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bayescate.backend import get_backend
from bayescate.kernels.base import AbstractKernel, Data, Info, Parameter, State
from bayescate.kernels.forest import Forest
from bayescate.trees.stream import Stream


class NoiseVariance(AbstractKernel):
    """Draw each group of rows' noise variance, with the prior IG(`dof` / 2, `sum_of_squares` / 2).

    Attributes
    ----------
    initial
        One initial variance for each group.
    groups
        The name of the group indices or indicators in `data.columns`, or None for one group.
    """

    name: str = eqx.field(static=True)
    dof: Float[ArrayLike, ""]
    sum_of_squares: Float[ArrayLike, ""]
    initial: tuple[Float[ArrayLike, ""], ...] = (1.0,)
    groups: str | None = eqx.field(static=True, default=None)

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        variance = jnp.asarray(self.initial, jnp.float32)
        return self._rescale_precision(state, data, variance, 1 / variance)

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        group_masks = _get_group_masks(data, self.groups, len(self.initial))
        current = state.terms[self.name].value
        squared_errors = state.residual**2 + data.resolution**2
        squares, counts = get_backend().reductions.sum_by_group(
            group_masks, [state.precision * squared_errors, state.precision > 0]
        )
        squares = self.sum_of_squares + current * squares
        variance = Stream.from_key(key).draw_inverse_chi_square(self.dof + counts, squares)
        return self._rescale_precision(state, data, variance, current / variance), {}

    def _rescale_precision(
        self,
        state: State,
        data: Data,
        variance: Float[Array, " groups"],
        factor: Float[Array, " groups"],
    ) -> State:
        # Multiply rather than assign, to preserve the known precisions and other kernels' factors.
        precision = state.precision * _broadcast_to_rows(
            _get_group_masks(data, self.groups, len(factor)), factor
        )
        return state.replace_term(self.name, Parameter(variance), precision=precision)


class Scale(AbstractKernel):
    """Draw a coefficient for each group of rows, which multiplies a forest.

    These are XBCF's a (one group) and b0, b1 (the two arms).

    Attributes
    ----------
    variance
        The variance of a coefficient's normal prior. Several values define an equally weighted
        mixture, in which a very small variance acts as a spike at `mean`.
    initial
        One initial coefficient for each group.
    start
        The first iteration that updates the coefficients. Until the forest has grown, their
        conditional distribution is only the prior.
    interaction_basis
        The name of a vector in `data.columns`. If given, the multiplier is one plus the coefficient
        times that vector.
    """

    name: str = eqx.field(static=True)
    forest: str = eqx.field(static=True)
    variance: Float[ArrayLike, "#mixture"]
    initial: tuple[Float[ArrayLike, ""], ...]
    groups: str | None = eqx.field(static=True, default=None)
    start: Int[ArrayLike, ""] = 0
    interaction_basis: str | None = eqx.field(static=True, default=None)
    mean: Float[ArrayLike, ""] = 0.0

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        return self._apply_scale(state, data, jnp.asarray(self.initial, jnp.float32))

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        stream = Stream.from_key(key)
        group_masks = _get_group_masks(data, self.groups, len(self.initial))
        current = state.terms[self.name].value
        column = state.terms[self.forest].fitted * data.get_basis(self.interaction_basis)[0]
        weighted = state.precision * column
        weight, information = get_backend().reductions.sum_by_group(
            group_masks, [weighted * column, weighted * state.residual]
        )
        information += (current - self.mean) * weight

        variance = jnp.asarray(self.variance, jnp.float32).reshape(-1, 1)
        if len(variance) > 1:
            # Relative to the maximum likelihood: the absolute form cancels badly in float32.
            variance_ratio = 1 + variance * weight
            quadratic_term = information**2 / jnp.maximum(weight, 1e-30) / variance_ratio
            score = stream.fork(1).draw_gumbel(variance_ratio.shape)
            score -= (quadratic_term + jnp.log(variance_ratio)) / 2
            variance = variance[jnp.argmax(score, axis=0)].T
        precision = 1 / variance[0] + weight
        noise = stream.fork(0).draw_normal(current.shape) / jnp.sqrt(precision)
        sampled = self.mean + information / precision + noise
        return self._apply_scale(
            state, data, jnp.where(state.iteration < self.start, current, sampled)
        ), {}

    def _apply_scale(self, state: State, data: Data, scale: Float[Array, " groups"]) -> State:
        forest: Forest = state.terms[self.forest]
        multiplier = _broadcast_to_rows(_get_group_masks(data, self.groups, len(scale)), scale)
        if self.interaction_basis is not None:
            multiplier = 1 + multiplier * data.get_basis(self.interaction_basis)[0]
        residual = state.residual + (forest.multiplier - multiplier) * forest.fitted
        state = state.replace_term(self.forest, replace(forest, multiplier=multiplier))
        return state.replace_term(self.name, Parameter(scale), residual=residual)


def _get_group_masks(data: Data, groups: str | None, num_groups: int) -> Bool[Array, "groups rows"]:
    if groups is None:
        return jnp.asarray(data.mask)[None]
    column = data.columns[groups]
    group_masks = column > 0 if column.ndim == 2 else jnp.arange(num_groups)[:, None] == column
    return group_masks & data.mask


def _broadcast_to_rows(
    group_masks: Bool[Array, "groups rows"], values: Float[Array, " groups"]
) -> Float[Array, " rows"]:
    return jnp.asarray(
        sum(jnp.where(group_mask, values[group], 0) for group, group_mask in enumerate(group_masks))
    )

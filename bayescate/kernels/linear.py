"""Parts of the mean that are linear in their parameters: regressions and group effects."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from bayescate.backend import get_backend, multiply_matrices
from bayescate.kernels.base import AbstractKernel, AbstractTerm, Data, Info, Parameter, State
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.stream import Stream


class Linear(AbstractKernel):
    """Add a regression on a (basis, rows) array of `data.columns`, with N(0, `variance`) priors.

    The coefficients are drawn one at a time, so centre the columns.
    """

    name: str = eqx.field(static=True)
    basis: str | None = eqx.field(static=True)
    variance: Float[ArrayLike, "#basis"]

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        zeros = jnp.zeros(len(data.get_basis(self.basis)), jnp.float32)
        return state.replace_term(self.name, Parameter(zeros))

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        value, residual = redraw_coefficients(
            Stream.from_key(key),
            state.terms[self.name].value,
            self.variance,
            data.get_basis(self.basis),
            state,
        )
        return state.replace_term(self.name, Parameter(value), residual=residual), {}


def redraw_coefficients(
    stream: Stream,
    value: Float[Array, " basis"],
    variance: Float[ArrayLike, "#basis"],
    basis: Float[Array, "basis rows"],
    state: State,
) -> tuple[Float[Array, " basis"], Float[Array, " rows"]]:
    """Draw each coefficient given the others. Return the coefficients and the new residual."""
    basis = jnp.broadcast_to(basis, (len(basis), len(state.residual)))
    precision = 1 / variance + multiply_matrices(basis**2, state.precision)
    offset = stream.draw_normal(value.shape) * lax.rsqrt(precision) - value / (variance * precision)
    increments, residual = get_backend().regression.sweep_coordinates(
        basis, state.precision, state.residual, precision, offset
    )
    return value + increments, residual


@store_as("group_draws", standard_deviation="spread")
class GroupDraw(NamedTuple):
    """Each group's effect, and the mean and standard deviation of a new group's."""

    effects: Float[Array, "*draws groups"]
    mean: Float[Array, "*draws"]
    standard_deviation: Float[Array, "*draws"]


class GroupEffectsTerm(AbstractTerm):
    """Group effects, ``mean + scale * deviations``, and the variance of the deviations."""

    mean: Float[Array, ""]
    scale: Float[Array, ""]
    deviations: Float[Array, " groups"]
    variance: Float[Array, ""]

    @property
    def effects(self) -> Float[Array, " groups"]:
        return self.mean + self.scale * self.deviations

    def get_draw(self) -> GroupDraw:
        return GroupDraw(self.effects, self.mean, jnp.abs(self.scale) * jnp.sqrt(self.variance))


class GroupEffects(AbstractKernel):
    """Add a random intercept, or a random slope on one basis vector, for each group of rows.

    The effects are ``m + a * d``, with m and a ~ N(0, 1), d ~ N(0, v) and v ~ IG(1, 1). The
    redundant parameter a keeps the chain mixing when their standard deviation is near zero (Gelman,
    2006).

    Attributes
    ----------
    groups
        The name of the group indices in `data.columns`.
    is_identified
        Whether each group has a deviation. The effect of one that does not is m.
    """

    name: str = eqx.field(static=True)
    groups: str = eqx.field(static=True)
    num_groups: int = eqx.field(static=True)
    basis: str | None = eqx.field(static=True, default=None)
    is_identified: Bool[ArrayLike, "#groups"] = True

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        zero, one = jnp.float32(0), jnp.float32(1)
        return state.replace_term(
            self.name, GroupEffectsTerm(zero, one, jnp.zeros(self.num_groups, jnp.float32), one)
        )

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        current: GroupEffectsTerm = state.terms[self.name]
        stream, group = Stream.from_key(key), jnp.asarray(data.columns[self.groups])
        (basis,) = data.get_basis(self.basis)
        weighted = state.precision * basis
        row_statistics = jnp.stack([weighted * state.residual, weighted * basis], axis=1)
        zeros = jnp.zeros((self.num_groups, 2), row_statistics.dtype)
        information, weight = get_backend().reductions.add_by_index(zeros, group, row_statistics).T
        information += weight * current.effects

        def draw_normal(label: int, information: Array, precision: Array) -> Array:
            noise = stream.fork(label).draw_normal(information.shape)
            return (information + noise * precision**0.5) / precision

        # The deviations are integrated out; conditional on them, the mean would mix slowly.
        is_identified = jnp.broadcast_to(self.is_identified, weight.shape)
        shrinkage = 1 / (1 + is_identified * current.scale**2 * current.variance * weight)
        mean = draw_normal(0, jnp.sum(shrinkage * information), 1 + jnp.sum(shrinkage * weight))
        information -= weight * mean
        deviations = is_identified * draw_normal(
            1, current.scale * information, 1 / current.variance + current.scale**2 * weight
        )
        scale = draw_normal(
            2, jnp.sum(deviations * information), 1 + jnp.sum(deviations**2 * weight)
        )
        variance = stream.fork(3).draw_inverse_chi_square(
            2 + jnp.sum(is_identified), 2 + jnp.sum(deviations**2)
        )
        updated = GroupEffectsTerm(mean, scale, deviations, variance)
        residual = state.residual - (updated.effects - current.effects)[group] * basis
        return state.replace_term(self.name, updated, residual=residual), {}

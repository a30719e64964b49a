"""The kernel interface, the state that kernels share, and their composition."""

import abc
from dataclasses import field, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bayescate.backend.arrays import select_pytree
from bayescate.trees.features import Features
from bayescate.trees.stream import Stream

Info = dict[str, Any]
# Beyond the index of any kernel in a sweep.
_PREFIX_LABEL = 2**16


class Data(eqx.Module):
    """A standardised, binned and padded data set.

    Attributes
    ----------
    mask
        False on padding rows, which no kernel counts.
    columns
        Additional arrays that kernels refer to by name, with the rows on the last axis: group
        indices and leaf bases.
    precision
        Known factors of the rows' inverse noise variances. A row with zero is uninformative, so all
        zeros make a chain sample the prior.
    resolution
        The noise kernels add its square to every squared residual. Without it, rows that can be
        fitted exactly, such as structural zeros, would drive their noise variance to zero.
    """

    features: Features
    outcome: Float[Array, " rows"]
    mask: Bool[Array, " rows"]
    columns: dict[str, Array] = field(default_factory=dict)
    precision: Float[ArrayLike, "#rows"] = 1.0
    resolution: Float[ArrayLike, ""] = 0.0

    def get_basis(self, name: str | None) -> Float[Array, " basis #rows"]:
        """Return the column `name` as a basis, or a constant basis if `name` is None."""
        values = 1 if name is None else self.columns[name]
        return jnp.atleast_2d(jnp.asarray(values, jnp.float32))


class AbstractTerm(eqx.Module):
    """The state of one part of a model."""

    @abc.abstractmethod
    def get_draw(self) -> Any:
        """Return the pytree to store for each kept step. It has no row-sized arrays."""


class Parameter(AbstractTerm):
    """A term that is stored whole."""

    value: Float[Array, "..."]

    def get_draw(self) -> Float[Array, "..."]:
        return self.value


class State(eqx.Module):
    """The state of a chain between steps.

    Attributes
    ----------
    outcome
        The target of the mean: the data's outcome, unless a kernel draws a latent one.
    residual
        `outcome` minus every term of the mean.
    precision
        Each row's inverse noise variance; zero on padding rows.
    iteration
        The number of completed steps, counted by the chain driver.
    """

    outcome: Float[Array, " rows"]
    residual: Float[Array, " rows"]
    precision: Float[Array, " rows"]
    terms: dict[str, Any]
    iteration: Int[Array, ""]

    def replace_term(self, name: str, term: AbstractTerm, **changes: Array) -> "State":
        """Replace or add the term `name`, and replace the fields in `changes`."""
        return replace(self, terms={**self.terms, name: term}, **changes)

    def get_draw(self) -> dict[str, Any]:
        return {name: term.get_draw() for name, term in self.terms.items()}


class AbstractKernel(eqx.Module):
    """One transition of a chain. Hyperparameters are arrays, so new values need no recompiling."""

    def init(self, key: PRNGKeyArray, data: Data) -> State:
        """Return a chain's initial state."""
        outcome = jnp.where(data.mask, data.outcome, 0).astype(jnp.float32)
        precision = jnp.where(data.mask, data.precision, 0).astype(jnp.float32)
        return self.extend(key, State(outcome, outcome, precision, {}, jnp.int32(0)), data)

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        """Add this kernel's term, if it has one, to an initial state."""
        return state

    @abc.abstractmethod
    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        """Update the state, and report diagnostics of this step."""


class Sweep(AbstractKernel):
    """A kernel that applies named kernels in sequence. Diagnostics are keyed by those names."""

    names: tuple[str, ...] = eqx.field(static=True)
    kernels: tuple[AbstractKernel, ...]

    def __init__(self, /, **kernels: AbstractKernel):
        # Not kept as a dictionary, whose keys JAX would sort.
        self.names, self.kernels = tuple(kernels), tuple(kernels.values())

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        for index, kernel in enumerate(self.kernels):
            state = kernel.extend(derive_key(key, index), state, data)
        return state

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        info = {}
        for index, (name, kernel) in enumerate(zip(self.names, self.kernels, strict=True)):
            state, info[name] = kernel.step(derive_key(key, index), state, data)
        return state, info


class Prefixed(AbstractKernel):
    """A kernel that follows `prefix`, with the random numbers and diagnostics that it has alone."""

    prefix: AbstractKernel
    kernel: AbstractKernel

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        state = self.prefix.extend(derive_key(key, _PREFIX_LABEL), state, data)
        return self.kernel.extend(key, state, data)

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        state, _ = self.prefix.step(derive_key(key, _PREFIX_LABEL), state, data)
        return self.kernel.step(key, state, data)


class Delayed(AbstractKernel):
    """A kernel whose updates take effect only from the iteration `start` on."""

    kernel: AbstractKernel
    start: Int[ArrayLike, ""]

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        return self.kernel.extend(key, state, data)

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        updated, info = self.kernel.step(key, state, data)
        return select_pytree(state.iteration < self.start, state, updated), info


def derive_key(key: PRNGKeyArray, label: Int[Array, ""] | int) -> PRNGKeyArray:
    """Derive a key like `jax.random.fold_in`, at a fraction of its compile time and run time."""
    return jax.random.wrap_key_data(Stream.from_key(key).fork(label).seed, impl="threefry2x32")

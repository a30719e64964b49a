"""The chain driver's pure core: it runs any kernel under `jit` and `vmap`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayescate.backend import get_backend
from bayescate.backend.arrays import allocate_zeros, put_entry
from bayescate.kernels.base import AbstractKernel, Data, Info, State, derive_key
from bayescate.runtime.stored_classes import store_as


@store_as("schedule")
@dataclass(frozen=True)
class Schedule:
    """The number of chains, and the numbers of steps that each discards and then keeps.

    Attributes
    ----------
    thin
        The number of steps for each kept draw.
    sweeps
        The number of steps of a `WarmStart`'s first kernel, which come before the warm-up.
    """

    chains: int
    warmup: int
    draws: int
    thin: int = 1
    sweeps: int = 0


class WarmStart(eqx.Module):
    """Two kernels: each chain runs `Schedule.sweeps` steps of `first`, and then runs `main`.

    `main` creates the initial state, so `first` may update only terms that `main` has.
    """

    first: AbstractKernel
    main: AbstractKernel


Sampler = AbstractKernel | WarmStart
Recorder = Callable[[State], dict[str, Any]]
"""Returns the values to store from a state, by term."""


class Phase(NamedTuple):
    """Consecutive steps of a chain that use one kernel."""

    kernel: AbstractKernel
    discard_count: int
    keep_count: int


def list_phases(sampler: Sampler, schedule: Schedule) -> list[Phase]:
    """List the phases of `schedule`. Only the last phase keeps draws."""
    if not isinstance(sampler, WarmStart):
        if schedule.sweeps:
            raise ValueError(f"Schedule.sweeps={schedule.sweeps} requires a WarmStart sampler.")
        return [Phase(sampler, schedule.warmup, schedule.draws)]
    main = Phase(sampler.main, schedule.warmup, schedule.draws)
    return [Phase(sampler.first, schedule.sweeps, 0), main] if schedule.sweeps else [main]


class Trace(NamedTuple):
    """The kept steps of all chains.

    Attributes
    ----------
    draws
        Each term's draws by name. The first axis concatenates the chains' draws.
    info
        The kernel's diagnostics, on the same axis.
    mean_fitted
        The sum of the mean's terms, averaged over all kept steps.
    """

    draws: dict[str, Any]
    info: Info
    mean_fitted: Float[Array, " rows"]


class ChainState(NamedTuple):
    """The state of one chain between calls of `advance_chain`."""

    key: PRNGKeyArray
    state: State
    fitted_sum: Float[Array, " rows"]


def initialize_chain(
    kernel: AbstractKernel, data: Data, key: PRNGKeyArray, chain_index: Int[Array, ""]
) -> ChainState:
    """Return the initial state of the chain `chain_index`."""
    key = derive_key(key, chain_index)
    state = kernel.init(derive_key(key, 0), data)
    return ChainState(derive_key(key, 1), state, jnp.zeros_like(state.residual))


def advance_chain(
    chain: ChainState,
    kernel: AbstractKernel,
    data: Data,
    discard: Int[Array, ""] | int,
    keep: Int[Array, ""] | int,
    thin: Int[Array, ""] | int,
    capacity: int,
    record: Recorder = State.get_draw,
    stride: int = 1,
) -> tuple[ChainState, tuple[dict[str, Any], Info]]:
    """Run `discard` steps, then `thin` for each of `keep` draws, into buffers of `capacity`.

    A step's key depends only on its iteration, so how steps are grouped into calls changes nothing.
    `record` runs after every `stride` steps, so `stride` must divide both `discard` and `thin`.
    """

    def run_step(state: State, _: None = None) -> tuple[State, Info]:
        state, info = kernel.step(derive_key(chain.key, state.iteration), state, data)
        return replace(state, iteration=state.iteration + 1), info

    @jax.jit  # Traced once for both uses below.
    def run_stride(state: State) -> tuple[State, tuple[dict[str, Any], Info]]:
        if stride == 1:
            state, info = run_step(state)
        else:
            state, infos = lax.scan(run_step, state, length=stride)
            info = jax.tree.map(lambda array: array[-1], infos)
        return state, (record(state), info)

    def update_buffers(
        index: Int[Array, ""], carry: tuple[ChainState, Any]
    ) -> tuple[ChainState, Any]:
        previous, buffers = carry
        state, result = run_stride(previous.state)
        is_kept = (index >= 0) & (index % period == period - 1)
        fitted_sum = previous.fitted_sum + jnp.where(is_kept, state.outcome - state.residual, 0)
        slot = jnp.maximum(index, 0) // period
        return ChainState(chain.key, state, fitted_sum), put_entry(buffers, slot, result)

    period = thin // stride
    buffers = allocate_zeros(run_stride.eval_shape(chain.state)[1], capacity)
    # Python integers give the loop a static trip count, which a GPU runs without synchronising.
    bounds = -(discard // stride), keep * period
    first, end = (
        np.int32(bound) if isinstance(bound, int) else jnp.int32(bound) for bound in bounds
    )
    return lax.fori_loop(first, end, update_buffers, (chain, buffers))


def sample(
    sampler: Sampler,
    data: Data,
    key: PRNGKeyArray,
    schedule: Schedule,
    record: Recorder = State.get_draw,
) -> Trace:
    """Run all chains in one pure computation. By default, forests are returned as node pools."""
    sampler, data = jax.tree.map(jnp.asarray, (sampler, data))
    phases = list_phases(sampler, schedule)

    def run_chain(chain_index: Int[Array, ""]) -> tuple[Any, Float[Array, " rows"]]:
        chain = initialize_chain(phases[-1].kernel, data, key, chain_index)
        for kernel, discard, keep in phases:
            thin = schedule.thin if keep else 1
            stride = math.gcd(discard, thin)
            chain, buffers = advance_chain(
                chain, kernel, data, discard, keep, thin, max(keep, 1), record, stride
            )
        return buffers, chain.fitted_sum

    chain_indices = jnp.arange(schedule.chains, dtype=jnp.int32)
    buffers, sums = (
        lax.map(run_chain, chain_indices)
        if not get_backend().scheduling.is_batched
        else jax.vmap(run_chain)(chain_indices)
    )
    draws, info = jax.tree.map(lambda array: lax.collapse(array, 0, 2), buffers)
    return Trace(draws, info, sums.sum(axis=0) / (schedule.chains * schedule.draws))

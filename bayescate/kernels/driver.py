"""The interactive chain driver: multithreaded, interruptible, and with a progress bar."""

import functools
import operator
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from tqdm.auto import tqdm

from bayescate.backend import devices, get_backend
from bayescate.kernels.base import Data, State
from bayescate.kernels.chains import (
    ChainState,
    Phase,
    Sampler,
    Schedule,
    Trace,
    advance_chain,
    initialize_chain,
    list_phases,
)
from bayescate.kernels.footprint import CHAIN_REMEDY, estimate_chain_bytes
from bayescate.runtime.programs import CompiledFunction
from bayescate.runtime.threads import map_in_threads
from bayescate.trees.stored import StoredForest, concatenate_draws
from bayescate.trees.table import TabulatedForest
from bayescate.trees.tree import Tree

_SECONDS_PER_CALL = 0.2
_BUFFER_BYTES = 4 << 20
# Chains whose estimated memory is below this fraction of what is free are not measured.
_UNMEASURED_FRACTION = 1 / 8

_ChainIndices = Int[np.ndarray, "*chains"]
"""One chain's index, or a vector of those that advance together."""
_ChainResult = tuple[Any, Float[np.ndarray, " rows"]]
"""A chain's draws and diagnostics, and the sum of its fitted values."""


def drive(
    sampler: Sampler,
    data: Data,
    key: PRNGKeyArray,
    schedule: Schedule,
    progress: bool = False,
) -> Trace:
    """Run the same chains as `sample` in short compiled calls. Each forest is a `StoredForest`.

    On a CPU each chain takes a thread; on an accelerator as many as fit in its memory advance
    together under `vmap`. The calling thread only waits, so an interrupt raises at once, even
    during compilation.
    """
    phases = list_phases(jax.device_put(sampler), schedule)
    steps = schedule.chains * (schedule.sweeps + schedule.warmup + schedule.thin * schedule.draws)
    bar = tqdm(
        total=steps, desc="Sampling", smoothing=0, unit="step", disable=not progress, leave=False
    )
    job = _SamplingJob(phases, jax.device_put(data), key, schedule.thin, bar, threading.Event())
    indices: Any = np.arange(schedule.chains, dtype=np.int32)
    try:
        if get_backend().scheduling.is_batched:
            size = job.choose_batch_size(estimate_chain_bytes(sampler, data), schedule.chains)
            # The last batch is filled with repeats, so that it does not compile again.
            indices = np.resize(indices, (-(-schedule.chains // size), size))
            runs = [functools.partial(job.run_batches, indices)]
        else:
            runs = [functools.partial(job.run_chains, index) for index in indices]
        # One thread compiles a later phase while the others start on the first.
        tasks = [functools.partial(job.compile_phase, phase, indices[0]) for phase in phases[1:]]
        results = list(map_in_threads(operator.call, [*tasks, *runs]))
    finally:
        job.cancelled.set()
        bar.close()
    chains = [chain for result in results for chain in result][: schedule.chains]
    outputs, sums = zip(*chains, strict=True)
    draws, info = concatenate_draws(outputs)
    mean_fitted: Any = np.sum(sums, axis=0) / np.float32(schedule.chains * schedule.draws)
    return Trace(draws, info, mean_fitted)


def store_forests(draws: Any) -> Any:
    """Copy draws to NumPy, packing every pool of trees into a `StoredForest`.

    A `TabulatedForest` stays on the device.
    """

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tree):
            return StoredForest.from_trees(leaf)
        return leaf if isinstance(leaf, TabulatedForest) else np.require(leaf, requirements="O")

    return jax.tree.map(copy_leaf, draws, is_leaf=lambda x: isinstance(x, Tree | TabulatedForest))


@dataclass(frozen=True)
class _SamplingJob:
    """The state shared by the threads of one `drive` call."""

    phases: list[Phase]
    data: Data
    key: PRNGKeyArray
    thin: int
    progress_bar: tqdm
    cancelled: threading.Event

    def choose_batch_size(self, chain_bytes: int, num_chains: int) -> int:
        """Return how many chains advance together, given an estimate of each one's memory."""
        free_bytes, peak_bytes = devices.get_free_bytes(), chain_bytes
        if num_chains * chain_bytes < _UNMEASURED_FRACTION * free_bytes:
            return num_chains

        def measure_bytes(size: int) -> int:
            nonlocal peak_bytes
            indices = np.arange(size, dtype=np.int32)
            arguments = self.phases[-1].kernel, self.data, self.key, indices
            chain = jax.eval_shape(_initialize_batch, *arguments)

            def measure_phase(phase: Phase) -> int:
                capacity = _get_buffer_capacity(chain, phase, indices)
                arguments = chain, phase.kernel, self.data, 0, 0, 1
                return _get_program(indices).measure_memory(*arguments, capacity=capacity)[0]

            peak_bytes = max(map_in_threads(measure_phase, self.phases))
            return peak_bytes

        if size := devices.choose_batch_size(num_chains, chain_bytes, measure_bytes, free_bytes):
            return size
        request = f"One chain on {self.data.features.num_rows:,} rows"
        raise devices.create_memory_error(peak_bytes, free_bytes, request, CHAIN_REMEDY)

    def run_batches(self, batches: Int[np.ndarray, "batches chains"]) -> list[_ChainResult]:
        return [chain for indices in batches for chain in self.run_chains(indices)]

    def compile_phase(self, phase: Phase, indices: _ChainIndices) -> list[_ChainResult]:
        """Compile the steps of `phase`, and return no results."""
        # Shapes only, so that a second set of states is not held during the compilation.
        chain = jax.eval_shape(lambda arrays: arrays, self._initialize_chains(indices))
        arguments = chain, phase.kernel, self.data, 0, 0, 1
        capacity = _get_buffer_capacity(chain, phase, indices)
        _get_program(indices).prepare_call(*arguments, capacity=capacity)
        return []

    def run_chains(self, indices: _ChainIndices) -> list[_ChainResult]:
        chain, positions = self._initialize_chains(indices), list(np.ndindex(indices.shape))

        def generate_draws() -> Iterator[tuple[Any, int]]:
            """Yield the buffers of each call that keeps draws, and their number of draws."""
            nonlocal chain
            for phase in self.phases:
                kernel, warmup, draws = phase
                capacity, max_steps = _get_buffer_capacity(chain, phase, indices), 1
                while warmup + draws and not self.cancelled.is_set():
                    discard_count = min(warmup, max_steps)
                    keep_count = min(draws, -((discard_count - max_steps) // self.thin), capacity)
                    arguments = kernel, self.data, discard_count, keep_count, self.thin
                    start_time = time.perf_counter()
                    chain, buffers = _get_program(indices)(chain, *arguments, capacity=capacity)
                    jax.block_until_ready(buffers)
                    seconds = time.perf_counter() - start_time
                    step_count = discard_count + keep_count * self.thin
                    max_steps = int(_SECONDS_PER_CALL * step_count / seconds) or 1
                    warmup, draws = warmup - discard_count, draws - keep_count
                    self.progress_bar.update(step_count * indices.size)
                    if keep_count:
                        yield buffers, keep_count

        def store_draws(output: tuple[Any, int]) -> list[Any]:
            buffers, rows = jax.device_get(output[0]), slice(output[1])
            getters = (operator.itemgetter((*position, rows)) for position in positions)
            return [store_forests(jax.tree.map(getter, buffers)) for getter in getters]

        # An accelerator runs its next steps while other threads copy and pack the trees.
        parts = list(map_in_threads(store_draws, generate_draws(), 2 if indices.ndim else 1))
        if self.cancelled.is_set():
            return []
        sums, draws = np.asarray(chain.fitted_sum), map(concatenate_draws, zip(*parts, strict=True))
        return list(zip(draws, (sums[position] for position in positions), strict=True))

    def _initialize_chains(self, indices: _ChainIndices) -> ChainState:
        initialize = CompiledFunction(_initialize_batch if indices.ndim else initialize_chain)
        return initialize(self.phases[-1].kernel, self.data, self.key, indices)


def _get_buffer_capacity(chain: ChainState, phase: Phase, indices: _ChainIndices) -> int:
    """Return the maximum number of draws of one compiled call."""
    draw = jax.eval_shape(jax.vmap(State.get_draw) if indices.ndim else State.get_draw, chain.state)
    capacity = _BUFFER_BYTES * indices.size // devices.count_bytes(draw)
    return max(1, min(capacity, 1024)) if phase.keep_count else 1


def _get_program(indices: _ChainIndices) -> CompiledFunction[tuple[ChainState, Any]]:
    function = _advance_batch if indices.ndim else advance_chain
    return CompiledFunction(function, donates_first_argument=True)


_initialize_batch = jax.vmap(initialize_chain, (None, None, None, 0))


def _advance_batch(chains: ChainState, *shared: Any, capacity: int) -> tuple[ChainState, Any]:
    return jax.vmap(lambda chain: advance_chain(chain, *shared, capacity=capacity))(chains)  # type: ignore[misc]

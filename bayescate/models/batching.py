"""Run many problems under `vmap`, in stacks that fit in the devices' memory."""

import functools
import itertools
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from bayescate.backend import devices, get_backend
from bayescate.data import memory
from bayescate.models.estimator import Prepared
from bayescate.models.problem import AbstractProblem, get_layout, run, stack, unstack
from bayescate.results.base import Fit as BaseFit
from bayescate.runtime.context import get_device
from bayescate.runtime.programs import CompiledFunction
from bayescate.runtime.threads import map_in_threads

RESIDENT_STACKS = 2
"""The stacks on a device at once: one runs while the outputs of the other are read."""
STACK_FAILURE = "A stack failed, so its replications run as single fits, which is slower."

# Outputs are copied to the host, which is also the device when there is no GPU.
_HOST_MEMORY_FRACTION = 0.5
# A stack is filled with repeats up to this factor, rather than compiled for another size.
_MAX_FILL_FACTOR = 4

_run_stack = jax.vmap(run)


def fit_all[Fit: BaseFit](batch: Sequence[Prepared[Fit]], progress: bool = False) -> list[Fit]:
    """Fit many small problems: a thread each on a CPU, and in stacks on the GPUs."""
    fits: dict[int, Fit] = {}
    with tqdm(desc="Fitting", total=len(batch), leave=False, disable=not progress) as bar:
        if is_batched := get_backend().scheduling.is_batched:
            runner = StackRunner()
            problems = runner.pad_problems([prepared.problem for prepared in batch])
            for index, fit in runner.run(problems, lambda k, output, _: batch[k].finish(output)):
                fits[index] = fit
                bar.update()
        remaining = [index for index in range(len(batch)) if index not in fits]
        exclusive = {k for k in remaining if is_batched and batch[k].problem.is_batchable}
        for index, fit in run_single_fits(lambda k: batch[k].fit(), remaining, exclusive):
            fits[index] = fit
            bar.update()
    return [fits[index] for index in range(len(batch))]


def run_single_fits[Result](
    fit: Callable[[int], Result], indices: Sequence[int], exclusive: Container[int]
) -> Iterator[tuple[int, Result]]:
    """Yield each of `indices` with the result of `fit`, outside any stack.

    Those in `exclusive` may need all of the device's memory, so they run one at a time and while
    no stack runs. The others run in threads.
    """

    def fit_exclusively(index: int) -> Result:
        with _reserve_device():
            return fit(index)

    serial = [index for index in indices if index in exclusive]
    concurrent = [index for index in indices if index not in exclusive]
    yield from zip(serial, map_in_threads(fit_exclusively, serial, 1), strict=True)
    yield from zip(concurrent, map_in_threads(fit, concurrent), strict=True)


@contextmanager
def suppress_failure(warning: str | None = None) -> Iterator[None]:
    """Suppress any `Exception` but `CancelledError`, where a single fit will repeat the work.

    Give a `warning` to log with the traceback if that fit may succeed, and so hide the cause.
    """
    try:
        yield
    except CancelledError:
        raise
    except Exception:
        if warning:
            logging.getLogger(__name__).warning(warning, exc_info=True)


def get_study_program(
    prepared: Prepared[Any], num_replications: int
) -> tuple[Callable[[AbstractProblem], Any], AbstractProblem]:
    """Return the pure function that a study compiles for one stack, and its argument's shapes.

    Trace it under ``use_backend("gpu")``, and under `jax.enable_x64` if the problem
    `needs_float64`. Nothing is compiled or allocated here.

    Parameters
    ----------
    prepared
        One replication, from an estimator's `prepare`.
    num_replications
        The size of the stack.

    Returns
    -------
    function
        Takes the stacked problem. Its output holds what is scored, and no forest's nodes.
    shapes
        The stacked problem, with a `jax.ShapeDtypeStruct` for each array.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.friedman(200)
    >>> with bc.backend.use_backend("gpu"):
    ...     function, shapes = get_study_program(bc.bart.prepare(sample.data, **sample.roles), 1000)
    ...     lowered = jax.jit(function).lower(shapes)
    """
    problem = prepared.reduce_problem(prepared.problem)
    with jax.enable_x64(problem.needs_float64 or jax.config.jax_enable_x64):
        return _run_stack, jax.eval_shape(
            lambda arrays: arrays, _repeat_problem(problem, num_replications)
        )


class _DeviceLocks(NamedTuple):
    running: threading.Lock
    resident: threading.Semaphore


_NESTED_LOCKS = ContextVar[tuple[jax.Device, _DeviceLocks] | None]("nested_locks", default=None)


class _Stack(NamedTuple):
    """Problems by index, which are repeated up to `size`."""

    indices: list[int]
    size: int


class StackRunner:
    """Runs batches of problems, and makes later batches reuse the programs of earlier ones.

    Attributes
    ----------
    batch_size
        The usual number of problems in a batch, if there will be several.
    cancelled
        Once set, `run` starts no more work and raises `CancelledError`.
    """

    def __init__(self, batch_size: int | None = None):
        self.batch_size, self.cancelled = batch_size, threading.Event()
        self._templates: dict[Hashable, AbstractProblem] = {}
        self._stack_sizes: dict[Hashable, int] = {}

    def pad_problems(self, problems: Sequence[AbstractProblem]) -> list[AbstractProblem]:
        """Pad the problems to common shapes, which are at least those of earlier batches."""
        layouts = set(map(get_layout, problems))
        if len(layouts) == 1 and layouts == self._templates.keys():
            return list(problems)
        padded = [*self._templates.values(), *problems]
        for indices in _group_indices(map(type, padded)).values():
            group = [padded[index] for index in indices]
            for index, problem in zip(indices, group[0].pad_to_common_shape(group), strict=True):
                padded[index] = problem
        self._templates = {get_layout(each): each for each in padded if each.is_batchable}
        return padded[len(padded) - len(problems) :]

    def run[Result](
        self,
        problems: Sequence[AbstractProblem],
        finish: Callable[[int, Any, float], Result],
        skip_failures: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Yield each problem's index with the result of `finish`, a stack at a time.

        A problem that is not batchable, or does not fit in memory, is left out: run it alone.

        Parameters
        ----------
        finish
            Called in threads with an index, that problem's output, and its share of the stack's
            seconds. The output may refer to device memory, so the result should not keep it.
        skip_failures
            Whether to leave out the problems of a stack that fails to trace, compile or run,
            instead of raising its error.
        """
        handle_errors: Callable[[], AbstractContextManager[None]] = (
            functools.partial(suppress_failure, STACK_FAILURE) if skip_failures else nullcontext
        )
        targets = devices.list_devices()
        groups = _group_indices(
            get_layout(each) if each.is_batchable else None for each in problems
        )
        groups.pop(None, None)

        def plan_stacks(indices: list[int]) -> list[_Stack]:
            count = math.ceil(self._round_count(len(indices)) / len(targets))
            with handle_errors(), jax.default_device(targets[0]):
                return _split_into_stacks(
                    indices, self._get_stack_size(problems[indices[0]], count)
                )
            return []

        def run_job(job: tuple[_Stack, jax.Device]) -> list[tuple[int, Result]]:
            with handle_errors(), jax.default_device(job[1]), _get_locks(job[1]).resident:
                return self._run_stack(problems, job[0], finish)
            return []

        stacks = list(itertools.chain.from_iterable(map_in_threads(plan_stacks, groups.values())))
        jobs = zip(stacks, itertools.cycle(targets))
        try:
            for results in map_in_threads(run_job, jobs, RESIDENT_STACKS * len(targets)):
                yield from results
        except KeyboardInterrupt:
            self.cancelled.set()
            raise

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def _round_count(self, count: int) -> int:
        """Round a number of problems up, so that batches with a few missing share a program."""
        if self.batch_size is None or count > self.batch_size:
            return count
        is_large = _MAX_FILL_FACTOR * count > self.batch_size
        return self.batch_size if is_large else 1 << (count - 1).bit_length()

    def _get_stack_size(self, problem: AbstractProblem, count: int) -> int:
        """Compile for the size of the fewest equal stacks that fit; return 0 if none does."""
        key = get_layout(problem), count
        if key in self._stack_sizes:
            return self._stack_sizes[key]

        def measure_bytes(size: int) -> int:
            self.raise_if_cancelled()
            peak_bytes, output_bytes = _get_program(problem).measure_memory(
                _repeat_problem(problem, size)
            )
            return peak_bytes + (RESIDENT_STACKS - 1) * output_bytes

        # A running stack's temporary arrays would make the free memory look too small.
        with _get_locks(get_device()).running:
            free_bytes = min(
                devices.get_free_bytes(), _HOST_MEMORY_FRACTION * memory.get_memory_limit()
            )
        size = devices.choose_batch_size(count, problem.estimate_bytes(), measure_bytes, free_bytes)
        return self._stack_sizes.setdefault(key, size)

    def _run_stack[Result](
        self,
        problems: Sequence[AbstractProblem],
        job: _Stack,
        finish: Callable[[int, Any, float], Result],
    ) -> list[tuple[int, Result]]:
        self.raise_if_cancelled()
        stacked = stack([problems[index] for index in np.resize(job.indices, job.size)])
        try:
            call = _get_program(problems[job.indices[0]]).prepare_call(stacked)
            with _get_locks(get_device()).running:
                self.raise_if_cancelled()
                start_time = time.perf_counter()
                stacked_output = jax.block_until_ready(call())
                seconds = (time.perf_counter() - start_time) / len(job.indices)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            # Fragmentation, or another process, has taken memory that was reported as free.
            halves = _split_into_stacks(job.indices, math.ceil(job.size / 2) if job.size > 1 else 0)
            return [pair for half in halves for pair in self._run_stack(problems, half, finish)]

        def finish_problem(pair: tuple[int, Any]) -> tuple[int, Result]:
            self.raise_if_cancelled()
            return pair[0], finish(*pair, seconds)

        outputs = unstack(stacked_output)
        return list(map_in_threads(finish_problem, zip(job.indices, outputs, strict=False)))


def _get_program(problem: AbstractProblem) -> CompiledFunction[Any]:
    return CompiledFunction(_run_stack, float64=problem.needs_float64)


def _create_locks() -> _DeviceLocks:
    return _DeviceLocks(threading.Lock(), threading.Semaphore(RESIDENT_STACKS))


@functools.cache
def _get_shared_locks(device: jax.Device) -> _DeviceLocks:
    """All runners in the process share these, since they share the device's memory."""
    return _create_locks()


def _get_locks(device: jax.Device) -> _DeviceLocks:
    nested = _NESTED_LOCKS.get()
    return nested[1] if nested and nested[0] == device else _get_shared_locks(device)


@contextmanager
def _reserve_device() -> Iterator[None]:
    """Hold the default device's `running` lock, for work that may itself call `fit_all`.

    Nested stacks run in other threads, so a re-entrant lock would not admit them. They inherit new
    locks instead, and use only this device: waiting for another one's lock could deadlock.
    """
    device = get_device()
    with _get_locks(device).running, jax.default_device(device):
        token = _NESTED_LOCKS.set((device, _create_locks()))
        try:
            yield
        finally:
            _NESTED_LOCKS.reset(token)


def _repeat_problem(problem: AbstractProblem, size: int) -> AbstractProblem:
    """Return a stack of `size` views of one problem."""
    return jax.tree.map(lambda array: np.broadcast_to(array, (size, *np.shape(array))), problem)


def _split_into_stacks(indices: list[int], size: int) -> list[_Stack]:
    return [_Stack(list(part), size) for part in itertools.batched(indices, size)] if size else []


def _group_indices[Key: Hashable](keys: Iterable[Key]) -> dict[Key, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups

"""Schedule a study's batches: in a user's executor, in host threads, or in stacks on the GPUs."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import jax

from bayescate.backend.devices import list_devices
from bayescate.models.batching import RESIDENT_STACKS, StackRunner
from bayescate.runtime import strategy
from bayescate.runtime.context import bind_context
from bayescate.simulate.replication import Batch, Record, is_stacked

_Task = Callable[[], list[Record]]


def run_batches(
    batches: Sequence[Batch], executor: Executor | None
) -> Generator[list[Record], None, None]:
    """Yield the batches' records as they finish. Closing the generator cancels the rest."""
    futures: list[Future[list[Record]]] = []
    with ExitStack() as cleanup:

        def submit_task(pool: Executor, task: _Task) -> None:
            # A device cannot be pickled. Other processes get only the backend's name, in the batch.
            is_local = isinstance(pool, ThreadPoolExecutor)
            futures.append(pool.submit(bind_context(task) if is_local else task))
            cleanup.callback(futures[-1].cancel)

        def create_pool(num_threads: int) -> Executor:
            pool = ThreadPoolExecutor(num_threads)
            cleanup.callback(pool.shutdown, wait=False)
            return pool

        pool = executor or create_pool(strategy.get_thread_count())
        for batch in batches:
            if executor or not is_stacked(batch.estimator):
                submit_task(pool, batch.run)
        if executor is None and (
            stacked := [batch for batch in batches if is_stacked(batch.estimator)]
        ):
            # Besides the stacks on the devices, one batch is being prepared.
            pool = create_pool(RESIDENT_STACKS * len(list_devices()) + 1)
            for task in _create_stacked_tasks(stacked, cleanup):
                submit_task(pool, task)
        for future in as_completed(futures):
            yield future.result()


def _create_stacked_tasks(batches: Sequence[Batch], cleanup: ExitStack) -> Iterator[_Task]:
    """Yield a task for each batch, which takes the devices in turn.

    Batches are prepared one after another: the first then reaches a device soonest, and the shapes
    to which they are padded do not depend on the timing of threads.
    """

    def create_task(
        batch: Batch,
        runner: StackRunner,
        device: jax.Device,
        may_prepare: threading.Event,
        is_prepared: threading.Event,
    ) -> _Task:
        def run_batch() -> list[Record]:
            may_prepare.wait()
            with jax.default_device(device):
                try:
                    replications = batch.prepare(runner)
                finally:
                    is_prepared.set()
                return batch.run_prepared(runner, replications)

        return run_batch

    events = [threading.Event() for _ in range(len(batches) + 1)]
    events[0].set()
    for event in events:
        cleanup.callback(event.set)
    runners: dict[tuple[str, ...], StackRunner] = defaultdict(StackRunner)
    assignments = zip(batches, itertools.cycle(list_devices()), itertools.pairwise(events))
    for batch, device, pair in assignments:
        runner = runners[tuple(batch.labels.values())]
        runner.batch_size = runner.batch_size or len(batch.numbers)
        cleanup.callback(runner.cancelled.set)
        yield create_task(batch, runner, device, *pair)

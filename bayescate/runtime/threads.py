"""Run jobs in a thread pool."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from bayescate.runtime import strategy
from bayescate.runtime.context import bind_context


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], thread_count: int | None = None
) -> Iterator[Result]:
    """Yield `function(job)` for each of `jobs` in order, with a bounded number of jobs pending.

    The main thread only waits, so an interrupt raises at once, even during compilation. The
    workers inherit the caller's device and backend. By default there is one for each core.
    """
    if thread_count == 1 and threading.current_thread() is not threading.main_thread():
        yield from map(function, jobs)
        return
    worker_count, function = thread_count or strategy.get_thread_count(), bind_context(function)
    pool, pending = ThreadPoolExecutor(worker_count), deque[Future[Result]]()

    def wait_for_oldest() -> Result:
        while not wait([pending[0]], timeout=0.1).done:
            pass
        return pending.popleft().result()

    try:
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > 2 * worker_count:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

import contextlib
import functools
import gc
import os
from pathlib import Path

import every_estimator as every
import jax
import matplotlib as mpl
import pytest
from compilation import disable_optimizations
from reference import simulate_survey

from bayescate.backend import use_backend

mpl.use("Agg")
# The default thresholds repeatedly scan the long-lived objects that tracing allocates.
gc.set_threshold(100_000, 50, 100)


def get_estimator_index(item):
    """Return the index in `every.ALL` of the test's `name` or `method`, or the list's length."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    name = parameters.get("name", parameters.get("method"))
    return every.ALL.index(name) if isinstance(name, str) and name in every.ALL else len(every.ALL)


def pytest_collection_modifyitems(items):
    """Group the tests by estimator, and implement the `allow_unconverged` mark."""
    # One worker then runs an estimator's tests in a row, while its programs are in the cache.
    items.sort(key=get_estimator_index)
    warning_filter = f"ignore:{every.CONVERGENCE_WARNING}:bayescate.BayescateWarning"
    for item in items:
        if item.get_closest_marker("allow_unconverged"):
            item.add_marker(pytest.mark.filterwarnings(warning_filter))


@pytest.fixture(scope="session", autouse=True)
def export_helper_path():
    """Add this directory to PYTHONPATH, so that subprocesses can import the shared helpers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def select_compiler_options(request):
    """Implement the `unoptimized` mark. Fixtures of a wider scope keep the library's options."""
    is_marked = request.node.get_closest_marker("unoptimized")
    with disable_optimizations() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture
def switch_backend():
    """A function that selects a backend by name for the rest of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(use_backend(name))


@pytest.fixture(params=["cpu", "gpu"])
def backend(request, switch_backend):
    """Run the test under each backend."""
    switch_backend(request.param)
    return request.param


@pytest.fixture(scope="session")
def frame():
    return simulate_survey()


@pytest.fixture(scope="session")
def estimators():
    """Each public estimator as a function of a frame shaped like `simulate_survey()`."""
    return {name: functools.partial(every.fit_estimator, name) for name in every.ALL}


@pytest.fixture(scope="session")
def fits():
    """Each estimator's fit of `frame`, made when a test first asks for it."""

    class Fits(dict):
        def __missing__(self, name):
            return every.get_default_fit(name)

    return Fits()


@pytest.fixture(params=["xbart", "bcf", "xbcf", "bart_rdd", "paper"])
def method(request):
    return request.param


@pytest.fixture
def compilations():
    """A list that grows with every XLA compilation, in any thread."""
    events = []

    def record_compilation(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)

"""Give each case a process of its own, pinned to its cores, and turn its events into a record."""

import functools
import json
import math
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from timing import inputs
from timing.jobs import BAYESCATE, JOBS
from timing.plan import CACHED

# Warm passes go on until they have taken `enough` seconds. In a library that compiles nothing, a
# first call of over `long` seconds stands for the warm one too.
_PASSES, _MIN_WARM_SECONDS, _LONG_CALL_SECONDS = 7, 1.0, 2.0
_COMPILES = (BAYESCATE, CACHED, "bartz")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent

_create_input = functools.lru_cache(1)(inputs.create_input)


def inherits_cache():
    """Whether the caller has given JAX a cache, under which no process starts cold."""
    return bool(os.environ.get("JAX_COMPILATION_CACHE_DIR"))


def run_case(case, timeout, rscript):
    """Return the case's `steps`, each with its figures, and its `failure` if it ended early."""
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        try:
            data = _create_input(case.input, JOBS[case.job].design)
            if case.library == "grf":
                launch = _prepare_grf_command(case, data, directory, rscript)
            else:
                launch = _prepare_python_command(case, data, directory)
            if case.library == CACHED:  # A first process fills the cache.
                _run_command(launch(), case, directory, timeout)
            (directory / "events").write_text("")
            failure = _run_command(launch(), case, directory, timeout)
            steps = _merge_events(directory / "events")
        except (OSError, ImportError) as error:
            failure, steps = str(error), {}
    if inherits_cache() and case.library in _COMPILES and case.library != CACHED:
        for step in steps.keys() - {"import"}:
            steps[step].pop("first", None)
    return {"steps": steps, "failure": failure, "wall": time.perf_counter() - start_time}


def _prepare_python_command(case, data, directory):
    (directory / "data").write_bytes(pickle.dumps(data))
    library = BAYESCATE if case.library == CACHED else case.library
    request = {
        "library": library,
        "function": JOBS[case.job].fits[library],
        "settings": case.settings,
        "every_method": case.every_method,
        "data": "data",
        "events": "events",
        "cache": "programs" if case.library == CACHED else None,
        "passes": 0 if case.library == CACHED else _PASSES,
        "enough": _MIN_WARM_SECONDS,
        "long": math.inf if case.library in _COMPILES else _LONG_CALL_SECONDS,
    }
    worker = [sys.executable, "-m", "timing.worker"]
    return lambda: [*worker, json.dumps(request | {"launched": time.time()})]


def _prepare_grf_command(case, data, directory, rscript):
    arrays = data.to_arrays(keep_missing=True)._asdict() | {
        "truth": data.truth,
        "true_ate": data.ate,
    }
    for name, values in arrays.items():
        if values is not None:
            np.asarray(values, float).T.tofile(directory / name)
    request = case.settings | {"threads": case.cores, "every_method": int(case.every_method)}
    request |= {
        "passes": _PASSES,
        "enough": _MIN_WARM_SECONDS,
        "long": _LONG_CALL_SECONDS,
        "new_rows": len(data.new),
    }
    script = [
        rscript,
        _PACKAGE_DIRECTORY / "libraries" / "grf.R",
        *(f"{k}={v}" for k, v in request.items()),
    ]
    return lambda: [*script, f"launched={time.time()}"]


def _build_environment(case):
    settings = os.environ | dict.fromkeys(_THREADS, str(case.cores))
    paths = [str(_PACKAGE_DIRECTORY.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings |= {"PYTHONPATH": os.pathsep.join(paths), "MPLBACKEND": "agg", "JAX_PLATFORMS": "cpu"}
    if case.library == "bartz" and case.settings["chains"] > 1:
        # It runs chains in parallel only on separate devices.
        settings["JAX_NUM_CPU_DEVICES"] = str(math.gcd(case.cores, case.settings["chains"]))
    return settings


def _run_command(command, case, directory, timeout):
    """Run the command in `directory`, and return a failure message or None."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: case.cores]))
    try:
        process = subprocess.run(
            ["taskset", "-c", cores, *command],
            cwd=directory,
            env=_build_environment(case),
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return f"timeout after {timeout:g} s"
    stderr_tail = " ".join(process.stderr.decode(errors="replace").strip().splitlines()[-2:])
    return f"exit status {process.returncode}: {stderr_tail}" if process.returncode else None


def _merge_events(events):
    """Merge each step's events. Its warm time is the median of the passes'."""
    steps, warm = {}, {}
    for event in map(json.loads, events.read_text().splitlines()):
        step = event.pop("step")
        if "warm" in event:
            warm.setdefault(step, []).append(event["warm"])
            event["warm"] = statistics.median(warm[step])
        steps.setdefault(step, {}).update(event)
    return steps

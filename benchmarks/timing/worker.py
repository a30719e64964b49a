"""Time one case in this process, and append an event to a file after every call.

The first pass over the fit and its methods is the cold one. Each later pass starts from a new fit,
so that no method is answered from what an earlier pass left on it. grf.R does the same for grf.
"""

import importlib
import json
import pickle
import re
import sys
import time
import warnings
from functools import partial
from pathlib import Path

ALWAYS_TIMED = ("new rows", "one row", "ate")


class Timer:
    """Makes calls, and records each one's seconds and what its first result shows."""

    def __init__(self, request, data):
        self.request, self.data, self.cached_results, self.seen = request, data, {}, set()

    def emit(self, step, **values):
        with open(self.request["events"], "a") as file:
            print(json.dumps({"step": step} | values), file=file)

    def __call__(self, step, call):
        if step in self.cached_results:
            return self.cached_results[step]
        start_time = time.perf_counter()
        try:
            result = call()
        except Exception as error:
            self.emit(step, failure=f"{type(error).__name__}: {error}")
            self.cached_results[step] = None
            return None
        seconds = time.perf_counter() - start_time
        if step in self.seen:
            self.emit(step, warm=seconds)
            return result
        self.seen.add(step)
        self.emit(step, first=seconds, **self.compute_metrics(step, result))
        if seconds > self.request["long"]:
            self.emit(step, warm=seconds)
            self.cached_results[step] = result
        return result

    def compute_metrics(self, step, result):
        if step == "fit":
            return {"peak MB": get_peak_megabytes()}
        if step == "new rows" and self.data.truth is not None:
            return {"error": float(((result - self.data.truth) ** 2).mean() ** 0.5)}
        if step == "ate" and self.data.ate is not None:
            return {"error": abs(float(result) - self.data.ate)}
        return {"file MB": result.stat().st_size / 1e6} if step == "save" else {}


def get_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def compute_median_ess(draws):
    import numpy as np
    from numpyro.diagnostics import effective_sample_size

    return float(np.median(effective_sample_size(np.float64(draws)[None])))


def run_pass(timer, fit):
    methods = timer("fit", fit) or {}
    for step, call in methods.items():
        if step in ALWAYS_TIMED or (timer.request["every_method"] and step != "draws"):
            timer(step, call)
    return methods


def main(request):
    library = importlib.import_module(f"timing.libraries.{request['library']}")
    if request["cache"]:
        library.enable_compilation_cache(request["cache"])
    imported = time.time() - request["launched"]
    warnings.simplefilter("ignore")
    data = pickle.loads(Path(request["data"]).read_bytes())
    timer = Timer(request, data)
    timer.emit("import", first=imported)
    fit = partial(getattr(library, request["function"]), library.prepare(data), request["settings"])
    methods, start_time = run_pass(timer, fit), time.perf_counter()
    for _ in range(request["passes"]):
        methods = run_pass(timer, fit)
        if time.perf_counter() - start_time > request["enough"]:
            break
    if request["settings"].get("sampler") == "mcmc" and "draws" in methods:
        timer.emit("fit", ess=compute_median_ess(methods["draws"]()))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

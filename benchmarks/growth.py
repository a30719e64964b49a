"""How time and memory grow with the rows, and over many fits in one process.

    python benchmarks/growth.py rows     # 10,000, 100,000 and 1,000,000 rows
    python benchmarks/growth.py fits     # 200 fits of different sizes

Chains are short and forests small: the cost of a step is what grows with the rows.
"""

import argparse
import gc
import multiprocessing
import resource
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import bayescate as bc

COVARIATES = [f"x{k}" for k in range(9)] + ["region"]
SMALL_FOREST = bc.ForestPrior(num_trees=10)
SHORT_CHAINS = {"sampler": "mcmc", "chains": 1, "warmup": 30, "draws": 20, "progress": False}
LINEAR = {"treatment": "z", "propensity_model": "linear", "outcome_model": "linear"}
OPTIONS = {
    "bart": SHORT_CHAINS | {"forest": SMALL_FOREST},
    "bcf": SHORT_CHAINS
    | {
        "treatment": "z",
        "propensity": "chance",
        "prognostic": SMALL_FOREST,
        "effect": SMALL_FOREST,
    },
    "bart_rdd": SHORT_CHAINS
    | {"running": "score", "bandwidth": 0.5, "prognostic": SMALL_FOREST, "effect": SMALL_FOREST},
    "local_polynomial": {"running": "score"},
    "aipw": LINEAR,
    "causal_forest": LINEAR | {"num_trees": 50},
}


def simulate_data(rows, seed=0):
    generator = np.random.default_rng(seed)
    data = pd.DataFrame(generator.normal(size=(rows, 9)), columns=COVARIATES[:9])
    data["region"] = pd.Categorical.from_codes(generator.integers(0, 4, rows), list("nsew"))
    data["chance"] = 0.5 + 0.3 * np.tanh(data["x0"])
    data["z"] = generator.random(rows) < data["chance"]
    data["score"] = generator.uniform(-1, 1, rows)
    effects = data["z"] * (1 + data["x1"]) + (data["score"] >= 0)
    return data.assign(y=np.sin(data["x0"]) + effects + generator.normal(size=rows))


def run_analysis(name, data):
    """A fit, its summary, and a prediction for every row where the method has one."""
    with warnings.catch_warnings(action="ignore", category=bc.BayescateWarning):
        fit = getattr(bc, name)(data, "y", covariates=COVARIATES, **OPTIONS[name])
    fit.summary()
    if name != "aipw":
        fit.predict() if name == "bart" else fit.cate()


def get_resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measure_row_scaling(name, sizes):
    """The sizes rise, so the process's peak so far is that of the latest."""
    for rows in sizes:
        data, seconds = simulate_data(rows), []
        for _ in range(2):
            start_time = time.process_time()
            run_analysis(name, data)
            seconds.append(time.process_time() - start_time)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(
            f"| {name} | {rows:,} | {seconds[0]:.1f} | {seconds[1]:.2f} | {peak:,.0f} |", flush=True
        )


def measure_by_fits(name, count):
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    sizes = np.random.default_rng(0).choice(np.arange(500, 4000), count, replace=False)
    for fit_count, rows in enumerate(sizes, 1):
        run_analysis(name, simulate_data(rows, fit_count))
        if fit_count == 1 or fit_count % (count // 4) == 0:
            print(
                f"| {name} | {fit_count} | {sum(compilations)} | {get_resident_megabytes():,.0f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["rows", "fits"])
    parser.add_argument("--estimators", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--fits", type=int, default=200)
    options = parser.parse_args()
    if options.what == "rows":
        print("| Estimator | Rows | First run, CPU s | Second run, CPU s | Peak MB |")
        measure, amount = measure_row_scaling, sorted(options.rows)
    else:
        print("| Estimator | Fits | Compilations so far | Resident MB |")
        measure, amount = measure_by_fits, options.fits
    for name in options.estimators:
        # A process for each, so that one's peak does not hide another's.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, amount))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{name} failed.")


if __name__ == "__main__":
    main()

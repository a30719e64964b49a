"""The causal forest's error and coverage beside grf's, and its peak memory. For Linux.

python benchmarks/forest.py accuracy [--replications 10]
python benchmarks/forest.py accuracy --designs "Step, 2,000" "Step, 20,000" --trees 200
python benchmarks/forest.py accuracy --designs Mixed --methods default
python benchmarks/forest.py memory

The method "grf" needs R with grf and data.table; --rscript says where. "plain" has no bias
correction. "forest centring" also centres as grf does, and "grf's nuisances" is given grf's
predictions. speed.py has the wall-clock times.
"""

import argparse
import os
import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from learners import DESIGNS as PUBLISHED_DESIGNS
from records import Records, create_study_parser
from scipy.special import expit
from timing.worker import get_peak_megabytes

import bayescate as bc
from bayescate import simulate
from bayescate.simulate.sample import make_numbered_frame, simulate_treatment_and_outcome

TREES = 2_000
PLAIN = {"bias_correction": False}
METHODS = {
    "grf": {},
    "grf's nuisances": PLAIN | {"expected_outcome": "expected", "propensity": "propensity"},
    "forest centring": PLAIN | {"outcome_model": "forest", "propensity_model": "forest"},
    "plain": PLAIN,
    "default": {},
}


def simulate_step(row_count, seed):
    """A randomised trial whose effect steps from 0 to 2 at the median of one of five covariates."""
    generator = np.random.default_rng(seed)
    frame = make_numbered_frame("x", generator.normal(size=(5, row_count)))
    baseline, effect = frame["x2"].to_numpy(), 2.0 * (frame["x1"].to_numpy() > 0)
    propensity = np.full(row_count, 0.5)
    return simulate_treatment_and_outcome(generator, frame, baseline, propensity, effect, 0.5, 1)


def simulate_confounded(compute_effect, seed):
    """Draw 1,000 rows of ten normal covariates, of which x1 and x2 confound the treatment."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(10, 1000))
    frame, baseline, propensity = (
        make_numbered_frame("x", x),
        x[0] + np.sin(x[1]),
        expit(x[:2].mean(0)),
    )
    return simulate_treatment_and_outcome(
        generator, frame, baseline, propensity, compute_effect(x), 1, None
    )


OTHER_EFFECTS = {
    "Product of signs": lambda x: np.sign(x[0] * x[1]),
    "Product of three": lambda x: x[2] * x[3] * x[4],
    "Weak moderators": lambda x: 0.1 * x.sum(axis=0),
    "Oblique step": lambda x: 2.0 * (x[2:5].sum(axis=0) > 0),
}
DESIGNS = PUBLISHED_DESIGNS | {
    **{name: partial(simulate_confounded, effect) for name, effect in OTHER_EFFECTS.items()},
    "Step, 2,000": partial(simulate_step, 2_000),
    "Step, 20,000": partial(simulate_step, 20_000),
    "Mixed": simulate.mixed_covariates,
}


def fit_bayescate(data, method, seed=0, tree_count=TREES):
    options = {"covariates": list(data.filter(regex="^x")), "num_trees": tree_count, "seed": seed}
    with warnings.catch_warnings(action="ignore", category=bc.BayescateWarning):
        return bc.causal_forest(data, "y", "z", **options, **METHODS[method]).cate().to_frame()


def fit_grf(data, output_path, options):
    """Write its estimates and nuisances to `output_path`."""
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "data.csv")
        data.to_csv(input_path, index=False)
        script = Path(__file__).with_suffix(".R")
        subprocess.run(
            [options.rscript, script, input_path, output_path, str(options.trees)], check=True
        )


def measure_memory(options):
    data, start_time = simulate.wager_athey(100_000, setup=3, p=20).data, time.perf_counter()
    fit_bayescate(data, "default")
    seconds, peak = time.perf_counter() - start_time, get_peak_megabytes()
    print(f"{TREES:,} trees on 100,000 x 20: {seconds:.0f} s, {peak:,.0f} MB at the peak")


def evaluate_method(method, design, seed, options):
    """Out-of-bag error and 95% coverage on the fitted rows. grf's fit is kept for the others."""
    sample, start_time = DESIGNS[design](seed=seed), sum(os.times()[:4])
    data = sample.data
    if method.startswith("grf"):
        cache_path = options.results.with_suffix("") / f"{design} {seed} {options.trees}.csv"
        if not cache_path.exists():
            cache_path.parent.mkdir(exist_ok=True)
            fit_grf(data, cache_path, options)
        effects = pd.read_csv(cache_path)
        data = data.assign(**effects[["expected", "propensity"]])
    if method != "grf":
        effects = fit_bayescate(data, method, seed, options.trees)
    error = effects["estimate"] - sample.cate
    return {
        "mse": np.mean(error**2),
        "coverage": np.mean(error.abs() <= 1.96 * effects["std_error"]),
        "std_error": effects["std_error"].mean(),
        "cpu_seconds": sum(os.times()[:4]) - start_time,
    }


def measure_accuracy(options):
    records = Records(options.results)
    for seed in range(options.first_seed, options.first_seed + options.replications):
        for design in options.designs:
            for method in options.methods:
                label = {"method": method, "design": design, "seed": seed}
                records.add(label, partial(evaluate_method, method, design, seed, options))
    frame = records.to_frame().query("design in @options.designs")
    means = frame.pivot_table(["mse", "coverage", "std_error"], "design", "method")
    rmse = np.sqrt(means["mse"])
    coverage = pd.concat([means["coverage"], means["coverage"].mean().to_frame("mean").T])
    tables = {"RMSE": rmse, "Coverage": coverage, "Mean standard error": means["std_error"]}
    if "grf" in rmse:
        tables["RMSE over grf's"] = ratios = rmse.div(rmse["grf"], axis=0)
        ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
    tables["Median CPU seconds"] = frame.pivot_table("cpu_seconds", "design", "method", "median")
    for title, table in tables.items():
        print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    commands.add_parser("memory").set_defaults(run=measure_memory)
    shared = create_study_parser(None, METHODS, 10, "forest")
    study = commands.add_parser("accuracy", parents=[shared], conflict_handler="resolve")
    study.add_argument(
        "--designs", nargs="*", default=list(PUBLISHED_DESIGNS), choices=list(DESIGNS)
    )
    study.add_argument("--trees", type=int, default=TREES)
    study.add_argument("--rscript", default="Rscript")
    study.set_defaults(run=measure_accuracy)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()

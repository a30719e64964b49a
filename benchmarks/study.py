"""A study beside a Python loop over the public function, at 500 rows, after compilation.

python benchmarks/study.py [--seconds 8]

Both draw the data, fit, and ask for the average effect and the CATEs. A Bayesian estimator's kernel
share is the part of the loop's time that goes to its compiled steps.
"""

import argparse
import time
import warnings
from functools import partial

import pandas as pd

import bayescate as bc
from bayescate import simulate

OBSERVATIONAL = simulate.hahn_murray_carvalho
CASES = {
    "paper preset, one chain": (
        simulate.rd_design_1,
        partial(bc.bart_rdd, preset="paper", bandwidth=0.2, chains=1, progress=False),
    ),
    "s_bart_rdd, one chain": (
        simulate.rd_design_1,
        partial(bc.s_bart_rdd, chains=1, progress=False),
    ),
    "bart_rdd": (simulate.rd_design_1, partial(bc.bart_rdd, progress=False)),
    "bcf": (OBSERVATIONAL, partial(bc.bcf, progress=False)),
    "causal_forest": (OBSERVATIONAL, partial(bc.causal_forest)),
    "dr_learner": (OBSERVATIONAL, partial(bc.dr_learner)),
    "local_polynomial": (simulate.rd_design_1, partial(bc.local_polynomial)),
}


def time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def fit_in_loop(design, estimator, count):
    for seed in range(count):
        sample = design(seed=seed)
        fit = estimator(sample.data, **sample.roles, seed=seed)
        fit.ate(), fit.cate()


def time_kernels(design, estimator, count):
    total = 0
    for seed in range(count):
        sample = design(seed=seed)
        prepared = estimator.func.prepare(
            sample.data, **sample.roles, **estimator.keywords, seed=seed
        )
        total += time_call(bc.models.run, prepared.problem, bc.kernels.drive)
    return total


def measure_case(design, estimator, budget):
    study = partial(simulate.study, design, estimator, progress=False)
    fit_in_loop(design, estimator, 1)
    count = 2 * max(2, round(budget / time_call(fit_in_loop, design, estimator, 1) / 2))
    # Other seeds can bring other shapes, so each side runs once before it is timed.
    loop_seconds, study_seconds = (
        [time_call(function, count) for _ in range(2)][1]
        for function in (partial(fit_in_loop, design, estimator), study)
    )
    row = {
        "fits": count,
        "loop": loop_seconds / count,
        "study": study_seconds / count,
        "ratio": loop_seconds / study_seconds,
    }
    if hasattr(estimator.func, "prepare"):
        row["kernel share"] = time_kernels(design, estimator, count) / loop_seconds
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=8, help="the rough length of each loop")
    budget = parser.parse_args().seconds
    warnings.simplefilter("ignore", bc.BayescateWarning)
    rows = {name: measure_case(*case, budget) for name, case in CASES.items()}
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format, na_rep=""))


if __name__ == "__main__":
    main()

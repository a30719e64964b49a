"""Error and coverage of the published methods over simulated replications.

python benchmarks/calibration.py [--replications 100] [--only xbcf]
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd

import bayescate as bc
from bayescate import simulate

PAPER = partial(bc.bart_rdd, preset="paper", bandwidth=0.1)


def evaluate_regression(design, seed):
    sample, test = design(seed=seed), design(seed=10**6 + seed)
    fit = bc.xbart(sample.data, **sample.roles, seed=seed, progress=False)
    return compute_metrics("rows", fit.predict(test.data), test.mean)


def evaluate_causal_fit(estimator, design, seed):
    sample = design(seed=seed)
    fit = estimator(sample.data, **sample.roles, seed=seed, progress=False)
    cate = fit.cate()
    truth = sample.cate[cate.estimate.index]
    ate = compute_metrics("ate", fit.ate(population=False), truth.mean())
    return ate | compute_metrics("rows", cate, truth) | {"warned": bool(fit.warnings)}


def compute_metrics(name, effect, truth):
    return {
        f"{name} bias": np.mean(effect.estimate - truth),
        f"{name} mse": np.mean((effect.estimate - truth) ** 2),
        f"{name} coverage": np.mean((effect.lower <= truth) & (truth <= effect.upper)),
        f"{name} width": np.mean(effect.upper - effect.lower),
    }


def generate_cases():
    yield "xbart friedman 1000", partial(evaluate_regression, simulate.friedman)
    for linear in (True, False):
        for heterogeneous in (False, True):
            design = partial(
                simulate.hahn_murray_carvalho, linear=linear, heterogeneous=heterogeneous
            )
            name = f"xbcf {linear=} {heterogeneous=}"
            yield name, partial(evaluate_causal_fit, bc.xbcf, design)
    yield (
        "bart_rdd steep linear",
        partial(evaluate_causal_fit, PAPER, partial(simulate.steep_linear_rd, 1000)),
    )
    yield "bart_rdd non-linear", partial(evaluate_causal_fit, PAPER, simulate.nonlinear_rd)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--only", default="", help="run the cells whose name contains this")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bc.BayescateWarning)
    rows = {
        name: pd.DataFrame(map(replicate, range(options.replications))).mean()
        for name, replicate in generate_cases()
        if options.only in name
    }
    table = pd.DataFrame(rows).T
    squared = table.filter(like="mse").columns
    table[squared] **= 0.5
    print(table.rename(columns=lambda name: name.replace("mse", "rmse")).round(3).to_string())


if __name__ == "__main__":
    main()

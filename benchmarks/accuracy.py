"""CATE error and coverage of `bcf` at its defaults, against the peers' BCF and S-learners.

python benchmarks/accuracy.py [--ihdp ihdp.csv.gz] [--methods bcf ...] [--families hmc ...]

Each fit is appended to the results file, so a rerun resumes. The IHDP file holds Hill's (2011)
ten replications, with columns replication, treatment, y_factual, mu0, mu1 and x1 to x25.
"""

import itertools
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from records import Records, create_study_parser

import bayescate as bc
from bayescate import simulate

SURFACES = {"smooth": 1.0, "steps": 2.0, "interactions": 1.0, "exponential": 1.0}
FAMILIES = ["hmc", "coupled", "uncoupled"]


def generate_cases(family, first_seed, replications, ihdp):
    """Yield (design, seed, covariates, treatment, outcome, true effects)."""
    if family == "ihdp":
        for number, rows in pd.read_csv(ihdp).groupby("replication"):
            x, effect = rows.filter(regex=r"^x\d"), rows["mu1"] - rows["mu0"]
            yield "ihdp", number, x, rows["treatment"], rows["y_factual"], effect
        return
    if family == "hmc":
        designs = {
            f"linear={linear}, heterogeneous={heterogeneous}": {
                "linear": linear,
                "heterogeneous": heterogeneous,
            }
            for linear, heterogeneous in itertools.product([True, False], repeat=2)
        }
    else:
        coupling = 1 / 3 if family == "coupled" else 0
        designs = {
            name: {"surface": name, "noise": noise, "coupling": coupling}
            for name, noise in SURFACES.items()
        }
    draw = simulate.hahn_murray_carvalho if family == "hmc" else simulate.mixed_covariates
    for seed in range(first_seed, first_seed + replications):
        for number, (name, options) in enumerate(designs.items()):
            sample = draw(**options, seed=np.random.SeedSequence([seed, number]))
            data = sample.data
            yield name, seed, data[sample.roles["covariates"]], data["z"], data["y"], sample.cate


def fit_bayescate(x, z, y):
    fit = bc.bcf(x, y, z, progress=False)
    return fit.cate().draws.to_numpy().reshape(-1, len(y)).T


def get_stochtree_settings():
    general = {"num_threads": len(os.sched_getaffinity(0)), "random_seed": 0}
    return {"num_gfr": 10, "num_burnin": 200, "num_mcmc": 500, "general_params": general}


def fit_stochtree_bcf(x, z, y):
    import stochtree

    model = stochtree.BCFModel()
    model.sample(x, 1.0 * z, y, **get_stochtree_settings())
    return model.predict(x, 1.0 * z, terms="cate")


def fit_stochtree_s_learner(x, z, y):
    import stochtree

    model = stochtree.BARTModel()
    model.sample(x.assign(z=z), y, **get_stochtree_settings())
    control, treated = (model.predict(x.assign(z=arm), terms="y_hat") for arm in (0, 1))
    return treated - control


def fit_bartz_bcf(x, z, y):
    import bartz

    x, z, y = (np.asarray(values, np.float32) for values in (pd.get_dummies(x), z, y))
    short = {"num_chains": None, "n_burn": 500, "n_save": 200, "printevery": None}
    propensity = bartz.Bart(x.T, z, outcome_type="binary", **short).predict(x.T, kind="mean")
    model = bartz.bcf.bcf(x, y, z, pihat_train=propensity)
    return np.asarray(model.predict(x, pihat_test=propensity)["tau"]).T


def fit_bartz_s_learner(x, z, y):
    import bartz

    x = np.asarray(pd.get_dummies(x), np.float32).T

    def append_treatment(arm):
        return np.vstack([x, np.broadcast_to(np.float32(arm), len(y))])

    model = bartz.Bart(append_treatment(z), np.float32(y), num_chains=None, printevery=None)
    control, treated = (model.predict(append_treatment(arm), kind="mean_samples") for arm in (0, 1))
    return np.asarray(treated - control).T


METHODS = {
    "bcf": fit_bayescate,
    "stochtree_bcf": fit_stochtree_bcf,
    "stochtree_s": fit_stochtree_s_learner,
    "bartz_bcf": fit_bartz_bcf,
    "bartz_s": fit_bartz_s_learner,
}


def compute_metrics(draws, truth):
    """Score effect draws of shape (rows, draws). The ATE is the sample ATE for every method."""
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=1)
    low, high = np.quantile(draws.mean(axis=0), [0.025, 0.975])
    estimate = draws.mean(axis=1)
    return {
        "rmse": np.sqrt(np.mean((estimate - truth) ** 2)),
        "cate coverage": np.mean((lower <= truth) & (truth <= upper)),
        "cate width": np.mean(upper - lower),
        "ate coverage": low <= truth.mean() <= high,
        "ate error": estimate.mean() - truth.mean(),
        "ate width": high - low,
        "spread": estimate.std(),
    }


def print_report(results):
    """Errors are compared on the data sets that every method fitted; coverage uses them all."""
    for family, rows in results.groupby("family"):
        errors = rows.pivot(index=["design", "seed"], columns="method", values="rmse").dropna()
        table = rows.drop(columns=["family", "design", "seed", "rmse"]).groupby("method").mean()
        table.insert(0, "fits", rows.groupby("method").size())
        table.insert(1, "rmse", np.exp(np.log(errors).mean()))
        table.insert(2, "ratio", table["rmse"] / table["rmse"].drop("bcf", errors="ignore").min())
        print(f"\n{family}: geometric means over {len(errors)} data sets")
        print(table.round(3).to_string())
        by = "seed" if family == "ihdp" else "design"
        print(np.exp(np.log(errors).groupby(by).mean()).round(3).to_string())


def evaluate_method(method, x, z, y, truth):
    return compute_metrics(METHODS[method](x, z.to_numpy(), y.to_numpy()), truth.to_numpy())


def main():
    parser = create_study_parser(__doc__, METHODS, replications=2, name="accuracy")
    parser.add_argument("--ihdp", type=Path)
    parser.add_argument("--families", nargs="*", default=FAMILIES[:], choices=FAMILIES)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    records = Records(options.results)
    for family in (["ihdp"] if options.ihdp else []) + options.families:
        for design, seed, *data in generate_cases(
            family, options.first_seed, options.replications, options.ihdp
        ):
            for method in options.methods:
                label = {"family": family, "design": design, "seed": seed, "method": method}
                records.add(label, partial(evaluate_method, method, *data))
    print_report(records.to_frame())


if __name__ == "__main__":
    main()

"""The default `bcf` against trees with normal errors, on outcomes that do not suit those.

python benchmarks/outcomes.py [--designs Spending ...] [--chains 2]
python benchmarks/outcomes.py --lalonde lalonde_nsw.csv lalonde_cps_controls.csv
python benchmarks/outcomes.py --ihdp ihdp.csv.gz --first-seed 1

With --lalonde, the designs are simulated earnings on the covariates of Dehejia and Wahba's treated
men and of a sample of their survey controls. With --ihdp, a tenth of the rows is held out.
Seeds 1 to 10 are the file's replications, and others are new draws of Hill's (2011) surface B.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from records import Records, create_study_parser
from scipy.special import expit

import bayescate as bc

ROW_COUNT, LALONDE_ROWS = 1000, 3000
LALONDE_COVARIATES = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]


def build_designs(generator, x):
    """Return each design's outcome and mean, as functions of the treatment."""
    a, b = x["x1"].to_numpy(), x["x2"].to_numpy()
    noise, uniform = generator.normal(size=len(x)), generator.random(len(x))
    gamma = generator.gamma(2, 1 / 2, len(x))

    def add_noise(errors):
        return lambda z: b + z * (1 + a / 2) + errors, lambda z: b + z * (1 + a / 2)

    def compute_rate(z):
        return np.exp(a / 2 + z * (0.3 + 0.3 * (b > 0)))

    return {
        "Normal": add_noise(noise),
        "Heteroskedastic": add_noise(np.exp(0.8 * b) * noise),
        "Skewed": add_noise(np.exp(noise) - np.exp(0.5)),
        "Effect in the tail": (lambda z: b + noise + 20 * z * (uniform < 0.05), lambda z: b + z),
        "Income": (
            lambda z: np.exp(0.7 * b + 0.4 * z + noise),
            lambda z: np.exp(0.7 * b + 0.4 * z + 0.5),
        ),
        "Spending": (
            lambda z: (uniform < expit(a - 1 + 0.7 * z)) * np.exp(b / 2 + 1.3 * noise),
            lambda z: expit(a - 1 + 0.7 * z) * np.exp(b / 2 + 1.3**2 / 2),
        ),
        "Counts": (lambda z: generator.poisson(compute_rate(z) * gamma), compute_rate),
    }


def simulate_outcome(design, seed):
    generator = np.random.default_rng([seed, *design.encode()])
    x = pd.DataFrame(generator.normal(size=(ROW_COUNT, 5)), columns=[f"x{k + 1}" for k in range(5)])
    z = generator.binomial(1, expit(0.7 * x["x1"] + 0.3 * x["x2"]))
    draw_outcome, compute_mean = build_designs(generator, x)[design]
    return x, draw_outcome(z), z, compute_mean(1) - compute_mean(0) + np.zeros(ROW_COUNT)


def simulate_earnings(paths, design, seed):
    """Draw earnings whose two arms depend on different covariates."""
    generator = np.random.default_rng([seed, *design.encode()])
    treated, controls = pd.read_csv(paths[0]).query("treat == 1"), pd.read_csv(paths[1])
    count = {"6% treated": 185, "2% treated": 60}[design]
    parts = (treated, count), (controls, LALONDE_ROWS - count)
    x = pd.concat(
        [rows.sample(size, random_state=generator) for rows, size in parts], ignore_index=True
    )
    z = x["treat"].to_numpy()
    probability = (
        expit(-0.3 + x["re75"] / 4500 - (x["age"] - 30) / 30),
        expit(1 + (x["educ"] - 10) / 8),
    )
    amount = (
        6500 + 0.25 * x["re74"] + 0.5 * x["re75"],
        8000 + 450 * (x["educ"] - 10) + 0.2 * x["re75"],
    )
    is_employed = generator.random(len(x)) < np.where(z, *probability[::-1])
    mean = np.where(z, *amount[::-1])
    outcome = is_employed * generator.gamma(mean / 3000, 3000)
    effect = probability[1] * amount[1] - probability[0] * amount[0]
    return x[LALONDE_COVARIATES], outcome, z, effect.to_numpy()


def simulate_ihdp(path, design, seed):
    generator, table = np.random.default_rng(seed), pd.read_csv(path)
    is_published = seed in set(table["replication"])
    rows = table[table["replication"] == (seed if is_published else 1)]
    x, z = rows.filter(regex=r"^x\d"), rows["treatment"].to_numpy()
    is_held_out = generator.permutation(len(x)) < round(len(x) / 10)
    outcome, effect = rows["y_factual"].to_numpy(), (rows["mu1"] - rows["mu0"]).to_numpy()
    if not is_published:
        beta = generator.choice(np.arange(5) / 10, x.shape[1], p=[0.6, 0.1, 0.1, 0.1, 0.1])
        index = (x - (x.columns == "x14")).to_numpy() @ beta
        control = np.exp(index + beta.sum() / 2 - 1)
        effect = index - control - np.mean((index - control)[z == 1]) + 4
        outcome = control + z * effect + generator.normal(size=len(x))
    return x, outcome, z, effect, is_held_out


METHODS = {
    "auto": partial(bc.bcf, progress=False),
    "trees": partial(bc.bcf, likelihood="normal", smooth=False, progress=False),
    "t_learner": lambda *arrays, chains: bc.t_learner(*arrays),
}


def evaluate_method(method, simulate, chains):
    x, outcome, z, effect, *split = simulate()
    is_scored = split[0] if split else np.ones(len(x), bool)
    is_fitted = ~is_scored if split else is_scored
    fit = METHODS[method](x[is_fitted], outcome[is_fitted], z[is_fitted], chains=chains)
    cate, ate = fit.cate(x[is_scored] if split else None), fit.ate()
    expected, average = effect[is_scored], effect[is_fitted].mean()
    return {
        "rmse": np.sqrt(np.mean((cate.estimate - expected) ** 2)),
        "cate coverage": np.mean((cate.lower <= expected) & (expected <= cate.upper)),
        "ate coverage": ate.lower <= average <= ate.upper,
        "ate width": ate.upper - ate.lower,
    }


def main():
    parser = create_study_parser(__doc__, METHODS, replications=10, name="outcomes")
    parser.add_argument("--designs", nargs="*")
    parser.add_argument("--lalonde", nargs=2, type=Path)
    parser.add_argument("--ihdp", type=Path)
    parser.add_argument("--chains", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    simulate = simulate_outcome
    designs = build_designs(np.random.default_rng(0), pd.DataFrame({"x1": [0], "x2": [0]}))
    if options.lalonde:
        simulate, designs = (
            partial(simulate_earnings, options.lalonde),
            ["6% treated", "2% treated"],
        )
    if options.ihdp:
        simulate, designs = partial(simulate_ihdp, options.ihdp), ["IHDP"]
    records = Records(options.results)
    for seed in range(options.first_seed, options.first_seed + options.replications):
        for design in options.designs or designs:
            for method in options.methods:
                measure = partial(
                    evaluate_method, method, partial(simulate, design, seed), options.chains
                )
                records.add({"design": design, "seed": seed, "method": method}, measure)
    groups = records.to_frame().drop(columns="seed").groupby(["design", "method"], sort=False)
    table = groups.mean().assign(fits=groups.size())
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()

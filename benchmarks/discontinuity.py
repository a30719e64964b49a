"""The default `bart_rdd` on simulated designs, beside the local polynomial and BARDDT.

python benchmarks/discontinuity.py [--replications 100] [--methods bart_rdd ...] [--cells lee ...]
    [--headstart headstart.csv] [--senate senate.csv]

The true ATE is the population's at the cutoff. CATEs are scored on the rows within 0.1 of it.
Each data file adds a design that is simulated from it. The files are those of rdrobust's authors.
Each fit is appended to the results file, so a rerun resumes.
"""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from records import Records, create_study_parser

import bayescate as bc
from bayescate import simulate

# An eighth of the default steps. Its Monte Carlo error lowers the coverage slightly.
SHORT_SCHEDULE = {"chains": 1, "warmup": 100, "draws": 200}
# The running variable, the outcome and the cutoff.
DATA_ROLES = {
    "headstart": ("povrate60", "mort_age59_related_postHS", 59.1984),
    "senate": ("margin", "vote", 0),
}


def build_sample(x, mean, noise, ate, covariates=None):
    effect = np.full(len(x), ate)
    sample = simulate.Sample.from_covariates(
        pd.DataFrame(covariates, range(len(x))), mean, noise, effect, running=("x", x)
    )
    return replace(sample, ate=ate)


def draw_sine(seed):
    """The trend has two periods, and an amplitude of a quarter of the noise's SD."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, 2000)
    return build_sample(x, np.sin(6 * x) + (x >= 0), rng.normal(0, 4, 2000), 1)


def draw_skewed(seed):
    """The errors are log-normal and twice as large if treated, and the effect decays."""
    rng = np.random.default_rng(seed)
    x, w = rng.normal(0, 0.5, 2000), rng.normal(size=2000)
    mean = np.exp(x) + w / 2 + (x >= 0) / (1 + 4 * np.abs(x))
    noise = (rng.lognormal(0, 0.8, 2000) - np.exp(0.8**2 / 2)) * (1 + (x >= 0)) / 2
    return build_sample(x, mean, noise, 1, {"w": w})


def draw_from_data(x, y, seed):
    """Fit a quartic on each side, and give its residuals random signs."""
    left, right = (np.polyfit(x[side], y[side], 4) for side in (x < 0, x >= 0))
    mean = np.where(x < 0, np.polyval(left, x), np.polyval(right, x))
    signs = np.random.default_rng(seed).choice([-1, 1], len(x))
    return build_sample(x, mean, signs * (y - mean), right[-1] - left[-1])


def read_cell(name, path):
    running, outcome, cutoff = DATA_ROLES[name]
    x, y = pd.read_csv(path)[[running, outcome]].dropna().to_numpy().T
    return partial(draw_from_data, (x - cutoff) / np.abs(x - cutoff).max(), y)


CELLS = {
    "lee": simulate.lee_rd,
    "ludwig-miller": simulate.ludwig_miller_rd,
    "steep": simulate.steep_linear_rd,
    "non-linear": simulate.nonlinear_rd,
    "lee-20000": partial(simulate.lee_rd, 20_000),
    "steep-rounded": partial(simulate.steep_linear_rd, values=40),
    "design-1-quiet": partial(simulate.rd_design_1, scenario=3, noise=0.25),
    "design-1-noisy": partial(simulate.rd_design_1, scenario=3, noise=1.0),
    "design-2-quiet": partial(simulate.rd_design_2, model=4, noise=0.25),
    "design-2-noisy": partial(simulate.rd_design_2, model=4, noise=2.0),
    "barddt-easy": simulate.barddt_rd,
    "barddt-hard": partial(simulate.barddt_rd, hard=True, num_covariates=4),
    "ludwig-miller-noisy": partial(simulate.ludwig_miller_rd, noise=2.0),
    "sine-noisy": draw_sine,
    "skewed": draw_skewed,
}


def evaluate_rdrobust(sample, **schedule):
    ate = bc.local_polynomial(sample.data, **sample.roles, preset="rdrobust").ate()
    return compute_metrics(sample, ate.estimate, ate.lower, ate.upper)


def evaluate_bayesian_fit(estimator, sample, **options):
    fit = estimator(sample.data, **sample.roles, progress=False, **options)
    ate, near = fit.ate(), sample.data["x"].abs() <= 0.1
    cate, truth = fit.cate(sample.data[near]), sample.cate[near]
    return compute_metrics(sample, ate.estimate, ate.lower, ate.upper) | {
        "cate mse": np.mean((cate.estimate - truth) ** 2),
        "cate coverage": np.mean((cate.lower <= truth) & (truth <= cate.upper)),
        "warned": bool(fit.warnings),
    }


def compute_metrics(sample, estimate, lower, upper):
    error = estimate - sample.ate
    covers = lower <= sample.ate <= upper
    return {"bias": error, "mse": error**2, "coverage": covers, "width": upper - lower}


METHODS = {
    "bart_rdd": partial(evaluate_bayesian_fit, bc.bart_rdd),
    "barddt": partial(evaluate_bayesian_fit, bc.barddt),
    "rdrobust": evaluate_rdrobust,
}


def print_report(results):
    """Ratios are taken over the data sets that both methods fitted."""
    for method, rows in results.groupby("method"):
        table = rows.drop(columns=["method", "seed"]).groupby("cell", sort=False).mean()
        table.insert(0, "fits", rows.groupby("cell").size())
        table[["mse", "cate mse"]] **= 0.5
        for peer, measure in [("rdrobust", "mse"), ("rdrobust", "width"), ("barddt", "cate mse")]:
            pairs = rows.merge(results[results["method"] == peer], on=["cell", "seed"])
            means = pairs.groupby("cell")[[f"{measure}_x", f"{measure}_y"]].mean()
            ratio = means.iloc[:, 0] / means.iloc[:, 1]
            if method == "bart_rdd":
                table[f"{measure} / {peer}"] = ratio ** (0.5 if "mse" in measure else 1)
        table.loc["mean"] = table.mean()
        ratios = table.filter(like="/").columns
        table.loc["mean", ratios] = np.exp(np.log(table[ratios].drop("mean")).mean())
        table = table.dropna(axis=1, how="all").rename(columns=lambda n: n.replace("mse", "rmse"))
        print(f"\n{method} (the ratios' mean is geometric)\n{table.round(3).to_string()}")


def main():
    parser = create_study_parser(__doc__, METHODS, replications=100, name="discontinuity")
    names = [*CELLS, *DATA_ROLES]
    parser.add_argument("--cells", nargs="*", default=names, choices=names)
    for name in DATA_ROLES:
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--short", action="store_true", help="Shorten the fits with forests.")
    options = parser.parse_args()
    paths = {name: path for name in DATA_ROLES if (path := getattr(options, name))}
    cells = CELLS | {name: read_cell(name, path) for name, path in paths.items()}
    warnings.simplefilter("ignore")
    records = Records(options.results)
    for seed in range(options.first_seed, options.first_seed + options.replications):
        for cell in filter(cells.__contains__, options.cells):
            sample = cells[cell](seed=np.random.SeedSequence([seed, names.index(cell)]))
            schedule = SHORT_SCHEDULE if options.short and sample.roles["covariates"] else {}
            for method in options.methods:
                label = {"cell": cell, "seed": seed, "method": method}
                records.add(label, partial(METHODS[method], sample, **schedule))
    results = records.to_frame()
    print_report(results.reindex(columns=results.columns.union(["cate mse"], sort=False)))


if __name__ == "__main__":
    pd.set_option("display.width", 200)
    main()

"""The average effects in the BART-RDD papers' designs, beside the published table of design 1.

python benchmarks/published_tables.py [1 | 2 | P] [--replications 1000] [--estimators ...]

The settings are the authors': one chain of 100 kept sweeps, and sample average effects. The
truth is the mean effect at the cutoff over all of a sample's rows. A rerun resumes.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import bayescate as bc
from bayescate import simulate

PUBLISHED_ESTIMATORS = ["BART-RDD", "BCF", "S-BART", "T-BART", "CKT"]
# Alcantara, Wang, Hahn and Lopes: RMSE, coverage and size, by noise and scenario.
PUBLISHED = """
0.25 1  .045 .961 0.170  .071 .921 0.232  .056 .937 0.256  .084 .962 0.369  0.102 .939 0.381
0.25 2  .041 .930 0.150  .080 .898 0.274  .064 .897 0.257  .092 .941 0.367  0.109 .934 0.381
0.25 3  .038 .979 0.174  .076 .869 0.236  .058 .945 0.266  .103 .885 0.347  0.137 .927 0.496
1    1  .073 .985 0.359  .170 .907 0.537  .143 .996 0.775  .210 .970 0.972  0.354 .940 1.330
1    2  .091 .921 0.356  .129 .962 0.525  .147 .992 0.778  .221 .974 1.004  0.373 .940 1.330
1    3  .064 .986 0.335  .174 .884 0.533  .149 .991 0.806  .227 .955 0.989  0.381 .934 1.371
4    1  .225 .989 1.244  .627 .868 1.767  .351 .997 1.890  .549 .980 2.665  1.397 .940 5.257
4    2  .231 .984 1.198  .486 .923 1.727  .317 .998 1.950  .585 .980 2.849  1.460 .942 5.257
4    3  .198 .997 1.153  .617 .871 1.732  .340 .993 1.987  .600 .973 2.860  1.479 .932 5.271
"""
FOURIER_FUNCTIONS = np.sin, np.cos
MEASURES = ["rmse", "coverage", "size"]


def draw_with_sample_ate(design, seed, **options):
    sample = design(seed=seed, **options)
    return replace(sample, ate=sample.cate.mean())


def draw_design_1(seed, **options):
    sample = draw_with_sample_ate(simulate.rd_design_1, seed, **options)
    sample.roles["categorical"] = ["w3", "w4"]
    return sample


def draw_design_2(number, seed, **options):
    """Each setting has seeds of its own, so that a few replications of all can be pooled."""
    return draw_with_sample_ate(
        simulate.rd_design_2, np.random.SeedSequence([seed, number]), **options
    )


def estimate_bayesian_ate(estimator, width, data, seed, **roles):
    """`width` gives the bandwidth from the running variable, or None to elicit it."""
    options = {"chains": 1, "warmup": 20, "draws": 100, "seed": seed, "progress": False}
    fit = estimator(data, **options | roles, bandwidth=width(data["x"]))
    return fit.ate(population=False)


def estimate_penalised_bcf(data, seed, **roles):
    """With the authors' weight on stopping, which `bcf_rdd` leaves out."""

    def is_prior(part):
        return isinstance(part, bc.trees.SplitPrior)

    def add_stop_penalty(part):
        changes = {"stop_penalty": np.float32(np.log(len(data))), "equal_candidates": True}
        return replace(part, **changes) if is_prior(part) else part

    options = {
        "chains": 1,
        "seed": seed,
        "progress": False,
        "bandwidth": get_full_bandwidth(data["x"]),
    }
    prepared = bc.bcf_rdd.prepare(data, **roles, **options)
    problem = jax.tree.map(add_stop_penalty, prepared.problem, is_leaf=is_prior)
    return replace(prepared, problem=problem).fit().ate(population=False)


def estimate_corrected_jump(data, seed, **roles):
    fit = bc.local_polynomial(data, **roles, seed=seed)
    return fit.jump.corrected, fit.ate().lower, fit.ate().upper


def build_estimators(strip, averaged):
    return {
        "BART-RDD": partial(estimate_bayesian_ate, partial(bc.bart_rdd, preset="paper"), strip),
        "BCF": partial(estimate_bayesian_ate, bc.bcf_rdd, averaged),
        "S-BART": partial(estimate_bayesian_ate, bc.s_bart_rdd, averaged),
        "T-BART": partial(estimate_bayesian_ate, bc.t_bart_rdd, averaged),
        "CKT": estimate_corrected_jump,
        "bart_rdd": bc.bart_rdd,
        "zero": lambda data, **roles: 0.0,
    }


def fit_with_basis_expansion(data, covariates, seed, **roles):
    """Kreiss and Rothe's selection among covariates, Fourier terms in x, and their products."""
    fourier_terms = {
        f"{f.__name__}{j}": f(2 * np.pi * j * data["x"])
        for f in FOURIER_FUNCTIONS
        for j in (1, 2, 3, 4)
    }
    columns = {}
    for terms in (dict(data[covariates]), fourier_terms):
        pairs = itertools.combinations(terms, 2)
        columns |= terms | {f"{a} {b}": terms[a] * terms[b] for a, b in pairs}
    return bc.local_polynomial(
        data.assign(**columns), **roles, covariates=list(columns), select_covariates=True, seed=seed
    )


def build_design_2_estimator(estimator, *forests, **options):
    priors = dict.fromkeys(forests, bc.ForestPrior(min_leaf=10))
    return partial(estimate_bayesian_ate, estimator, lambda x: 0.1, warmup=50, **priors, **options)


def get_full_bandwidth(x):
    return 2 * x.abs().max()


def format_setting(noise, scenario):
    return f"noise {noise:g}, scenario {scenario:g}"


STUDIES = {
    "1": (
        {
            format_setting(noise, scenario): partial(draw_design_1, noise=noise, scenario=scenario)
            for noise, scenario in itertools.product((0.25, 1, 4), (1, 2, 3))
        },
        build_estimators(lambda x: x.std() / 2, get_full_bandwidth)
        | {"BCF, penalised": estimate_penalised_bcf},
    ),
    "2": (
        {
            f"model {model}, xi {xi}, nu {nu}, kappa {kappa}": partial(
                draw_design_2,
                number,
                model=model,
                effect=xi,
                heterogeneity=nu,
                noise=kappa,
            )
            for number, (model, xi, nu, kappa) in enumerate(
                itertools.product((1, 2, 3, 4), *[(0.25, 2)] * 3)
            )
        },
        {
            "BART-RDD": build_design_2_estimator(
                bc.bart_rdd, "prognostic", "effect", preset="paper", min_side=1
            ),
            "BCF": build_design_2_estimator(bc.bcf_rdd, "forest", "effect"),
            "S-BART": build_design_2_estimator(bc.s_bart_rdd, "forest"),
            "T-BART": build_design_2_estimator(bc.t_bart_rdd, "forest"),
            "CKT": bc.local_polynomial,
            "KR": fit_with_basis_expansion,
            "CGS": bc.spline_rdd,
        },
    ),
    "P": (
        {"P": partial(draw_with_sample_ate, simulate.rd_design_p)},
        build_estimators(lambda x: None, get_full_bandwidth)
        | {
            "BART-RDD at half an sd": build_estimators(lambda x: x.std() / 2, get_full_bandwidth)[
                "BART-RDD"
            ]
        },
    ),
}


def parse_published_table():
    rows = np.array(PUBLISHED.split(), float).reshape(9, -1)
    index = pd.MultiIndex.from_product(
        [[format_setting(*row[:2]) for row in rows], PUBLISHED_ESTIMATORS]
    )
    return pd.DataFrame(rows[:, 2:].reshape(-1, 3), index, [f"their {name}" for name in MEASURES])


def pool_settings(table):
    """Geometric means over the settings, and the number in which each estimator has min RMSE."""
    summary = np.exp(np.log(table[["rmse", "size"]]).groupby("estimator", sort=False).mean())
    summary["coverage"] = table["coverage"].groupby("estimator").mean()
    summary["best"] = (table["rmse"].groupby("design").rank() == 1).groupby("estimator").sum()
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("design", nargs="?", default="1", choices=list(STUDIES))
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--estimators", nargs="*")
    parser.add_argument("--results", type=Path, default=Path("build/published_tables"))
    options = parser.parse_args()
    designs, methods = STUDIES[options.design]
    tables = [
        simulate.study(
            designs,
            {name: methods[name]},
            options.replications,
            checkpoint=options.results / options.design / name,
        ).table()
        for name in options.estimators or methods
    ]
    table = pd.concat(tables).loc[list(designs), ["failed", "bias", "rmse_mcse", *MEASURES]]
    if options.design == "1":
        table = table.join(parse_published_table().rename_axis(table.index.names))
    print(table.to_string(float_format="{:.3f}".format, na_rep=""))
    if options.design == "2":
        print(pool_settings(table).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()

"""Write the current format's missing fixtures: `PYTHONPATH=tests python -m saved.make`.

A fixture that exists is never written again, since it stands for files that users already hold.
"""

import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from reference import simulate_survey
from saved.cases import FRAMES, compute_estimates

import bayescate as bc
from bayescate.io import archive, migrations
from bayescate.models.regressions import RegressionForest


def simulate_data(rows=120):
    frame, rng = simulate_survey(rows).round(2), np.random.default_rng(1)
    frame["site"], frame["arm"] = (rng.choice(list(s), rows) for s in ("abcdef", "xyz"))
    frame["weight"] = rng.integers(1, 4, rows)
    frame["chance"] = 0.3 + frame["age"] / 200
    frame["lever"] = rng.normal(size=rows).round(2)
    frame["dose"] = (frame["lever"] + frame["z"] + rng.normal(size=rows)).round(2)
    frame["high"] = frame["y"] > frame["y"].median()
    frame["wavy"] = frame["y"] + 6 * frame["z"] * np.sin(frame["age"] / 6)
    frame["spend"] = (np.exp(frame["lever"] * 2) * frame["high"]).round(3)
    frame["visits"] = rng.poisson(1 + frame["z"])
    frame["growth"] = frame["y"] + (1 - frame["z"]) * np.exp(frame["age"] / 15).round(2)
    frame["gappy"] = frame["y"].mask(np.arange(rows) % 20 == 3)
    return frame


def fit_frame(name):
    frame, rng = FRAMES[name](), np.random.default_rng(2)
    treatment = np.arange(len(frame)) % 2
    outcome = treatment * (1 + 2 * frame["flag"].fillna(False).to_numpy(float))
    outcome += rng.normal(0, 0.3, len(frame))
    return bc.t_learner(frame, outcome, treatment, propensity=0.5, outcome_model="ridge")


def build_recipes():
    """Between them, these fits hold every type that a file may hold."""
    data, small_forest = simulate_data(), bc.ForestPrior(num_trees=4)

    def bind_estimator(estimator, *roles, **options):
        return partial(
            estimator, data, *roles, covariates=["age", "income", "region", "owner"], **options
        )

    short = {"chains": 2, "warmup": 6, "draws": 4, "progress": False}
    mcmc, two_forests = (
        short | {"sampler": "mcmc"},
        {"prognostic": small_forest, "effect": small_forest},
    )
    linear = {"propensity": "chance", "outcome_model": "linear"}
    sparse = bc.ForestPrior(num_trees=4, sparse=True)
    all_terms = {
        "forest": sparse,
        "variance_forest": small_forest,
        "random_effects": "site",
        "precision": "weight",
    }
    multi_arm = {"control": "x", "propensity_model": "linear", "outcome_model": "linear"}
    forest = linear | {"num_trees": 50}
    return {
        "bart": bind_estimator(bc.bart, "gappy", missing="drop", **all_terms, **mcmc),
        "xbart_probit": bind_estimator(bc.xbart, "high", forest=small_forest, **short),
        "bcf_own_propensity": bind_estimator(
            bc.bcf, "y", "z", random_effects="site", **two_forests, **mcmc
        ),
        "bcf_smooth": bind_estimator(
            bc.bcf, "growth", "z", propensity="chance", **two_forests, **mcmc
        ),
        "bcf_dose": bind_estimator(
            bc.bcf, "y", "dose", continuous=True, propensity="chance", **two_forests, **mcmc
        ),
        "bcf_hurdle": bind_estimator(
            bc.bcf, "spend", "z", propensity="chance", likelihood="hurdle", **two_forests, **mcmc
        ),
        **{
            f"bart_{name}": bind_estimator(
                bc.bart, "visits", forest=small_forest, likelihood=name, **mcmc
            )
            for name in ("negative_binomial", "semiparametric")
        },
        "xbcf": bind_estimator(bc.xbcf, "y", "z", propensity="chance", **two_forests, **short),
        "bart_rdd": bind_estimator(bc.bart_rdd, "y", "score", bandwidth=0.8, **two_forests, **mcmc),
        "bart_rdd_paper": bind_estimator(
            bc.bart_rdd, "y", "score", preset="paper", bandwidth=0.4, **two_forests, **short
        ),
        "barddt": bind_estimator(
            bc.barddt, "y", "score", forest=small_forest, bandwidth=0.4, **mcmc
        ),
        "t_bart_rdd": bind_estimator(
            bc.t_bart_rdd, "y", "score", forest=small_forest, bandwidth=0.4, **mcmc
        ),
        "spline_rdd": bind_estimator(bc.spline_rdd, "y", "score", bandwidth=0.4, **short),
        "local_polynomial": bind_estimator(
            bc.local_polynomial, "y", "score", bandwidth=0.8, select_covariates=True
        ),
        "aipw": bind_estimator(
            bc.aipw, "y", "arm", weights="weight", cluster=np.arange(len(data)) // 2, **multi_arm
        ),
        "s_learner": bind_estimator(
            bc.s_learner, "y", "z", effect_model=RegressionForest(8), **linear
        ),
        "x_learner": bind_estimator(
            bc.x_learner, "y", "z", effect_model="linear", **linear | {"propensity": 0.5}
        ),
        "dr_learner": bind_estimator(bc.dr_learner, "wavy", "z", **linear),
        "causal_tree": bind_estimator(bc.causal_tree, "y", "z", min_leaf=5, prune=False, **linear),
        "causal_forest": bind_estimator(bc.causal_forest, "y", "z", **forest),
        "instrumental_forest": bind_estimator(
            bc.causal_forest,
            "y",
            "dose",
            continuous=True,
            instrument="lever",
            expected_instrument=0.0,
            bias_correction=False,
            **forest,
        ),
        **{name: partial(fit_frame, name) for name in FRAMES},
    }


def main():
    warnings.simplefilter("ignore", bc.BayescateWarning)
    directory = Path(__file__).with_name(f"format_{migrations.get_format_version()}")
    directory.mkdir(exist_ok=True)
    for name, recipe in build_recipes().items():
        if (path := directory / f"{name}.fit").exists():
            continue
        # The expected values come from the in-memory fit, not from its file.
        fit = recipe()
        expected = {
            method_name: [float(f"{number:.8g}") for number in numbers.flat]
            for method_name, numbers in compute_estimates(name, fit).items()
        }
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
        fit.save(path)
        if name in FRAMES:
            archive.write_archive(FRAMES[name](), path.with_suffix(".frame"))


if __name__ == "__main__":
    main()

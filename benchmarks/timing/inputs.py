"""The data sets. A simulated one can be drawn for a regression, an effect or a cutoff."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from timing.data import Data

DESIGNS = ("regression", "effect", "cutoff")
NEW_ROWS = 2_000


class Input(NamedTuple):
    """`tier` picks a job's trees and iterations, and `kinds` are the covariates' recodings."""

    tier: str
    rows: int = 0
    columns: int = 0
    kinds: tuple[str, ...] = ()
    designs: tuple[str, ...] = DESIGNS


INPUTS = {
    "300x5": Input("usual", 300, 5),
    "1000x10": Input("usual", 1_000, 10),
    "5000x5": Input("usual", 5_000, 5),
    "5000x20": Input("usual", 5_000, 20),
    "5000x200": Input("medium", 5_000, 200),
    "10000x20": Input("medium", 10_000, 20),
    "100000x20": Input("large", 100_000, 20),
    "200000x5": Input("large", 200_000, 5),
    "1000000x5": Input("huge", 1_000_000, 5),
    "binary-5000x40": Input("medium", 5_000, 40, ("binary",)),
    "categories-5000x12": Input("medium", 5_000, 12, ("categories",)),
    "missing-5000x20": Input("medium", 5_000, 20, ("missing",)),
    "skewed-5000x20": Input("medium", 5_000, 20, ("skewed",)),
    "steps-5000x10": Input("medium", 5_000, 10, ("steps",)),
    "401k": Input("medium", designs=("regression", "effect")),
    "probation": Input("medium", designs=("cutoff",)),
    "motorcycle": Input("usual", designs=("regression",)),
    "tiny": Input("smoke", 500, 5),
    "tiny-mixed": Input("smoke", 500, 12, ("categories", "missing")),
}
# name: (covariates, the columns of each role)
_PUBLIC = {
    "401k": (
        ["inc", "age", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"],
        {"net_tfa": "y", "e401": "z"},
    ),
    "probation": (
        ["hsgrade_pct", "totcredits_year1", "age_at_entry", "male", "loc_campus1", "loc_campus2"],
        {"nextGPA": "y", "T": "z", "X": "running"},
    ),
    "motorcycle": (["times"], {"accel": "y"}),
}


def create_input(name, design):
    """Draw or load an input. Its groups are the quartiles of the first covariate."""
    data = (
        _load_public_data(name, design) if name in _PUBLIC else _simulate_data(INPUTS[name], design)
    )
    data.frame["group"] = pd.qcut(data.frame[data.covariates[0]], 4, labels=False)
    return data


def _load_public_data(name, design):
    from bayescate import datasets

    covariates, roles = _PUBLIC[name]
    frame = datasets.load(name)[[*covariates, *roles]].rename(columns=roles)
    frame = frame.drop(columns=["z"] if design == "regression" else [], errors="ignore")
    new = frame.sample(NEW_ROWS, replace=True, random_state=0, ignore_index=True)
    return Data(frame, new, covariates)


def _simulate_data(shape, design):
    """Friedman's function, or Wager and Athey's third design. A cutoff replaces its treatment."""
    from bayescate import simulate

    rows, generator = shape.rows + NEW_ROWS, np.random.default_rng(2)
    if design == "regression":
        sample = simulate.friedman(rows, num_covariates=shape.columns, seed=1)
    else:
        sample = simulate.wager_athey(rows, setup=3, p=shape.columns, seed=1)
    frame, covariates = sample.data.copy(), sample.roles["covariates"]
    x, extra = frame[covariates].copy(), 0.0
    for kind in shape.kinds:
        extra = extra + _RECODINGS[kind](x, generator)
    frame[covariates], frame["y"] = x, frame["y"] + extra
    mean = sample.mean + extra
    if design == "effect":
        frame["expected"] = mean - (frame["z"] - frame["propensity"]) * sample.cate
    elif design == "cutoff":
        running = 2 * generator.beta(2, 4, rows) - 1
        frame["y"] += np.sin(2 * running) + ((running >= 0) - frame["z"]) * sample.cate
        frame = frame.drop(columns="propensity").assign(running=running, z=1 * (running >= 0))
    truth = (mean if design == "regression" else sample.cate).to_numpy()[shape.rows :]
    return Data(frame[: shape.rows].copy(), frame[shape.rows :], covariates, truth, sample.ate)


# Each recodes uniform covariates in place, and returns what they add to the mean.


def _recode_skewed(x, generator):
    x[:] = 1 / (1 - x) ** 0.3
    return 2 * x["x6"]


def _compute_step_term(x, generator):
    return 8 * (x["x6"] > 0.317) + 8 * (x["x7"] > 0.71) * (x["x8"] > 0.43)


def _recode_binary(x, generator):
    x.iloc[:, 5:] = 1.0 * (x.iloc[:, 5:] < np.linspace(0.5, 0.03, x.shape[1] - 5))
    return 2 * x["x6"] * x["x7"] + x.iloc[:, 7:15].sum(axis=1)


def _recode_categories(x, generator):
    extra = 0.0
    for name, levels in {"x6": 4, "x7": 12, "x8": 50, "x9": 50}.items():
        codes = (x[name] * levels).astype(int)
        x[name] = pd.Categorical(codes)
        extra = extra + (name != "x9") * generator.normal(size=levels)[codes]
    return extra


def _insert_missing(x, generator):
    for name in x.select_dtypes("number").columns[1::2]:
        x[name] = x[name].mask(generator.random(len(x)) < 0.1)
    return 0.0


_RECODINGS = {
    "skewed": _recode_skewed,
    "steps": _compute_step_term,
    "binary": _recode_binary,
    "categories": _recode_categories,
    "missing": _insert_missing,
}

"""The choice that ``likelihood="auto"`` makes, which needs no sampling."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr

import bayescate as bc
from bayescate.inference.adaptive_splines import fit_adaptive_splines
from bayescate.likelihoods import LIKELIHOODS, selection

ROW_COUNT = 1500
GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(GENERATOR.normal(size=(ROW_COUNT, 4)), columns=["a", "b", "c", "score"])
A, B, NOISE = FRAME["a"], FRAME["b"], GENERATOR.normal(size=ROW_COUNT)
ARM, IS_NONZERO = 1 * (FRAME["score"] >= 0), GENERATOR.random(ROW_COUNT) < expit(A)
OUTCOMES = {
    "smooth": (np.sin(2 * A) + A * B + ARM + NOISE, ["normal"]),
    "pure interaction": (3 * A * B + NOISE, ["normal"]),
    "small subgroup": (40 * ((A > 1) & (B > 0.5)) + NOISE, ["normal"]),
    "rating": (np.round(3 + A / 2 + NOISE / 2).clip(1, 5), ["normal"]),
    "mostly one rating": (np.where(A + NOISE > 1.5, np.ceil(5 * ndtr(B)), 1), ["normal"]),
    "noiseless": (A + 2 * B, ["normal"]),
    "rare counts": (GENERATOR.poisson(0.8, ROW_COUNT), ["negative_binomial"]),
    "long-tailed counts": (np.floor(np.exp(2 + 2.5 * NOISE)), ["hurdle", "log_normal"]),
    "binary": (1 * IS_NONZERO, ["probit"]),
    "noisy tenth": (B + np.where(A > 1.28, 8, 1) * NOISE, ["semiparametric"]),
    "light-tailed": (np.where(A > 0, 3, 1) * (ndtr(NOISE) - 0.5), ["semiparametric"]),
    "skewed": (B + np.exp(NOISE), ["semiparametric"]),
    "one outlier": (B + NOISE + 1e4 * (FRAME.index == 7), ["semiparametric"]),
    "income": (np.exp(10 + A / 2 + NOISE), ["log_normal"]),
    "visits": (GENERATOR.poisson(np.exp(A / 2)), ["negative_binomial"]),
    "spending": (IS_NONZERO * np.exp(4 + NOISE), ["hurdle", "log_normal"]),
    "whole dollars": (np.ceil(IS_NONZERO * np.exp(4 + NOISE)), ["hurdle", "log_normal"]),
    "hours": (IS_NONZERO * (40 + 5 * NOISE), ["hurdle", "normal"]),
    "profit": (IS_NONZERO * NOISE**3, ["hurdle", "semiparametric"]),
}
ROLES = {
    "bart": {},
    "bcf": {"treatment": ARM, "propensity": 0.5},
    "bart_rdd": {"running": "score", "bandwidth": 2.0},
}


@pytest.fixture
def list_choices(monkeypatch):
    """Return a function that prepares a fit, and lists the names of its likelihoods."""
    selected, replace = [], selection.replace

    def record_replacement(value, **changes):
        selected.append(result := replace(value, **changes))
        return result

    def list_names(name, outcome, **options):
        getattr(bc, name).prepare(
            FRAME, outcome, covariates=["a", "b", "c"], **ROLES[name] | options
        )
        likelihood, names = selected[-1].likelihood, {v: k for k, v in LIKELIHOODS.items()}
        parts = likelihood, getattr(likelihood, "nonzero", None)
        return [names[type(part)] for part in parts if part is not None]

    monkeypatch.setattr(selection, "replace", record_replacement)
    return list_names


@pytest.mark.parametrize("name", ROLES)
@pytest.mark.parametrize("design", OUTCOMES)
def test_outcome_selects_the_likelihood(list_choices, name, design):
    outcome, expected = OUTCOMES[design]
    assert list_choices(name, outcome) == expected


@pytest.mark.parametrize("factor", [1e-20, 1e20])
@pytest.mark.parametrize("design", ["smooth", "noisy tenth", "spending"])
def test_choice_does_not_depend_on_the_units(list_choices, design, factor):
    outcome, expected = OUTCOMES[design]
    assert list_choices("bcf", factor * outcome) == expected


def test_noise_that_the_normal_model_describes_keeps_it(list_choices):
    assert list_choices("bcf", B + np.where(ARM, 10, 1) * NOISE) == ["normal"]
    variance = np.exp(2 * A)
    assert list_choices("bart", B + variance**0.5 * NOISE, precision=1 / variance) == ["normal"]
    group = np.arange(ROW_COUNT) % 30
    assert list_choices("bart", 50 * (group == 0) + NOISE, random_effects=group) == ["normal"]


@pytest.mark.parametrize(
    "options", [{"variance_forest": True}, {"treatment": FRAME["score"], "propensity": None}]
)
def test_linear_effects_and_noise_options_keep_an_identity_link(list_choices, options):
    assert list_choices("bcf", OUTCOMES["income"][0], **options) == ["semiparametric"]


@pytest.mark.parametrize(
    ("likelihood", "design", "options", "message"),
    [
        ("log_normal", "spending", {}, r"zero or negative in \d+ rows"),
        ("semiparametric", "mostly one rating", {}, "its other values as outliers"),
        ("hurdle", "income", {}, "needs zeros"),
        ("hurdle", "binary", {}, "at least two other values"),
        ("negative_binomial", "spending", {}, "needs counts"),
        ("negative_binomial", "visits", {"variance_forest": True}, "cannot apply"),
    ],
)
def test_unsuitable_likelihood_is_rejected(list_choices, likelihood, design, options, message):
    with pytest.raises(bc.InputError, match=message):
        list_choices("bart", OUTCOMES[design][0], likelihood=likelihood, **options)


def test_pilot_regression_recovers_an_interaction_of_steps_and_levels():
    bins = np.random.default_rng(1).integers(1, 30, (40, ROW_COUNT))
    signal = 8 * (bins[3] > 20) + 8 * (bins[3] > 20) * (bins[39] == 4) + bins[0] / 5
    residual, leverage = fit_adaptive_splines(bins, 38, signal + NOISE, np.ones((1, ROW_COUNT)))
    assert np.std(residual - NOISE) < 0.2
    assert leverage.sum() == pytest.approx(round(leverage.sum()))
    assert leverage.sum() < 12


def test_pilot_sample_covers_alternating_arms():
    generator, arm = np.random.default_rng(2), np.arange(3999) % 2
    outcome = np.where(arm, generator.standard_t(2, len(arm)), generator.normal(size=len(arm)))
    problem = bc.bcf.prepare(
        generator.normal(size=(len(arm), 1)), outcome, arm, propensity=0.5
    ).problem
    assert "skew" in problem.kernel.main.names

"""Default fits of outcomes with zeros, long tails, heteroskedastic noise or counts."""

import functools

import numpy as np
import pandas as pd
import pytest
from saved.checks import assert_deep_equal
from scipy import stats
from scipy.special import expit

import bayescate as bc

pytestmark = pytest.mark.slow

ROW_COUNT = 1000
GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(GENERATOR.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "x"])
A, B, NOISE = FRAME["a"], FRAME["b"], GENERATOR.normal(size=ROW_COUNT)
FRAME["z"] = Z = 1 * (FRAME["x"] >= 0)
UNIFORM = GENERATOR.random(ROW_COUNT)
FOREST = bc.ForestPrior(num_trees=20)
OPTIONS = {"covariates": ["a", "b"], "prognostic": FOREST, "effect": FOREST, "chains": 2}
OPTIONS |= {"sampler": "mcmc", "warmup": 600, "draws": 200, "thin": 2, "progress": False}
SUBGROUP_EFFECT = 1 + 60 * ((A > 1) & (B > 0.5))

# The outcome, and its means under control and under treatment.
DESIGNS = {
    "spending": ((UNIFORM < 0.2) * np.exp(3 + 1.5 * NOISE), *[0.2 * np.exp(3 + 1.125)] * 2),
    "two margins": (
        (expit(A + Z) > UNIFORM) * np.exp(B / 2 - Z / 2 + NOISE),
        *(expit(A + z) * np.exp(B / 2 - z / 2 + 0.5) for z in (0, 1)),
    ),
    "noisy tenth": (B + Z + np.where(A > 1.28, 8, 1) * NOISE, B, B + 1),
    "tail effect": (B + NOISE + 20 * Z * (UNIFORM < 0.05), B, B + 1),
    "small subgroup": (B + Z * SUBGROUP_EFFECT + stats.t.ppf(UNIFORM, 3), B, B + SUBGROUP_EFFECT),
    "visits": (
        stats.nbinom.ppf(UNIFORM, 2, 2 / (2 + np.exp(A / 2 + Z / 2))),
        *(np.exp(A / 2 + z / 2) for z in (0, 1)),
    ),
}


@functools.cache
def get_fit(design):
    with bc.errors.suppress_fit_warnings():
        return bc.bcf(FRAME, DESIGNS[design][0], "z", propensity=0.5, **OPTIONS)


def compute_effects(design):
    return np.broadcast_to(DESIGNS[design][2] - DESIGNS[design][1], ROW_COUNT)


@pytest.mark.parametrize("design", DESIGNS)
def test_effects_are_on_the_mean(design):
    ate, cate, expected = get_fit(design).ate(), get_fit(design).cate(), compute_effects(design)
    outcome = pd.Series(DESIGNS[design][0])
    unadjusted_error = np.sqrt(sum(arm.var() / len(arm) for _, arm in outcome.groupby(Z)))
    assert abs(ate.estimate - expected.mean()) < 3 * ate.std_error
    assert ate.std_error < 1.3 * unadjusted_error
    assert np.mean(np.abs(cate.estimate - expected) < 3 * cate.std_error) > 0.9
    assert "chosen because" in " ".join(repr(get_fit(design)).split())


@pytest.mark.parametrize("design", ["spending", "noisy tenth", "tail effect"])
def test_noise_does_not_become_heterogeneity(design):
    fit = get_fit(design)
    assert np.ptp(fit.cate().estimate) < 3 * fit.ate().std_error


def test_large_effect_in_a_small_subgroup_is_not_taken_for_outliers():
    estimates = get_fit("small subgroup").cate().estimate.groupby(SUBGROUP_EFFECT).median()
    np.testing.assert_allclose(estimates, estimates.index, rtol=0.05, atol=0.4)


@pytest.mark.parametrize("design", ["two margins", "visits"])
def test_differences_and_ratios_follow_the_nonnegative_means(design):
    fit = get_fit(design)
    control, treated = (fit.predict(FRAME, treatment=arm).draws.to_numpy() for arm in (0, 1))
    assert min(control.min(), treated.min()) >= 0
    np.testing.assert_allclose(fit.cate().draws, treated - control, atol=1e-9)
    np.testing.assert_allclose(fit.cate(FRAME, scale="ratio").draws, treated / control)
    ratio, expected = fit.ate(scale="ratio"), DESIGNS[design][2].mean() / DESIGNS[design][1].mean()
    assert abs(ratio.estimate - expected) < 3 * ratio.std_error < 0.5


def test_arm_with_only_zeros_leaves_the_other_arms_mean():
    propensity = expit(A)
    treatment = 1 * (propensity > UNIFORM)
    with bc.errors.suppress_fit_warnings():
        ate = bc.bcf(
            FRAME, treatment * np.exp(NOISE), treatment, propensity=propensity, **OPTIONS
        ).ate()
    assert abs(ate.estimate - np.exp(0.5)) < 3 * ate.std_error < 0.6


def test_count_log_likelihood_is_the_negative_binomial_mass():
    fit = get_fit("visits")
    exported, mean = fit.to_inference_data(), fit.predict().draws.to_numpy()
    shape = exported["posterior"]["shape"].to_numpy()[..., None]
    distribution = stats.nbinom(shape, shape / (shape + mean))
    expected = distribution.logpmf(DESIGNS["visits"][0])
    np.testing.assert_allclose(exported["log_likelihood"]["outcome"], expected)
    np.testing.assert_allclose(fit.noise_sd().draws, distribution.std(), rtol=1e-6)


def test_hurdle_log_likelihood_is_near_the_true_density():
    outcome, probability = DESIGNS["two margins"][0], expit(A + Z)
    positive = np.log(probability) + stats.lognorm.logpdf(outcome, 1, 0, np.exp(B / 2 - Z / 2))
    expected = np.where(outcome > 0, positive, np.log1p(-probability))
    actual = get_fit("two margins").to_inference_data()["log_likelihood"]["outcome"].to_numpy()
    error = actual.mean(axis=(0, 1)) - expected
    assert abs(error.mean()) < 0.03
    assert error.std() < 0.3


@pytest.mark.parametrize("design", ["two margins", "noisy tenth", "visits"])
def test_posterior_predictive_matches_the_outcome_and_the_noise_sd(design):
    fit = get_fit(design)
    simulated = fit.to_inference_data()["posterior_predictive"]["outcome"].to_numpy()
    assert stats.ks_2samp(simulated.ravel(), DESIGNS[design][0]).pvalue > 0.01
    errors = (simulated - fit.predict().draws) / fit.noise_sd().draws
    assert errors.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("design", ["two margins", "noisy tenth", "visits"])
def test_fit_gives_the_same_effects_from_a_file_and_on_a_device(design, tmp_path, switch_backend):
    get_fit(design).save(tmp_path / "fit")
    loaded, expected = bc.load(tmp_path / "fit"), get_fit(design).cate(FRAME[:20]).to_frame()
    assert_deep_equal(loaded, get_fit(design))
    switch_backend("gpu")
    np.testing.assert_allclose(loaded.cate(FRAME[:20]).to_frame(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("design", ["two margins", "tail effect"])
def test_effect_at_a_cutoff_is_on_the_mean(design):
    options = OPTIONS | {"covariates": [], "bandwidth": 2.0}
    with bc.errors.suppress_fit_warnings():
        fit = bc.bart_rdd(FRAME, DESIGNS[design][0], "x", **options)
    ate = fit.ate()
    assert abs(ate.estimate - compute_effects(design).mean()) < 3 * ate.std_error < 1.5
    assert type(fit.inputs.likelihood) is type(get_fit(design).inputs.likelihood)

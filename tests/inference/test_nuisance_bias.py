"""The estimated bias from correlated nuisance errors, against its known value."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import Ridge

import bayescate as bc
from bayescate.inference.nuisance_bias import estimate_slope_bias
from bayescate.learners import Design


def fit_with_errors(seed, slope, learnt_by_propensity, error_sd=0.5, row_count=20_000):
    """The outcome model misses `error`. The propensity model misses it, and maybe `fine`."""
    rng = np.random.default_rng(seed)
    coarse, fine, error = rng.normal(size=(3, row_count)) * np.c_[[1, 1, error_sd]]
    learnt = coarse + fine
    z = rng.binomial(1, expit(slope * (learnt + error * (not learnt_by_propensity))))
    y = learnt + error + z + rng.normal(size=row_count)
    propensity = expit(slope * (learnt if learnt_by_propensity else coarse))
    frame = pd.DataFrame({"coarse": coarse})
    known = bc.aipw(frame, y, z, propensity=propensity, arm_outcomes={0: learnt, 1: learnt + 1})
    nuisances = replace(known.nuisances, mean_errors=np.full((2, row_count), error_sd))
    return bc.aipw(frame, y, z, nuisances=nuisances)


@pytest.mark.parametrize("target", ["all", "treated", "control", "overlap"])
@pytest.mark.parametrize("slope", [0.4, -0.25])
def test_the_interval_carries_a_shared_error(slope, target):
    fit = fit_with_errors(0, slope, learnt_by_propensity=False)
    assert fit.inference.compute_bias(target, 1).mean() == pytest.approx(slope / 4, rel=0.25)
    plain, effect = fit.ate(target, errors="HC1"), fit.ate(target)
    assert effect.estimate == plain.estimate
    assert not plain.lower < 1 < plain.upper
    assert effect.lower < 1 < effect.upper


def test_each_target_weights_the_arms_errors_by_their_influence():
    rng = np.random.default_rng(0)
    coarse, fine, error, noise = rng.normal(size=(4, 200_000))
    z = rng.binomial(1, expit(0.3 * (coarse + fine + error) - 1.5))
    y, frame = coarse + fine + z * (1 + error) + noise / 10, pd.DataFrame({"coarse": coarse})
    means = {0: coarse + fine, 1: coarse + fine + 1}
    known = bc.aipw(frame, y, z, propensity=expit(0.3 * coarse - 1.45), arm_outcomes=means)
    # Only the treated arm's model has an error, and the overlap population weights it least.
    nuisances = replace(known.nuisances, mean_errors=np.array([0 * y, 0 * y + 1]))
    fit = bc.aipw(frame, y, z, nuisances=nuisances)
    ratio = np.divide(*(fit.inference.compute_bias(t, 1).mean() for t in ("overlap", "all")))
    assert ratio == pytest.approx(z.mean() / (1 - z.mean()), rel=0.05)


def test_a_correct_propensity_model_leaves_little_to_carry():
    fits = [fit_with_errors(seed, 0.4, True, row_count=1000) for seed in range(40)]
    ratios = [fit.ate().std_error / fit.ate(errors="HC1").std_error for fit in fits]
    assert np.median(ratios) < 1.03


def test_an_underfitted_scikit_learn_model_reports_its_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 1))
    z = rng.binomial(1, expit(x[:, 0] / 2))
    models = {"outcome_model": Ridge(1500), "propensity_model": DummyClassifier()}
    fit = bc.aipw(x, x[:, 0] + z + rng.normal(size=4000), z, **models)
    errors = fit.nuisances.means - (x.T + np.c_[[0, 1]])
    assert np.mean(fit.nuisances.mean_errors**2) == pytest.approx(np.mean(errors**2), rel=0.15)
    assert fit.ate().lower < 1 < fit.ate(errors="HC1").lower


@pytest.mark.parametrize("effect", [0, 2])
def test_the_bias_of_a_continuous_treatments_slope_is_estimated(effect):
    coarse, fine, error, noise, shock = np.random.default_rng(0).normal(size=(5, 100_000))
    learnt, multiplier = coarse + fine / 10, 1 + 0.4 * effect
    treatment = 0.4 * (learnt + error / 2) + shock
    outcome = learnt + error / 2 + effect * treatment + noise
    # Both models miss `error`, and the treatment's also misses `fine`, whose own bias is small.
    means = np.array([multiplier * learnt, 0.4 * coarse])
    residuals, ones = np.array([outcome, treatment]) - means, np.ones(len(outcome))
    actual = residuals[0] @ residuals[1] / (residuals[1] @ residuals[1]) - effect
    estimated = estimate_slope_bias(means, residuals, ones * multiplier**2 / 4, Design(ones))
    assert actual > 0.07
    assert estimated.mean() == pytest.approx(actual, rel=0.15)

"""`xbcf` recovers simulated effects, and reports poor overlap."""

import numpy as np
import pytest
from reference import assert_same_effect

import bayescate as bc


@pytest.mark.slow
@pytest.mark.allow_unconverged
def test_xbcf_removes_confounding_and_covers_the_average_effect():
    errors, naive, covered = [], [], []
    for seed in range(30):
        sample = bc.simulate.hahn_murray_carvalho(500, linear=True, seed=seed)
        ate = bc.xbcf(sample.data, **sample.roles, seed=seed, progress=False).ate()
        errors.append(ate.estimate - 1)
        naive.append(sample.data.groupby("z")["y"].mean().diff()[1] - 1)
        covered.append(ate.lower < 1 < ate.upper)
    assert abs(np.mean(errors)) < 0.05 * np.mean(naive)
    assert sum(covered) >= 24  # With 95% coverage, this fails with probability 1/1,700.


def test_xbcf_finds_the_moderator_and_each_arms_noise(estimators, frame):
    noise = np.random.default_rng(0).normal(size=len(frame)) * np.where(frame["z"], 2, 1)
    y = frame["age"] / 20 + frame["z"] * (1 + 4 * frame["owner"]) + noise
    fit = estimators["xbcf"](frame.assign(y=y))
    np.testing.assert_allclose(fit.gate("owner").estimate, [1, 5], atol=0.6)
    sigmas = fit.summary().table.loc[["sigma_control", "sigma_treated"], "estimate"]
    np.testing.assert_allclose(sigmas, [1, 2], rtol=0.15)


def test_a_covariate_with_no_weight_is_never_used(estimators, frame):
    fit = estimators["xbcf"](frame, effect=bc.ForestPrior(feature_weights={"owner": 0}))
    assert_same_effect(fit.cate(frame.assign(owner=0)), fit.cate(frame.assign(owner=1)))


def test_no_overlap_is_reported(estimators, frame):
    with pytest.warns(bc.BayescateWarning, match=r"Poor overlap: \d+% of rows"):
        fit = estimators["xbcf"](frame.assign(z=frame["age"] > 40))
    assert "Poor overlap" in repr(fit)
    assert 0 < fit.propensity.min() < 0.02


def test_a_provided_propensity_is_used_and_carried_to_new_rows(estimators, frame):
    known = frame.assign(e=0.3 + frame["age"] / 200)
    by_name, by_vector = (estimators["xbcf"](known, propensity=e) for e in ("e", known["e"]))
    np.testing.assert_array_equal(by_name.propensity, known["e"])
    assert 0 in by_name.forests["prognostic"].branches.split.feature
    assert 0 not in by_name.forests["effect"].branches.split.feature
    assert_same_effect(by_name.predict(known), by_vector.predict())
    assert_same_effect(by_vector.predict(frame, propensity=known["e"]), by_vector.predict())
    assert_same_effect(by_vector.cate(frame), by_name.cate())
    with pytest.raises(bc.InputError, match="new rows need propensity="):
        by_vector.predict(frame)
    randomised = estimators["xbcf"](frame, propensity=0.5)
    assert_same_effect(randomised.ate("overlap"), randomised.ate(), atol=1e-6)
    assert_same_effect(randomised.predict(frame), randomised.predict())

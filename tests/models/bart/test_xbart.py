"""`xbart` recovers simulated functions, and warns when its trees cannot grow."""

import numpy as np
import pandas as pd
import pytest
from reference import QUICK_OPTIONS

import bayescate as bc


def compute_rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


@pytest.mark.allow_unconverged
def test_xbart_learns_friedmans_function():
    sample, test = bc.simulate.friedman(2000), bc.simulate.friedman(2000, seed=1)
    fit = bc.xbart(sample.data, **sample.roles, progress=False)
    mean = fit.predict(test.data)
    assert compute_rmse(mean.estimate, test.mean) < 0.2 * test.mean.std()
    assert ((mean.lower < test.mean) & (test.mean < mean.upper)).mean() > 0.9
    assert fit.summary().table.loc["sigma", "estimate"] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("levels", [12, 300])
@pytest.mark.slow
@pytest.mark.allow_unconverged
@pytest.mark.unoptimized
def test_one_split_separates_any_subset_of_levels(levels):
    rng = np.random.default_rng(0)
    codes, high = np.arange(6000) % levels, rng.random(levels) < 0.5
    y = 3.0 * high[codes] + rng.normal(0, 0.5, 6000)
    prior = bc.ForestPrior(num_trees=1, max_depth=1)
    fit = bc.xbart(codes[:, None], y, categorical=[0], forest=prior, **QUICK_OPTIONS)
    assert compute_rmse(fit.predict(np.arange(levels)[:, None]).estimate, 3.0 * high) < 0.05


@pytest.mark.slow
@pytest.mark.allow_unconverged
def test_a_category_of_pure_noise_is_not_favoured():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=2000), "code": rng.integers(0, 100, 2000)})
    fit = bc.xbart(data, rng.normal(size=2000), categorical="code", **QUICK_OPTIONS)
    assert np.mean(fit.forests["mean"].branches.split.feature == 1) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("missing_mean", [0.0, 3.0])
@pytest.mark.allow_unconverged
@pytest.mark.unoptimized
def test_missing_values_learn_their_direction(missing_mean):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(900) < 0.2, np.nan, rng.integers(0, 10, 900))
    y = np.where(np.isnan(x), missing_mean, 3.0 * (x > 4)) + rng.normal(0, 0.3, 900)
    fit = bc.xbart(x[:, None], y, forest=bc.ForestPrior(num_trees=1, max_depth=1), **QUICK_OPTIONS)
    np.testing.assert_allclose(
        fit.predict([[np.nan], [4], [5]]).estimate, [missing_mean, 0, 3], atol=0.1
    )


@pytest.mark.unoptimized
def test_a_binding_cap_is_reported(estimators, fits, frame):
    assert fits["xbart"].capped_trees == 0
    with pytest.warns(
        bc.BayescateWarning, match=r"\d+ of 800 stored trees stopped growing"
    ) as caught:
        fit = estimators["xbart"](frame, forest=bc.ForestPrior(num_trees=20, max_leaves=2))
    assert caught[0].filename.endswith("every_estimator.py")
    assert "max_leaves" in repr(fit)


def test_a_fit_with_no_possible_split_warns(estimators, frame):
    with pytest.warns(bc.BayescateWarning, match="No tree split"):
        estimators["xbart"](frame, forest=bc.ForestPrior(num_trees=20, min_leaf=400))


@pytest.mark.allow_unconverged
def test_xbart_finds_a_small_noise_level():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 6, (900, 1))
    fit = bc.xbart(x, np.sqrt(x[:, 0]) + rng.normal(0, 0.02, 900), **QUICK_OPTIONS)
    assert fit.summary().table.loc["sigma", "estimate"] == pytest.approx(0.02, rel=0.15)

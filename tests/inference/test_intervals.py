"""Limits and p-values that allow for skewness and degrees of freedom."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayescate as bc
from bayescate.inference.intervals import ErrorShape


def test_a_contrast_of_independent_means_is_welchs_test():
    rng = np.random.default_rng(0)
    samples = rng.normal(1, 3, 6), rng.normal(0, 1, 15)
    means, covariance = (
        np.array([s.mean() for s in samples]),
        np.diag([stats.sem(s) ** 2 for s in samples]),
    )
    shape = ErrorShape(np.array([5, 14]), np.zeros(2))
    effect = bc.Effect.from_normal(means, covariance, pd.Index(["a", "b"]), "", 0.9, shape=shape)
    actual, expected = effect.contrast("a", "b"), stats.ttest_ind(*samples, equal_var=False)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert (actual.lower, actual.upper) == pytest.approx(tuple(expected.confidence_interval(0.9)))


def test_added_variances_cancel_in_a_contrast_of_identical_estimates():
    shape, labels = ErrorShape(added_variance=np.ones(2)), pd.Index(["a", "b"])
    effect = bc.Effect.from_normal(np.ones(2), np.ones((2, 2)), labels, "", 0.9, shape=shape)
    assert effect.contrast("a", "b").upper == 0


@pytest.mark.parametrize("skewness", [-3, -0.1, 0, 0.4])
@pytest.mark.parametrize("degrees_of_freedom", [3, np.inf])
def test_the_p_value_at_a_limit_is_one_minus_the_level(degrees_of_freedom, skewness):
    shape = ErrorShape(degrees_of_freedom, skewness)
    limits = shape.compute_limits(1.0, 2.0, 0.9)
    assert shape.compute_p_value(1 - limits, 2.0) == pytest.approx([0.1, 0.1])


def test_skewness_balances_the_tails_of_an_exponential_mean():
    samples = np.random.default_rng(0).exponential(size=(20_000, 40))
    shape = ErrorShape(39, 2 / 40**0.5)
    lower, upper = shape.compute_limits(samples.mean(axis=1), stats.sem(samples, axis=1), 0.95)
    # The t interval misses 0.8% of the time on one side, and 6% on the other.
    assert [np.mean(lower > 1), np.mean(upper < 1)] == pytest.approx([0.025, 0.025], abs=0.012)

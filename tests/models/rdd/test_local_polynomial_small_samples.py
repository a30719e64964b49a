"""Intervals at a cutoff with few clusters, rare events and heavy tails."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import bayescate as bc

pytestmark = [
    pytest.mark.unoptimized,
    pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning"),
]

ROW_COUNT, REPLICATION_COUNT = 500, 300
GRID = (np.arange(ROW_COUNT) % 50 - 24.5) / 25
MODERATOR = pd.DataFrame({"w": np.cos(np.arange(ROW_COUNT))})


def fit_arrays(x, y, **options):
    return bc.local_polynomial(pd.DataFrame({"x": x, "y": y}), "y", "x", **options)


def draw_rare_events(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    return x, rng.binomial(1, 0.01 + 0.03 * (x >= 0)), {}, 0.03


def draw_rare_failures_with_noncompliance(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    taken = rng.random(ROW_COUNT) < 0.1 + 0.8 * (x >= 0)
    return x, rng.binomial(1, 0.995 - 0.04 * taken), {"treatment": taken, "fuzzy": True}, -0.04


def draw_spending(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    y = rng.binomial(1, 0.1, ROW_COUNT) * rng.lognormal(0, 1.5, ROW_COUNT) * (1 + 3 * (x >= 0))
    return x, y, {}, 0.3 * np.exp(1.5**2 / 2)


def draw_running_value_clusters(rng):
    return GRID, GRID + (GRID >= 0) + rng.normal(size=ROW_COUNT), {"cluster": GRID}, 1


def draw_unequal_districts(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    district = (5 * rng.random(ROW_COUNT) ** 2).astype(int) + 5 * (x >= 0)
    y = (x >= 0) + rng.normal(size=10)[district] + rng.normal(size=ROW_COUNT)
    return x, y, {"cluster": district}, 1


def draw_shocks_shared_across_the_cutoff(rng):
    x, district = rng.uniform(-1, 1, ROW_COUNT), rng.integers(8, size=ROW_COUNT)
    y = (x >= 0) + rng.normal(0, 3, 8)[district] + rng.normal(size=ROW_COUNT)
    return x, y, {"cluster": district, "bandwidth": 0.8}, 1


def draw_effects_that_vary_by_district(rng):
    x, district = rng.uniform(-1, 1, ROW_COUNT), rng.integers(8, size=ROW_COUNT)
    y = ((x >= 0) - 0.5) * rng.normal(1, 6, 8)[district] + rng.normal(size=ROW_COUNT)
    return x, y, {"cluster": district, "bandwidth": 0.8}, 1


@pytest.mark.parametrize(
    "draw_sample",
    [
        draw_rare_events,
        draw_rare_failures_with_noncompliance,
        draw_spending,
        draw_running_value_clusters,
        draw_unequal_districts,
        draw_shocks_shared_across_the_cutoff,
        draw_effects_that_vary_by_district,
    ],
)
def test_intervals_cover_without_being_far_too_wide(draw_sample):
    rows = []
    for seed in range(REPLICATION_COUNT):
        x, y, options, effect = draw_sample(np.random.default_rng(seed))
        rows.append(np.subtract(fit_arrays(x, y, **options).jump.compute_interval(), effect))
    lower, upper = np.transpose(rows)
    covered_count = np.sum((lower <= 0) & (upper >= 0))
    assert covered_count >= stats.binom.ppf(0.001, REPLICATION_COUNT, 0.95)
    oracle_half_width = np.quantile(np.abs(lower + upper) / 2, 0.95)
    assert np.median(upper - lower) / 2 < 1.6 * oracle_half_width


@pytest.mark.parametrize("options", [{}, {"bandwidth": 0.3}, {"cluster": GRID}])
def test_a_window_with_no_event_allows_the_rates_that_could_give_none(options):
    y = np.isin(np.arange(ROW_COUNT), [0, 49, 50])
    fit = fit_arrays(GRID, y, **options)
    ate = fit.ate()
    assert ate.estimate == 0
    # The rule of three bounds a constant rate on one side.
    assert 3 / max(fit.jump.rows_within) < ate.upper == -ate.lower < 0.25
    assert fit_arrays(GRID, 7 - 100 * y, **options).ate().upper == pytest.approx(100 * ate.upper)
    assert 3 / max(fit.jump.rows_within) < fit.projection(MODERATOR).upper.iloc[0] < 0.4
    eventless_group = fit.gate(np.arange(ROW_COUNT) >= 250)
    assert eventless_group.upper[True] > ate.upper


@pytest.mark.parametrize("draw_sample", [draw_spending, draw_running_value_clusters])
def test_the_intervals_of_local_scores_cover(draw_sample):
    covered_count = 0
    for seed in range(100):
        x, y, options, effect = draw_sample(np.random.default_rng(seed))
        projection = fit_arrays(x, y, **options).projection(MODERATOR)
        covered_count += projection.lower.iloc[0] <= effect <= projection.upper.iloc[0]
    assert covered_count >= stats.binom.ppf(0.001, 100, 0.95)


def test_clusters_of_running_values_get_the_textbook_cr2_and_degrees_of_freedom():
    # The sides mirror each other, and the residuals' intraclass correlation is negative.
    rng, x = np.random.default_rng(0), np.resize(np.arange(1, 9), 80)
    noise = rng.normal(size=80)
    y = noise - 0.8 * pd.Series(noise).groupby(x).transform("mean").to_numpy()
    options = {"bandwidth": 8, "kernel": "uniform", "cluster": np.r_[x, -x]}
    fit = fit_arrays(np.r_[x, -x], np.r_[y + 1, y], **options)

    regressors = np.vander(x, 3, increasing=True)
    multipliers = np.linalg.pinv(regressors)[0]
    annihilator = np.eye(80) - regressors @ np.linalg.pinv(regressors)
    masks = [x == value for value in range(1, 9)]
    loadings = np.array(
        [
            multipliers[m]
            @ linalg.fractional_matrix_power(annihilator[m][:, m], -0.5)
            @ annihilator[m]
            for m in masks
        ]
    )
    gram = loadings @ loadings.T
    degrees_of_freedom = 2 * np.trace(gram) ** 2 / np.sum(gram**2)
    std_error = np.sqrt(2 * np.sum((loadings @ y) ** 2))
    ate = fit.ate()
    assert ate.std_error == pytest.approx(std_error)
    assert (ate.lower, ate.upper) == pytest.approx(
        stats.t.interval(0.95, degrees_of_freedom, 1, std_error)
    )
    assert ate.p_value == pytest.approx(fit.jump.p_value)
    np.testing.assert_allclose(fit.summary().table[["lower", "upper"]], [[ate.lower, ate.upper]])


def test_clusters_that_the_polynomial_fits_exactly_get_the_working_variance():
    y = (GRID >= 0) + np.random.default_rng(0).normal(size=ROW_COUNT)
    clustered, unclustered = (fit_arrays(GRID, y, bandwidth=0.12, cluster=c) for c in (GRID, None))
    assert clustered.jump.clusters_within == (3, 3)
    assert clustered.ate().std_error == pytest.approx(unclustered.ate().std_error, rel=0.25)


@pytest.mark.parametrize("bias_bandwidth", [0.4, 0.9])
def test_the_multipliers_reproduce_the_corrected_estimate(bias_bandwidth):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "y"]).assign(x=GRID)
    taken, weights = rng.random(ROW_COUNT) < 0.1 + 0.8 * (GRID >= 0), rng.uniform(1, 3, ROW_COUNT)
    options = {"treatment": taken, "fuzzy": True, "weights": weights, "bandwidth": 0.6}
    fit = bc.local_polynomial(
        data, "y", "x", covariates=["a", "b"], bias_bandwidth=bias_bandwidth, **options
    )
    form = fit.smoother.build_linear_form(fit.jump, fit.inputs.rows, np.arange(ROW_COUNT))
    assert fit.jump.estimate + form.multipliers @ form.response == pytest.approx(fit.jump.corrected)

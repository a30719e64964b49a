"""The causal forest's bias correction. Every fit has one shape, to share compiled programs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayescate as bc
from bayescate.data.regressors import Regressors
from bayescate.models.causal_forest import correction
from bayescate.models.causal_forest.covariates import WeightedEffects
from bayescate.models.causal_forest.remainder import estimate_squared_error
from bayescate.models.causal_forest.screening import select_basis
from bayescate.models.causal_forest.steps import find_steps
from bayescate.runtime import strategy

ROW_COUNT, COVARIATES = 2000, [f"x{index}" for index in range(6)]
EFFECTS = {
    "linear": lambda x: x["x0"] + 0.5 * x["x1"] - 0.5 * x["x2"],
    "curved": lambda x: np.sin(2 * x["x0"]) + 0.5 * x["x1"] ** 2,
    "product": lambda x: x["x0"] * x["x1"],
    "product of signs": lambda x: 2 * np.sign((x["x0"] - 0.2) * x["x1"]),
    "product of three": lambda x: x["x0"] * x["x1"] * x["x2"],
}


def simulate_trial(effect, seed, noise=1.0):
    """Both residuals have mean zero given the covariates, so the nuisance functions are known."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, len(COVARIATES))), columns=COVARIATES)
    frame = frame.assign(z=rng.integers(0, 2, ROW_COUNT), effect=effect(frame))
    return frame.assign(y=(frame["z"] - 0.5) * frame["effect"] + rng.normal(0, noise, ROW_COUNT))


def fit_forest(frame, **changes):
    options = {"num_trees": 200, "propensity": 0.5, "expected_outcome": 0.0} | changes
    return bc.causal_forest(frame, "y", "z", covariates=COVARIATES, **options)


def compute_rmse(effects, frame):
    return np.sqrt(np.mean((effects.estimate - frame["effect"]) ** 2))


def compute_coverage(effects, frame):
    return frame["effect"].between(effects.lower, effects.upper).mean()


def assert_correction_helps(frame, new_rows, **options):
    corrected, plain = (fit_forest(frame, bias_correction=k, **options) for k in (True, False))
    for rows, truth in [(None, frame), (new_rows, new_rows)]:
        effects = corrected.cate(rows)
        assert compute_rmse(effects, truth) < 0.75 * compute_rmse(plain.cate(rows), truth)
        assert compute_coverage(effects, truth) > 0.9
        assert effects.std_error.mean() < 0.5 * truth["effect"].std()


@pytest.mark.parametrize("name", EFFECTS)
def test_the_correction_lowers_the_error_and_its_intervals_cover(name):
    assert_correction_helps(*(simulate_trial(EFFECTS[name], seed) for seed in (0, 1)))


@pytest.mark.parametrize("has_instrument", [False, True])
def test_continuous_and_instrumented_treatments_are_corrected(has_instrument):
    frame, new_rows = (simulate_trial(EFFECTS["linear"], seed) for seed in (2, 3))
    hidden, noise = np.random.default_rng(4).normal(size=(2, ROW_COUNT))
    options, treatment = {"propensity": 0.0}, noise
    if has_instrument:
        options |= {"instrument": frame["z"], "expected_instrument": 0.5}
        treatment = (frame["z"] - 0.5) * (2 + (frame["x3"] > 0)) + 0.5 * hidden
    frame = frame.assign(z=treatment, y=frame["effect"] * treatment + hidden)
    assert_correction_helps(frame, new_rows, **options)


@pytest.mark.parametrize(
    "effect",
    [lambda x: 4.0 * (x["x0"] > 0), lambda x: 4.0 * (x["x0"] > 0.3) * (x["x1"] > -0.5)],
    ids=["step", "step within a subgroup"],
)
def test_a_step_is_resolved_within_a_bin(effect):
    frame = simulate_trial(effect, 5, noise=0.3)
    corrected, plain = (fit_forest(frame, bias_correction=k) for k in (True, False))
    assert compute_rmse(corrected.cate(), frame) < 0.6 * compute_rmse(plain.cate(), frame)


def test_steps_without_a_main_effect_are_located():
    frame = simulate_trial(lambda x: 2 * np.sign(x["x0"] * x["x1"]), 13)
    # The best product of two cubics has an error of 1.
    assert compute_rmse(fit_forest(frame).cate(), frame) < 0.4


def test_an_interaction_is_found_among_covariates_without_main_effects():
    rng = np.random.default_rng(14)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 60))).add_prefix("x")
    effect = 0.3 * frame.iloc[:, :30].sum(axis=1) + np.sin(2 * frame["x58"]) * np.sin(
        2 * frame["x59"]
    )
    score = effect.to_numpy() + rng.normal(size=ROW_COUNT)
    effects = WeightedEffects(np.ones(ROW_COUNT), score - score.mean(), 1.0)
    codings = Regressors.from_table(frame, frame, [], None, 64).schema.covariates
    basis = select_basis(codings, frame, effects, rng).basis
    names = [{basis.codings[index].name for index, _ in term} for term in basis.terms]
    assert {"x58", "x59"} in names


def test_weak_moderators_are_pooled():
    frames = (simulate_trial(lambda x: 0.12 * x[COVARIATES].sum(axis=1), k) for k in range(15, 23))
    squared_errors = [compute_rmse(fit_forest(frame).cate(), frame) ** 2 for frame in frames]
    # Least squares on the true terms, whose pseudo-outcomes have a variance of 4.
    assert np.mean(squared_errors) < 2 * 4 * (1 + len(COVARIATES)) / ROW_COUNT


def test_intervals_include_the_bias_of_the_nuisance_models():
    frame = simulate_trial(lambda x: 1.0, 23)
    frame["z"] = 1 * (frame["x0"] + np.random.default_rng(24).logistic(size=ROW_COUNT) > 0)
    frame["y"] += frame["x0"]
    arm_outcomes = dict.fromkeys((0, 1), frame["x0"])
    propensity = 0.5 + 0.1 * np.tanh(frame["x0"])
    options = {"covariates": COVARIATES, "propensity": propensity, "arm_outcomes": arm_outcomes}
    exact = bc.aipw(frame, "y", "z", **options).nuisances
    uncertain = replace(exact, mean_errors=np.ones((2, ROW_COUNT)))
    narrow, wide = (
        fit_forest(frame, propensity=None, expected_outcome=None, nuisances=nuisances)
        for nuisances in (exact, uncertain)
    )
    bias = wide.inference.compute_bias("overlap", 1).mean()
    assert bias > 0.1
    for rows in (None, frame):
        added_variance = wide.cate(rows).std_error ** 2 - narrow.cate(rows).std_error ** 2
        np.testing.assert_allclose(added_variance, bias**2)


def test_the_forest_is_used_where_the_basis_cannot_express_the_effect():
    frame = simulate_trial(lambda x: 4.0 * (x[COVARIATES[:3]] > -0.5).all(axis=1), 6)
    corrected, plain = (fit_forest(frame, bias_correction=k).cate() for k in (True, False))
    assert compute_rmse(corrected, frame) < 1.05 * compute_rmse(plain, frame)
    assert compute_coverage(corrected, frame) > 0.85


def test_held_out_effects_are_uncorrelated_with_their_own_noise():
    statistics = []
    for seed in range(8):
        fit = fit_forest(simulate_trial(lambda x: 1.0, seed), seed=seed)
        statistics.append(np.corrcoef(fit.cate().estimate, fit.scores())[0, 1] * ROW_COUNT**0.5)
    assert abs(np.mean(statistics)) < 1.5


def test_copies_within_clusters_do_not_look_like_heterogeneity():
    frame = simulate_trial(lambda x: 1.0, 7).iloc[np.arange(ROW_COUNT) // 5].reset_index()
    clustered = fit_forest(frame, cluster="index").cate()
    naive = fit_forest(frame, cluster=np.arange(ROW_COUNT)).cate()
    assert clustered.estimate.std() < 0.5 * naive.estimate.std()
    assert compute_coverage(clustered, frame) > 0.9


@pytest.mark.parametrize("outcome_range", [1, 100])
def test_effects_on_a_binary_outcome_stay_within_its_range(outcome_range):
    frame = simulate_trial(lambda x: np.tanh(2 * x["x0"] + x["x1"]), 8)
    probability = 0.5 + (frame["z"] - 0.5) * frame["effect"]
    frame["y"] = outcome_range * (np.random.default_rng(9).random(ROW_COUNT) < probability)
    fit = fit_forest(frame, expected_outcome=outcome_range / 2)
    for effects in (fit.cate(), fit.cate(3 * frame)):
        table = effects.to_frame()[["lower", "estimate", "upper"]]
        assert table.abs().max(axis=None) == outcome_range
        assert (np.diff(table) >= 0).all()


def test_a_corrected_fit_is_saved_with_its_correction(tmp_path):
    frame = simulate_trial(lambda x: x["x1"] + 3 * (x["x0"] > 0), 10)
    fit = fit_forest(frame)
    fit.save(tmp_path / "fit")
    loaded = bc.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.cate(frame).to_frame(), fit.cate(frame).to_frame())


def test_steps_are_located_and_a_trend_has_none():
    rng = np.random.default_rng(11)
    values, weight = rng.random(5000), np.ones(5000)
    trend = 3 * values**2 + rng.normal(0, 0.5, 5000)
    assert not find_steps(values, weight, trend, 1.0)
    steps = find_steps(values, weight, trend + 3 * (values > 0.3) - 2 * (values > 0.8), 1.0)
    np.testing.assert_allclose(sorted(map(np.median, steps)), [0.3, 0.8], atol=0.002)


def test_threads_do_not_change_the_correction(monkeypatch):
    frame, effects = simulate_trial(EFFECTS["curved"], 0), []
    monkeypatch.setattr(correction, "_CHUNK_ROWS", 300)
    for count in (1, 3):
        monkeypatch.setattr(strategy, "get_numpy_thread_count", lambda _, count=count: count)
        effects.append(fit_forest(frame).cate().to_frame())
    pd.testing.assert_frame_equal(*effects, check_exact=True)


def test_a_steep_transition_is_one_step_with_its_shape():
    rng = np.random.default_rng(13)
    values, weight = rng.random(5000), np.ones(5000)
    transition = stats.norm.cdf(values, 0.4, 0.05)
    (step,) = find_steps(values, weight, 4 * transition + rng.normal(0, 0.5, 5000), 1.0)
    # A discontinuity at the centre has a maximum error of one half.
    np.testing.assert_allclose(step.searchsorted(values) / len(step), transition, atol=0.1)


@pytest.mark.parametrize("amplitude", [0.0, 1.0])
def test_neighbours_residuals_measure_the_squared_error(amplitude):
    rng = np.random.default_rng(12)
    points, weight = rng.random((5000, 2)), rng.uniform(0.5, 1.5, 5000)
    error = amplitude * np.sin(2 * np.pi * points.sum(axis=1))
    score = weight * (error + rng.normal(size=5000))
    irrelevant = rng.random((5000, 2))
    for coordinates, held_out in [(points, irrelevant[:, 0]), (irrelevant, points.sum(axis=1))]:
        estimate = estimate_squared_error(coordinates, held_out, weight, score, None, rng)
        assert estimate == pytest.approx(np.mean(error**2), abs=0.06)

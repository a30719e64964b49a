"""Covariates with many levels, or nested in the clusters, against a fixed-effects regression."""

import numpy as np
import pandas as pd
import pytest
from every_estimator import ignore_fit_warnings
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import bayescate as bc
from bayescate.models.doubly_robust.fixed_effects import FixedEffects

HOST_MODELS = {"outcome_model": LinearRegression(), "propensity_model": LogisticRegression()}


def simulate_schools(seed, school_count, row_count=1000, year_count=1):
    """The effect is 1. Quality drives x, the treatment and the outcome."""
    rng = np.random.default_rng(seed)
    school, year = (rng.integers(count, size=row_count) for count in (school_count, year_count))
    quality = rng.normal(size=school_count)[school] + rng.normal(size=year_count)[year] / 2
    x = quality + rng.normal(size=row_count)
    z = rng.binomial(1, expit(0.7 * (quality - quality.mean()) + 0.3 * (x - quality)))
    labels = {"school": school.astype(str).astype(object) + "s", "year": pd.Categorical(year)}
    return pd.DataFrame({"x": x, **labels, "z": z, "y": x + quality + z + rng.normal(size=len(x))})


def fit_fixed_effects(frame, treatment="z"):
    columns = pd.get_dummies(frame[[treatment, "x", "school", "year"]], dtype=float)
    return np.linalg.lstsq(columns, frame["y"])[0][0]


def fit_schools(estimator, frame, treatment="z", **options):
    return estimator(frame, "y", treatment, covariates=["x", "school", "year"], **options)


@ignore_fit_warnings
@pytest.mark.parametrize(
    ("school_count", "year_count", "cluster"), [(15, 1, "school"), (150, 1, None), (50, 25, None)]
)
def test_the_average_is_that_of_a_fixed_effects_regression(school_count, year_count, cluster):
    frames = [simulate_schools(seed, school_count, year_count=year_count) for seed in range(12)]
    effects = [fit_schools(bc.aipw, f, cluster=cluster, **HOST_MODELS).ate() for f in frames]
    differences = [e.estimate - fit_fixed_effects(f) for e, f in zip(effects, frames, strict=True)]
    # Without the school, the bias is over 0.3, and a standard error is about 0.08.
    assert abs(np.mean(differences)) < 0.04
    assert np.mean([effect.std_error for effect in effects]) < 0.13


@ignore_fit_warnings
def test_a_cluster_randomised_trial_keeps_its_effect():
    frame = simulate_schools(0, 200, 4000)
    assigned = pd.factorize(frame["school"])[0] % 2
    frame = frame.assign(y=frame["y"] - frame["z"] + assigned, z=assigned)
    fit = fit_schools(bc.aipw, frame, cluster="school", **HOST_MODELS)
    assert fit.ate().estimate == pytest.approx(1, abs=0.3)


@pytest.mark.slow
@ignore_fit_warnings
@pytest.mark.parametrize("name", ["aipw", "s_learner", "t_learner", "dr_learner"])
def test_the_default_models_adjust_for_a_covariate_nested_in_the_clusters(name):
    frames = [simulate_schools(seed, 50) for seed in range(4)]
    fits = [fit_schools(getattr(bc, name), frame, cluster="school") for frame in frames]
    expected = np.mean([fit_fixed_effects(frame) for frame in frames])
    assert np.mean([f.cate().estimate.mean() for f in fits]) == pytest.approx(expected, abs=0.1)


@ignore_fit_warnings
def test_single_row_levels_add_no_precision():
    frame, std_errors = simulate_schools(0, 30, 360), []
    singletons = simulate_schools(1, 100_000, 240).assign(school=[f"t{k}" for k in range(240)])
    for data in frame, pd.concat([frame, singletons], ignore_index=True):
        std_errors.append(fit_schools(bc.aipw, data, **HOST_MODELS).ate().std_error)
    assert std_errors[1] == pytest.approx(std_errors[0], rel=0.25)


@ignore_fit_warnings
def test_matched_pairs_give_the_mean_difference():
    rng, pair, z = np.random.default_rng(0), np.arange(400) // 2, np.arange(400) % 2
    y = 2 * rng.normal(size=200)[pair] + z + rng.normal(size=400)
    frame, differences = pd.DataFrame({"pair": pd.Categorical(pair)}), y[1::2] - y[::2]
    effect = bc.aipw(frame, y, z, propensity=0.5, outcome_model=LinearRegression()).ate()
    assert effect.estimate == pytest.approx(differences.mean())
    assert effect.std_error == pytest.approx(stats.sem(differences), rel=0.03)


@pytest.mark.parametrize("set_sizes", [[2], [2, 3, 5]])
def test_matched_sets_give_unbiased_slopes(set_sizes):
    rng, sizes = np.random.default_rng(0), np.resize(set_sizes, 300)
    group = np.repeat(np.arange(300), sizes)
    z, quality = 1 * (np.diff(group, prepend=-1) > 0), (3 * rng.normal(size=300) - sizes)[group]
    x = quality / 2 + 0.6 * z + rng.normal(size=len(z))
    frame = pd.DataFrame({"x": x, "w": rng.normal(size=300)[group], "set": pd.Categorical(group)})
    y = x + quality + z * (1 + frame["w"].to_numpy()) + rng.normal(size=len(z)) / 4
    slopes = bc.aipw(frame, y, z, **HOST_MODELS).projection("w").estimate
    # An offset from the other rows of each pair would make the slope about 1.9.
    assert slopes.tolist() == pytest.approx([1, 1], abs=0.15)


@ignore_fit_warnings
@pytest.mark.parametrize("sizes", [[20] * 30, [310] + [10] * 29], ids=["equal", "unequal"])
def test_single_row_levels_leave_no_confounding(sizes):
    rng, level = np.random.default_rng(0), np.repeat(np.arange(430), sizes + [1] * 400)
    quality = rng.normal(size=430)[level]
    z, frame = rng.binomial(1, expit(2 * quality)), pd.DataFrame({"level": pd.Categorical(level)})
    y = quality + z + rng.normal(size=1000)
    # A shift of the treated singletons may be their levels' effects. In full, it would add 0.4.
    before, after = (
        bc.aipw(frame, y + shift * z * (level >= 30), z, **HOST_MODELS).ate().estimate
        for shift in (0, 1)
    )
    assert after == pytest.approx(before, abs=0.025)


@ignore_fit_warnings
def test_all_targets_share_one_outcome_offset(monkeypatch):
    calls, estimate_offset = [], FixedEffects._estimate_offset
    monkeypatch.setattr(
        FixedEffects, "_estimate_offset", lambda *args: calls.append(1) or estimate_offset(*args)
    )
    fit_schools(bc.s_learner.prepare, simulate_schools(0, 150))
    assert len(calls) == 1

"""The meta-learners' out-of-fold effects, their range, and their intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from reference import simulate_survey
from scipy.special import expit
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

import bayescate as bc

LEARNERS = [bc.s_learner, bc.t_learner, bc.x_learner, bc.r_learner, bc.dr_learner]
KNOWN_NUISANCES = {"propensity": 0.5, "arm_outcomes": {0: 0.0, 1: 0.0}}


def simulate_experiment(seed, compute_effect, row_count=500, column_count=5):
    """Return the covariates, outcome and treatment, and the true effects."""
    generator = np.random.default_rng(seed)
    x = pd.DataFrame(generator.normal(size=(row_count, column_count))).add_prefix("x")
    z, effect = generator.integers(2, size=row_count), compute_effect(x).rename(None)
    return (x, (z - 0.5) * effect + generator.normal(size=row_count), z), effect


def compute_coverage(effect, truth):
    return np.mean((effect.lower <= truth) & (truth <= effect.upper))


@pytest.mark.parametrize("learner", [bc.s_learner, bc.t_learner])
def test_fitted_rows_are_predicted_by_the_model_of_the_other_folds(learner):
    (x, y, _), _ = simulate_experiment(0, lambda x: x["x0"], 300, 2)
    z, fold = np.arange(300) % 3, np.arange(300) // 75
    # The treatment's indicators and their interactions saturate the S-learner.
    model = make_pipeline(PolynomialFeatures(interaction_only=True), LinearRegression())
    fit = learner(
        x[["x0"]],
        y,
        z,
        control=0,
        propensity=dict.fromkeys(range(3), 1 / 3),
        outcome_model=model,
        folds=fold,
    )
    for k in range(4):
        masks = ((fold != k) & (z == arm) for arm in range(3))
        means = [np.polyval(np.polyfit(x["x0"][m], y[m], 1), x["x0"][fold == k]) for m in masks]
        np.testing.assert_allclose(fit.held_out[:, fold == k], means[1:] - means[0], atol=1e-8)


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_model_that_memorises_its_rows_does_not_report_their_noise(learner):
    data, _ = simulate_experiment(0, lambda x: 0 * x["x0"], 2000)
    fit = learner(*data, **KNOWN_NUISANCES, effect_model=DecisionTreeRegressor())
    # Under independence, the correlation's standard deviation is 0.022.
    assert fit.cate(data[0]).estimate.corr(fit.scores()) > 0.1
    assert abs(fit.cate().estimate.corr(fit.scores())) < 0.1
    with pytest.raises(bc.InputError, match="in-sample CATEs"):
        fit.gate(fit.cate(data[0]).estimate > 0)


@pytest.mark.parametrize(
    ("learner", "model"), [(bc.dr_learner, DummyRegressor()), (bc.s_learner, LinearRegression())]
)
def test_a_constant_model_does_not_rank_the_folds(learner, model):
    data, _ = simulate_experiment(0, lambda x: 1 + 0 * x["x0"])
    fit = learner(*data, **KNOWN_NUISANCES, effect_model=model)
    assert np.ptp(fit.held_out) > 0.01
    assert fit.cate().estimate.nunique() == 1
    np.testing.assert_allclose(fit.cate().to_frame(), fit.cate(data[0]).to_frame())


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_contrast_of_groups_from_the_fits_own_effects_keeps_its_size(is_clustered):
    is_rejected = []
    for seed in range(120):
        (x, y, z), _ = simulate_experiment(seed, lambda x: 0.3 + 0 * x["x0"], 200, 8)
        options = KNOWN_NUISANCES | {"effect_model": Ridge(), "folds": 3}
        if is_clustered:
            x, y, z = x.loc[x.index.repeat(2)], y.repeat(2).to_numpy(), z.repeat(2)
            options["cluster"] = x.index.to_numpy()
        fit = bc.dr_learner(x, y, z, **options, seed=seed)
        estimate = fit.cate().estimate
        contrast = fit.gate(estimate > estimate.median()).contrast(True, False)
        is_rejected.append(contrast.p_value < 0.05)
    assert np.mean(is_rejected) < 0.08


def test_only_groups_from_the_fits_own_effects_are_widened_or_rejected():
    (x, y, z), _ = simulate_experiment(0, lambda x: 3.0 * (x["x0"] > 0))
    x["x0"] = x["x0"] > 0
    options = KNOWN_NUISANCES | {"effect_model": Ridge()}
    fit, plain = bc.r_learner(x, y, z, **options), bc.aipw(x, y, z, **KNOWN_NUISANCES)
    estimate = fit.cate().estimate
    is_high = (estimate > estimate.quantile(0.8)).to_numpy()
    for by, bins, ratio in [
        (estimate, 3, 2),
        (is_high, None, 2),
        ([is_high, x["x1"] > 0], None, 2),
        (x["x0"].to_numpy(), None, 1),
        (x["x1"].to_numpy() > 0, None, 1),
    ]:
        variances = (each.gate(by, bins=bins).std_error ** 2 for each in (fit, plain))
        np.testing.assert_allclose(np.divide(*variances), ratio)
    for estimate_along in (
        lambda each, values: each.projection(values.to_frame("values")),
        lambda each, values: each.curve(values, knots=0),
    ):
        for values, ratio in (estimate, 2), (np.exp(-estimate), 2), (x["x1"].rename("other"), 1):
            actual, expected = (estimate_along(each, values) for each in (fit, plain))
            widths = (each.upper - each.estimate for each in (actual, expected))
            np.testing.assert_allclose(np.divide(*widths) ** 2, ratio)
    x_fit = bc.x_learner(x, y, z, **options)
    with pytest.raises(bc.InputError, match="trained on every fold"):
        x_fit.projection(x_fit.cate().estimate)
    with pytest.raises(bc.InputError, match="trained on every fold"):
        x_fit.gate(x_fit.cate().estimate, bins=2)


def test_a_subgroup_tree_splits_only_where_the_scores_differ():
    def count_leaves(seed, step):
        data, _ = simulate_experiment(seed, lambda x: step * (x["x0"] > 0))
        fit = bc.dr_learner(*data, **KNOWN_NUISANCES, effect_model=Ridge())
        return len(fit.subgroup_tree().to_frame())

    assert np.mean([count_leaves(seed, 0.0) > 1 for seed in range(30)]) < 0.15
    assert count_leaves(0, 2.0) == 2


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("unit", [1, 100])
def test_effects_and_limits_stay_within_the_outcomes_range(learner, unit):
    (x, _, z), _ = simulate_experiment(0, lambda x: x["x0"])
    y = unit * (np.random.default_rng(1).random(500) < expit(6 * (2 * z - 1) * x["x0"].array))
    model = make_pipeline(PolynomialFeatures(interaction_only=True), LinearRegression())
    fit = learner(x, y, z, **KNOWN_NUISANCES, effect_model=model)
    assert np.abs(fit.effects[0](x)).max() > unit
    for rows in (None, 2 * x):
        table = fit.cate(rows).to_frame()
        assert table[["estimate", "lower", "upper"]].abs().max(axis=None) == unit
        assert table["estimate"].between(table["lower"], table["upper"]).all()


@pytest.mark.parametrize("learner", [bc.r_learner, bc.dr_learner])
def test_a_linear_final_model_gets_the_sandwich_interval(learner):
    (x, y, z), _ = simulate_experiment(0, lambda x: x["x0"])
    weight, propensity = np.exp(x["x1"] / 2), expit(x["x2"] / 2)
    options = KNOWN_NUISANCES | {"propensity": propensity, "effect_model": LinearRegression()}
    fit = learner(x.assign(copy=x["x0"]), y, z, **options, weights=weight)
    target = fit.scores()
    if learner is bc.r_learner:
        target, weight = y / (z - propensity), weight * (z - propensity) ** 2
    root, basis = np.sqrt(weight.to_numpy()), sm.add_constant(x).to_numpy()
    reference = sm.OLS(root * target, root[:, None] * basis).fit(cov_type="HC2")
    effect = fit.cate(x.assign(copy=x["x0"]))
    np.testing.assert_allclose(effect.std_error, reference.get_prediction(basis).se_mean)
    assert "best linear predictor" in effect.interval


@pytest.mark.parametrize(
    ("model", "compute_effect"),
    [
        (Ridge(), lambda x: x["x0"] ** 2),
        (Ridge(), lambda x: x["x1"] * x["x2"]),
        (DummyRegressor(), lambda x: np.sign(x["x0"]) + x["x1"] / 2),
        (DecisionTreeRegressor(min_samples_leaf=50), lambda x: x["x0"]),
    ],
    ids=["curvature", "interaction", "underfitted", "overfitted"],
)
def test_intervals_cover_whether_the_error_is_bias_or_variance(model, compute_effect):
    coverages, ratios = [], []
    for seed in range(8):
        data, truth = simulate_experiment(seed, compute_effect, 1000)
        (new, *_), new_truth = simulate_experiment(100 + seed, compute_effect)
        fit = bc.r_learner(*data, **KNOWN_NUISANCES, effect_model=model)
        for effect, expected in ((fit.cate(), truth), (fit.cate(new), new_truth)):
            coverages.append(compute_coverage(effect, expected))
            ratios.append(np.mean(effect.std_error**2) / np.mean((effect.estimate - expected) ** 2))
    assert np.mean(coverages) > 0.9
    assert np.sqrt(np.mean(ratios)) < 1.6


def test_intervals_widen_for_many_weak_moderators_and_not_for_one_strong_one():
    def compute_mean_figures(compute_effect):
        figures = []
        for seed in range(12):
            data, truth = simulate_experiment(seed, compute_effect, 1000, 10)
            fit = bc.r_learner(*data, **KNOWN_NUISANCES, effect_model=Lasso(0.1))
            wide, narrow = fit.cate(), replace(fit, dense_variance_factor=0.0).cate()
            figures.append(
                [compute_coverage(wide, truth), (wide.std_error / narrow.std_error).mean()]
            )
        return np.mean(figures, axis=0)

    coverage, widening = compute_mean_figures(lambda x: 0.12 * x.sum(axis=1))
    assert coverage > 0.92 and widening > 1.1
    assert compute_mean_figures(lambda x: x["x0"])[1] < 1.05


@pytest.mark.parametrize("learner", LEARNERS)
def test_the_default_models_intervals_cover_and_exclude_zero(learner):
    data, new = simulate_survey(1000), simulate_survey(300, seed=1)
    fit = learner(data, "y", "z", covariates=["age", "income", "region", "owner", "score"])
    for effect, rows in ((fit.cate(), data), (fit.cate(new), new)):
        assert compute_coverage(effect, 1 + 2 * rows["owner"]) > 0.9
        assert np.mean(effect.lower > 0) > 0.9


def test_intervals_ignore_transforms_labels_and_column_order():
    (x, y, z), _ = simulate_experiment(0, lambda x: x["x0"] + (x["x1"] > 0))
    x["x1"] = pd.cut(x["x1"], [-9, -1, 0, 1, 9], labels=list("abcd")).astype(str)
    changed = x.assign(x0=np.exp(3 * x["x0"]), x1=x["x1"].replace("a", "z")).iloc[:, ::-1]
    options = KNOWN_NUISANCES | {"effect_model": DummyRegressor()}
    first, second = (bc.dr_learner(each, y, z, **options).cate() for each in (x, changed))
    assert np.ptp(first.std_error) > 0.5
    np.testing.assert_allclose(first.std_error, second.std_error)


def test_repeating_rows_within_clusters_does_not_narrow_the_intervals():
    (x, y, z), _ = simulate_experiment(0, lambda x: 0 * x["x0"])
    options, rows = KNOWN_NUISANCES | {"effect_model": Ridge()}, np.arange(500).repeat(4)
    single = bc.dr_learner(x, y, z, **options)
    repeated = bc.dr_learner(x.loc[rows], y[rows].to_numpy(), z[rows], **options, cluster=rows)
    ratio = repeated.cate(x).std_error.mean() / single.cate(x).std_error.mean()
    assert ratio == pytest.approx(1, abs=0.1)

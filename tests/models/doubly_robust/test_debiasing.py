"""The correction of an outcome model that omits many weak confounders."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayescate as bc
from bayescate.data.regressors import Regressors
from bayescate.learners import Design
from bayescate.models.doubly_robust.debiasing import ResidualSmoother
from bayescate.models.regressions import RegressionOutput
from bayescate.models.regressions.built_in import LearnerRegressor


def build_smoother(x, weight=None, cluster=None):
    frame = pd.DataFrame(x)
    design = Design(np.ones(len(frame)) if weight is None else weight, cluster)
    return ResidualSmoother.from_regressors(Regressors.from_table(frame, frame, None), design)


@pytest.fixture
def underfit_default_model(monkeypatch):
    """Replace the default model with least squares on two columns, which compiles nothing."""

    def fit_batch(regressor, requests):
        ((_, target, split, *_),) = requests
        columns = np.column_stack([np.ones_like(target.values), regressor.columns[:, :2]])
        masks = [(target.weight > 0) & (split.fold != k) for k in range(split.num_folds)]
        slopes = [np.linalg.lstsq(columns[mask], target.values[mask])[0] for mask in masks]
        by_fold = slopes @ columns.T
        return [RegressionOutput(np.choose(split.fold, by_fold), None, 4 * by_fold.var(axis=0))]

    monkeypatch.setattr(LearnerRegressor, "fit_batch", fit_batch)


@pytest.mark.parametrize("column_count", [40, 150])
@pytest.mark.parametrize("cluster_size", [1, 4, 64])
def test_the_smoother_excludes_a_rows_cluster_and_has_unit_gain(column_count, cluster_size):
    rng = np.random.default_rng(0)
    x, cluster = rng.binomial(1, 0.5, (128, column_count)), rng.permutation(128) // cluster_size
    weight = rng.uniform(0.9, 1.1, 128)
    smoother = build_smoother(x, weight, cluster if cluster_size > 1 else None)
    matrix = np.transpose([smoother.smooth_values(unit) for unit in np.eye(128)])
    np.testing.assert_allclose(matrix[cluster == cluster[:, None]], 0, atol=1e-12)
    signals = (x - np.average(x, 0, weight)) / x.std(axis=0)
    gain = np.sum(weight @ (signals * (matrix @ signals))) / np.sum(weight @ signals**2)
    assert gain == pytest.approx(1, abs=0.02)
    assert smoother.noise_variance == pytest.approx(np.sum(matrix**2) / 128**2, rel=0.02)


def test_few_columns_or_one_factors_indicators_get_no_smoother():
    assert build_smoother(np.random.default_rng(0).normal(size=(400, 40))) is None
    assert build_smoother({"school": pd.Categorical(np.arange(400) % 100)}) is None


@pytest.mark.usefixtures("underfit_default_model")
def test_many_weak_confounders_do_not_bias_the_average():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, 100))
    risk = x.sum(axis=1) / 6
    z = rng.binomial(1, expit(risk))
    y = risk + z + rng.normal(size=2000) / 2
    assert y[z == 1].mean() - y[z == 0].mean() > 1.6
    ate = bc.aipw(x, y, z).ate()
    assert abs(ate.estimate - 1) < 0.2
    assert ate.std_error < 0.1


@pytest.mark.usefixtures("underfit_default_model")
def test_many_weak_confounders_do_not_bias_a_continuous_treatments_slope():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, 100))
    risk = x.sum(axis=1) / 6
    treatment = risk / 2 + rng.normal(size=2000)
    y = risk + 3 * treatment + rng.normal(size=2000) / 2
    means = bc.causal_forest.prepare(x, y, treatment).problem.centring.run()[0]
    residuals = [y, treatment] - means[:, :2000]
    assert np.polyfit(treatment, y, 1)[0] > 3.3
    assert np.polyfit(*residuals[::-1], 1)[0] == pytest.approx(3, abs=0.05)


def test_the_traced_correction_equals_numpys():
    rng = np.random.default_rng(0)
    smoother = build_smoother(rng.normal(size=(128, 40)), cluster=np.arange(128) // 2)
    arguments = smoother, rng.normal(size=(3, 128)), np.full(128, 0.1)
    compute = ResidualSmoother.compute_slope_correction
    for actual, expected in zip(jax.jit(compute)(*arguments), compute(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)

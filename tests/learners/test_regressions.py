"""The cross-validated regressions, as functions of arrays."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn import linear_model

import bayescate as bc
from bayescate import learners
from bayescate.data.regressors import Regressors
from bayescate.learners.linear import RIDGE_PATH
from bayescate.learners.smoother import fit_kernel_correction
from bayescate.trees import Stream

ROW_COUNT, FOLD_COUNT = 384, 4
KEY = jax.random.key(0)


@jax.jit
def fit_compiled(learner, task):
    return learner.fit(KEY, task)


def fit_learner(learner, task):
    with jax.enable_x64():
        return jax.device_get(fit_compiled(learner, task))


@pytest.fixture(scope="module", params=[False, True], ids=["squared", "logistic"])
def task(request):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 6)) + rng.normal(size=(ROW_COUNT, 1)) / 2
    linear_predictor = 0.5 + x[:, :3] @ [1, -0.7, 0.3]
    target = (
        1.0 * (rng.random(ROW_COUNT) < expit(linear_predictor))
        if request.param
        else linear_predictor + rng.normal(size=ROW_COUNT)
    )
    weight = rng.uniform(0.5, 2, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.9)
    return learners.Task(
        Regressors.from_table(x, pd.DataFrame(x), None).features,
        x,
        np.ones(6),
        np.tile(np.arange(6), (2, 1)),
        target,
        weight,
        np.arange(ROW_COUNT) % FOLD_COUNT,
        np.bool_(request.param),
        FOLD_COUNT,
    )


def fit_reference(task, kind, penalty, row_mask):
    """Return scikit-learn's linear predictor for every row, with the same penalty scaling."""
    weight = task.weight * row_mask / (task.weight @ row_mask)
    if task.is_binary:
        model = linear_model.LogisticRegression(
            C=1 / penalty, l1_ratio=kind == "lasso", solver="saga", tol=1e-10, max_iter=10**5
        )
    elif kind == "lasso":
        model = linear_model.Lasso(penalty, tol=1e-12)
    else:
        model = linear_model.Ridge(penalty)
    model.fit(task.columns, task.target, weight)
    return np.ravel(model.intercept_) + task.columns @ np.ravel(model.coef_)


def assert_fits_match(task, fitted, fit_rows, tolerance):
    full_prediction = fitted.intercept + task.columns @ fitted.slopes
    for held_out_fold, linear_predictor in enumerate([full_prediction, *fitted.by_fold], -1):
        np.testing.assert_allclose(
            linear_predictor, fit_rows(task.fold != held_out_fold), atol=tolerance
        )


@pytest.mark.parametrize("kind", ["lasso", "ridge"])
@pytest.mark.unoptimized
def test_penalised_fits_match_scikit_learn_in_every_fold(task, kind, backend):
    fitted = fit_learner({"lasso": learners.Lasso, "ridge": learners.Ridge}[kind](0.03), task)
    assert_fits_match(
        task, fitted, lambda row_mask: fit_reference(task, kind, 0.03, row_mask), 5e-4
    )
    assert (np.count_nonzero(fitted.slopes) < 6) == (kind == "lasso")


@pytest.mark.unoptimized
def test_unpenalised_fits_match_statsmodels_and_drop_a_duplicate_column(task, backend):
    columns = np.c_[task.columns[:, :5], task.columns[:, 0]]
    family = sm.families.Binomial() if task.is_binary else None
    design = sm.add_constant(columns[:, :5])

    def fit_rows(row_mask):
        model = sm.GLM(task.target, design, family, freq_weights=task.weight * row_mask)
        return design @ model.fit().params

    task = replace(task, columns=columns)
    assert_fits_match(task, fit_learner(learners.Unpenalised(), task), fit_rows, 1e-5)


@pytest.mark.unoptimized
def test_cross_validation_selects_the_penalty_with_the_minimum_held_out_loss(task):
    def compute_loss(fitted):
        with jax.enable_x64():
            return float(task.compute_loss(task.select_held_out(fitted.by_fold)) @ task.weight)

    losses = [
        compute_loss(fit_learner(learners.Ridge(float(penalty)), task)) for penalty in RIDGE_PATH
    ]
    assert 0 < np.argmin(losses) < len(losses) - 1
    differences = np.abs(np.subtract(losses, compute_loss(fit_learner(learners.Ridge(), task))))
    assert differences.min() < 1e-3
    # A logistic path is compared on a quadratic expansion, so an adjacent penalty may be selected.
    assert abs(differences.argmin() - np.argmin(losses)) <= task.is_binary


def test_boosting_stops_early_and_does_not_leak_the_held_out_fold(task, backend):
    learner = learners.Boosting()
    fitted = fit_learner(learner, task)
    assert (
        3
        < fitted.trees.value.any(axis=(1, 2, 3)).sum()
        < learner.rounds - learner.early_stopping_rounds
    )

    # All three rounds lower the loss, so the change can propagate only through the trees.
    learner, in_fold = learners.Boosting(rounds=3), task.fold == 0
    flipped = in_fold & (np.arange(ROW_COUNT) < 40)
    changed = replace(
        task, target=np.where(flipped | (task.weight == 0), 1 - task.target, task.target)
    )
    before, after = fit_learner(learner, task).by_fold, fit_learner(learner, changed).by_fold
    np.testing.assert_allclose(before[0], after[0], atol=1e-6)
    assert np.abs(before[1] - after[1]).max() > 0.01


def test_boosting_stops_each_batch_member_independently(task, switch_backend):
    # The loss often decreases again after one increase, which a stopped member must ignore.
    learner = learners.Boosting(learning_rate=0.05, early_stopping_rounds=1, rounds=100)
    rng = np.random.default_rng(0)
    shuffled = [rng.permutation(task.target) for _ in range(5)]
    targets = [np.where(rng.random(ROW_COUNT) < 0.5, task.target, member) for member in shuffled]
    tasks = [replace(task, target=target) for target in (task.target, *targets)]
    expected = [fit_learner(learner, member) for member in tasks]
    assert len({member.trees.value.any(axis=(1, 2, 3)).sum() for member in expected}) > 1
    switch_backend("gpu")
    with jax.enable_x64():
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *tasks)
        by_fold = np.asarray(jax.vmap(fit_compiled, (None, 0))(learner, stacked).by_fold)
    np.testing.assert_allclose(by_fold, [member.by_fold for member in expected], atol=1e-4)


@pytest.mark.slow
def test_the_default_learner_works_under_vmap(task):
    targets = np.stack([task.target, np.random.default_rng(1).permutation(task.target)])
    with jax.enable_x64():
        held_out = np.asarray(predict_batched(task, targets))
    signal, noise = (
        1 - np.mean((t - h) ** 2) / t.var() for t, h in zip(targets, held_out, strict=True)
    )
    assert signal > 0.15
    assert abs(noise) < 0.03


@jax.jit
def predict_batched(task, targets):
    def predict_held_out(target):
        member_task = replace(task, target=target)
        return learners.Automatic().fit(KEY, member_task).predict_held_out(member_task)

    return jax.vmap(predict_held_out)(targets)


def test_the_smoother_is_as_accurate_in_float32_on_the_gpu_backend(switch_backend):
    """With many rows and little noise, the best penalty is small relative to the Gram matrix."""
    rng, num_rows = np.random.default_rng(0), 65_536
    x = rng.normal(size=(num_rows, 3))
    mean = np.sin(2 * x[:, 0]) + x[:, 0] / 2 + np.tanh(x[:, 1] + x[:, 2])
    target, parents = mean + rng.normal(0, 0.02, num_rows), np.tile(np.arange(3), (2, 1))
    fold = np.arange(num_rows) % FOLD_COUNT
    task = learners.Task(
        None, x, np.ones(3), parents, target, np.ones(num_rows), fold, False, FOLD_COUNT
    )

    @jax.jit
    def predict_held_out(task):
        linear_predictor, intercept, slopes = (
            part[1:] for part in learners.AdaptiveLasso().fit_folds(task)[:3]
        )
        return task.select_held_out(
            fit_kernel_correction(
                Stream.from_key(KEY), task, linear_predictor, intercept, slopes, 86
            )[1]
        )

    with jax.enable_x64():
        expected = np.std(np.asarray(predict_held_out(task)) - mean)
    switch_backend("gpu")
    assert np.std(np.asarray(predict_held_out(task)) - mean) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", ["Automatic", "Ridge"])
def test_vmap_makes_no_batched_lapack_call_on_a_cpu(task, name, switch_backend):
    """Batched LAPACK calls from several threads can deadlock."""
    switch_backend("gpu")
    tasks = jax.tree.map(lambda array: np.stack([array, array]), task)
    with jax.enable_x64():
        traced = jax.jit(jax.vmap(partial(getattr(learners, name)().fit, KEY))).trace(tasks)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    shapes = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]+)xf\d+>", text)
    assert {shape.count("x") for shape in shapes} == {1}


@pytest.mark.parametrize("centre_count", [0, 129, 2.5])
def test_an_invalid_centre_count_is_rejected(centre_count):
    with pytest.raises(bc.InputError, match="centre_count"):
        learners.Automatic(centre_count=centre_count)


def test_float32_tracing_is_rejected(task):
    with pytest.raises(bc.InputError, match="enable_x64"):
        fit_compiled(learners.Unpenalised(), task)

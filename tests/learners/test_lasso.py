from functools import partial

import jax
import numpy as np
import pytest
from sklearn.linear_model import Lasso, LassoCV
from sklearn.model_selection import PredefinedSplit

from bayescate.backend import get_backend, use_backend
from bayescate.learners import lasso_path
from bayescate.learners.lasso import solve_path
from bayescate.learners.moments import Moments, compute_fold_products, compute_fold_weights

pytestmark = pytest.mark.unoptimized

ROW_COUNT, FOLD_COUNT = 120, 4
fit_path = jax.jit(lambda *arrays: lasso_path(*arrays, num_folds=FOLD_COUNT, num_penalties=20))


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    features = 3 + rng.normal(size=(ROW_COUNT, 12)) + rng.normal(size=(ROW_COUNT, 1))
    features[:, -1] = 7
    outcome = 10 + features[:, :3] @ [2, -1, 0.3] + rng.normal(size=ROW_COUNT)
    weight, fold = rng.uniform(0.5, 2, ROW_COUNT), np.arange(ROW_COUNT) % FOLD_COUNT
    weight[:8], outcome[:8] = 0, 1e6
    return features, outcome, weight, fold, rng.uniform(0.5, 2, 12)


def test_the_path_and_its_held_out_losses_match_scikit_learn(problem, backend):
    features, outcome, weight, fold, loadings = problem
    with jax.enable_x64():
        path = jax.tree.map(np.asarray, fit_path(*problem))
    scaled = features / loadings
    for index in (0, 1, 8, 19):
        expected = Lasso(path.penalties[index], tol=1e-12).fit(scaled, outcome, weight)
        np.testing.assert_allclose(path.coefficients[index] * loadings, expected.coef_, atol=1e-3)
        assert path.intercept[index] == pytest.approx(expected.intercept_, abs=1e-3)
    assert np.count_nonzero(path.coefficients[:2], axis=1).clip(max=1).tolist() == [0, 1]

    search = LassoCV(alphas=path.penalties, cv=PredefinedSplit(fold), tol=1e-12)
    losses, fold_weights = search.fit(scaled, outcome, weight).mse_path_, np.bincount(fold, weight)
    loss = np.average(losses, axis=1, weights=fold_weights)
    error = np.sqrt(np.average((losses - loss[:, None]) ** 2, 1, fold_weights) / (FOLD_COUNT - 1))
    np.testing.assert_allclose([path.loss, path.loss_error], [loss, error], rtol=2e-3)
    assert 0 < path.sparsest_index < path.best_index
    assert (
        loss[path.sparsest_index] <= (loss + error)[loss.argmin()] < loss[path.sparsest_index - 1]
    )


def test_unpenalised_columns_and_default_loadings_meet_the_optimality_conditions(problem, backend):
    features, outcome, weight, fold, _ = problem
    unpenalised, features = features[:, :2], features[:, 2:]
    with jax.enable_x64():
        path = jax.tree.map(
            np.asarray, fit_path(features, outcome, weight, fold, None, unpenalised)
        )
    weight, slopes = weight / weight.sum(), path.coefficients[6]
    residual = outcome - path.intercept[6] - unpenalised @ path.unpenalised[6] - features @ slopes
    np.testing.assert_allclose(
        (weight * residual) @ np.c_[np.ones(ROW_COUNT), unpenalised], 0, atol=1e-9
    )
    standard_deviation = np.sqrt(np.cov(features[:, :-1].T, aweights=weight, ddof=0).diagonal())
    negative_gradient = (
        (weight * residual) @ features[:, :-1] / standard_deviation / path.penalties[6]
    )
    is_active = slopes[:-1] != 0
    assert 0 < is_active.sum() < len(is_active)
    np.testing.assert_allclose(
        negative_gradient[is_active], np.sign(slopes[:-1][is_active]), atol=1e-3
    )
    assert abs(negative_gradient[~is_active]).max() < 1


@pytest.mark.parametrize(("num_rows", "correlation"), [(40, 0.0), (400, 0.98)])
def test_backend_objectives_match_on_wide_or_correlated_features(num_rows, correlation):
    rng = np.random.default_rng(0)
    shared, noise = rng.normal(size=(num_rows, 1)), rng.normal(size=(num_rows, 60))
    features = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise
    outcome = features[:, :3] @ [2, -1, 0.5] + rng.normal(size=num_rows)
    scaled = features * np.geomspace(1e-6, 1e6, 60)

    def compute_objectives(name):
        with use_backend(name), jax.enable_x64():
            arrays = scaled, outcome, np.ones(num_rows), np.arange(num_rows) % FOLD_COUNT
            path = jax.device_get(fit_path(*arrays))
        residuals = outcome - path.intercept[:, None] - path.coefficients @ scaled.T
        norms = np.abs(path.coefficients) @ scaled.std(axis=0)
        return (residuals**2).mean(axis=1) / 2 + path.penalties * norms

    np.testing.assert_allclose(compute_objectives("gpu"), compute_objectives("cpu"), rtol=1e-6)


def test_early_stopping_is_independent_of_the_block_size(problem, backend):
    features, outcome, weight, fold, loadings = problem
    weight = weight / weight.sum()
    with jax.enable_x64():
        table = jax.numpy.column_stack([np.ones(ROW_COUNT), features, outcome])
        sums = compute_fold_products([table], weight, fold, FOLD_COUNT)
        moments = Moments.from_sums(sums, compute_fold_weights(weight, fold, FOLD_COUNT), 1)
        solve = partial(
            jax.jit(solve_path), moments, np.geomspace(5, 1e-3, 30), loadings[None], 1e-10
        )
        full_loss = np.asarray(solve(30)[1].sum(axis=0))
        for rounds in (1, 2, 3):
            loss = np.asarray(solve(rounds)[1].sum(axis=0))
            assert np.isfinite(loss).sum() == full_loss.argmin() + rounds + 1 < 30


def test_a_wide_gram_matrix_matches_numpy(backend):
    matrix = np.random.default_rng(0).integers(-9, 10, (16, 201)).astype(np.float32)
    gram = jax.jit(get_backend().regression.compute_gram)(matrix)
    np.testing.assert_array_equal(gram, matrix.T @ matrix)

"""Every compiled entry point lowers for CUDA under the accelerator strategy, with no GPU."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from reference import QUICK_OPTIONS, draw_features

import bayescate as bc
from bayescate import learners
from bayescate.backend import get_backend, multiply_matrices
from bayescate.models import run, stack
from bayescate.runtime import strategy
from bayescate.trees import StoredForest, Tree
from bayescate.trees.traversal import PooledForest

ROWS = 128
RNG = np.random.default_rng(0)
FEATURES, VALUES = draw_features(RNG, ROWS), RNG.normal(size=(ROWS, 4))
ONES, FOLD, KEY = np.ones(ROWS), np.arange(ROWS) % 3, jax.random.key(0)


@pytest.fixture(autouse=True)
def use_gpu_backend(switch_backend):
    switch_backend("gpu")


def assert_lowers_to_cuda(function, *arguments):
    arrays, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *arrays: jax.tree.leaves(function(*structure.unflatten(arrays))))
    # Export itself rejects a callback to the host, or any routine that has no CUDA version.
    # A layout constraint is neither, but has no stable serialised form.
    allowed = [jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")]
    exported = jax.export.export(flat, platforms=["cuda"], disabled_checks=allowed)(*arrays)
    text = exported.mlir_module()
    assert "lapack" not in text
    # A scatter's atomic additions have no set order, so a float32 sum would differ between runs.
    assert not re.search(r'"stablehlo.scatter".*\n.*\n.*stablehlo.add .*tensor<f32>', text)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (bc.bart, {"variance_forest": True, "random_effects": "region"}),
        (bc.bcf, {"treatment": "z"}),
        (bc.xbcf, {"treatment": "z", "propensity": 0.5}),
        (bc.bart_rdd, {"running": "score", "bandwidth": 1.0}),
        (bc.bart_rdd, {"running": "score", "bandwidth": 0.3, "preset": "paper"}),
        (bc.barddt, {"running": "score"}),
        (bc.spline_rdd, {"running": "score"}),
    ],
)
@pytest.mark.slow
def test_bayesian_estimators_lower_for_cuda(frame, estimator, options):
    prepared = estimator.prepare(
        frame, "y", covariates=["income", "region"], **options, **QUICK_OPTIONS
    )
    assert_lowers_to_cuda(jax.vmap(run), stack([prepared.problem] * 2))


@pytest.mark.parametrize("group_count", [3, 40])
def test_random_effects_lower_for_cuda(frame, group_count):
    options = {"random_effects": np.arange(len(frame)) % group_count, "sampler": "mcmc"}
    prepared = bc.bart.prepare(frame, "y", covariates=["income"], **QUICK_OPTIONS | options)
    assert_lowers_to_cuda(run, prepared.problem)


@pytest.mark.parametrize("group_count", [3, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_a_small_group_is_summed_accurately_beside_a_large_one(group_count, dtype, tolerance):
    generator = np.random.default_rng(0)
    group = generator.permutation(np.repeat([0, 2], [50_000, 2]))
    values = dtype(generator.uniform(1, 2, (len(group), 2)) * np.where(group, 1e-6, 1e6)[:, None])
    table = np.full((group_count, 2), 1e-6, dtype)
    expected = table + np.transpose([np.bincount(group, each, group_count) for each in values.T])
    with jax.enable_x64(dtype is np.float64):
        actual = jax.jit(get_backend().reductions.add_by_index)(table, group, values)
    np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_the_default_regression_lowers_in_float32():
    parents = np.tile(np.arange(4), (2, 1))
    task = learners.Task(FEATURES, VALUES, np.ones(4), parents, VALUES[:, 0], ONES, FOLD, False, 3)
    assert_lowers_to_cuda(partial(learners.Automatic().fit, KEY), task)


def test_prediction_from_stored_trees_lowers_for_cuda():
    stump = jax.tree.map(lambda array: np.array(array)[None], Tree.create_stump(FEATURES, 2))
    stump.left_child[0, 0] = 1
    assert_lowers_to_cuda(
        PooledForest.sum_leaves, StoredForest.from_trees(stump).to_device(), FEATURES
    )


@pytest.mark.parametrize("name", ["Automatic", "Boosting", "Lasso", "Ridge", "Unpenalised"])
def test_regressions_lower_for_cuda(name):
    parents = np.tile(np.arange(4), (2, 1))
    task = learners.Task(FEATURES, VALUES, np.ones(4), parents, VALUES[:, 0], ONES, FOLD, False, 3)
    with jax.enable_x64():
        assert_lowers_to_cuda(partial(getattr(learners, name)().fit, KEY), task)


def test_trees_and_forests_lower_for_cuda():
    def grow_and_predict(data):
        grown = learners.grow_forest(KEY, data, learners.ForestSettings(), 4)
        weights = learners.forest_weights(grown, data, data.features)
        return learners.predict_forest(grown, data.features, data.get_unit_indices()), weights

    assert_lowers_to_cuda(learners.grow_causal_tree, KEY, FEATURES, VALUES[:, 0], ONES, FOLD)
    with jax.enable_x64():
        assert_lowers_to_cuda(
            grow_and_predict, learners.ForestData(FEATURES, VALUES[:, 0], ONES, VALUES[:, 1])
        )


@pytest.mark.parametrize("cluster", [None, np.arange(ROWS) % 20])
def test_local_polynomials_lower_for_cuda(cluster):
    running, outcome = VALUES.T[:2]
    rows = learners.CutoffData(
        running, running > 0, outcome, running > 0, VALUES[:, 2:], ONES, cluster
    )
    with jax.enable_x64():
        assert_lowers_to_cuda(learners.local_jump, rows)
        assert_lowers_to_cuda(learners.lasso_path, VALUES, outcome, ONES, FOLD)


@pytest.mark.parametrize(("platform", "expected"), [("cpu", "DEFAULT"), ("gpu", "HIGHEST")])
def test_the_cpu_backend_uses_default_precision_only_on_a_cpu(
    platform, expected, switch_backend, monkeypatch
):
    switch_backend("cpu")
    monkeypatch.setattr(strategy, "get_device", lambda: SimpleNamespace(platform=platform))

    def compute_products(values, code):
        (sums,) = get_backend().reductions.sum_by_bit(code, [np.uint8(1)], [values[:, 0]])
        with get_backend().regression.use_full_precision():
            gram = values.T @ values
        return sums, gram, multiply_matrices(values, values.T)

    # A real device is part of JAX's cache key, but this mock is not: each case has its own shape.
    row_count = {"cpu": 11, "gpu": 13}[platform]
    lowered = jax.jit(compute_products).lower(VALUES[:row_count], np.ones(row_count, np.uint8))
    assert re.findall(r"dot_general.*precision = \[(\w+)", lowered.as_text()) == [expected] * 3

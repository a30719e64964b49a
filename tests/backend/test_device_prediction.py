"""Prediction by depth and reductions on the device agree with the CPU backend to rounding."""

import dataclasses

import every_estimator as every
import jax
import numpy as np
import pytest
from reference import draw_features, iterate_stored_leaves

import bayescate as bc
from bayescate.backend import devices, use_backend
from bayescate.results import evaluation
from bayescate.runtime.context import get_device
from bayescate.trees import Split, StoredForest, Tree, traversal
from bayescate.trees.table import TabulatedForest, route_rows, sum_leaf_values

ROWS = 77
SMALL_FOREST = bc.ForestPrior(num_trees=5)


def create_random_trees(rng, num_draws, num_trees, max_leaves=12, basis_size=2):
    """Stumps, bushy trees and chains of depth 11, with splits of every kind."""
    shape = num_draws, num_trees, 2 * max_leaves - 1
    left_child, is_leaf = np.zeros(shape, np.uint8), np.zeros(shape, bool)
    for index in np.ndindex(shape[:2]):
        leaves, is_chain = [0], rng.random() < 0.3
        for count in range(max_leaves - 1 if is_chain else rng.integers(5)):
            node = leaves.pop(-1 if is_chain else rng.integers(len(leaves)))
            left_child[*index, node] = 2 * count + 1
            leaves += [2 * count + 1, 2 * count + 2]
        is_leaf[*index, leaves] = True
    split = Split(
        feature=rng.choice(4, shape).astype(np.uint8),
        cut=rng.integers(1, 8, shape, np.uint8),
        missing_left=rng.random(shape) < 0.5,
        categories=rng.integers(2**32, size=(*shape, 2), dtype=np.uint32),
    )
    value = rng.normal(size=(*shape, basis_size)) * is_leaf[..., None]
    return Tree(split, left_child, value.astype(np.float32))


@pytest.fixture(scope="module")
def forest():
    """Pools of trees, rows, and each draw's leaf sums from a traversal in NumPy."""
    rng = np.random.default_rng(0)
    trees, features = create_random_trees(rng, 3, 11), draw_features(rng, ROWS)
    expected = np.zeros((3, 2, ROWS))
    for draw, rows, value, _ in iterate_stored_leaves(StoredForest.from_trees(trees), features):
        expected[draw] += value[:, None] * rows
    return trees, features, expected


def test_leaf_sums_match_a_traversal_in_numpy(forest, backend):
    trees, features, expected = forest
    sums = StoredForest.from_trees(trees).predictor()(features)
    np.testing.assert_allclose(sums, expected, atol=1e-5)


@pytest.mark.parametrize("block_size", [1, 4])
def test_the_block_size_does_not_change_leaf_sums(forest, block_size, monkeypatch):
    trees, features, expected = forest
    monkeypatch.setattr(traversal, "MAX_TRAVERSED_NODES", 3 * ROWS * block_size)
    sums = StoredForest.from_trees(trees).to_device().sum_leaves(features)
    np.testing.assert_allclose(sums, expected, atol=1e-5)


def test_a_forest_of_stumps_sums_its_roots(forest, backend):
    trees, features, _ = forest
    stumps = dataclasses.replace(trees, left_child=np.zeros_like(trees.left_child))
    sums = StoredForest.from_trees(stumps).predictor()(features)
    expected = trees.value[:, :, 0].sum(axis=1)[..., None].repeat(ROWS, axis=-1)
    np.testing.assert_allclose(sums, expected, atol=1e-6)


@pytest.mark.unoptimized
def test_a_table_finds_rows_by_the_bins_that_can_matter(forest):
    trees, features, expected = forest
    sums = jax.vmap(lambda draw: sum_leaf_values(draw, route_rows(draw, features)))(trees)
    order = np.random.default_rng(1).permutation(ROWS)
    queried = features.select_rows(order)
    queried.bins[0, 0] = 99
    table = TabulatedForest(sums, features.bins, np.ones(4, bool), 11)
    result = table.sum_leaves(queried)
    assert np.isnan(result[..., 0]).all()
    np.testing.assert_allclose(result[..., 1:], expected[..., order[1:]], atol=1e-5)
    table = dataclasses.replace(table, is_splittable=np.arange(4) > 0)
    assert np.isfinite(table.sum_leaves(queried)).all()


def copy_without_cache(fit):
    return dataclasses.replace(fit)


def assert_backends_agree(fit, queries, tolerance=1e-4):
    for name, query in queries.items():
        expected = query(copy_without_cache(fit))
        with use_backend("gpu"):
            result = query(copy_without_cache(fit))
        tables = (
            each.to_frame() if isinstance(each, bc.Effect) else each for each in (result, expected)
        )
        np.testing.assert_allclose(*tables, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.unoptimized
def test_observational_estimands_agree(fits, frame):
    queries = {
        "ate": lambda fit: fit.ate(),
        "overlap": lambda fit: fit.ate("overlap", population=False),
        "cate": lambda fit: fit.cate(level=0.8),
        "gate": lambda fit: fit.gate(["region", "owner"]),
        "projection": lambda fit: fit.projection("age + owner"),
        "sample projection": lambda fit: fit.projection("age", population=False),
        "new rows": lambda fit: fit.predict(frame[:5], treatment=1),
        "draws": lambda fit: fit.cate(frame[:3]).draws,
        "noise": lambda fit: fit.noise_sd(),
        "summary": lambda fit: fit.summary().table["estimate"].to_numpy(),
    }
    assert_backends_agree(fits["bcf"], queries)


@pytest.mark.slow
def test_probit_estimands_with_random_effects_agree(frame):
    data = frame.assign(y=(frame["y"] > 4).astype(int), town=np.arange(len(frame)) % 7)
    options = {
        "sampler": "mcmc",
        "sweeps": None,
        "prognostic": SMALL_FOREST,
        "effect": SMALL_FOREST,
        "propensity": 0.5,
    }
    fit = every.fit_estimator("bcf", data, random_effects="town", **options)
    queries = {
        "ratio": lambda fit: fit.ate(scale="ratio"),
        "new groups": lambda fit: fit.cate(data[:20].assign(town=np.arange(20))),
        "row ratios": lambda fit: fit.cate(data[:20], scale="ratio"),
    }
    assert_backends_agree(fit, queries)


@pytest.mark.parametrize("name", ["bart_rdd", "s_bart_rdd"])
@pytest.mark.slow
def test_discontinuity_estimands_agree(name, fits, frame):
    rows = frame[:30].assign(score=np.linspace(-1.5, 1.5, 30))
    queries = {"ate": lambda fit: fit.ate(), "new rows": lambda fit: fit.predict(rows)}
    assert_backends_agree(fits[name], queries)


def test_only_summaries_are_copied_from_the_device(fits, switch_backend, monkeypatch):
    fit, sizes, device_get = copy_without_cache(fits["bcf"]), [], jax.device_get

    def record_size(arrays):
        sizes.extend(array.size for array in jax.tree.leaves(arrays))
        return device_get(arrays)

    switch_backend("gpu")
    monkeypatch.setattr(jax, "device_get", record_size)
    fit.ate(), fit.cate()
    # 40 draws of 600 rows would be 24,000 values. A summary has four for each row of its chunk.
    assert max(sizes) == 4 * 1024
    _ = fit.warnings
    # The convergence check ranks the draws of at most 256 rows on the host.
    assert max(sizes) == 40 * 256


def test_chunks_shrink_to_the_free_memory(fits, switch_backend, monkeypatch):
    fit = fits["bcf"]
    expected = fit.gate("region").to_frame()
    chunk_sizes, reduce_chunk = [], evaluation.DeviceEvaluator.reduce_chunk

    def record_size(self, *arguments, **static):
        chunk_sizes.append(self.chunk_size)
        return reduce_chunk(self, *arguments, **static)

    switch_backend("gpu")
    monkeypatch.setattr(evaluation.DeviceEvaluator, "reduce_chunk", record_size)
    monkeypatch.setattr(devices, "get_free_bytes", lambda: 6e6)
    np.testing.assert_allclose(fit.gate("region").to_frame(), expected, atol=1e-4)
    assert chunk_sizes == [256] * 3
    monkeypatch.setattr(devices, "get_free_bytes", lambda: 1e5)
    with pytest.raises(bc.InputError, match=rf"32 rows at a time.*{get_device()}.*fewer draws"):
        fit.cate()

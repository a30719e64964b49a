"""Node statistics and leaf formulas against NumPy references."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import compute_log_evidence, draw_features

from bayescate.backend import get_backend
from bayescate.backend.arrays import take_entry
from bayescate.backend.frontier import Frontier
from bayescate.trees import GaussianLeaf
from bayescate.trees.histogram import FixedPointStatistics


def sum_root_and_children(features, indicators, statistics, goes_left, is_cached):
    """Return the totals and histograms of the root, and of the children that `goes_left` makes."""
    rows = FixedPointStatistics.from_columns(indicators, statistics)
    partitioner = get_backend().partitioner(features, rows.columns, None)
    zero = jnp.zeros(1, jnp.int32)
    root = Frontier(
        first_child=jnp.int32(-1),
        num_splits=jnp.int32(1),
        parent=zero,
        left_is_smaller=zero == 0,
        cache_slot=zero - 1,
        get_left_child=lambda node: jnp.zeros(node.shape, jnp.int32),
        goes_left=lambda node: goes_left,
    )
    root_partition = partitioner.apply_splits(
        partitioner.initialize_partition(8, 1, jnp.uint8), root
    )
    split = root._replace(
        first_child=jnp.int32(1),
        cache_slot=jnp.where(is_cached, 1, zero - 1),
        get_left_child=lambda node: jnp.int32(node == 0),
    )
    child_partition = partitioner.apply_splits(
        partitioner.cache_children(root_partition, jnp.array([-1, 1])), split
    )
    nodes = (
        take_entry(root_partition.children, 1),
        take_entry(child_partition.children, 0),
        take_entry(child_partition.children, 1),
    )
    return [rows.restore_units(node) for node in nodes]


def create_features(rng, *arguments):
    features = draw_features(rng, *arguments)
    is_narrow_used = get_backend().partitioner.uses_narrow_features
    return features if is_narrow_used else features.disable_narrow_features()


@pytest.mark.parametrize(
    ("rows", "ordered", "levels", "narrow_width"),
    [
        (333, (30, 2), (5, 40), 4),
        (20_480, (255, 100, 2, 3, 1, 2, 3), (5,), 4),
        (9_001, (12, 3), (300, 2), 4),
        (4_000, (60, 15, 7, 2), (5,), 16),
        (700, (), (6,), 4),
        (500, (3, 2), (), 4),
    ],
)
def test_histograms_match_numpy(rows, ordered, levels, narrow_width, backend):
    rng = np.random.default_rng(0)
    features = create_features(rng, rows, ordered, levels, narrow_width)
    columns = [np.ones(rows), *rng.normal(size=(4, rows))]
    compute_histograms = jax.jit(
        lambda f, c, *arguments: sum_root_and_children(f, [c[0] > 0], c[1:], *arguments)
    )
    one_row = np.arange(rows) == rows - 1
    masks = [one_row, one_row & False, *(rng.random(rows) < p for p in (0.01, 0.5, 1))]
    width = max(features.ordered_width, features.category_width)
    for goes_left, is_cached in itertools.product(masks, [True, False]):
        nodes = compute_histograms(features, columns, goes_left, is_cached)
        for (totals, histogram), mask in zip(nodes, [1, goes_left, ~goes_left], strict=True):
            weights = np.array(columns) * mask
            sums = np.array([[np.bincount(b, w, width) for b in features.bins] for w in weights])
            cumulative = sums[:, : len(ordered)].cumsum(axis=-1)
            blocks = np.split(cumulative, [features.num_wide], axis=1)
            for part, expected in zip((histogram.wide, histogram.narrow), blocks, strict=True):
                expected = expected[..., : part.shape[-1]]
                np.testing.assert_array_equal(part[0, :, : expected.shape[-1]], expected[0])
                np.testing.assert_allclose(part[..., : expected.shape[-1]], expected, atol=2e-3)
            np.testing.assert_allclose(
                histogram.by_level, sums[:, len(ordered) :, : features.category_width], atol=2e-3
            )
            np.testing.assert_allclose(totals, weights.sum(axis=1), atol=2e-3)


def test_histogram_subtraction_is_accurate_for_five_rows_of_a_million(backend):
    size = 2**20
    features = create_features(np.random.default_rng(0), size, (1,), ())
    statistics = [jnp.ones(size, bool)], [jnp.full(size, 0.7)]
    (root_totals, _), _, (remainder, _) = jax.jit(sum_root_and_children)(
        features, *statistics, jnp.arange(size) >= 5, True
    )
    np.testing.assert_allclose(root_totals, [size, 0.7 * size], rtol=3e-4)
    np.testing.assert_allclose(remainder, [5, 3.5], rtol=3e-4)


def compute_node_sums(residual, precision, basis):
    return jnp.array(
        [
            part.sum()
            for part in GaussianLeaf.compute_row_statistics(precision * residual, precision, basis)
        ]
    )


@pytest.mark.parametrize("size", [1, 2, 4])
def test_leaf_gain_and_draw_match_dense_algebra(size):
    rng = np.random.default_rng(size)
    residual, precision = rng.normal(1, 1, 30), rng.uniform(0.5, 3, 30)
    basis, variance = rng.normal(0.5, 1, (size, 30)), rng.uniform(0.1, 1, size)
    leaf = GaussianLeaf(jnp.asarray(variance))
    parts = [
        (residual[r], precision[r], basis[:, r]) for r in (slice(12), slice(12, 30), slice(30))
    ]
    left, right, parent = (compute_log_evidence(*part, variance) for part in parts)
    sums = [compute_node_sums(*part) for part in parts]
    assert leaf.compute_gain(*sums) == pytest.approx(left + right - parent, abs=1e-4)

    covariance = np.linalg.inv(np.diag(1 / variance) + (basis * precision) @ basis.T)
    mean = leaf.draw_coefficients(sums[2], jnp.zeros(size))
    np.testing.assert_allclose(mean, covariance @ basis @ (precision * residual), atol=1e-5)
    root = leaf.draw_coefficients(sums[2][:, None] + jnp.zeros(size), jnp.eye(size)) - mean
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-6)


def test_gain_is_accurate_in_float32_for_large_log_evidence():
    def compute_evidence(information, precision):
        return (information**2 / (precision + 1) - np.log(precision + 1)) / 2

    left, right = np.array([0.7 * 3e8, 3e8]), np.array([0.7 * 7e8, 7e8])
    expected = (
        compute_evidence(*left) + compute_evidence(*right) - compute_evidence(*(left + right))
    )
    gain = GaussianLeaf(jnp.ones(1)).compute_gain(*map(jnp.asarray, (left, right, left + right)))
    assert gain == pytest.approx(expected, abs=0.01)

"""The grower's frequencies against probabilities enumerated from the definitions."""

import functools
import itertools
import math
from collections import Counter, defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_frequencies, compute_left_mask, compute_log_evidence, draw_features

from bayescate.backend import use_backend
from bayescate.backend.gpu_partitioner import GpuPartitioner
from bayescate.trees import (
    Features,
    GaussianLeaf,
    Grower,
    MinimumSize,
    SplitPrior,
    Stream,
    StripConstraint,
    Tree,
)


def grow_repeatedly(
    features, prior, residual, precision, basis, variance, min_leaf=1, max_leaves=8, count=60_000
):
    leaf = GaussianLeaf(jnp.asarray(variance))

    def grow_tree(features, prior, index):
        return Grower(leaf, MinimumSize(min_leaf), prior).grow_tree(
            Stream.from_key(jax.random.key(0)).fork(index),
            Tree.create_stump(features, max_leaves, len(basis)),
            features,
            jnp.ones(features.num_rows, bool),
            leaf.compute_row_statistics(
                *map(jnp.asarray, (precision * residual, precision, basis))
            ),
        )

    grow_all = jax.jit(
        lambda *fixed: jax.lax.map(lambda k: grow_tree(*fixed, k), jnp.arange(count))
    )
    return jax.device_get(grow_all(features, prior))


def grow_without_likelihood(features, prior, **options):
    zeros = np.zeros(features.num_rows)
    return grow_repeatedly(features, prior, zeros, zeros, zeros[None], [1.0], **options)


def count_partitions(result):
    assignments, counts = np.unique(result.leaf_of_row, axis=0, return_counts=True)
    frequencies = Counter()
    for leaves, count in zip(assignments, counts, strict=True):
        frequencies[
            frozenset(frozenset(np.flatnonzero(leaves == k).tolist()) for k in set(leaves))
        ] += count
    return frequencies


def count_root_features(result):
    return Counter(
        np.where(
            result.tree.left_child[:, 0] > 0, result.tree.split.feature[:, 0].astype(int), -1
        ).tolist()
    )


def enumerate_ordered_rules(bins, rows):
    """Yield (rows sent left, prior weight) for each cut and direction."""
    missing = {row for row in rows if bins[row] == 0}
    observed = [bins[row] for row in rows - missing]
    yield missing, 1.0
    for cut in range(min(observed, default=0), max(observed, default=0)):
        left_rows = {row for row in rows - missing if bins[row] <= cut}
        yield left_rows, 0.5
        yield left_rows | missing, 0.5


def enumerate_trees(bins, prior, compute_evidence, min_leaf, rows, depth=0):
    """Return the probability that growth from a node ends in each partition of its rows."""
    split_probability = prior.alpha * (1 + depth) ** -prior.beta
    options, total_weight = [], 0.0
    for column, weight in zip(bins, prior.feature_weight, strict=True):
        rules = [
            (left, w)
            for left, w in enumerate_ordered_rules(column, rows)
            if min_leaf <= len(left) <= len(rows) - min_leaf
        ]
        cut_count = sum(w for _, w in rules)
        weight *= cut_count if prior.equal_candidates else bool(rules)
        total_weight += weight
        options += [(frozenset(left), weight * w / cut_count) for left, w in rules]
    odds = {
        None: (1 - split_probability) * math.exp(compute_evidence(rows) + prior.stop_penalty)
    } | {
        index: split_probability
        * w
        / total_weight
        * math.exp(compute_evidence(left) + compute_evidence(rows - left))
        for index, (left, w) in enumerate(options)
    }
    result = defaultdict(float, {frozenset([rows]): odds[None] / sum(odds.values())})
    for index, (left, _) in enumerate(options):
        sides = (
            enumerate_trees(bins, prior, compute_evidence, min_leaf, side, depth + 1).items()
            for side in (left, rows - left)
        )
        for (first, p), (second, q) in itertools.product(*sides):
            result[first | second] += odds[index] / sum(odds.values()) * p * q
    return result


@pytest.mark.parametrize(
    ("basis_size", "missing", "min_leaf", "options"),
    [
        (1, False, 1, {}),
        (1, True, 1, {}),
        (2, True, 2, {}),
        (1, False, 2, {"equal_candidates": True, "stop_penalty": math.log(6)}),
    ],
)
@pytest.mark.slow
def test_whole_trees_match_enumerated_probabilities(
    basis_size, missing, min_leaf, options, backend
):
    rng = np.random.default_rng(1)
    bins = np.array([[1, 2, 2, 4, 5, 6], [1, 2, 1, 2, 1, 2]], np.uint8)
    if missing:
        bins[0, [1, 5]] = bins[1, 3] = 0
    residual, precision = rng.normal(0, 1.5, 6), rng.uniform(0.5, 2, 6)
    basis, variance = rng.normal(1, 0.5, (basis_size, 6)), rng.uniform(0.5, 1, basis_size)
    prior = SplitPrior(0.9, 0.7, np.array([1.0, 2.0]), **options)

    @functools.cache
    def compute_evidence(rows):
        rows = sorted(rows)
        return compute_log_evidence(residual[rows], precision[rows], basis[:, rows], variance)

    result = grow_repeatedly(
        Features(bins, 2, 8, 0, missing, num_narrow=int(missing)),
        prior,
        residual,
        precision,
        basis,
        variance,
        min_leaf,
    )
    expected = enumerate_trees(
        bins.tolist(), prior, compute_evidence, min_leaf, frozenset(range(6))
    )
    assert_frequencies(count_partitions(result), expected)
    with pytest.raises(AssertionError):
        wrong_prior = SplitPrior(0.88, 0.7, np.array([1.0, 1.5]), **options)
        assert_frequencies(
            count_partitions(result),
            enumerate_trees(
                bins.tolist(), wrong_prior, compute_evidence, min_leaf, frozenset(range(6))
            ),
        )


@pytest.mark.slow
def test_subset_splits_match_enumerated_probabilities(backend):
    residual, rows = np.array([0.3, -1.2, 2.0, 0.9, -0.4]), frozenset(range(5))

    def compute_evidence(side):
        return compute_log_evidence(
            residual[sorted(side)], np.ones(len(side)), np.ones((1, len(side))), [1.0]
        )

    def list_prefix_splits(order):
        return {frozenset([frozenset(order[:k]), frozenset(order[k:])]): k for k in range(1, 5)}

    sorted_splits = list_prefix_splits(np.argsort(residual).tolist())
    expected = defaultdict(float)
    for permutation in itertools.permutations(range(5)):
        weights = dict.fromkeys(list_prefix_splits(permutation), 1.0) | {
            split: 2 / math.comb(5, k) for split, k in sorted_splits.items()
        }
        odds = {
            split: 0.8 * w / sum(weights.values()) * math.exp(sum(map(compute_evidence, split)))
            for split, w in weights.items()
        }
        odds[frozenset([rows])] = 0.2 * math.exp(compute_evidence(rows))
        for split, value in odds.items():
            expected[split] += value / sum(odds.values()) / 120

    features = Features(np.array([[0, 33, 2, 39, 17]], np.uint8), 0, 8, 40)
    result = grow_repeatedly(
        features, SplitPrior(0.8, 1.0, max_depth=1), residual, np.ones(5), np.ones((1, 5)), [1.0]
    )
    assert_frequencies(count_partitions(result), expected)
    absent_goes_left = result.tree.split.categories[result.tree.left_child[:, 0] > 0, 0, 0] >> 5 & 1
    assert_frequencies(Counter(absent_goes_left.tolist()), {0: 0.5, 1: 0.5})


@pytest.fixture(scope="module")
def mixed_features():
    """Binary, constant, continuous, continuous with missing values, and 12 levels."""
    row = np.arange(60)
    bins = [1 + row % 2, np.ones(60), 1 + row, np.where(row % 7, 60 - row, 0), row % 12]
    return Features(np.array(bins, np.uint8), 4, 64, 16, True)


def test_feature_selection_follows_the_prior_regardless_of_cut_count(mixed_features):
    result = grow_without_likelihood(mixed_features, SplitPrior(0.8, 1.0, max_depth=1))
    assert_frequencies(count_root_features(result), {-1: 0.2, 0: 0.2, 2: 0.2, 3: 0.2, 4: 0.2})


@pytest.mark.slow
def test_feature_subsets_match_explicit_dirichlet_draws(mixed_features):
    concentration = np.array([1.0, 9.0, 5.0, 1.0, 2.0])
    prior = SplitPrior(0.8, 1.0, max_depth=1, subset_size=2, subset_weight=concentration)
    usable = [0, 2, 3, 4]
    probabilities = np.random.default_rng(0).dirichlet(concentration[usable], 2_000_000)
    odds = probabilities / (1 - probabilities)
    inclusion_probability = (probabilities * (1 + odds.sum(axis=1, keepdims=True) - odds)).mean(
        axis=0
    )
    expected = {-1: 0.2} | dict(zip(usable, 0.8 * inclusion_probability / 2, strict=True))
    assert_frequencies(
        count_root_features(grow_without_likelihood(mixed_features, prior)), expected
    )


@pytest.mark.slow
def test_capped_is_true_exactly_when_a_tree_exceeds_max_leaves(mixed_features, backend):
    large_pool, small_pool = (
        grow_without_likelihood(mixed_features, SplitPrior(0.9, 1.5), max_leaves=leaves, count=6000)
        for leaves in (32, 3)
    )
    leaf_counts = large_pool.is_leaf.sum(axis=1)
    assert not large_pool.is_capped.any()
    assert small_pool.is_capped.any()
    np.testing.assert_array_equal(small_pool.is_capped, leaf_counts > 3)
    np.testing.assert_array_equal(small_pool.is_leaf.sum(axis=1), np.minimum(leaf_counts, 3))


@pytest.mark.parametrize(
    ("rule", "max_leaves"),
    [
        pytest.param(MinimumSize(3), 40, id="full pool"),
        pytest.param(StripConstraint(3, 14, 2, 0.9), 512, id="strip", marks=pytest.mark.slow),
    ],
)
@pytest.mark.unoptimized
def test_trees_are_independent_of_frontier_width_and_backend(rule, max_leaves, monkeypatch):
    rng = np.random.default_rng(0)
    features = draw_features(rng, 3000, (30, 60, 2), (7,))
    mask = rng.random(3000) < 0.9
    # Sums of sixteenths are exact, so the order of additions cannot change the fixed-point unit.
    residual = np.round(16 * (np.sin(features.bins.sum(axis=0) / 5) + rng.normal(size=3000))) / 16
    grower = Grower(GaussianLeaf(jnp.ones(1)), rule, SplitPrior(0.99, 0.05))

    def grow_trees(backend, width):
        def grow_tree(stream):
            stump, statistics = Tree.create_stump(features, max_leaves), [residual, np.ones(3000)]
            return grower.grow_tree(stream, stump, features, mask, statistics)

        monkeypatch.setattr(GpuPartitioner, "get_frontier_width", lambda *_: width)
        with use_backend(backend):
            streams = jax.vmap(Stream.from_key(jax.random.key(0)).fork)(jnp.arange(3))
            return jax.device_get(jax.jit(jax.vmap(grow_tree))(streams))

    expected = grow_trees("cpu", None)
    assert expected.is_leaf.sum(axis=1).min() >= 40
    assert expected.is_capped.all() == (max_leaves == 40)
    for width in (1, 16):
        actual = grow_trees("gpu", width)
        splits = expected.tree.left_child > 0
        for field in ("leaf_of_row", "sums", "is_leaf", "is_capped", "invalid_leaf_count"):
            np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))
        np.testing.assert_array_equal(actual.tree.left_child, expected.tree.left_child)
        for pair in zip(
            *(jax.tree.leaves(result.tree.split) for result in (actual, expected)), strict=True
        ):
            np.testing.assert_array_equal(pair[0][splits], pair[1][splits])

    # The rules route each row to its leaf, and the nodes' sums are those of their rows.
    tree, node_of_row = jax.tree.map(lambda array: array[0], expected.tree), np.zeros(3000, int)
    for node in np.flatnonzero(splits[0] | expected.is_leaf[0]):
        rows = node_of_row == node
        sums = residual[rows & mask].sum(), np.sum(rows & mask)
        np.testing.assert_allclose(expected.sums[0, :, node], sums, atol=2e-3)
        if splits[0, node]:
            is_left = compute_left_mask(
                features, *(array[node] for array in jax.tree.leaves(tree.split))
            )
            node_of_row[rows] = tree.left_child[node] + ~is_left[rows]
    np.testing.assert_array_equal(node_of_row, expected.leaf_of_row[0])


@pytest.mark.unoptimized
def test_a_stump_is_unchanged_while_the_rest_of_its_batch_grows(mixed_features, backend):
    def grow_tree(max_depth):
        prior = SplitPrior(0.999, 0.0, max_depth=max_depth)
        grower = Grower(GaussianLeaf(jnp.ones(1)), MinimumSize(1), prior)
        stream, stump = Stream.from_key(jax.random.key(0)), Tree.create_stump(mixed_features, 8)
        return grower.grow_tree(
            stream, stump, mixed_features, jnp.ones(60, bool), [jnp.zeros(60)] * 2
        )

    result = jax.jit(jax.vmap(grow_tree))(jnp.array([0, 2]))
    assert result.is_leaf.sum(axis=1)[0] == 1 < result.is_leaf.sum(axis=1)[1]
    np.testing.assert_array_equal(result.leaf_of_row[0], 0)

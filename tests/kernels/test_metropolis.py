"""Metropolis-Hastings against posteriors small enough to enumerate."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilation import disable_optimizations
from reference import assert_frequencies, compute_log_evidence, draw_features, iterate_stored_leaves
from scipy.special import gammaln

from bayescate.backend import use_backend
from bayescate.backend.gpu_tree_loop import choose_block_size
from bayescate.kernels import Data, GrowFromRoot, MetropolisHastings, VarianceForest, metropolis
from bayescate.trees import (
    ArmSizes,
    Features,
    MinimumSize,
    SplitPrior,
    StoredForest,
    StripConstraint,
)

pytestmark = pytest.mark.slow

CHAINS, STEPS = 6000, 400
ALPHA, BETA, VARIANCE = 0.9, 0.7, 0.6


def run_chains(kernel, data, chains=CHAINS, steps=STEPS, start=None):
    """Return the final forest of each independent chain, from stumps or the state `start`."""

    def run_chain(data, key):
        def run_step(state, key):
            return kernel.step(key, state, data)[0], None

        initial = kernel.init(key, data) if start is None else start
        state, _ = jax.lax.scan(run_step, initial, jax.random.split(key, steps))
        return state.terms["f"]

    keys = jax.random.split(jax.random.key(0), chains)
    return jax.device_get(jax.jit(jax.vmap(run_chain, (None, 0)))(data, keys))


def run_short_chain(kernel, data, step_count):
    """Return the final state of one chain."""

    def run_chain(data):
        keys = jax.random.split(jax.random.key(0), step_count)
        start = kernel.init(keys[0], data)
        return jax.lax.scan(lambda state, key: kernel.step(key, state, data), start, keys)[0]

    return jax.device_get(jax.jit(run_chain)(data))


def get_partition(leaf_of_row):
    return frozenset(frozenset(np.flatnonzero(leaf_of_row == leaf)) for leaf in set(leaf_of_row))


def enumerate_rules(features, feature, bin_range):
    """Yield each rule's prior probability, its rows on the left, and the children's bin ranges."""
    bins = features.bins[feature]
    if feature >= features.num_ordered:
        count = bins.max() + 1
        for size in range(1, count):
            for levels in itertools.combinations(range(count), size):
                yield (
                    1 / (count - 1) / math.comb(count, size),
                    np.isin(bins, levels),
                    bin_range,
                    bin_range,
                )
        return
    low, high, missing = bin_range
    cut_count = high - low + missing
    if missing and high >= low:
        yield 1 / cut_count, bins == 0, (low, 0, True), (low, high, False)
    for cut, missing_left in itertools.product(range(low, high), [True, False]):
        left = np.where(bins == 0, missing_left, bins <= cut)
        bin_ranges = (
            (low, cut, missing and missing_left),
            (cut + 1, high, missing and not missing_left),
        )
        yield 0.5 / cut_count, left, *bin_ranges


def compute_partition_prior(features, weights, max_depth, max_leaves, is_admissible):
    """Sum the branching process's probabilities over the admissible trees with each partition."""

    def enumerate_subtrees(rows, bin_ranges, depth):
        split_probability = ALPHA * (1 + depth) ** -BETA * (depth < max_depth)
        probabilities = defaultdict(
            float, {frozenset([frozenset(np.flatnonzero(rows))]): 1 - split_probability}
        )
        for feature, weight in enumerate(weights if split_probability else []):
            for rule_probability, left, *child_ranges in enumerate_rules(
                features, feature, bin_ranges[feature]
            ):
                children = [
                    (rows & side, (*bin_ranges[:feature], bin_range, *bin_ranges[feature + 1 :]))
                    for side, bin_range in zip((left, ~left), child_ranges, strict=True)
                ]
                if all(is_admissible(*child) for child in children):
                    subtrees = (enumerate_subtrees(*child, depth + 1).items() for child in children)
                    for (a, p), (b, q) in itertools.product(*subtrees):
                        if len(a | b) <= max_leaves:
                            probabilities[a | b] += (
                                split_probability * weight / sum(weights) * rule_probability * p * q
                            )
        return probabilities

    bin_ranges = tuple(
        (b[b > 0].min(), b.max(), bool((b == 0).any())) for b in features.bins.astype(int)
    )
    return enumerate_subtrees(np.ones(features.num_rows, bool), bin_ranges, 0)


def compute_posterior(prior, compute_evidence):
    evidence = {leaf: compute_evidence(sorted(leaf)) for leaf in frozenset().union(*prior)}
    log_masses = {p: np.log(mass) + sum(map(evidence.get, p)) for p, mass in prior.items()}
    total = np.logaddexp.reduce(list(log_masses.values()))
    return {p: np.exp(log - total) for p, log in log_masses.items()}


@cache
def create_small_problem(kind):
    """Return a kernel, its data, and the exact posterior over partitions of the rows."""
    rng = np.random.default_rng(1)
    ordered, levels, size, max_depth, max_leaves = {
        "ordered": ((5, 2), (), 1, 3, 4),
        "levels": ((), (6,), 1, 2, 3),
        "vector": ((3,), (3,), 2, 2, 3),
        "variance": ((4, 2), (), 1, 2, 4),
    }[kind]
    features = draw_features(rng, 24, ordered, levels)
    weights = np.array([2.0, 1.0][: features.num_features])
    y = rng.normal(size=24) * (1 + (features.bins[0] > 2)) + (features.bins[0] > 1)
    precision, basis = rng.uniform(0.3, 1, 24), np.vstack([np.ones(24), rng.normal(size=24)])[:size]
    if kind == "levels":
        # With a weak likelihood the posterior is sensitive to the prior over subsets.
        precision /= 5
    kernel = MetropolisHastings(
        "f", 1, max_leaves, SplitPrior(ALPHA, BETA, weights, max_depth), MinimumSize(2), VARIANCE
    )

    def compute_evidence(rows):
        if kind != "variance":
            return compute_log_evidence(y[rows], precision[rows], basis[:, rows], [VARIANCE] * size)
        rate, shape = 1 / VARIANCE, 1 / VARIANCE + 0.5
        posterior_shape = shape + len(rows) / 2
        squares = np.sum(precision[rows] * y[rows] ** 2)
        return (
            shape * np.log(rate)
            - gammaln(shape)
            + gammaln(posterior_shape)
            - posterior_shape * np.log(rate + squares / 2)
        )

    kernel = replace(kernel, **({"kind": VarianceForest} if kind == "variance" else {"basis": "b"}))
    prior = compute_partition_prior(
        features, weights, max_depth, max_leaves, lambda rows, _: rows.sum() >= 2
    )
    data = Data(features, y.astype(np.float32), np.ones(24, bool), {"b": basis}, precision)
    return kernel, data, compute_posterior(prior, compute_evidence)


def assert_matches_posterior(kernel, data, expected, start=None):
    forests = run_chains(kernel, data, start=start)
    assert_frequencies(Counter(map(get_partition, forests.leaf_of_row[:, 0])), expected)
    return forests


@pytest.mark.parametrize("kind", ["ordered", "levels", "vector", "variance"])
def test_tree_frequencies_match_the_enumerated_posterior(kind, backend):
    kernel, data, expected = create_small_problem(kind)
    assert max(expected.values()) < 0.5
    forests = assert_matches_posterior(kernel, data, expected)

    # After hundreds of births and deaths, the pools still describe the rows' leaves and their fit.
    subset = jax.tree.map(lambda array: array[:50], forests)
    stored, traversed = StoredForest.from_trees(subset.trees), defaultdict(set)
    for chain, rows, _, _ in iterate_stored_leaves(stored, data.features):
        traversed[chain].add(frozenset(np.flatnonzero(rows)))
    assert list(traversed.values()) == list(map(get_partition, subset.leaf_of_row[:, 0]))
    fitted = (stored.predictor()(data.features) * data.columns["b"]).sum(axis=1)
    np.testing.assert_allclose(fitted, subset.fitted, atol=1e-4)


def miscount_prunable_nodes(move, tree):
    """Return the incorrect log ratio that assumes a birth always adds a prunable node."""
    return move.log_ratio - math.log(2) * (move.is_birth & (tree.num_leaves == 2))


def omit_rule_ratio(move, tree):
    is_change = ~move.is_birth & ~move.is_death & jnp.isfinite(move.log_ratio)
    return jnp.where(is_change, 0, move.log_ratio)


@pytest.mark.parametrize(
    ("kind", "compute_wrong_ratio"),
    [("ordered", miscount_prunable_nodes), ("levels", omit_rule_ratio)],
)
def test_enumeration_detects_a_wrong_ratio(kind, compute_wrong_ratio, monkeypatch):
    def propose_incorrectly(stream, tree, *arguments, original=metropolis.propose_move):
        move = original(stream, tree, *arguments)
        return move._replace(log_ratio=compute_wrong_ratio(move, tree))

    monkeypatch.setattr(metropolis, "propose_move", propose_incorrectly)
    with pytest.raises(AssertionError, match="frequencies differ"):
        assert_matches_posterior(*create_small_problem(kind))


def test_the_strip_constraint_restricts_the_posterior():
    rng = np.random.default_rng(0)
    running = np.repeat([1, 2, 3, 4, 5], [3, 3, 12, 12, 4])
    bins = np.array([running, rng.integers(1, 4, 34)], np.uint8)
    features, y = Features(bins, 2, 8), rng.normal(size=34).astype(np.float32)

    def intersects_strip(bin_ranges):
        return bin_ranges[0][0] <= 4 and bin_ranges[0][1] >= 3

    def is_admissible(rows, bin_ranges):
        min_side_count = min(np.sum(rows & (running == side)) for side in (3, 4))
        return rows.any() and (min_side_count >= 3 or not intersects_strip(bin_ranges))

    def is_valid_leaf(rows, bin_ranges):
        return np.isin(running[rows], [3, 4]).mean() >= 0.68 or not intersects_strip(bin_ranges)

    # Every node of a reachable tree was once a leaf, so it must be admissible as a leaf.
    prior = compute_partition_prior(
        features, [1, 1], 2, 4, lambda *n: is_admissible(*n) and is_valid_leaf(*n)
    )
    assert len(prior) < len(compute_partition_prior(features, [1, 1], 2, 4, is_admissible))
    ones = np.ones((1, 34))
    expected = compute_posterior(
        prior, lambda rows: compute_log_evidence(y[rows], ones[0, rows], ones[:, rows], [VARIANCE])
    )
    rule = StripConstraint(min_leaf=1, below_bin=3, min_side=3, strip_share=0.68)
    kernel = MetropolisHastings("f", 1, 4, SplitPrior(ALPHA, BETA, max_depth=2), rule, VARIANCE)
    assert_matches_posterior(kernel, Data(features, y, np.ones(34, bool)), expected)


@pytest.mark.parametrize("start", ["stump", "grown on the wrong feature"])
def test_arm_size_chains_converge_to_the_posterior_from_any_initial_state(start):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 40)
    features = Features(np.array([1 + (x > 0), *rng.integers(1, 4, (2, 40))], np.uint8), 3, 8)
    y, lines = rng.normal(size=40) + (features.bins[1] > 1) * x, np.array([np.ones(40), x])

    def is_admissible(rows, bin_ranges, min_rows=3):
        return min(np.sum(rows & (x > 0)), np.sum(rows & (x < 0))) >= min_rows

    prior = compute_partition_prior(features, [0, 1, 1], 2, 4, is_admissible)
    relaxed_prior = compute_partition_prior(
        features, [0, 1, 1], 2, 4, partial(is_admissible, min_rows=1)
    )
    prior = {leaves: mass for leaves, mass in prior.items() if mass}
    assert len(prior) < sum(mass > 0 for mass in relaxed_prior.values())
    expected = compute_posterior(
        prior,
        lambda rows: compute_log_evidence(
            y[rows], np.ones(len(rows)), lines[:, rows], [VARIANCE] * 2
        ),
    )
    settings = (
        "f",
        1,
        4,
        SplitPrior(ALPHA, BETA, np.array([0, 1, 1]), 2),
        ArmSizes(1, 3, 3),
        VARIANCE,
    )
    kernel = MetropolisHastings(*settings, basis="lines")
    data = Data(features, y.astype(np.float32), np.ones(40, bool), {"lines": lines})
    state = None
    if start != "stump":
        other_data = replace(data, outcome=np.float32([0, 3, 5] @ (features.bins - 2.0)))
        grower, key = GrowFromRoot(*settings, basis="lines"), jax.random.key(0)
        with disable_optimizations():
            state = jax.jit(lambda: grower.step(key, grower.init(key, other_data), other_data)[0])()
        assert state.terms["f"].trees.num_leaves >= 3
        state = replace(state, outcome=data.outcome, residual=y - state.terms["f"].fitted)
    assert_matches_posterior(kernel, data, expected, state)


def test_tree_sizes_follow_the_prior_with_zero_precision():
    class Unconstrained(MinimumSize):
        def allows_child(self, flag, counts, parent):
            return flag

    def compute_size_probabilities(depth):
        """Return the probabilities of 0, 1, 2, ... leaves below a node."""
        split_probability = 0.95 * (1 + depth) ** -1.5 * (depth < 12)
        subtrees = compute_size_probabilities(depth + 1) if split_probability else np.zeros(17)
        return (1 - split_probability) * np.eye(17)[1] + split_probability * np.convolve(
            subtrees, subtrees
        )[:17]

    # A categorical split is always possible, and empty leaves are allowed, so nothing truncates the
    # prior.
    features = draw_features(np.random.default_rng(0), 16, (), (4, 3))
    data = Data(features, np.ones(16, np.float32), np.ones(16, bool), precision=0.0)
    kernel = MetropolisHastings(
        "f", 200, 16, SplitPrior(0.95, 1.5, np.array([3, 1])), Unconstrained(1), 1.0
    )
    trees = run_chains(kernel, data, chains=50, steps=600).trees
    probabilities = compute_size_probabilities(0)
    assert_frequencies(
        Counter(np.ravel(trees.num_leaves).tolist()),
        dict(enumerate(probabilities / probabilities.sum())),
    )
    assert_frequencies(dict(enumerate(trees.count_splits(2).tolist())), {0: 0.75, 1: 0.25})


@pytest.mark.unoptimized
def test_equal_precision_matches_the_general_update_including_masked_rows(backend):
    rng = np.random.default_rng(0)
    features = draw_features(rng, 256, (9, 6), (4,))
    y = np.float32(features.bins[0] / 3 + rng.normal(size=256))
    data = Data(features, y, rng.random(256) < 0.7, precision=2.5)

    def run_chain(equal_precision):
        settings = "f", 5, 16, SplitPrior(ALPHA, BETA), MinimumSize(3), VARIANCE
        kernel = MetropolisHastings(*settings, equal_precision=equal_precision)
        return run_short_chain(kernel, data, 30)

    general, equal = run_chain(False), run_chain(True)
    assert general.terms["f"].trees.num_leaves.sum() > 8
    np.testing.assert_array_equal(equal.terms["f"].leaf_of_row, general.terms["f"].leaf_of_row)
    np.testing.assert_allclose(equal.terms["f"].fitted, general.terms["f"].fitted, atol=1e-4)
    np.testing.assert_allclose(equal.residual, general.residual, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"equal_precision": True}, {"basis": "line"}, {"kind": VarianceForest}], ids=str
)
@pytest.mark.unoptimized
def test_the_gpu_loop_matches_the_cpu_loop(options):
    rng, num_rows = np.random.default_rng(0), 2560
    features = draw_features(rng, num_rows, (9, 6), (4,))
    y = np.float32(features.bins[0] / 3 + rng.normal(size=num_rows) * (1 + features.bins[1] / 4))
    precision = 0.5 if "equal_precision" in options else rng.uniform(0.1, 1, num_rows)
    line = np.float32([np.ones(num_rows), rng.normal(size=num_rows)])
    data = Data(features, y, rng.random(num_rows) < 0.9, {"line": line}, precision)
    kernel = MetropolisHastings(
        "f", 10, 16, SplitPrior(ALPHA, BETA), MinimumSize(3), 0.1, **options
    )

    def run_chain(backend):
        with use_backend(backend):
            return run_short_chain(kernel, data, 25)

    expected, actual = run_chain("cpu"), run_chain("gpu")
    assert choose_block_size(10, num_rows) == 5
    assert expected.terms["f"].trees.num_leaves.sum() > 20
    np.testing.assert_array_equal(actual.terms["f"].leaf_of_row, expected.terms["f"].leaf_of_row)
    np.testing.assert_allclose(actual.terms["f"].fitted, expected.terms["f"].fitted, atol=1e-4)
    np.testing.assert_allclose(actual.precision, expected.precision, rtol=1e-4)

"""The forests' array layer against NumPy. Most tests reuse the public estimators' programs."""

import functools
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from reference import simulate_survey
from scipy import stats

from bayescate.backend import get_backend, use_backend
from bayescate.backend.deep_forest import StepShape
from bayescate.backend.fixed_point import SegmentedRows, quantize_segments, sum_by_index
from bayescate.data.regressors import Regressors
from bayescate.learners import (
    ForestData,
    ForestSettings,
    drive_forest,
    forest_weights,
    grow_forest,
    predict_forest,
    regression_forest,
)
from bayescate.learners.forest_driver import fit_forest, store_forest
from bayescate.learners.forest_estimates import (
    compute_debiased_variance,
    sum_leaf_summaries,
    sum_leaf_weights,
)
from bayescate.learners.forest_inputs import ForestPlan
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.trees import Features, Stream
from bayescate.trees.deep import SamplingPlan, ScoreSlopeTarget
from bayescate.trees.deep.levels import rank_levels
from bayescate.trees.deep.pool import CUT_MASK, FEATURE_SHIFT, MISSING_RIGHT
from bayescate.trees.deep.search import compute_poisson_cdf

ALL_FEATURES = 1000


def make_data(kind):
    frame, rng = simulate_survey(), np.random.default_rng(0)
    bins = {"mean": None, "score": 64}.get(kind, 128)
    covariates = frame[["age", "income", "region", "owner"]]
    features = Regressors.from_table(frame, covariates, None, max_bins=bins).features
    data = ForestData(features, frame["y"].to_numpy(), rng.uniform(0.2, 2, len(frame)))
    if kind == "mean":
        return data
    treatment = frame["z"].to_numpy() + rng.normal(0, 0.2, len(frame))
    instrument = treatment + rng.normal(0, 0.3, len(frame)) if kind == "instrument" else None
    return data._replace(treatment=treatment, instrument=instrument)


def grow_with_score_splits(seed, data, settings, tree_count):
    plan = ForestPlan.create(seed, data.features, data.weight, None, settings, tree_count)
    columns = [pad_axis(data.outcome), pad_axis(data.treatment)]
    output = fit_forest(replace(plan, split_target=ScoreSlopeTarget()), columns)
    return store_forest(output.parts, output.standardized, data.features.num_rows)


class ReferenceForest:
    """One part of a stored forest, traversed one node at a time."""

    def __init__(self, forest):
        part, self.data = forest.parts[0], forest.data
        self.pool, self.bins = jax.device_get(part.pool), self.data.features.bins.astype(int)
        trees = np.arange(part.num_trees, dtype=np.int32)
        self.splitting, self.estimation = np.asarray(
            jax.jit(SamplingPlan.assign_roles)(part.sampling, trees, self.data.unit)
        )
        self.columns = np.array(self.data.get_columns(), float)

    def get_values(self, tree, feature):
        category = feature - self.data.features.num_ordered
        bins = self.bins[feature]
        return bins if category < 0 else self.pool.ranks[tree, category][bins]

    def goes_left(self, tree, node):
        rule = self.pool.rule[node]
        values = self.get_values(tree, rule >> FEATURE_SHIFT)
        return np.where(values == 0, not rule & MISSING_RIGHT, values <= rule & CUT_MASK)

    def iterate_nodes(self, tree):
        """Yield each node's rows, and which go left, or None at a leaf."""
        pending = [(self.pool.root[tree], np.ones(self.bins.shape[1], bool))]
        while pending:
            node, rows = pending.pop()
            child = self.pool.left_child[node]
            left = None if self.pool.rule[node] == CUT_MASK else self.goes_left(tree, node)
            yield rows, left
            if left is not None:
                pending += [(child, rows & left), (child + 1, rows & ~left)]

    def list_candidates(self, tree, rows):
        masks = []
        for feature in range(len(self.bins)):
            values = self.get_values(tree, feature)[rows]
            below = values <= np.unique(values)[:, None]
            masks += [below, below & (values > 0)]
        return np.vstack(masks)

    def compute_gains(self, rows, left, min_leaf, alpha, is_score_test):
        """Return the reference criterion of each candidate, or zero where it is inadmissible."""
        weight, y, *others = self.columns[:, rows]
        y, *others = (x - np.average(x, weights=weight) for x in (y, *others))
        label, gain, allowed = y, 0, rows.sum() > min_leaf
        if others:
            w, z = others
            label = z * (y - (weight * z) @ y / ((weight * z) @ w) * w)
        for child in (1.0 * left, 1.0 - left):
            child_weight = np.maximum(child @ (weight * z**2 if is_score_test else weight), 1e-300)
            gain += (child @ (weight * label)) ** 2 / child_weight
            if others:
                size = child @ (weight * z**2) - (child @ (weight * z)) ** 2 / child_weight
                allowed &= (child @ (z < 0) >= min_leaf) & (child @ (z >= 0) >= min_leaf)
                allowed &= (child_weight if is_score_test else size) >= alpha * weight @ z**2
            else:
                allowed &= child.sum(axis=-1) >= max(1, np.ceil(alpha * rows.sum()))
        return gain * allowed

    def compute_leaf_means(self, tree):
        """Return, for each row, its leaf's means of the moments 1, Y, W, Z, YZ and WZ."""
        weight, y, w, z = self.columns
        moments = weight * np.array([np.ones_like(y), y, w, z, y * z, w * z])
        means = np.empty_like(moments)
        for rows, left in self.iterate_nodes(tree):
            if left is None:
                members = rows & self.estimation[tree]
                assert members.any()
                means[:, rows] = moments[:, members].mean(axis=1, keepdims=True)
        return means


def assert_splits_are_optimal(kind):
    min_leaf, alpha, size = 2, 0.125, 1 if kind == "mean" else 2
    settings = ForestSettings(min_leaf, ALL_FEATURES, alpha, prune_leaves=False, group_size=size)
    grow = grow_with_score_splits if kind == "score" else drive_forest
    forest = ReferenceForest(grow(0, make_data(kind), settings, 70))
    compute_gains = functools.partial(
        forest.compute_gains, min_leaf=min_leaf, alpha=alpha, is_score_test=kind == "score"
    )
    split_count = 0
    for tree in (0, 1, 20, 40, len(forest.splitting) - 1):
        for rows, left in forest.iterate_nodes(tree):
            rows = rows & forest.splitting[tree]
            max_gain = compute_gains(rows, forest.list_candidates(tree, rows)).max()
            actual_gain = 0 if left is None else compute_gains(rows, left[rows])
            # A gain keeps 14 of its bits.
            assert actual_gain == pytest.approx(max_gain, rel=2e-4)
            split_count += left is not None
    assert split_count > 100


@pytest.mark.parametrize("kind", ["mean", "slope", "instrument"])
def test_splits_maximise_the_gain_and_leaves_have_no_admissible_split(kind, backend):
    assert_splits_are_optimal(kind)


def test_score_splits_maximise_the_score_statistic():
    assert_splits_are_optimal("score")


def test_estimates_and_variances_match_the_two_pass_formulas(backend):
    forest = drive_forest(1, make_data("instrument"), ForestSettings(min_leaf=1), 100)
    reference = ReferenceForest(forest)
    is_out_of_bag = ~(reference.splitting | reference.estimation)
    leaves = np.stack([reference.compute_leaf_means(tree) for tree in range(100)], axis=1)
    one, y, w, z, yz, wz = (leaves * is_out_of_bag).sum(axis=1) / is_out_of_bag.sum(axis=0)
    denominator = wz * one - w * z
    effect = (yz * one - y * z) / denominator
    level = (y - w * effect) / one
    influence = one * (leaves[4] - leaves[5] * effect - leaves[3] * level)
    influence = (influence - z * (leaves[1] - leaves[2] * effect - leaves[0] * level)) / denominator
    pairs, is_complete = influence.reshape(50, 2, -1), is_out_of_bag[::2] & is_out_of_bag[1::2]
    between = np.average(pairs.mean(axis=1) ** 2, axis=0, weights=is_complete)
    noise = np.average((pairs**2).mean(axis=1), axis=0, weights=is_complete) - between
    excess = between - noise
    error = np.maximum(between, noise) * np.sqrt(2 / is_complete.sum(axis=0))
    variance = stats.truncnorm.mean(-excess / error, np.inf, excess, error)

    actual = forest.predict_out_of_bag()
    np.testing.assert_allclose(
        (actual.estimate - forest.offset) / forest.scale, effect[:600], atol=1e-5
    )
    np.testing.assert_allclose(actual.variance / forest.scale**2, variance[:600], 1e-4)


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("kind", ["mean", "instrument"])
def test_the_backends_grow_identical_trees(kind):
    settings, forests = ForestSettings(min_leaf=2, group_size=1 if kind == "mean" else 2), []
    for name in ("cpu", "gpu"):
        with use_backend(name):
            forest = drive_forest(3, make_data(kind), settings, 64)
            (part,) = jax.device_get(forest.parts)
            nodes = [array[: part.num_nodes] for array in (*part.pool[:2], part.summary)]
            forests.append((nodes, part.pool.ranks[:64], forest.predict_out_of_bag()))
    cpu, gpu = forests
    assert len(cpu[0][0]) > 1000
    assert_identical(gpu[:2], cpu[:2])
    np.testing.assert_allclose(gpu[2], cpu[2], 1e-9)


@pytest.mark.slow
def test_trees_are_independent_of_the_step_shape(monkeypatch):
    """The first step's rows hold less than two roots, and its last pass has padding features."""
    data = drive_forest(0, make_data("instrument"), ForestSettings(), 2).data
    settings, forests = ForestSettings(min_leaf=1, mtry=3, capacity=160), []
    for shape in (StepShape(3, 5, 48, 3), StepShape(64, 1, 640, 4)):
        monkeypatch.setattr(get_backend().deep_forest, "get_step_shape", lambda *_, s=shape: s)
        grow = functools.partial(grow_forest, settings=settings, num_trees=4)
        compiled = jax.jit(grow, compiler_options=strategy.get_compiler_options())
        forests.append(jax.device_get(compiled(jax.random.key(0), data)))
    assert forests[0].num_nodes > 100
    assert_identical(*forests)


def test_parts_over_the_device_memory_budget_are_offloaded_to_the_host(monkeypatch):
    data, settings = make_data("instrument"), ForestSettings()
    resident = drive_forest(0, data, settings, 600)
    part_bytes = sum(array.nbytes for array in jax.tree.leaves(resident.parts[0]))
    monkeypatch.setattr(get_backend().deep_forest, "get_resident_bytes", lambda: part_bytes)
    offloaded = drive_forest(0, data, settings, 600)
    assert [isinstance(part.summary, np.ndarray) for part in offloaded.parts] == [False, True, True]
    assert_identical(offloaded.predict_out_of_bag(), resident.predict_out_of_bag())
    assert offloaded.mean_leaf_count == resident.mean_leaf_count


def test_the_mean_leaf_count_excludes_the_unused_trees_of_a_batch():
    forest = drive_forest(0, make_data("instrument"), ForestSettings(), 10)
    reference = ReferenceForest(forest)
    counts = [sum(left is None for _, left in reference.iterate_nodes(tree)) for tree in range(10)]
    assert forest.mean_leaf_count == pytest.approx(np.mean(counts))


def test_scatter_adds_use_integers_and_growth_uses_no_float64(backend):
    data = drive_forest(0, make_data("instrument"), ForestSettings(), 2).data
    key, settings = jax.random.key(0), ForestSettings()
    with jax.enable_x64():
        grow = jax.jit(lambda key, data: grow_forest(key, data, settings, 4)).trace(key, data)
        forest, rows = grow.out_info, (data.features, data.unit)
        programs = [
            grow,
            jax.jit(sum_leaf_summaries).trace(forest, *rows),
            jax.jit(sum_leaf_weights).trace(forest, data, *rows),
        ]
        texts = [program.lower().as_text() for program in programs]
    # The body of a scatter that only overwrites is a bare return.
    pattern = r'"stablehlo.scatter".*\n\s*\^bb0\(%\w+: tensor<(\w+)>.*\n(.*)'
    scatters = re.findall(pattern, "".join(texts))
    assert len(scatters) == "".join(texts).count('"stablehlo.scatter"')
    assert {dtype for dtype, body in scatters if "stablehlo.return" not in body} == {"i32"}
    assert "xf64>" not in texts[0]


def make_heavy_tailed_segments():
    """Return segments of 1 to 200,000 rows, whose scales differ by a factor of 1e24."""
    rng, sizes = np.random.default_rng(0), np.array([1, 3, 20, 1000, 200_000], np.int32)
    segment = np.repeat(np.arange(5, dtype=np.int32), sizes)
    count = len(segment)
    columns = [
        np.ones(count),
        np.full(count, 0.3),
        rng.standard_cauchy(count),
        rng.lognormal(0, 4, count),
    ]
    values = np.column_stack(columns)
    values[:, 1:] *= np.array([1e12, 1e-12, 1, 1e-6, 1e6])[segment, None]
    return segment, np.float32(values), sizes, rng.permutation(count)


def sum_exactly(segment, values):
    return np.column_stack([np.bincount(segment, column.astype(float)) for column in values.T])


def test_segment_sums_are_accurate_and_independent_of_the_row_order():
    segment, values, sizes, order = make_heavy_tailed_segments()
    compute_sums = jax.jit(lambda index, values: sum_by_index(index, values, 5, 2**18))
    sums = np.asarray(compute_sums(segment, values))
    np.testing.assert_array_equal(compute_sums(segment[order], values[order]), sums)
    np.testing.assert_array_equal(sums[:, 0], sizes)
    error = np.abs(sums - sum_exactly(segment, values)) / sum_exactly(segment, np.abs(values))
    float32_sums = np.zeros_like(sums)
    np.add.at(float32_sums, segment, values)
    float32_error = np.abs(float32_sums / sum_exactly(segment, values) - 1)
    assert error[:4].max() < 2**-22
    assert error[4].max() < float32_error[4].max()

    values[2, 1] = np.inf
    is_missing = np.isnan(compute_sums(segment, values))
    assert np.argwhere(is_missing).tolist() == [[1, 1]]


def test_quantized_labels_use_the_integer_range_without_overflow():
    segment, values, sizes, order = make_heavy_tailed_segments()

    @jax.jit
    def quantize(segment, values):
        rows = SegmentedRows(segment[None], values[None], 1, 5, copy_count=4)
        return quantize_segments(rows, sizes, np.zeros((1, *values.shape), np.int32))

    (integers,), unit = jax.device_get(quantize(segment, values))
    assert_identical(quantize(segment[order], values[order]), (integers[None, order], unit))
    assert (np.abs(integers * unit[segment].astype(float) - values) <= unit[segment] / 2).all()
    np.testing.assert_array_equal(integers[:, 0] * unit[segment, 0], 1)
    # Scaling by the largest term times the row count would leave the Cauchy column under 2**16.
    magnitudes = sum_exactly(segment, np.abs(integers))
    assert magnitudes.min() > 2**24
    assert magnitudes.max() < 2**31


def test_the_variance_is_debiased_towards_positive_values():
    with jax.enable_x64():
        between, noise, groups = np.array([[1, 1, 0, 0], [1, 1.1, 1, 0], [200, 200, 1e6, 200]])
        variance = np.asarray(jax.jit(compute_debiased_variance)(between, noise, groups))
    np.testing.assert_allclose(variance[:2], [0.079788, 0.059810], atol=1e-6)
    assert 0 < variance[2] < 1e-4
    assert variance[3] == 0


@pytest.mark.parametrize(("fraction", "splitting", "estimation"), [(0.5, 26, 25), (0.2, 11, 10)])
def test_pairs_of_trees_share_a_uniform_half_of_the_clusters(fraction, splitting, estimation):
    unit, trees = np.arange(206, dtype=np.int32) // 2, np.arange(4000, dtype=np.int32)
    sampling = ForestSettings(sample_fraction=fraction).plan_sampling(
        Stream(np.uint32([0, 0])), unit
    )
    roles, in_bag = jax.device_get(
        jax.jit(lambda plan: (plan.assign_roles(trees, unit), plan.is_in_bag(trees, unit)))(
            sampling
        )
    )
    np.testing.assert_array_equal(roles[..., ::2], roles[..., 1::2])
    np.testing.assert_array_equal(roles.sum(axis=0), in_bag)
    roles, in_bag = roles[..., ::2], in_bag[:, ::2]
    assert ([splitting, estimation] == roles.sum(axis=2).T).all()
    assert (in_bag[::2] | in_bag[1::2]).sum(axis=1).max() <= 51
    # Two trees of a pair share as many splitting units as independent draws from 51 would.
    shared = (roles[0, ::2] & roles[0, 1::2]).sum(axis=1).mean()
    assert shared == pytest.approx(splitting**2 / 51, rel=0.05)
    selected, size = 1.0 * in_bag[::2], splitting + estimation
    pair_counts = (selected.T @ selected)[np.triu_indices(103, 1)]
    distribution = stats.binom(2000, size * (size - 1) / (103 * 102))
    assert pair_counts.std() == pytest.approx(distribution.std(), rel=0.15)
    assert np.abs(pair_counts - distribution.mean()).max() < 5.5 * distribution.std()


def test_the_feature_count_cdf_is_poisson():
    actual = jax.jit(compute_poisson_cdf, static_argnums=1)(np.float32(52), 100)
    np.testing.assert_allclose(actual, stats.poisson.cdf(np.arange(1, 101), 52), atol=1e-4)


def test_levels_are_ordered_by_their_labels_only_where_those_differ():
    """Sorting by the means would give a correlation of one in both cases."""
    rng, trees, rows = np.random.default_rng(0), 40, 2000
    levels = rng.integers(0, 100, (2, rows)).astype(np.uint8)
    labels = rng.normal(size=100)[levels[0]] + rng.normal(size=(trees, rows))
    labels = np.float32(labels - labels.mean(axis=1, keepdims=True))
    noise = np.float32(rng.normal(size=(trees, rows)))
    features, row_indices = Features(levels, 0, 8, 100), np.tile(np.arange(rows), (trees, 1))
    for values, low, high in [(labels, 0.9, 1), (noise, -0.1, 0.1)]:
        seeds = np.arange(trees, dtype=np.uint32)
        ranks = jax.jit(rank_levels)(seeds, features, row_indices, np.ones_like(values), values)
        means = [np.bincount(levels[0], row) / np.bincount(levels[0]) for row in values]
        pairs = zip(np.asarray(ranks)[:, 0], means, strict=True)
        assert low < np.mean([stats.spearmanr(*pair).statistic for pair in pairs]) < high


def test_a_regression_forest_excludes_zero_weights_and_the_predicted_cluster(backend):
    data, cluster = make_data("mean"), np.arange(600) // 3 * 7
    weight = 1.0 * (np.arange(600) % 5 > 0) * (cluster > 70)
    fitted, forest = regression_forest(data.features, data.outcome, weight, cluster, num_trees=64)
    masked_outcome = np.where(weight > 0, data.outcome, np.nan)
    refitted, _ = regression_forest(data.features, masked_outcome, weight, cluster, num_trees=64)
    np.testing.assert_array_equal(refitted, fitted)
    np.testing.assert_allclose(fitted[:30], forest.predict(data.features)[:30])

    indicator_outcome = np.where(cluster == cluster[300], 1.0, 0.0)
    fitted, forest = regression_forest(
        data.features, indicator_outcome, weight, cluster, num_trees=64
    )
    np.testing.assert_allclose(fitted[300:303], 0, atol=1e-7)
    assert forest.predict(data.features)[301] != pytest.approx(0, abs=1e-7)


@pytest.mark.slow
@pytest.mark.extended
def test_jit_and_vmap_match_the_driver(backend):
    """Fit two data sets with different settings in one program."""
    data, forests = make_data("slope"), []
    for seed, (sign, min_leaf) in enumerate([(1, 5), (-1, 8)]):
        modified = data._replace(outcome=sign * data.outcome)
        forests.append(drive_forest(seed, modified, ForestSettings(min_leaf), 24))

    def fit_and_predict(key, data, min_leaf):
        forest = grow_forest(key, data, ForestSettings(min_leaf), 24)
        weights = forest_weights(forest, data, data.features.select_rows(slice(4)))
        return predict_forest(forest, data.features, data.get_unit_indices()), weights

    seeds = np.array([forest.parts[0].sampling.stream.seed for forest in forests])
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(one.data for one in forests))
    with jax.enable_x64():
        keys = jax.random.wrap_key_data(seeds)
        compiled = jax.jit(
            jax.vmap(fit_and_predict), compiler_options=strategy.get_compiler_options()
        )
        actual, weights = jax.device_get(
            compiled(keys, stacked._replace(unit=None), np.array([5, 8]))
        )
    for index, forest in enumerate(forests):
        expected = forest.predict_out_of_bag()
        estimate, variance = actual.estimate[index, :600], actual.variance[index, :600]
        np.testing.assert_allclose(forest.offset + forest.scale * estimate, expected.estimate, 1e-5)
        np.testing.assert_allclose(forest.scale**2 * variance, expected.variance, 1e-4)
        expected_weights = forest.compute_weights(data.features)[:4]
        np.testing.assert_allclose(weights[index, :, :600], expected_weights, atol=1e-7)

"""Kernels against closed forms, and the driver's guarantees."""

import _thread
import signal
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
from compilation import disable_optimizations
from reference import draw_features, iterate_stored_leaves
from scipy import stats

from bayescate.kernels import (
    Data,
    GrowFromRoot,
    LeafVariance,
    MetropolisHastings,
    NoiseVariance,
    Scale,
    Schedule,
    Sweep,
    WarmStart,
    drive,
    sample,
)
from bayescate.kernels.driver import store_forests
from bayescate.runtime import strategy
from bayescate.trees import MinimumSize, SplitPrior, stored

KEY = jax.random.key(0)
ROWS, VALID_ROWS = 256, 230


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    features = draw_features(rng, ROWS)
    x = rng.normal(size=ROWS)
    outcome = x * (features.bins[0] > 12) + features.bins[3] % 2 + rng.normal(0, 0.3, ROWS)
    columns = {
        "line": np.array([np.ones(ROWS), x], np.float32),
        "group": rng.integers(0, 2, ROWS).astype(np.int32),
    }
    row_precision = rng.uniform(0.5, 2, ROWS).astype(np.float32)
    return jax.device_put(
        Data(
            features,
            outcome.astype(np.float32),
            np.arange(ROWS) < VALID_ROWS,
            columns,
            row_precision,
        )
    )


def create_forest_kernel(**changes):
    return replace(GrowFromRoot("f", 6, 32, SplitPrior(0.95, 1.0), MinimumSize(3), 0.3), **changes)


@pytest.fixture(scope="module")
def model():
    return Sweep(
        f=create_forest_kernel(basis="line", prior=SplitPrior(0.95, 1.0, subset_size=2)),
        variance=LeafVariance("f", 3.0, 0.1),
        b=Scale("b", "f", 1.0, (0.5, 1.0), "group"),
        noise=NoiseVariance("noise", 3.0, 0.1, (1.0, 1.0), "group"),
    )


@pytest.fixture(scope="module")
def grown_state(model, data):
    with disable_optimizations():
        return jax.jit(lambda: model.step(KEY, model.init(KEY, data), data)[0])()


def sample_conditional(kernel, state, data, read):
    keys = jax.random.split(KEY, 20_000)
    return np.asarray(
        jax.jit(lambda: jax.lax.map(lambda k: read(kernel.step(k, state, data)[0]), keys))(),
        float,
    )


@pytest.mark.slow
def test_noise_variances_follow_their_conditional(model, grown_state, data):
    draws = sample_conditional(
        model.kernels[3], grown_state, data, lambda state: state.terms["noise"].value
    )
    for group in (0, 1):
        rows = data.mask & (data.columns["group"] == group)
        squares = np.sum((data.precision * grown_state.residual**2)[rows])
        distribution = stats.invgamma((3 + rows.sum()) / 2, scale=(0.1 + squares) / 2)
        assert stats.kstest(draws[:, group], distribution.cdf).pvalue > 1e-4
    expected = data.mask * data.precision / grown_state.terms["noise"].value[data.columns["group"]]
    np.testing.assert_allclose(grown_state.precision, expected, rtol=1e-5)


def test_scales_follow_their_conditional(model, grown_state, data):
    draws = sample_conditional(
        model.kernels[2], grown_state, data, lambda state: state.terms["b"].value
    )
    for group in (0, 1):
        weighted = (
            grown_state.precision * grown_state.terms["f"].fitted * (data.columns["group"] == group)
        )
        precision = 1 + weighted @ grown_state.terms["f"].fitted
        distribution = stats.norm(weighted @ data.outcome / precision, precision**-0.5)
        assert stats.kstest(draws[:, group], distribution.cdf).pvalue > 1e-4


def test_leaf_variances_follow_their_conditional(model, grown_state, data):
    draws = sample_conditional(
        model.kernels[1], grown_state, data, lambda state: state.terms["f"].leaf_variance
    )
    trees = stored.StoredForest.from_trees(grown_state.terms["f"].trees)
    values = np.array([value for _, _, value, _ in iterate_stored_leaves(trees, data.features)])
    for column, samples in zip(values.T, draws.T, strict=True):
        distribution = stats.invgamma((3 + len(column)) / 2, scale=(0.1 + column @ column) / 2)
        assert stats.kstest(samples, distribution.cdf).pvalue > 1e-4


@pytest.mark.slow
def test_a_forest_of_stumps_samples_the_linear_model_posterior(data):
    stumps = create_forest_kernel(
        basis="line", num_trees=2, leaf_variance=0.005, prior=SplitPrior(0.5, 1.0, max_depth=0)
    )
    draws = (
        drive(stumps, data, KEY, Schedule(2, 20, 10_000)).draws["f"].trees.root_value.sum(axis=1)
    )
    basis = np.asarray(data.columns["line"][:, :VALID_ROWS])
    weighted = basis * data.precision[:VALID_ROWS]
    covariance = np.linalg.inv(np.eye(2) / 0.01 + weighted @ basis.T)
    standardised = (draws - covariance @ weighted @ data.outcome[:VALID_ROWS]) / np.sqrt(
        np.diag(covariance)
    )
    for column in standardised[::5].T:
        assert stats.kstest(column, stats.norm.cdf).pvalue > 1e-4


@pytest.mark.unoptimized
def test_stored_trees_reproduce_the_fitted_values(model, data, monkeypatch, switch_backend):
    trace = drive(model, data, KEY, Schedule(2, 200, 5))
    trees = trace.draws["f"].trees
    expected = np.zeros((10, 2, ROWS))
    for draw, rows, value, _ in iterate_stored_leaves(trees, data.features):
        expected[draw] += value[:, None] * rows
        assert rows[:VALID_ROWS].sum() >= 3
    assert {0, 3} <= set(trees.branches.split.feature.tolist())
    np.testing.assert_allclose(trees.predictor()(data.features), expected, atol=1e-5)
    monkeypatch.setattr(stored, "_BLOCK_SIZE", 7)
    np.testing.assert_allclose(trees.predictor()(data.features), expected, atol=1e-5)
    switch_backend("gpu")
    np.testing.assert_allclose(trees.predictor()(data.features), expected, atol=1e-5)

    fitted = (expected * data.columns["line"]).sum(axis=1) * trace.draws["b"][
        :, data.columns["group"]
    ]
    np.testing.assert_allclose(
        trace.mean_fitted[:VALID_ROWS], fitted.mean(axis=0)[:VALID_ROWS], atol=1e-4
    )
    assert (data.outcome - fitted.mean(axis=0))[:VALID_ROWS].std() < 0.4


@pytest.mark.unoptimized
def test_draws_are_independent_of_padding_rows(model, data):
    corrupted = replace(
        data,
        outcome=data.outcome.at[VALID_ROWS:].set(1e6),
        features=replace(data.features, bins=data.features.bins.at[:, VALID_ROWS:].set(1)),
    )
    first, second = (drive(model, d, KEY, Schedule(1, 3, 3)).draws for d in (data, corrupted))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_threaded_pure_and_batched_drivers_give_the_same_chains(
    model, data, monkeypatch, switch_backend
):
    schedule = Schedule(3, 2, 3)
    threaded = drive(model, data, KEY, schedule)
    assert len(np.unique(threaded.draws["noise"][:, 0])) == 9
    pure = store_forests(jax.jit(sample, static_argnums=3)(model, data, KEY, schedule))
    monkeypatch.setattr(strategy, "get_thread_count", lambda: 1)
    jax.tree.map(np.testing.assert_array_equal, threaded, drive(model, data, KEY, schedule))
    switch_backend("gpu")
    for other in (pure, drive(model, data, KEY, schedule)):
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), threaded, other
        )


@pytest.mark.slow
@pytest.mark.unoptimized
def test_a_warm_start_initializes_a_thinned_chain(data):
    grow_kernel = create_forest_kernel()
    mcmc_kernel = MetropolisHastings(
        "f", 6, 32, grow_kernel.prior, grow_kernel.rule, grow_kernel.leaf_variance
    )
    sampler = WarmStart(grow_kernel, mcmc_kernel)
    branch_counts = drive(grow_kernel, data, KEY, Schedule(2, 2, 1)).draws["f"].trees.num_branches
    unthinned = drive(sampler, data, KEY, Schedule(2, 0, 12, sweeps=3))
    first = unthinned.draws["f"].trees.num_branches[[0, 12]]
    assert (
        np.abs(first - branch_counts).max() <= 1 < np.abs(branch_counts[0] - branch_counts[1]).max()
    )

    schedule = Schedule(2, 3, 3, thin=3, sweeps=3)
    kept = unthinned.draws["f"].trees.predictor()(data.features)[[5, 8, 11, 17, 20, 23]]
    pure = store_forests(jax.jit(sample, static_argnums=3)(sampler, data, KEY, schedule))
    for trace in (drive(sampler, data, KEY, schedule), pure):
        np.testing.assert_allclose(
            trace.draws["f"].trees.predictor()(data.features), kept, atol=1e-4
        )
        np.testing.assert_allclose(trace.mean_fitted, kept.mean(axis=0)[0], atol=1e-4)


@pytest.mark.unoptimized
def test_an_interrupt_stops_sampling_and_its_threads(model, data, request):
    # A process started in the background inherits an ignored SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    drive(model, data, KEY, Schedule(1, 0, 1))
    initial_threads = set(threading.enumerate())
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        drive(model, data, KEY, Schedule(4, 10**9, 1))
    for thread in set(threading.enumerate()) - initial_threads:
        if not thread.daemon:
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.slow
def test_feature_subsets_favour_the_features_in_use(data):
    def compute_split_frequencies(**changes):
        kernel = create_forest_kernel(
            prior=SplitPrior(0.95, 1.0, subset_size=1), num_trees=40, leaf_variance=1e-9, **changes
        )
        trees = drive(kernel, data, KEY, Schedule(1, 50, 300)).draws["f"].trees
        per_draw = np.split(
            trees.branches.split.feature, trees.num_branches.sum(axis=1).cumsum()[:-1]
        )
        return np.array([np.mean(features == 0) for features in per_draw])

    # With no likelihood the counts feed back as in a Polya urn, so a frequency persists between
    # sweeps.
    correlation_without, correlation_with = (
        np.corrcoef(s[1:], s[:-1])[0, 1]
        for s in (
            compute_split_frequencies(subsets_from=10**6),
            compute_split_frequencies(subsets_from=0),
        )
    )
    assert abs(correlation_without) < 0.2
    assert correlation_with > 0.5

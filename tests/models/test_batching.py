"""Studies and `fit_all` under the GPU backend: stacks, padding, memory and devices."""

import inspect
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from compilation import disable_optimizations, enable_optimizations
from reference import assert_same_effect

import bayescate as bc
from bayescate import simulate
from bayescate.backend import devices, get_backend, use_backend
from bayescate.kernels import Schedule, driver
from bayescate.models import Prepared, batching, fit_all, padding
from bayescate.models.problem import AbstractProblem, get_layout
from bayescate.runtime import strategy
from bayescate.runtime.context import get_device
from bayescate.simulate.replication import Batch, derive_replication_seeds
from bayescate.trees import Tree

pytestmark = pytest.mark.unoptimized

SMALL_FOREST = bc.ForestPrior(num_trees=4)
SHORT_CHAINS = {"chains": 2, "warmup": 4, "draws": 6, "thin": 2}
MCMC = SHORT_CHAINS | {"sampler": "mcmc"}
TWO_FORESTS = {"prognostic": SMALL_FOREST, "effect": SMALL_FOREST}
REGRESSION = partial(simulate.friedman, 100)
OBSERVATIONAL = partial(simulate.hahn_murray_carvalho, 120)
DISCONTINUITY = partial(simulate.nonlinear_rd, 250)
BART = partial(bc.bart, forest=SMALL_FOREST, **MCMC)
run_study = partial(simulate.study, progress=False)


def draw_binary_grouped(seed):
    sample = OBSERVATIONAL(seed=seed)
    data = sample.data.assign(
        y=sample.data["y"] > sample.data["y"].median(), town=np.arange(120) % 5
    )
    roles = sample.roles | {"random_effects": "town"}
    return replace(sample, data=data, roles=roles)


def draw_with_scored_rows(seed):
    sample = OBSERVATIONAL(seed=seed)
    return replace(sample, scored=sample.data["x1"] > 0)


CASES = {
    "bart": (REGRESSION, partial(BART, variance_forest=SMALL_FOREST)),
    "xbart": (REGRESSION, partial(bc.xbart, forest=SMALL_FOREST, **SHORT_CHAINS)),
    "bcf": (OBSERVATIONAL, partial(bc.bcf, sweeps=1, **TWO_FORESTS, **SHORT_CHAINS)),
    "probit": (
        draw_binary_grouped,
        partial(bc.bcf, propensity="propensity", **TWO_FORESTS, **MCMC),
    ),
    "xbcf": (
        draw_with_scored_rows,
        partial(bc.xbcf, propensity="propensity", **TWO_FORESTS, **SHORT_CHAINS),
    ),
    # The strip is narrower than the scored rows.
    "bart_rdd": (
        partial(simulate.nonlinear_rd, 1000),
        partial(bc.bart_rdd, bandwidth=0.07, **TWO_FORESTS, **MCMC),
    ),
    "paper": (
        DISCONTINUITY,
        partial(bc.bart_rdd, preset="paper", bandwidth=0.2, **TWO_FORESTS, **SHORT_CHAINS),
    ),
    "barddt": (DISCONTINUITY, partial(bc.barddt, forest=SMALL_FOREST, **MCMC)),
    "s_bart_rdd": (DISCONTINUITY, partial(bc.s_bart_rdd, forest=SMALL_FOREST, **MCMC)),
    "t_bart_rdd": (DISCONTINUITY, partial(bc.t_bart_rdd, forest=SMALL_FOREST, **MCMC)),
    "bcf_rdd": (
        DISCONTINUITY,
        partial(bc.bcf_rdd, forest=SMALL_FOREST, effect=SMALL_FOREST, **MCMC),
    ),
    "spline_rdd": (DISCONTINUITY, partial(bc.spline_rdd, covariates=[], **SHORT_CHAINS)),
}


def get_results(result):
    table = result.results.drop(columns="seconds")
    # R-hat ranks the draws' distances from their median, and rounding breaks the middle pair's tie.
    return table.assign(warning=table["warning"].replace(r"R-hat is [\d.]+", "R-hat", regex=True))


@pytest.fixture
def stack_sizes(monkeypatch):
    """A list that grows with the size of every stack that is run."""
    sizes, stack = [], batching.stack
    monkeypatch.setattr(batching, "stack", lambda each: sizes.append(len(each)) or stack(each))
    return sizes


@pytest.fixture
def short_propensity_chains(monkeypatch):
    """Shorten the 1,000 steps of `bcf`'s propensity stage, which no argument sets."""
    schedule = Schedule(chains=2, warmup=8, draws=5, thin=2)
    monkeypatch.setattr(inspect.getmodule(bc.bcf.prepare), "_PROPENSITY_SCHEDULE", schedule)


@pytest.fixture
def unbatched_replications(monkeypatch):
    """A list that grows with the number of every replication that runs outside a stack."""
    numbers, run_single = [], Batch._run_unstacked
    monkeypatch.setattr(Batch, "_run_unstacked", lambda b, k: numbers.append(k) or run_single(b, k))
    return numbers


@pytest.mark.parametrize(
    "name",
    [name if name == "bart" else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
@pytest.mark.usefixtures("short_propensity_chains")
def test_a_stacked_study_agrees_with_single_fits(name, unbatched_replications):
    design, estimator = CASES[name]
    # The preset's deep trees take longer to grow without optimisation than to compile with it.
    with use_backend("gpu"), enable_optimizations() if name == "paper" else nullcontext():
        stacked = run_study(design, {name: estimator}, 2)
    assert not unbatched_replications
    single = run_study(design, {name: estimator}, 2)
    assert single.failures.empty
    pd.testing.assert_frame_equal(get_results(stacked), get_results(single), rtol=1e-3, atol=1e-3)


def test_a_default_bcf_study_keeps_no_nodes(switch_backend):
    switch_backend("gpu")
    sample = simulate.hahn_murray_carvalho(500)
    function, shapes = batching.get_study_program(bc.bcf.prepare(sample.data, **sample.roles), 1000)
    output = jax.eval_shape(function, shapes)
    parts = jax.tree.leaves(output, lambda part: isinstance(part, Tree))
    assert not any(isinstance(part, Tree) for part in parts)
    assert output.trace.draws["effect"].trees.sums.shape == (1000, 1000, 1, 512)
    assert devices.count_bytes(output) < 5e9


def draw_varying_rows(seed):
    """The strip's rows, the trees' capacity, the bins and the missing values all vary."""
    number = (seed - derive_replication_seeds(0, 0)[0]) // 2
    sample = simulate.nonlinear_rd([900, 60, 400, 130][number], seed=seed)
    if number == 1:
        sample.data.loc[:5, "w2"] = np.nan
    return sample


@pytest.mark.slow
@enable_optimizations()
@pytest.mark.extended
def test_replications_of_different_shapes_share_one_program(stack_sizes, compilations):
    options = {"chains": 4, "warmup": 100, "draws": 300, "sampler": "mcmc", "bandwidth": 2.0}
    estimator = partial(bc.bart_rdd, **TWO_FORESTS, **options)
    samples = [draw_varying_rows(derive_replication_seeds(0, k)[0]) for k in range(4)]
    problems = [
        bc.bart_rdd.prepare(s.data, **s.roles, **estimator.keywords).problem for s in samples
    ]
    assert len(set(map(get_layout, problems))) == 4
    with use_backend("gpu"):
        stacked = run_study(draw_varying_rows, {"e": estimator}, 4, batch_size=2).results
    assert stack_sizes == [2, 2]
    assert sum(each["fun_name"] == "jit(run)" for each in compilations) == 1
    # Padding changes the random numbers, so the agreement is to Monte Carlo error.
    single = run_study(draw_varying_rows, {"e": estimator}, 4).results
    width = single["upper"] - single["lower"]
    assert ((stacked["estimate"] - single["estimate"]).abs() < width / 8).all()
    np.testing.assert_allclose(stacked["upper"] - stacked["lower"], width, rtol=0.25)


def test_padding_keeps_max_leaves_and_does_not_enlarge_small_problems():
    def prepare(rows, max_leaves):
        sample = simulate.friedman(rows)
        forest = bc.ForestPrior(max_leaves=max_leaves)
        return bc.bart.prepare(sample.data, **sample.roles, forest=forest).problem

    padded = batching.StackRunner().pad_problems(
        [prepare(100, 2), prepare(300, 8), prepare(20_000, 8)]
    )
    assert [each.data.features.num_rows for each in padded] == [384, 384, 20_480]
    assert [each.data.mask.sum() for each in padded] == [100, 300, 20_000]
    assert [padding.find_max_capacities([each.kernel])["mean"] for each in padded] == [2, 8, 8]


class MeanProblem(AbstractProblem):
    """The mean of some values, with an output of 4 MB or 8 MB."""

    values: np.ndarray
    is_traceable: bool = eqx.field(static=True, default=True)

    is_batchable = property(lambda self: self.is_traceable)
    needs_float64 = property(lambda self: self.values.shape[-1] == 3)

    def run(self):
        assert self.is_traceable
        return jnp.full(2**20, self.values.mean())

    def run_single(self, progress):
        return np.full(1, self.values.mean())


def prepare_mean(values, **options):
    """The fit is the mean, and whether it came from a stack."""
    problem = MeanProblem(np.asarray(values, float), **options)
    return Prepared(problem, lambda output: (float(output[0]), len(output) > 1), False)


def test_any_problem_is_stacked_if_it_can_be(switch_backend, stack_sizes):
    switch_backend("gpu")
    precise = 1 + 2.0**-40
    batch = [prepare_mean([1, 2]), prepare_mean([precise] * 3), prepare_mean([3, 5])]
    fits = fit_all([*batch, prepare_mean([7, 9], is_traceable=False)])
    assert fits == [(1.5, True), (precise, True), (4, True), (8, False)]
    assert sorted(stack_sizes) == [1, 2]


@pytest.mark.parametrize(("free_bytes", "expected"), [(1e9, [7]), (36e6, [4, 4]), (1e6, [])])
def test_stacks_are_sized_from_the_free_memory(
    free_bytes, expected, switch_backend, stack_sizes, monkeypatch
):
    switch_backend("gpu")
    monkeypatch.setattr(devices, "get_free_bytes", lambda: free_bytes)
    fits = fit_all([prepare_mean([k, k]) for k in range(7)])
    assert stack_sizes == expected
    assert fits == [(k, bool(expected)) for k in range(7)]


def run_mean_study(prepare, replication_count=4, **options):
    """Study an estimator whose problem is `prepare(replication number)`, a `Prepared` mean."""

    def prepare_estimate(data, seed, **roles):
        prepared = prepare((seed - derive_replication_seeds(0, 0)[1]) // 2)
        return replace(prepared, build=lambda output: float(output[0]))

    def estimate(data, seed, **roles):
        return prepare_estimate(data, seed).fit()

    estimate.prepare = prepare_estimate
    return run_study(OBSERVATIONAL, estimate, replication_count, **options)


def fit_means(entry_point, **options):
    def prepare(number):
        return prepare_mean([number, number], **options)

    if entry_point == "fit_all":
        return [mean for mean, _ in fit_all([prepare(number) for number in range(4)])]
    return run_mean_study(prepare, batch_size=2).results["estimate"].tolist()


@pytest.mark.parametrize("entry_point", ["fit_all", "study"])
def test_problems_too_large_for_a_stack_run_one_at_a_time(entry_point, switch_backend, monkeypatch):
    switch_backend("gpu")
    device_memory, run_single = threading.Lock(), MeanProblem.run_single

    def allocate_and_run(problem, progress):
        if not device_memory.acquire(blocking=False):
            raise_out_of_memory()
        time.sleep(0.1)
        device_memory.release()
        return run_single(problem, progress)

    monkeypatch.setattr(strategy, "get_thread_count", lambda: 4)
    monkeypatch.setattr(devices, "get_free_bytes", lambda: 1e6)
    monkeypatch.setattr(MeanProblem, "run_single", allocate_and_run)
    assert fit_means(entry_point) == [0, 1, 2, 3]


@pytest.mark.parametrize("entry_point", ["fit_all", "study"])
def test_unbatchable_problems_run_concurrently(entry_point, switch_backend, monkeypatch):
    switch_backend("gpu")
    barrier, run_single = threading.Barrier(2, timeout=10), MeanProblem.run_single

    def wait_and_run(problem, progress):
        barrier.wait()
        return run_single(problem, progress)

    monkeypatch.setattr(strategy, "get_thread_count", lambda: 4)
    monkeypatch.setattr(MeanProblem, "run_single", wait_and_run)
    assert fit_means(entry_point, is_traceable=False) == [0, 1, 2, 3]


def test_a_single_fit_that_holds_the_device_can_call_fit_all(switch_backend, monkeypatch):
    switch_backend("gpu")
    shared_lock, run_single = batching._get_locks(get_device()).running, MeanProblem.run_single

    def run_nested(problem, progress):
        assert shared_lock.locked()
        if problem.values[0] == 0:
            # Checked first, so that a regression fails instead of deadlocking.
            assert not batching._get_locks(get_device()).running.locked()
            nested = fit_all([prepare_mean([1, 1]), prepare_mean([2, 2, 2])])
            assert nested == [(1, True), (2, False)]
        return run_single(problem, progress)

    # There is memory for a stack of one in float32, but not in float64.
    monkeypatch.setattr(devices, "get_free_bytes", lambda: 12e6)
    monkeypatch.setattr(MeanProblem, "run_single", run_nested)
    assert fit_all([prepare_mean([0, 0, 0])]) == [(0, False)]
    assert not shared_lock.locked()


def test_an_accurate_memory_estimate_measures_one_batch_size():
    measured = []

    def measure_bytes(size):
        measured.append(size)
        return 10 * size

    assert devices.choose_batch_size(1000, 12, measure_bytes, 4000) == 250
    assert measured == [250]
    assert devices.choose_batch_size(1000, 1, measure_bytes, 4000) == 334
    assert devices.choose_batch_size(1000, 1, measure_bytes, 9) == 0


def test_free_memory_comes_from_the_devices_statistics(monkeypatch):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": 1000, "bytes_in_use": 200}

    monkeypatch.setattr(devices, "get_device", Device)
    assert 600 < devices.get_free_bytes() < 800


def raise_out_of_memory(*arguments):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


def test_a_stack_whose_allocation_fails_is_halved(switch_backend, stack_sizes, monkeypatch):
    switch_backend("gpu")
    monkeypatch.setattr(
        jax,
        "block_until_ready",
        lambda output: output if len(output) < 3 else raise_out_of_memory(),
    )
    assert fit_all([prepare_mean([k, k]) for k in range(4)]) == [(k, True) for k in range(4)]
    assert stack_sizes == [4, 2, 2]


def test_a_failed_allocation_in_a_single_fit_is_an_input_error(monkeypatch):
    monkeypatch.setattr(MeanProblem, "run_single", raise_out_of_memory)
    with pytest.raises(bc.InputError, match=r"ran out of memory on .*sample of the rows"):
        prepare_mean([1, 2]).fit()


@pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning")
def test_chains_are_split_or_rejected_by_the_free_memory(switch_backend, monkeypatch, compilations):
    sample = REGRESSION()
    fit = partial(BART, sample.data, **sample.roles, chains=3, progress=False)
    expected = fit()
    group_sizes, run = [], driver._SamplingJob.run_chains
    monkeypatch.setattr(
        driver._SamplingJob, "run_chains", lambda j, k: group_sizes.append(k.size) or run(j, k)
    )
    with use_backend("gpu"):
        # Each chain has a buffer of about 2 MB for its draws.
        monkeypatch.setattr(driver, "_UNMEASURED_FRACTION", 0)
        monkeypatch.setattr(devices, "get_free_bytes", lambda: 5.5e6)
        prepared = bc.bart.prepare(*fit.args, **fit.keywords)
        compilations.clear()
        result = prepared.fit()
        # One for three chains, which do not fit, and one that both measures and runs two.
        assert [each["fun_name"] for each in compilations].count("jit(_advance_batch)") <= 2
        monkeypatch.setattr(devices, "get_free_bytes", lambda: 1e5)
        with pytest.raises(bc.InputError, match=r"One chain on 128 rows would take.*num_trees"):
            prepared.fit()
        compilations.clear()
        monkeypatch.setattr(devices, "get_free_bytes", lambda: 1e3)
        with pytest.raises(bc.InputError, match="One chain of 4 trees"):
            fit()
        assert not compilations
    assert group_sizes == [2, 2]
    assert_same_effect(result.predict(), expected.predict(), atol=1e-3)


@pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning")
def test_batched_chains_with_random_effects_agree_with_separate_chains():
    sample = REGRESSION()
    options = {"random_effects": np.arange(100) % 20, "progress": False}
    fit = partial(BART, sample.data, **sample.roles, **options)
    with use_backend("cpu"):
        expected = fit().predict()
    with use_backend("gpu"):
        assert_same_effect(fit().predict(), expected, atol=1e-3)


def draw_some_invalid(seed):
    sample = REGRESSION(seed=seed)
    if seed == derive_replication_seeds(0, 1)[0]:
        sample.data["y"] = np.inf
    return sample


def test_failures_and_checkpoints_work_in_stacks(
    switch_backend, unbatched_replications, stack_sizes, tmp_path
):
    switch_backend("gpu")
    call = partial(run_study, draw_some_invalid, {"bart": BART}, batch_size=2, checkpoint=tmp_path)
    with pytest.warns(bc.BayescateWarning, match="1 of 2 fits failed"):
        first = call(2)
    with pytest.warns(bc.BayescateWarning, match="1 of 4 fits failed"):
        resumed = call(4)
    # Each call first fits the reference replication.
    assert (unbatched_replications, stack_sizes) == ([1], [1, 2, 1, 2])
    assert "infinite in 100 rows" in resumed.failures["error"].item()
    pd.testing.assert_frame_equal(resumed.results[:2], first.results)


STACK_STAGES = ["reduction", "padding", "tracing", "compilation", "execution"]


def inject_failure(stage, error_type, monkeypatch):
    """Return a function for `run_mean_study` whose stacks raise `error_type` at `stage`."""

    def raise_error(*arguments, **keywords):
        raise error_type

    def prepare(number):
        # No other test compiles this shape, and each stage has its own.
        prepared = prepare_mean([number] * (10 + STACK_STAGES.index(stage)))
        return replace(prepared, reduce_problem=raise_error) if stage == "reduction" else prepared

    targets = {
        "padding": (MeanProblem, "pad_to_common_shape"),
        "tracing": (MeanProblem, "run"),
        "compilation": (jax.stages.Lowered, "compile"),
        "execution": (jax, "block_until_ready"),
    }
    if stage in targets:
        monkeypatch.setattr(*targets[stage], raise_error)
    return prepare


@pytest.mark.parametrize("stage", STACK_STAGES)
def test_a_failed_stack_runs_again_as_single_fits(stage, switch_backend, monkeypatch, caplog):
    switch_backend("gpu")
    run_single = MeanProblem.run_single

    def reject_third_replication(problem, progress):
        if problem.values[0] == 2:
            raise bc.InputError("invalid replication")
        return run_single(problem, progress)

    monkeypatch.setattr(MeanProblem, "run_single", reject_third_replication)
    with pytest.warns(bc.BayescateWarning, match="1 of 4 fits failed"):
        result = run_mean_study(inject_failure(stage, RuntimeError, monkeypatch))
    assert result.results["estimate"].dropna().tolist() == [0, 1, 3]
    assert "invalid replication" in result.failures["error"].item()
    assert (batching.STACK_FAILURE in caplog.text) == (stage != "reduction")


@pytest.mark.parametrize("error_type", [CancelledError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", STACK_STAGES)
def test_cancellation_propagates_from_a_stack(stage, error_type, switch_backend, monkeypatch):
    switch_backend("gpu")
    with pytest.raises(error_type):
        run_mean_study(inject_failure(stage, error_type, monkeypatch))


def test_fit_all_raises_the_error_of_a_stack(switch_backend, monkeypatch):
    switch_backend("gpu")
    with pytest.raises(ZeroDivisionError):
        fit_all([inject_failure("execution", ZeroDivisionError, monkeypatch)(0)])


def test_the_next_batch_is_prepared_while_a_stack_runs(switch_backend, monkeypatch):
    switch_backend("gpu")
    has_drawn_last, block_until_ready = threading.Event(), jax.block_until_ready

    def draw_sample(seed):
        if seed == derive_replication_seeds(0, 3)[0]:
            has_drawn_last.set()
        return REGRESSION(seed=seed)

    def wait_for_next_batch(output):
        assert has_drawn_last.wait(60)
        return block_until_ready(output)

    monkeypatch.setattr(jax, "block_until_ready", wait_for_next_batch)
    assert run_study(draw_sample, {"bart": BART}, 4, batch_size=2).failures.empty


def test_an_interrupt_cancels_the_remaining_batches(switch_backend, monkeypatch, stack_sizes):
    switch_backend("gpu")
    errors, is_held, is_interrupted = [], threading.Event(), threading.Event()
    run_prepared, has_ended = Batch.run_prepared, threading.Semaphore(0)

    def block_later_batches(batch, runner, ready):
        if batch.numbers[0] == 0:
            is_held.wait(60)
            return run_prepared(batch, runner, ready)
        is_held.set()
        is_interrupted.wait(60)
        try:
            return run_prepared(batch, runner, ready)
        except CancelledError as error:
            errors.append(error)
            raise
        finally:
            has_ended.release()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Batch, "run_prepared", block_later_batches)
    monkeypatch.setattr(simulate.runner.tqdm, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_study(REGRESSION, {"bart": BART}, 20, batch_size=2)
    is_interrupted.set()
    assert has_ended.acquire(timeout=60)
    assert errors
    assert stack_sizes == [2]


def report_backend(data, **roles):
    return float(get_backend().name == "gpu")


@pytest.mark.slow
def test_another_process_uses_the_callers_backend():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        call = partial(run_study, OBSERVATIONAL, report_backend, 1, executor=executor)
        with use_backend("gpu"):
            assert call().results["estimate"].item() == 1
        assert call().results["estimate"].item() == (get_backend().name == "gpu")


def check_two_devices():
    """Runs in a process that has two CPU devices."""
    first, second = jax.devices()
    used, unstack = [], batching.unstack

    def record_device(output):
        (device,) = jax.tree.leaves(output)[0].devices()
        assert device == get_device()
        used.append(device)
        return unstack(output)

    batching.unstack = record_device
    with use_backend("gpu"), disable_optimizations():
        on_both = run_study(REGRESSION, {"bart": BART}, 4)
        assert sorted(used, key=lambda device: device.id) == [first, second]
        used.clear()
        fit_all([prepare_mean([k, k]) for k in range(4)])
        assert set(used) == {first, second}
        used.clear()
        with jax.default_device(second):
            on_second = run_study(REGRESSION, {"bart": BART}, 4, batch_size=2)
        assert used == [second, second]
    pd.testing.assert_frame_equal(get_results(on_both), get_results(on_second))
    with jax.default_device(second):
        in_threads = run_study(OBSERVATIONAL, lambda data, **roles: get_device().id, 2)
    assert in_threads.results["estimate"].tolist() == [1, 1]


@pytest.mark.slow
def test_a_study_uses_every_device_or_the_default_one():
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    command = [sys.executable, "-c", "import test_batching; test_batching.check_two_devices()"]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)

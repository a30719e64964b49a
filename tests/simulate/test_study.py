import os
import signal
import subprocess
import sys
import time
import types
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bayescate as bc
from bayescate import simulate
from bayescate.simulate.replication import derive_replication_seeds

DESIGNS = {
    "step": partial(simulate.knaus, 200, setup=3),
    "sine": partial(simulate.knaus, 200, setup=2),
}
WEIGHTING = partial(bc.aipw, propensity="propensity", arm_outcomes={0: 0.0, 1: 0.0})
run_study = partial(simulate.study, progress=False)


def get_results(result):
    return result.results.drop(columns="seconds")


def draw_normal_sample(seed):
    data = pd.DataFrame({"y": np.random.default_rng(seed).normal(1, 2, 16)})
    return simulate.Sample(data, {"outcome": "y"}, data["y"], data["y"], ate=1.0)


def estimate_shifted_mean(data, outcome, shift=0.25):
    mean = data[outcome].mean() + shift
    return mean, mean - 0.98, mean + 0.98


def test_the_table_and_its_errors_match_closed_forms():
    from scipy.stats import norm

    count = 4000
    row = (
        run_study(draw_normal_sample, estimate_shifted_mean, count)
        .table()
        .loc["draw_normal_sample", "estimate_shifted_mean"]
    )
    coverage, rmse = norm.cdf(1.46) - norm.cdf(-2.46), np.hypot(0.5, 0.25)
    expected = {
        "bias": (0.25, 0.5),
        "variance": (0.25, 0.25 * 2**0.5),
        "rmse": (rmse, np.sqrt(2 * 0.5**4 + 4 * 0.25**2 * 0.5**2) / (2 * rmse)),
        "coverage": (coverage, np.sqrt(coverage * (1 - coverage))),
    }
    for name, (value, standard_deviation) in expected.items():
        assert row[name] == pytest.approx(value, abs=4 * standard_deviation / count**0.5)
        assert row[f"{name}_mcse"] == pytest.approx(standard_deviation / count**0.5, rel=0.12)
    assert row["size"] == pytest.approx(1.96)


def test_a_replication_matches_a_direct_fit_for_any_batch_size():
    estimators = {"weighting": WEIGHTING, "zero": lambda data, **roles: 0}
    result = run_study(DESIGNS, estimators, 7, seed=3, level=0.9)
    more = get_results(run_study(DESIGNS, estimators, 9, seed=3, level=0.9, batch_size=4))
    pd.testing.assert_frame_equal(
        get_results(result), more.query("replication < 7").reset_index(drop=True)
    )

    sample = DESIGNS["sine"](seed=derive_replication_seeds(3, 5)[0])
    ate = WEIGHTING(sample.data, **sample.roles).ate(level=0.9)
    row = result.results.set_index(["design", "estimator", "replication"]).loc[
        "sine", "weighting", 5
    ]
    assert row[["truth", "estimate", "lower"]].tolist() == [0, ate.estimate, ate.lower]
    assert row["rows_mse"] == pytest.approx(np.mean((ate.estimate - sample.cate) ** 2))
    zero = result.table().loc["step", "zero"]
    assert zero["rmse"] == 0.75
    assert np.isnan(
        [zero["coverage"], result.table("cate").loc[("step", "weighting"), "coverage"]]
    ).all()
    assert [label.get_text() for label in result.plot().get_yticklabels()] == ["step", "sine"]


def test_failures_and_warnings_are_recorded_and_counted():
    def estimate_or_fail(data, seed, **roles):
        if seed % 8 < 2:
            raise RuntimeError("no luck")
        return np.nan if seed % 8 < 4 else WEIGHTING(data, **roles, clip=0.45)

    with pytest.warns(bc.BayescateWarning, match="4 of 8 fits failed") as raised:
        result = run_study(DESIGNS["sine"], estimate_or_fail, 8)
    assert len(raised) == 1
    assert result.table().iloc[0][["replications", "failed", "warned"]].tolist() == [8, 4, 4]
    assert result.failures["error"].str.contains("RuntimeError: no luck").sum() == 2


def test_a_scalar_estimate_for_a_design_with_no_treatment_is_reported():
    with pytest.warns(bc.BayescateWarning, match="no treatment.*gave a float") as raised:
        run_study(partial(simulate.friedman, 20), lambda data, **roles: 1.0, 1)
    assert raised[0].filename == __file__


def estimate_mean_slowly(data, outcome):
    time.sleep(0.02)
    return estimate_shifted_mean(data, outcome)


def test_a_killed_study_resumes_to_the_same_table(tmp_path):
    call = f"run_study(draw_normal_sample, estimate_mean_slowly, 100, checkpoint={str(tmp_path)!r})"
    script = f"from test_study import *; {call}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent) as process:
        while len(list(tmp_path.glob("batch-*.json"))) < 5 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    saved = {path: path.read_text() for path in tmp_path.glob("batch-*.json")}
    assert 5 <= len(saved) < 50
    (tmp_path / "batch-0.json.part").write_text("[{")

    resumed = run_study(
        draw_normal_sample, estimate_mean_slowly, 100, checkpoint=tmp_path, batch_size=1
    )
    pd.testing.assert_frame_equal(
        get_results(resumed), get_results(run_study(draw_normal_sample, estimate_mean_slowly, 100))
    )
    assert len(list(tmp_path.glob("batch-*.json"))) == 100 - len(saved)


def test_another_studys_checkpoint_is_rejected(tmp_path):
    def make_estimator(shift):
        return lambda data, outcome: estimate_shifted_mean(data, outcome, shift)

    first = {
        "designs": {"d": draw_normal_sample},
        "estimators": {"e": make_estimator(0)},
        "replications": 2,
    }
    run_study(**first, checkpoint=tmp_path)
    run_study(
        **first | {"estimators": {"e": make_estimator(0)}, "replications": 3}, checkpoint=tmp_path
    )
    for change, cause in [
        ({"seed": 1}, "seed"),
        ({"level": 0.9}, "level"),
        ({"estimators": {"e": make_estimator(1)}}, "the estimator e"),
        ({"estimators": {"e": lambda data, outcome: 0}}, "the estimator e"),
        ({"designs": {"d": DESIGNS["step"]}}, "the design d"),
    ]:
        with pytest.raises(bc.InputError, match=f"differs in '{cause}'"):
            run_study(**first | change, checkpoint=tmp_path)
    next(tmp_path.glob("batch-*.json")).write_text("[{")
    with pytest.raises(bc.InputError, match="damaged"):
        run_study(**first, checkpoint=tmp_path)


def test_a_checkpoint_notices_a_global_that_only_an_inner_function_reads(tmp_path):
    namespace = {"SHIFT": 0}
    estimator = eval("lambda data, outcome: max(y + SHIFT for y in data[outcome])", namespace)
    run_study(draw_normal_sample, estimator, 2, checkpoint=tmp_path)
    namespace["SHIFT"] = 1
    with pytest.raises(bc.InputError, match="differs in"):
        run_study(draw_normal_sample, estimator, 2, checkpoint=tmp_path)


def create_external_estimator(shift):
    module = types.ModuleType("helpers")
    exec(f"def add_shift(value): return value + {shift}", vars(module))
    return lambda data, outcome: module.add_shift(data[outcome].mean())


def create_callable_estimator(shift):
    return type("Estimator", (), {"__call__": lambda self, data, outcome: shift})()


def bind_column(convert, shift):
    """Change one middle value, which a truncated `repr` omits."""
    values = np.zeros(5000)
    values[2500] = shift
    return partial(
        lambda data, outcome, column: float(np.sum(np.asarray(column))), column=convert(values)
    )


def bind_generator(seed):
    return partial(lambda data, outcome, rng: rng.normal(), rng=np.random.default_rng(seed))


@pytest.mark.parametrize(
    "create_estimator",
    [
        create_external_estimator,
        create_callable_estimator,
        partial(bind_column, pl.DataFrame),
        partial(bind_column, lambda values: pa.table({"x": values})),
        partial(bind_column, jax.device_put),
        bind_generator,
    ],
    ids=["module", "call", "polars", "arrow", "jax", "generator"],
)
def test_a_checkpoint_resumes_only_an_unchanged_estimator(create_estimator, tmp_path):
    first = run_study(draw_normal_sample, {"e": create_estimator(0)}, 2, checkpoint=tmp_path)
    second = run_study(draw_normal_sample, {"e": create_estimator(0)}, 2, checkpoint=tmp_path)
    assert get_results(first)["estimate"].notna().all()
    pd.testing.assert_frame_equal(get_results(first), get_results(second))
    with pytest.raises(bc.InputError, match="differs in"):
        run_study(draw_normal_sample, {"e": create_estimator(1)}, 2, checkpoint=tmp_path)


def test_an_unseeded_estimator_resumes(tmp_path):
    estimators = {"unseeded": lambda data, outcome: np.random.default_rng().normal()}
    first = run_study(draw_normal_sample, estimators, 2, checkpoint=tmp_path)
    resumed = run_study(draw_normal_sample, estimators, 3, checkpoint=tmp_path)
    pd.testing.assert_frame_equal(get_results(resumed)[:2], get_results(first))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_dask_cluster_gives_the_serial_results_though_a_worker_is_killed(tmp_path):
    from distributed import Client, LocalCluster

    weighting, parent, kill_seed = WEIGHTING, os.getpid(), derive_replication_seeds(0, 6)[1]

    def kill_worker_once(data, seed, **roles):
        if seed == kill_seed and os.getpid() != parent and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return weighting(data, **roles)

    estimators = {"plain": weighting, "dies once": kill_worker_once}
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options, local_directory=tmp_path) as cluster, Client(cluster) as client:
        distributed_result = run_study(DESIGNS, estimators, 12, executor=client.get_executor())
    assert (tmp_path / "died").exists()
    pd.testing.assert_frame_equal(
        get_results(distributed_result), get_results(run_study(DESIGNS, estimators, 12))
    )


@pytest.mark.parametrize(
    ("designs", "estimators", "message"),
    [
        (simulate.kennedy(20), WEIGHTING, "do not call it"),
        (lambda seed: pd.DataFrame(), WEIGHTING, "must return a simulate.Sample"),
        (simulate.kennedy, [lambda data: 0, lambda data: 1], "same name"),
    ],
)
def test_invalid_study_arguments_are_rejected(designs, estimators, message):
    with pytest.raises(bc.InputError, match=message):
        run_study(designs, estimators)

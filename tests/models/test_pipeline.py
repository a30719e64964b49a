"""Prepare, run and finish."""

import dataclasses
import inspect
import pickle

import jax
import pytest
from reference import assert_same_effect, simulate_survey

import bayescate as bc
from bayescate.models import fit_all, run, stack, unstack

SHORT_CHAINS = {"chains": 2, "warmup": 1, "draws": 2, "progress": False, "outcome": "y"}
SMALL_FOREST = bc.ForestPrior(num_trees=20)
COVARIATES = ["age", "income", "region", "owner"]


def test_a_second_fit_of_about_the_same_shape_compiles_nothing(
    method, estimators, frame, compilations
):
    def query_fit(fit):
        fit.predict()
        repr(fit)

    # Not a shared fit, whose programs may have been evicted from the cache.
    query_fit(estimators[method](frame))
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations, "the listener must see compilations"
    compilations.clear()
    prior = bc.ForestPrior(
        alpha=0.8, beta=1.5, min_leaf=3, variance=0.7, max_depth=20, feature_weights={"age": 2}
    )
    changes = {
        "xbart": {"forest": dataclasses.replace(prior, num_trees=20)},
        "bcf": {"effect": dataclasses.replace(prior, num_trees=20), "sweeps": 3, "thin": 2},
        "xbcf": {"prognostic": prior},
        "bart_rdd": {"effect": prior, "bandwidth": 0.97, "min_side": 4},
        "paper": {"effect": prior, "bandwidth": 0.35, "min_side": 4, "strip_share": 0.8},
    }[method]
    query_fit(estimators[method](simulate_survey(580, seed=1), seed=5, **changes))
    assert not compilations


@pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning")
@pytest.mark.parametrize(
    ("estimator", "roles"),
    [
        (bc.xbart, [{"forest": SMALL_FOREST}] * 2),
        (
            bc.bcf,
            [{"treatment": "z", "sweeps": 1, "prognostic": SMALL_FOREST, "effect": SMALL_FOREST}]
            * 2,
        ),
        (
            bc.bart_rdd,
            [{"running": "score", "preset": "paper", "bandwidth": h} for h in (0.3, 0.4)],
        ),
    ],
)
@pytest.mark.slow
@pytest.mark.extended
def test_run_under_vmap_agrees_with_single_fits(estimator, roles):
    calls = [
        {
            "data": simulate_survey(rows, seed),
            "covariates": COVARIATES,
            "seed": seed,
            **SHORT_CHAINS,
            **role_options,
        }
        for rows, seed, role_options in zip((600, 570), (1, 2), roles, strict=True)
    ]
    prepared = [estimator.prepare(**call) for call in calls]
    outputs = jax.jit(jax.vmap(run))(stack([each.problem for each in prepared]))
    for each, output, call in zip(prepared, unstack(outputs), calls, strict=True):
        assert_same_effect(each.finish(output).predict(), estimator(**call).predict(), atol=1e-3)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_many_fits_agree_whether_threaded_or_batched(monkeypatch, switch_backend):
    batch = [
        bc.bart_rdd.prepare(
            simulate_survey(rows), running="score", bandwidth=1.0, sampler="mcmc", **SHORT_CHAINS
        )
        for rows in (100, 110, 200)
    ]
    threaded = fit_all(batch)
    switch_backend("gpu")
    batched = fit_all(batch)
    switch_backend("cpu")
    for first, second in zip(threaded, batched, strict=True):
        assert_same_effect(first.ate(), second.ate(), atol=1e-2)


def test_problems_of_different_shapes_do_not_stack():
    problems = [
        bc.xbart.prepare(simulate_survey(rows), "y", covariates="age").problem
        for rows in (100, 900)
    ]
    with pytest.raises(bc.InputError, match="Problem 1 differs"):
        stack(problems)


def test_the_seed_fixes_the_result(method, estimators, fits, frame):
    assert_same_effect(estimators[method](frame).predict(), fits[method].predict())
    assert (
        not estimators[method](frame, seed=1)
        .predict()
        .estimate.equals(fits[method].predict().estimate)
    )


@pytest.mark.slow
def test_a_fit_works_with_64_bit_jax(estimators, fits, frame):
    jax.config.update("jax_enable_x64", True)
    try:
        effects = estimators["bcf"](frame).gate("owner")
    finally:
        jax.config.update("jax_enable_x64", False)
    assert_same_effect(effects, fits["bcf"].gate("owner"), atol=0.2)


def test_fits_and_estimators_pickle(method, fits):
    assert_same_effect(pickle.loads(pickle.dumps(fits[method])).predict(), fits[method].predict())
    estimator = bc.bart_rdd if method == "paper" else getattr(bc, method)
    assert pickle.loads(pickle.dumps(estimator)) is estimator
    assert inspect.signature(estimator).return_annotation is type(fits[method])


def test_the_progress_bar_can_be_turned_off(estimators, frame, capsys):
    estimators["xbart"](frame, progress=False)
    assert capsys.readouterr() == ("", "")
    estimators["xbart"](frame, progress=True)
    assert "/60" in capsys.readouterr().err

"""A request over a size or memory limit is rejected before compilation."""

import tracemalloc

import every_estimator as every
import numpy as np
import pandas as pd
import pytest

import bayescate as bc
from bayescate.data import memory


@pytest.fixture
def low_memory_limit(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**8)


@pytest.fixture(scope="module")
def large_frame(frame):
    return frame.iloc[np.arange(60_000) % 600].reset_index(drop=True)


@pytest.mark.parametrize("name", every.ALL)
def test_too_many_rows_columns_or_levels_are_rejected(name, large_frame, compilations):
    with pytest.raises(bc.InputError, match=r"16,777,217 rows.*16,777,216.*sample"):
        every.fit_estimator(name, np.broadcast_to(0.0, (2**24 + 1, 1)))
    with pytest.raises(bc.InputError, match="60,001 covariates, and the limit is 60,000"):
        every.fit_estimator(name, large_frame[:600], covariates=range(60_001))
    with pytest.raises(bc.InputError, match=r"4,097 levels.*4,096.*merge"):
        every.fit_estimator(
            name, large_frame[:9000].assign(region=[f"r{k % 4097}" for k in range(9000)])
        )
    assert not compilations


@pytest.mark.parametrize("name", every.BAYESIAN)
def test_too_many_draws_are_rejected(name, frame, compilations):
    with pytest.raises(bc.InputError, match=r"over 1,000,000 draws.*raise thin"):
        every.fit_estimator(name, frame, chains=4, draws=250_001)
    with pytest.raises(bc.InputError, match="Lower warmup, draws or thin"):
        every.fit_estimator(name, frame, thin=2**30)
    assert not compilations


@pytest.mark.parametrize("name", [name for name in every.BAYESIAN if name != "spline_rdd"])
def test_forests_over_any_memory_limit_are_rejected(name, frame, compilations):
    option = "prognostic" if name in ("bcf", "xbcf", "bart_rdd", "paper") else "forest"
    with pytest.raises(bc.InputError, match=r"GB of memory.*num_trees"):
        every.fit_estimator(name, frame, **{option: bc.ForestPrior(num_trees=2**31 - 1)})
    assert not compilations


@pytest.mark.usefixtures("low_memory_limit")
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bart", {"draws": 100_000}, "Storing 200,000 draws of 20 trees"),
        ("bart", {"draws": 2000, "random_effects": "town"}, "and 4,000 random effects"),
        (
            "bcf",
            {"prognostic": bc.ForestPrior(num_trees=2000), "likelihood": "normal"},
            "2 chains of 2,020 trees",
        ),
        ("causal_forest", {"num_trees": 5000}, "Lower num_trees or sample_fraction"),
        ("aipw", {"repeats": 100}, "Lower repeats"),
        ("local_polynomial", {"covariates": "town", "categorical": "town"}, "3,999 columns"),
        ("local_polynomial", {"categorical": "age"}, "rows far from the cutoff"),
        ("spline_rdd", {"covariates": "town", "categorical": "town"}, "Merge rare levels"),
    ],
)
def test_a_fit_over_the_memory_limit_is_rejected(name, changes, message, large_frame, compilations):
    with pytest.raises(bc.InputError, match=message):
        every.fit_estimator(name, large_frame.assign(town=large_frame.index % 4000), **changes)
    assert not compilations


@pytest.mark.usefixtures("low_memory_limit")
def test_summaries_of_many_rows_need_no_array_of_their_draws(frame, large_frame, monkeypatch):
    monkeypatch.setattr(bc.runtime.strategy, "get_thread_count", lambda: 1)
    fit = every.fit_estimator("bart", frame, draws=1000)
    fit.predict(large_frame[:4096])
    tracemalloc.start()
    try:
        effect = fit.predict(large_frame)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2000 * len(large_frame) / 2
    pd.testing.assert_series_equal(effect.upper[:600], fit.predict(large_frame[:600]).upper)
    with pytest.raises(bc.InputError, match=r"2,000 draws of 60,000 rows.*1\.0 GB.*fewer rows"):
        _ = effect.draws

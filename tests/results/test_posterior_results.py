"""A Bayesian fit's results against direct calculations from its draws."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from reference import assert_same_effect
from saved.checks import SMALL_FIT_PATH
from scipy import stats

import bayescate as bc
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term
from bayescate.trees import Features


@pytest.fixture(params=["bcf", "xbcf"])
def fit(fits, request):
    return fits[request.param]


def test_intervals_summarise_the_draws(fit, frame):
    cate = fit.cate(level=0.8)
    assert cate.draws.dims == ("chain", "draw", "unit")
    assert cate.draws.shape == (2, 20, 600)
    assert cate.lower.index.equals(frame.index)
    draws = cate.draws.to_numpy().reshape(40, -1)
    expected = [
        draws.mean(axis=0),
        draws.std(axis=0, ddof=1),
        *np.quantile(draws, [0.1, 0.9], axis=0),
    ]
    np.testing.assert_allclose(cate.to_frame().T, expected, atol=1e-5)
    assert "80%" in repr(cate)
    assert isinstance(fit.ate().estimate, float)


def test_many_chunks_of_rows_agree_with_one(fit, frame):
    many = fit.cate(pd.concat([frame] * 15)).to_frame()
    np.testing.assert_allclose(many, np.tile(fit.cate().to_frame(), (15, 1)), atol=1e-6)


def test_the_effect_is_treated_minus_control_draw_by_draw(fit, frame):
    difference = fit.predict(frame, treatment=1).draws - fit.predict(frame, treatment=0).draws
    np.testing.assert_allclose(fit.cate().draws, difference, atol=1e-4)


@pytest.mark.parametrize("target", ["all", "treated", "control", "overlap"])
def test_sample_averages_weight_the_right_rows(fit, frame, target):
    weight = {
        "all": frame["z"] * 0 + 1,
        "treated": frame["z"],
        "control": 1 - frame["z"],
        "overlap": fit.propensity * (1 - fit.propensity),
    }[target]
    draws = fit.cate().draws.to_numpy()
    np.testing.assert_allclose(
        fit.ate(target, population=False).draws, np.average(draws, -1, weight), atol=1e-5
    )
    by_region = fit.gate("region", target, population=False)
    for region in ("east", "west"):
        expected = np.average(draws, -1, weight * (frame["region"] == region))
        np.testing.assert_allclose(by_region.draws.sel(unit=region), expected, atol=1e-5)


def test_the_population_average_adds_the_bootstraps_variance(estimators, frame):
    fit = estimators["xbcf"](frame, draws=500)
    standard_deviation = np.sqrt(fit.cate().draws.var("unit") / (len(frame) + 1))
    extra = (fit.ate().draws - fit.ate(population=False).draws) / standard_deviation
    assert stats.kstest(np.ravel(extra), stats.norm.cdf).pvalue > 1e-4
    np.testing.assert_allclose(
        fit.gate(np.zeros(len(frame))).draws[..., 0], fit.ate().draws, atol=1e-6
    )


def test_averages_and_regressions_share_one_bootstrap_over_many_chunks():
    rng, rows, draws = np.random.default_rng(0), 5000, 6
    basis, slopes = rng.normal(size=(rows, 3)), rng.normal(size=(draws, 3))
    group, weight = rng.integers(0, 2, rows), rng.uniform(0.5, 2, rows)
    features = Features(np.ones((1, rows), np.uint8), 1, 8)
    surface = PosteriorFunction(
        (Term(slopes, basis="x"),), Rows(features, columns={"x": basis.T}), chains=1
    )
    # A seed must keep its weights, however the rows are divided for the work.
    streams = [np.random.SeedSequence(7, spawn_key=(2, start)) for start in (0, 4096)]
    random = np.hstack(
        [
            np.random.default_rng(stream).standard_exponential((draws, size), np.float32)
            for stream, size in zip(streams, (4096, rows - 4096), strict=True)
        ]
    )
    indicators, values = np.eye(2)[group], slopes @ basis.T
    expected = (values * weight * random) @ indicators / ((weight * random) @ indicators)
    np.testing.assert_allclose(
        surface.compute_averages(group, weight, 7)[-1][0], expected, atol=1e-6
    )
    on_group = np.column_stack([np.ones(rows), group])
    actual = surface.compute_regressions(on_group, weight, 7)[0].cumsum(axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_predictions_at_a_cutoff_say_which_rows_are_from_new_groups(estimators, frame):
    sites = frame.assign(site=np.arange(len(frame)) % 10)
    fit = estimators["bart_rdd"](sites, random_effects="site")
    assert "averaged over groups for 5 rows" in fit.predict(frame[:5]).estimand
    assert "groups" not in fit.predict(sites[:5]).estimand


def test_contrasts_are_taken_within_draws(fit, frame):
    groups = fit.gate("owner")
    contrast = groups.contrast(1, 0)
    np.testing.assert_allclose(contrast.draws, groups.draws.sel(unit=1) - groups.draws.sel(unit=0))
    assert contrast.lower < 2 < contrast.upper
    cate, (a, b) = fit.cate(), frame.index[[4, 90]]
    assert cate.contrast(a, b).estimate == pytest.approx(
        cate.estimate[a] - cate.estimate[b], abs=1e-5
    )


def test_groups_keep_their_order_and_their_missing_label(fit, frame):
    bands = pd.cut(frame["income"], [0, 1, np.inf], labels=["low", "high"])
    assert fit.gate(bands).estimate.index.astype(object).fillna("none").tolist() == [
        "low",
        "high",
        "none",
    ]


def test_group_effects_at_a_cutoff_average_over_the_strip(fits, frame):
    fit = fits["paper"]
    expected = fit.cate().estimate.groupby(frame["region"]).mean()
    np.testing.assert_allclose(fit.gate("region", population=False).estimate, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda fits, frame: fits["xbcf"].gate("Region"), "Did you mean 'region'"),
        (lambda fits, frame: fits["xbcf"].gate(frame["z"]), "only one arm"),
        (
            lambda fits, frame: fits["xbcf"].gate(frame["owner"].sort_index()),
            "index of the vector differs",
        ),
        (
            lambda fits, frame: fits["xbcf"].gate("region").contrast("east", "wets"),
            "Did you mean 'west'",
        ),
        (lambda fits, frame: fits["xbcf"].ate().contrast(0, 1), "single quantity"),
        (lambda fits, frame: fits["xbcf"].ate("treatd"), "Did you mean 'treated'"),
        (lambda fits, frame: fits["xbcf"].cate(level=95), "level must be"),
        (lambda fits, frame: fits["xbcf"].predict(frame.drop(columns="z")), "which arm"),
        (lambda fits, frame: fits["xbcf"].predict(frame.assign(z=2)), "levels are 0 and 1"),
        (lambda fits, frame: fits["paper"].ate("overlap"), "no overlap population"),
        (lambda fits, frame: fits["bcf"].ate(scale="ratio"), "no negative outcome"),
        (lambda fits, frame: fits["xbart"].ate(), "no treatment"),
    ],
)
def test_invalid_queries_are_rejected(fits, frame, query, message):
    with pytest.raises(bc.InputError, match=message):
        query(fits, frame)


def test_mutating_results_does_not_change_the_fit(fit):
    before = fit.ate()
    fit.ate().draws.values[:] = 0
    fit.to_inference_data()["posterior"]["ate"].values[:] = 0
    assert_same_effect(fit.ate(), before)
    with pytest.raises(AttributeError):
        fit.contrast = None


def test_arviz_reads_the_export(method, fits, frame):
    exported = fits[method].to_inference_data()
    name = "sigma" if method == "xbart" else "ate"
    table = az.summary(exported, round_to="none")
    assert table.loc[name, "mean"] == pytest.approx(
        fits[method].summary().table.loc[name, "estimate"]
    )
    assert np.isfinite(table["r_hat"]).all()
    az.plot_trace(exported)
    assert len(plt.gcf().axes) >= len(table)
    plt.close("all")
    np.testing.assert_array_equal(exported["observed_data"]["outcome"], frame["y"])
    assert dict(exported["sample_stats"].sizes) == {"chain": 2, "draw": 20}
    assert not hasattr(fits[method].to_inference_data(log_likelihood=False), "log_likelihood")


def test_the_optional_groups_follow_the_models_likelihood(fit, frame):
    exported = fit.to_inference_data(log_likelihood=True, posterior_predictive=True)
    sigmas = (
        exported["posterior"][name].to_numpy()[..., None]
        for name in ("sigma_treated", "sigma_control")
    )
    distribution = stats.norm(fit.predict().draws, np.where(frame["z"], *sigmas))
    np.testing.assert_allclose(
        exported["log_likelihood"]["outcome"], distribution.logpdf(frame["y"]), atol=1e-5
    )
    uniform = distribution.cdf(exported["posterior_predictive"]["outcome"]).ravel()
    assert stats.kstest(uniform, stats.uniform.cdf).pvalue > 1e-4


def test_markup_in_group_labels_is_escaped(estimators, frame):
    name = "<b>$x_{$"
    unusual_labels = frame.assign(region=frame["region"] + name).rename(columns={"region": name})
    fit = estimators["xbcf"](unusual_labels, covariates=["age", "income", name, "owner"])
    for displayed in (fit, fit.gate(name)):
        assert "&lt;b&gt;$x" in displayed._repr_html_()
        assert name not in displayed._repr_html_()
    ax = fit.gate(name).plot()
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == "east" + name


def test_a_propensity_is_rejected_for_the_fitted_rows():
    fit = bc.load(SMALL_FIT_PATH.with_name("xbcf.fit"))
    with pytest.raises(bc.InputError, match="propensity= is for new rows"):
        fit.cate(propensity=0.5)


def test_a_new_propensity_is_validated_and_does_not_change_an_additive_effect():
    fit = bc.load(SMALL_FIT_PATH.with_name("xbcf.fit"))
    rows = fit.inputs.covariates.head(3)
    assert_same_effect(fit.cate(rows, propensity=[0.1, 0.5, 0.9]), fit.cate(rows))
    with pytest.raises(bc.InputError, match="propensity has 2 values"):
        fit.cate(rows, propensity=[0.1, 0.5])
    with pytest.raises(bc.InputError, match="must be a probability"):
        fit.cate(rows, propensity=[0.1, 0.5, 9])

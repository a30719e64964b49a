"""The default `bart_rdd`, the unconstrained forests and the splines."""

import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_same_effect, iterate_stored_leaves, simulate_survey
from scipy import stats
from scipy.special import softmax

import bayescate as bc
from bayescate.models.rdd.cutoff import Cutoff
from bayescate.models.rdd.trend import TREND, TrendedStrip

pytestmark = pytest.mark.allow_unconverged


CHAIN_OPTIONS = {"chains": 2, "progress": False}
COVARIATES = ["age", "income", "region", "owner"]


def assert_near(effect, truth):
    assert np.all(np.abs(effect.estimate - truth) < 4 * effect.std_error)


@pytest.fixture(scope="module")
def rows():
    """A steep, curved trend whose slope varies, and an effect of 1 + owner."""
    data, rng = simulate_survey(1000, seed=1), np.random.default_rng(2)
    x, effect = data["score"], 1 + data["owner"]
    trend = (3 + data["age"] / 50) * x + 2 * x * x.abs() + data["region"].isin(["north", "west"])
    return data.assign(y=trend + (x >= 0) * effect + rng.normal(0, 0.4, 1000), effect=effect)


def fit_rows(estimator, data, **changes):
    roles = {"outcome": "y", "running": "score", "covariates": COVARIATES}
    return estimator(data, **roles | CHAIN_OPTIONS | changes)


@pytest.fixture(scope="module")
def default_fit(rows):
    return fit_rows(bc.bart_rdd, rows, bandwidth=0.95, min_side=12)


def assert_effects_are_jumps(fit, rows):
    above, below = (fit.predict(rows.assign(score=x)).draws for x in (0.0, -1e-12))
    np.testing.assert_allclose(fit.cate(rows.drop(columns="score")).draws, above - below, atol=2e-4)
    reported = fit.cate()
    assert_same_effect(fit.cate(rows.loc[reported.estimate.index]), reported, atol=1e-5)
    fitted = fit.predict()
    assert_same_effect(fit.predict(rows.loc[fitted.estimate.index]), fitted, atol=1e-4)


@pytest.mark.slow
def test_the_default_recovers_group_effects_under_a_steep_trend(default_fit, rows):
    groups = default_fit.gate("owner")
    assert_near(groups, [1, 2])
    assert groups.std_error.max() < 0.2
    assert_same_effect(default_fit.gate(rows["owner"]), groups)
    assert_effects_are_jumps(default_fit, rows)
    assert not default_fit.warnings


@pytest.mark.slow
def test_every_stored_leaf_has_rows_on_both_sides(default_fit):
    for forest in default_fit.forests.values():
        sides = [
            min(np.sum(leaf & default_fit.treated), np.sum(leaf & ~default_fit.treated))
            for _, leaf, _, _ in iterate_stored_leaves(forest, default_fit.inputs.features)
        ]
        assert min(sides) == 12


def test_the_default_describes_the_strip_alone(default_fit, rows):
    inside = rows["score"].abs() <= 0.95
    assert default_fit.cate().estimate.index.equals(rows.index[inside])
    mean = default_fit.predict(rows)
    assert mean.estimate.notna().equals(inside)
    assert f"NaN for {(~inside).sum()} rows beyond the strip" in mean.estimand
    scores = default_fit.to_inference_data()["log_likelihood"]["outcome"]
    assert scores.shape[-1] == inside.sum()
    assert scores.mean() == pytest.approx(-stats.norm(0, 0.4).entropy(), abs=0.1)


def test_quantile_bins_are_those_at_the_cutoff(default_fit, rows):
    distance = rows["score"].abs()
    cut = default_fit.gate(distance, bins=2).estimate.index[0].right
    in_strip = distance[default_fit.cate().estimate.index]
    share = np.average(in_strip <= cut, weights=default_fit.inference.population_weight)
    assert share == pytest.approx(0.5, abs=0.01)
    assert cut < in_strip.median() / 2


def test_the_summary_reports_the_local_polynomial_and_the_estimand(default_fit, rows):
    facts, local = default_fit.summary().facts, bc.local_polynomial(rows, "y", "score").ate()
    assert facts["Local polynomial"].startswith(f"{local.estimate:.4g}, ")
    assert f"{local.lower:.4g} to {local.upper:.4g}" in facts["Local polynomial"]
    assert "represent those at the cutoff" in facts["Estimand"]


def test_the_average_is_over_the_population_at_the_cutoff(rows):
    # The density and the share of owners both rise with x. The share at the cutoff is 0.2.
    rng = np.random.default_rng(3)
    x = rng.triangular(-0.4, 1, 1, 1000)
    owner = rng.random(1000) < 0.2 + x / 2
    y = (x >= 0) * 10 * owner + rng.normal(0, 0.4, 1000)
    fit = fit_rows(bc.bart_rdd, rows.assign(score=x, owner=1 * owner, y=y), bandwidth=1.0)
    assert_near(fit.ate(population=False), 10 * owner.mean())
    assert_near(fit.ate(), 2)
    assert fit.ate().upper < 10 * owner.mean()
    assert_same_effect(fit.ate("treated"), fit.ate(), atol=1e-5)


@pytest.mark.parametrize("centre", [0, 1.5])
def test_the_weights_target_the_cutoff_population_in_an_asymmetric_strip(centre):
    x = np.random.default_rng(0).normal(centre, 1, 4000)
    strip = TrendedStrip(Cutoff("x", 0.0, "above", "treated"), 6.0, np.abs(x).max())
    weight = strip.compute_population_weight(x)
    assert weight @ x == pytest.approx(0, abs=1e-4)
    assert weight @ x**2 < 0.2
    assert 1 / np.sum(weight**2) > 200


@pytest.mark.slow
def test_intervals_cover_when_one_side_has_few_rows():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        x = np.append(-rng.random(6), rng.random(114))
        data = pd.DataFrame({"x": x, "y": x + (x >= 0) + rng.normal(size=120)})
        run = {"bandwidth": 1.0, "sampler": "mcmc", "chains": 1, "warmup": 50, "draws": 200}
        effect = bc.bart_rdd(data, "y", "x", **CHAIN_OPTIONS | run).ate()
        covered.append(effect.lower < 1 < effect.upper)
    assert stats.binom(100, 0.95).cdf(sum(covered)) > 1e-3


@pytest.fixture(scope="module")
def curved_data():
    return bc.simulate.ludwig_miller_rd(1000).data


def integrate_jump_posterior(kernel, basis, precision, outcome, grid_size):
    """Return the jump's posterior mean and SD, by quadrature over the trend's three scales."""
    weighted = np.float64(basis) * precision
    gram, shift, jump = weighted @ basis.T, weighted @ outcome, np.eye(28)[14] - np.eye(28)[0]
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, grid_size)] * 3), axis=-1).reshape(-1, 3)
    sd = np.exp(np.float64(kernel.log_sd) + grid @ kernel.loadings.T)
    precision = np.eye(28) + sd[:, :, None] * gram * sd[:, None]
    solutions = np.linalg.solve(precision, np.stack([sd * shift, sd * jump], axis=-1)).T
    logs = np.sum(solutions[0].T * sd * shift, axis=1) - np.linalg.slogdet(precision)[1]
    weight = softmax(logs / 2 + np.float64(jax.vmap(kernel.log_prior)(grid)))
    means, variances = (np.sum(part.T * sd * jump, axis=1) for part in solutions)
    mean = weight @ means
    return mean, np.sqrt(weight @ (variances + (means - mean) ** 2))


def get_trend_problem(prepared, row_count):
    """Return the trend's kernel, its basis and the standardised outcome."""
    data = prepared.problem.data
    basis, outcome = data.columns[TREND][:, :row_count], data.outcome[:row_count]
    return prepared.problem.kernel.main.kernels[0], np.float64(basis), np.float64(outcome)


# With much noise, the lower tail of the curvature's prior determines the posterior.
@pytest.mark.parametrize("added_noise", [0, 8])
def test_the_trends_posterior_matches_quadrature(curved_data, added_noise):
    data = curved_data.assign(y=curved_data["y"] + added_noise * curved_data["w2"])
    options = {"bandwidth": 1.0, "likelihood": "normal", "draws": 2000, "progress": False}
    prepared = bc.bart_rdd.prepare(data, "y", "x", **options)
    fit, (kernel, basis, outcome) = prepared.fit(), get_trend_problem(prepared, 1000)
    # The noise variances are estimated precisely enough to treat as constants.
    variances = np.mean(fit.terms["noise"] * fit.terms["common_noise"], axis=0)
    precision = 1 / (variances @ prepared.problem.data.columns["zones"][:, :1000])
    mean, std_error = integrate_jump_posterior(kernel, basis, precision, outcome, 21)
    effect, unit = fit.ate(), fit.inputs.outcome.scale
    assert effect.estimate == pytest.approx(unit * mean, abs=0.1 * unit * std_error)
    assert effect.std_error == pytest.approx(unit * std_error, rel=0.06)
    assert_near(effect, -3.45)


def test_intervals_cover_curvature_that_is_too_small_to_detect():
    covered_count, replication_count = 0, 100
    for seed in range(replication_count):
        data = bc.simulate.ludwig_miller_rd(1000, noise=2.5, seed=seed).data
        prepared = bc.bart_rdd.prepare(data, "y", "x", bandwidth=1.0, likelihood="normal")
        kernel, basis, outcome = get_trend_problem(prepared, 1000)
        mean, std_error = integrate_jump_posterior(kernel, basis, 1.0, outcome, 9)
        expected = -3.45 * outcome.std() / data["y"].std(ddof=0)
        covered_count += abs(mean - expected) < 1.96 * std_error
    assert covered_count >= stats.binom.ppf(0.001, replication_count, 0.95)


@pytest.mark.parametrize("noise_source", ["covariate", "precision"])
def test_the_trends_prior_scales_with_the_unexplained_noise(curved_data, noise_source):
    quiet = curved_data["w3"]
    if noise_source == "covariate":
        noisy, options = quiet + 4 * curved_data["w2"], {"covariates": ["w2"]}
    else:
        noise_sd = np.where(curved_data.index % 10, 1, 20)
        noisy, options = quiet * noise_sd, {"precision": 1 / noise_sd**2}
    prior_sds = []
    for y, roles in [(quiet, {}), (noisy, options)]:
        prepared = bc.bart_rdd.prepare(
            curved_data.assign(y=y), "y", "x", bandwidth=1.0, likelihood="normal", **roles
        )
        kernel, _, outcome = get_trend_problem(prepared, 1000)
        prior_sds.append(np.exp(kernel.log_sd[2:14]) * y.std() / outcome.std())
    # The noisy outcome's standard deviation is over four times the quiet one's.
    assert np.all((prior_sds[1] > 0.9 * prior_sds[0]) & (prior_sds[1] < 1.5 * prior_sds[0]))


def test_the_chosen_strip_and_the_effect_follow_the_units(curved_data):
    fit = bc.bart_rdd(curved_data, "y", "x", **CHAIN_OPTIONS)
    rescaled = pd.DataFrame(
        {"days": 1e6 - 1e3 * curved_data["x"], "y": 1e9 + 1e3 * curved_data["y"]}
    )
    other = bc.bart_rdd(rescaled, "y", "days", cutoff=1e6, side="below", **CHAIN_OPTIONS)
    assert other.bandwidth == pytest.approx(1e3 * fit.bandwidth, rel=1e-4)
    assert fit.bandwidth < curved_data["x"].abs().max()
    np.testing.assert_allclose(other.ate().to_frame() / 1e3, fit.ate().to_frame(), atol=0.02)


def test_outcomes_outside_the_strip_do_not_affect_the_estimate(curved_data):
    with_outliers = curved_data.assign(y=curved_data["y"] + 1e6 * (curved_data["x"] < -0.9))
    first, second = (
        bc.bart_rdd(data, "y", "x", bandwidth=0.9, **CHAIN_OPTIONS)
        for data in (curved_data, with_outliers)
    )
    assert_same_effect(first.ate(), second.ate())
    with pytest.raises(bc.InputError, match=r"is 0 in all \d+ rows within 0.9"):
        bc.bart_rdd(curved_data.assign(y=curved_data["x"] < -0.9), "y", "x", bandwidth=0.9)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_a_nearly_exact_outcome_gives_its_jump(curved_data, noise):
    y = 5 * curved_data["x"] + 2 * (curved_data["x"] >= 0) + noise * curved_data["w2"]
    effect = bc.bart_rdd(curved_data.assign(y=y), "y", "x", bandwidth=1.0, **CHAIN_OPTIONS).ate()
    assert effect.lower < 2 < effect.upper < effect.lower + 1e-3


def test_a_binary_outcomes_effect_is_a_risk_difference(curved_data):
    data = curved_data.assign(y=curved_data["x"] + (curved_data["x"] >= 0) + curved_data["w2"] > 0)
    fit = bc.bart_rdd(data, "y", "x", bandwidth=1.0, sampler="mcmc", **CHAIN_OPTIONS)
    assert_near(fit.ate(), stats.norm.cdf(1) - 0.5)
    assert fit.ate().std_error < bc.local_polynomial(data, "y", "x").ate().std_error
    assert "risk difference" in fit.ate().estimand


def test_few_distinct_values_use_every_row_and_omit_the_local_polynomial(curved_data):
    x = np.resize(np.arange(-3, 3), 1000)
    with pytest.warns(bc.BayescateWarning, match="lie exactly on the cutoff and count as treated"):
        fit = bc.bart_rdd(
            curved_data.assign(x=x, y=x + (x >= 0) + curved_data["w2"]), "y", "x", **CHAIN_OPTIONS
        )
    assert fit.bandwidth == 3
    assert_near(fit.ate(), 1)
    assert fit.summary().facts["Local polynomial"].startswith("none")


@pytest.mark.parametrize("estimator", [bc.bart_rdd, bc.local_polynomial])
def test_a_small_mass_point_on_the_cutoff_is_reported(curved_data, estimator):
    data = curved_data.assign(x=np.where(curved_data.index < 8, 0, curved_data["x"]))
    with pytest.warns(bc.BayescateWarning, match="8 rows lie exactly on the cutoff .* untreated"):
        estimator(data, "y", "x", bandwidth=1.0, ties="untreated")


@pytest.mark.slow
def test_barddt_finds_each_groups_effect(rows):
    fit = fit_rows(bc.barddt, rows, sampler="mcmc", draws=100)
    assert_near(fit.gate("owner"), [1, 2])
    assert fit.gate("owner").std_error.max() < 0.2
    assert np.ptp(fit.terms["mean"].leaf_variance) == 0
    assert_effects_are_jumps(fit, rows)


@pytest.mark.parametrize("estimator", [bc.s_bart_rdd, bc.t_bart_rdd, bc.bcf_rdd])
@pytest.mark.slow
def test_constant_leaves_find_the_effects_where_there_is_no_trend(estimator, rows):
    noise = np.random.default_rng(4).normal(0, 0.3, 1000)
    data = rows.assign(y=rows["owner"] + (rows["score"] >= 0) * rows["effect"] + noise)
    fit = fit_rows(estimator, data, draws=40)
    assert_near(fit.gate("owner"), [1, 2])
    # BCF's prognostic forest takes part of the jump, which is why BART-RDD constrains it.
    assert fit.gate("owner").contrast(1, 0).lower > (0 if estimator is bc.bcf_rdd else 0.5)
    assert fit.cate().estimate.index.equals(rows.index[rows["score"].abs() <= fit.bandwidth])
    assert_effects_are_jumps(fit, data)


def test_splines_fit_a_nonlinear_covariate_and_are_robust_to_outliers(rows):
    rng = np.random.default_rng(5)
    mean = np.sin(2 * rows["score"]) + (rows["score"] >= 0) + ((rows["age"] - 40) / 20) ** 2
    data = rows.assign(y=mean + 0.2 * rng.standard_t(2, 1000))
    fit = fit_rows(bc.spline_rdd, data, dof=2)
    assert_near(fit.ate(), 1)
    assert fit.ate().std_error < 0.15
    assert np.sqrt(np.mean((fit.predict().estimate - mean) ** 2)) < 0.07
    assert np.ptp(fit.cate().estimate) < 1e-5
    assert_effects_are_jumps(fit, data)

    exported = fit.to_inference_data()
    sigma = [exported["posterior"][f"sigma_{arm}"].to_numpy() for arm in ("control", "treated")]
    scale = np.stack(sigma, axis=-1)[..., 1 * fit.treated]
    expected = stats.t(2, fit.predict().draws, scale).logpdf(data["y"])
    np.testing.assert_allclose(exported["log_likelihood"]["outcome"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("estimator", "changes", "message"),
    [
        (bc.barddt, {"bandwidth": 1e-6}, "each side needs a row"),
        (bc.barddt, {"effect": bc.ForestPrior()}, "no effect forest"),
        (bc.t_bart_rdd, {"cutoff": 4}, "0 distinct values on the treated side"),
        (bc.spline_rdd, {"treatment": "z"}, "disagrees with the rule"),
        (bc.spline_rdd, {"dof": 1}, "dof must be"),
        (bc.spline_rdd, {"cluster": "region"}, "cannot honour cluster="),
    ],
)
def test_invalid_calls_are_rejected(rows, estimator, changes, message, compilations):
    with pytest.raises(bc.InputError, match=message):
        fit_rows(estimator, rows, **changes)
    assert not compilations

"""The likelihoods, roles and diagnostics that `bart` and `bcf` share, on simulated data."""

from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from reference import assert_same_effect, simulate_survey
from scipy import stats

import bayescate as bc

pytestmark = pytest.mark.allow_unconverged


SMALL_FOREST = bc.ForestPrior(num_trees=20)
MCMC_OPTIONS = {
    "sampler": "mcmc",
    "chains": 2,
    "warmup": 500,
    "draws": 200,
    "thin": 4,
    "progress": False,
}
COVARIATES = ["age", "income", "region", "owner"]


def fit_bart(data, **changes):
    return bc.bart(
        data,
        **{"outcome": "y", "covariates": COVARIATES, "forest": SMALL_FOREST}
        | MCMC_OPTIONS
        | changes,
    )


def fit_bcf(data, **changes):
    roles = {"outcome": "y", "treatment": "z", "covariates": COVARIATES}
    return bc.bcf(
        data,
        **roles | {"prognostic": SMALL_FOREST, "effect": SMALL_FOREST} | MCMC_OPTIONS | changes,
    )


def compute_rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


def assert_near(effect, truth):
    assert np.all(np.abs(effect.estimate - truth) < 4 * effect.std_error)


@pytest.fixture(scope="module")
def rows():
    return simulate_survey(2000, seed=3).assign(noise=np.random.default_rng(4).normal(size=2000))


@pytest.fixture(scope="module")
def probit_case(rows):
    """Rows with a 0/1 outcome and both arms' true risks, and their fit."""
    base = (rows["age"] - 55) / 25
    risks = {"control": stats.norm.cdf(base), "treated": stats.norm.cdf(base + rows["owner"])}
    data = rows.assign(y=base + rows["z"] * rows["owner"] + rows["noise"] > 0, **risks)
    return data, fit_bcf(data)


@pytest.mark.slow
def test_probit_effects_are_risk_differences(probit_case):
    data, fit = probit_case
    truth = data["treated"] - data["control"]
    assert_near(fit.ate(population=False), truth.mean())
    assert compute_rmse(fit.cate().estimate, truth) < 0.4 * truth.std()
    assert "risk difference" in fit.ate().estimand
    control, treated = (fit.predict(data, treatment=arm).draws for arm in (0, 1))
    assert 0 <= control.min() < treated.max() <= 1
    np.testing.assert_allclose(fit.cate(data).draws, treated - control, atol=1e-5)
    assert_same_effect(fit.cate(data), fit.cate(), atol=1e-3)


def test_risk_ratios_divide_average_risks(probit_case):
    data, fit = probit_case
    control, treated = (fit.predict(treatment=arm).draws.to_numpy() for arm in (0, 1))
    np.testing.assert_allclose(fit.cate(scale="ratio").draws, treated / control, rtol=1e-3)
    ratio, owners = fit.gate("owner", population=False, scale="ratio"), data["owner"] == 1
    expected = treated[..., owners].mean(axis=-1) / control[..., owners].mean(axis=-1)
    np.testing.assert_allclose(ratio.draws.sel(unit=1), expected, rtol=1e-4)
    assert_near(fit.ate(scale="ratio"), data["treated"].mean() / data["control"].mean())


def test_a_probits_export_follows_its_likelihood(probit_case):
    data, fit = probit_case
    exported, distribution = fit.to_inference_data(), stats.bernoulli(fit.predict().draws)
    np.testing.assert_allclose(
        exported["log_likelihood"]["outcome"], distribution.logpmf(data["y"]), atol=1e-3
    )
    error = exported["posterior_predictive"]["outcome"].to_numpy() - distribution.mean()
    assert abs(error.sum()) < 4 * np.sqrt(distribution.var().sum())


def test_a_separated_outcome_gives_finite_risks_in_its_own_units(rows):
    fit = fit_bart(rows.assign(y=np.where(rows["age"] > 40, 7, 5)))
    mean = fit.predict()
    assert np.isfinite(mean.to_frame()).all(axis=None)
    assert 5 <= mean.lower.min() <= mean.upper.max() <= 7
    assert compute_rmse(mean.estimate, np.where(rows["age"] > 40, 7, 5)) < 0.1


@pytest.mark.slow
def test_a_variance_forest_learns_the_noise_and_loo_prefers_it(rows):
    sigma = np.where(rows["age"] > 45, 3.0, 0.5)
    data = rows.assign(y=rows["owner"] + sigma * rows["noise"])
    homoskedastic = fit_bart(data, likelihood="normal")
    heteroskedastic = fit_bart(data, likelihood="normal", variance_forest=True)
    assert compute_rmse(np.log(heteroskedastic.noise_sd(data).estimate), np.log(sigma)) < 0.12
    overall = heteroskedastic.summary().table.loc["sigma", "estimate"]
    assert overall == pytest.approx(np.sqrt(np.mean(sigma**2)), rel=0.06)
    assert heteroskedastic.inclusion()["variance_share"].idxmax() == "age"

    exports = {
        "even": homoskedastic.to_inference_data(),
        "uneven": heteroskedastic.to_inference_data(),
    }
    table = az.compare(exports)
    assert table.index[0] == "uneven"
    best = stats.norm(rows["owner"], sigma).logpdf(data["y"]).sum()
    assert table.filter(regex="^elpd(_loo)?$").iloc[0, 0] == pytest.approx(best, abs=40)
    az.plot_ppc_dist(exports["uneven"].isel(draw=slice(25)))
    assert len(plt.gcf().axes[0].lines) > 10
    plt.close("all")


@pytest.mark.slow
def test_a_variance_forest_handles_structural_zeros(rows):
    mean = rows["owner"] * (3 + rows["age"] / 20)
    fit = fit_bart(rows.assign(y=mean + rows["owner"] * rows["noise"]), variance_forest=True)
    assert compute_rmse(fit.predict().estimate, mean) < 0.15
    assert fit.noise_sd().estimate[rows["owner"] == 1].median() == pytest.approx(1, rel=0.1)


def test_known_precisions_give_the_weighted_mean_in_any_units(rows):
    precision = np.where(rows["score"] > 0.8, 400, 1.0)
    data = rows.assign(y=rows["noise"] / precision**0.5, w=precision)
    stumps = bc.ForestPrior(num_trees=20, max_depth=0)
    with pytest.warns(bc.BayescateWarning, match="No tree split"):
        fit, rescaled = (
            fit_bart(data, precision=w, forest=stumps) for w in ("w", 2**30 * precision)
        )
    mean = fit.predict(data[:1])
    assert mean.std_error.item() == pytest.approx(precision.sum() ** -0.5, rel=0.15)
    assert mean.estimate.item() == pytest.approx(np.average(data["y"], weights=precision), abs=1e-3)
    assert_same_effect(rescaled.predict(data[:1]), mean)
    standardised = (
        fit.to_inference_data()["posterior_predictive"]["outcome"] * precision**0.5
    ).std()
    assert standardised == pytest.approx(1, rel=0.05)


@pytest.fixture(scope="module")
def grouped_rows(rows):
    rng = np.random.default_rng(5)
    school, (level, group_effect) = np.arange(2000) % 40, rng.normal(0, [[2], [1]], (2, 40))
    return rows.assign(
        school=[f"s{k:02}" for k in school], level=level[school], lift=group_effect[school]
    )


@pytest.mark.slow
def test_random_effects_are_learnt_and_carried_to_new_rows(grouped_rows):
    z = (grouped_rows["level"] / 2 + np.random.default_rng(6).logistic(size=2000) > 0).astype(int)
    data = grouped_rows.assign(
        z=z, y=grouped_rows["level"] + z * (1 + grouped_rows["lift"]) + grouped_rows["noise"]
    )
    fit, group_effect = (
        fit_bcf(data, random_effects="school"),
        data.groupby("school")["lift"].first(),
    )
    assert_near(fit.ate(population=False), 1 + group_effect.mean())
    assert (
        compute_rmse(fit.random_effects("effect").estimate, group_effect - group_effect.mean())
        < 0.45
    )
    assert compute_rmse(fit.cate().estimate, 1 + data["lift"]) < 0.45
    assert_same_effect(fit.predict(data), fit.predict(), atol=1e-3)
    # The population of schools is known only from forty of them.
    standard_deviation = np.std(fit.ate().draws - fit.ate(population=False).draws)
    assert standard_deviation == pytest.approx(group_effect.std() / 40**0.5, rel=0.2)
    assert np.isfinite(fit.gate(data["school"]).to_frame()).all(axis=None)

    # The schools' effects are noise to a question about covariates, but not to one about schools.
    by_school = fit.gate(data["school"], population=False).estimate
    assert compute_rmse(by_school, 1 + group_effect) < 0.45
    slope = fit.projection(data[["lift"]]).estimate["lift"]
    assert abs(slope) < 0.05
    assert np.ptp(fit.curve(data["lift"]).estimate) < 0.2
    assert np.ptp(fit.gate(data["lift"] + data["noise"] / 9, bins=2).estimate) < 0.1

    unlabelled = fit.cate(data[:5].drop(columns="school"))
    assert_same_effect(unlabelled, fit.cate(data[:5].assign(school="new")))
    assert_near(unlabelled, 1 + group_effect.mean())
    assert "averaged over groups for 5 rows" in unlabelled.estimand


@pytest.mark.slow
def test_a_treatment_assigned_by_group_has_the_groups_standard_error(grouped_rows):
    z = (grouped_rows["school"] < "s20").astype(int)
    data = grouped_rows.assign(z=z, y=grouped_rows["level"] + 3 * z + grouped_rows["noise"])
    # A covariate that is constant in each school could single out every one.
    data["income"] = data.groupby("school")["age"].transform("mean")
    fit, means = fit_bcf(data, random_effects="school"), data.groupby(["z", "school"])["y"].mean()
    error = np.sqrt(means.groupby("z").var().sum() / 20)
    assert fit.ate().std_error == pytest.approx(error, rel=0.25)
    assert fit.ate().estimate == pytest.approx(means[1].mean() - means[0].mean(), abs=error / 2)
    assert fit.cate().estimate.std() < 0.1 * means.groupby("z").std().mean()
    with pytest.raises(bc.InputError, match="varies within some groups"):
        fit.random_effects("effect")


@pytest.mark.slow
def test_a_new_groups_risk_averages_over_groups(grouped_rows):
    data = grouped_rows.assign(y=grouped_rows["level"] / 2 + 1 + grouped_rows["noise"] > 0)
    fit = fit_bart(data, random_effects=data["school"])
    assert fit.predict(data).estimate.mean() == pytest.approx(data["y"].mean(), abs=0.03)
    assert_same_effect(fit.predict(data, random_effects=data["school"]), fit.predict(), atol=1e-6)


@pytest.mark.slow
def test_a_continuous_treatments_effect_is_per_unit_and_unconfounded(rows):
    continuous_treatment = 1000 + 2 * rows["age"] + 30 * rows["score"]
    slope = 0.02 + 0.04 * rows["owner"]
    data = rows.assign(
        z=continuous_treatment,
        y=rows["age"] / 5 + slope * (continuous_treatment - 1090) + rows["noise"] / 2,
    )
    fit = fit_bcf(data)
    groups = fit.gate("owner")
    assert_near(groups, [0.02, 0.06])
    assert groups.std_error.max() < 0.003
    assert compute_rmse(fit.propensity, 1000 + 2 * rows["age"]) < 4
    step = fit.predict(data, treatment=1100).draws - fit.predict(data, treatment=1090).draws
    np.testing.assert_allclose(fit.cate().draws, step / 10, atol=1e-5)
    with pytest.raises(bc.InputError, match="no arms"):
        fit.ate("treated")


@pytest.mark.slow
def test_a_continuous_treatments_effect_on_a_risk_is_the_slope_at_its_mean(rows):
    data = rows.assign(z=rows["score"], y=rows["score"] + rows["owner"] + rows["noise"] > 0)
    fit, mean_treatment = fit_bcf(data, propensity=0.0), rows["score"].mean()
    below, above = (fit.predict(treatment=mean_treatment + step).draws for step in (-0.01, 0.01))
    np.testing.assert_allclose(fit.cate().draws, (above - below) / 0.02, atol=1e-3)
    assert_near(fit.gate("owner"), stats.norm.pdf([0, 1]))


@pytest.mark.slow
def test_the_effect_depends_only_on_the_moderators(rows):
    fit = fit_bcf(rows, covariates=["age", "income", "region"], moderators="owner")
    assert (fit.cate().estimate.groupby(rows["owner"]).std() < 1e-6).all()
    assert_near(fit.gate("owner"), [1, 3])
    assert fit.inclusion()["effect_probability"].to_dict() == dict.fromkeys(COVARIATES, 0) | {
        "owner": 1
    }


@pytest.mark.slow
def test_a_constant_effect_stays_flat_and_a_proportional_one_is_found(rows):
    base = rows["age"] / 10 + 2 * rows["region"].isin(["north", "west"])
    flat = fit_bcf(rows.assign(y=base + rows["z"] + rows["noise"])).cate().estimate
    assert flat.std() < 0.05
    scaled = fit_bcf(rows.assign(y=base * (1 + rows["z"] / 2) + rows["noise"])).cate().estimate
    assert compute_rmse(scaled, base / 2) < 0.15


@pytest.mark.slow
def test_sparse_splits_find_the_columns_that_matter():
    sample = bc.simulate.friedman(500, num_covariates=40, noise=1)
    shares = [
        bc.bart(sample.data, **sample.roles, forest=prior, **MCMC_OPTIONS).inclusion()["mean_share"]
        for prior in (bc.ForestPrior(num_trees=50), bc.ForestPrior(num_trees=50, sparse=False))
    ]
    assert shares[0].index.tolist() == sample.roles["covariates"]
    assert shares[0].sum() == pytest.approx(1)
    assert shares[0].iloc[:5].sum() > 0.9 > 0.7 > shares[1].iloc[:5].sum()


@pytest.mark.slow
def test_prior_draws_ignore_the_outcome(rows):
    stump = bc.ForestPrior(num_trees=1, max_depth=0)
    with pytest.warns(bc.BayescateWarning, match="No tree split"):
        fit = fit_bart(rows, forest=stump, prior_only=True, thin=20)
    # A normal whose variance is IG(3/2, 1/4) is a Student t.
    distribution = stats.t(3, rows["y"].mean(), rows["y"].std() / 6**0.5)
    assert stats.kstest(np.ravel(fit.predict(rows[:1]).draws), distribution.cdf).pvalue > 1e-4
    exported = fit_bcf(rows, prior_only=True).to_inference_data()
    assert exported["prior_predictive"]["outcome"].shape == (2, 200, 2000)
    assert exported["prior"]["ate"].std() > rows["y"].std()
    assert not hasattr(exported, "posterior")


@pytest.mark.slow
def test_only_unconverged_chains_are_reported(rows):
    fit = fit_bcf(rows)
    assert not fit.warnings
    linear = fit.terms["linear"].copy()
    linear[:200, 1] += 3 * fit.ate().std_error / rows["y"].std()
    unconverged = replace(fit, terms={**fit.terms, "linear": linear})
    expected = float(az.rhat(unconverged.to_inference_data(), var_names="ate")["ate"])
    assert expected > 1.5
    assert unconverged.summary().table.loc["ate", "r_hat"] == round(expected, 2)
    assert f"{expected:.2f} for the average effect" in unconverged.warnings[0]
    assert "The chains have not converged" in repr(unconverged)
    table = fit.summary().table
    assert table.filter(like="cate_p", axis=0)["estimate"].is_monotonic_increasing


@pytest.mark.slow
def test_small_arms_and_predictable_continuous_treatments_are_reported(rows):
    with pytest.warns(bc.BayescateWarning, match="One arm has only 12 rows"):
        fit_bcf(rows.assign(z=np.arange(2000) < 12), propensity=0.006)
    with pytest.warns(bc.BayescateWarning, match="leave only .* of the treatment's variance"):
        fit_bcf(rows.assign(z=rows["age"] + rows["score"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"precision": "score"}, "must be positive"),
        ({"precision": "income"}, "precision 'income' is missing"),
        ({"random_effects": "income"}, "group 'income' is missing"),
        ({"random_effects": "score"}, "2,000 labels in 2,000 rows"),
        ({"likelihood": "probit"}, "needs two"),
        ({"likelihood": "logit"}, "not available"),
        ({"outcome": "flag", "variance_forest": True}, "noise is fixed"),
        ({"variance_forest": 30}, "True or False"),
        ({"weights": "age"}, "Use precision="),
        ({"cluster": "region"}, "Use random_effects="),
        ({"sweeps": 3}, "sets a warm start"),
        ({"thin": 0}, "thin must be"),
        ({"effect": bc.ForestPrior(features_per_node=2)}, "needs sampler='gfr'"),
        ({"moderators": "onwer"}, "Did you mean 'owner'"),
        ({"moderators": "owner", "coupled": True}, "every covariate"),
        ({"treatment": "arms"}, "pass continuous=True"),
        ({"treatment": "score", "treated": 1}, "has none"),
    ],
)
def test_unsupported_options_are_rejected(rows, changes, message, compilations):
    data = rows.assign(flag=rows["noise"] > 0, arms=np.arange(2000) % 3)
    with pytest.raises(bc.InputError, match=message):
        fit_bcf(data, **changes)
    assert not compilations


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda fit, data: fit.ate(scale="odds"), "not available"),
        (lambda fit, data: fit.noise_sd(), "no noise level"),
        (lambda fit, data: fit.random_effects(), "no random effects"),
        (lambda fit, data: fit.cate(data, random_effects="region"), "no random effects"),
        (lambda fit, data: fit.cate(propensity=0.5), "that was given its propensity score"),
    ],
)
def test_unsupported_queries_are_rejected(probit_case, query, message):
    with pytest.raises(bc.InputError, match=message):
        query(*probit_case[::-1])


@pytest.mark.slow
def test_an_estimated_propensitys_errors_widen_the_interval_and_move_nothing(rows):
    fit = fit_bcf(rows[:300])
    unadjusted = replace(fit, propensity_model=None)
    wide, narrow = (f.ate(population=False) for f in (fit, unadjusted))
    assert wide.estimate == pytest.approx(narrow.estimate, abs=1e-5)
    expected = fit.bias_prior.compute_sd(
        fit._build_sampled_terms(0), fit.propensity_model, fit._fitted_rows, fit.coding, True
    )
    added = np.std(wide.draws - narrow.draws) / fit.inputs.outcome.scale
    assert added == pytest.approx(expected, rel=0.2, abs=1e-6)
    assert "variance adjustment" in fit.summary().facts["Propensity"]
    assert "allow" not in fit_bcf(rows[:300], propensity=0.5).summary().facts["Propensity"]

"""The registry of likelihoods, Student's t noise, and the model constants that a fit stores."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from saved.checks import TESTS_DIRECTORY, assert_deep_equal
from scipy import stats

import bayescate as bc
from bayescate.kernels import MetropolisHastings, StudentNoise
from bayescate.likelihoods import LIKELIHOODS, resolve_likelihood

ROW_COUNT, DOF, SIGMA = 600, 5, 0.3
FOREST = bc.ForestPrior(num_trees=20)
OPTIONS = {"covariates": ["a", "b"], "likelihood": "student_t", "progress": False}
MCMC = {"sampler": "mcmc", "chains": 2, "warmup": 500, "draws": 200, "thin": 4}
CAUSAL = {"prognostic": FOREST, "effect": FOREST}
ARGUMENTS = {
    "bart": {"forest": FOREST},
    "xbart": {"forest": FOREST},
    "bcf": {"treatment": "z", "propensity": 0.5, **CAUSAL},
    "xbcf": {"treatment": "z", "propensity": 0.5, **CAUSAL},
    "bart_rdd": {"running": "x", "bandwidth": 1.0, **CAUSAL},
}


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.uniform(-1, 1, (ROW_COUNT, 3)), columns=["a", "b", "x"])
    frame["z"], frame["mean"] = 1 * (frame["x"] >= 0), np.sin(3 * frame["a"])
    frame["noise"] = SIGMA * generator.standard_t(DOF, ROW_COUNT)
    frame["y"] = frame["mean"] + frame["noise"]
    frame["outlier"] = np.arange(ROW_COUNT) % 25 == 0
    return frame


def fit_bart(data, **changes):
    with bc.errors.suppress_fit_warnings():
        return bc.bart(data, "y", forest=FOREST, **OPTIONS | MCMC | changes)


def compute_rmse(fit, expected):
    return np.sqrt(np.mean((fit.predict().estimate - expected) ** 2))


def list_kernels(prepared, kind):
    nodes = jax.tree.leaves(prepared.problem.kernel, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


@pytest.fixture(scope="module")
def student_fit(data):
    return fit_bart(data)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("auto", [0, 1, 1], "probit"),
        ("auto", [2.5, 7, 7], "probit"),
        ("auto", [0, 1, 2], "normal"),
        ("normal", [0, 1, 1], "normal"),
        ("student_t", [0, 1, 2], "student_t"),
    ],
)
def test_name_and_outcome_select_the_likelihood(name, values, expected):
    likelihood, _ = resolve_likelihood(name, pd.Series(values))
    assert type(likelihood) is LIKELIHOODS[expected]


def test_log_likelihood_is_the_t_density(student_fit, data):
    expected = stats.t(DOF, student_fit.predict().draws, student_fit.noise_sd().draws)
    actual = student_fit.to_inference_data()["log_likelihood"]["outcome"]
    # As densities, since a logarithm near zero has no relative precision.
    np.testing.assert_allclose(np.exp(actual), expected.pdf(data["y"]), rtol=1e-10)


def test_posterior_predictive_noise_has_a_t_distribution(student_fit):
    simulated = student_fit.to_inference_data()["posterior_predictive"]["outcome"].to_numpy()
    errors = (simulated - student_fit.predict().draws) / student_fit.noise_sd().draws
    errors = errors.to_numpy().ravel()
    assert stats.kstest(errors, stats.t(DOF).cdf).pvalue > 1e-3
    assert stats.kstest(errors, stats.t(DOF + 2).cdf).pvalue < 1e-3


def test_noise_sd_recovers_the_scale_of_the_t_distribution(student_fit):
    noise = student_fit.noise_sd()
    # The inverse Fisher information of a t distribution's scale.
    standard_error = SIGMA * np.sqrt((DOF + 3) / (2 * DOF * ROW_COUNT))
    np.testing.assert_allclose(noise.estimate, SIGMA, atol=3 * standard_error)
    np.testing.assert_allclose(noise.std_error, standard_error, rtol=0.25)
    assert "Scale of Student's t" in noise.estimand
    assert "Student's t on 5 degrees of freedom" in repr(student_fit)


@pytest.mark.parametrize("magnitude", [30, 1e30])
def test_outliers_bias_the_normal_fit_and_not_the_t_fit(student_fit, data, magnitude):
    contaminated = data.assign(y=data["y"] + magnitude * data["outlier"])
    robust, normal = (fit_bart(contaminated, likelihood=name) for name in ("student_t", "normal"))
    assert compute_rmse(robust, data["mean"]) < 1.5 * compute_rmse(student_fit, data["mean"])
    assert compute_rmse(robust, data["mean"]) < 0.1 * compute_rmse(normal, data["mean"])


def test_t_fit_is_restored_from_a_file(student_fit, tmp_path):
    student_fit.save(tmp_path / "fit")
    loaded = bc.load(tmp_path / "fit")
    assert_deep_equal(loaded, student_fit)
    assert loaded.to_inference_data().equals(student_fit.to_inference_data())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_estimator_samples_row_variances_without_the_equal_precision_shortcut(name, data):
    prepared = getattr(bc, name).prepare(data, "y", **OPTIONS | ARGUMENTS[name])
    assert list_kernels(prepared, StudentNoise)
    assert not any(each.equal_precision for each in list_kernels(prepared, MetropolisHastings))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bcf", "xbcf", "bart_rdd"])
def test_treatment_effect_is_recovered_despite_outliers_in_one_arm(name, data):
    outcome = data["y"] + data["z"] * (1 + 100 * data["outlier"])
    with bc.errors.suppress_fit_warnings():
        ate = getattr(bc, name)(data, outcome, **OPTIONS | ARGUMENTS[name]).ate()
    # The outliers add 4 to the difference in means.
    assert abs(ate.estimate - 1) < 4 * ate.std_error < 1


@pytest.mark.slow
def test_t_noise_combines_with_precisions_and_a_variance_forest(data):
    precision, factor = np.where(data["x"] > 0, 4.0, 1.0), np.where(data["b"] > 0, 3.0, 1.0)
    data = data.assign(y=data["mean"] + data["noise"] * factor / np.sqrt(precision))
    fit = fit_bart(data, precision=precision, variance_forest=FOREST)
    sigma = fit.noise_sd()
    by_factor = sigma.estimate.groupby(factor).mean()
    assert by_factor[3.0] / by_factor[1.0] == pytest.approx(3, rel=0.25)
    scale = sigma.draws / np.sqrt(precision * np.mean(1 / precision))
    expected = stats.t(DOF, fit.predict().draws, scale).logpdf(data["y"])
    np.testing.assert_allclose(fit.to_inference_data()["log_likelihood"]["outcome"], expected)


@pytest.mark.parametrize(
    ("name", "outcome", "changes", "message"),
    [
        ("bart", "z", {}, r"'z' is \d in \d+ of 600 rows, so likelihood='student_t'"),
        ("bcf", "inflated", {}, r"'inflated' is 0 in \d+ of 600 rows"),
        ("bart_rdd", "y", {"preset": "paper"}, "only likelihood='normal'"),
        ("bart", "y", {"likelihood": "student"}, "Did you mean 'student_t'"),
        ("bart", "y", {"likelihood": "probit"}, "'y' has 600 distinct values"),
    ],
)
def test_unsupported_combination_is_rejected(data, name, outcome, changes, message):
    data = data.assign(inflated=data["y"].clip(0.5) - 0.5)
    with pytest.raises(bc.InputError, match=message):
        getattr(bc, name)(data, outcome, **OPTIONS | ARGUMENTS[name] | changes)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bart", LIKELIHOODS["normal"]()),
        ("xbart_probit", LIKELIHOODS["probit"](0.0, 1.0)),
        ("spline_rdd", LIKELIHOODS["student_t"](5.0)),
    ],
)
def test_migration_identifies_the_likelihood(version, name, expected):
    assert (
        bc.load(TESTS_DIRECTORY / f"saved/format_{version}/{name}.fit").inputs.likelihood
        == expected
    )


def test_propensity_variance_adjustment_follows_the_stored_prior(tmp_path):
    fit = bc.load(TESTS_DIRECTORY / "saved/format_2/bcf_own_propensity.fit")
    doubled = replace(fit.bias_prior, correlation_sd=2 * fit.bias_prior.correlation_sd)
    replace(fit, bias_prior=doubled).save(tmp_path / "fit")
    fits = replace(fit, bias_prior=None), fit, bc.load(tmp_path / "fit")
    unadjusted, default, widened = (each.ate().draws for each in fits)
    assert (default - unadjusted).std() > 1e-3
    np.testing.assert_allclose(widened - unadjusted, 2 * (default - unadjusted), atol=1e-5)

"""Given the same nuisances, averages and regressions of scores match other libraries'."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import softmax
from scipy.stats import norm
from statsmodels.nonparametric.kernel_regression import KernelReg

import bayescate as bc
from bayescate import learners
from bayescate.learners.averages import sum_by_label
from bayescate.learners.curves import compute_leave_one_out_loss

ROW_COUNT = 600
KNOWN_NUISANCES = {
    "covariates": ["x1", "x2", "g"],
    "propensity": "e",
    "arm_outcomes": {0: "m0", 1: "m1"},
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


@pytest.fixture(scope="module")
def data():
    sample, rng = bc.simulate.knaus(ROW_COUNT, setup=2), np.random.default_rng(0)
    data = sample.data.assign(
        g=rng.choice([10, 20, 30], ROW_COUNT), site=rng.integers(0, 40, ROW_COUNT)
    )
    data["e"] = 0.1 + 0.8 * data["propensity"]
    data["m0"], data["m1"] = -0.8 * np.sin(data["x1"]), 0.3 * data["x1"]
    data["s"] = rng.uniform(0.2, 3, ROW_COUNT)
    y, z, e, m0, m1 = (data[name] for name in ("y", "z", "e", "m0", "m1"))
    return data.assign(score=m1 - m0 + z * (y - m1) / e - (1 - z) * (y - m0) / (1 - e))


@pytest.fixture(scope="module")
def fit(data):
    return bc.aipw(data, "y", "z", **KNOWN_NUISANCES)


def use_normal_limits(fit):
    return replace(fit, observations=replace(fit.observations, has_normal_intervals=True))


def fit_doubleml(data, score, swap_arms=False):
    import doubleml as dml
    from doubleml.utils import DMLDummyClassifier, DMLDummyRegressor

    if swap_arms:
        data = data.assign(z=1 - data["z"], e=1 - data["e"], m0=data["m1"], m1=data["m0"])
    rows = dml.DoubleMLData(data[["y", "z", "x1"]], "y", "z")
    model = dml.DoubleMLIRM(rows, DMLDummyRegressor(), DMLDummyClassifier(), score=score)
    names = {"ml_g0": "m0", "ml_g1": "m1", "ml_m": "e"}
    return model.fit(
        external_predictions={"z": {k: data[[v]].to_numpy() for k, v in names.items()}}
    )


@pytest.mark.parametrize("target", ["all", "treated", "control"])
def test_averages_and_their_confounding_bounds_match_doubleml(data, fit, target):
    swap_arms = target == "control"
    reference = fit_doubleml(data, "ATE" if target == "all" else "ATTE", swap_arms)
    sign = 1 - 2 * swap_arms
    effect, inflation = fit.ate(target, errors="HC0"), (ROW_COUNT / (ROW_COUNT - 1)) ** 0.5
    assert_close([effect.estimate, effect.std_error], [sign * reference.coef[0], reference.se[0]])
    assert_close(fit.ate(target).std_error, inflation * reference.se[0])

    actual = reference.sensitivity_analysis(cf_y=0.05, cf_d=0.1, rho=0.7).sensitivity_params
    bayescate_result = use_normal_limits(fit).confounding_bound(0.05, 0.1, target, correlation=0.7)
    bounds, limits = (
        sign * np.ravel([actual[key]["lower"], actual[key]["upper"]])[::sign]
        for key in ("theta", "ci")
    )
    assert_close(bayescate_result[["lower_bound", "upper_bound"]], bounds)
    # DoubleML gives each bound the other's standard error; the jackknife below distinguishes them.
    assert_close(bayescate_result[["lower", "upper"]], bounds - inflation * (limits - bounds)[::-1])
    assert bayescate_result["robustness_value"] == pytest.approx(actual["rv"][0], abs=1e-4)


def test_confounding_bound_confidence_limits_match_the_jackknife(data, fit):
    def compute_bound_without(row):
        weight = 1.0 * (np.arange(ROW_COUNT) != row)
        scale = learners.confounding_scale(fit.observed, weight)[0]
        return np.average(data["score"], weights=weight) + scale * np.array([-1, 1]) * 0.5**0.5

    errors = (
        np.std([compute_bound_without(row) for row in range(ROW_COUNT)], axis=0)
        * (ROW_COUNT - 1) ** 0.5
    )
    actual = use_normal_limits(fit).confounding_bound(0.5, 0.5)
    half_width = actual["lower_bound"] - actual["lower"], actual["upper"] - actual["upper_bound"]
    np.testing.assert_allclose(half_width, norm.ppf(0.95) * errors, rtol=2e-3)
    assert abs(errors[0] / errors[1] - 1) > 0.01
    robustness_value = fit.confounding_bound(target="treated")["robustness_value_of_limit"]
    assert fit.confounding_bound(robustness_value, robustness_value, "treated")[
        "lower"
    ] == pytest.approx(0, abs=1e-9)


def test_group_effects_match_doubleml(data, fit):
    reference = fit_doubleml(data, "ATE").gate(pd.get_dummies(data["g"])).summary
    assert_close(fit.gate("g", errors="HC0").to_frame().iloc[:, :2], reference.iloc[:, :2])
    assert fit.gate("g").estimate.index.tolist() == [10, 20, 30]


@pytest.mark.parametrize("errors", ["HC0", "HC1", "HC2", "HC3", "cluster"])
@pytest.mark.parametrize("weighted", [False, True])
def test_groups_and_projections_match_statsmodels(data, errors, weighted):
    clustered = errors == "cluster"
    roles = {"weights": "s" if weighted else None, "cluster": "site" if clustered else None}
    fit = bc.aipw(data, "y", "z", **KNOWN_NUISANCES, **roles)
    bayescate_result = None if clustered else errors
    for formula, effect in {
        "0 + C(g)": fit.gate("g", errors=bayescate_result),
        "x1 + I(x2 ** 2)": fit.projection("x1 + I(x2 ** 2)", errors=bayescate_result),
        "x2 + g": fit.projection(["x2", "g"], errors=bayescate_result),
        "x5": fit.projection(data[["x5"]], errors=bayescate_result),
    }.items():
        model = smf.wls(f"score ~ {formula}", data, weights=data["s"] if weighted else 1)
        reference = model.fit(
            cov_type=errors, cov_kwds={"groups": data["site"]} if clustered else None
        )
        assert_close([effect.estimate, effect.std_error], [reference.params, reference.bse])
        first, second = effect.estimate.index[:2]
        difference = reference.t_test(np.r_[1, -1, np.zeros(len(reference.params) - 2)])
        assert_close(effect.contrast(first, second).std_error, difference.sd.item())


def test_the_overlap_effect_is_the_slope_of_residual_on_residual(data, fit):
    outcome = data["y"] - data["e"] * data["m1"] - (1 - data["e"]) * data["m0"]
    treatment = sm.add_constant(data["z"] - data["e"])
    for effect, rows in [
        (fit.ate("overlap"), data["g"] > 0),
        (fit.gate("g", "overlap"), data["g"] == 10),
    ]:
        reference = sm.OLS(outcome[rows], treatment[rows]).fit(cov_type="HC3")
        assert_close(
            effect.to_frame().iloc[0, :2], [reference.params.iloc[1], reference.bse.iloc[1]]
        )


def test_an_intercept_alone_is_the_average_effect(data, fit):
    assert_close(fit.scores(), data["score"])
    for effect in (fit.projection("1"), fit.gate(np.zeros(ROW_COUNT))):
        assert_close(effect.to_frame(), fit.ate().to_frame())
    assert_close(fit.projection("1", "overlap").estimate, fit.ate("overlap").estimate)
    assert_close(fit.potential_outcomes().contrast(1, 0).to_frame(), fit.ate().to_frame())
    for target in ("treated", "control"):
        assert_close(
            fit.projection("0 + C(g)", target).to_frame(), fit.gate("g", target).to_frame()
        )


def test_weights_and_clusters_are_equivalent_to_duplicated_rows(data, fit):
    duplicated = pd.concat([data, data]).assign(row=np.tile(np.arange(ROW_COUNT), 2))
    duplicated_fit = bc.aipw(duplicated, "y", "z", **KNOWN_NUISANCES, cluster="row")
    for target in ("all", "treated", "control"):
        assert_close(duplicated_fit.ate(target).to_frame(), fit.ate(target).to_frame())
    counts = np.arange(ROW_COUNT) % 3
    weighted = bc.aipw(data, "y", "z", **KNOWN_NUISANCES, weights=counts)
    repeated = bc.aipw(
        data.loc[data.index.repeat(counts)].reset_index(),
        "y",
        "z",
        **KNOWN_NUISANCES,
        cluster="index",
    )
    assert_close(weighted.ate(errors="HC0").to_frame(), repeated.ate(errors="HC0").to_frame())
    # The degrees of freedom of clusters use an estimated correlation within them.
    np.testing.assert_allclose(weighted.ate().to_frame(), repeated.ate().to_frame(), rtol=1e-3)
    assert_close(*(use_normal_limits(each).confounding_bound() for each in (weighted, repeated)))
    assert weighted.gate(data["g"]).estimate.tolist() == pytest.approx(
        repeated.gate("g").estimate.tolist()
    )


def test_multi_arm_estimates_match_the_formula_and_recover_their_estimands():
    rng, row_count = np.random.default_rng(0), 60_000
    x = rng.normal(size=row_count)
    propensity_scores = softmax(np.outer(x, [0, 0.5, -0.5]), axis=1)
    arm = (rng.random(row_count)[:, None] > propensity_scores.cumsum(axis=1)).sum(axis=1)
    means, labels = np.c_[x, 1 + 2 * x, -x], np.array(["none", "high", "low"])
    y = means[range(row_count), arm] + rng.normal(size=row_count)
    known_nuisances = {"propensity": dict(zip(labels, propensity_scores.T, strict=True))}
    known_nuisances["arm_outcomes"] = dict.fromkeys(labels, 0.5)
    fit = bc.aipw(x[:, None], y, labels[arm], control="none", **known_nuisances)
    scores = 0.5 + (arm[:, None] == range(3)) * (y - 0.5)[:, None] / propensity_scores
    assert_close(fit.potential_outcomes().estimate, scores.mean(axis=0))
    difference = pd.Series(scores[:, 1] - scores[:, 2])
    assert_close(
        fit.ate().contrast("high", "low").to_frame().iloc[0, :2], difference.agg(["mean", "sem"])
    )
    for k in (1, 2):
        overlap = (
            propensity_scores[:, k]
            * propensity_scores[:, 0]
            / (propensity_scores[:, k] + propensity_scores[:, 0])
        )
        for target, weight in [("treated", arm == k), ("control", arm == 0), ("overlap", overlap)]:
            actual = fit.ate(target).to_frame().loc[labels[k]]
            truth = np.average(means[:, k] - means[:, 0], weights=weight)
            assert abs(actual["estimate"] - truth) < 4 * actual["std_error"] < 0.15
    posterior = fit.to_inference_data().posterior
    assert posterior["arm"].values.tolist() == ["high", "low"]
    with pytest.raises(bc.InputError, match="arm= must name"):
        fit.gate(x > 0)


def test_curves_match_statsmodels(data, fit):
    at = [-2.0, 0.0, 1.5]
    knots = data["x1"].quantile([1 / 3, 2 / 3]).tolist()
    reference = smf.ols(f"score ~ bs(x1, knots={knots}, degree=3)", data).fit(cov_type="HC2")
    expected = reference.get_prediction(pd.DataFrame({"x1": at})).summary_frame()
    actual = fit.curve("x1", knots=2, at=at, uniform=False).to_frame()
    assert_close(actual.iloc[:, :2], expected.iloc[:, :2])
    reference = KernelReg(data["score"], data["x1"], "c", "lc", bw=[0.4])
    assert_close(
        fit.curve("x1", method="kernel", bandwidth=0.4, at=at).estimate, reference.fit(at)[0]
    )

    score, ones = fit.observed.effect(), np.ones(ROW_COUNT)
    x1 = data["x1"].to_numpy()
    loss = compute_leave_one_out_loss(
        score, learners.Design(ones), np.arange(ROW_COUNT), x1, ones, 0.4
    )
    assert_close(
        loss / ROW_COUNT + np.mean(data["score"] ** 2),
        reference.cv_loo(np.array([0.4]), reference.est["lc"]),
    )


def test_a_uniform_band_over_independent_points_is_sidaks():
    x, z, y = np.random.default_rng(0).uniform(-3, 3, (3, 50_000))
    known_nuisances = {"propensity": 0.5, "arm_outcomes": {0: 0.0, 1: 0.0}}
    fit = bc.aipw(pd.DataFrame({"x1": x}), y, z > 0, **known_nuisances)
    band = fit.curve("x1", method="kernel", bandwidth=0.1, at=[-2.5, -1.2, 0, 1.2, 2.5])
    half_width = (band.upper - band.estimate) / band.std_error
    np.testing.assert_allclose(half_width, norm.ppf((1 + 0.95**0.2) / 2), atol=0.06)
    assert band.plot().get_xlabel() == "x1"


@pytest.mark.parametrize("method", ["spline", "kernel"])
@pytest.mark.slow
def test_default_bands_cover_a_whole_curve(method):
    covered = []
    for seed in range(100):
        sample = bc.simulate.knaus(1000, setup=2, seed=seed)
        sine = np.sin(sample.data["x1"])
        known_nuisances = {"propensity": "propensity", "arm_outcomes": {0: -sine, 1: sine}}
        band = bc.aipw(sample.data, **sample.roles, **known_nuisances).curve("x1", method=method)
        covered.append(band.to_frame().eval("lower < 2 * sin(x1) < upper").all())
    assert np.mean(covered) >= 0.88


def test_the_array_functions_work_under_jit_and_vmap(data, fit):
    group, basis = (data["g"] // 10 - 1).to_numpy(), sm.add_constant(data["x1"].to_numpy())

    def compute_estimates(observed):
        design = learners.Design(np.ones(ROW_COUNT), data["site"].to_numpy(), 40)
        score = observed.compute_att_score()
        return (
            learners.group_effects(score, design, group, 3),
            learners.project(score, design, basis),
            learners.kernel_curve(score, design, basis[:, 1], np.array([0.0, 1.0]), 0.5),
            learners.confounding_scale(observed, design.weight)[0],
        )

    inputs = [fit.observed, fit.observed._replace(outcome=data["x2"].to_numpy())]
    with jax.enable_x64():
        batched = jax.jit(jax.vmap(compute_estimates))(
            jax.tree.map(lambda *a: np.stack(a), *inputs)
        )
    for index, observed in enumerate(inputs):
        for actual, expected in zip(
            *map(jax.tree.leaves, (batched, compute_estimates(observed))), strict=True
        ):
            assert_close(np.asarray(actual)[index], expected)


def test_extreme_propensities_are_clipped_and_reported(data):
    extreme = np.where(data["x1"] > 2, 1 - 1e-8, data["e"])
    rows = data.assign(e=extreme, z=np.where(data["x1"] > 2, 1, data["z"]))
    with pytest.warns(bc.BayescateWarning, match="Poor overlap"):
        fit = bc.aipw(rows, "y", "z", **KNOWN_NUISANCES)
    assert fit.clipped.tolist() == [np.sum(data["x1"] > 2), 0]
    assert f"{fit.clipped[0]} rows" in repr(fit)
    with pytest.warns(bc.BayescateWarning, match="Poor overlap"):
        fit = bc.aipw(data, "y", "z", **KNOWN_NUISANCES, clip=0.3)
    y, z, e, m0, m1 = (data[name] for name in ("y", "z", "e", "m0", "m1"))
    assert_close(
        fit.scores(), m1 - m0 + z * (y - m1) / e.clip(0.3) - (1 - z) * (y - m0) / (1 - e).clip(0.3)
    )


def test_the_export_is_labelled_and_gives_the_interval(fit):
    posterior, ate = fit.to_inference_data().posterior, fit.ate(errors="HC1")
    assert "not a posterior" in posterior.attrs["draws"]
    quantiles = np.quantile(posterior["ate"], [0.025, 0.975])
    np.testing.assert_allclose(quantiles, [ate.lower, ate.upper], atol=0.15 * ate.std_error)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda fit: fit.gate("x1"), "only one arm"),
        (lambda fit: fit.gate("g", errors="HC9"), "errors='HC9'"),
        (lambda fit: fit.projection("x1 + wage"), "wage"),
        (lambda fit: fit.projection("x1 + I(2 * x1)"), "determine"),
        (lambda fit: fit.projection("x1 ~ x2"), "right-hand side"),
        (lambda fit: fit.projection("I(x1 == x1.max())"), "determine .* in the arm"),
        (lambda fit: fit.curve("g"), "Use gate"),
        (lambda fit: fit.curve("x1", at=[9]), "at= must"),
        (lambda fit: fit.curve("x1", bandwidth=1), "takes no bandwidth"),
        (lambda fit: fit.curve("x1", method="kernel", bandwidth=1e-3), "Use at least"),
        (lambda fit: fit.confounding_bound(target="overlap"), "not available"),
    ],
)
def test_invalid_queries_name_their_cause(fit, query, message):
    with pytest.raises(bc.InputError, match=message):
        query(fit)


def simulate_experiment(frame, outcome, treatment, **roles):
    known_nuisances = {"propensity": float(np.mean(treatment)), "arm_outcomes": {0: 0.0, 1: 0.0}}
    return bc.aipw(frame, outcome, treatment, **known_nuisances, **roles)


@pytest.mark.parametrize("method", ["spline", "kernel"])
@pytest.mark.parametrize("case", ["clusters", "sparse", "treated"])
@pytest.mark.slow
def test_bands_cover_with_cluster_level_covariates_and_sparse_rows(case, method):
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        unit = np.arange(900) // 30 if case == "clusters" else np.arange(150)
        x, z = rng.lognormal(size=unit[-1] + 1)[unit], rng.integers(0, 2, len(unit))
        y = z * rng.normal(size=unit[-1] + 1)[unit] + rng.normal(0, 0.5, len(unit))
        fit = simulate_experiment(x[:, None], y, z, cluster=unit if case == "clusters" else None)
        band = fit.curve(0, "treated" if case == "treated" else "all", method=method)
        assert band.std_error.min() > 0.01
        covered.append((band.lower < 0).all() and (band.upper > 0).all())
    assert np.mean(covered) >= 0.85


def test_a_projection_rejects_a_level_that_one_cluster_holds(data):
    fit = bc.aipw(data, "y", "z", **KNOWN_NUISANCES, cluster="site")
    with pytest.raises(bc.InputError, match="1 clusters each determine"):
        fit.projection(data[["x1"]].assign(single_cluster=data["site"] == 3))


def test_a_formula_matches_a_list_of_names_for_every_dtype(data):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "income": rng.integers(20_000, 200_000, ROW_COUNT).astype(np.int32),
            "code": data["g"],
            "word": pd.array(rng.choice(list("ab"), ROW_COUNT), "string"),
            "kind": pd.Categorical(rng.choice(list("ab"), ROW_COUNT), list("abc")),
            "timestamp": pd.Timestamp("2020", tz="UTC")
            + pd.to_timedelta(rng.integers(0, 99, ROW_COUNT), "D"),
            "object": data["x1"].astype(object),
        }
    )
    fit = simulate_experiment(frame, data["y"], data["z"], categorical=["code"])
    assert_close(
        fit.projection(" + ".join(frame)).to_frame(), fit.projection(list(frame)).to_frame()
    )
    square = frame[["income"]].astype(float) ** 2
    assert_close(fit.projection("I(income ** 2)").to_frame(), fit.projection(square).to_frame())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": np.r_[1000, np.ones(ROW_COUNT - 1)]}, "effectively fewer than 4 rows"),
        ({"cluster": np.maximum(np.arange(ROW_COUNT), 550)}, "effectively fewer than 4 clusters"),
    ],
)
def test_errors_from_few_rows_warn(data, changes, message):
    with pytest.warns(bc.BayescateWarning, match=message):
        bc.aipw(data, **{"outcome": "y", "treatment": "z"} | KNOWN_NUISANCES | changes)


def test_an_outcome_with_no_noise_is_flagged_in_a_group_and_overall(data):
    fit = bc.aipw(data, data["y"] * (data["g"] > 10), "z", **KNOWN_NUISANCES)
    with pytest.warns(bc.BayescateWarning, match="1 of 3 groups have a constant outcome"):
        fit.gate("g")
    with pytest.warns(bc.BayescateWarning, match="a constant outcome in each arm"):
        exact = bc.aipw(data, 3 * data["z"], "z", covariates="x1", propensity=0.5)
    assert exact.confounding_bound().tolist() == pytest.approx([3, 3, 3, 3, 3, 1, 1])


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_sums_by_label_are_the_same_under_jit_as_in_numpy(backend, switch_backend):
    switch_backend(backend)
    label, values = np.array([2, 0, 2, 2]), np.arange(8.0).reshape(4, 2)
    expected = [[2, 3], [0, 0], [10, 13]]
    np.testing.assert_array_equal(sum_by_label(label, values, 3), expected)
    np.testing.assert_array_equal(
        jax.jit(sum_by_label, static_argnums=2)(label, values, 3), expected
    )

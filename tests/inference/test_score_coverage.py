"""The coverage of score-based intervals where a few rows or clusters decide the estimate."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import bayescate as bc
from bayescate.analysis.comparison import Comparison
from bayescate.inference import ranking
from bayescate.inference.balance import compute_balance_adjustment
from bayescate.learners import Design
from bayescate.learners.scores import Observed
from bayescate.models.doubly_robust.inference import AipwInference
from bayescate.results.query import Query

REPLICATION_COUNT = 300


def fit_known(y, z, mean=0.0, x=None, **roles):
    covariates = pd.DataFrame({"x": np.linspace(-1, 1, len(y)) if x is None else x})
    nuisances = {"propensity": z.mean(), "arm_outcomes": {0: mean, 1: mean}}
    return bc.aipw(covariates, y, z, **nuisances, **roles)


def draw_inferences(draw_outcome, z, mean=0.0, **roles):
    """Replace the outcome of one fit, since validating each sample would take most of the time."""
    rng = np.random.default_rng(0)
    inference = fit_known(draw_outcome(rng), z, mean, **roles).inference
    rows = inference.observations
    for _ in range(REPLICATION_COUNT):
        outcome = replace(rows.outcome, values=draw_outcome(rng))
        yield replace(inference, observations=replace(rows, outcome=outcome))


def compute_coverage(effects, truth):
    return np.mean([(effect.lower <= truth) & (truth <= effect.upper) for effect in effects])


def assert_ate_coverage_improves(inferences, truth, target="all"):
    queries = Query(target), Query(target, errors="HC1")
    default, plain = zip(*(map(i.estimate_ate, queries) for i in inferences), strict=True)
    assert compute_coverage(plain, truth) < 0.9
    assert compute_coverage(default, truth) > 0.92


def draw_spending(rng, row_count=2000):
    return rng.binomial(1, 0.1, row_count) * rng.lognormal(3, 1.5, row_count)


SMALL_ARM = 1 * (np.arange(2000) % 25 == 0)
MEAN_SPENDING = 0.1 * np.exp(3 + 1.5**2 / 2)


@pytest.mark.parametrize(
    ("draw_outcome", "mean", "truth", "target"),
    [
        (draw_spending, MEAN_SPENDING, 0, "all"),
        (
            lambda rng: -draw_spending(rng) * (1 + SMALL_ARM),
            -MEAN_SPENDING,
            -MEAN_SPENDING,
            "treated",
        ),
        (lambda rng: 1.0 * rng.binomial(1, 0.01 + 0.01 * SMALL_ARM), 0.01, 0.01, "overlap"),
    ],
    ids=["spending", "doubled losses", "rare event"],
)
def test_a_small_arm_with_a_skewed_outcome_is_covered(draw_outcome, mean, truth, target):
    assert_ate_coverage_improves(draw_inferences(draw_outcome, SMALL_ARM, mean), truth, target)


def test_few_unequal_clusters_are_covered():
    cluster = np.repeat(np.arange(12), np.geomspace(10, 200, 12).astype(int))
    inferences = draw_inferences(
        lambda rng: rng.normal(size=12)[cluster] + rng.normal(size=len(cluster)),
        1 * (np.arange(len(cluster)) % 2 == 0),
        cluster=cluster,
    )
    # The clusters' intercepts become effects, by changing the sign of the controls' outcomes.
    assert_ate_coverage_improves(map(negate_control_outcomes, inferences), 0)


def negate_control_outcomes(inference):
    rows = inference.observations
    outcome = replace(rows.outcome, values=rows.outcome.values * (2 * rows.treatment_values - 1))
    return replace(inference, observations=replace(rows, outcome=outcome))


def test_projections_and_bands_cover_with_a_small_skewed_arm():
    inferences = list(draw_inferences(draw_spending, SMALL_ARM, MEAN_SPENDING))[:100]
    assert compute_coverage([i.estimate_projection(["x"], Query()) for i in inferences], 0) > 0.92
    for query in Query(knots=0), Query(method="kernel", bandwidth=0.3):
        bands = [i.estimate_curve("x", replace(query, at=[-0.8, 0, 0.8])) for i in inferences]
        assert np.mean([compute_coverage([band], 0) == 1 for band in bands]) > 0.9


def test_rankings_calibration_and_bounds_share_the_skewed_interval():
    y, is_top = np.random.default_rng(0).normal(size=2000), pd.Series(np.arange(2000) >= 1000)
    y[[1000, 1025, 1050]] = 20
    fit = fit_known(y, SMALL_ARM)
    comparison = Comparison(fit, 1.0 * is_top.to_frame("model"), {}, None, fit.inference)
    slope = fit.projection(is_top.rename("top")).to_frame().iloc[1]
    assert slope["upper"] - slope["estimate"] > 1.5 * (slope["estimate"] - slope["lower"])
    # For two equal groups, these are fixed multiples of the slope. Half-samples add some noise.
    for actual, multiple in [
        (comparison.toc().to_frame().loc[0.5], 1 / 2),
        (comparison.qini().to_frame().loc[0.5], 1 / 4),
        (comparison.rate("qini").to_frame().iloc[0], 1 / 8),
    ]:
        np.testing.assert_allclose(actual / multiple, slope, atol=0.15 * slope["std_error"])
    expected = fit.projection(is_top.rename("top"), "overlap").p_value.iloc[1] / 2
    assert comparison.calibration()["p_value"].item() == pytest.approx(expected, rel=0.1)
    limits = fit.confounding_bound(0, 0, level=0.975)[["lower", "upper"]]
    assert limits.tolist() == pytest.approx([fit.ate().lower, fit.ate().upper])


@pytest.mark.parametrize("kind", ["autoc", "qini", "toc"])
@pytest.mark.parametrize("decimals", [0, 8])
def test_ranking_weights_reproduce_the_estimates(kind, decimals):
    rng = np.random.default_rng(0)
    scores, weight = rng.normal(size=50), rng.uniform(1, 2, 50)
    priority = rng.normal(size=50).round(decimals)
    metrics = ranking.compute_ranking_metrics(scores, Design(weight), priority[None], 0)
    actual = [w @ scores for w, _ in ranking.iterate_ranking_terms(scores, weight, priority, kind)]
    np.testing.assert_allclose(actual, getattr(metrics, kind)[0].ravel(), atol=1e-12)


def test_a_small_normal_arm_has_a_t_interval():
    half = np.random.default_rng(0).normal(size=4)
    y, z = np.r_[half, -half, np.zeros(400)], np.r_[np.ones(8, int), np.zeros(400, int)]
    effect = fit_known(y, z).ate("treated")
    expected = tuple(stats.ttest_1samp(y[:8], 0).confidence_interval())
    # The constant control arm borrows about 1e-5 of the variance.
    assert (effect.lower, effect.upper) == pytest.approx(expected, rel=1e-5)


def test_a_group_without_events_has_about_the_rule_of_three():
    z, is_first = np.arange(800) % 2, np.arange(800) < 200
    fit = fit_known(1.0 * (np.arange(800) > 780), z)
    with pytest.warns(bc.BayescateWarning, match="constant outcome"):
        limits = fit.gate(is_first).to_frame().loc[True, ["lower", "upper"]]
    assert limits.tolist() == pytest.approx([-3 / 100, 3 / 100], rel=0.1)


def test_an_ordinary_interval_barely_widens_and_scales_with_the_outcome():
    rng = np.random.default_rng(0)
    y, z = rng.normal(size=500), rng.integers(2, size=500)
    fit = fit_known(y, z)
    default, plain = fit.ate(), fit.ate(errors="HC1")
    assert default.std_error == plain.std_error
    assert 1 < (default.upper - default.lower) / (plain.upper - plain.lower) < 1.02
    np.testing.assert_allclose(fit_known(1e80 * y, z).ate().to_frame(), 1e80 * default.to_frame())


@pytest.mark.parametrize("uniform", [False, True])
def test_a_curves_p_value_matches_its_band(uniform):
    rng = np.random.default_rng(0)
    z = rng.integers(2, size=500)
    fit = fit_known(rng.exponential(size=500) + 0.3 * z, z, 1.0)
    options = {"knots": 1, "at": [-0.5, 0, 0.5], "uniform": uniform}
    level = 1 - fit.curve("x", **options).p_value[0]
    assert fit.curve("x", level=level, **options).lower[0] == pytest.approx(0, abs=1e-6)


@dataclass(frozen=True, eq=False, repr=False)
class LinearBiasInference(AipwInference):
    def compute_bias(self, target, arm_index):
        return 0.5 + 2 * self.observations.covariates["x"].to_numpy()


def test_each_answer_adds_the_square_of_its_own_functional_of_the_bias():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=400), rng.integers(2, size=400)
    fields = fit_known(rng.normal(size=400), z, x=x).inference
    arguments = fields.observations, 0, fields.nuisances, fields.floor
    biased, unbiased, bias = LinearBiasInference(*arguments), AipwInference(*arguments), 0.5 + 2 * x
    group_bias, kernel = [bias[x <= 0].mean(), bias[x > 0].mean()], np.exp(-((x - 1) ** 2) / 2)
    for estimate, expected in [
        (lambda i: i.estimate_ate(Query("treated")), bias[z == 1].mean()),
        (lambda i: i.estimate_gate(x > 0, None, Query()), group_bias),
        (
            lambda i: i.estimate_gate(x > 0, None, Query()).contrast(True, False),
            np.diff(group_bias),
        ),
        (lambda i: i.estimate_projection(["x"], Query()), [0.5, 2]),
        (lambda i: i.estimate_curve("x", Query(at=[0, 1])), [0.5, 2.5]),
        (
            lambda i: i.estimate_curve("x", Query(at=[1], method="kernel", bandwidth=1)),
            np.average(bias, weights=kernel),
        ),
        (lambda i: i.estimate_ate(Query(errors="HC1")), 0),
    ]:
        actual, baseline = estimate(biased), estimate(unbiased)
        np.testing.assert_array_equal(actual.estimate, baseline.estimate)
        np.testing.assert_allclose(actual.std_error, np.hypot(baseline.std_error, expected))


@pytest.mark.parametrize("method", ["spline", "kernel"])
def test_a_curve_reports_rows_with_a_missing_value_apart(method):
    rng = np.random.default_rng(0)
    x, z, is_missing = rng.normal(size=600), np.arange(600) % 2, np.arange(600) < 100
    y = z * np.where(is_missing, 5, x) + rng.normal(size=600)
    fit = fit_known(y, z, x=np.where(is_missing, np.nan, x))
    curve, expected = (
        f.curve("x", method=method) for f in (fit, fit_known(y[100:], z[100:], x=x[100:]))
    )
    np.testing.assert_allclose(curve.to_frame(), expected.to_frame(), atol=1e-3)
    assert curve.missing.estimate["missing"] == pytest.approx(fit.scores()[is_missing].mean())
    assert "without the 100 rows" in repr(curve)
    assert expected.missing is None


def test_adjusted_scores_are_exact_for_a_linear_error_in_the_small_arms_model():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=500), rng.uniform(1, 2, 500)
    z, propensity = 1 * (x + rng.normal(size=500) > 2), np.repeat([[0.9], [0.1]], 500, axis=1)
    observed = Observed(1.0 * z, z, propensity, np.array([0 * x, 1.3 + 0.5 * x]), np.zeros(2))
    scores = observed.effect().numerator
    adjusted = scores + compute_balance_adjustment(observed, weight, 1, None)
    assert abs(np.average(scores, weights=weight) - 1) > 0.3
    assert np.average(adjusted, weights=weight) == pytest.approx(1)


def test_potential_outcomes_and_policy_values_cover_with_a_small_skewed_arm():
    means, values = [], []
    policy = 1 * (np.arange(2000) < 1000)
    for inference in draw_inferences(draw_spending, SMALL_ARM, MEAN_SPENDING):
        scores = np.array([inference.observed.compute_pseudo_outcome(arm) for arm in (0, 1)])
        means.append(
            bc.Effect.from_estimate(
                inference.estimate_arm_means(scores), pd.RangeIndex(2), "", 0.95
            )
        )
        values.append(
            bc.Effect.from_estimate(
                inference.estimate_policy_effects([(policy, 0)], scores), None, "", 0.95
            )
        )
    assert np.mean([mean.lower[1] <= MEAN_SPENDING <= mean.upper[1] for mean in means]) > 0.92
    assert compute_coverage(values, 0) > 0.92


@pytest.mark.filterwarnings("ignore:Poor overlap")
def test_an_extrapolated_outcome_model_is_covered():
    rng, default, plain = np.random.default_rng(0), [], []
    for _ in range(150):
        x = rng.normal(size=1000)
        propensity = expit(x - 3.9)
        z = rng.binomial(1, propensity)
        y = x + z + rng.normal(size=1000)
        means = {arm: np.polyval(np.polyfit(x[z == arm], y[z == arm], 1), x) for arm in (0, 1)}
        fit = bc.aipw(x[:, None], y, z, propensity=propensity, arm_outcomes=means)
        default.append(fit.ate())
        plain.append(fit.ate(errors="HC1"))
    assert compute_coverage(plain, 1) < 0.9 < compute_coverage(default, 1)

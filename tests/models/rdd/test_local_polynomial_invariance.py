"""Results at a cutoff do not depend on labels, column order or origins."""

import numpy as np
import pandas as pd
import pytest

import bayescate as bc

pytestmark = [
    pytest.mark.unoptimized,
    pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning"),
]

ROW_COUNT = 500
FUZZY = {"treatment": "taken", "fuzzy": True}


def simulate_design(seed, is_discrete=False):
    """The level "far" occurs only at a distance from the cutoff, and has a large effect."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, ROW_COUNT)
    x = (np.floor(30 * x) + 0.5) / 30 if is_discrete else x
    is_far = (np.abs(x) > 0.35) & (rng.random(ROW_COUNT) < 0.4)
    region = np.where(is_far, "far", rng.choice(["north", "south"], ROW_COUNT))
    age, taken = rng.normal(size=ROW_COUNT), rng.random(ROW_COUNT) < 0.2 + 0.6 * (x >= 0)
    y = np.sin(3 * x) + taken + age + 3 * is_far + (region == "north") + rng.normal(size=ROW_COUNT)
    columns = {"x": x, "y": y.round() if is_discrete else y, "taken": taken, "region": region}
    return pd.DataFrame(columns | {"age": age, "school": rng.integers(40, size=ROW_COUNT)})


def compute_answers(data, covariates, **options):
    fit = bc.local_polynomial(data, "y", "x", covariates=covariates, **options)
    effects = [fit.ate(), fit.gate("age", bins=2)]
    if not options.get("fuzzy"):
        effects.append(fit.projection("age"))
    return np.concatenate([[fit.bandwidth], *(np.ravel(effect.to_frame()) for effect in effects)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        FUZZY,
        {**FUZZY, "cluster": "school"},
        {"bandwidth": 0.3, "bias_bandwidth": 0.7},
        {"select_covariates": True, "cluster": "school"},
    ],
    ids=str,
)
def test_labels_column_order_and_origins_do_not_change_the_answers(options):
    for seed in range(6):
        data = simulate_design(seed, is_discrete=seed % 2)
        expected = compute_answers(data, ["region", "age"], **options)
        labels = dict(
            zip(["far", "north", "south"], np.roll(list("abc"), 1 + seed % 2), strict=True)
        )
        changed = data.assign(
            region=data["region"].map(labels),
            school=-data["school"],
            y=data["y"] + 100,
        )
        actual = compute_answers(changed, ["age", "region"], **options)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_the_order_of_columns_that_are_collinear_only_near_the_cutoff_does_not_matter():
    data = pd.get_dummies(simulate_design(0))
    names, options = (
        ["region_north", "region_south", "age"],
        {"bandwidth": 0.3, "bias_bandwidth": 0.7},
    )
    np.testing.assert_allclose(
        compute_answers(data, names[::-1], **options), compute_answers(data, names, **options)
    )


def test_negating_the_outcome_negates_the_interval():
    # Within the bandwidth the columns are equal. Their correlations with x have opposite signs.
    data = simulate_design(0)
    shift = data["x"] * (data["x"].abs() > 0.3)
    data = data.assign(a=data["age"] + shift, b=data["age"] - shift)
    options = {"covariates": ["a", "b"], "bandwidth": 0.3, "bias_bandwidth": 0.7}
    ate, negated = (
        bc.local_polynomial(data, sign * data["y"], "x", **options).ate() for sign in (1, -1)
    )
    assert (-negated.upper, -negated.lower) == pytest.approx((ate.lower, ate.upper))


def test_the_design_checks_do_not_depend_on_labels_or_origins():
    data, options = simulate_design(0), {"covariates": ["region", "age"], **FUZZY}
    changed = data.assign(region=data["region"].replace("far", "west"), y=data["y"] + 100)
    expected, actual = (bc.check_rdd(frame, "y", "x", **options) for frame in (data, changed))
    for name in ("placebos", "donuts", "bandwidths"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))


def test_a_fuzzy_bandwidth_is_that_of_the_outcome_net_of_the_effect():
    data = simulate_design(0)
    fit = bc.local_polynomial(data, "y", "x", covariates=[], **FUZZY)
    larger = bc.local_polynomial(data, data["y"] + 50 * data["taken"], "x", covariates=[], **FUZZY)
    assert larger.bandwidth == pytest.approx(fit.bandwidth)
    assert larger.ate().lower == pytest.approx(fit.ate().lower + 50)


def test_levels_that_each_lie_on_one_side_are_rejected():
    data = simulate_design(0)
    data["region"] += np.where(data["x"] >= 0, " above", " below")
    with pytest.raises(
        bc.InputError, match="covariate 'region' within the bandwidth occurs on both"
    ):
        bc.local_polynomial(data, "y", "x", covariates=["region"], bandwidth=0.3)


@pytest.mark.parametrize("is_date", [False, True])
def test_quantile_bins_are_those_at_the_cutoff(is_date):
    data = simulate_design(0)
    is_near = data["x"].abs() < 0.3
    days = np.where(is_near, 100, 0) + np.random.default_rng(0).permutation(ROW_COUNT) / 10
    to_values = (lambda v: pd.to_datetime(v, unit="D")) if is_date else np.asarray
    fit = bc.local_polynomial(data, "y", "x", covariates=[], bandwidth=0.3)
    first_bin, _ = fit.gate(pd.Series(to_values(days)), bins=2).estimate.index
    weight = (1 - data["x"].abs() / 0.3).clip(0)
    share = np.average(to_values(days) <= first_bin.right, weights=weight)
    assert share == pytest.approx(0.5, abs=weight.max() / weight.sum())

import every_estimator as every
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, binomtest

import bayescate as bc
from bayescate.models.estimator import Prepared
from bayescate.models.rdd.checks.density import (
    DensityHistogram,
    run_binomial_test,
    run_mccrary_test,
)

DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(0.5, 1, 4000),
    "skewed": lambda rng: rng.lognormal(0, 0.7, 4000) - 1,
}


def compute_rejection_rates(distribution, grid, manipulated_share, replications):
    """The shares rejected at 5%, when a share of the rows just short of the cutoff cross it."""
    rng, p_values = np.random.default_rng(0), []
    for _ in range(replications):
        x = DISTRIBUTIONS[distribution](rng)
        x = np.where((x < 0) & (x > -0.15) & (rng.random(len(x)) < manipulated_share), -x, x)
        x = x if grid is None else np.floor(x * grid) / grid
        tests = (
            run_mccrary_test(DensityHistogram.from_distances(x, x >= 0)),
            run_binomial_test(x, x >= 0),
        )
        p_values.append([test.p_value for test in tests])
    assert np.isfinite(p_values).all()
    return np.mean(np.array(p_values) < 0.05, axis=0)


@pytest.mark.parametrize("grid", [None, 100, 20])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_density_tests_hold_their_size_and_detect_manipulation(distribution, grid):
    assert (
        compute_rejection_rates(distribution, grid, 0, 300).max()
        <= binom.ppf(0.999, 300, 0.05) / 300
    )
    mccrary, binomial = compute_rejection_rates(distribution, grid, 0.5, 40)
    assert mccrary > 0.8
    # One step of a fine grid holds too few rows for the binomial test to do much.
    assert binomial > (0.2 if grid == 100 else 0.8)


def test_the_mass_point_test_is_exact_and_flags_periodic_heaping():
    values = np.arange(-15, 16)

    def run_test_on_counts(counts):
        distance = np.repeat(values, counts)
        return run_binomial_test(distance, distance >= 0)

    heaped = run_test_on_counts(100 + 3 * values + 40 * (values == 0))
    assert heaped.p_value == pytest.approx(2 * binomtest(140, 340, 1 / 3, "greater").pvalue)
    assert (heaped.ratio, heaped.reliable) == (1.4, True)
    assert not run_test_on_counts(100 + 200 * (values % 5 == 0)).reliable


def test_a_distant_mass_point_does_not_affect_the_binomial_test():
    x = np.random.default_rng(0).uniform(-1, 1, 5000)
    x = np.append(np.where(np.abs(x) < 0.02, np.abs(x), x), [-1] * 1400)
    assert run_binomial_test(x, x >= 0).p_value < 1e-6


def test_an_emptied_side_fails_mccrarys_test():
    x = np.random.default_rng(0).uniform(-1, 1, 2000)
    x = x[(x > 0) | (x < -0.5)]
    assert run_mccrary_test(DensityHistogram.from_distances(x, x >= 0)).p_value < 1e-6


@pytest.fixture(scope="module")
def valid_design():
    rng = np.random.default_rng(0)
    x, age = rng.uniform(40, 60, 500), rng.normal(size=500)
    y = (x <= 50) + 0.1 * x + 0.3 * age + rng.normal(0, 0.2, 500)
    return pd.DataFrame({"x": x, "y": y, "age": age, "town": rng.choice(["a", "b", "<c>"], 500)})


ROLES = {"outcome": "y", "running": "x", "cutoff": 50, "side": "below"}


def test_each_report_row_matches_the_corresponding_fit(valid_design):
    roles = {**ROLES, "covariates": ["age", "town"]}
    report = bc.check_rdd(
        valid_design, **roles, placebo_cutoffs=[45, 56, 70], donut_radii=[0.5], bins=5
    )
    h, b = report.fit.bandwidth, report.fit.bias_bandwidth

    def assert_line(line, data, **changes):
        ate = bc.local_polynomial(data, **roles | changes).ate()
        assert line.iloc[:3].tolist() == pytest.approx([ate.estimate, ate.lower, ate.upper])

    assert_line(
        report.balance.loc["town = b"],
        valid_design,
        outcome=valid_design["town"] == "b",
        covariates=[],
    )
    assert_line(report.placebos.loc[45], valid_design[valid_design["x"] < 50], cutoff=45)
    assert_line(report.placebos.loc[56], valid_design[valid_design["x"] > 50], cutoff=56)
    outer = valid_design[abs(valid_design["x"] - 50) > 0.5]
    assert_line(report.donuts.loc[0.5], outer, bandwidth=h, bias_bandwidth=b)
    assert_line(report.bandwidths.loc[2 * h], valid_design, bandwidth=2 * h, bias_bandwidth=2 * b)
    assert "0 untreated distinct values" in report.placebos.loc[70, "note"]
    low, high = np.sort(report.placebos["p_value"])[:2]
    holm = np.minimum([2 * low, max(2 * low, high), np.nan], 1)
    np.testing.assert_allclose(np.sort(report.placebos["p_holm"]), holm)

    assert report.bins["treated"].tolist() == [True] * 5 + [False] * 5
    lowest = valid_design.nsmallest(report.bins["rows"][0], "x")[["x", "y"]].mean()
    assert report.bins.iloc[0, :2].tolist() == pytest.approx(lowest.tolist())
    assert "town = <c>" in repr(report)
    assert "town = &lt;c&gt;" in report._repr_html_()


def test_a_valid_design_passes_and_its_figures_show_it(valid_design):
    report = bc.check_rdd(valid_design, **ROLES)
    assert "No check found a problem" in repr(report)
    untreated, treated = (line.get_xydata()[0] for line in report.plot().lines[:2])
    np.testing.assert_allclose(treated - untreated, [0, report.fit.ate().estimate])
    bars = [patch.get_data() for patch in report.plot(kind="density").patches]
    assert bars[1].values.sum() == np.sum(valid_design["x"] <= 50)
    assert bars[1].edges.max() == 50
    drawn = report.plot(kind="bandwidths").lines[0].get_ydata()
    np.testing.assert_array_equal(drawn, report.bandwidths["estimate"])


def test_each_design_violation_is_reported(valid_design):
    x = valid_design["x"]

    def list_warnings(data, **options):
        return " ".join(bc.check_rdd(data, **ROLES, **options).warnings)

    assert "density jumps" in list_warnings(
        valid_design.assign(x=x.mask(x.between(50, 51.5), 100 - x))
    )
    shifted = valid_design.assign(age=valid_design["age"] + 3 * (x < 50))
    assert "Covariates jump at the cutoff (age)" in list_warnings(
        shifted, covariates=["age", "town"]
    )
    stepped = valid_design.assign(y=valid_design["y"] + 2 * (x < 45))
    assert "placebo cutoffs (45)" in list_warnings(stepped, placebo_cutoffs=[45, 55])
    spiked = valid_design.assign(y=valid_design["y"] + 3 * x.between(49.7, 50))
    assert "nearest the cutoff (radius 0.3)" in list_warnings(
        spiked, bandwidth=5, donut_radii=[0.3]
    )
    assert "narrower bandwidth (0.6)" in list_warnings(spiked, bandwidth=10, bandwidths=[0.6])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"placebo_cutoffs": [50]}, "includes the true cutoff"),
        ({"donut_radii": [-1]}, "Each of donut_radii"),
        ({"bandwidths": [0]}, "Each of bandwidths"),
        ({"cutoff": 0}, "leaves 0 distinct values"),
    ],
)
def test_invalid_options_are_rejected(valid_design, changes, message):
    with pytest.raises(bc.InputError, match=message):
        bc.check_rdd(valid_design, **ROLES | changes)


@pytest.mark.allow_unconverged
def test_narrower_strips_run_on_the_base_fits_program(frame, compilations):
    options = every.get_options("bart_rdd")
    base = bc.bart_rdd(frame, **options).ate().estimate
    compilations.clear()
    actual = bc.rdd_sensitivity(frame, **options, bandwidths=[0.25, 0.5], min_sides=[])
    assert not compilations
    assert actual.table["rows"].tolist() == [
        (frame["score"].abs() <= h).sum() for h in (0.25, 0.5, 1)
    ]
    assert actual.table["estimate"].iloc[-1] == base


@pytest.mark.slow
@pytest.mark.allow_unconverged
@pytest.mark.extended
def test_a_padded_strip_matches_the_corresponding_fit(frame):
    actual = bc.rdd_sensitivity(
        frame, **every.get_options("bart_rdd"), bandwidths=[0.5], min_sides=[]
    )
    single_fit = every.fit_estimator("bart_rdd", frame, bandwidth=0.5).ate()
    line = actual.table.loc["bandwidth", 0.5][["estimate", "lower", "upper"]]
    assert line.tolist() == pytest.approx(
        [single_fit.estimate, single_fit.lower, single_fit.upper], abs=1e-3
    )


@pytest.mark.parametrize(
    "values", [{"bandwidths": [0.5, 0]}, {"min_sides": [1, 2.5]}, {"strip_shares": 90}]
)
def test_invalid_values_to_try_are_rejected_before_the_base_fit(frame, values, monkeypatch):
    monkeypatch.delattr(Prepared, "fit")
    with pytest.raises(bc.InputError, match=f"Each of {next(iter(values))}"):
        bc.rdd_sensitivity(frame, "y", "score", **values)

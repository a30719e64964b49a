"""Student's t under gross outliers, and under real effects that resemble them."""

import numpy as np
import pandas as pd
import pytest

import bayescate as bc
from bayescate.backend import use_backend

ROW_COUNT = 1000
FOREST = bc.ForestPrior(num_trees=20)
FORESTS = {"prognostic": FOREST, "effect": FOREST, "likelihood": "student_t"}
ARGUMENTS = {
    "bcf": {"treatment": "z", "propensity": 0.5, "chains": 4, **FORESTS},
    "xbcf": {"treatment": "z", "propensity": 0.5, "likelihood": "student_t"},
    "bart_rdd": {"running": "x", "bandwidth": 1.0, **FORESTS},
    "spline_rdd": {"running": "x"},
}


@pytest.fixture(scope="module")
def data():
    """The effect is 1. The subgroup and the outliers each hold about 20 treated rows."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.uniform(-1, 1, (ROW_COUNT, 3)), columns=["a", "b", "x"])
    frame["z"], frame["subgroup"] = 1 * (frame["x"] >= 0), 1 * (frame.index % 25 == 1)
    frame["y"] = np.sin(3 * frame["a"]) + frame["z"] + 0.3 * generator.standard_t(5, ROW_COUNT)
    frame["outlier"] = frame["z"] * (frame.index % 25 == 0)
    return frame


def prepare_fit(name, data, outcome):
    options = {"covariates": ["a", "b", "subgroup"], "progress": False}
    return getattr(bc, name).prepare(data, outcome, **options | ARGUMENTS[name])


def list_outlier_warnings(fit):
    return [message for message in fit.warnings if "as outliers" in message]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_sampler_reads_a_large_outcome_unclipped(name, data):
    outcome = data["y"] + 1e6 * data["outlier"]
    encoded = prepare_fit(name, data, outcome).problem.data.outcome[:ROW_COUNT]
    slope, intercept = np.polyfit(outcome, encoded, 1)
    np.testing.assert_allclose(encoded, intercept + slope * outcome, rtol=1e-5, atol=1e-2)
    assert encoded[data["outlier"] == 0].std() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in ARGUMENTS),
        ("bcf", "gpu"),
    ],
)
def test_gross_outliers_in_one_arm_do_not_move_the_effect(name, backend, data):
    with use_backend(backend):
        clean = prepare_fit(name, data, data["y"]).fit().ate()
        assert abs(clean.estimate - 1) < 3 * clean.std_error
        for magnitude in (100, 1e12, -1e30):
            fit = prepare_fit(name, data, data["y"] + magnitude * data["outlier"]).fit()
            assert abs(fit.ate().estimate - clean.estimate) < clean.std_error
            assert fit.ate().std_error < 1.5 * clean.std_error
            assert not list_outlier_warnings(fit)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bcf", "xbcf"])
def test_a_large_effect_in_a_small_subgroup_is_recovered(name, data):
    fit = prepare_fit(name, data, data["y"] + 20 * data["z"] * data["subgroup"]).fit()
    effects = fit.gate("subgroup")
    assert (abs(effects.estimate - [1, 21]) < 3 * effects.std_error).all()
    assert not list_outlier_warnings(fit)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_subgroup_that_is_treated_as_outliers_gives_a_warning(name, data):
    is_affected = data["z"] * data["subgroup"]
    fit = prepare_fit(name, data, data["y"] + 100 * is_affected).fit()
    (message,) = list_outlier_warnings(fit)
    assert f"{is_affected.sum()} of one subgroup's {is_affected.sum()} rows" in message
    # Most of the subgroup's effect of 101 is omitted.
    assert fit.cate(data).upper.max() < 50

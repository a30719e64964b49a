from functools import partial

import numpy as np
import pytest

from bayescate import InputError, simulate


@pytest.mark.parametrize(("scenario", "published"), [(1, 0.0435), (2, 0.0728), (3, 0.0616)])
def test_design_1_has_the_published_average_effects(scenario, published):
    assert simulate.rd_design_1(400_000, scenario=scenario).cate.mean() == pytest.approx(
        published, abs=3e-4
    )


@pytest.mark.parametrize(
    "design",
    [
        simulate.nonlinear_rd,
        simulate.steep_linear_rd,
        simulate.lee_rd,
        simulate.ludwig_miller_rd,
        *(partial(simulate.rd_design_1, scenario=scenario) for scenario in (1, 2, 3)),
        *(partial(simulate.rd_design_2, model=model) for model in (1, 4)),
        simulate.barddt_rd,
        simulate.rd_design_p,
        partial(simulate.barddt_rd, hard=True, num_covariates=4),
    ],
)
def test_the_outcome_jumps_by_the_stated_effect(design):
    sample = design(1_000_000)
    near_cutoff = sample.data[sample.data["x"].abs() < 0.02]
    sides = [near_cutoff[near_cutoff["x"] < 0], near_cutoff[near_cutoff["x"] >= 0]]
    (control_coefficients, control_covariance), (treated_coefficients, treated_covariance) = (
        np.polyfit(side["x"], side["y"], 2, cov=True) for side in sides
    )
    error = (
        treated_coefficients[2] - control_coefficients[2] - sample.cate[near_cutoff.index].mean()
    )
    assert abs(error) < 4 * np.sqrt(control_covariance[2, 2] + treated_covariance[2, 2])
    effects = sample.cate[near_cutoff.index]
    assert abs(effects.mean() - sample.ate) < 4 * effects.sem() + 1e-4


def test_weighting_by_the_true_propensity_recovers_the_effect():
    sample = simulate.hahn_murray_carvalho(400_000, linear=True)
    y, z, e = (sample.data[name] for name in ("y", "z", "propensity"))
    scores = y * (z - e) / (e * (1 - e))
    assert abs(scores.mean() - sample.cate.mean()) < 4 * scores.sem()


def test_friedmans_function_has_its_known_mean_and_noise():
    sample = simulate.friedman(400_000)
    assert sample.mean.mean() == pytest.approx(14.413, abs=0.03)
    assert (sample.data["y"] - sample.mean).std() == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("surface", ["smooth", "steps", "interactions", "exponential"])
def test_mixed_designs_have_their_stated_moments_and_confounding(surface):
    sample = simulate.mixed_covariates(20_000, surface=surface, heterogeneity=1.5)
    data = sample.data
    untreated = sample.mean - data["z"] * sample.cate
    moments = [sample.cate.mean(), sample.cate.std(), untreated.std()]
    np.testing.assert_allclose(moments, [2, 1.5, 3], rtol=1e-3)
    assert np.polyfit(data["propensity"], data["z"], 1) == pytest.approx([1, 0], abs=0.05)
    assert np.corrcoef(untreated, data["z"])[0, 1] > 0.2
    assert len(data[sample.roles["covariates"]].select_dtypes("category").columns) == 5


@pytest.mark.parametrize(
    "design",
    [
        *(partial(simulate.nie_wager, setup=setup) for setup in "ABCD"),
        *(partial(simulate.wager_athey, setup=setup) for setup in (1, 2, 3)),
        *(partial(simulate.knaus, setup=setup) for setup in (1, 2, 3, 4)),
        simulate.kennedy,
    ],
)
def test_the_learners_designs_have_their_stated_average_effects(design):
    sample = design(300_000)
    y, z, e = (sample.data[name] for name in ("y", "z", "propensity"))
    for terms in (sample.cate, y * (z - e) / (e * (1 - e))):
        assert abs(terms.mean() - sample.ate) <= 4 * terms.sem()


def test_kennedys_second_design_confounds_a_binary_outcome_with_no_effect():
    sample = simulate.kennedy(20_000, setup=2)
    y, z, e = (sample.data[name] for name in ("y", "z", "propensity"))
    scores = y * (z - e) / (e * (1 - e))
    assert set(y) == {0, 1} and len(sample.roles["covariates"]) == 500
    assert abs(scores.mean()) < 4 * scores.sem() < y[z == 1].mean() - y[z == 0].mean()
    assert np.polyfit(sample.mean, y, 1) == pytest.approx([1, 0], abs=0.05)


def test_errors_that_the_arms_share_cancel_in_the_effect():
    errors = np.full(5, 2.0)
    assert simulate.decompose_error(errors, errors) == (0, 4, 4, 4)
    assert simulate.decompose_error(errors, -errors) == (16, 4, 4, -4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(simulate.friedman, 1e4), "n must be an integer"),
        (partial(simulate.knaus, n=0), "n must be an integer"),
        (partial(simulate.mixed_covariates, -5), "n must be an integer"),
        (partial(simulate.lee_rd, noise=-1), "noise must be a finite number"),
    ],
)
def test_invalid_design_options_are_named_in_the_error(call, message):
    with pytest.raises(InputError, match=message):
        call()

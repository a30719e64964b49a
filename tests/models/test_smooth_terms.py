"""The smooth terms of `bart` and `bcf`. Fits use the survey's shape, to share programs."""

import every_estimator as every
import jax
import numpy as np
import pytest
from reference import simulate_survey

import bayescate as bc
from bayescate.models import stack
from bayescate.models.problem import get_layout


def simulate_growth(seed=0, row_count=600):
    """The untreated outcome is exponential in an index, and the treated one is linear in it."""
    frame, rng = simulate_survey(row_count, seed), np.random.default_rng([seed, 1])
    index = (frame["age"] - 44) / 25 + 0.6 * frame["owner"] - 0.5 * (frame["region"] == "east")
    effect = 40 + index - 20 * np.exp(index)
    outcome = 20 * np.exp(index) + frame["z"] * effect + rng.normal(size=row_count)
    return frame.assign(y=outcome - 100, effect=effect)


def prepare_problem(name, data, **changes):
    return every.get_estimator(name).prepare(data, **every.get_options(name, **changes)).problem


def simulate_steps():
    frame = simulate_survey()
    return frame.assign(y=frame["y"] + 10 * (frame["age"] > 30) * (frame["income"] > 1))


@pytest.fixture(scope="module")
def growth_fit():
    return every.fit_estimator("bcf", simulate_growth())


def test_an_exponential_surface_is_estimated_near_the_parametric_rate(growth_fit):
    new_rows = simulate_growth(seed=1)
    error = growth_fit.cate(new_rows).estimate - new_rows["effect"]
    assert new_rows["effect"].std() > 15
    assert np.sqrt(np.mean(error**2)) < 0.6
    assert growth_fit.summary().facts["Likelihood"].startswith("normal")
    assert "age" in growth_fit.summary().facts["Smooth terms"]


def test_predictions_are_constant_beyond_the_training_range(growth_fit):
    rows = simulate_growth().iloc[[0, 0, 0]].assign(age=[69, 200, 1e12])
    effects = growth_fit.cate(rows).estimate
    np.testing.assert_allclose(effects, np.asarray(effects)[0], rtol=1e-6)


@pytest.mark.parametrize("name", ["bart", "bcf"])
def test_smooth_terms_are_left_out_beside_steps_or_on_request(name, frame):
    assert "smooth" in prepare_problem(name, frame).data.columns
    assert "smooth" not in prepare_problem(name, frame, smooth=False).data.columns
    assert "smooth" not in prepare_problem(name, simulate_steps()).data.columns
    with pytest.raises(bc.InputError, match="smooth"):
        prepare_problem(name, frame, smooth="yes")


def test_only_moderators_enter_the_smooth_effect(frame):
    fit = every.fit_estimator("bcf", frame, moderators=["owner"])
    assert "Smooth terms" in fit.summary().facts
    by_owner = fit.cate().to_frame()["estimate"].groupby(frame["owner"])
    np.testing.assert_allclose(by_owner.std(), 0, atol=1e-5)
    assert np.diff(by_owner.mean()) == pytest.approx(2, abs=0.6)


def test_an_excluded_covariate_has_no_smooth_term(frame):
    forest = bc.ForestPrior(num_trees=20, feature_weights={"age": 0})
    fit = every.fit_estimator("bart", frame, forest=forest)
    assert "Smooth terms" in fit.summary().facts
    np.testing.assert_array_equal(
        fit.predict(frame.assign(age=20)).estimate, fit.predict(frame).estimate
    )


def test_problems_with_and_without_smooth_terms_stack(frame):
    options = every.get_options("bart", likelihood="normal")
    trees, smooth = (bc.bart.prepare(frame, **options, smooth=flag) for flag in (False, True))
    assert get_layout(trees.problem) != get_layout(smooth.problem)
    padded = jax.tree.map(lambda array: array[0], stack([trees.problem, smooth.problem]))
    np.testing.assert_allclose(
        trees.finish(padded.run_single(False)).predict().estimate,
        trees.fit().predict().estimate,
        atol=1e-4,
    )


def test_variable_importance_counts_the_smooth_terms(growth_fit):
    table = growth_fit.inclusion()
    for forest in ("prognostic", "effect"):
        shares = table[f"{forest}_share"].sort_values()
        assert shares.index.tolist() == ["income", "region", "owner", "age"]
        assert shares["income"] < 0.01
        assert shares.sum() == pytest.approx(1, abs=0.01)
        assert (table[f"{forest}_probability"].drop("income") == 1).all()


def test_a_ratio_is_rejected_where_a_mean_may_be_negative(frame):
    outcome = 2 * frame["z"] + frame["owner"] * (5 + np.sin(np.arange(len(frame))))
    fit = every.fit_estimator("bcf", frame.assign(y=outcome), likelihood="normal")
    with pytest.raises(bc.InputError, match="may be negative"):
        fit.cate(scale="ratio")
    owners = fit.cate(frame[frame["owner"] == 1], scale="ratio")
    np.testing.assert_allclose(owners.estimate, 7 / 5, atol=0.1)

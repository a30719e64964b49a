"""Weights and seeds in nested scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import AdaBoostRegressor, StackingRegressor, VotingRegressor
from sklearn.feature_selection import RFE
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import bayescate as bc

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(RNG.normal(size=(600, 2)), columns=["a", "b"])
PROPENSITY = np.where(DATA["b"] > 0, 0.5, 0.03)
DATA["z"] = RNG.random(600) < PROPENSITY
EFFECT = 1 + 2 * DATA["a"]
DATA["y"] = DATA["z"] * EFFECT + RNG.normal(size=600)
DEPTHS = [1, 2, 3, 5, 20]


def fit_effect(model, **options):
    """The R-learner's weights range over three orders of magnitude here."""
    roles = {"outcome": "y", "treatment": "z", "covariates": ["a", "b"]}
    nuisances = {"propensity": PROPENSITY, "arm_outcomes": {False: 0.0, True: EFFECT}}
    with bc.errors.suppress_fit_warnings():
        return bc.r_learner(DATA, **roles, **nuisances, effect_model=model, **options)


def estimate_effects(model, **options):
    return fit_effect(model, **options).cate(DATA).estimate


def scale_inputs(model):
    return make_pipeline(StandardScaler(), model)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error"])
def test_a_search_over_a_pipeline_equals_one_over_its_final_step(routing, scoring):
    tree = DecisionTreeRegressor(random_state=0)
    expected = estimate_effects(GridSearchCV(tree, {"max_depth": DEPTHS}, scoring=scoring))
    grid = {"decisiontreeregressor__max_depth": DEPTHS}
    with sklearn.config_context(enable_metadata_routing=routing):
        actual = estimate_effects(GridSearchCV(scale_inputs(tree), grid, scoring=scoring))
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "model",
    [
        VotingRegressor([("one", LinearRegression()), ("two", scale_inputs(LinearRegression()))]),
        TransformedTargetRegressor(scale_inputs(LinearRegression()), transformer=StandardScaler()),
        TransformedTargetRegressor(),
        RFE(LinearRegression(), n_features_to_select=2),
        scale_inputs(GridSearchCV(scale_inputs(scale_inputs(LinearRegression())), {})),
    ],
    ids=["voting", "target", "default_target", "rfe", "nested"],
)
def test_wrappers_of_least_squares_equal_weighted_least_squares(model):
    fit = pickle.loads(pickle.dumps(fit_effect(model)))
    np.testing.assert_allclose(fit.cate(DATA).estimate, estimate_effects(LinearRegression()))


def test_a_stack_recovers_the_effect():
    members = [("linear", LinearRegression()), ("mean", scale_inputs(DummyRegressor()))]
    estimate = estimate_effects(StackingRegressor(members, LinearRegression()))
    assert np.sqrt(np.mean((estimate - EFFECT) ** 2)) < 0.3


def test_an_estimator_without_metadata_routing_is_weighted_when_routing_is_enabled():
    expected = estimate_effects(AdaBoostRegressor(n_estimators=3))
    with sklearn.config_context(enable_metadata_routing=True):
        np.testing.assert_array_equal(estimate_effects(AdaBoostRegressor(n_estimators=3)), expected)


@pytest.mark.parametrize(
    "model",
    [
        GridSearchCV(scale_inputs(KNeighborsRegressor()), {}),
        VotingRegressor([("one", LinearRegression()), ("two", KNeighborsRegressor())]),
    ],
    ids=["search", "voting"],
)
def test_a_nested_estimator_without_weights_is_named(model):
    with pytest.raises(bc.InputError, match="KNeighborsRegressor takes no sample_weight"):
        fit_effect(model)


def test_the_seed_determines_a_shuffling_splitter():
    splitter = KFold(3, shuffle=True)
    model = StackingRegressor([("linear", LinearRegression())], LinearRegression(), cv=splitter)
    first, repeated, other = (estimate_effects(model, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not first.equals(other)
    assert splitter.random_state is None

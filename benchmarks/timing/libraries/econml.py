"""EconML, with LightGBM. As in bayescate, a meta-learner's effects have no interval."""

import functools
from types import SimpleNamespace

import numpy as np
from econml.dml import CausalForestDML, NonParamDML
from econml.dr import DRLearner
from econml.metalearners import SLearner, TLearner, XLearner
from econml.policy import PolicyTree
from econml.validate import DRTester
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.dummy import DummyRegressor

from timing.libraries.shared import LIGHTGBM, THREADS, create_pickle_methods, fit_surrogate_tree


def prepare(data):
    return data.to_arrays()


def create_learners(options, seed=0):
    """The meta-learners by letter, with these options for LightGBM."""
    outcome, propensity = LGBMRegressor(**options), LGBMClassifier(**options)
    shared = {"model_final": LGBMRegressor(**options), "cv": 5, "random_state": seed}
    return {
        "s": SLearner(overall_model=outcome),
        "t": TLearner(models=outcome),
        "x": XLearner(models=outcome, propensity_model=propensity),
        "r": NonParamDML(model_y=outcome, model_t=propensity, discrete_treatment=True, **shared),
        "dr": DRLearner(
            model_regression=outcome, model_propensity=propensity, min_propensity=0.01, **shared
        ),
    }


def _fit_learner(letter, data, settings):
    model = create_learners(LIGHTGBM)[letter]
    model.fit(data.y, data.z, X=data.x)
    predict_effects = functools.cache(lambda: model.effect(data.x))

    def fit_policy_tree():
        rewards = np.column_stack([np.zeros(len(data.y)), predict_effects()])
        return PolicyTree(max_depth=2, random_state=0).fit(data.x, rewards)

    return {
        "new rows": lambda: model.effect(data.new),
        "one row": lambda: model.effect(data.new[:1]),
        "fitted rows": lambda: model.effect(data.x),
        "subgroup tree": lambda: fit_surrogate_tree(data.x, predict_effects()),
        "policy tree": fit_policy_tree,
    } | create_pickle_methods(model)


s_learner = functools.partial(_fit_learner, "s")
t_learner = functools.partial(_fit_learner, "t")
x_learner = functools.partial(_fit_learner, "x")
r_learner = functools.partial(_fit_learner, "r")
dr_learner = functools.partial(_fit_learner, "dr")


def causal_forest(data, settings):
    """Constant first stages on the residuals, so that only the forest takes time."""
    model = CausalForestDML(
        model_y=DummyRegressor(),
        model_t=DummyRegressor(),
        n_estimators=settings["trees"],
        subforest_size=2,
        max_samples=0.5,
        n_jobs=THREADS,
        random_state=0,
    )
    model.fit(data.y - data.expected, data.z - data.propensity, X=data.x)

    def predict_effects(x):
        result = model.effect_inference(x)
        result.conf_int()
        return result.point_estimate

    predict_effects(data.x)
    methods = {
        "new rows": lambda: predict_effects(data.new),
        "one row": lambda: predict_effects(data.new[:1]),
    }
    return methods | create_pickle_methods(model)


def compare(data, settings):
    tester = DRTester(
        model_regression=LGBMRegressor(**LIGHTGBM),
        model_propensity=LGBMClassifier(**LIGHTGBM),
        cate=SimpleNamespace(effect=lambda X, T0, T1: X[:, 0]),
        cv=5,
    )
    tester.fit_nuisance(data.x, data.z, data.y)
    tester.evaluate_blp(data.x, data.x)
    for metric in ("toc", "qini"):
        tester.evaluate_uplift(data.x, data.x, metric=metric, n_bootstrap=200)
    return {}

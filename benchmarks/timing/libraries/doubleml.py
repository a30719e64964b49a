"""DoubleML, with LightGBM."""

import doubleml
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.preprocessing import SplineTransformer

from timing.libraries.shared import LIGHTGBM, create_pickle_methods


def prepare(data):
    return data.to_arrays()


def fit_irm(x, y, z, options):
    """Its counterpart of `aipw`, with these options for LightGBM."""
    rows = doubleml.DoubleMLData.from_arrays(x, y, z)
    return doubleml.DoubleMLIRM(rows, LGBMRegressor(**options), LGBMClassifier(**options)).fit()


def aipw(data, settings):
    model, covariate = fit_irm(data.x, data.y, data.z, LIGHTGBM), data.x[:, :1]

    def compute_ate():
        model.confint()
        return model.coef[0]

    def compute_curve():
        basis = pd.DataFrame(SplineTransformer().fit_transform(covariate))
        return model.cate(basis).confint(basis[:100], joint=True)

    return {
        "ate": compute_ate,
        "gate": lambda: model.gate(pd.get_dummies(data.group)).confint(),
        "projection": lambda: model.cate(
            pd.DataFrame({"one": 1.0, "x": covariate[:, 0]})
        ).confint(),
        "curve": compute_curve,
        "policy tree": lambda: model.policy_tree(pd.DataFrame(data.x), depth=2),
        "confounding_bound": model.sensitivity_analysis,
        "summary": lambda: str(model),
    } | create_pickle_methods(model)

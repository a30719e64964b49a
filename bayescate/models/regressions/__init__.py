"""The regressions that a user can name for a nuisance or for an effect."""

from typing import Any

from bayescate import learners
from bayescate.errors import InputError, check_option
from bayescate.learners import AbstractLearner
from bayescate.models.regressions.base import (
    AbstractRegressor,
    FoldSplit,
    Regression,
    RegressionOutput,
    Request,
    Target,
    fit_regressions,
)
from bayescate.models.regressions.built_in import BuiltIn
from bayescate.models.regressions.external import ExternalRegression
from bayescate.models.regressions.forest import RegressionForest
from bayescate.models.regressions.problem import AbstractRegressionProblem

__all__ = [
    "AbstractRegressionProblem",
    "AbstractRegressor",
    "FoldSplit",
    "Model",
    "Regression",
    "RegressionForest",
    "RegressionOutput",
    "Request",
    "Target",
    "fit_regressions",
    "read_model",
]

Model = Any
"""A name such as "auto" or "lasso", a learner from `bayescate.learners`, or an estimator."""

_NAMED_MODELS: dict[str, Regression] = {
    "auto": BuiltIn(learners.Automatic(), "auto"),
    "boosting": BuiltIn(learners.Boosting(), "boosting"),
    "lasso": BuiltIn(learners.Lasso(), "lasso"),
    "ridge": BuiltIn(learners.Ridge(), "ridge"),
    "linear": BuiltIn(learners.Unpenalised(), "linear"),
    "forest": RegressionForest(),
}


def read_model(option: str, model: Model | None) -> Regression:
    if model is None or isinstance(model, str):
        name = "auto" if model is None else model
        check_option(option, name, list(_NAMED_MODELS))
        return _NAMED_MODELS[name]
    if isinstance(model, Regression):
        return model
    if isinstance(model, AbstractLearner):
        return BuiltIn(model, type(model).__name__)
    if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "predict")):
        raise InputError(
            f"{option} must be a name such as 'auto', or an instance of a scikit-learn estimator, "
            f"not {model!r}."
        )
    return ExternalRegression(model, type(model).__name__)

"""Pass seeds and row weights to every level of a nested scikit-learn estimator."""

import inspect
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from sklearn import config_context
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bayescate.errors import InputError


class WeightedPipeline(Pipeline):
    """Accepts `sample_weight`, the only keyword that a search also passes to its scorer."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Self:
        if sample_weight is not None:
            params[_get_weight_keyword(self)] = sample_weight
        return super().fit(X, y, **params)


def set_random_states(estimator: Any, seed: int) -> None:
    """Seed the nested estimators and cross-validation splitters that have no `random_state`."""
    for name, value in estimator.get_params().items():
        if name.endswith("random_state") and value is None:
            estimator.set_params(**{name: seed})
        elif hasattr(value, "get_n_splits") and getattr(value, "random_state", seed) is None:
            value.random_state = seed


def fit_weighted(
    estimator: Any, frame: Any, target: np.ndarray, weight: Float[np.ndarray, " rows"], option: str
) -> None:
    """Fit `estimator` in place, weighting its predictors and its scorers but no transformer."""
    for name, value in estimator.get_params().items():
        if type(value) is Pipeline:
            estimator.set_params(**{name: WeightedPipeline(**value.get_params(deep=False))})
    _check_weight_support(_get_final_step(estimator), option)
    # With routing enabled, each level would have to request the weights, and some cannot.
    with config_context(enable_metadata_routing=False):
        estimator.fit(frame, target, **{_get_weight_keyword(estimator): weight})


def _get_final_step(estimator: Any) -> Any:
    return _get_final_step(estimator.steps[-1][1]) if hasattr(estimator, "steps") else estimator


def _get_weight_keyword(estimator: Any) -> str:
    if not hasattr(estimator, "steps"):
        return "sample_weight"
    name, step = estimator.steps[-1]
    return f"{name}__{_get_weight_keyword(step)}"


def _check_weight_support(estimator: Any, option: str) -> None:
    """Raise `InputError` unless `estimator` takes `sample_weight`, or forwards it to predictors."""
    if isinstance(estimator, WeightedPipeline):
        estimator = _get_final_step(estimator)
    if has_fit_parameter(estimator, "sample_weight"):
        return
    children = [
        value
        for name, value in estimator.get_params().items()
        if "__" not in name and hasattr(value, "fit") and hasattr(value, "predict")
    ]
    # Any other estimator might accept the keyword and ignore it.
    is_wrapper = children or type(estimator).__module__.startswith("sklearn.")
    kinds = [each.kind for each in inspect.signature(estimator.fit).parameters.values()]
    if not is_wrapper or inspect.Parameter.VAR_KEYWORD not in kinds or hasattr(estimator, "steps"):
        raise InputError(
            f"{option} must weight its rows, but {type(estimator).__name__} takes no "
            "sample_weight. Use another estimator."
        )
    for child in children:
        _check_weight_support(child, option)

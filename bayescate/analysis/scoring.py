"""Doubly robust scores for evaluating fits, on new rows or on their training rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from bayescate.data.table import Table, to_name_list
from bayescate.errors import InputError, format_values, suppress_fit_warnings
from bayescate.models.causal_forest.estimator import causal_forest
from bayescate.models.doubly_robust.aipw import aipw
from bayescate.models.rdd.local_polynomial.estimator import local_polynomial
from bayescate.results.causal import CausalFit
from bayescate.results.score_inference import AbstractScoreInference
from bayescate.results.training_data import DesignKind, TrainingData, classify_design

_OPTIONAL_ROLES = ("propensity", "weights", "cluster")
_REPLACES = {"nuisances": "propensity", "propensity_model": "propensity", "control": "treated"}

SCORE_ESTIMATORS: dict[DesignKind, Callable[..., CausalFit]] = {
    "arms": aipw,
    "slope": causal_forest,
    "cutoff": local_polynomial,
}


class ScoreSource(NamedTuple):
    """A frequentist fit, and the inference strategy that holds its rows' scores."""

    fit: CausalFit
    inference: AbstractScoreInference


def score_new_rows(
    training_sets: Sequence[TrainingData], data: Table, overrides: Mapping[str, Any]
) -> ScoreSource:
    """Cross-fit scores within `data`, with the fits' roles except for `overrides`."""
    if len({training.design == "cutoff" for training in training_sets}) > 1:
        raise InputError("A discontinuity's effects cannot be compared with another design's.")
    overridden = {*overrides, *(_REPLACES.get(name) for name in overrides)}
    candidates: dict[str, list[Any]] = {}
    for covariates, roles, role_options in training_sets:
        for name, value in (roles | role_options | {"covariates": list(covariates)}).items():
            candidates.setdefault(name, []).append(_get_transferable_value(value))
    options = {
        k: _merge_values(k, values) for k, values in candidates.items() if k not in overridden
    }
    options |= overrides
    if "outcome" not in options or not {"treatment", "running"} & options.keys():
        raise InputError(
            "With no fit to take them from, pass outcome=, treatment= and covariates=."
        )
    if "categorical" not in overrides:
        names = to_name_list(options.get("covariates"))
        options["categorical"] = [k for k in options.get("categorical", ()) if k in names]
    return _fit_scores(data, options)


def ensure_scores(fit: CausalFit, overrides: Mapping[str, Any]) -> ScoreSource:
    """Return the fit's own scores or, if it has none or given `overrides`, those of a refit."""
    if not overrides and (inference := fit.get_score_inference()) is not None:
        return ScoreSource(fit, inference)
    covariates, roles, options = fit.get_training_data()
    replaced = {_REPLACES.get(name) for name in overrides}
    options = {k: v for k, v in (roles | options).items() if k not in replaced}
    options |= fit.get_refit_options() | {"covariates": list(covariates)} | dict(overrides)
    return _fit_scores(covariates, options)


def require_causal_fit(fit: object, caller: str) -> CausalFit:
    if not isinstance(fit, CausalFit):
        raise InputError(
            f"{caller} takes a fit of effects; a {type(fit).__name__} has no treatment."
        )
    return fit


def _get_transferable_value(value: Any) -> Any:
    """Return a role as it applies to new rows: None if any part of it was a vector."""
    if not isinstance(value, dict):
        return value.name if isinstance(value, pd.Series) else value
    parts = {arm: _get_transferable_value(part) for arm, part in value.items()}
    return None if None in parts.values() else parts


def _merge_values(name: str, values: list[Any]) -> Any:
    if name in ("covariates", "categorical"):
        return list(dict.fromkeys(column for columns in values for column in columns))
    available = [value for value in values if value is not None]
    if not available:
        raise InputError(
            f"The {name} was given as a vector, so these rows need {name}= too."
            + f" Pass {name}=None to make the scores without it." * (name in _OPTIONAL_ROLES)
        )
    if any(value != available[0] for value in available):
        remedy = "Say which to use" if name in _OPTIONAL_ROLES else "Compare fits of one effect"
        raise InputError(f"The fits differ in {name}=: {format_values(available)}. {remedy}.")
    return available[0]


def _fit_scores(data: Table, options: dict[str, Any]) -> ScoreSource:
    with suppress_fit_warnings():
        return ensure_scores(SCORE_ESTIMATORS[classify_design(options)](data, **options), {})

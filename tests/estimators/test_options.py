"""Every estimator uses each of its options, or rejects it."""

import inspect
import typing
from dataclasses import fields

import every_estimator as every
import jax
import numpy as np
import pytest
from every_estimator import ignore_fit_warnings

import bayescate as bc
from bayescate.models.doubly_robust.cross_fitting import CrossFitting
from bayescate.models.rdd.assignment import DiscontinuityOptions

PRIOR = bc.ForestPrior(alpha=0.5)
OTHER_VALUES = {
    "categorical": ["owner"],
    "moderators": ["age"],
    "cutoff": 0.1,
    "side": "below",
    "bandwidth": 0.5,
    "bias_bandwidth": 0.9,
    "kernel": "uniform",
    "min_side": 9,
    "strip_share": 0.5,
    "treated": 0,
    "control": 1,
    "continuous": True,
    "propensity": 0.4,
    "coupled": True,
    "forest": PRIOR,
    "prognostic": PRIOR,
    "effect": PRIOR,
    "likelihood": "probit",
    "variance_forest": True,
    "random_effects": "region",
    "precision": "age",
    "cluster": "age",
    "weights": "age",
    "max_bins": 16,
    "chains": 3,
    "sweeps": 3,
    "warmup": 3,
    "draws": 3,
    "thin": 3,
    "prior_only": True,
    "near_share": 0.5,
    "near_knots": 3,
    "far_knots": 3,
    "dof": 9,
    "folds": np.arange(600) % 5,
    "repeats": 2,
    "clip": 0.4,
}
# These say whose effects to report, choose what is already the default, or would compile again.
NO_CHANGE = {
    *((name, "bandwidth") for name in every.WITH_CUTOFF if "bart_rdd" != name != "paper"),
    ("bart_rdd", "strip_share"),
    ("bcf", "coupled"),
    ("spline_rdd", "categorical"),
    ("causal_forest", "max_bins"),
    ("local_polynomial", "cluster"),
    *((name, "categorical") for name in every.FREQUENTIST),
} - {("local_polynomial", "bandwidth")}
UNCONSTRAINED = ["barddt", "s_bart_rdd", "t_bart_rdd"]
# By message: the estimators and options that must be rejected with it.
REJECTIONS = {
    "'probit' needs two": (["bart", "xbart", "bcf", "xbcf", "bart_rdd"], ["likelihood"]),
    "sweeps= sets a warm start": (
        ["bart", "xbart", "xbcf", "bart_rdd", "paper", "bcf_rdd", *UNCONSTRAINED],
        ["sweeps"],
    ),
    "two arms and no coupling": (["xbcf"], ["continuous", "coupled"]),
    "Leave out preset=": (["paper"], ["likelihood", "precision", "random_effects"]),
    "treated= names a level": (every.WITH_CUTOFF, ["treated"]),
    "has no effect forest": (UNCONSTRAINED, ["effect"]),
    "bias_bandwidth= needs bandwidth=": (["local_polynomial"], ["bias_bandwidth"]),
    "takes no moderators=": (["s_learner", "t_learner", "x_learner"], ["moderators"]),
}
REJECTION_MESSAGES = {
    (name, option): message
    for message, (names, options) in REJECTIONS.items()
    for name in names
    for option in options
}


@ignore_fit_warnings
@pytest.mark.parametrize("name", every.ALL)
@pytest.mark.slow
def test_each_option_changes_the_result_or_is_rejected(name, frame):
    def compute_leaves(**changes):
        if name in every.FREQUENTIST:
            return every.compute_arrays(name, frame, **changes), None
        return jax.tree.flatten(
            every.get_estimator(name).prepare(frame, **every.get_options(name, **changes)).problem
        )

    (default, layout), ignored = compute_leaves(), []
    for option in inspect.signature(every.get_estimator(name)).parameters.keys() & OTHER_VALUES:
        if (name, option) in NO_CHANGE:
            continue
        if message := REJECTION_MESSAGES.get((name, option)):
            with pytest.raises(bc.InputError, match=message):
                compute_leaves(**{option: OTHER_VALUES[option]})
            continue
        result, result_layout = compute_leaves(**{option: OTHER_VALUES[option]})
        if result_layout == layout and all(map(are_arrays_equal, result, default)):
            ignored.append(option)
    assert not ignored


def are_arrays_equal(first, second):
    return np.array_equal(first, second, equal_nan=True)


@pytest.mark.parametrize("name", every.ALL)
def test_unsupported_roles_are_rejected_with_an_alternative(name, frame):
    parameters = inspect.signature(every.get_estimator(name)).parameters
    for role in {"weights", "cluster", "precision", "random_effects"} - parameters.keys():
        with pytest.raises(bc.InputError, match=f"cannot honour {role}=") as caught:
            every.fit_estimator(name, frame, **{role: "age"})
        suggestion = str(caught.value).split("Use ")[1].split("=")[0].rstrip(".")
        assert (
            suggestion in parameters
            or role in inspect.signature(getattr(bc, suggestion)).parameters
        )


@pytest.mark.parametrize("name", [name for name in every.ALL if name != "local_polynomial"])
def test_typed_options_admit_the_types_in_the_signature(name):
    """mypy checks the code that reads the options, but cannot see into ``locals()``."""

    def get_members(annotation):
        return {*(typing.get_args(annotation) or [annotation])} - {type(None)}

    parameters = inspect.signature(every.get_estimator(name)).parameters
    for field in fields(DiscontinuityOptions if "progress" in parameters else CrossFitting):
        if field.name in parameters:
            assert get_members(parameters[field.name].annotation) <= get_members(field.type)

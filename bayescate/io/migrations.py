"""The format's version, and the steps that bring an older file up to it."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from bayescate.io.codecs import UnreadableError
from bayescate.io.graph import Fields, Migration
from bayescate.io.tuned_bias import TunedBiasPrior
from bayescate.likelihoods.normal import NormalLikelihood
from bayescate.likelihoods.probit import ProbitLikelihood
from bayescate.likelihoods.student_t import StudentTLikelihood
from bayescate.results.likelihood import AbstractLikelihood


def _add_narrow_width(name: str, fields: Fields) -> tuple[str, Fields]:
    return name, {**fields, "narrow_width": 4} if name == "features" else fields


def _store_models(name: str, fields: Fields) -> tuple[str, Fields]:
    """Add what format 2 left to the source. These values must not follow the current defaults."""
    fields = dict(fields)
    if name == "outcome":
        del fields["levels"]
    elif name == "sampler_inputs":
        fields["likelihood"] = None  # The fit's node, which comes later, has the terms that tell.
    elif name == "trended_strip":
        fields["knots"] = tuple((((np.arange(10) + 0.5) / 10) ** 2).tolist())
        fields |= {"leaf_sd": (1.0, 0.7, 0.7, 0.7), "near_share": 1 / 3, "population_power": 3 / 4}
    elif name in ("regression_fit", "observational_fit", "discontinuity_fit"):
        likelihood = _identify_likelihood(fields["terms"], fields["inputs"].outcome.values)
        fields["inputs"] = replace(fields["inputs"], likelihood=likelihood)
    if name == "observational_fit":
        is_estimated = fields["method"] == "BCF" and fields["propensity_model"] is not None
        has_bias = is_estimated and not fields["inputs"].run.prior_only
        fields["bias_prior"] = TunedBiasPrior(0.35, 256) if has_bias else None
    return name, fields


def _identify_likelihood(terms: Fields, outcome: Float[np.ndarray, " rows"]) -> AbstractLikelihood:
    if "tails" in terms:
        return StudentTLikelihood(float(terms["tails"][0]))
    if "noise" in terms:
        return NormalLikelihood()
    return ProbitLikelihood(outcome.min(), outcome.max())


def _store_constants(name: str, fields: Fields) -> tuple[str, Fields]:
    """Add the constants of basis functions and of scores that format 3 left to the source."""
    fields = dict(fields)
    if name == "propensity_coding":
        fields["tanh_slope"] = 0.8
    elif name == "kernel_smoother":
        knots = np.linspace(-3, 3, 8, dtype=np.float32)[:, None]
        fields |= {"max_input": np.float32(3), "predictor_knots": knots}
    elif name == "dictionary_labels":
        fields["has_interactions"] = fields["coding"].width <= 6
    elif name == "slope_forest_fit":
        mean = np.average(abs(fields["covariance"]), weights=fields["observations"].design.weight)
        fields["floor"] = (0.1 if "instrument" in fields["sources"] else 0.01) * mean
    elif name in ("doubly_robust_fit", "meta_learner_fit", "causal_tree_fit", "causal_forest_fit"):
        arm, clip = fields["observations"].treatment_values, fields["clip"]
        shares = np.bincount(arm, fields["observations"].design.weight) / len(arm)
        fields["floor"] = np.full(len(shares), clip) if clip else np.minimum(0.01, shares / 10)
    return name, fields


def _add_corrections(name: str, fields: Fields) -> tuple[str, Fields]:
    """Format 4 had no corrections to its intervals, out-of-fold effects or values to impute."""
    added: dict[str, Fields] = {
        "ordered_column": {"fill_value": None},
        "categorical_column": {"fill_value": None},
        "observations": {"has_normal_intervals": True, "has_detected_clusters": False},
        "nuisances": {"mean_errors": None},
        "slope_forest_fit": {"nuisance_bias": None},
        "meta_learner_fit": {"held_out": None, "fold": None},
        "local_inputs": {"cluster_labels": None},
        "local_smoother": {"preset": "rdrobust"},
        "jump": {"degrees_of_freedom": np.inf},
    }
    return name, fields | added.get(name, {})


def _add_format_6_fields(name: str, fields: Fields) -> tuple[str, Fields]:
    """Format 5 gave no reason for a likelihood, and kept random effects in every average.

    Its meta-learners had no variance term for many weak moderators.
    """
    added: dict[str, Fields] = {
        "sampler_inputs": {"likelihood_reason": None, "smooth_basis": None},
        "groups": {"is_marginalized": False},
        "meta_learner_fit": {"dense_variance_factor": 0.0},
    }
    return name, fields | added.get(name, {})


MIGRATIONS: list[Migration] = [
    _add_narrow_width,
    _store_models,
    _store_constants,
    _add_corrections,
    _add_format_6_fields,
]
"""The first leads from format 1 to format 2, and so on. Adding one raises the version."""


def get_format_version() -> int:
    return 1 + len(MIGRATIONS)


def get_migrations_since(file_version: int) -> list[Migration]:
    if type(file_version) is not int or file_version < 1:
        raise ValueError(f"{file_version!r} is not a format's number")
    if file_version > get_format_version():
        raise UnreadableError(
            f"has format {file_version}, and this version reads up to format "
            f"{get_format_version()}. Upgrade bayescate."
        )
    return MIGRATIONS[file_version - 1 :]

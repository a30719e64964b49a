"""Student's t noise, which bounds the influence of an outlying outcome."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import betaln

from bayescate.data.values import Outcome, describe_role
from bayescate.errors import InputError
from bayescate.kernels import StudentNoise
from bayescate.likelihoods.normal import (
    AbstractLocationScaleLikelihood,
    build_sigma_function,
    compute_sigma_draws,
    describe_variance,
)
from bayescate.results.likelihood import FittedModel, Kernels, RowDraws
from bayescate.runtime.stored_classes import store_as

# Tukey's outer fences, in interquartile ranges: 4.7 standard deviations of a normal outcome.
FENCE_WIDTH = 3
# Keeps squares finite in float32. A row's influence on the mean falls as 1 / residual and that on
# sigma tends to a constant, so beyond this its exact value changes neither in float32.
_MAX_STANDARDIZED = 2.0**32
# A row this many sigmas from its mean has under 6% of the weight of a typical row.
_OUTLIER_SIGMAS = 10
_MIN_SUBGROUP_ROWS, _MIN_OUTLIER_FRACTION, _MAX_CONDITIONS = 10, 0.8, 3


class AbstractStudentLikelihood(AbstractLocationScaleLikelihood):
    """Student's t noise, with priors that are calibrated on the winsorized outcome."""

    has_equal_precision = False

    def rescale_outcome(self, outcome: Outcome) -> Outcome:
        """Give the outcome the centre and scale of its winsorized values."""
        winsorized = outcome.replace_values(self.transform_outcome(outcome).values)
        return replace(outcome, centre=winsorized.centre, scale=winsorized.scale)

    def compute_log_density(self, model: FittedModel) -> RowDraws:
        sigma, dof = compute_sigma_draws(model), _get_dof_draws(model)
        error = (model.outcome.values - self.compute_location_draws(model)) / sigma
        constant = betaln(dof / 2, 0.5) + np.log(dof) / 2
        return -(dof + 1) / 2 * np.log1p(error**2 / dof) - np.log(sigma) - constant

    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        location = self.compute_location_draws(model)
        error = generator.standard_t(_get_dof_draws(model), location.shape)
        return location + compute_sigma_draws(model) * error


@store_as("student_t_likelihood")
@dataclass(frozen=True)
class StudentTLikelihood(AbstractStudentLikelihood):
    """``y = predictor + sigma * t(dof)``. The noise variance is ``sigma**2 * dof / (dof - 2)``."""

    dof: float = 5.0

    noise_name = "Scale of Student's t noise"

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> tuple[Self, Outcome]:
        reject_repeated_value(outcome, "student_t")
        likelihood = cls()
        return likelihood, likelihood.rescale_outcome(outcome)

    def transform_outcome(self, outcome: Outcome) -> Outcome:
        """Winsorize, since one outlier could otherwise widen every prior without limit."""
        lower, upper = np.quantile(outcome.values, [0.25, 0.75])
        margin = FENCE_WIDTH * (upper - lower) or np.inf
        return replace(outcome, values=outcome.values.clip(lower - margin, upper + margin))

    def encode_outcome(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        standardized = (outcome.values - outcome.centre) / outcome.scale
        return standardized.clip(-_MAX_STANDARDIZED, _MAX_STANDARDIZED).astype(np.float32)

    def build_kernels(
        self, outcome: Outcome, noise_kernels: Kernels, treatment: tuple[str, str] | None
    ) -> Kernels:
        return noise_kernels | {"tails": StudentNoise("tails", np.float32(self.dof))}

    def describe_distribution(self, model: FittedModel) -> str:
        return f"Student's t on {self.dof:g} degrees of freedom{describe_variance(model)}"

    def list_warnings(self, model: FittedModel) -> list[str]:
        """Warn if outliers fill a subgroup: the chains cannot tell them from a large effect."""
        values, rows = model.outcome.values, model.rows
        is_outlier = self.transform_outcome(model.outcome).values != values
        if is_outlier.sum() < _MIN_SUBGROUP_ROWS:
            return []
        extreme = rows.take(is_outlier)
        error = values[is_outlier] - self.build_mean_function(model, extreme).compute_mean()
        sigma = build_sigma_function(model, extreme).compute_mean()
        is_outlier[is_outlier.copy()] = np.abs(error) > _OUTLIER_SIGMAS * sigma
        bins = np.vstack([np.asarray(rows.contrast) > 0, rows.features.bins])
        subgroup = _find_subgroup(bins, is_outlier)
        count = subgroup.sum()
        if count < max(_MIN_SUBGROUP_ROWS, _MIN_OUTLIER_FRACTION * len(subgroup)):
            return []
        return [
            f"Student's t treats {count:,} of one subgroup's {len(subgroup):,} rows as outliers. "
            "If their outcomes are real, the estimates omit that subgroup's effect. Transform the "
            "outcome, or use normal errors."
        ]


def reject_repeated_value(outcome: Outcome, name: str) -> None:
    """Sigma would shrink towards zero around a repeated value, and every effect with it."""
    values, counts = np.unique(outcome.values, return_counts=True)
    if len(values) == 2 or 2 * counts.max() > counts.sum():
        raise InputError(
            f"{describe_role('outcome', pd.Series(name=outcome.name))} is "
            f"{values[counts.argmax()]:g} in {counts.max():,} of {counts.sum():,} rows, so "
            f"likelihood={name!r} would treat its other values as outliers. Use likelihood='auto'."
        )


def _get_dof_draws(model: FittedModel) -> Float[np.ndarray, "chain draw 1"]:
    return model.terms["tails"].astype(float).reshape(model.chains, -1, 1)


def _find_subgroup(
    bins: Int[np.ndarray, "features rows"], is_outlier: Bool[np.ndarray, " rows"]
) -> Bool[np.ndarray, " subgroup"]:
    """Greedily select the rows with the most outliers times their fraction. Return their flags."""
    for _ in range(_MAX_CONDITIONS if is_outlier.any() else 0):
        width = int(bins.max()) + 1
        counts = np.array([[np.bincount(b, w, width) for b in bins] for w in (is_outlier, None)])
        at_most = counts.cumsum(axis=-1)
        outliers, sizes = np.stack([counts, at_most, at_most[..., -1:] - at_most], axis=1)
        kind, feature, cut = np.unravel_index(np.argmax(outliers**2 / sizes.clip(1)), sizes.shape)
        is_selected = (np.equal, np.less_equal, np.greater)[kind](bins[feature], cut)
        bins, is_outlier = bins[:, is_selected], is_outlier[is_selected]
    return is_outlier

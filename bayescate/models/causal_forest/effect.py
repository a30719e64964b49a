"""The effect function of a causal forest."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.data.observations import Observations
from bayescate.data.schema import Schema
from bayescate.data.table import Table
from bayescate.errors import InputError
from bayescate.learners.forest import ForestSettings
from bayescate.learners.forest_driver import StoredDeepForest
from bayescate.learners.forest_estimates import LocalEstimates
from bayescate.models.causal_forest.correction import BiasCorrection, Estimates
from bayescate.results.bounds import clip_effect
from bayescate.results.components import AbstractEffectFunction
from bayescate.results.effect import Effect
from bayescate.results.formatting import format_number
from bayescate.results.query import Query
from bayescate.runtime.stored_classes import store_as

# A standard error this small, in standard deviations, is only rounding error.
_MIN_STD_ERROR = 1e-7

_Values = Float[np.ndarray, " rows"]


@store_as("grown_forest")
@dataclass(frozen=True, eq=False, repr=False)
class GrownForest:
    """The trees, the residuals that they were grown on, and their out-of-bag estimates."""

    forest: StoredDeepForest
    schema: Schema
    settings: ForestSettings
    residuals: pd.DataFrame
    estimate: _Values
    std_error: _Values

    interval_kind: ClassVar[str] = "confidence interval, which ignores the bias from smoothing"

    def compute_estimates(self, frame: pd.DataFrame) -> Estimates:
        return validate_estimates(self.forest.compute_estimates(self.schema.encode(frame)))

    def build_effect(
        self, estimates: Estimates, index: pd.Index, estimand: str, level: float
    ) -> Effect:
        return Effect.from_errors(*estimates, index, estimand, level, self.interval_kind)

    def list_warnings(self, rows: Observations) -> list[str]:
        messages = []
        if self.forest.mean_leaf_count < 1.5:
            messages.append(
                "Most trees could not split, so the effects are all near the average regardless "
                "of the true heterogeneity. A split needs at least 4 * min_leaf of a tree's "
                "splitting rows, half of them in each arm. Lower min_leaf, or use ate() alone."
            )
        unit = rows.outcome.scale / rows.treatment_values.std()
        if count := np.sum(self.std_error < _MIN_STD_ERROR * unit):
            messages.append(
                f"The intervals of {count:,} rows have no width, since their neighbours' outcomes "
                "leave no residual. Check that the outcome varies, and that its predictions are "
                "held out."
            )
        return messages

    def list_facts(self) -> dict[str, str]:
        low, high = map(format_number, np.quantile(self.estimate, [0.1, 0.9]))
        honesty = "honest" if self.settings.honesty else "not honest"
        return {
            "Trees": f"{self.forest.num_trees:,}, {honesty}, with "
            f"{self.forest.mean_leaf_count:,.1f} leaves on average",
            "Effects": f"80% of rows have {low} to {high}, with a median standard error of "
            f"{format_number(np.median(self.std_error))}",
        }


@store_as("corrected_forest")
@dataclass(frozen=True, eq=False, repr=False)
class CorrectedForest(GrownForest):
    """A forest whose estimates, those of the training rows included, are corrected for bias.

    Attributes
    ----------
    max_effect
        The magnitude of the largest effect that the outcome's range allows; it may be infinite.
    """

    correction: BiasCorrection
    max_effect: float

    interval_kind: ClassVar[str] = "confidence interval, whose level is an average over rows"

    def add_variance(self, variance: float) -> Self:
        """Add `variance` to the squared standard error of every training row and new row."""
        remaining = self.correction.remaining_variance + variance
        correction = replace(self.correction, remaining_variance=remaining)
        return replace(self, std_error=np.sqrt(self.std_error**2 + variance), correction=correction)

    def compute_estimates(self, frame: pd.DataFrame) -> Estimates:
        forest = super().compute_estimates(frame)
        estimate, std_error = self.correction.correct_estimates(frame, forest)
        # An interval about an estimate that is out of range would be clipped to a point.
        return Estimates(estimate.clip(-self.max_effect, self.max_effect), std_error)

    def build_effect(
        self, estimates: Estimates, index: pd.Index, estimand: str, level: float
    ) -> Effect:
        effect = super().build_effect(estimates, index, estimand, level)
        return clip_effect(effect, self.max_effect)

    def list_facts(self) -> dict[str, str]:
        share = self.correction.forest_share
        description = f"sparse regression; the corrected forest has a weight of {share:.2f}"
        return super().list_facts() | {"Bias correction": description}


@dataclass(frozen=True, eq=False)
class ForestEffect(AbstractEffectFunction):
    """Local estimates, which are out of bag for the training rows. `contrast` ends the estimand."""

    grown: GrownForest
    contrast: str

    def predict(self, new_data: Table | None, query: Query) -> Effect:
        grown, estimand = self.grown, f"Conditional average treatment effect{self.contrast}"
        if new_data is None:
            estimates, index = Estimates(grown.estimate, grown.std_error), grown.residuals.index
            estimand += ", out of bag"
        else:
            frame = grown.schema.read_frame(new_data)
            estimates, index = grown.compute_estimates(frame), frame.index
        return grown.build_effect(estimates, index, estimand, query.level)


def validate_estimates(local: LocalEstimates) -> Estimates:
    """Return the estimates and their standard errors, if every row has them."""
    if count := np.sum(local.num_groups == 0):
        raise InputError(f"{count:,} rows have no pair of trees to predict them. Raise num_trees.")
    if count := np.sum(~np.isfinite(np.asarray(local.estimate + local.variance))):
        raise InputError(
            f"Given the covariates, the treatment does not vary near {count:,} rows, or does not "
            "covary with the instrument, so they have no estimate. Check the overlap, and that "
            "the propensity is not the treatment itself."
        )
    return Estimates(np.asarray(local.estimate), np.sqrt(local.variance))

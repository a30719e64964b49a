"""The effect function of a meta-learner: out-of-fold predictions, and their intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int

from bayescate.data.schema import Schema
from bayescate.data.table import Table
from bayescate.inference.prediction_error import (
    ResidualError,
    SandwichError,
    centre_folds,
    compute_fold_deviations,
    estimate_dense_variance,
)
from bayescate.learners.scores import Score
from bayescate.models.doubly_robust.inference import AipwInference
from bayescate.models.regressions.predictors import Predictor, Values
from bayescate.results.bounds import clip_effect
from bayescate.results.components import AbstractEffectFunction
from bayescate.results.effect import Effect
from bayescate.results.query import Query
from bayescate.results.subgroups import remove_rounding_noise

_INTERVAL_KINDS = {
    ResidualError: "confidence interval, whose level is an average over rows",
    SandwichError: "confidence interval for the best linear predictor",
}
_LEAST_SQUARES_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class ArmModel:
    """The model of one arm against the control. Its intervals are computed on first use.

    Attributes
    ----------
    fold_predictions, fold
        Each training row's prediction by the model that holds out its fold, and that fold. Both are
        None in a fit that was saved without them.
    may_be_least_squares
        Whether `predictor` is of a kind that regresses `score` on the moderators.
    dense_variance_factor
        As in `MetaLearnerFit`.
    """

    inference: AipwInference
    schema: Schema
    arm_index: int
    method: str
    predictor: Predictor
    fold_predictions: Values | None
    fold: Int[np.ndarray, " rows"] | None
    may_be_least_squares: bool
    dense_variance_factor: float

    @cached_property
    def in_sample(self) -> Values:
        return np.asarray(self.predictor(self.inference.observations.covariates), float)

    @cached_property
    def held_out(self) -> Values:
        assert self.fold_predictions is not None and self.fold is not None
        design = self.inference.observations.design
        centred = centre_folds(self.fold_predictions, self.in_sample, self.fold, design)
        return remove_rounding_noise(centred)

    @cached_property
    def error_model(self) -> ResidualError | SandwichError:
        assert self.fold is not None
        rows, score = self.inference.observations, self._compute_score()
        if self.may_be_least_squares:
            names = [coding.name for coding in self.schema.covariates]
            categorical = [name for name in rows.categorical if name in names]
            frame = rows.covariates[names]
            sandwich = SandwichError.from_score(frame, categorical, score, rows.design)
            # A scikit-learn model can have no intercept, or constraints.
            difference = np.abs(sandwich.predict_effects(frame) - self.in_sample).max()
            if difference <= _LEAST_SQUARES_TOLERANCE * rows.outcome.scale:
                return sandwich
        predictions = self.held_out, self.in_sample, int(self.fold.max()) + 1
        return ResidualError.from_predictions(
            self.schema, rows.covariates, score, rows.design, *predictions
        )

    @cached_property
    def undetectable_variance(self) -> float:
        """The squared error that residuals cannot show, from nuisances and weak moderators."""
        rows, score = self.inference.observations, self._compute_score()
        bias = self.inference.compute_bias("all", self.arm_index)
        mean_bias = 0.0 if bias is None else np.average(bias, weights=rows.design.weight)
        arguments = self.schema, rows.covariates, score, rows.design, self.held_out
        return mean_bias**2 + self.dense_variance_factor * estimate_dense_variance(*arguments)

    def estimate_effects(self, frame: pd.DataFrame | None, estimand: str, level: float) -> Effect:
        """Predict the rows of `frame` by the full model or, with None, the training rows."""
        rows = self.inference.observations.covariates if frame is None else frame
        estimate = self.in_sample if frame is None else np.asarray(self.predictor(frame), float)
        if self.fold is None:
            reason = "this fit was saved without its out-of-fold predictions; fit it again"
            return Effect.from_point_estimates(estimate, rows.index, estimand, level, reason)
        squared_error = np.zeros(len(rows))
        if frame is None:
            deviations = compute_fold_deviations(self.held_out, estimate, self._compute_score())
            squared_error, estimate = deviations**2, self.held_out
            estimand += ", out of fold"
        squared_error += self.error_model.predict_squared_error(rows, estimate)
        if isinstance(self.error_model, ResidualError):
            squared_error += self.undetectable_variance
        kind = _INTERVAL_KINDS[type(self.error_model)]
        return Effect.from_errors(
            estimate, np.sqrt(squared_error), rows.index, estimand, level, kind
        )

    def _compute_score(self) -> Score:
        """Return the R-loss's score, which is the less noisy, unless the DR-loss was minimised."""
        observed = self.inference.observed
        if self.method == "DR":
            return observed.effect(self.arm_index)
        outcome, treatment = observed.compute_residuals(self.arm_index)
        return Score(outcome * treatment, treatment**2)


@dataclass(frozen=True, eq=False)
class MetaLearnerEffect(AbstractEffectFunction):
    """Predictions from one model for each arm but the control, within the outcome's range."""

    inference: AipwInference
    models: tuple[ArmModel, ...]

    def predict(self, new_data: Table | None, query: Query) -> Effect:
        inference = self.inference
        model = self.models[inference.get_arm_index(query.arm) - 1]
        frame = None if new_data is None else model.schema.read_frame(new_data)
        estimand = f"Conditional average treatment effect{inference.describe_contrast(query.arm)}"
        effect = model.estimate_effects(frame, estimand, query.level)
        return clip_effect(effect, np.ptp(inference.observations.outcome.values))

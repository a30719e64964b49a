"""Regressions that run on the host, and so cannot be traced."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from bayescate.data.regressors import Regressors
from bayescate.models.regressions.base import (
    AbstractRegressor,
    FoldSplit,
    Regression,
    RegressionOutput,
    Request,
    Target,
)
from bayescate.models.regressions.predictors import Constant, Predictor, Values
from bayescate.runtime.padding import pad_axis


class HostRegression(Regression):
    """A regression of NumPy arrays. Its targets and splits have no padding."""

    is_traceable = False

    def bind(self, regressors: Regressors) -> "HostRegressor":
        return HostRegressor(self, regressors)

    def build_predictor(self, regressors: Regressors, model: Any, unit: float = 1.0) -> Predictor:
        return model

    def predict_held_out(
        self, regressors: Regressors, target: Target, split: FoldSplit
    ) -> tuple[Values, Values]:
        """Predict every row, weighted or not, by a model that was not trained on its fold.

        Also estimate each prediction's squared error. These models may underfit, so it includes the
        square of the residuals' linear trend in the predictions.
        """
        if _is_constant(target):
            predictions = self.fit(regressors, target, split)(regressors.frame)
            return predictions, np.zeros_like(predictions)
        predictions, variance = self._predict_held_out(regressors, target, split)
        centred = predictions - np.average(predictions, weights=target.weight)
        centred /= np.abs(centred).max() or 1
        weighted = target.weight * centred
        slope = weighted @ (target.values - predictions) / (weighted @ centred or 1)
        return predictions, variance + (slope * centred) ** 2

    def fit(self, regressors: Regressors, target: Target, split: FoldSplit) -> Predictor:
        """Train on all the weighted rows."""
        if _is_constant(target):
            return Constant(float(target.values[target.weight.argmax()]))
        return self._fit(regressors, target, split)

    @abc.abstractmethod
    def _predict_held_out(
        self, regressors: Regressors, target: Target, split: FoldSplit
    ) -> tuple[Values, Values | float]:
        """Return the held-out predictions, and any jackknife variance of them."""

    @abc.abstractmethod
    def _fit(self, regressors: Regressors, target: Target, split: FoldSplit) -> Predictor: ...


class HostRegressor(AbstractRegressor):
    """A `HostRegression` and its covariates. Its output's `model` is a `Predictor`."""

    regression: HostRegression = eqx.field(static=True)
    regressors: Regressors = eqx.field(static=True)

    is_traceable: ClassVar[bool] = False
    has_own_threads: ClassVar[bool] = True

    def fit_batch(self, requests: Sequence[Request]) -> list[RegressionOutput]:
        return [self._fit_request(request) for request in requests]

    def _fit_request(self, request: Request) -> RegressionOutput:
        num_rows, padded_rows = len(self.regressors.frame), len(request.target.values)
        target, split = jax.tree.map(
            lambda array: array[:num_rows] if np.shape(array) == (padded_rows,) else array,
            (request.target, request.split),
        )
        arguments, held_out, variance = (self.regressors, target, split), None, None
        if request.returns_held_out:
            parts = self.regression.predict_held_out(*arguments)
            held_out, variance = (pad_axis(part, padded_rows) for part in parts)
        model = self.regression.fit(*arguments) if request.returns_model else None
        return RegressionOutput(held_out, model, variance)


def _is_constant(target: Target) -> bool:
    return not np.ptp(target.values[target.weight > 0])

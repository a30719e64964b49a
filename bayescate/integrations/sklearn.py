"""BART as a scikit-learn regressor and classifier, for use as a nuisance model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from bayescate.data.table import Names, Roles, to_pandas_frame
from bayescate.errors import InputError
from bayescate.models.bart.estimator import prepare_regression
from bayescate.models.bart.fit import RegressionFit
from bayescate.models.options import SamplerOptions
from bayescate.models.prior import ForestPrior


@dataclass(eq=False, repr=False, kw_only=True)
class _BART(BaseEstimator):
    num_trees: int = 100
    alpha: float = 0.95
    beta: float = 2.0
    min_leaf: int = 5
    sparse: bool = True
    smooth: bool = True
    categorical: Names | None = None
    sampler: str = "warm_start"
    chains: int = 4
    sweeps: int | None = None
    warmup: int | None = None
    draws: int = 50
    thin: int = 4
    random_state: int | np.random.RandomState | None = 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_covariates(self, X: Any, reset: bool) -> pd.DataFrame:
        """A frame keeps its column types, so that categories stay categories."""
        is_frame = isinstance(X, pd.DataFrame)
        X = validate_data(
            self, X, reset=reset, skip_check_array=is_frame, ensure_all_finite="allow-nan"
        )
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        return to_pandas_frame(X).set_axis(names, axis=1).reset_index(drop=True)

    def _validate_training_data(self, X: Any, y: Any) -> tuple[pd.DataFrame, np.ndarray]:
        frame = self._validate_covariates(X, reset=True)
        return frame.copy(), check_X_y(np.zeros((len(frame), 1)), y, estimator=self)[1]

    def _fit_bart(
        self, frame: pd.DataFrame, outcome: Float[np.ndarray, " rows"], likelihood: str
    ) -> RegressionFit:
        parameters = dict(vars(self))
        parameters["seed"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        forest = ForestPrior(
            **{k: parameters[k] for k in ("num_trees", "alpha", "beta", "min_leaf", "sparse")}
        )
        parameters |= {
            "data": frame,
            "outcome": outcome,
            "forest": forest,
            "likelihood": likelihood,
        }
        roles = Roles(frame, {"outcome": pd.Series(outcome)})
        return prepare_regression("BART", SamplerOptions.from_arguments(parameters), roles).fit()


class BARTRegressor(RegressorMixin, _BART):
    """The posterior mean of `bayescate.bart`, whose parameters and `ForestPrior`'s these are.

    Attributes
    ----------
    fit_
        The whole fit, with its intervals and diagnostics; None if y was constant.
    """

    def fit(self, X: Any, y: Any) -> Self:
        frame, y = self._validate_training_data(X, y)
        outcome = y.astype(float)
        self.mean_ = outcome.mean()
        self.fit_ = self._fit_bart(frame, outcome, "normal") if np.ptp(outcome) else None
        return self

    def predict(self, X: Any) -> Float[np.ndarray, " rows"]:
        check_is_fitted(self)
        frame = self._validate_covariates(X, reset=False)
        if self.fit_ is None:
            return np.full(len(frame), self.mean_)
        return _predict_mean(self.fit_, frame)


class BARTClassifier(ClassifierMixin, _BART):
    """Probit BART. Over two classes are fitted one-vs-rest, and the probabilities normalized.

    Attributes
    ----------
    fits_
        The fit of the second class or, if there are more, of each one.
    """

    def fit(self, X: Any, y: Any) -> Self:
        frame, y = self._validate_training_data(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise InputError("y holds only one class; a classifier needs two or more.")
        fitted = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        self.fits_ = [self._fit_bart(frame, 1.0 * (y == label), "probit") for label in fitted]
        return self

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        check_is_fitted(self)
        frame = self._validate_covariates(X, reset=False)
        probabilities = np.column_stack([_predict_mean(fit, frame) for fit in self.fits_])
        # Float32 rounds a near certainty to 1, which an inverse propensity would divide by.
        probabilities = probabilities.clip(1e-7, 1 - 1e-7)
        if len(self.fits_) == 1:
            return np.hstack([1 - probabilities, probabilities])
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


def _predict_mean(fit: RegressionFit, frame: pd.DataFrame) -> Float[np.ndarray, " rows"]:
    return fit.predict(frame).estimate.to_numpy(copy=True)

"""Run a user's own estimator on a frame."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayescate.data.regressors import Regressors
from bayescate.errors import InputError
from bayescate.models.regressions.base import FoldSplit, Target
from bayescate.models.regressions.host import HostRegression
from bayescate.models.regressions.predictors import (
    Constant,
    External,
    Predictor,
    Values,
    build_named_frame,
)


@dataclass(frozen=True)
class ExternalRegression(HostRegression):
    """Anything with scikit-learn's interface. It is cloned, so the user's own stays unfitted."""

    estimator: Any
    description: str

    @property
    def is_classifier(self) -> bool:
        from sklearn.base import is_classifier

        return is_classifier(self.estimator)

    @property
    def is_penalised(self) -> bool:
        return False

    def _predict_held_out(
        self, regressors: Regressors, target: Target, split: FoldSplit
    ) -> tuple[Values, Values | float]:
        # Only the outcome's variance is used, and it takes every fold's prediction of every row.
        needs_variance, values = target.option == "outcome_model", regressors.matrix.values
        by_fold = np.zeros((split.num_folds, len(values)))
        for fold, predictions in enumerate(by_fold):
            is_held_out = split.fold == fold
            training = replace(target, weight=target.weight * ~is_held_out)
            rows = is_held_out | needs_variance
            model = self.fit(regressors, training, split)
            if isinstance(model, External):
                predictions[rows] = model.predict_matrix(values[rows])
            else:
                predictions[rows] = model.value  # type: ignore[attr-defined]
        if non_finite_count := np.sum(~np.isfinite(by_fold).all(axis=0)):
            raise InputError(
                f"{target.option} predicted NaN or infinity for {non_finite_count:,} rows."
            )
        variance = (split.num_folds - 1) * by_fold.var(axis=0) if needs_variance else 0.0
        return by_fold[split.fold, np.arange(len(values))], variance

    def _fit(self, regressors: Regressors, target: Target, split: FoldSplit) -> Predictor:
        from sklearn.base import clone

        from bayescate.models.regressions import sklearn_adapter

        estimator, used = clone(self.estimator), target.weight > 0
        classifies = self.is_classifier
        if classifies and not (target.is_binary and hasattr(estimator, "predict_proba")):
            cause = "has no predict_proba" if target.is_binary else "its target is not binary"
            raise InputError(
                f"{target.option} is the classifier {self.description}, but {cause}. "
                "Use a regressor."
            )
        sklearn_adapter.set_random_states(estimator, int(split.seed[0] >> 1))
        matrix, weight = regressors.matrix, target.weight[used]
        if not np.ptp(matrix.values[used], axis=0).any():
            return Constant(float(np.average(target.values[used], weights=weight)))
        arguments = build_named_frame(matrix, matrix.values[used]), target.values[used]
        if np.ptp(weight):
            sklearn_adapter.fit_weighted(
                estimator, *arguments, weight / weight.mean(), target.option
            )
        else:
            estimator.fit(*arguments)
        return External(estimator, matrix.drop_values(), classifies)

"""Fitted regressions that predict for a frame's rows, matched by column name."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import expit

from bayescate.data.design_matrix import DesignMatrix
from bayescate.data.regressors import Coding, StandardisedCoding
from bayescate.data.schema import Schema
from bayescate.learners import FittedRegression
from bayescate.learners.smoother import KernelSmoother
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.stored_classes import store_as
from bayescate.trees import StoredForest

_CHUNK = 16_384

Values = Float[np.ndarray, " rows"]


class Predictor(Protocol):
    def __call__(self, frame: pd.DataFrame) -> Values: ...


@store_as("constant_predictor")
@dataclass(frozen=True)
class Constant:
    value: float

    def __call__(self, frame: pd.DataFrame) -> Values:
        return np.full(len(frame), self.value)


@dataclass(frozen=True, eq=False)
class FittedValues:
    """Predictions for the training rows alone, which a frame's index selects."""

    index: pd.Index
    values: Values

    def __call__(self, frame: pd.DataFrame) -> Values:
        if frame.index.equals(self.index):
            return self.values
        return pd.Series(self.values, self.index).reindex(frame.index).to_numpy()


@store_as("ensemble_predictor")
@dataclass(frozen=True, eq=False)
class Ensemble:
    """A `FittedRegression` model in NumPy arrays, with the way back to its target's units."""

    schema: Schema
    coding: Coding
    intercept: float
    slopes: Float[np.ndarray, " columns"]
    smoothers: tuple[KernelSmoother, ...]
    forest: StoredForest | None
    centre: float
    scale: float
    is_binary: bool

    @classmethod
    def from_fitted(
        cls,
        fitted: FittedRegression,
        schema: Schema,
        coding: Coding,
        units: tuple[float, float, bool],
    ) -> "Ensemble":
        forest = None
        smoothers: tuple[KernelSmoother, ...] = ()
        if fitted.trees is not None:
            shape = fitted.trees.left_child.shape[:-1]
            flat = jax.tree.map(
                lambda a: a.reshape(np.prod(shape), *a.shape[len(shape) :]), fitted.trees
            )
            used = flat.value.any(axis=(1, 2))
            forest = StoredForest.from_trees(jax.tree.map(lambda array: array[used], flat))
        if fitted.smoothers is not None and fitted.smoothers.coefficients.any():
            smoothers = tuple(map(KernelSmoother._make, zip(*fitted.smoothers, strict=True)))
        return cls(
            schema, coding, float(fitted.intercept), fitted.slopes, smoothers, forest, *units
        )

    def __call__(self, frame: pd.DataFrame) -> Values:
        trees = None if self.forest is None else self.forest.predictor()
        index = np.empty(len(frame))
        for start in range(0, len(frame), _CHUNK):
            rows = frame.iloc[start : start + _CHUNK]
            columns = pad_axis(self.coding.encode(rows), len(self.slopes))
            part = self.intercept + columns @ self.slopes
            part += sum(smoother(columns) for smoother in self.smoothers)
            if trees is not None:
                features = self.schema.encode(rows).pad_rows(strategy.get_padded_rows(len(rows)))
                part += trees(features)[0, 0, : len(rows)]
            index[start : start + _CHUNK] = part
        return self.centre + self.scale * (expit(index) if self.is_binary else index)

    def coefficients(self) -> pd.Series | None:
        """For a linear model, its coefficients in the covariates' and the target's units."""
        if not isinstance(self.coding, StandardisedCoding):
            return None
        slopes = self.scale * self.slopes[: len(self.coding.scale)] / self.coding.scale
        intercept = self.centre + self.scale * self.intercept - slopes @ self.coding.centre
        return pd.Series([intercept, *slopes], ["Intercept", *self.coding.matrix.labels])


@dataclass(frozen=True, eq=False)
class External:
    """A user's fitted estimator. A classifier gives the probability of a 1, never a label."""

    estimator: Any
    matrix: DesignMatrix
    is_classifier: bool

    def __call__(self, frame: pd.DataFrame) -> Values:
        return self.predict_matrix(self.matrix.encode(frame))

    def predict_matrix(self, values: Float[np.ndarray, "rows columns"]) -> Values:
        table = build_named_frame(self.matrix, values)
        if self.is_classifier:
            return self.estimator.predict_proba(table)[:, 1]
        return np.ravel(self.estimator.predict(table))


def build_named_frame(
    matrix: DesignMatrix, values: Float[np.ndarray, "rows columns"]
) -> pd.DataFrame:
    """A frame for pipelines that select by name, without the characters that boosters refuse."""
    return pd.DataFrame(values, columns=[re.sub(r'[][{}<":,]', "_", s) for s in matrix.labels])

"""Piecewise linear transforms of single covariates: the regressors of a model's smooth terms."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from bayescate.data.columns import (
    CategoricalColumn,
    ColumnCoding,
    ColumnSource,
    iterate_coded_columns,
)
from bayescate.runtime.stored_classes import store_as

# The knots are the extremes, and the quantiles at these normal scores.
_SCORES = np.concatenate([[-3], np.linspace(-2.6, 2.6, 27), [3]])
_PROBABILITIES = np.concatenate([[0], ndtr(_SCORES[1:-1]), [1]])
# In ranges from the 5th to the 95th percentile. A value that is further beyond them is clipped.
_MAX_EXTENT = 1.5
_MIN_LEVEL_ROWS, _MAX_LEVELS, _MAX_DEGREE = 10, 12, 3

_Rows = Float[np.ndarray, " rows"]


@store_as("covariate_transform")
class Transform(NamedTuple):
    """A function of a schema's covariate at `covariate_index`, constant beyond its knots."""

    covariate_index: int
    knots: Float[np.ndarray, " knots"]
    values: Float[np.ndarray, " knots"]
    missing_value: float
    is_linear: bool

    def evaluate(self, column: _Rows) -> _Rows:
        values = np.interp(column, self.knots, self.values)
        return np.where(np.isnan(column), self.missing_value, values)


def list_transforms(
    index: int, coding: ColumnCoding, column: _Rows
) -> Iterator[tuple[Transform, _Rows]]:
    """Yield one covariate's candidate regressors, standardised on `column`, and their values."""
    for transform in _list_raw_transforms(index, coding, column):
        values = transform.evaluate(column)
        centre, scale = values.mean(), values.std()
        if scale > 1e-6 and np.sum(values != np.median(values)) >= _MIN_LEVEL_ROWS:
            standardised = transform._replace(
                values=(transform.values - centre) / scale,
                missing_value=float((transform.missing_value - centre) / scale),
            )
            yield standardised, (values - centre) / scale


def evaluate_transforms(
    transforms: Sequence[Transform], codings: Sequence[ColumnCoding], frame: ColumnSource
) -> Float[np.ndarray, "transforms rows"]:
    indices = sorted({transform.covariate_index for transform in transforms})
    coded = iterate_coded_columns([codings[index] for index in indices], frame)
    columns = dict(zip(indices, coded, strict=True))
    return np.array([each.evaluate(columns[each.covariate_index]) for each in transforms])


def _list_raw_transforms(index: int, coding: ColumnCoding, column: _Rows) -> Iterator[Transform]:
    """Yield indicators of the commonest levels; or polynomials, normal scores and missingness."""
    if isinstance(coding, CategoricalColumn):
        codes, counts = np.arange(coding.width), np.bincount(column, minlength=coding.width)
        # With two levels, one indicator suffices.
        for code in np.argsort(-counts, kind="stable")[: 1 if coding.width == 2 else _MAX_LEVELS]:
            yield Transform(index, codes, 1.0 * (codes == code), 0.0, True)
        return
    observed = np.sort(column[~np.isnan(column)])
    if len(observed) < len(column):
        yield Transform(index, np.zeros(1), np.zeros(1), 1.0, True)
    if not len(observed) or observed[0] == observed[-1]:
        return
    quantiles = observed[np.round(_PROBABILITIES * (len(observed) - 1)).astype(int)]
    low, high = observed[[len(observed) // 20, -1 - len(observed) // 20]]
    if low < high:
        quantiles = quantiles.clip(
            low - _MAX_EXTENT * (high - low), high + _MAX_EXTENT * (high - low)
        )
    knots, inverse, counts = np.unique(quantiles, return_inverse=True, return_counts=True)
    unit = (knots - knots[0]) / (knots[-1] - knots[0])
    # Orthogonal under the covariate's distribution, so that selection can tell them apart.
    weight = np.sqrt(np.bincount(inverse, np.exp(-(_SCORES**2) / 2)))
    powers = np.vander(unit, min(len(knots), 1 + _MAX_DEGREE), increasing=True)
    polynomials = np.linalg.qr(weight[:, None] * powers)[0].T[1:] / weight
    for degree, values in enumerate(polynomials, 1):
        yield Transform(index, knots, values, 0.0, degree == 1)
    if len(knots) > 1 + _MAX_DEGREE:
        yield Transform(index, knots, np.bincount(inverse, _SCORES) / counts, 0.0, False)

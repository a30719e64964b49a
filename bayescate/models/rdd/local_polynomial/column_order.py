"""An order of the covariates that depends on their values, and not on their labels or positions.

Of columns that are collinear within a window, a fit drops the last. They may differ in the wider
window of the bias, so the order would otherwise change the result.
"""

import numpy as np
from jaxtyping import Float, Int

from bayescate.learners import CutoffData

# Duplicate columns must tie despite rounding.
_CORRELATION_DECIMALS = 9


def order_covariates(data: CutoffData) -> Int[np.ndarray, " covariates"]:
    """Return the column indices, by decreasing correlation with the outcome and the distance."""
    if data.covariates.shape[1] < 2:
        return np.arange(data.covariates.shape[1])
    slopes, norms = _compute_marginal_slopes(data)
    return np.argsort(-np.hypot(*(slopes * norms)).round(_CORRELATION_DECIMALS), stable=True)


def order_rows(data: CutoffData) -> Int[np.ndarray, " rows"]:
    """Return the row indices by distance, with ties broken by values that no coding changes."""
    prediction = (data.covariates * _compute_marginal_slopes(data)[0].sum(axis=0)).sum(axis=1)
    return np.lexsort((data.weight, prediction, data.treatment, data.outcome, data.distance))


def _compute_marginal_slopes(
    data: CutoffData,
) -> tuple[Float[np.ndarray, "2 covariates"], Float[np.ndarray, " covariates"]]:
    """Regress the outcome and the distance on each column. Also return the columns' norms."""
    has_weight = data.weight > 0
    rows = slice(None) if has_weight.all() else has_weight
    # The distance separates columns whose correlations with a discrete outcome are equal.
    responses = np.array([_normalise_vector(v[rows]) for v in (data.outcome, data.distance)])
    covariates = data.covariates[rows]
    centred = covariates - covariates[0]
    centred -= centred.mean(axis=0)
    squares = np.einsum("ij,ij->j", centred, centred)
    return responses @ centred / np.where(squares > 0, squares, 1), np.sqrt(squares)


def _normalise_vector(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    centred = values - values[0]
    centred = centred - centred.mean()
    return centred / (np.linalg.norm(centred) or 1)

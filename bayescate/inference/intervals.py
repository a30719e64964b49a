"""Confidence limits and p-values for estimates that are skewed, or have few degrees of freedom.

With skewness g, the variance at a hypothesised value d standard errors above the estimate is
1 + 2 g d / 3 times the estimated one. The statistic d over that root has a t distribution. This
matches the quadratic term of the studentised mean's Cornish-Fisher expansion but, like Wilson's
interval, it is monotone for any g.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtr, stdtrit

from bayescate.errors import check_number

# The linear variance function would reach zero on the short side of the interval.
_MIN_VARIANCE_RATIO = 0.75

_Values = float | Float[np.ndarray, " *quantities"]


class ErrorShape(NamedTuple):
    """How each estimate's sampling distribution departs from the normal.

    Attributes
    ----------
    degrees_of_freedom
        Those of the variance estimate.
    skewness
        The estimate's third cumulant over its standard error cubed. For independent influence
        terms t it is ``sum(t**3) / sum(t**2) ** 1.5``.
    added_variance
        Variance that the standard error omits. `skewness` is relative to their sum.
    """

    degrees_of_freedom: _Values = np.inf
    skewness: _Values = 0.0
    added_variance: _Values = 0.0

    def compute_limits(
        self, centre: _Values, std_error: _Values, level: float
    ) -> Float[np.ndarray, " 2 *quantities"]:
        check_number("level", level, 0, 1)
        margins = (self.compute_margin(std_error, (1 + level) / 2, side) for side in (-1, 1))
        return np.array([centre + margin for margin in margins])

    def compute_margin(self, std_error: _Values, level: float, side: float) -> _Values:
        """Compute a one-sided limit minus the estimate. `side` is -1 for lower and 1 for upper."""
        quantile = side * stdtrit(self.degrees_of_freedom, level)
        ratio = np.exp(np.arcsinh(quantile * self.skewness / 3))
        return quantile * ratio.clip(_MIN_VARIANCE_RATIO**0.5) * self._compute_scale(std_error)

    def compute_p_value(self, centre: _Values, std_error: _Values) -> Float[np.ndarray, "..."]:
        """Compute one minus the level at which a limit is zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            distance = -np.divide(centre, self._compute_scale(std_error))
            ratio = np.fmax(1 + 2 * self.skewness * distance / 3, _MIN_VARIANCE_RATIO)
            return 2 * stdtr(self.degrees_of_freedom, -np.abs(distance) / np.sqrt(ratio))

    def select_quantities(self, indices: np.ndarray) -> "ErrorShape":
        return ErrorShape(*(np.take(part, indices) if np.ndim(part) else part for part in self))

    def approximate_difference(self, covariance: Float[np.ndarray, "2 2"]) -> "ErrorShape":
        """Approximate the shape of the first of two quantities minus the second.

        Third cumulants add, and so do Satterthwaite's terms, as for independent estimates.
        Correlated estimates share their rows or clusters, so their degrees of freedom do not add,
        and their added variances cancel in the same proportion as their variances.
        """
        added = np.broadcast_to(self.added_variance, 2)
        variances = covariance.diagonal() + added
        shares = variances / variances.sum() if variances.any() else np.full(2, 0.5)
        degrees_of_freedom = np.broadcast_to(self.degrees_of_freedom, 2)
        with np.errstate(divide="ignore"):
            combined = 1 / np.sum(shares**2 / degrees_of_freedom)
        if covariance[0, 1]:
            combined = min(combined, degrees_of_freedom.max())
            added = added * max(1 - 2 * covariance[0, 1] / covariance.trace(), 0)
        return ErrorShape(combined, (self.skewness * shares**1.5) @ [1, -1], added.sum())

    def _compute_scale(self, std_error: _Values) -> _Values:
        return np.hypot(std_error, np.sqrt(self.added_variance))


NORMAL = ErrorShape()

DifferenceShape = Callable[[int, int], ErrorShape]
"""Computes the shape of one quantity minus another, from their indices."""


class ShapedEstimate(NamedTuple):
    """Estimates with what their intervals need. `difference_shape` replaces the approximation."""

    value: Float[np.ndarray, " quantities"]
    covariance: Float[np.ndarray, "quantities quantities"]
    shape: ErrorShape = NORMAL
    difference_shape: DifferenceShape | None = None

"""The default BART-RDD's strip, and the basis of its smooth trend on each side."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import softmax

from bayescate.data.values import Outcome, compute_centre_and_scale
from bayescate.models.rdd.strips import (
    LEAVES,
    Columns,
    Discontinuity,
    Distance,
    find_covering_bandwidth,
)
from bayescate.results.terms import ZONES
from bayescate.runtime.stored_classes import store_as

TREND = "trend"

# The knots are densest near the cutoff, where curvature biases an estimate most.
KNOTS = ((np.arange(10) + 0.5) / 10) ** 2


@store_as("trended_strip")
@dataclass(frozen=True, eq=False)
class TrendedStrip(Discontinuity):
    """A model of the strip's rows alone. Distances enter it as shares of `unit`.

    Attributes
    ----------
    unit
        The distance of the strip's farthest row.
    knots
        The knots of the trend's quadratic splines, as shares of `unit`.
    leaf_sd
        The relative prior standard deviations of the coefficients of a leaf's cubic.
    near_share
        The share of `unit` within which rows have their own noise variance.
    population_power
        `compute_population_weight` covers the strip's row count to this power.
    """

    unit: float
    knots: tuple[float, ...] = tuple(KNOTS.tolist())
    # With linear leaves, a covariate's curved interaction with the trend mimics heterogeneity.
    leaf_sd: tuple[float, ...] = (1.0, 0.7, 0.7, 0.7)
    near_share: float = 1 / 3
    population_power: float = 3 / 4

    @property
    def near(self) -> float:
        return self.near_share * self.unit

    def is_modelled(self, distance: Distance) -> Bool[np.ndarray, " rows"]:
        return self.is_in_strip(distance)

    def build_columns(self, frame: pd.DataFrame, distance: Distance) -> Columns:
        share = distance.clip(-self.bandwidth, self.bandwidth) / self.unit
        side = build_side_basis(np.abs(share), np.array(self.knots))
        treated = self.cutoff.is_treated(distance)
        zone = treated + 2 * (np.abs(distance) > self.near)
        trend = np.zeros((2, 2 * len(side), len(share)), np.float32)
        trend[0, : len(side)] = trend[1, len(side) :] = side
        leaves = np.array(self.leaf_sd)[:, None] * _build_cubic_basis(share)
        zones = zone == np.arange(4)[:, None]
        return {TREND: trend, LEAVES: leaves.astype(np.float32), ZONES: zones.astype(np.float32)}

    def compute_population_weight(self, distance: Distance) -> Float[np.ndarray, " rows"]:
        """Return Gaussian kernel weights, exponentially tilted to a mean distance of zero."""
        from scipy.optimize import fminbound

        nearest = np.sort(np.abs(distance))[int(len(distance) ** self.population_power)]
        covering = find_covering_bandwidth(distance, self.cutoff.is_treated(distance), 1)
        scaled_distance = distance / max(nearest, covering)

        def compute_log_weight(slope: float) -> Float[np.ndarray, " rows"]:
            return slope * scaled_distance - scaled_distance**2 / 2

        def compute_log_total(slope: float) -> float:
            # The largest log weight lies in [-3.5, 4.5], so this cannot overflow or underflow.
            return np.log(np.exp(compute_log_weight(float(slope))).sum())

        best = fminbound(compute_log_total, -3, 3)
        # The floor gives a group with no rows nearby its unweighted average.
        return np.maximum(softmax(compute_log_weight(float(best))), 1e-15)

    def rescale_outcome(self, outcome: Outcome, distance: Distance) -> Outcome:
        """Scale by the residual SD of a cubic on each side, so no prior grows with the trend."""
        series = pd.Series(name=outcome.name)
        centre, scale = compute_centre_and_scale("outcome", series, outcome.values)
        values, treated = (outcome.values - centre) / scale, self.cutoff.is_treated(distance)
        squares, dof = 0.0, 0
        for rows in (treated, ~treated):
            size = np.clip(rows.sum() // 5, 1, 4)
            design = np.vander(distance[rows] / self.unit, size)
            fitted = design @ np.linalg.lstsq(design, values[rows])[0]
            squares, dof = squares + np.sum((values[rows] - fitted) ** 2), dof + rows.sum() - size
        # The floor keeps the standardised outcome within float32's precision.
        share = float(np.sqrt(squares / max(dof, 1)).clip(1e-3, 1))
        return replace(outcome, centre=centre, scale=scale * share)


def build_side_basis(
    share: Float[np.ndarray, " rows"], knots: Float[np.ndarray, " knots"]
) -> Float[np.ndarray, "basis rows"]:
    """Return a cubic and a quadratic spline for each knot. At 0 only the intercept is nonzero."""
    splines = np.maximum(knots[:, None] - share, 0) ** 2 - knots[:, None] ** 2
    return np.vstack([_build_cubic_basis(share), splines])


def _build_cubic_basis(share: Float[np.ndarray, " rows"]) -> Float[np.ndarray, "4 rows"]:
    return np.polynomial.polynomial.polyvander(share, 3).T

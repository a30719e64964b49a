"""The additive splines of Chib, Greenberg and Simoni's discontinuity model, with their priors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.design_matrix import DesignMatrix
from bayescate.models.rdd.cutoff import Cutoff
from bayescate.models.rdd.strips import Columns, Discontinuity, Distance
from bayescate.runtime.stored_classes import store_as

SPLINES = "splines"
LINEAR = -1
"""The block of the columns that have no smoothing parameter."""

_MAX_DISCRETE_VALUES = 10
_COVARIATE_KNOTS = 5

_Vector = Float[np.ndarray, " rows"]


@store_as("spline")
@dataclass(frozen=True, eq=False)
class Spline:
    """A natural cubic spline, in a basis whose coefficients are independent a priori.

    Attributes
    ----------
    root
        Maps those coefficients to the spline's values at the knots.
    """

    knots: Float[np.ndarray, " knots"]
    root: Float[np.ndarray, "knots knots"]

    @classmethod
    def from_data(cls, values: _Vector, candidates: _Vector, unit: float) -> "Spline":
        """Put a second-order mean-reverting walk on the knots' values, from the first upwards."""
        knots = [candidates[0]]
        for knot in np.unique(candidates[1:]):
            is_last = knot == candidates[-1]
            if knot > knots[-1] and (is_last or np.any((values > knots[-1]) & (values <= knot))):
                knots.append(knot)
        size, gaps = len(knots), np.diff(knots)[1:] / unit
        cardinal = cls(np.array(knots), np.eye(size))(values)
        # The first two values have a unit-information g-prior.
        first = np.linalg.inv(cardinal @ cardinal.T / len(values) + 1e-3 * np.eye(size))[:2, :2]
        innovations, walk = np.diag(np.append([1, 1], np.sqrt(gaps))), np.eye(size)
        innovations[:2, :2] = np.linalg.cholesky(first)
        for index, gap in enumerate(gaps, start=2):
            walk[index, index - 2 : index] = 1 - gap, gap - 2
        return cls(np.array(knots), np.linalg.solve(walk, innovations))

    def __call__(self, values: _Vector) -> Float[np.ndarray, "knots rows"]:
        from scipy.interpolate import CubicSpline

        curve = CubicSpline(self.knots, self.root, bc_type="natural")
        inside = values.clip(self.knots[0], self.knots[-1])
        return (curve(inside) + curve(inside, 1) * (values - inside)[:, None]).T


@store_as("additive_splines")
@dataclass(frozen=True, eq=False)
class AdditiveSplines(Discontinuity):
    """A spline on each side of the cutoff and for each continuous covariate; the rest are linear.

    Attributes
    ----------
    sides
        Functions of minus the absolute distance, so that both walks run towards the cutoff.
    curves
        The splines of the covariate matrix's standardised columns, by number.
    """

    sides: tuple[Spline, ...]
    matrix: DesignMatrix
    curves: dict[int, Spline]

    @classmethod
    def from_data(
        cls,
        cutoff: Cutoff,
        bandwidth: float,
        distance: Distance,
        matrix: DesignMatrix,
        near_share: float,
        near_knots: int,
        far_knots: int,
    ) -> "AdditiveSplines":
        treated, sides = cutoff.is_treated(distance), []
        for values in (-np.abs(distance[~treated]), -np.abs(distance[treated])):
            window = np.quantile(values, 1 - near_share)
            far = np.linspace(values.min(), window, far_knots, endpoint=False)
            candidates = np.append(far, np.linspace(window, 0, near_knots))
            sides.append(Spline.from_data(values, candidates, np.ptp(distance) / 2))
        curves = {
            number: Spline.from_data(
                values, np.quantile(values, np.linspace(0, 1, _COVARIATE_KNOTS)), np.ptp(values) / 2
            )
            for number, values in enumerate(_standardize_columns(matrix.values, matrix))
            if len(np.unique(values)) > _MAX_DISCRETE_VALUES
        }
        return cls(cutoff, bandwidth, tuple(sides), matrix, curves)

    @property
    def blocks(self) -> Int[np.ndarray, " basis"]:
        """Each column's smoothing parameter, by number, or `LINEAR`."""
        sizes = [len(spline.knots) for spline in (*self.sides, *self.curves.values())]
        linear = np.full(len(self.matrix.labels) - len(self.curves), LINEAR)
        return np.append(np.repeat(np.arange(len(sizes)), sizes), linear)

    def build_columns(self, frame: pd.DataFrame, distance: Distance) -> Columns:
        values = _standardize_columns(self.matrix.encode(frame), self.matrix)
        # Zero at the covariate's mean, which leaves the level to the two sides' splines.
        shared = [curve(values[k]) - curve(np.zeros(1)) for k, curve in self.curves.items()]
        shared.append(np.delete(values, list(self.curves), axis=0))
        untreated, treated = (side(-np.abs(distance)) for side in self.sides)
        arms = [np.vstack([untreated * (1 - z), treated * z, *shared]) for z in (0, 1)]
        return {SPLINES: np.array(arms, np.float32)}


def _standardize_columns(
    values: Float[np.ndarray, "rows columns"], fitted: DesignMatrix
) -> Float[np.ndarray, "columns rows"]:
    column_sd = fitted.values.std(axis=0)
    return ((values - fitted.values.mean(axis=0)) / np.where(column_sd > 0, column_sd, 1)).T

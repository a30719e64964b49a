"""The encoding of the propensity score, whether user-supplied or estimated during sampling.

The models use a transformed score: the normal quantile of the probability of treatment or, for a
continuous treatment, its standardised conditional mean.
"""

from collections.abc import Hashable

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float
from scipy.special import ndtr, ndtri

from bayescate.data.binning import choose_edges
from bayescate.data.table import Role, is_name, resolve_role
from bayescate.data.treatment import ContinuousTreatment, Treatment
from bayescate.data.values import read_probabilities, to_finite_floats
from bayescate.errors import check_number
from bayescate.runtime.stored_classes import store_as

# An arm's propensity is extreme below its marginal proportion divided by this: 0.01 for equal arms.
_EXTREME_RATIO = 50
_MAX_SCORE = 8.0
_GRID_EDGES = 62


@store_as("propensity_coding")
class PropensityCoding(eqx.Module):
    """Turns scores into a feature's bins and a regression's basis, in NumPy or in JAX.

    Attributes
    ----------
    centre
        The score that corresponds to the marginal mean of the treatment.
    limits
        The scores beyond which a row counts as extreme.
    source
        The column name or number that gives new rows their propensity, if there is one.
    tanh_slope
        The factor on the score in the second basis column.
    """

    edges: Float[np.ndarray, " edges"]
    centre: np.floating
    limits: Float[np.ndarray, " 2"]
    source: Hashable | None = eqx.field(static=True, default=None)
    tanh_slope: float = eqx.field(static=True, default=0.8)

    @classmethod
    def from_scores(
        cls,
        treated: Bool[np.ndarray, " rows"] | None,
        max_bins: int,
        scores: Float[np.ndarray, " rows"] | None,
        provided: Role | float | None,
    ) -> "PropensityCoding":
        """Choose the bins. If `scores` is None they are a fixed uniform grid."""
        centre, limits = 0.0, np.array([-_MAX_SCORE, _MAX_SCORE])
        if treated is not None:
            fraction = treated.mean()
            centre = ndtri(fraction)
            limits = ndtri([fraction / _EXTREME_RATIO, 1 - (1 - fraction) / _EXTREME_RATIO])
        if scores is None:
            edges = np.linspace(limits[0], limits[1], min(_GRID_EDGES + 2, max_bins))[1:-1]
            edges = edges.astype(np.float32)
        else:
            edges = choose_edges(scores, max_bins - 2)
        source = provided if is_name(provided) or is_constant(provided) else None
        return cls(edges, np.float32(centre), limits.astype(np.float32), source)

    @property
    def width(self) -> int:
        return len(self.edges) + 2

    def convert_fitted[Scores: (np.ndarray, Array)](self, fitted: Scores) -> Scores:
        """Convert the treatment model's fitted values to clipped scores."""
        return (self.centre + fitted).clip(*self.limits)

    def encode[Scores: (np.ndarray, Array)](self, scores: Scores) -> Scores:
        return 1 + self.edges.searchsorted(scores)  # type: ignore[return-value]

    def compute_basis[Scores: (np.ndarray, Array)](self, scores: Scores) -> Scores:
        """Compute two basis columns, of which the second is nearly linear in the probability."""
        xp, score = scores.__array_namespace__(), scores.clip(*self.limits)
        squashed = xp.tanh(self.tanh_slope * score) - xp.tanh(self.tanh_slope * self.centre)
        return xp.stack([(score - self.centre) / 2, 2 * squashed]).astype(np.float32)

    def is_extreme(self, scores: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        return (scores <= self.limits[0]) | (scores >= self.limits[1])


def is_constant(provided: object) -> bool:
    return isinstance(provided, float | np.floating)


def read_propensity(
    frame: pd.DataFrame, provided: Role | float, treatment: Treatment
) -> Float[np.ndarray, " rows"]:
    """Read a number, a column name or a vector."""
    is_continuous = isinstance(treatment, ContinuousTreatment)
    if is_constant(provided):
        check_number("propensity", provided, *(() if is_continuous else (0, 1)))
        return np.full(len(frame), provided, np.float64)
    read_values = to_finite_floats if is_continuous else read_probabilities
    return read_values("propensity", resolve_role(frame, "propensity", provided)).copy()


def to_scores(
    propensity: Float[np.ndarray, " rows"], treatment: Treatment
) -> Float[np.ndarray, " rows"]:
    if isinstance(treatment, ContinuousTreatment):
        return 2 * (propensity - treatment.centre) / treatment.unit
    return ndtri(propensity).clip(-_MAX_SCORE, _MAX_SCORE)


def from_scores(
    scores: Float[np.ndarray, " rows"], treatment: Treatment
) -> Float[np.ndarray, " rows"]:
    if isinstance(treatment, ContinuousTreatment):
        return treatment.centre + treatment.unit * scores / 2
    return ndtr(scores)

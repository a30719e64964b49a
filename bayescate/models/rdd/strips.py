"""The encodings of the running variable in the models of a sharp discontinuity."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayescate.data.binning import choose_edges
from bayescate.models.rdd.cutoff import Cutoff
from bayescate.runtime.stored_classes import store_as

Distance = Float[np.ndarray, " rows"]
"""From the cutoff, positive on the treated side."""

Columns = dict[str, Float[np.ndarray, "*arms basis rows"]]
"""Named bases. One with three axes gives every row's values in each arm, untreated first."""

LEAVES = "leaves"


@dataclass(frozen=True, eq=False)
class Discontinuity:
    """A cutoff, and the strip ``|running - cutoff| <= bandwidth`` whose effects are reported.

    Subclasses add what their models need. Here the only leading feature is the arm.
    """

    cutoff: Cutoff
    bandwidth: float

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of bins in the leading features."""
        return (3,)

    @property
    def near(self) -> float:
        """The distance within which rows have the most influence on the effect."""
        return self.cutoff.get_radius(self.bandwidth)

    def compute_distance(self, running: pd.Series) -> Distance:
        return self.cutoff.compute_distance(running, self.bandwidth)

    def is_in_strip(self, distance: Distance) -> Bool[np.ndarray, " rows"]:
        return np.abs(distance) <= self.cutoff.get_radius(self.bandwidth)

    def is_modelled(self, distance: Distance) -> Bool[np.ndarray, " rows"]:
        """Return the mask of the rows that the model fits."""
        return np.ones(len(distance), bool)

    def encode_leading_features(self, distance: Distance) -> Int[np.ndarray, "features rows"]:
        """The bins of the features that come before the covariates."""
        return 1 + self.cutoff.is_treated(distance)[None]

    def build_columns(self, frame: pd.DataFrame, distance: Distance) -> Columns:
        return {}

    def compute_population_weight(self, distance: Distance) -> Float[np.ndarray, " rows"] | None:
        """Weights that make the strip's rows stand for those at the cutoff, if they need any."""
        return None


@store_as("binned_strip")
@dataclass(frozen=True, eq=False)
class BinnedStrip(Discontinuity):
    """The published BART-RDD's coding: one feature, whose bins rise towards the treated side.

    The strip is two bins: `below_bin` for its untreated rows and the next for its treated ones. No
    admissible cut falls inside it, so it needs no more.
    """

    edges: Float[np.ndarray, " edges"]
    below_bin: int

    @classmethod
    def from_data(
        cls, running: pd.Series, cutoff: Cutoff, bandwidth: float, max_bins: int
    ) -> "BinnedStrip":
        distance, radius = cutoff.compute_distance(running, bandwidth), cutoff.get_radius(bandwidth)
        at_cutoff = np.nextafter(0, -1) if cutoff.ties == "treated" else 0.0
        under, over = distance[distance < -radius], distance[distance > radius]
        remaining_bins = max_bins - 5
        lower_bin_count = round(remaining_bins * (len(under) + 1) / (len(under) + len(over) + 2))
        lower = choose_edges(under, int(np.clip(lower_bin_count, 1, remaining_bins - 1)))
        strip = [np.nextafter(-radius, -np.inf), at_cutoff, radius]
        edges = np.concatenate([lower, strip, choose_edges(over, remaining_bins - len(lower))])
        return cls(cutoff, bandwidth, edges, len(lower) + 2)

    @property
    def widths(self) -> tuple[int, ...]:
        return (len(self.edges) + 2,)

    def encode_leading_features(self, distance: Distance) -> Int[np.ndarray, "1 rows"]:
        return 1 + np.searchsorted(self.edges, distance)[None]


@store_as("unconstrained_strip")
@dataclass(frozen=True, eq=False)
class Unconstrained(Discontinuity):
    """The arm, then the running variable as an ordinary feature.

    Attributes
    ----------
    line_unit
        If leaves hold a line on each side, the unit of its distances.
    """

    edges: Float[np.ndarray, " edges"]
    line_unit: float | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return (*super().widths, len(self.edges) + 2)

    def encode_leading_features(self, distance: Distance) -> Int[np.ndarray, "2 rows"]:
        running = 1 + np.searchsorted(self.edges, distance)
        return np.vstack([super().encode_leading_features(distance), running])

    def build_columns(self, frame: pd.DataFrame, distance: Distance) -> Columns:
        if self.line_unit is None:
            return {}
        x, one = distance / self.line_unit, np.ones_like(distance)
        return {LEAVES: np.array([[one, z * one, (1 - z) * x, z * x] for z in (0, 1)], np.float32)}


def find_covering_bandwidth(
    values: Distance, treated: Bool[np.ndarray, " rows"], count: int
) -> float:
    """The minimum bandwidth that covers `count` of the values on each side, or all there are."""
    return max(np.sort(np.abs(values[side]))[:count].max() for side in (treated, ~treated))

"""Manipulation tests of the running variable. Distances are positive on the treated side."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.polynomial import Polynomial
from scipy.special import bdtr, ndtr

from bayescate.learners import KERNELS
from bayescate.learners.local_polynomial.bandwidth import MASS_POINT_SHARE, NORMAL_QUARTILE_RANGE

_PILOT_ORDER = 4
_RULE_OF_THUMB = 3.348
_MIN_BINS = _PILOT_ORDER + 2
_PILOT_STANDARD_DEVIATIONS = 2
_MIN_BANDWIDTH_BINS = 3
_MIN_NEAREST_ROWS = 20
_COMPARED_VALUES = 12
_HEAPED_SHARE = 0.25
_DECISIVE_P_VALUE = 0.001


@dataclass(frozen=True)
class DensityTest:
    """A test's outcome.

    Attributes
    ----------
    ratio
        The density just inside the treated side over what continuity predicts.
    reliable
        False if the data break the test's assumptions; `note` then says how.
    """

    ratio: float
    p_value: float
    note: str
    reliable: bool = True


@dataclass(frozen=True, eq=False)
class DensityHistogram:
    """Counts in bins of one width, none of which straddles the cutoff.

    Attributes
    ----------
    boundary
        Where the two sides' bins meet: the cutoff, or midway between the mass points beside it.
    sides
        The untreated and the treated side's counts, from the boundary outwards.
    standard_deviation
        The standard deviation that the quartiles imply, in bins.
    """

    boundary: float
    width: float
    sides: tuple[Int[np.ndarray, " untreated"], Int[np.ndarray, " treated"]]
    standard_deviation: float
    on_grid: bool

    @classmethod
    def from_distances(
        cls, distance: Float[np.ndarray, " rows"], treated: Bool[np.ndarray, " rows"]
    ) -> "DensityHistogram":
        """Use McCrary's bin width. On a grid, give every bin as many of its points."""
        boundary, width = 0.0, 2 * distance.std(ddof=1) / len(distance) ** 0.5
        if on_grid := has_mass_points(distance):
            step = np.quantile(np.diff(np.unique(distance)), 0.5, method="lower")
            boundary = (distance[treated].min() + distance[~treated].max()) / 2
            width = step * max(1, round(width / step))
        bins = (np.abs(distance - boundary) / width).astype(int)
        sides = np.bincount(bins[~treated]), np.bincount(bins[treated])
        quartile_range = np.ptp(np.quantile(distance, [0.25, 0.75]))
        standard_deviation = quartile_range / NORMAL_QUARTILE_RANGE / width
        return cls(boundary, width, sides, standard_deviation, on_grid)


def has_mass_points(distance: Float[np.ndarray, " rows"]) -> bool:
    """Check only the rows nearest the cutoff: a distant mass point, such as a floor, is no grid."""
    nearest = distance[np.argsort(np.abs(distance))[: max(len(distance) // 10, 100)]]
    return len(np.unique(nearest)) <= (1 - MASS_POINT_SHARE) * len(nearest)


def run_mccrary_test(histogram: DensityHistogram) -> DensityTest:
    """McCrary's (2008) test: local linear fits to a fine histogram, compared at the cutoff.

    Unlike his, the bandwidth rule sees only the bins near the cutoff, since a long tail otherwise
    stretches it until curvature passes for a jump. The heights are compared by their difference,
    which is defined when one side is empty, with the variance of the fits' own weights on Poisson
    counts. On a grid that is scaled up by any overdispersion, as some values may attract more rows.
    """
    if (min_bin_count := min(map(len, histogram.sides))) < _MIN_BINS:
        return DensityTest(np.nan, np.nan, f"it needs {_MIN_BINS} bins on each side", False)
    pilot_span = _PILOT_STANDARD_DEVIATIONS * histogram.standard_deviation
    span = int(np.clip(pilot_span, _MIN_BINS, min_bin_count))
    sides = [counts[:span] for counts in histogram.sides]
    bandwidth = max(float(np.mean(list(map(_choose_bandwidth, sides)))), _MIN_BANDWIDTH_BINS)
    estimates = [_estimate_boundary_density(counts, bandwidth) for counts in sides]
    heights, variances, dispersion = np.array(estimates).T
    if heights.max() <= 0:
        return DensityTest(np.nan, np.nan, "almost no rows lie near the cutoff", False)
    variance = variances.sum() * (max(dispersion.mean(), 1) if histogram.on_grid else 1)
    ratio = max(heights[1], 0) / heights[0] if heights[0] > 0 else np.inf
    note = f"bins of {histogram.width:.3g}, bandwidth {bandwidth * histogram.width:.3g}"
    return DensityTest(ratio, 2 * ndtr(-np.ptp(heights) / variance**0.5), note)


def _choose_bandwidth(counts: Int[np.ndarray, " bins"]) -> float:
    """The rule-of-thumb bandwidth, in bins, from a quartic fitted to all these counts."""
    midpoints = np.arange(len(counts)) + 0.5
    quartic = Polynomial.fit(midpoints, counts, _PILOT_ORDER)
    noise = np.sum((counts - quartic(midpoints)) ** 2) / (len(counts) - _PILOT_ORDER - 1)
    roughness = np.sum(quartic.deriv(2)(midpoints) ** 2)
    if not roughness:
        return len(counts)
    return min(_RULE_OF_THUMB * (noise * len(counts) / roughness) ** 0.2, len(counts))


def _estimate_boundary_density(
    counts: Int[np.ndarray, " bins"], bandwidth: float
) -> tuple[float, float, float]:
    """A local linear fit's height at the boundary, its variance, and the counts' dispersion."""
    midpoints = np.arange(len(counts)) + 0.5
    weight = KERNELS["triangular"](midpoints, bandwidth)
    basis = np.vander(midpoints, 2, increasing=True)
    smoother = np.linalg.solve((basis.T * weight) @ basis, basis.T * weight)
    line, inside = smoother @ counts, weight > 0
    squares = (counts - basis @ line)[inside] ** 2
    dispersion = squares.sum() / (inside.sum() - 2) / max(counts[inside].mean(), 1)
    return line[0], smoother[0] ** 2 @ counts, dispersion


def run_binomial_test(
    distance: Float[np.ndarray, " rows"], treated: Bool[np.ndarray, " rows"]
) -> DensityTest:
    """An exact test on the rows nearest the cutoff, in the form that suits the running variable."""
    if has_mass_points(distance):
        return _run_mass_point_test(distance, treated)
    count = min(max(_MIN_NEAREST_ROWS, round(len(distance) ** 0.5)), len(distance))
    radius = np.partition(np.abs(distance), count - 1)[count - 1]
    is_near = np.abs(distance) <= radius
    untreated, treated_count = np.bincount(treated[is_near], minlength=2).tolist()
    note = f"{treated_count:,} treated and {untreated:,} untreated rows within {radius:.3g}"
    p_value = _compute_binomial_p_value(treated_count, treated_count + untreated, 1 / 2)
    return DensityTest(treated_count / untreated if untreated else np.inf, float(p_value), note)


def _run_mass_point_test(
    distance: Float[np.ndarray, " rows"], treated: Bool[np.ndarray, " rows"]
) -> DensityTest:
    """Frandsen's (2017) test with no curvature: of three values in a row, the middle has a third.

    The middle one is the first treated value. The test is run on the values around it too, since
    a variable that is heaped everywhere fails it with no sorting.
    """
    values, counts = np.unique(distance, return_counts=True)
    first = np.searchsorted(values, distance[treated].min())
    # Entry i is for the value i + 1 and its two neighbours.
    totals = counts[:-2] + counts[1:-1] + counts[2:]
    p_values = _compute_binomial_p_value(counts[1:-1], totals, 1 / 3)
    offset = np.abs(np.arange(1, len(counts) - 1) - first + 0.5)
    elsewhere = p_values[(offset > 2) & (offset < _COMPARED_VALUES)] < _DECISIVE_P_VALUE
    before, middle, after = counts[first - 1 : first + 2]
    note = f"{middle:,} rows at the first treated value, between {before:,} and {after:,}"
    if heaped := elsewhere.sum() > max(2, _HEAPED_SHARE * len(elsewhere)):
        note += f"; {elsewhere.mean():.0%} of nearby values fail too, so this shows little"
    return DensityTest(2 * middle / (before + after), p_values[first - 1], note, not heaped)


def _compute_binomial_p_value(
    successes: Int[np.ndarray, "*tests"] | int,
    trials: Int[np.ndarray, "*tests"] | int,
    probability: float,
) -> Float[np.ndarray, "*tests"]:
    tails = bdtr(successes, trials, probability), bdtr(trials - successes, trials, 1 - probability)
    return np.minimum(2 * np.minimum(*tails), 1)

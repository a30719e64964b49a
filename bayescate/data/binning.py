"""Selection of a numeric column's bin edges."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, Real
from scipy.special import ndtri

# The fraction of cuts spaced evenly in normal scores rather than in rows. It resolves the tails,
# which quantiles alone would put in a single bin.
_TAIL_FRACTION = 0.5
# An irrational offset keeps evenly spaced data from landing on a rounding boundary.
_OFFSET = 2**-0.5 - 0.2
# In standard errors; high enough that noise does not change the edges.
_CHANGE_POINT_THRESHOLD = 5


def choose_edges(
    values: Float[np.ndarray, " rows"],
    max_edges: int,
    outcome: Float[np.ndarray, " rows"] | None = None,
) -> Float[np.ndarray, " edges"]:
    """Return increasing edges, each midway between two adjacent distinct values.

    Every gap is cut if `max_edges` allows. Otherwise a gap's weight grows with its adjacent row
    counts and with its width in normal scores, and any weight in excess of one cut is
    redistributed. So a mass point gets a separate bin, and only the order of the values matters.

    Given a standardised `outcome`, a few edges are placed at its significant change points, since
    no number of trees can fit a threshold inside a bin.
    """
    distinct, counts = np.unique(values, return_counts=True)
    change_points = []
    if outcome is not None and len(distinct) - 1 > max_edges:
        change_points = _find_change_points(outcome[np.argsort(values)], counts, max_edges // 16)
    return choose_edges_from_counts(distinct, counts, max_edges, change_points)


def choose_edges_from_counts(
    distinct: Float[np.ndarray, " values"],
    counts: Int[np.ndarray, " values"],
    max_edges: int,
    required_gaps: Sequence[int] = (),
) -> Float[np.ndarray, " edges"]:
    """Apply `choose_edges` to sorted `distinct` values, cutting each of `required_gaps`."""
    gaps, cut_count = np.arange(len(distinct) - 1), max_edges - len(required_gaps)
    if len(gaps) > max_edges:
        if counts.max() > 1:
            allocated_gaps = _allocate_cuts(counts, cut_count)
        else:
            allocated_gaps = _allocate_cuts_without_ties(len(counts), cut_count)
        gaps = np.array(sorted({*allocated_gaps, *required_gaps}), int)
    lower, upper = distinct[gaps], distinct[gaps + 1]
    # Between neighbouring floats the midpoint can round up, which would put both in one bin.
    max_edge = np.nextafter(upper, -np.inf)
    return np.minimum(lower + (upper - lower) / 2, max_edge)


def find_shortest_decimal(low: float, high: float) -> float:
    """Return the number with the fewest digits in [`low`, `high`), with a margin below `high`."""
    low, high = float(low), float(high)
    # The margin keeps a float32 0.4, which lies just above 0.4, from being cut off at "0.4".
    upper_limit = high - (high - low) / 100
    min_digits = -math.ceil(math.log10(max(abs(low), abs(high)))) - 1
    midpoint = low / 2 + upper_limit / 2
    rounded = (round(midpoint, digits) for digits in range(min_digits, min_digits + 18))
    return next((number for number in rounded if low <= number < upper_limit), low) + 0.0


def _allocate_cuts(counts: Int[np.ndarray, " values"], num_cuts: int) -> tuple[int, ...]:
    """Return the indices of the gaps to cut, given the row count of each distinct value."""
    adjacent_counts = counts[:-1] + counts[1:]
    steps = np.diff(ndtri((np.cumsum(counts) - counts / 2) / counts.sum()))
    weight = (1 - _TAIL_FRACTION) * adjacent_counts / adjacent_counts.sum()
    weight += _TAIL_FRACTION * steps / steps.sum()
    cumulative = np.cumsum(_compute_capped_allocations(weight, num_cuts))
    return tuple(np.searchsorted(cumulative, np.arange(num_cuts) + _OFFSET).tolist())


@functools.lru_cache(maxsize=64)
def _allocate_cuts_without_ties(num_rows: int, num_cuts: int) -> tuple[int, ...]:
    """Allocate cuts for distinct values. A table's continuous columns share the cached result."""
    return _allocate_cuts(np.ones(num_rows, int), num_cuts)


def _compute_capped_allocations(
    weight: Float[np.ndarray, " gaps"], total: int
) -> Float[np.ndarray, " gaps"]:
    """Divide `total` in proportion to `weight`, with each allocation capped at 1."""
    is_capped = np.zeros(len(weight), bool)
    while True:
        rate = (total - is_capped.sum()) / weight[~is_capped].sum()
        allocations = np.where(is_capped, 1, weight * rate)
        if allocations.max() <= 1:
            return allocations
        is_capped |= allocations > 1


def _find_change_points(
    sorted_outcome: Float[np.ndarray, " rows"], counts: Int[np.ndarray, " values"], max_count: int
) -> list[int]:
    """Find the gaps where the mean of `sorted_outcome` changes most, by binary segmentation."""
    ends = np.concatenate([[0], np.cumsum(counts)])
    sums = np.concatenate([[0], np.cumsum(sorted_outcome, dtype=np.float64)])[ends]
    cumulative_counts = ends.astype(float)

    def find_best_cut(start: int, end: int) -> tuple[float, int, int, int]:
        if end - start < 2:
            return 0, start, end, end
        row_count = cumulative_counts[end] - cumulative_counts[start]
        left_counts = cumulative_counts[start + 1 : end] - cumulative_counts[start]
        left_sums = sums[start + 1 : end] - sums[start]
        excess = left_sums - (sums[end] - sums[start]) * left_counts / row_count
        gain = excess**2 / (left_counts * (1 - left_counts / row_count))
        best_index = int(gain.argmax())
        return gain[best_index], start, start + 1 + best_index, end

    gap_indices: list[int] = []
    candidates = [find_best_cut(0, len(counts))]
    while len(gap_indices) < max_count and max(candidates)[0] > _CHANGE_POINT_THRESHOLD**2:
        _, start, cut, end = candidates.pop(candidates.index(max(candidates)))
        gap_indices.append(cut - 1)
        candidates += [find_best_cut(start, cut), find_best_cut(cut, end)]
    return gap_indices


def compute_mid_ranks(counts: Real[np.ndarray, " bins"]) -> Float[np.ndarray, " bins"]:
    """Compute the fraction of the rows below each bin, counting half of the bin's own rows."""
    return (np.cumsum(counts) - counts / 2) / (counts.sum() or 1)

"""Nearest-neighbour residuals along one variable (Abadie and Imbens, 2006)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import gather_values, scatter_add, scatter_values, sum_terms

_NEIGHBOUR_COUNT = 3
_OFFSETS = [offset for offset in range(-_NEIGHBOUR_COUNT, _NEIGHBOUR_COUNT + 1) if offset]
# On a decimal grid the gaps to either side are equal, but for rounding.
_TIE_TOLERANCE = 1e-8


class DistinctPoints(NamedTuple):
    """The distinct values of sorted rows, with at least three padding entries at each end.

    Attributes
    ----------
    num_rows, totals
        Each value's row count, and the sums of its rows' columns.
    """

    value: Float[Array, " points"]
    num_rows: Float[Array, " points"]
    totals: Float[Array, "points columns"]

    @classmethod
    def from_sorted_rows(
        cls,
        sorted_values: Float[Array, " rows"],
        is_valid: Bool[Array, " rows"],
        columns: Float[Array, "rows columns"],
    ) -> tuple["DistinctPoints", Int[Array, " rows"]]:
        """Also return each row's point index. `columns` must be zero where `is_valid` is false."""
        point_index = (
            jnp.cumsum(jnp.diff(sorted_values, prepend=sorted_values[0]) != 0, dtype=jnp.int32)
            + _NEIGHBOUR_COUNT
        )
        zeros = jnp.zeros(len(sorted_values) + 2 * _NEIGHBOUR_COUNT)
        totals = get_backend().reductions.add_by_index(
            jnp.zeros((len(zeros), columns.shape[1])), point_index, columns
        )
        # Sums of integers do not depend on the order of addition.
        count = scatter_add(zeros, point_index, is_valid.astype(float))
        return cls(scatter_values(zeros, point_index, sorted_values), count, totals), point_index


def compute_neighbour_residuals(
    points: DistinctPoints,
    point_index: Int[Array, " block"],
    columns: Float[Array, "block columns"],
    combination: Float[Array, " columns"],
    point_range: tuple[Int[Array, ""], Int[Array, ""]],
) -> Float[Array, " block"]:
    """Compute each row's residual from the mean of its three nearest neighbours, including ties.

    It is scaled so that its square estimates the row's variance. The rows are consecutive, and
    their values are `columns @ combination`. Only points within the inclusive `point_range` can be
    neighbours.
    """
    start, length = point_index[0] - _NEIGHBOUR_COUNT, len(point_index) + 2 * _NEIGHBOUR_COUNT
    value, count, totals = (
        jax.lax.dynamic_slice_in_dim(part, start, length, allow_negative_indices=False)
        for part in points
    )
    indices = start + jnp.arange(length)
    is_in_range = (point_range[0] <= indices) & (indices <= point_range[1])
    count, total = count * is_in_range, jnp.where(is_in_range, totals @ combination, 0)

    def slice_at_offset(by_point: Array, offset: int) -> Array:
        return by_point[_NEIGHBOUR_COUNT + offset : length - _NEIGHBOUR_COUNT + offset]

    gaps = {
        offset: jnp.abs(slice_at_offset(value, offset) - slice_at_offset(value, 0))
        for offset in _OFFSETS
    }
    match_count, match_sum = slice_at_offset(count, 0), slice_at_offset(total, 0)
    for offset, gap in gaps.items():
        nearer_count = sum_terms(
            jnp.where(gaps[other] < gap * (1 - _TIE_TOLERANCE), slice_at_offset(count, other), 0)
            for other in _OFFSETS
            if other != offset
        )
        is_matched = slice_at_offset(count, 0) + nearer_count <= _NEIGHBOUR_COUNT
        match_count += jnp.where(is_matched, slice_at_offset(count, offset), 0)
        match_sum += jnp.where(is_matched, slice_at_offset(total, offset), 0)
    # Without the barrier, XLA would repeat the matching for each row, one element at a time.
    match_count, match_sum = jax.lax.optimization_barrier((match_count, match_sum))
    match_count, match_sum = (
        gather_values(by_point, point_index - point_index[0])
        for by_point in (match_count, match_sum)
    )
    residuals = match_count * (columns @ combination) - match_sum
    return jnp.where(match_count > 1, residuals / jnp.sqrt(match_count * (match_count - 1)), 0)

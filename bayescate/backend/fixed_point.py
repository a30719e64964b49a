"""Sums by segment in fixed point, whose results do not depend on the order of the additions.

A GPU scatters with atomic additions in no fixed order, so floating-point sums differ between runs.
Here each column of each segment has a separate power-of-two scale, computed from its values. A
small node is therefore as precise as a large one, and an outlier affects only the segment that
holds it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayescate.backend.arrays import create_indices, put_entry, take_entry

# A sum's magnitude is at most 2**_SUM_BITS before rounding, which leaves int32 a spare bit.
_SUM_BITS = 30
_FLOAT32_BITS = 24
# With this exponent or more, a scale and its reciprocal are both normal float32 numbers.
_MIN_EXPONENT = -96

_Encoder = Callable[[Int[Array, " rows"], Float[Array, "rows columns"]], Int[Array, "rows words"]]


class SegmentedRows(NamedTuple):
    """Rows of values, each of which belongs to a segment such as a node or a leaf.

    Attributes
    ----------
    segment
        Rows with `segment_count` or more are ignored.
    chunk_count
        The number of leading chunks in use.
    copy_count
        The accumulators among which each segment's rows are distributed. It changes no result.
    """

    segment: Int[Array, "chunks rows"]
    values: Float[Array, "chunks rows columns"]
    chunk_count: Int[Array, ""] | int
    segment_count: int
    copy_count: int = 1


def loop_over_chunks[Carry](
    capacity: int,
    chunk_count: Int[Array, ""] | int,
    update: Callable[[Int[Array, ""], Carry], Carry],
    initial: Carry,
) -> Carry:
    """Apply `update` to the first `chunk_count` of `capacity` chunks. One chunk needs no loop."""
    if capacity == 1:
        return update(jnp.int32(0), initial)
    return lax.fori_loop(jnp.int32(0), chunk_count, update, initial)


def sum_segments(
    rows: SegmentedRows, sizes: Int[Array, " segments"], max_size: int
) -> Float[Array, "segments columns"]:
    """Sum each segment, rounding each term by at most 2**-24 of the segment's largest.

    That is no coarser than float32 accumulation. `sizes` are the segments' numbers of rows, and
    `max_size` is a static bound on them. A segment with a non-finite value sums to NaN.
    """
    word_count = -(-_FLOAT32_BITS // (_SUM_BITS - (max_size - 1).bit_length()))
    radix, scale = _compute_exp2(_get_term_bits(sizes)), _compute_term_scale(rows, sizes)

    def split_words(segment: Array, values: Array) -> Array:
        remainder, words = values * _gather_by_segment(scale, segment), []
        for _ in range(word_count):
            words.append(jnp.rint(remainder))
            remainder = (remainder - words[-1]) * _gather_by_segment(radix, segment)
        return jnp.concatenate(words, axis=-1).astype(jnp.int32)

    *leading, sums = jnp.split(
        _reduce_segments(rows, split_words, word_count).astype(jnp.float32), word_count, 1
    )
    for word in reversed(leading):
        sums = word + sums / radix
    return sums / scale


def sum_by_index(
    index: Int[Array, "*rows"], values: Float[Array, "*rows columns"], length: int, max_size: int
) -> Float[Array, "length columns"]:
    """Sum the `values` that share each `index` below `length`, as `sum_segments` does."""
    index = index.reshape(1, -1)
    sizes = jnp.zeros(length, jnp.int32).at[index].add(1, mode="drop", wrap_negative_indices=False)
    rows = SegmentedRows(index, values.reshape(1, index.size, -1), 1, length)
    return sum_segments(rows, sizes, max_size)


def quantize_segments(
    rows: SegmentedRows, sizes: Int[Array, " segments"], output: Int[Array, "chunks rows columns"]
) -> tuple[Int[Array, "chunks rows columns"], Float[Array, "segments columns"]]:
    """Write the values to `output` as integers, and return it with the value of one unit.

    No sum over part of a segment overflows. The unit is about 2**-30 of the segment's sum of
    magnitudes, so heavy tails cost few bits. It is a power of two, so counts stay exact.
    """
    coarse_scale = _compute_term_scale(rows, sizes)

    def bound_magnitudes(segment: Array, values: Array) -> Array:
        return jnp.ceil(jnp.abs(values) * _gather_by_segment(coarse_scale, segment)).astype(
            jnp.int32
        )

    spare_bits = _SUM_BITS - _compute_ceil_log2(_reduce_segments(rows, bound_magnitudes))
    scale = jnp.minimum(coarse_scale * _compute_exp2(spare_bits), 2.0**126)

    def quantize_chunk(index: Int[Array, ""], output: Array) -> Array:
        segment, values = take_entry((rows.segment, rows.values), index)
        return put_entry(output, index, jnp.rint(values * _gather_by_segment(scale, segment)))

    return loop_over_chunks(len(output), rows.chunk_count, quantize_chunk, output), 1 / scale


def _compute_term_scale(
    rows: SegmentedRows, sizes: Int[Array, " segments"]
) -> Float[Array, "segments columns"]:
    """Return the scale at which a segment's sum would fit if every term were its largest."""

    def get_magnitude_bits(_: Array, values: Array) -> Array:
        return lax.bitcast_convert_type(values, jnp.int32) & 0x7FFFFFFF

    biased_exponent = _reduce_segments(rows, get_magnitude_bits, is_maximum=True) >> 23
    exponent = jnp.maximum(biased_exponent - 126, _MIN_EXPONENT)
    scale = _compute_exp2(_get_term_bits(sizes) - exponent)
    return jnp.where(biased_exponent == 255, jnp.nan, scale)


def _reduce_segments(
    rows: SegmentedRows, encode: _Encoder, word_count: int = 1, is_maximum: bool = False
) -> Int[Array, "segments words"]:
    """Sum each segment's encoded rows, or take their maximum."""
    capacity, chunk_rows, column_count = rows.values.shape
    copy = create_indices(chunk_rows) % rows.copy_count

    def reduce_chunk(index: Int[Array, ""], table: Array) -> Array:
        segment, values = take_entry((rows.segment, rows.values), index)
        accumulators = table.at[segment * rows.copy_count + copy]
        combine = accumulators.max if is_maximum else accumulators.add
        return combine(encode(segment, values), mode="drop", wrap_negative_indices=False)

    table = jnp.zeros((rows.segment_count * rows.copy_count, word_count * column_count), jnp.int32)
    table = loop_over_chunks(capacity, rows.chunk_count, reduce_chunk, table)
    table = table.reshape(rows.segment_count, rows.copy_count, -1)
    return table.max(axis=1) if is_maximum else table.sum(axis=1, dtype=jnp.int32)


def _gather_by_segment(table: Array, segment: Int[Array, " rows"]) -> Array:
    return table.at[segment].get(mode="clip", wrap_negative_indices=False)


def _get_term_bits(sizes: Int[Array, " segments"]) -> Int[Array, "segments 1"]:
    return _SUM_BITS - _compute_ceil_log2(sizes)[:, None]


def _compute_ceil_log2(counts: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return 32 - lax.clz(jnp.maximum(counts, 1) - 1)


def _compute_exp2(exponent: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return exactly 2**`exponent`, for exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)

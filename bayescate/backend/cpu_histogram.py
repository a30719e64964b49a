"""Integer histograms on a CPU, in loops that XLA compiles into one kernel."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt, UInt32

from bayescate.backend.arrays import gather_values, pack_bits, put_entry, sum_terms, take_entry
from bayescate.backend.frontier import BinnedRows
from bayescate.runtime import strategy

_Sums = Int[Array, "columns bins statistics"]
# The next word to read, the number of rows listed, and the list.
_RowListState = tuple[UInt[Array, ""], UInt[Array, ""], UInt[Array, " chunk"]]
_ZERO = np.uint32(0)
_SCATTER_DIMENSIONS = lax.ScatterDimensionNumbers(
    update_window_dims=(1,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,)
)
# Up to this many rows in all, adding a child's rows one at a time is always the fastest.
_MAX_SCALAR_ROWS = 2048


class RowTable(NamedTuple):
    """The statistics to sum, and the bins by which to group them.

    Attributes
    ----------
    packed_statistics
        The statistics, padded to a multiple of four so that one vector addition sums a row.
    columns
        From `pack_narrow_features`.
    """

    packed_statistics: Int[Array, "rows statistics"]
    columns: UInt[Array, "columns rows"]


# Under `vmap`, each iteration of the scalar loops would otherwise copy the whole histogram.
@jax.custom_batching.sequential_vmap
def add_rows(sums: _Sums, table: RowTable, mask: Bool[Array, " rows"]) -> _Sums:
    """Add the statistics of the rows in `mask`, by column and bin."""
    return _add_selected_rows(sums, table, mask, jnp.bool(True))


@jax.custom_batching.sequential_vmap
def add_node_rows(
    sums: _Sums, table: RowTable, mask: Bool[Array, " rows"], is_root: Bool[Array, ""]
) -> _Sums:
    """Like `add_rows`, but if `is_root`, add all rows of `table` without listing them."""
    return _add_selected_rows(_add_all_rows(sums, table, is_root), table, mask, ~is_root)


def _add_all_rows(sums: _Sums, table: RowTable, is_enabled: Bool[Array, ""]) -> _Sums:
    block_size = strategy.get_block_rows(len(table.packed_statistics))
    num_blocks = len(table.packed_statistics) // block_size
    bins = table.columns.reshape(-1, block_size)

    def add_block(index: Int[Array, ""], sums: _Sums) -> _Sums:
        statistics = lax.dynamic_slice_in_dim(
            table.packed_statistics, index * block_size, block_size, allow_negative_indices=False
        )
        return _add_by_column(
            sums, statistics, lambda column: take_entry(bins, column * num_blocks + index)
        )

    return lax.fori_loop(0, is_enabled * num_blocks, add_block, sums)


def _add_selected_rows(
    sums: _Sums, table: RowTable, mask: Bool[Array, " rows"], is_enabled: Bool[Array, ""]
) -> _Sums:
    """Add the rows in `mask`. Apart from packing it, the cost is proportional to their count."""
    words = pack_bits(jnp.pad(mask, (0, -mask.size % 32)).reshape(32, -1))
    chunk_size = min(max(384, 1 << (mask.size // 128).bit_length()), 4096)

    def add_chunk(carry: tuple[UInt[Array, ""], _Sums]) -> tuple[UInt[Array, ""], _Sums]:
        next_word, row_count, rows = _list_rows(words, carry[0], chunk_size)

        def add_row(index: UInt[Array, ""], sums: _Sums) -> _Sums:
            return _add_row(sums, table, take_entry(rows, index))

        def add_columns(_: Int[Array, ""], sums: _Sums) -> _Sums:
            statistics = gather_values(table.packed_statistics, rows)
            statistics *= (jnp.arange(chunk_size, dtype=row_count.dtype) < row_count)[:, None]
            return _add_by_column(
                sums,
                statistics,
                lambda column: gather_values(table.columns, (jnp.uint32(column), rows)),
            )

        if mask.size <= _MAX_SCALAR_ROWS:
            return next_word, lax.fori_loop(_ZERO, row_count, add_row, carry[1])
        # Branch with zero-trip loops, whose carry XLA updates in place; a `cond` may copy it.
        is_full = row_count > chunk_size // 3
        sums = lax.fori_loop(_ZERO, jnp.where(is_full, 0, row_count), add_row, carry[1])
        return next_word, lax.fori_loop(_ZERO, jnp.uint32(is_full), add_columns, sums)

    start = jnp.where(is_enabled, _ZERO, len(words)), sums
    return lax.while_loop(lambda carry: carry[0] < len(words), add_chunk, start)[1]


def _add_row(sums: _Sums, table: RowTable, row: UInt[Array, ""]) -> _Sums:
    statistics = take_entry(table.packed_statistics, row)

    def add_column(index: Int[Array, ""], sums: _Sums) -> _Sums:
        column = jnp.uint32(index)
        bins = lax.dynamic_slice(table.columns, (column, row), (1, 1))
        offsets = column, jnp.uint32(bins[0, 0]), _ZERO
        total = lax.dynamic_slice(sums, offsets, (1, 1, len(statistics))) + statistics
        return lax.dynamic_update_slice(sums, total, offsets)

    return lax.fori_loop(0, len(sums), add_column, sums)


def _list_rows(
    words: UInt32[Array, " words"], first_word: UInt[Array, ""], chunk_size: int
) -> _RowListState:
    """List at most `chunk_size` set bits. Row ``k * len(words) + w`` is bit k of word w."""

    def list_word(state: _RowListState) -> _RowListState:
        def list_lowest_bit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            bits, row_count, rows = carry
            row = (31 - lax.clz(bits & (~bits + 1))) * len(words) + state[0]
            return bits & (bits - 1), row_count + 1, put_entry(rows, row_count, row)

        start = take_entry(words, state[0]), *state[1:]
        _, row_count, rows = lax.while_loop(lambda carry: carry[0] != 0, list_lowest_bit, start)
        return state[0] + 1, row_count, rows

    def should_continue(state: _RowListState) -> Bool[Array, ""]:
        return (state[0] < len(words)) & (state[1] <= chunk_size - 32)

    # The padding is distinct rows: repeats of one would contend for a single bin.
    padding = jnp.arange(chunk_size, dtype=jnp.uint32) % len(words)
    return lax.while_loop(should_continue, list_word, (first_word, jnp.uint32(0), padding))


def _add_by_column(
    sums: _Sums,
    statistics: Int[Array, "block statistics"],
    read_bins: Callable[[Int[Array, ""]], UInt[Array, " block"]],
) -> _Sums:
    """Add a block of rows, one column at a time, so that the column's table stays in the cache."""
    num_columns, width, num_statistics = sums.shape

    def add_column(column: Int[Array, ""], sums: _Sums) -> _Sums:
        # With a slot for every byte, XLA drops the bounds check. Unlike `.at[].add`, this call does
        # not widen the bin indices in a pass of its own.
        table = jnp.zeros((max(width, 256), num_statistics), jnp.int32)
        bins = read_bins(column)[:, None]
        table = lax.scatter_add(
            table, bins, statistics, _SCATTER_DIMENSIONS, mode="promise_in_bounds"
        )
        return put_entry(sums, column, take_entry(sums, column) + table[:width])

    return lax.fori_loop(0, num_columns, add_column, sums)


def accumulate_bins(sums: _Sums) -> _Sums:
    """Make the sums cumulative over bins, at several times the speed of `cumsum`."""
    if not sums.size:
        return sums
    (num_columns, width, num_statistics), flat = sums.shape, lax.collapse(sums, 0, 2)

    def accumulate_column(column: Int[Array, ""], table: Array) -> Array:
        def add_bin(offset: Int[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index = column * width + offset
            running_sum = carry[0] + take_entry(flat, index)
            return running_sum, put_entry(carry[1], index, running_sum)

        return lax.fori_loop(0, width, add_bin, (jnp.zeros(num_statistics, sums.dtype), table))[1]

    cumulative = lax.fori_loop(0, num_columns, accumulate_column, jnp.zeros_like(flat))
    return cumulative.reshape(sums.shape)


def pack_narrow_features(features: BinnedRows) -> UInt[Array, "columns rows"]:
    """Return the bins of the wide features, the categorical ones, and the packed narrow ones.

    Narrow features share a byte as its digits in base `narrow_width`, so one pass sums them all.
    """
    if features.num_wide == features.num_ordered:
        return jnp.asarray(features.bins)
    wide, narrow, categorical = jnp.split(features.bins, [features.num_wide, features.num_ordered])
    base = features.narrow_width
    num_digits = 8 // (base - 1).bit_length()
    digits = jnp.pad(narrow, [(0, -len(narrow) % num_digits), (0, 0)])
    packed = sum_terms(digits[k::num_digits] * base**k for k in range(num_digits))
    return jnp.concatenate([wide, categorical, packed])


def unpack_digits(sums: _Sums, base: int) -> Int[Array, "features base statistics"]:
    """Convert sums by byte to sums by each of its digits in `base`, 4 or 16, the lowest first."""
    if not sums.size:
        return jnp.zeros((0, base, sums.shape[-1]), sums.dtype)

    def marginalise_digits(sums: _Sums, base: int) -> _Sums:
        table = sums.reshape(len(sums), base, base, -1)
        margins = [sum_terms(jnp.unstack(table, axis=axis)) for axis in (1, 2)]
        return jnp.stack(lax.optimization_barrier(margins), axis=1).reshape(
            -1, base, sums.shape[-1]
        )

    by_nibble = marginalise_digits(sums[:, :256], 16)
    return by_nibble if base == 16 else marginalise_digits(by_nibble, base)

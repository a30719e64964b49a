"""Indexing and packing helpers that both backends share."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, Integer, Shaped, UInt, UInt32


def take_entry[PyTree](stacked: PyTree, index: Int[ArrayLike, ""]) -> PyTree:
    """Return one entry along the first axis of every array."""
    return jax.tree.map(
        lambda array: lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        ),
        stacked,
    )


def read_across_blocks[PyTree](
    blocks: Sequence[PyTree], index: Int[Array, ""], read: Callable[[PyTree], Array]
) -> Array:
    """Apply `read` to one entry of several stacks of different shapes, indexed consecutively."""
    result, offset = read(take_entry(blocks[0], index)), 0
    for previous, block in itertools.pairwise(blocks):
        offset += len(jax.tree.leaves(previous)[0])
        result = jnp.where(
            index >= offset, read(take_entry(block, jnp.maximum(index - offset, 0))), result
        )
    return result


def put_entry[PyTree](stacked: PyTree, index: Int[ArrayLike, ""], entry: PyTree) -> PyTree:
    """Replace one entry along the first axis of every array."""
    return jax.tree.map(
        lambda array, value: lax.dynamic_update_index_in_dim(
            array, jnp.asarray(value, array.dtype), index, 0, allow_negative_indices=False
        ),
        stacked,
        entry,
    )


def allocate_zeros[PyTree](entry: PyTree, length: int) -> PyTree:
    """Return zero-filled buffers for `length` entries shaped like `entry`."""
    return jax.tree.map(lambda array: jnp.zeros((length, *array.shape), array.dtype), entry)


def select_pytree[PyTree](condition: Bool[Array, ""], if_true: PyTree, if_false: PyTree) -> PyTree:
    """Choose between two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def gather_values(
    table: Shaped[Array, "entries ..."], index: Array | tuple[Array | slice | int, ...]
) -> Shaped[Array, "..."]:
    """Index the first axes, skipping the checks for negative and out-of-range indices."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_values(table: Array, index: Int[Array, "..."], values: Array) -> Array:
    """Set entries of the first axis, without checks for negative and out-of-range indices."""
    return table.at[index].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(table: Array, index: Int[Array, "..."], values: Array) -> Array:
    """Add `values` to entries of the first axis, with the same unchecked indexing."""
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def create_indices(length: int) -> Int[Array, " length"]:
    """Return the indices below `length` as int32, whether or not 64-bit types are enabled."""
    return jnp.arange(length, dtype=jnp.int32)


def sum_terms(terms: Iterable[Array]) -> Array:
    """Sum `terms` in unrolled form, so that XLA emits one vectorised loop."""
    return functools.reduce(jnp.add, terms)


def sample_index(
    bits: UInt32[Array, " options"], allowed: Bool[Array, " options"]
) -> Int[Array, ""]:
    """Sample an `allowed` index uniformly, given random `bits`. Return 0 if there is none."""
    index_mask = np.uint32((1 << bits.size.bit_length()) - 1)
    packed_keys = (bits & ~index_mask) | jnp.arange(bits.size, dtype=jnp.uint32)
    return (jnp.where(allowed, packed_keys, 0).max() & index_mask).astype(jnp.int32)


def pack_bits(flags: Bool[Array, "32 words"]) -> UInt32[Array, " words"]:
    """Pack each column into one word, with row `k` as bit `k`."""
    # Unrolled, and in bytes first: a direct sum takes up to forty times as long.
    rows = flags.reshape(4, 8, -1)
    octets = sum_terms(jnp.where(rows[:, k], np.uint8(1 << k), 0) for k in range(8))
    octets = lax.optimization_barrier(octets).astype(jnp.uint32)
    return sum_terms(octets[k] << 8 * k for k in range(4))


def stack_columns(columns: Sequence[Shaped[Array, "*rows"]]) -> Shaped[Array, "*rows columns"]:
    """Stack on a last axis, zero-padded to a multiple of four so that a row is a SIMD vector."""
    column_index = create_indices(-(-len(columns) // 4) * 4)
    stacked = jnp.zeros((), columns[0].dtype)
    for index, column in enumerate(lax.optimization_barrier(list(columns))):
        stacked = jnp.where(column_index == index, column[..., None], stacked)
    return stacked


def stack_scalars(scalars: Sequence[Shaped[Array, "*#length"]]) -> Shaped[Array, " length"]:
    """Stack by selection, which fuses into the arithmetic around it; a concatenation does not.

    If entry k of `scalars` is a vector, its element k is used.
    """
    stacked = jnp.broadcast_to(scalars[0], len(scalars))
    for index, scalar in enumerate(scalars[1:], 1):
        stacked = jnp.where(np.arange(len(scalars)) == index, scalar, stacked)
    return stacked


@jax.custom_batching.custom_vmap
def is_any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return `flag` or, under `vmap`, whether it is true anywhere in the batch.

    As the condition of a `while_loop` whose body leaves finished members unchanged, it stops `vmap`
    from selecting over the whole carry at every iteration.
    """
    return flag


@is_any_in_batch.def_vmap
def _reduce_batch(batch_size: int, is_batched: Sequence[bool], flag: Array) -> tuple[Array, bool]:
    return is_any_in_batch(flag.any()), False


def route_to_children(
    node_of_row: UInt[Array, " rows"],
    in_node: Bool[Array, " rows"],
    goes_left: Bool[Array, " rows"],
    left_child: UInt[Array, ""],
) -> UInt[Array, " rows"]:
    """Move the rows where `in_node` is true to the two children of their node."""
    return jnp.where(in_node, jnp.where(goes_left, left_child, left_child + 1), node_of_row)


@jax.custom_batching.custom_vmap
def gather_entries(
    table: Shaped[Array, "entries ..."], index: Integer[Array, "*shape"]
) -> Shaped[Array, "..."]:
    """Index the first axis. Under `vmap` the tables are joined, so an index stays one integer.

    XLA gives a batched gather an index for each batch axis, and writes all of them to memory if
    several gathers share them. It may also transpose the result.
    """
    return gather_values(table, index)


@gather_entries.def_vmap
def _gather_batch(
    batch_size: int, is_batched: Sequence[bool], table: Array, index: Array
) -> tuple[Array, bool]:
    if not is_batched[0]:
        return gather_entries(table, index), True
    if not is_batched[1]:
        index = jnp.broadcast_to(index, (batch_size, *index.shape))
    if batch_size * table.shape[1] >= 2**31:
        return jax.vmap(gather_values)(table, index), True
    offsets = table.shape[1] * lax.broadcasted_iota(jnp.int32, index.shape, 0)
    return gather_entries(lax.collapse(table, 0, 2), offsets + index.astype(jnp.int32)), True

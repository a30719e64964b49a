"""Sums and products in the form that XLA compiles best for each device."""

import abc
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Integer, UInt8

from bayescate.backend import fixed_point
from bayescate.backend.arrays import create_indices, scatter_add, stack_scalars, sum_terms
from bayescate.runtime.context import get_device
from bayescate.runtime.strategy import get_matmul_precision

_PREFIX_BLOCK = 16
_FOLD = 16
_MAX_COMPARED_VALUES = 16
LAUNCH_BOUND_ROWS = range(2049, 65_537)
"""The row counts at which kernel launches limit a fit on a GPU. Memory bandwidth limits larger
fits, and the studies in which smaller ones come."""

_Summands = Sequence[Float[Array, " rows"] | Bool[Array, " rows"]]


class AbstractReductions(abc.ABC):
    """Reductions over the last axis."""

    @abc.abstractmethod
    def multiply_matrices(self, first: Array | np.ndarray, second: Array | np.ndarray) -> Array:
        """Multiply at float32's full precision."""

    @abc.abstractmethod
    def compute_prefix_sum(
        self, values: Float[Array, "*batch length"]
    ) -> Float[Array, "*batch length"]:
        """Compute the cumulative sum over the last axis."""

    @abc.abstractmethod
    def sum_rows(self, values: Float[Array, "*batch rows"]) -> Float[Array, "*batch"]:
        """Sum over the last axis."""

    @abc.abstractmethod
    def sum_candidates(self, values: Float[Array, "*batch length"]) -> Float[Array, "*batch"]:
        """Sum over a last axis of a few hundred elements."""

    @abc.abstractmethod
    def find_maximum(self, values: Float[Array, "*batch length"]) -> Float[Array, "*batch"]:
        """Return the maximum over a last axis of a few hundred elements."""

    @abc.abstractmethod
    def locate_maximum(self, values: Float[Array, " length"]) -> Int[Array, ""]:
        """Return the index of the first maximum of `values`, which may be costly to compute."""

    @abc.abstractmethod
    def share_value[PyTree](self, value: PyTree) -> PyTree:
        """Mark a `value` that is cheap to compute, and that several kernels read."""

    @abc.abstractmethod
    def sum_by_bit(
        self, code: UInt8[Array, " rows"], bits: Sequence[np.uint8], columns: _Summands
    ) -> list[Float[Array, " bits"]]:
        """For each of `bits`, sum each of `columns` over the rows whose `code` has that bit."""

    def sum_by_group(
        self, is_member: Bool[Array, "groups rows"], columns: _Summands
    ) -> list[Float[Array, " groups"]]:
        """For each row of `is_member`, sum each of `columns` over the rows that it selects."""
        return [self.sum_rows(jnp.where(is_member, jnp.float32(each), 0)) for each in columns]

    def add_by_index(
        self,
        table: Float[Array, " length *columns"],
        index: Integer[Array, " rows"],
        values: Float[Array, " rows *columns"],
    ) -> Float[Array, " length *columns"]:
        """Add each row of `values` to `table` at its `index`, with the same result in every run.

        A GPU's atomic additions have no set order, so floats cannot be summed by a scatter.
        """
        if values.dtype == jnp.float64:
            return _add_in_sorted_order(table, index, values)
        columns = values.reshape(len(index), -1)
        if len(table) > _MAX_COMPARED_VALUES:
            sums = fixed_point.sum_by_index(index, columns, len(table), len(index))
        else:
            is_member = index == create_indices(len(table))[:, None]
            sums = jnp.stack(self.sum_by_group(is_member, list(columns.T)), axis=1)
        return table + sums.reshape(table.shape)

    def count_values(self, values: Int[Array, " items"], length: int) -> Int[Array, " length"]:
        """Count each integer below `length`, ignoring larger `values`."""
        return jnp.zeros(length, jnp.int32).at[values].add(1, mode="drop")


class CpuReductions(AbstractReductions):
    """Unrolled vector loops: XLA reduces along a row one element at a time."""

    def add_by_index(
        self,
        table: Float[Array, " length *columns"],
        index: Integer[Array, " rows"],
        values: Float[Array, " rows *columns"],
    ) -> Float[Array, " length *columns"]:
        # Only a CPU scatters in order, and this backend can be selected on any device.
        if get_device().platform != "cpu":
            return super().add_by_index(table, index, values)
        return scatter_add(table, index, values)

    def multiply_matrices(self, first: Array | np.ndarray, second: Array | np.ndarray) -> Array:
        return jnp.matmul(first, second, precision=get_matmul_precision())

    def compute_prefix_sum(
        self, values: Float[Array, "*batch length"]
    ) -> Float[Array, "*batch length"]:
        # A library's matrix product would stop XLA from compiling the enclosing loop as one kernel.
        *batch, length = values.shape
        if length <= _PREFIX_BLOCK:
            return _compute_short_prefix_sum(values)
        padded = jnp.pad(values, [(0, 0)] * len(batch) + [(0, -length % _PREFIX_BLOCK)])
        blocks = padded.reshape(*batch, -(-length // _PREFIX_BLOCK), _PREFIX_BLOCK)
        within = self.compute_prefix_sum(blocks)
        before = self.compute_prefix_sum(within[..., -1]) - within[..., -1]
        sums = lax.optimization_barrier(within + before[..., None])
        return sums.reshape(padded.shape)[..., :length]

    def sum_rows(self, values: Float[Array, "*batch rows"]) -> Float[Array, "*batch"]:
        *batch, length = values.shape
        return values.reshape(*batch, -1, math.gcd(length, 128)).sum(axis=-2).sum(axis=-1)

    def sum_candidates(self, values: Float[Array, "*batch length"]) -> Float[Array, "*batch"]:
        return _fold_last_axis(jnp.add, values).sum(axis=-1)

    def find_maximum(self, values: Float[Array, "*batch length"]) -> Float[Array, "*batch"]:
        return _fold_last_axis(jnp.maximum, values).max(axis=-1)

    def locate_maximum(self, values: Float[Array, " length"]) -> Int[Array, ""]:
        # Using `values` twice keeps XLA from computing them inside argmax's scalar loop.
        return lax.argmax(values - values.max(initial=-1e30), 0, jnp.int32)

    def share_value[PyTree](self, value: PyTree) -> PyTree:
        # Or XLA would compile its whole derivation into each of those kernels.
        return lax.optimization_barrier(value)

    def sum_by_bit(
        self, code: UInt8[Array, " rows"], bits: Sequence[np.uint8], columns: _Summands
    ) -> list[Float[Array, " bits"]]:
        return [_sum_folded(code, values, tuple(bits)) for values in columns]


class GpuReductions(AbstractReductions):
    """Plain reductions, which a GPU parallelises."""

    def count_values(self, values: Int[Array, " items"], length: int) -> Int[Array, " length"]:
        # Atomic additions would queue on so few counters.
        if length <= _MAX_COMPARED_VALUES:
            return jnp.sum(values == create_indices(length)[:, None], 1, jnp.int32)
        return super().count_values(values, length)

    def sum_by_group(
        self, is_member: Bool[Array, "groups rows"], columns: _Summands
    ) -> list[Float[Array, " groups"]]:
        num_groups, num_rows = is_member.shape
        if num_rows not in LAUNCH_BOUND_ROWS:
            return super().sum_by_group(is_member, columns)
        # Each group in a few parts, so that there are enough thread blocks for XLA to compute the
        # terms in the same kernel. Whatever reads a sum adds up its parts.
        shape = num_groups, math.gcd(num_rows, 8), -1
        parts = [
            jnp.where(is_member, each, 0).reshape(shape).sum(2, jnp.float32) for each in columns
        ]
        return [sum_terms(each.T) for each in lax.optimization_barrier(parts)]

    def multiply_matrices(self, first: Array | np.ndarray, second: Array | np.ndarray) -> Array:
        return jnp.matmul(first, second, precision="highest")

    def compute_prefix_sum(
        self, values: Float[Array, "*batch length"]
    ) -> Float[Array, "*batch length"]:
        return jnp.cumsum(values, axis=-1)

    def sum_rows(self, values: Float[Array, "*batch rows"]) -> Float[Array, "*batch"]:
        return values.sum(axis=-1)

    def sum_candidates(self, values: Float[Array, "*batch length"]) -> Float[Array, "*batch"]:
        return values.sum(axis=-1)

    def find_maximum(self, values: Float[Array, "*batch length"]) -> Float[Array, "*batch"]:
        return values.max(axis=-1)

    def locate_maximum(self, values: Float[Array, " length"]) -> Int[Array, ""]:
        return lax.argmax(values, 0, jnp.int32)

    def share_value[PyTree](self, value: PyTree) -> PyTree:
        # Computing it again is cheaper than a kernel of its own.
        return value

    def sum_by_bit(
        self, code: UInt8[Array, " rows"], bits: Sequence[np.uint8], columns: _Summands
    ) -> list[Float[Array, " bits"]]:
        if code.size in LAUNCH_BOUND_ROWS:
            return self.sum_by_group(code & np.array(bits)[:, None] != 0, columns)
        # XLA merges these sibling reductions into one kernel, which reads each row once. It would
        # not if it had to divide a long sum itself.
        terms = [[jnp.where(code & bit != 0, values, 0) for bit in bits] for values in columns]
        if code.size < LAUNCH_BOUND_ROWS.start:
            return [stack_scalars([each.sum(dtype=jnp.float32) for each in row]) for row in terms]
        size = math.gcd(code.size, 4096)
        return [
            jnp.stack([each.reshape(-1, size).sum(1, jnp.float32) for each in row]).sum(1)
            for row in terms
        ]


def _add_in_sorted_order(
    table: Float[Array, " length *columns"],
    index: Integer[Array, " rows"],
    values: Float[Array, " rows *columns"],
) -> Float[Array, " length *columns"]:
    """Sum the `values` of each `index` by a segmented scan, so that it gets a single addition."""
    order = jnp.argsort(index)
    index = jnp.int32(index[order])

    def add_earlier(step: Int[Array, ""], sums: Array) -> Array:
        earlier = create_indices(len(index)) - (1 << step)
        is_same = (earlier >= 0) & (index[earlier] == index)
        return sums + jnp.where(is_same, sums[earlier].T, 0).T

    sums = lax.fori_loop(0, (len(index) - 1).bit_length(), add_earlier, values[order])
    is_last = jnp.append(index[1:] != index[:-1], True)
    return table.at[jnp.where(is_last, index, len(table))].add(sums, mode="drop")


@jax.jit  # Traced once for each shape.
def _compute_short_prefix_sum(
    values: Float[Array, "*batch length"],
) -> Float[Array, "*batch length"]:
    triangle = enumerate(np.tri(values.shape[-1], dtype=values.dtype).T)
    return lax.optimization_barrier(sum_terms(values[..., k, None] * row for k, row in triangle))


@functools.partial(jax.jit, static_argnums=2)  # Traced once for all of a leaf's statistics.
def _sum_folded(code: Array, values: Array, bits: tuple[np.uint8, ...]) -> Float[Array, " bits"]:
    """Fold each block of rows in one unrolled vector loop, and finish the sum with a product."""
    fold = math.gcd(code.size, _FOLD)
    width = math.gcd(code.size // fold, 64)
    values = values.astype(jnp.uint8) if values.dtype == bool else values
    code, values = (array.reshape(-1, fold, 1, width) for array in (code, values))
    tested = np.array(bits)[:, None]
    folded = sum_terms(jnp.where(code[:, k] & tested != 0, values[:, k], 0) for k in range(fold))
    ones = np.ones(width, np.float32)
    return jnp.matmul(folded.astype(jnp.float32), ones, precision=get_matmul_precision()).sum(
        axis=0
    )


def _fold_last_axis(
    combine: Callable[[Array, Array], Array], values: Float[Array, "*batch long"]
) -> Float[Array, "*batch short"]:
    """Shorten the last axis with vector operations."""
    parts = jnp.split(values, math.gcd(values.shape[-1], 8), axis=-1)
    # Or XLA computes `values` inside the scalar loop of the reduction that follows.
    return lax.optimization_barrier(functools.reduce(combine, parts))

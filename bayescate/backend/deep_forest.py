"""The primitives of forests with thousands of leaves.

Growth sums integers, so nothing that a backend chooses here changes a tree.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayescate.backend.arrays import put_entry, take_entry
from bayescate.runtime.context import get_device

# Bytes of working memory for each pair of a tree and a fitted row, while a batch grows.
GROWTH_BYTES = 128
_ASSUMED_DEVICE_BYTES = 2**34


class StepShape(NamedTuple):
    """The static sizes of one step of growth.

    Attributes
    ----------
    node_count
        The maximum number of nodes that a step splits.
    chunk_count, chunk_rows
        Their rows are read in at most `chunk_count` chunks, which must hold any one node.
    feature_count
        The features of each node whose histograms are built in one pass over the rows.
    """

    node_count: int
    chunk_count: int
    chunk_rows: int
    feature_count: int


class AbstractDeepForest(abc.ABC):
    """How deep trees are grown and evaluated.

    Attributes
    ----------
    accumulator_copies
        The tables among which a node's rows are distributed when they are summed.
    part_trees
        The maximum number of trees in one part of a stored forest.
    routed_trees
        The number of trees that rows are routed through at a time. It is even.
    unrolled_levels
        The levels that rows descend between two tests of the trees' depth.
    worker_count
        The threads that call a forest's programs, or None for one on each core.
    """

    accumulator_copies: int
    part_trees: int
    routed_trees: int
    unrolled_levels: int
    worker_count: int | None

    @abc.abstractmethod
    def get_step_shape(
        self, tree_count: int, tree_rows: int, feature_count: int, bin_count: int
    ) -> StepShape:
        """Return the sizes of a step, for `tree_count` trees of at most `tree_rows` rows each."""

    @abc.abstractmethod
    def get_batch_trees(self, row_count: int) -> int:
        """Return the even number of trees grown in one call, which takes a second or less."""

    @abc.abstractmethod
    def get_routed_rows(self, row_count: int) -> int:
        """Return the number of rows routed through the trees at a time."""

    @abc.abstractmethod
    def get_weight_block_rows(self, row_count: int) -> int:
        """Return the number of a tree's filling rows routed at a time for the forest weights."""

    @abc.abstractmethod
    def get_resident_bytes(self) -> float:
        """Return the bytes of a stored forest that may stay on the device."""

    @abc.abstractmethod
    def accumulate_bins(
        self, histogram: Int[Array, "bins ... lanes"], unit: Float[Array, "... lanes"]
    ) -> Float[Array, "bins ... lanes"]:
        """Compute the exact cumulative sum over the bins, and multiply it by `unit`."""

    @abc.abstractmethod
    def compute_offsets(self, counts: Int[Array, "nodes ..."]) -> Int[Array, "nodes ..."]:
        """Compute the exclusive cumulative sum over the nodes of a step."""

    @abc.abstractmethod
    def iterate_elementwise[Carry](
        self,
        count: int,
        update: Callable[[Int[Array, ""], Carry], Carry],
        initial: Carry,
        is_needed: Bool[ArrayLike, ""] = True,
    ) -> Carry:
        """Apply an elementwise `update` `count` times. Unless `is_needed`, it may be skipped."""


class CpuDeepForest(AbstractDeepForest):
    """Narrow steps, whose histograms stay in the cache, in loops that follow the work left."""

    accumulator_copies = 1
    part_trees = 256
    routed_trees = 8
    unrolled_levels = 1
    worker_count = None

    def get_step_shape(
        self, tree_count: int, tree_rows: int, feature_count: int, bin_count: int
    ) -> StepShape:
        return StepShape(32 if bin_count <= 64 else 16, -(-tree_count * tree_rows // 512), 512, 1)

    def get_batch_trees(self, row_count: int) -> int:
        return min(max(2, 2**17 >> (row_count - 1).bit_length()), 64)

    def get_routed_rows(self, row_count: int) -> int:
        return 32 if row_count <= 128 else 1024

    def get_weight_block_rows(self, row_count: int) -> int:
        return 256

    def get_resident_bytes(self) -> float:
        return float("inf")

    def accumulate_bins(
        self, histogram: Int[Array, "bins ... lanes"], unit: Float[Array, "... lanes"]
    ) -> Float[Array, "bins ... lanes"]:
        def add_bin(index: Int[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            table, sums = carry
            sums += take_entry(table, index)
            # Each bin is overwritten with its result's bits, which saves a pass and a buffer.
            bits = lax.bitcast_convert_type(sums.astype(jnp.float32) * unit, jnp.int32)
            return put_entry(table, index, bits), sums

        table, _ = lax.fori_loop(
            0, len(histogram), add_bin, (histogram, jnp.zeros_like(histogram[0]))
        )
        return lax.bitcast_convert_type(table, jnp.float32)

    def compute_offsets(self, counts: Int[Array, "nodes ..."]) -> Int[Array, "nodes ..."]:
        is_earlier = jnp.tri(len(counts), k=-1, dtype=bool)
        is_earlier = is_earlier.reshape(is_earlier.shape + (1,) * (counts.ndim - 1))
        return jnp.where(is_earlier, counts, 0).sum(axis=1, dtype=jnp.int32)

    def iterate_elementwise[Carry](
        self,
        count: int,
        update: Callable[[Int[Array, ""], Carry], Carry],
        initial: Carry,
        is_needed: Bool[ArrayLike, ""] = True,
    ) -> Carry:
        return lax.fori_loop(0, jnp.where(is_needed, count, 0), update, initial)


class GpuDeepForest(AbstractDeepForest):
    """Wide steps with no inner loops: a data-dependent iteration synchronises with the host."""

    # Atomic additions to one address are serial.
    accumulator_copies = 16
    part_trees = 2048
    routed_trees = 32
    unrolled_levels = 4
    worker_count = 1

    def get_step_shape(
        self, tree_count: int, tree_rows: int, feature_count: int, bin_count: int
    ) -> StepShape:
        row_count = max(tree_rows, min(tree_count * tree_rows, 2**19))
        # The limit of 2**26 pairs of a row and a feature keeps a scatter's indices within int32.
        pass_count = -(-feature_count // min(32, 2**26 // row_count))
        pass_features = -(-feature_count // pass_count)
        # Unused nodes cost a full scan, so a step takes about as many as its rows can fill.
        mean_node_rows = min(tree_rows, 256)
        node_count = min(-(-row_count // mean_node_rows), 2**24 // (pass_features * bin_count))
        return StepShape(node_count, 1, row_count, pass_features)

    def get_batch_trees(self, row_count: int) -> int:
        cell_count = min(2**25, _get_device_bytes() // (4 * GROWTH_BYTES))
        return min(max(2, 1 << (cell_count // row_count).bit_length() >> 1), 512)

    def get_routed_rows(self, row_count: int) -> int:
        return next((size for size in (32, 1024, 8192) if row_count <= 2 * size), 65_536)

    def get_weight_block_rows(self, row_count: int) -> int:
        return -(-row_count // 4)

    def get_resident_bytes(self) -> float:
        return _get_device_bytes() / 3

    def accumulate_bins(
        self, histogram: Int[Array, "bins ... lanes"], unit: Float[Array, "... lanes"]
    ) -> Float[Array, "bins ... lanes"]:
        return jnp.cumsum(histogram, axis=0, dtype=jnp.int32).astype(jnp.float32) * unit

    def compute_offsets(self, counts: Int[Array, "nodes ..."]) -> Int[Array, "nodes ..."]:
        return jnp.cumsum(counts, axis=0, dtype=jnp.int32) - counts

    def iterate_elementwise[Carry](
        self,
        count: int,
        update: Callable[[Int[Array, ""], Carry], Carry],
        initial: Carry,
        is_needed: Bool[ArrayLike, ""] = True,
    ) -> Carry:
        return lax.fori_loop(0, count, update, initial, unroll=True)


def _get_device_bytes() -> int:
    """Return the device's total memory, which unlike its free memory is the same in every run."""
    return (get_device().memory_stats() or {}).get("bytes_limit", _ASSUMED_DEVICE_BYTES)

"""The best split of each node of a step, from integer histograms of its rows' labels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from bayescate.backend import compute_prefix_sum, get_backend
from bayescate.backend.arrays import create_indices, gather_values, take_entry
from bayescate.backend.deep_forest import StepShape
from bayescate.backend.fixed_point import loop_over_chunks
from bayescate.trees.deep.levels import Ranks, count_bins, read_bins
from bayescate.trees.deep.pool import ALL_LEFT, CUT_MASK, FEATURE_SHIFT, MISSING_RIGHT
from bayescate.trees.deep.sampling import hash_label, shuffle_indices
from bayescate.trees.deep.targets import AbstractTarget, unstack_columns
from bayescate.trees.features import MISSING_BIN, Features

# A gain's low bits are replaced by its candidate's, so that one maximum finds both.
_CANDIDATE_MASK = CUT_MASK | MISSING_RIGHT
# Fractions of a node's squared labels, and of its weight, that are only rounding error.
_MIN_GAIN = 1e-11
_MIN_WEIGHT = 1e-6
# On a CPU, the gains take half the time if the bins are split over two axes.
_BIN_BLOCKS = 8


class LabelledRows(NamedTuple):
    """The rows of a step's nodes, in chunks.

    Attributes
    ----------
    slot
        The index of the row's node in the step, or the number of slots for padding.
    labels, label_unit
        Each row's labels in fixed point, and the value of one unit in each node and column.
    """

    row: Int[Array, "chunks chunk"]
    slot: Int[Array, "chunks chunk"]
    labels: Int[Array, "chunks chunk columns"]
    label_unit: Float[Array, "slots columns"]
    chunk_count: Int[Array, ""]


class BestSplits(NamedTuple):
    """Each node's best split so far. Where there is none, the gain is zero and all rows go left."""

    gain_bits: Int[Array, "*features slots"]
    rule: Int[Array, "*features slots"]
    left_rows: Int[Array, "*features slots"]


class SplitSearch(NamedTuple):
    """The parameters of the split search.

    Attributes
    ----------
    feature_count_cdf
        The probability that a node tries at most 1, 2, ... features.
    """

    target: AbstractTarget
    features: Features
    ranks: Ranks
    min_leaf: Int[Array, ""]
    alpha: Float[Array, ""]
    feature_count_cdf: Float[Array, " features"]
    shape: StepShape

    def find_best_splits(
        self,
        rows: LabelledRows,
        tree: Int[Array, " slots"],
        seed: UInt32[Array, " slots"],
        sums: Float[Array, "slots moments"],
        is_open: Bool[Array, " slots"],
    ) -> BestSplits:
        """Search each node's features in a random order, so that ties favour no column."""
        feature_count, width = self.features.num_features, self.shape.feature_count
        pass_count = -(-feature_count // width)
        rank = jnp.minimum(create_indices(pass_count * width), feature_count - 1)
        order = shuffle_indices(hash_label(seed, 2)[:, None], rank, feature_count).T
        order = order.reshape(pass_count, width, -1)
        uniform = (hash_label(seed, 3) >> 8).astype(jnp.float32) * 2.0**-24
        extra_count = jnp.sum(uniform > self.feature_count_cdf[:-1, None], axis=0, dtype=jnp.int32)
        searched_count = (1 + extra_count) * is_open
        # An empty bin ties with the previous one. XOR with these bits breaks such ties at random.
        tie_breaker = (hash_label(seed, 4) & _CANDIDATE_MASK).astype(jnp.int32)

        def search_features(index: Int[Array, ""], current_best: BestSplits) -> BestSplits:
            feature = take_entry(order, index)
            histogram = self._build_histogram(rows, tree, feature)
            choices = self._scan_histogram(histogram, rows.label_unit, sums, tie_breaker)
            choices = choices._replace(rule=choices.rule | feature << FEATURE_SHIFT)
            merged = jnp.stack(current_best)
            for offset, choice in enumerate(jnp.stack(choices, axis=1)):
                is_better = (index * width + offset < searched_count) & (choice[0] > merged[0])
                merged = jnp.where(is_better, choice, merged)
            return BestSplits(*merged)

        zeros = jnp.zeros_like(tree)
        no_split = BestSplits(zeros, zeros + ALL_LEFT, zeros)
        return loop_over_chunks(
            pass_count, -(-searched_count.max() // width), search_features, no_split
        )

    def _build_histogram(
        self, rows: LabelledRows, tree: Int[Array, " slots"], feature: Int[Array, "features slots"]
    ) -> Int[Array, "bins features slots columns"]:
        (width, slot_count), label_count = feature.shape, rows.labels.shape[-1]
        table_size = -(-count_bins(self.features) // _BIN_BLOCKS) * _BIN_BLOCKS * feature.size

        def add_chunk(index: Int[Array, ""], table: Array) -> Array:
            row, slot, labels = take_entry((rows.row, rows.slot, rows.labels), index)
            row, is_valid = row[:, None], slot[:, None] < slot_count
            slot = jnp.minimum(slot, slot_count - 1)[:, None]
            column = create_indices(width) * slot_count + slot
            row_tree = gather_values(tree, slot)
            row_feature = gather_values(feature.ravel(), column)
            bins = read_bins(self.features, self.ranks, row_tree, row_feature, row)
            flat_index = jnp.where(is_valid, bins * feature.size + column, table_size)
            return table.at[flat_index].add(
                labels[:, None], mode="drop", wrap_negative_indices=False
            )

        table = jnp.zeros((table_size, label_count), jnp.int32)
        table = loop_over_chunks(len(rows.row), rows.chunk_count, add_chunk, table)
        return table.reshape(-1, width, slot_count, label_count)

    def _scan_histogram(
        self,
        histogram: Int[Array, "bins features slots columns"],
        label_unit: Float[Array, "slots columns"],
        sums: Float[Array, "slots moments"],
        tie_breaker: Int[Array, " slots"],
    ) -> BestSplits:
        """Return the best split on each feature."""
        cumulative = get_backend().deep_forest.accumulate_bins(histogram, label_unit)
        parent, missing = lax.optimization_barrier(
            (unstack_columns(cumulative[-1]), unstack_columns(cumulative[MISSING_BIN]))
        )
        min_gain = _MIN_GAIN * self.target.estimate_label_scale(unstack_columns(sums), parent)
        cumulative_sums = unstack_columns(cumulative.reshape(_BIN_BLOCKS, -1, *histogram.shape[1:]))
        cut = create_indices(len(histogram)).reshape(_BIN_BLOCKS, -1, 1, 1)

        def pack_keys(left: Sequence[Array], candidate: Array) -> Int[Array, "8 _ features slots"]:
            gain = self._compute_gain(left, parent)
            bits = lax.bitcast_convert_type(jnp.where(gain > min_gain, gain, 0), jnp.int32)
            return bits & ~_CANDIDATE_MASK | candidate ^ tie_breaker

        keys = pack_keys(cumulative_sums, cut)
        if self.features.has_missing:
            observed = [total - part for total, part in zip(cumulative_sums, missing, strict=True)]
            keys = jnp.maximum(keys, pack_keys(observed, cut | MISSING_RIGHT))
        best_key = keys.reshape(histogram.shape[:-1]).max(axis=0)
        rule = (best_key ^ tie_breaker) & _CANDIDATE_MASK
        flat_index = (rule & CUT_MASK) * rule.size + create_indices(rule.size).reshape(rule.shape)
        left_rows = gather_values(cumulative.ravel(), flat_index * histogram.shape[-1])
        left_rows -= jnp.where(rule & MISSING_RIGHT, missing[0], 0)
        return BestSplits(best_key & ~_CANDIDATE_MASK, rule, left_rows.astype(jnp.int32))

    def _compute_gain(
        self, left: Sequence[Array], parent: Sequence[Array]
    ) -> Float[Array, "*bins slots"]:
        """Return the decrease in the labels' weighted sum of squares, or zero if inadmissible."""
        right = [total - part for total, part in zip(parent, left, strict=True)]
        is_admissible = jnp.minimum(left[1], right[1]) > _MIN_WEIGHT * parent[1]
        for child in (left, right):
            is_admissible &= self.target.is_admissible(child, parent, self.min_leaf, self.alpha)
        excess = left[2] - left[1] * (parent[2] / parent[1])
        return jnp.where(is_admissible, excess**2 * parent[1] / (left[1] * right[1]), 0)


def compute_poisson_cdf(mean: Float[Array, ""], length: int) -> Float[Array, " length"]:
    """Evaluate the Poisson distribution function at 1, 2, ... `length`."""
    count = np.arange(length + 1, dtype=np.float32)
    log_factorial = np.cumsum(np.log(np.maximum(count, 1)), dtype=float).astype(np.float32)
    return compute_prefix_sum(jnp.exp(count * jnp.log(mean) - mean - log_factorial))[1:]

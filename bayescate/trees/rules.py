"""Split rule proposals, drawn from the prior or near the current rule, that read no rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayescate.backend.arrays import pack_bits, sample_index, select_pytree, take_entry
from bayescate.trees.features import MISSING_BIN, Features
from bayescate.trees.stream import Stream
from bayescate.trees.tree import Split


class BinRange(NamedTuple):
    """The bins of a feature that can reach a node, given its ancestors' cuts.

    Attributes
    ----------
    low, high
        The first and last observed bin. A categorical feature's levels run from 0 to `high`.
    has_missing
        Whether missing values can reach the node.
    """

    low: Int[Array, "*features"]
    high: Int[Array, "*features"]
    has_missing: Bool[Array, "*features"]

    @classmethod
    def from_features(cls, features: Features, mask: Bool[Array, " rows"]) -> "BinRange":
        bins = jnp.asarray(features.bins)
        is_observed = mask & (bins != MISSING_BIN)
        low = jnp.where(is_observed, bins, jnp.iinfo(bins.dtype).max).min(axis=1)
        return cls(
            low=low.astype(jnp.int32),
            high=jnp.where(mask, bins, 0).max(axis=1).astype(jnp.int32),
            has_missing=(mask & ~is_observed).any(axis=1),
        )

    @property
    def num_cuts(self) -> Int[Array, "*features"]:
        """The cuts between observed bins, and one for missing against observed."""
        return jnp.where(self.high >= self.low, self.high - self.low + self.has_missing, 0)

    def can_split(self, features: Features) -> Bool[Array, " features"]:
        is_ordered = jnp.arange(features.num_features) < features.num_ordered
        return jnp.where(is_ordered, self.num_cuts, self.high) > 0

    def restrict_to_child(self, split: Split, is_left: Bool[Array, ""]) -> "BinRange":
        """Restrict the range to one side of `split`, a cut on the same ordered feature."""
        cut = split.cut.astype(jnp.int32)
        return BinRange(
            low=jnp.where(is_left, self.low, jnp.maximum(self.low, cut + 1)),
            high=jnp.where(is_left, jnp.minimum(self.high, cut), self.high),
            has_missing=self.has_missing & (split.missing_left == is_left),
        )


def propose_rule(
    stream: Stream,
    features: Features,
    feature: Int[Array, ""],
    bin_range: BinRange,
    current: Split,
    is_perturbation: Bool[Array, ""],
) -> tuple[Split, Float[Array, ""]]:
    """Draw a rule on `feature` from the prior or, if `is_perturbation`, near `current`.

    Also return the log of the rule's prior ratio over its proposal ratio: zero for a draw from the
    prior, and minus infinity where there is no such rule.
    """
    cut_uniform, direction_uniform, missing_uniform = stream.fork(0).draw_uniform((3,))
    current_cut = current.cut.astype(jnp.int32)
    # Log-uniform step sizes suit both a discontinuous and a smooth response.
    step = ((2 + bin_range.num_cuts / 4) ** cut_uniform).astype(jnp.int32)
    cut = jnp.where(
        is_perturbation,
        current_cut + jnp.where(direction_uniform < 0.5, step, -step),
        bin_range.low + (cut_uniform * bin_range.num_cuts).astype(jnp.int32),
    )
    is_missing_cut = ~is_perturbation & (cut == bin_range.high)
    is_in_range = bin_range.low <= jnp.minimum(cut, current_cut)
    is_in_range &= jnp.maximum(cut, current_cut) < bin_range.high
    log_ratio = jnp.where(
        jnp.where(is_perturbation, is_in_range, bin_range.num_cuts > 0), 0, -jnp.inf
    )
    categories = current.categories
    if features.num_categorical:
        categories, level_log_ratio = _propose_levels(
            stream.fork(1), features, bin_range, current, is_perturbation
        )
        log_ratio = jnp.where(feature < features.num_ordered, log_ratio, level_log_ratio)
    split = Split(
        feature=feature.astype(current.feature.dtype),
        cut=jnp.where(is_missing_cut, MISSING_BIN, cut).astype(current.cut.dtype),
        missing_left=is_missing_cut | (missing_uniform < 0.5),
        categories=categories,
    )
    return split, log_ratio.astype(jnp.float32)


def _propose_levels(
    stream: Stream,
    features: Features,
    bin_range: BinRange,
    current: Split,
    is_perturbation: Bool[Array, ""],
) -> tuple[Array, Float[Array, ""]]:
    """Cut a random permutation of the levels, or move one level to the other side."""
    level = jnp.arange(features.category_width)
    is_valid, level_count = level <= bin_range.high, bin_range.high + 1
    sort_key = jnp.where(is_valid, stream.fork(0).draw_bits(level.shape), 0)
    sampled_level = sample_index(
        stream.fork(1).draw_bits(level.shape),
        is_valid & (is_perturbation | (sort_key < sort_key.max())),
    )
    is_left = is_valid & (
        (current.categories[level // 32] >> (level % 32).astype(jnp.uint32)) & 1 == 1
    )
    proposed_left = select_pytree(
        is_perturbation,
        is_left ^ (level == sampled_level),
        is_valid & (sort_key <= take_entry(sort_key, sampled_level)),
    )
    # A subset of k levels has prior probability proportional to 1 / C(count, k).
    source_size = jnp.where(
        take_entry(is_left, sampled_level), is_left.sum(), level_count - is_left.sum()
    )
    log_ratio = jnp.where(
        is_perturbation, jnp.log((level_count - source_size + 1) / source_size), 0
    )
    return pack_bits(jnp.pad(proposed_left, (0, -level.size % 32)).reshape(-1, 32).T), log_ratio

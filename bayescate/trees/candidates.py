"""A node's candidate splits, each with its weight under the prior over one feature's rules."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from bayescate.backend import compute_prefix_sum
from bayescate.backend.arrays import pack_bits, take_entry
from bayescate.trees.features import MISSING_BIN
from bayescate.trees.stream import Stream

_MAX_LOG_BINOMIAL = 30.0


class SplitCandidates(NamedTuple):
    """The children's sums for every candidate of some features.

    A feature's weights sum to its number of cuts; a zero marks a slot with no candidate.

    Attributes
    ----------
    width
        The number of cuts. Each cut has one or two candidates.
    log_remainder
        The logarithm of the factor of a weight that would underflow float32.
    """

    left: Float[Array, "statistics features candidates"]
    right: Float[Array, "statistics features candidates"]
    weight: Float[Array, "#features #candidates"]
    width: int
    log_remainder: Float[Array, "features candidates"] | float = 0.0


def list_ordered_candidates(
    cumulative_sums: Float[Array, "statistics features bins"],
    totals: Float[Array, " statistics"],
    has_missing: bool,
) -> SplitCandidates:
    """List every cut with missing values sent left and then, if `has_missing`, sent right."""
    total, width = totals[:, None, None], cumulative_sums.shape[-1]
    if not has_missing:
        return SplitCandidates(
            cumulative_sums, total - cumulative_sums, jnp.ones((1, 1), jnp.float32), width
        )
    observed = cumulative_sums - cumulative_sums[..., MISSING_BIN, None]
    direction_weight = 0.5 * ((observed[0] > 0) & (observed[0] < observed[0, :, -1:]))
    is_missing_cut = jnp.arange(width) == MISSING_BIN
    weight = jnp.concatenate([direction_weight + is_missing_cut, direction_weight], axis=-1)
    left = jnp.concatenate([cumulative_sums, observed], axis=-1)
    return SplitCandidates(left, total - left, weight.astype(jnp.float32), width)


class LevelOrders(eqx.Module):
    """Two orderings of each categorical feature's levels, whose prefixes are the candidate subsets.

    The prior permutes the L levels present in the node and cuts the list at random, so a partition
    with k levels on one side has probability 2 / ((L - 1) C(L, k)). There are too many to
    enumerate. Prefixes of the levels sorted by response include the best partitions, and get
    exactly that probability. Prefixes of a random permutation represent all the others. Giving the
    sorted prefixes the whole weight would bias selection towards features with many levels.
    """

    order: Int[Array, "features 2 levels"]
    is_present: Bool[Array, "features levels"]

    @classmethod
    def from_keys(
        cls,
        stream: Stream,
        sort_key: Float[Array, "features levels"],
        is_present: Bool[Array, "features levels"],
    ) -> "LevelOrders":
        keys = jnp.stack([sort_key, stream.draw_uniform(sort_key.shape)], axis=1)
        return cls(jnp.argsort(jnp.where(is_present[:, None], keys, jnp.inf)), is_present)

    def list_candidates(
        self, by_level: Float[Array, "statistics features levels"]
    ) -> SplitCandidates:
        num_statistics, num_features, width = by_level.shape
        rank = jnp.argsort(self.order[:, 0]).astype(jnp.float32)
        columns = jnp.concatenate([by_level, rank[None]])[:, :, None]
        prefixes = compute_prefix_sum(jnp.take_along_axis(columns, self.order[None], axis=-1))

        prefix_size = jnp.arange(1, width + 1, dtype=jnp.float32)
        level_count = self.is_present.sum(axis=-1, keepdims=True, dtype=jnp.float32)
        log_binomial = compute_prefix_sum(
            jnp.log(jnp.maximum(level_count - prefix_size + 1, 1) / prefix_size)
        )
        # A random prefix duplicates a sorted partition if its ranks are the lowest or the highest.
        excess_rank = prefixes[-1, :, 1] - prefix_size * (prefix_size - 1) / 2
        is_new = (excess_rank > 0) & (excess_rank < prefix_size * (level_count - prefix_size))
        clipped_log = jnp.minimum(log_binomial, _MAX_LOG_BINOMIAL)
        is_cut = prefix_size < level_count
        weight = jnp.hstack([2 * jnp.exp(-clipped_log) * is_cut, is_new & is_cut])
        log_remainder = jnp.hstack([clipped_log - log_binomial, jnp.zeros_like(clipped_log)])

        left = prefixes[:-1].reshape(num_statistics, num_features, 2 * width)
        return SplitCandidates(left, left[..., -1:] - left, weight, width, log_remainder)

    def build_bitset(
        self, stream: Stream, feature: Int[Array, ""], candidate: Int[Array, ""]
    ) -> UInt32[Array, " words"]:
        """Return the levels that `candidate` sends left. Absent levels go to a random side."""
        order, is_present = take_entry((self.order, self.is_present), feature)
        width = is_present.size
        in_prefix = jnp.arange(width) <= candidate % width
        is_selected = (
            jnp.zeros(width, bool).at[take_entry(order, candidate // width)].set(in_prefix)
        )
        goes_left = jnp.where(is_present, is_selected, stream.draw_uniform((width,)) < 0.5)
        return pack_bits(jnp.pad(goes_left, (0, -width % 32)).reshape(-1, 32).T)

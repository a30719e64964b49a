"""Strategies for selecting among a node's scored splits."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import read_across_blocks
from bayescate.trees.stream import Stream

UNLIMITED_DEPTH = 2**30


class ScoredCandidates(eqx.Module):
    """Gains and prior weights for a block of features. An inadmissible candidate has weight 0.

    There are `width` cuts, each with one or two candidates.
    """

    gain: Float[Array, "features candidates"]
    weight: Float[Array, "features candidates"]
    width: int = eqx.field(static=True)


class SplitChoice(NamedTuple):
    """Whether to split and, if so, the feature (counted across blocks) and its candidate."""

    should_split: Bool[Array, ""]
    feature: Int[Array, ""]
    candidate: Int[Array, ""]


class AbstractChooser(eqx.Module):
    """Selects one candidate split, or none."""

    @abc.abstractmethod
    def choose_split(
        self,
        stream: Stream,
        blocks: Sequence[ScoredCandidates],
        depth: Int[Array, ""],
        may_stop: Bool[Array, ""],
    ) -> SplitChoice:
        """Select a split. Unless `may_stop`, split if any candidate has positive weight."""


class SplitPrior(AbstractChooser):
    """The tree prior, and the grow-from-root draw that it implies (He and Hahn, 2021).

    A node at depth d splits with probability ``alpha * (1 + d) ** -beta``. It selects a feature in
    proportion to `feature_weight`, then one of that feature's rules. The draw multiplies these
    probabilities, taken among the node's admissible rules, by ``exp(gain)``.

    Attributes
    ----------
    stop_penalty
        Added to the log weight of stopping.
    subset_size, subset_weight
        If given, each node considers only this many features, drawn without replacement with
        Dirichlet(`subset_weight`) probabilities.
    equal_candidates
        Multiply each feature's weight by its number of cuts, as published presets do.
    """

    alpha: Float[ArrayLike, ""]
    beta: Float[ArrayLike, ""]
    feature_weight: Float[ArrayLike, "#features"] = 1.0
    max_depth: Int[ArrayLike, ""] = UNLIMITED_DEPTH
    stop_penalty: Float[ArrayLike, ""] = 0.0
    subset_size: Int[ArrayLike, ""] | None = None
    subset_weight: Float[ArrayLike, "#features"] = 1.0
    equal_candidates: bool = eqx.field(static=True, default=False)

    def choose_split(
        self,
        stream: Stream,
        blocks: Sequence[ScoredCandidates],
        depth: Int[Array, ""],
        may_stop: Bool[Array, ""],
    ) -> SplitChoice:
        log_evidence, cut_count = (
            jnp.concatenate(part) for part in zip(*map(_reduce_by_feature, blocks), strict=True)
        )
        is_usable = (cut_count > 0) & jnp.greater(self.feature_weight, 0) & (depth < self.max_depth)
        if self.subset_size is not None:
            is_usable &= self._draw_feature_subset(stream.fork(0), is_usable, self.subset_size)
        weight = jnp.where(
            is_usable, self.feature_weight * (cut_count if self.equal_candidates else 1), 0
        )
        log_split = jnp.where(is_usable, log_evidence + jnp.log(weight / cut_count), -jnp.inf)

        log_stop = jnp.log(weight.sum()) - self._compute_uncapped_log_odds(depth)
        # Stopping has index 0, so it is selected when every option has weight zero.
        log_weights = jnp.concatenate([jnp.where(may_stop, log_stop, -jnp.inf)[None], log_split])
        locate_maximum = get_backend().reductions.locate_maximum
        option = locate_maximum(log_weights + stream.fork(1).draw_gumbel(log_weights.shape))
        feature = jnp.maximum(option - 1, 0)

        def draw_candidate(row: ScoredCandidates) -> Int[Array, ""]:
            log_weight = jnp.where(row.weight > 0, row.gain + jnp.log(row.weight), -jnp.inf)
            # The noise is keyed by cut and direction, so a block's width does not change it.
            noise = stream.fork(2).draw_gumbel((row.width, row.gain.size // row.width))
            return locate_maximum(log_weight + noise.T.ravel())

        return SplitChoice(option > 0, feature, read_across_blocks(blocks, feature, draw_candidate))

    def compute_log_odds(self, depth: Int[Array, ""]) -> Float[Array, ""]:
        """Return the prior log odds that a node at `depth` splits."""
        return jnp.where(depth < self.max_depth, self._compute_uncapped_log_odds(depth), -jnp.inf)

    def _compute_uncapped_log_odds(self, depth: Int[Array, ""]) -> Float[Array, ""]:
        return -jnp.log((1 + depth) ** self.beta / self.alpha - 1) - self.stop_penalty

    def _draw_feature_subset(
        self, stream: Stream, is_usable: Bool[Array, " features"], subset_size: Int[ArrayLike, ""]
    ) -> Bool[Array, " features"]:
        # The Dirichlet integrates out: arrival times Exp(1) / Gamma(a) rank like Exp(1) / a.
        arrival_time = jnp.where(
            is_usable, -jnp.log(stream.draw_uniform(is_usable.shape)) / self.subset_weight, jnp.inf
        )
        return jnp.argsort(jnp.argsort(arrival_time)) < subset_size


class BestSplit(AbstractChooser):
    """Selects the admissible split with the largest gain, if that is positive."""

    max_depth: Int[ArrayLike, ""] = UNLIMITED_DEPTH

    def choose_split(
        self,
        stream: Stream,
        blocks: Sequence[ScoredCandidates],
        depth: Int[Array, ""],
        may_stop: Bool[Array, ""],
    ) -> SplitChoice:
        gains = [jnp.where(block.weight > 0, block.gain, -jnp.inf) for block in blocks]
        max_gain = jnp.concatenate([get_backend().reductions.find_maximum(gain) for gain in gains])
        feature = lax.argmax(max_gain, 0, jnp.int32)
        candidate = read_across_blocks(gains, feature, lambda row: lax.argmax(row, 0, jnp.int32))
        should_split = (max_gain.max() > jnp.where(may_stop, 0, -jnp.inf)) & (
            depth < self.max_depth
        )
        return SplitChoice(should_split, feature, candidate)


def _reduce_by_feature(
    block: ScoredCandidates,
) -> tuple[Float[Array, " features"], Float[Array, " features"]]:
    """Return each feature's log of summed ``weight * exp(gain)``, and its summed weight."""
    reductions, gain = get_backend().reductions, jnp.where(block.weight > 0, block.gain, -1e30)
    max_gain = reductions.find_maximum(gain)
    evidence = reductions.sum_candidates(block.weight * jnp.exp(gain - max_gain[:, None]))
    return max_gain + jnp.log(evidence), reductions.sum_candidates(block.weight)

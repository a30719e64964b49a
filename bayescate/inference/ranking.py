"""How well predicted effects rank held-out rows, with errors from half-samples."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayescate.learners.averages import Design, Estimate

TREATED_FRACTIONS = np.arange(2, 41) / 40
_HALF_SAMPLES = 200
_MIN_MULTIPLIER_RANGE = 1e-4

_Rows = Float[np.ndarray, " rows"]


class RankingMetrics(NamedTuple):
    """Rank-weighted average treatment effects (Yadlowsky et al.). Entry 0 is the estimate.

    The other entries are those of half-samples, which are the same for every model.
    """

    autoc: Float[np.ndarray, "samples models"]
    qini: Float[np.ndarray, "samples models"]
    toc: Float[np.ndarray, "samples models shares"]


def compute_ranking_metrics(
    scores: _Rows, design: Design, priorities: Float[np.ndarray, "models rows"], seed: int
) -> RankingMetrics:
    generator, count = np.random.default_rng(seed), design.num_clusters or len(scores)
    scores = scores - np.average(scores, weights=design.weight)
    # A constant priority ranks nothing, so its measures stay zero.
    rankings = {
        model: _Ranking.from_priority(scores, design.weight, priority)
        for model, priority in enumerate(priorities)
        if np.ptp(priority)
    }
    metrics = np.zeros((1 + _HALF_SAMPLES, len(priorities), 2 + len(TREATED_FRACTIONS)))
    for index, sample in enumerate(metrics):
        size = count // 2 if index else count
        in_sample = design.broadcast_to_rows(generator.permutation(count) < size)
        for model, ranking in rankings.items():
            sample[model] = ranking.compute_metrics(in_sample)
    return RankingMetrics(metrics[..., 0], metrics[..., 1], metrics[..., 2:])


def iterate_ranking_terms(
    scores: _Rows, weight: _Rows, priority: _Rows, kind: str
) -> Iterator[tuple[_Rows, _Rows]]:
    """Yield the weights of the scores in each measure of `kind`, with its terms for fixed ranks.

    `kind` names a field of `RankingMetrics`.
    """
    weight = weight / weight.sum()
    ranking = _Ranking.from_priority(scores, weight, priority)
    scores = scores - weight @ scores
    for ordered in ranking.iterate_multipliers(kind):
        multiplier = np.empty_like(weight)
        multiplier[ranking.order] = ordered - np.average(ordered, weights=ranking.weight)
        # The TOC of all rows is exactly zero, despite rounding in the cumulative weights.
        multiplier *= np.ptp(ordered) > _MIN_MULTIPLIER_RANGE
        signed_weight = weight * multiplier
        slope = signed_weight @ scores / (signed_weight @ multiplier or 1)
        yield signed_weight, signed_weight * (scores - slope * multiplier)


def summarize_half_samples(values: Float[np.ndarray, "samples quantities"]) -> Estimate:
    """Halves drawn without replacement vary about the estimate as it does about the truth."""
    return Estimate(values[0], np.atleast_2d(np.cov(values[1:].T)))


class _Ranking(NamedTuple):
    """Rows in descending order of priority. `tie` numbers any runs of equal priority."""

    order: Int[np.ndarray, " rows"]
    weight: _Rows
    weighted_scores: _Rows
    tie: Int[np.ndarray, " rows"] | None

    @classmethod
    def from_priority(cls, scores: _Rows, weight: _Rows, priority: _Rows) -> "_Ranking":
        order = np.argsort(-priority, kind="stable")
        tie = np.append(0, np.cumsum(np.diff(priority[order]) != 0))
        has_ties = tie[-1] + 1 < len(tie)
        return cls(order, weight[order], (weight * scores)[order], tie if has_ties else None)

    def iterate_multipliers(self, kind: str) -> Iterator[_Rows]:
        """Yield each measure's multiplier of the scores, up to a constant. Weights sum to one."""
        weight, size = self.weight, np.cumsum(self.weight)
        multipliers: Iterable[_Rows] = [weight - size]
        if kind == "autoc":
            multipliers = [np.cumsum((weight / size)[::-1])[::-1]]
        elif kind == "toc":
            multipliers = (
                ((top - size) / weight + 1).clip(0, 1) / top for top in TREATED_FRACTIONS
            )
        for multiplier in multipliers:
            yield self._average_ties(multiplier)

    def _average_ties(self, values: _Rows) -> _Rows:
        if self.tie is None:
            return values
        sums = np.bincount(self.tie, self.weight * values)
        return (sums / np.bincount(self.tie, self.weight))[self.tie]

    def compute_metrics(
        self, in_sample: Bool[np.ndarray, " rows"]
    ) -> Float[np.ndarray, " measures"]:
        """The AUTOC, the Qini coefficient and the TOC, among the chosen rows."""
        positions = np.flatnonzero(in_sample[self.order])
        weight, parts = self.weight[positions], self.weighted_scores[positions]
        if self.tie is not None:
            tie = self.tie[positions]
            if tie[0] == tie[-1]:
                return np.zeros(2 + len(TREATED_FRACTIONS))
            parts = weight * np.bincount(tie, parts)[tie] / np.bincount(tie, weight)[tie]
        size, gain = np.cumsum(weight), np.cumsum(parts)
        total = size[-1]
        gain -= size * (gain[-1] / total)
        gains = np.interp(TREATED_FRACTIONS * total, np.append(0, size), np.append(0, gain))
        toc = gains / TREATED_FRACTIONS
        return np.append([weight @ (gain / size), weight @ gain / total], toc) / total

"""A Bayesian regression of a score on binned variables, as a sum of single effects.

Each single effect is a step function of an unknown variable or pair of variables, at an unknown
resolution, with independent normal heights of an unknown scale. All three are averaged over in
closed form, so the posterior keeps the variance of effects that are too weak to detect. The model
adapts SuSiE (Wang et al., 2020, doi:10.1101/501114).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.special import logsumexp

from bayescate.data.binning import compute_mid_ranks
from bayescate.learners.averages import Design
from bayescate.learners.scores import Score
from bayescate.trees.features import MISSING_BIN

_RESOLUTIONS = np.array([2, 4, 8, 16, 32, 64])
# The pairs of ordered variables that pass a screen, and the index of their resolution.
_PAIR_COUNT, _PAIR_RESOLUTION_INDEX = 3, 1
_PAIR_SIDE = _RESOLUTIONS[_PAIR_RESOLUTION_INDEX] + 1
_CHUNK_SIZE = 16_384
# Effects are added until this many have a Bayes factor below 1.
_UNDETECTED_EFFECT_COUNT, _MAX_EFFECT_COUNT = 2, 12
# The prior's scales, in standard errors of the score's overall mean.
_SCALES = 2.0 ** np.arange(-1, 8)
# A cell's variance per row is shrunk towards the overall one, which counts as this many rows.
_PRIOR_ROW_COUNT = 5

Bins = Sequence[Int[np.ndarray, " rows"]]
"""Each variable's bin in each row."""

_Values = Float[np.ndarray, " rows"]
_CellValues = Float[np.ndarray, " cells"]


class Posterior(NamedTuple):
    """A regression's posterior mean and variance, as sums of a term for each variable's bin.

    Attributes
    ----------
    mean_terms, square_terms
        For each single effect, the terms of its mean and of its mean square.
    """

    intercept: float
    intercept_variance: float
    mean_terms: Float[np.ndarray, "effects bins"]
    square_terms: Float[np.ndarray, "effects bins"]


class _Pair(NamedTuple):
    """The indices of two variables, and for each the coarse cell of each bin."""

    indices: tuple[int, ...]
    cells: tuple[Int[np.ndarray, " bins"], ...]

    def cross_bins(self, bins: Bins) -> Int[np.ndarray, " rows"]:
        first, second = (cell[bins[k]] for k, cell in zip(self.indices, self.cells, strict=True))
        return first * _PAIR_SIDE + second


@dataclass(frozen=True, eq=False)
class Partitions:
    """Candidate partitions of the rows into cells, each of which merges one variable's bins.

    Attributes
    ----------
    bins, pairs
        The bins of the training rows, which end with a crossed variable for each of `pairs`.
    offsets
        The index of each variable's first bin among all variables' bins, and then their number.
    membership
        Whether each bin is in each cell.
    partition_index, log_prior
        Each cell's partition, and each partition's log prior probability.
    """

    bins: Bins
    pairs: Sequence[_Pair]
    offsets: Int[np.ndarray, " variables+1"]
    membership: sparse.csr_array
    partition_index: Int[np.ndarray, " cells"]
    log_prior: Float[np.ndarray, " partitions"]

    @classmethod
    def from_bins(
        cls, bins: Bins, widths: Sequence[int], is_ordered: Sequence[bool], residual: _Values
    ) -> "Partitions":
        """Cut an ordered variable at quantiles, at each resolution. Other bins are cells.

        Only the pairs that interact most in `residual` are kept, but all pairs share the prior.
        """
        counts = (np.bincount(values, minlength=k) for values, k in zip(bins, widths, strict=True))
        by_variable = list(map(_merge_bins, counts, is_ordered))
        ordered_indices = np.flatnonzero(is_ordered).tolist()
        coarse = {index: by_variable[index][_PAIR_RESOLUTION_INDEX] for index in ordered_indices}
        pairs = _screen_pairs(bins, coarse, residual)
        choice_counts = [len(bins)] * len(bins) + [math.comb(len(coarse), 2)] * len(pairs)
        by_variable += [np.arange(_PAIR_SIDE**2)[None]] * len(pairs)
        offsets = np.cumsum([0, *(candidates.shape[1] for candidates in by_variable)])
        bin_indices, cells, log_prior = [], [], []
        for offset, candidates, count in zip(offsets[:-1], by_variable, choice_counts, strict=True):
            bin_indices += [offset + np.arange(candidates.shape[1])] * len(candidates)
            cells += list(candidates)
            log_prior += [-np.log(len(candidates) * count)] * len(candidates)
        sizes = [each.max() + 1 for each in cells]
        starts = np.repeat(np.cumsum([0, *sizes[:-1]]), list(map(len, cells)))
        indices = np.concat(bin_indices), starts + np.concat(cells)
        membership = sparse.csr_array((np.ones(len(starts)), indices))
        partition_index = np.repeat(np.arange(len(sizes)), sizes)
        bins, log_prior = _append_pairs(bins, pairs), log_prior - logsumexp(log_prior)
        return cls(bins, pairs, offsets, membership, partition_index, log_prior)

    def fit_score(self, score: Score, design: Design) -> Posterior:
        """Fit the single effects in turn, each to the residuals of those before it."""
        numerator, denominator = (design.weight * part for part in score)
        intercept = numerator.sum() / denominator.sum()
        residual = numerator - intercept * denominator
        variance = np.sum(design.sum_by_cluster(residual) ** 2) / denominator.sum() ** 2
        if not variance:
            return Posterior(intercept, 0.0, *np.zeros((2, 1, self.offsets[-1])))
        weight = self._sum_by_cell(denominator)
        precision = weight / self._estimate_sum_variance(residual, design)
        effects: list[np.ndarray] = []
        undetected_count = 0
        while undetected_count < _UNDETECTED_EFFECT_COUNT and len(effects) < _MAX_EFFECT_COUNT:
            statistics = precision * self._sum_by_cell(residual), precision * weight
            terms, log_bayes_factor = self._fit_single_effect(*statistics, variance)
            residual = residual - denominator * self._sum_terms(terms[0], self.bins)
            effects.append(terms)
            undetected_count += log_bayes_factor < 0
        return Posterior(intercept, variance, *np.stack(effects, axis=1))

    def predict_moments(self, posterior: Posterior, bins: Bins) -> tuple[_Values, _Values]:
        """Compute the posterior mean and variance of the score's conditional mean in each row."""
        bins = _append_pairs(bins, self.pairs)
        means = np.array([self._sum_terms(terms, bins) for terms in posterior.mean_terms])
        squares = self._sum_terms(posterior.square_terms.sum(axis=0), bins)
        variance = posterior.intercept_variance + (squares - (means**2).sum(axis=0)).clip(0)
        return posterior.intercept + means.sum(axis=0), variance

    def _fit_single_effect(
        self, information: _CellValues, precision: _CellValues, unit_variance: float
    ) -> tuple[Float[np.ndarray, "2 bins"], float]:
        """Compute the terms of the mean and of the mean square, and the log Bayes factor."""
        prior_variance = unit_variance * _SCALES[:, None] ** 2
        variance = prior_variance / (1 + prior_variance * precision)
        mean = variance * information
        log_factors = (mean * information + np.log(variance / prior_variance)) / 2
        starts = np.searchsorted(self.partition_index, np.arange(len(self.log_prior)))
        log_posterior = np.add.reduceat(log_factors, starts, axis=1) + self.log_prior
        log_evidence = logsumexp(log_posterior)
        probability = np.exp(log_posterior - log_evidence)[:, self.partition_index]
        moments = (probability * np.array([mean, mean**2 + variance])).sum(axis=1)
        return moments @ self.membership.T, log_evidence - np.log(len(_SCALES))

    def _estimate_sum_variance(self, residual: _Values, design: Design) -> _CellValues:
        """Estimate the variance of each cell's sum of `residual`, which is positive."""
        count, squares = self._sum_by_cell(1.0 * (residual != 0)), self._sum_by_cell(residual**2)
        if design.cluster is not None:
            blocks = [
                sparse.csr_array((residual, (design.cluster, values)), (design.num_clusters, width))
                for values, width in zip(self.bins, np.diff(self.offsets), strict=True)
            ]
            # A cell of few clusters cannot show their correlation, so the rows' value is a minimum.
            squares = np.maximum(squares, ((sparse.hstack(blocks) @ self.membership) ** 2).sum(0))
        prior_squares = _PRIOR_ROW_COUNT * np.mean(residual[residual != 0] ** 2)
        return (squares + prior_squares) * count.clip(1) / (count + _PRIOR_ROW_COUNT)

    def _sum_by_cell(self, values: _Values) -> _CellValues:
        pairs = zip(self.bins, np.diff(self.offsets), strict=True)
        sums = [np.bincount(bins, values, width) for bins, width in pairs]
        return np.concat(sums) @ self.membership

    def _sum_terms(self, terms: Float[np.ndarray, " bins"], bins: Bins) -> _Values:
        pairs = zip(self.offsets, bins, strict=False)
        return sum((terms[offset:][values] for offset, values in pairs), np.zeros(len(bins[0])))


def _append_pairs(bins: Bins, pairs: Sequence[_Pair]) -> Bins:
    return [*bins, *(pair.cross_bins(bins) for pair in pairs)]


def _screen_pairs(
    bins: Bins, cells: Mapping[int, Int[np.ndarray, " bins"]], residual: _Values
) -> list[_Pair]:
    """Find the pairs of the variables in `cells` whose product covaries most with `residual`."""
    codes = [cell.astype(np.int8)[bins[index]] for index, cell in cells.items()]
    means, scales = np.array([(code.mean(), code.std() or 1) for code in codes]).T
    products = np.zeros((len(codes), len(codes)))
    for start in range(0, len(residual), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        columns = (np.column_stack([code[rows] for code in codes]) - means) / scales
        products += columns.T * residual[rows] @ columns
    candidates = np.triu_indices(len(codes), 1)
    best = np.argsort(-np.abs(products[candidates]))[:_PAIR_COUNT]
    indices = np.array(list(cells))[np.transpose(candidates)[best]]
    return [_Pair(tuple(pair), tuple(cells[k] for k in pair)) for pair in indices]


def _merge_bins(
    counts: Int[np.ndarray, " bins"], is_ordered: bool
) -> Int[np.ndarray, "partitions bins"]:
    """Return each bin's cell in each of a variable's partitions. Missing values are a cell."""
    if not is_ordered:
        return np.arange(len(counts))[None]
    is_observed = np.arange(len(counts)) != MISSING_BIN
    cells = np.ceil(_RESOLUTIONS[:, None] * compute_mid_ranks(counts * is_observed))
    return is_observed * cells.astype(int).clip(1)

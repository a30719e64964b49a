"""The best policy tree of depth two or less, by exhaustive search over binned covariates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int, UInt

from bayescate.data.columns import CategoricalColumn, OrderedColumn
from bayescate.data.schema import Schema
from bayescate.results.partition import Branch, RowIndices
from bayescate.trees.features import MISSING_BIN

MAX_EXACT_LEVELS = 10
_MAX_PREFIXES = 256
# Second covariates in each batch of pairs: enough to amortise NumPy's overhead, and fit the cache.
_PAIR_BATCH_SIZE = 4
# A split must gain more than rounding could, as a share of all the rewards' size.
_ROUNDING_TOLERANCE = 1e-12

_Sums = Float[np.ndarray, "statistics *cells"]


@dataclass(frozen=True, eq=False)
class PolicySearch:
    """Rewards are each arm's but the control's, whose own is zero. They include any weights."""

    schema: Schema
    bins: UInt[np.ndarray, "covariates rows"]
    rewards: Float[np.ndarray, "arms rows"]
    min_leaf: int

    def find_best_tree(self, depth: int) -> Branch | None:
        all_rows = np.arange(self.bins.shape[1])
        stump, value = self._find_best_stump(all_rows)
        if depth < 2:
            return stump if depth else None
        values = self._compute_root_values()
        if not values.max(initial=-np.inf) > value + self._tolerance:
            return stump
        index = int(np.searchsorted(self._starts, values.argmax(), side="right")) - 1
        root = Branch(index, self._left_sets[index][values.argmax() - self._starts[index]] > 0)
        sides = root.split_rows(self.bins, all_rows)
        left, right = (self._find_best_stump(side)[0] for side in sides)
        return replace(root, left=left, right=right)

    @cached_property
    def _statistics(self) -> Float[np.ndarray, "statistics rows"]:
        """A count, and then the rewards."""
        return np.vstack([np.ones(self.bins.shape[1]), self.rewards])

    @cached_property
    def _tolerance(self) -> float:
        return _ROUNDING_TOLERANCE * np.abs(self.rewards).sum()

    @cached_property
    def _indices(self) -> Int[np.ndarray, "covariates rows"]:
        """The bins in the type that `bincount` would otherwise convert them to in every call."""
        return self.bins.astype(np.intp)

    @cached_property
    def _left_sets(self) -> list[Float[np.ndarray, "splits bins"]]:
        """For each covariate, the bins that each of its splits sends left."""
        histograms = zip(self.schema.covariates, self._compute_histograms(slice(None)), strict=True)
        return [1.0 * _enumerate_left_sets(coding, sums) for coding, sums in histograms]

    @cached_property
    def _starts(self) -> Int[np.ndarray, " covariates+1"]:
        """Where each covariate's splits begin among those of all."""
        return np.cumsum([0, *map(len, self._left_sets)])

    def _compute_histograms(self, rows: RowIndices | slice) -> list[_Sums]:
        statistics = self._statistics[:, rows]
        return [
            np.array([np.bincount(bins[rows], values, coding.width) for values in statistics])
            for bins, coding in zip(self._indices, self.schema.covariates, strict=True)
        ]

    def _compute_left_sums(self, rows: RowIndices | slice) -> list[_Sums]:
        """For each covariate, the sums over these rows on the left of each of its splits."""
        histograms = zip(self._compute_histograms(rows), self._left_sets, strict=True)
        return [sums @ sets.T for sums, sets in histograms]

    def _compute_value(self, leaves: _Sums) -> Float[np.ndarray, "*cells"]:
        """Compute each leaf's reward under its best action; -inf if it is too small."""
        count, first, *others = leaves
        value = np.maximum(first, 0)
        for reward in others:
            np.maximum(value, reward, out=value)
        value[count < self.min_leaf] = -np.inf
        return value

    def _find_best_stump(self, rows: RowIndices) -> tuple[Branch | None, float]:
        total = self._statistics[:, rows].sum(axis=1, keepdims=True)
        best, value = None, self._compute_value(total).item()
        for index, left in enumerate(self._compute_left_sums(rows)):
            values = self._compute_value(left) + self._compute_value(total - left)
            if values.max(initial=-np.inf) > value + self._tolerance:
                best = Branch(index, self._left_sets[index][values.argmax()] > 0)
                value = values.max()
        return best, value

    def _compute_root_values(self) -> Float[np.ndarray, " splits"]:
        """For every split, the value of the best tree of depth two that starts with it.

        One table of sums for a pair of covariates gives the four quadrants of all pairs of their
        splits, and serves with either at the root.
        """
        sets, starts = self._left_sets, self._starts
        lefts = np.hstack(self._compute_left_sums(slice(None)))
        rights = self._statistics.sum(axis=1, keepdims=True) - lefts
        best_left, best_right = self._compute_value(lefts), self._compute_value(rights)
        for first in np.flatnonzero(np.diff(starts)).tolist():
            first_splits = slice(starts[first], starts[first + 1])
            for start in range(first, len(sets), _PAIR_BATCH_SIZE):
                seconds = range(start, min(start + _PAIR_BATCH_SIZE, len(sets)))
                second_splits = slice(starts[start], starts[seconds.stop])
                sums = sets[first] @ np.dstack(
                    [self._compute_joint_histogram(first, k) @ sets[k].T for k in seconds]
                )
                # A quadrant is named for the splits that send it left.
                both = self._compute_value(sums)
                only_first = self._compute_value(lefts[:, first_splits, None] - sums)
                sums = lefts[:, None, second_splits] - sums
                only_second = self._compute_value(sums)
                neither = self._compute_value(rights[:, first_splits, None] - sums)
                for best, stumps, axis in [
                    (best_left[first_splits], both + only_first, 1),
                    (best_right[first_splits], only_second + neither, 1),
                    (best_left[second_splits], both + only_second, 0),
                    (best_right[second_splits], only_first + neither, 0),
                ]:
                    np.maximum(best, stumps.max(axis=axis, initial=-np.inf), out=best)
        return best_left + best_right

    def _compute_joint_histogram(
        self, first: int, second: int
    ) -> Float[np.ndarray, "statistics bins bins"]:
        rows, columns = (self.schema.covariates[index].width for index in (first, second))
        cell = self._indices[first] * columns + self._indices[second]
        table = [np.bincount(cell, values, rows * columns) for values in self._statistics]
        return np.array(table).reshape(-1, rows, columns)


def _enumerate_left_sets(
    coding: OrderedColumn | CategoricalColumn, sums: Float[np.ndarray, "statistics bins"]
) -> Bool[np.ndarray, "splits bins"]:
    bins = np.arange(coding.width)
    if isinstance(coding, OrderedColumn):
        cuts = bins <= bins[1:-1, None]
        observed = bins != MISSING_BIN
        return np.vstack([cuts, cuts & observed, observed]) if coding.has_missing else cuts
    if coding.width <= MAX_EXACT_LEVELS:
        return np.arange(1, 2 ** (coding.width - 1))[:, None] >> bins & 1 == 1
    # Too many subsets to list: take the levels in order of each arm's mean reward.
    ranks = np.argsort(np.argsort(sums[1:] / sums[0].clip(1), kind="stable"))
    counts = np.unique(np.linspace(1, coding.width - 1, _MAX_PREFIXES).astype(int))
    return (ranks[:, None] < counts[:, None]).reshape(-1, coding.width)

"""Score tests of interactions between two or three covariates, in the main effects' residuals."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import chdtrc

from bayescate.models.causal_forest.basis import Table, Term, count_columns, multiply_columns
from bayescate.models.causal_forest.covariates import Covariate, WeightedEffects
from bayescate.models.causal_forest.steps import Step, find_steps, orthonormalize_columns

_MAX_COLUMNS = 320
# The numbers of leading covariates whose pairs enter untested, by family.
_UNTESTED_COUNTS = {"product": 5, "surface": 3}
# The numbers of covariates, and of significant pairs, whose products a third covariate multiplies.
_TRIPLE_COVARIATE_COUNT, _MAX_REFINED_PAIRS = 10, 4
# The largest Bonferroni-adjusted p-value of a pair that is searched for steps and finer terms.
_MAX_REFINED_P_VALUE = 0.01
# Few searches are made, so this chi-square statistic is below that of a main effect's step.
_MIN_STEP_GAIN = 12

_Block = Float[np.ndarray, "columns rows"]
_Pair = tuple[int, int]


class _Candidate(NamedTuple):
    """A group of columns. Its p-value is multiplied by the number of tests in its family."""

    adjusted_p_value: float
    statistic: float
    family: str
    indices: tuple[int, ...]


class InteractionTests(NamedTuple):
    """The tests on a sample of `rows`. `covariates` are in decreasing order of relevance."""

    covariates: Sequence[Covariate]
    rows: Int[np.ndarray, " rows"]
    residuals: WeightedEffects

    def find_significant_pairs(self) -> list[tuple[int, ...]]:
        tests = sorted(self._test_pairs("surface"), key=_get_priority)[:_MAX_REFINED_PAIRS]
        return [test.indices for test in tests if test.adjusted_p_value < _MAX_REFINED_P_VALUE]

    def find_conditional_steps(
        self, index: int, partner_index: int, values: Float[np.ndarray, " rows"]
    ) -> list[Step]:
        """Find new steps in `values` of the slope on the partner's most interacting function."""
        weight, score, design_effect = self.residuals
        block, partner = (self._evaluate_factor(k, "surface") for k in (index, partner_index))
        modifier = np.linalg.svd(block * score @ partner.T)[2][0] @ partner
        effects = weight * modifier**2, score * modifier, design_effect
        return find_steps(values, *effects, self.covariates[index].steps, _MIN_STEP_GAIN)

    def select_groups(
        self, significant_pairs: Sequence[tuple[int, ...]]
    ) -> tuple[list[tuple[str, Term]], list[str]]:
        """Return the groups that fit in `_MAX_COLUMNS`, and the other candidates' families."""
        candidates = self._test_pairs("product") + self._test_pairs("surface")
        candidates += self._test_triples(significant_pairs)
        candidates += [
            _Candidate(_MAX_REFINED_P_VALUE, 0.0, "fine surface", pair)
            for pair in significant_pairs
        ]
        groups, omitted_families, column_count = [], [], 0
        for p_value, _, family, indices in sorted(candidates, key=_get_priority):
            is_untested = max(indices) < _UNTESTED_COUNTS.get(family, 0)
            label = family if is_untested else f"other {family}"
            if is_untested or p_value < 1:
                term = self._build_term(family, indices)
                if not count_columns(term) or self._is_duplicate(family, indices):
                    continue
                if column_count + count_columns(term) <= _MAX_COLUMNS:
                    groups.append((label, term))
                    column_count += count_columns(term)
                    continue
            omitted_families.append(label)
        # A small group comes first, so that a larger one does not start by absorbing it.
        return sorted(groups, key=lambda group: count_columns(group[1])), omitted_families

    def _build_term(self, family: str, indices: Sequence[int]) -> Term:
        return tuple((index, self._get_factor(index, family)) for index in indices)

    def _is_duplicate(self, family: str, indices: Sequence[int]) -> bool:
        """Whether the next coarser family has the same columns, as it does for two categories."""
        coarser = {"surface": "product", "fine surface": "surface"}.get(family)
        return coarser is not None and all(
            self._get_factor(k, family).shape == self._get_factor(k, coarser).shape for k in indices
        )

    def _get_factor(self, index: int, family: str) -> Table:
        level = {"surface": 1, "fine surface": 2}.get(family, 0)
        return self.covariates[index].tables.factors[level]

    def _evaluate_factor(self, index: int, family: str) -> _Block:
        """Evaluate an orthonormal basis, so that a test has equal power for every column."""
        table, bins = self._get_factor(index, family).T, self.covariates[index].bins[self.rows]
        weight = np.bincount(bins, self.residuals.weight, table.shape[1])
        return orthonormalize_columns(table, weight / weight.sum()).take(bins, axis=1)

    def _test_pairs(self, family: str) -> list[_Candidate]:
        blocks = [self._evaluate_factor(index, family) for index in range(len(self.covariates))]
        statistics, p_values = _test_products(blocks, blocks, self.residuals)
        pairs = list(itertools.combinations(range(len(blocks)), 2))
        return [_Candidate(len(pairs) * p_values[k], statistics[k], family, k) for k in pairs]

    def _test_triples(self, significant_pairs: Sequence[tuple[int, ...]]) -> list[_Candidate]:
        blocks = [self._evaluate_factor(index, "triple") for index in range(len(self.covariates))]
        single_columns = [index for index, block in enumerate(blocks) if len(block) == 1]
        pairs = [
            *significant_pairs,
            *itertools.combinations(single_columns[:_TRIPLE_COVARIATE_COUNT], 2),
        ]
        # A triple is tested once, whichever of its pairs is extended.
        cells = {
            tuple(sorted({*pair, index})): (pair_index, index)
            for pair_index, pair in enumerate(pairs)
            for index in range(len(blocks))
            if index not in pair
        }
        if not cells:
            return []
        products = [multiply_columns(*(blocks[index] for index in pair)) for pair in pairs]
        statistics, p_values = _test_products(products, blocks, self.residuals)
        return [
            _Candidate(len(cells) * p_values[cell], statistics[cell], "triple", indices)
            for indices, cell in cells.items()
        ]


def _get_priority(candidate: _Candidate) -> tuple[float, float]:
    """The statistic orders the p-values that underflow."""
    return candidate.adjusted_p_value, -candidate.statistic


def _test_products(
    first: Sequence[_Block], second: Sequence[_Block], residuals: WeightedEffects
) -> tuple[Float[np.ndarray, "first second"], Float[np.ndarray, "first second"]]:
    """Compute the statistic and the p-value for the products of each two blocks' columns.

    The products are treated as uncorrelated, which holds for independent covariates.
    """
    left, right = (np.concat(blocks, dtype=np.float32) for blocks in (first, second))
    score = np.float32(residuals.score / (residuals.score.std() or 1))
    left *= score
    # Sandwich variances, since a few rows with large residuals would pass many pooled tests.
    sums, variances = left @ right.T, residuals.design_effect * (left**2 @ (right**2).T)
    left_owner, right_owner = (
        np.repeat(np.eye(len(blocks)), list(map(len, blocks)), axis=1) for blocks in (first, second)
    )
    # Weighting by the variance keeps a cell of few rows from dominating.
    statistic, mean, half_variance = (
        left_owner @ terms @ right_owner.T for terms in (sums**2, variances, variances**2)
    )
    unit = np.where(mean > 0, half_variance, np.inf) / np.where(mean > 0, mean, 1)
    return statistic / unit, chdtrc((mean / unit).clip(1), statistic / unit)

"""Covariates as standardised regression columns, with polynomial and interaction terms."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri

from bayescate.data.binning import choose_edges_from_counts, compute_mid_ranks
from bayescate.data.columns import (
    CategoricalColumn,
    ColumnCoding,
    ColumnSource,
    OrderedColumn,
    get_categorical_names,
    iterate_coded_columns,
)
from bayescate.data.schema import Schema
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import MISSING_BIN

_MAX_EXTENDED_COLUMNS, _MAX_CELLS = 400, 13_000_000
_MAX_LINEAR_CELLS = 500_000_000
_MIN_LEVEL_COUNT = 3
_MAX_LEVELS_IN_PRODUCTS = 6
_MAX_DEGREE = 5
_MAX_EDGES = 1022
# The score (0 for the normal score, 1 for the rank) and the degree of a numeric covariate's terms.
# The first is the base term, and the second is the factor of its products.
_TERMS = ((1, 1), (0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (1, 4), (1, 5))
# Higher-degree terms get larger penalty factors.
_LOADINGS = {1: 1.0, 2: 1.15, 3: 1.3, 4: 1.5, 5: 1.7}
_PRODUCT_LOADING = 1.4

_TermMatrix = Float[np.ndarray, "terms rows"]


def standardise_indicators(indicators: np.ndarray, frequency: np.ndarray | float) -> np.ndarray:
    return (indicators - frequency) / np.sqrt(frequency * (1 - frequency))


def _build_vandermonde(
    values: Float[np.ndarray, " rows"], degree: int
) -> Float[np.ndarray, "powers rows"]:
    """Build a Vandermonde matrix, several times faster than NumPy's functions."""
    powers = np.empty((degree + 1, len(values)))
    powers[0] = 1
    for power in range(degree):
        np.multiply(powers[power], values, out=powers[power + 1])
    return powers


def _get_column_budget(row_count: int) -> int:
    return min(_MAX_EXTENDED_COLUMNS, _MAX_CELLS // row_count)


def get_max_indicator_count(codings: Sequence[ColumnCoding], row_count: int) -> int:
    """Return the number of a categorical covariate's levels that can have an indicator."""
    categorical_count = max(len(get_categorical_names(codings)), 1)
    return max(_MAX_LEVELS_IN_PRODUCTS, _get_column_budget(row_count) // categorical_count)


@store_as("dictionary_ranks")
@dataclass(frozen=True, eq=False)
class RankTerms:
    """A numeric covariate's terms. They depend only on its ranks, so not on its scale or skewness.

    Attributes
    ----------
    coding
        Has finer bins than the trees use.
    scores
        By bin, the standardised normal score, and the standardised rank among the distinct values.
        The first is linear in a normal covariate, and the second in a uniform one or a count.
    polynomials
        The coefficients of orthogonal polynomials in each score, by power and then by degree from
        1. Those in the normal score fit the tails, and those in the rank fit the centre.
    """

    coding: OrderedColumn
    scores: Float[np.ndarray, "2 bins"]
    polynomials: Float[np.ndarray, "2 powers degrees"]
    missing_fraction: float
    terms: tuple[tuple[int, int], ...] = _TERMS

    @classmethod
    def from_values(cls, coding: OrderedColumn, numbers: Float[np.ndarray, " rows"]) -> "RankTerms":
        distinct, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        missing_fraction = 1 - counts.sum() / len(numbers)
        coding = replace(coding, edges=choose_edges_from_counts(distinct, counts, _MAX_EDGES))
        if len(distinct) < 2:
            return cls(coding, np.zeros((2, coding.width)), np.zeros((2, 1, 0)), missing_fraction)
        starts = np.append(0, distinct.searchsorted(coding.edges, "right"))
        shares = np.add.reduceat(counts, starts) / counts.sum()
        normal_scores = ndtri(compute_mid_ranks(shares))
        scores = np.array([normal_scores, starts + np.append(starts[1:], len(distinct))])
        scores -= (scores @ shares)[:, None]
        scores /= np.sqrt(scores**2 @ shares)[:, None]
        degree = min(_MAX_DEGREE, len(coding.edges))
        powers = np.array([_build_vandermonde(score, degree) for score in scores]) * np.sqrt(shares)
        polynomials = np.linalg.inv(np.linalg.qr(powers.mT, mode="r"))[..., 1:]
        # Bin 0 is for missing values.
        return cls(coding, np.pad(scores, [(0, 0), (1, 0)]), polynomials, missing_fraction)

    @property
    def num_base_terms(self) -> int:
        return self.num_factors + (0 < self.missing_fraction < 1)

    @property
    def num_factors(self) -> int:
        return min(self.polynomials.shape[-1], 1)

    def list_degrees(self, max_degree: int) -> list[int]:
        return [degree for _, degree in self._list_terms(max_degree)[1:]]

    def _list_terms(self, max_degree: int) -> list[tuple[int, int]]:
        """List each term's score index and degree, starting with the base term."""
        degree_count = self.polynomials.shape[-1]
        if degree_count < 2 or not max_degree:
            return [self.terms[0]] * self.num_factors
        return [term for term in self.terms if term[1] <= min(max_degree, degree_count)]

    def compute_terms(
        self, numbers: Float[np.ndarray, " rows"], degree: int
    ) -> tuple[_TermMatrix, _TermMatrix, _TermMatrix]:
        """Compute the base terms, the interaction factors, and the derived terms up to `degree`."""
        powers = [_build_vandermonde(score, self.polynomials.shape[-1]) for score in self.scores]
        rows = [self.polynomials[k, :, d - 1] @ powers[k] for k, d in self._list_terms(degree)]
        table = np.reshape(rows, (-1, self.coding.width))
        table[:, MISSING_BIN] = 0
        base, derived = np.split(table.take(self.coding.assign_bins(numbers), axis=1), [1])
        factors = derived[:1] if len(derived) else base
        if 0 < self.missing_fraction < 1:
            indicator = standardise_indicators(np.isnan(numbers), self.missing_fraction)
            base = np.vstack([base, indicator])
        return base, factors, derived


@store_as("dictionary_labels", frequencies="shares")
@dataclass(frozen=True, eq=False)
class CategoricalTerms:
    """A categorical covariate's terms: standardised indicators of its most frequent levels."""

    coding: CategoricalColumn
    levels: Int[np.ndarray, " levels"]
    frequencies: Float[np.ndarray, " levels"]
    has_interactions: bool

    @classmethod
    def from_codes(
        cls, coding: CategoricalColumn, codes: Int[np.ndarray, " rows"], max_levels: int
    ) -> "CategoricalTerms":
        counts = np.bincount(codes)
        levels = np.argsort(-counts, kind="stable")[: 1 if len(counts) == 2 else max_levels]
        levels = levels[(counts[levels] >= _MIN_LEVEL_COUNT) & (counts[levels] < len(codes))]
        return cls(
            coding, levels, counts[levels] / len(codes), coding.width <= _MAX_LEVELS_IN_PRODUCTS
        )

    @property
    def num_base_terms(self) -> int:
        return len(self.levels)

    @property
    def num_factors(self) -> int:
        return len(self.levels) if self.has_interactions else 0

    def list_degrees(self, max_degree: int) -> list[int]:
        return []

    def compute_terms(
        self, codes: Int[np.ndarray, " rows"], degree: int
    ) -> tuple[_TermMatrix, _TermMatrix, _TermMatrix]:
        indicators = codes == self.levels[:, None]
        base_terms = standardise_indicators(indicators, self.frequencies[:, None])
        return base_terms, base_terms[: self.num_factors], base_terms[:0]


@store_as("dictionary")
@dataclass(frozen=True, eq=False)
class Dictionary:
    """Each covariate's base terms and, within a column budget, polynomials and interactions.

    The tree component can still fit the omitted terms.
    """

    covariates: tuple[RankTerms | CategoricalTerms, ...]
    degree: int = 1
    has_products: bool = False

    @classmethod
    def from_schema(cls, schema: Schema, frame: ColumnSource) -> "Dictionary":
        max_levels = get_max_indicator_count(schema.covariates, len(frame))
        columns = iterate_coded_columns(schema.covariates, frame)
        dictionary = cls(
            tuple(
                RankTerms.from_values(coding, values)
                if isinstance(coding, OrderedColumn)
                else CategoricalTerms.from_codes(coding, values, max_levels)
                for coding, values in zip(schema.covariates, columns, strict=True)
            )
        )
        if dictionary.num_columns * len(frame) > _MAX_LINEAR_CELLS:
            return replace(dictionary, degree=0)
        budget = _get_column_budget(len(frame))
        for extension in (
            {"degree": 2},
            {"degree": 3},
            {"has_products": True},
            {"degree": _MAX_DEGREE},
        ):
            extended = replace(dictionary, **extension)
            dictionary = extended if extended.num_columns <= budget else dictionary
        return dictionary

    @property
    def num_columns(self) -> int:
        counts = (
            each.num_base_terms + len(each.list_degrees(self.degree)) for each in self.covariates
        )
        return sum(counts) + self._num_products

    @property
    def loadings(self) -> Float[np.ndarray, " columns"]:
        """Each column's penalty factor."""
        degrees = [1] * sum(covariate.num_base_terms for covariate in self.covariates)
        degrees += [degree for each in self.covariates for degree in each.list_degrees(self.degree)]
        return np.array([_LOADINGS[k] for k in degrees] + [_PRODUCT_LOADING] * self._num_products)

    @property
    def parents(self) -> Int[np.ndarray, "2 columns"]:
        """For each column, the indices of the base columns that it is derived from."""
        offsets = np.cumsum([0, *(covariate.num_base_terms for covariate in self.covariates)])
        starts = list(zip(offsets, self.covariates, strict=False))
        pairs = [(index, index) for index in range(offsets[-1])]
        pairs += [(start, start) for start, each in starts for _ in each.list_degrees(self.degree)]
        if self.has_products:
            factors = [range(start, start + covariate.num_factors) for start, covariate in starts]
            for factor_pair in itertools.combinations(factors, 2):
                pairs += itertools.product(*factor_pair)
        return np.array(pairs, np.int32).reshape(-1, 2).T

    def encode(self, frame: ColumnSource) -> Float[np.ndarray, "rows columns"]:
        columns = iterate_coded_columns([covariate.coding for covariate in self.covariates], frame)
        terms = [
            c.compute_terms(v, self.degree) for c, v in zip(self.covariates, columns, strict=True)
        ]
        blocks = [base for base, _, _ in terms] + [polynomials for _, _, polynomials in terms]
        pairs = itertools.combinations([factors for _, factors, _ in terms] * self.has_products, 2)
        # Generating the interaction blocks lazily bounds the peak memory.
        products = ((a[:, None] * b).reshape(-1, len(frame)) for a, b in pairs)
        values, start = np.empty((self.num_columns, len(frame))), 0
        for block in itertools.chain(blocks, products):
            values[start : start + len(block)] = block
            start += len(block)
        return values.T

    @property
    def _num_products(self) -> int:
        counts = [covariate.num_factors for covariate in self.covariates if self.has_products]
        return (sum(counts) ** 2 - sum(count**2 for count in counts)) // 2

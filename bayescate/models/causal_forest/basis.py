"""The basis functions of a causal forest's bias correction. They depend only on ranks."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri

from bayescate.data.binning import compute_mid_ranks
from bayescate.data.columns import (
    ColumnCoding,
    ColumnSource,
    OrderedColumn,
    iterate_coded_columns,
)
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import MISSING_BIN

_MAX_DEGREE, _SURFACE_DEGREE, _FINE_SURFACE_DEGREE = 8, 3, 6
_MAX_LEVELS, _MAX_PRODUCT_LEVELS = 128, 12

Table = Float[np.ndarray, "bins columns"]
Term = tuple[tuple[int, Table], ...]


@store_as("effect_basis")
@dataclass(frozen=True, eq=False)
class EffectBasis:
    """A constant, and groups of columns that are functions of one, two or three covariates.

    Attributes
    ----------
    terms
        Each group's factors, as an index of `codings` and a table of values by bin. The group's
        columns are all the products of one column from each factor.
    """

    codings: tuple[ColumnCoding, ...]
    terms: tuple[Term, ...]

    @property
    def slices(self) -> list[slice]:
        sizes = map(count_columns, self.terms)
        return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([1, *sizes]))))

    def rank_covariates(
        self, column_signal: Float[np.ndarray, " columns"]
    ) -> Int[np.ndarray, " covariates"]:
        """Order the indices of `codings` by the total `column_signal` of their columns."""
        relevance = np.zeros(len(self.codings))
        for term, columns in zip(self.terms, self.slices, strict=True):
            relevance[[index for index, _ in term]] += column_signal[columns].sum()
        return np.argsort(-relevance, kind="stable")

    def assign_bins(self, frame: ColumnSource) -> Int[np.ndarray, "covariates rows"]:
        columns = iterate_coded_columns(self.codings, frame)
        bins = list(map(bin_values, self.codings, columns))
        return np.array(bins, np.int16).reshape(-1, len(frame))

    def evaluate(
        self, bins: Int[np.ndarray, "covariates rows"]
    ) -> Float[np.ndarray, "rows columns"]:
        """Compute the columns, in column-major order, in which each group is contiguous."""
        blocks = [np.ones((1, bins.shape[1]))]
        for term in self.terms:
            factors = (table.T.take(bins[index], axis=1) for index, table in term)
            blocks.append(functools.reduce(multiply_columns, factors))
        return np.vstack(blocks).T


class CovariateTables(NamedTuple):
    """A covariate's main effects, each with its family, and its factors for interactions.

    The factors are those of a product, a surface and a fine surface.
    """

    main_effects: list[tuple[str, Table]]
    factors: tuple[Table, Table, Table]


def multiply_columns(
    first: Float[np.ndarray, "first rows"], second: Float[np.ndarray, "second rows"]
) -> Float[np.ndarray, "first*second rows"]:
    return (first[:, None] * second).reshape(-1, first.shape[1])


def count_columns(term: Term) -> int:
    return math.prod(table.shape[1] for _, table in term)


def bin_values(coding: ColumnCoding, values: np.ndarray) -> Int[np.ndarray, " rows"]:
    bins = coding.assign_bins(values) if isinstance(coding, OrderedColumn) else values
    return bins.astype(np.int16)


def tabulate_ranks(
    coding: OrderedColumn,
    counts: Int[np.ndarray, " bins"],
    weight: Float[np.ndarray, " bins"],
    steps: Sequence[Float[np.ndarray, " quantiles"]],
) -> CovariateTables:
    """Ranks suit a bounded covariate, and their normal scores one with tails, so use both."""
    is_observed = np.arange(coding.width) != MISSING_BIN
    # An empty bin at either end gets the most extreme rank of a row.
    rank = compute_mid_ranks(counts * is_observed).clip(0.5 / counts.sum(), 1 - 0.5 / counts.sum())
    degree = min(_MAX_DEGREE, len(coding.edges))
    polynomials = np.polynomial.legendre.legvander(2 * rank - 1, degree)[:, 1:]
    normal_powers = ndtri(rank)[:, None] ** np.arange(1, min(degree, 2) + 1)
    lower_edges = np.concatenate([[-np.inf, -np.inf], coding.edges])
    jumps = np.array([(lower_edges[:, None] >= step).mean(axis=1) for step in steps])

    def standardize_observed(table: Table) -> Table:
        return _standardize(table, weight * is_observed) * is_observed[:, None]

    polynomials, normal_powers = map(standardize_observed, (polynomials, normal_powers))
    jump_table = standardize_observed(jumps.reshape(-1, coding.width).T)
    missing = _standardize(1.0 * ~is_observed[:, None], weight)[:, : int(counts[MISSING_BIN] > 0)]
    # A prior variance that falls with the degree favours smooth functions.
    polynomials /= np.arange(1, degree + 1)
    main_effects = [
        *(("step", column[:, None]) for column in jump_table.T),
        ("linear", np.hstack([polynomials[:, :1], normal_powers[:, :1]])),
        ("curve", np.hstack([polynomials[:, 1:], normal_powers[:, 1:] / 2])),
        ("linear", missing),
    ]
    # A cubic spans every function of a covariate with few values.
    tails = normal_powers / [1, 2] if degree > _SURFACE_DEGREE else normal_powers[:, :0]
    factors = (
        np.hstack([jump_table if steps else normal_powers[:, :1], missing]),
        np.hstack([polynomials[:, :_SURFACE_DEGREE], jump_table, missing]),
        np.hstack([polynomials[:, :_FINE_SURFACE_DEGREE], tails, jump_table, missing]),
    )
    return CovariateTables([group for group in main_effects if group[1].any()], factors)


def tabulate_levels(
    weight: Float[np.ndarray, " bins"],
) -> CovariateTables:
    """Indicate the levels with the most weight. Tied levels are treated alike."""
    descending = np.append(np.sort(weight)[::-1], np.zeros(_MAX_LEVELS))

    def indicate_levels(max_count: int) -> Table:
        levels = np.flatnonzero(weight > descending[max_count] * (1 + 1e-9))
        indicators = np.arange(len(weight))[:, None] == levels
        return indicators - np.average(indicators, axis=0, weights=weight)

    factor = indicate_levels(_MAX_PRODUCT_LEVELS)
    levels = indicate_levels(_MAX_LEVELS)
    return CovariateTables([("levels", levels)] if levels.size else [], (factor, factor, factor))


def _standardize(table: Table, weight: Float[np.ndarray, " bins"]) -> Table:
    share = weight / (weight.sum() or 1)
    centred = table - share @ table
    scale = np.sqrt(share @ centred**2)
    return centred / np.where(scale > 1e-9, scale, np.inf)

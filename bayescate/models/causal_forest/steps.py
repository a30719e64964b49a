"""Discontinuities and steep transitions of the effect in one covariate.

A discontinuity is located at the resolution of the data. A transition is logistic in the rank.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from bayescate.data.binning import compute_mid_ranks

_MAX_STEPS = 4
# The degree of the polynomial in the rank that a step must improve on.
_TREND_DEGREE = 3
# A chi-square statistic that noise rarely exceeds, even at its best cut.
_MIN_GAIN = 18
_MIN_ROWS = 10
_QUANTILES = (np.arange(32) + 0.5) / 32
# The ranks at which transitions are evaluated and centred. The trend spans any wider scale.
_RANK_GRID = (np.arange(128) + 0.5) / 128
_TRANSITION_SCALES = np.geomspace(0.005, 0.08, 9)

Step = Float[np.ndarray, " quantiles"]
"""The values at which a step's posterior mean rises by equal increments, between data values."""

_Values = Float[np.ndarray, " rows"]
_Distinct = Float[np.ndarray, " values"]


def find_steps(
    values: _Values,
    weight: _Values,
    score: _Values,
    design_effect: float,
    known_steps: Sequence[Step] = (),
    min_gain: float = _MIN_GAIN,
) -> list[Step]:
    """Add steps to a polynomial trend and the `known_steps`, while their gain exceeds `min_gain`.

    `weight`, `score` and `design_effect` are as in `WeightedEffects`.
    """
    is_used = ~np.isnan(values) & (weight > 0)
    distinct, inverse, counts = np.unique(values[is_used], return_inverse=True, return_counts=True)
    if len(distinct) <= _TREND_DEGREE + 1:
        return []
    row_weight, row_score = weight[is_used], score[is_used]
    weight, score = np.bincount(inverse, row_weight), np.bincount(inverse, row_score)
    ends = np.cumsum(counts)
    is_allowed = np.minimum(ends, ends[-1] - ends)[:-1] >= _MIN_ROWS
    rank = compute_mid_ranks(counts)
    design = np.polynomial.legendre.legvander(2 * rank - 1, _TREND_DEGREE).T
    design = np.vstack([design, *(step.searchsorted(distinct) for step in known_steps)])
    # Between neighbouring floats the midpoint can round up, which would put both on one side.
    edges = np.minimum(distinct[:-1] + np.diff(distinct) / 2, np.nextafter(distinct[1:], -np.inf))
    steps = []
    for _ in range(_MAX_STEPS - len(known_steps)):
        trend = orthonormalize_columns(design, weight)
        trend_fit = trend @ score @ trend
        residual = score - weight * trend_fit
        left_sums = (np.cumsum(terms, axis=-1) for terms in (residual, weight, weight * trend))
        gain = _compute_gains(*left_sums)[:-1] * is_allowed
        jump = 1.0 * (np.arange(len(distinct)) > gain.argmax())
        jump -= trend @ (weight * jump) @ trend
        fitted = trend_fit + jump * gain.max() / (jump @ residual or np.inf)
        row_residual = row_score - row_weight * fitted[inverse]
        # The effect's variation with the other covariates counts as noise here.
        dispersion = design_effect * (row_residual @ row_residual) / weight.sum()
        if gain.max() <= min_gain * dispersion:
            break
        profile = _compute_posterior_mean(gain, rank, trend, weight, residual, dispersion)
        steps.append(edges[profile.searchsorted(_QUANTILES * profile[-1])])
        design = np.vstack([design, steps[-1].searchsorted(distinct) / len(_QUANTILES)])
    return steps


def orthonormalize_columns(
    design: Float[np.ndarray, "columns values"], weight: Float[np.ndarray, " values"]
) -> Float[np.ndarray, "rank values"]:
    eigenvalues, vectors = np.linalg.eigh((design * weight) @ design.T)
    is_kept = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
    return (vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T @ design


def _compute_posterior_mean(
    jump_gain: Float[np.ndarray, " gaps"],
    rank: _Distinct,
    trend: Float[np.ndarray, "rank values"],
    weight: _Distinct,
    residual: _Distinct,
    dispersion: float,
) -> Float[np.ndarray, " gaps"]:
    """Average the jumps and the transitions, with equal prior mass, up to a constant factor."""
    transitions, cell = _tabulate_transitions(), (rank * len(_RANK_GRID)).astype(int)

    def sum_by_cell(values: _Distinct) -> Float[np.ndarray, " cells"]:
        return np.bincount(cell, values, len(_RANK_GRID))

    squares = transitions**2 @ sum_by_cell(weight)
    projections = np.array([sum_by_cell(weight * column) for column in trend]) @ transitions.T
    gain = _compute_gains(transitions @ sum_by_cell(residual), squares, projections)
    max_gain, temperature = max(gain.max(), jump_gain.max()), max(2 * dispersion, 1e-30)
    jump_mass, mass = (np.exp((g - max_gain) / temperature) / len(g) for g in (jump_gain, gain))
    transition = np.interp(rank, _RANK_GRID, mass @ transitions)
    return np.cumsum(jump_mass) + transition[1:] - transition[0]


@functools.cache
def _tabulate_transitions() -> Float[np.ndarray, "transitions cells"]:
    distance = _RANK_GRID - _RANK_GRID[:, None]
    return np.concat([expit(distance / scale) for scale in _TRANSITION_SCALES])


def _compute_gains(
    products: Float[np.ndarray, " candidates"],
    squares: Float[np.ndarray, " candidates"],
    projections: Float[np.ndarray, "rank candidates"],
) -> Float[np.ndarray, " candidates"]:
    """Compute the decrease in the weighted squared error from adding each candidate column.

    The arguments are its weighted products with the residual, itself and the orthonormal trend.
    """
    norm = squares - np.vecdot(projections, projections, axis=0)
    return products**2 / np.where(norm > 1e-8 * squares, norm, np.inf)

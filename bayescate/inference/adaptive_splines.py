"""A quick regression with interactions, in NumPy, whose residuals show the noise before a fit.

It is the forward pass of multivariate adaptive regression splines (Friedman, 1991) on bin indices.
"""

import itertools

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

_MAX_ROUNDS, _MAX_FEATURES, _MAX_PARENTS, _CANDIDATE_COUNT = 16, 24, 12, 48
_KNOT_COUNT, _ROWS_PER_TERM = 12, 8
# So that no combination of terms can fit an outlier, and hide it.
_MAX_LEVERAGE = 0.5
# Times log(rows): the chi-square that a term must exceed, as the best of many candidates.
_PENALTY = 2.5

_Rows = Float[np.ndarray, " rows"]
_Terms = Float[np.ndarray, "terms rows"]


def fit_adaptive_splines(
    bins: Int[np.ndarray, "features rows"], ordered_count: int, target: _Rows, parents: _Terms
) -> tuple[_Rows, _Rows]:
    """Return the residuals and the leverages of a regression that starts from the `parents`.

    Each further term is an earlier one times a step, a hinge or an indicator of one feature.
    """
    left, singular, _ = np.linalg.svd(parents.T, full_matrices=False)
    basis = left[:, singular > 1e-8 * singular[0]].T
    residual = target - (basis @ target) @ basis
    is_ordered, kept_count = np.arange(len(bins)) < ordered_count, len(parents)
    width = int(bins.max(initial=0)) + 1
    shapes = _tabulate_shapes(width)
    if len(bins) > _MAX_FEATURES:
        scores = _score_terms(shapes, bins, is_ordered, parents, residual).max(axis=(0, 2))
        kept_features = np.argsort(-scores)[:_MAX_FEATURES]
        bins, is_ordered = bins[kept_features], is_ordered[kept_features]

    has_tried_products = False
    for _ in range(_MAX_ROUNDS if len(bins) else 0):
        scores = _score_terms(shapes, bins, is_ordered, parents, residual)
        # The best shape of each of the four kinds, for each feature and parent.
        bounds = np.cumsum([0, width, width, _KNOT_COUNT, _KNOT_COUNT])
        best = np.stack([a + scores[a:b].argmax(axis=0) for a, b in itertools.pairwise(bounds)])
        order = np.argsort(-np.take_along_axis(scores, best, 0), axis=None)[:_CANDIDATE_COUNT]
        _, feature, parent = index = np.unravel_index(order, best.shape)
        candidates = shapes[best[index][:, None], bins[feature]] * parents[parent]
        chosen, basis, residual = _select_terms(candidates, basis, residual)
        if not chosen and has_tried_products:
            break
        if not chosen:
            # An interaction without main effects has no earlier term as its parent.
            centred = (bins - bins.mean(axis=1, keepdims=True))[is_ordered] / width
            parents, has_tried_products = np.vstack([parents, centred * parents[0]]), True
            continue
        retained_parents = parents[kept_count:][: _MAX_PARENTS // 2]
        parents = np.vstack(
            [parents[:kept_count], retained_parents, candidates[chosen[: _MAX_PARENTS // 2]]]
        )
    return residual, np.sum(basis**2, axis=0)


def _tabulate_shapes(width: int) -> Float[np.ndarray, "shapes width"]:
    """Return each bin's value under the indicators, the steps, and the hinges in each direction."""
    offset = np.linspace(0, 1, width) - np.linspace(0, 1, _KNOT_COUNT, endpoint=False)[:, None]
    rising = offset.clip(0)
    return np.vstack([np.eye(width), np.tri(width), rising, rising[:, ::-1]]).astype(np.float32)


def _score_terms(
    shapes: Float[np.ndarray, "shapes width"],
    bins: Int[np.ndarray, "features rows"],
    is_ordered: Bool[np.ndarray, " features"],
    parents: _Terms,
    residual: _Rows,
) -> Float[np.ndarray, "shapes features parents"]:
    """Return the squares that each product explains, given only its parent."""
    (feature_count, row_count), width = bins.shape, shapes.shape[1]
    cells = (bins.T.astype(int) * feature_count + np.arange(feature_count)).ravel()
    entries = np.ones(len(cells), np.float32), cells, np.arange(row_count + 1) * feature_count
    one_hot = sparse.csc_array(entries, (width * feature_count, row_count))
    products, weights = (
        (one_hot @ np.float32(values.T)).reshape(width, -1)
        for values in (parents * residual, parents**2)
    )
    total = weights.sum(axis=0) + 1e-20
    squares = shapes**2 @ weights - (shapes @ weights) ** 2 / total
    scores = (shapes @ products) ** 2 / (squares.clip(0) + 1e-5 * total)
    scores = scores.reshape(len(shapes), feature_count, -1)
    scores[width:, ~is_ordered] = 0
    return scores


def _select_terms(
    candidates: _Terms, basis: _Terms, residual: _Rows
) -> tuple[list[int], _Terms, _Rows]:
    """Add candidates to the orthonormal `basis`, by forward selection."""
    row_count, chosen = len(residual), list[int]()
    leverage = np.sum(basis**2, axis=0)
    max_leverage = np.maximum(_MAX_LEVERAGE, leverage + 0.01)
    min_squares = 1e-9 * np.sum(candidates**2, axis=1) + 1e-30
    candidates = candidates - (candidates @ basis.T) @ basis
    while _ROWS_PER_TERM * len(basis) < row_count:
        squares = np.einsum("cr,cr->c", candidates, candidates)
        gains = (squares > min_squares) * (candidates @ residual) ** 2 / (squares + min_squares)
        best = int(np.argmax(gains))
        if gains[best] * row_count <= _PENALTY * np.log(row_count) * (residual @ residual + 1e-12):
            break
        direction = candidates[best] / np.sqrt(squares[best])
        if np.any(leverage + direction**2 > max_leverage):
            candidates[best] = 0
            continue
        leverage += direction**2
        candidates -= np.outer(candidates @ direction, direction)
        residual = residual - (direction @ residual) * direction
        chosen.append(best)
        basis = np.vstack([basis, direction])
    return chosen, basis, residual

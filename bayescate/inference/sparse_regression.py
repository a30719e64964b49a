"""Stepwise search for the posterior mode of a spike-and-slab regression, in NumPy."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

SLAB_VARIANCE = 0.25
"""The prior variance of an included coefficient, if its column and the target have unit scale."""

_MAX_STEPS, _ROWS_PER_TERM, _MIN_NOISE_VARIANCE = 80, 8, 1e-6
# The spike's variance is estimated less half its standard error, from terms that are not collinear.
_SPIKE_SQUARED_Z, _MIN_FREE_SHARE = 0.25, 1e-3

_PerTerm = Float[np.ndarray, " terms"]


class SparseFit(NamedTuple):
    """The selected model.

    Attributes
    ----------
    precision
        The information about each standardised coefficient, given the other selected terms.
    prior_variance
        The variance of the normal prior that shrinks that coefficient as the spike and slab does.
    """

    is_active: Bool[np.ndarray, " terms"]
    coefficients: _PerTerm
    precision: _PerTerm
    prior_variance: _PerTerm


def select_terms(
    terms: Float[np.ndarray, "terms rows"],
    target: Float[np.ndarray, " rows"],
    family: Int[np.ndarray, " terms"],
    is_active: Bool[np.ndarray, " terms"],
    residual: Float[np.ndarray, " rows"],
) -> SparseFit:
    """Add or remove one term at a time, starting from `is_active`.

    Parameters
    ----------
    family
        Terms of one family share an unknown inclusion probability. Those of family 0 are always in.
    residual
        An earlier fit's residuals. They give sandwich variances, so outliers select no term.
    """
    row_count, squared_terms = len(target), terms**2
    squares, products = squared_terms.sum(axis=1) + 1e-30, terms @ target
    inflation = np.maximum(squared_terms @ residual**2 / squares / np.mean(residual**2 + 1e-30), 1)
    is_usable = squares > 1e-20
    slab = np.where(family > 0, SLAB_VARIANCE, 100) * row_count / squares * is_usable + 1e-30
    family_size = np.bincount(family, is_usable)[family]
    is_active, noise = (is_active | (family == 0)) & is_usable, np.mean(residual**2)
    compute_gram_row = functools.cache(lambda index: terms @ terms[index])
    for step in range(_MAX_STEPS + 1):
        active = np.flatnonzero(is_active)
        cross = np.array([compute_gram_row(index) for index in active])
        ridge = max(noise, _MIN_NOISE_VARIANCE) / slab[active]
        inverse = np.linalg.inv(cross[:, active] + np.diag(ridge))
        fitted = inverse @ products[active]
        error_squares = target @ target - fitted @ (products[active] + ridge * fitted)
        noise = max(error_squares / max(row_count - len(active), 1), _MIN_NOISE_VARIANCE)

        # Each term's squares and score, given the other active terms.
        precision = squares - np.einsum("at,at->t", cross, inverse @ cross)
        score = products - fitted @ cross
        precision[active] = 1 / inverse.diagonal() - ridge
        score[active] = fitted / inverse.diagonal()
        precision, score = precision.clip(0) / (noise * inflation), score / (noise * inflation)
        other_count = np.bincount(family, is_active)[family] - is_active
        log_odds = np.log((other_count + 1) / (2 * family_size - other_count - 1).clip(1))
        log_odds += (score**2 / (1 / slab + precision) - np.log1p(slab * precision)) / 2
        log_odds[family == 0] = np.inf
        can_add = is_usable & (_ROWS_PER_TERM * len(active) < row_count)
        gain = np.where(is_active, -log_odds, np.where(can_add, log_odds, 0))
        if gain.max() <= 0 or step == _MAX_STEPS:
            break
        is_active[gain.argmax()] ^= True
    coefficients = np.zeros(len(terms))
    coefficients[active] = fitted
    variance = expit(log_odds) * slab / (1 + expit(-log_odds) * slab * precision)
    # Many effects that are too small to select show as excess scores, and widen the spike.
    mean_square = squares / row_count
    is_null = ~is_active & (precision * noise > _MIN_FREE_SHARE * squares)
    precision, squared_score = precision / mean_square, score**2 / mean_square
    excess = np.bincount(family, is_null * (squared_score - precision))
    information = np.bincount(family, is_null * precision**2) + 1e-30
    spike = excess / information - (_SPIKE_SQUARED_Z * 2 / information) ** 0.5
    variance = np.maximum(variance * mean_square, is_null * spike[family].clip(0, SLAB_VARIANCE))
    return SparseFit(is_active, coefficients, precision, variance * is_usable)

"""Losses and calibration of predicted effects, against scores from held-out rows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from bayescate.inference.error_shape import NEITHER, ScoreSample
from bayescate.inference.intervals import ShapedEstimate
from bayescate.inference.smoothing import compute_symmetric_root
from bayescate.learners import averages
from bayescate.learners.averages import Design, LinearisedEstimate
from bayescate.learners.scores import Score

_NORMAL_DRAWS = 100_000

_Rows = Float[np.ndarray, " rows"]
_Predictions = Float[np.ndarray, "models rows"]


def estimate_excess_losses(
    score: Score, design: Design, predictions: _Predictions
) -> ShapedEstimate:
    """Estimate each model's loss minus that of the best constant effect.

    The loss of t is ``denominator * t**2 - 2 * numerator * t``: up to a constant, the DR-loss for a
    doubly robust score, and the R-loss for the product of residuals over the treatment's square.
    """
    numerator, denominator = score
    constant = design.weight @ numerator / (design.weight @ denominator)
    deviations = predictions - constant
    excess = deviations * (denominator * deviations - 2 * (numerator - denominator * constant))
    # The constant is estimated too, but the loss is flat about it.
    sandwich, weight = averages.estimate_means(excess, design), design.weight / design.weight.sum()
    sample = ScoreSample(np.full(len(weight), NEITHER), design.cluster, numerator, 0.0)
    terms = weight * (excess - sandwich.value[:, None])
    return sample.estimate_shape(((weight, row) for row in terms), sandwich, None)


class Calibration(NamedTuple):
    """Two coefficients, each with the weights of the score's numerator, and the residuals."""

    coefficients: LinearisedEstimate
    weights: Float[np.ndarray, "2 rows"]
    residual: _Rows


def fit_calibration(score: Score, design: Design, prediction: _Rows) -> Calibration:
    """The score's regression on the mean prediction and on the departures from it.

    A coefficient whose column is zero is NaN.
    """
    mean = np.average(prediction, weights=design.weight)
    varies = np.ptp(prediction[design.weight * score.denominator > 0]) > 0
    basis = np.column_stack([np.ones(len(prediction)), prediction - mean])[:, : 1 + varies]
    (value, terms), leverage, _ = averages.project(score, design, basis, "HC0")
    # The jackknife's terms: HC3 for rows, and its counterpart for clusters.
    terms = terms / (1 - leverage).clip(1e-12)[:, None]
    columns, units = [0, int(varies)], np.array([mean or np.nan, 1 if varies else np.nan])
    weights = averages.compute_projection_weights(score, design, basis)[:, columns] / units
    return Calibration(
        LinearisedEstimate(value[columns] / units, terms[:, columns] / units),
        np.nan_to_num(weights.T),
        score.numerator - score.denominator * (basis @ value),
    )


def adjust_min_p_value(
    p_values: Float[np.ndarray, " tests"], terms: Float[np.ndarray, "clusters tests"], seed: int
) -> float:
    """Adjust the smallest one-sided p-value for all the tests, whose influence `terms` covary."""
    covariance, unadjusted = terms.T @ terms, p_values.min()
    std_error = np.sqrt(np.diag(covariance))
    root = compute_symmetric_root(covariance / np.outer(std_error, std_error))
    null = np.random.default_rng(seed).normal(size=(_NORMAL_DRAWS, len(root))) @ root
    simulated = (1 + np.sum(null.max(axis=1) >= -ndtri(unadjusted))) / (1 + _NORMAL_DRAWS)
    # Simulation cannot resolve the far tail, where Bonferroni's bound is close.
    return float(np.clip(simulated, unadjusted, len(p_values) * unadjusted))

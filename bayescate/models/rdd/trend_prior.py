"""The prior of the default BART-RDD's trend, in units of each side's sampling error.

The bias is largest, relative to the standard error, for curvature that is just too small to detect.
Noisy data cannot exclude that much, so the prior does not let the curvature's scale fall far below
it. The constants were chosen by simulation.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayescate.kernels import PenalisedRegression
from bayescate.models.rdd.strips import Distance
from bayescate.models.rdd.trend import KNOTS, TREND, TrendedStrip, build_side_basis
from bayescate.results.inputs import Inputs

_LINE_SD = 10
# The modal root mean square of a side's departure from a line, in standard errors of its mean.
_MODAL_CURVATURE = 7
# Fewer rows than this do not raise that mode further.
_MIN_ROW_COUNT = 300
# The standard deviations of the curvature's logarithm, below the mode and above it.
_LOWER_LOG_SD, _UPPER_LOG_SD = 0.6, 1.7
# Those of the splines' size relative to the cubic's, and of the ratio of the two sides' curvature.
_SPLINE_RATIO_LOG_SD, _SIDE_RATIO_LOG_SD = 1.5, 1.0
_CUBIC_SHARES = np.array([1 / 3, 2 / 3])
# A spline's standard deviation falls with the square of its knot plus this share of the extent.
_KNOT_OFFSET = 0.4
# The standard deviation of the change within the first knot, in standard errors of the side's mean.
_BOUNDARY_SD = 1.8
_MIN_EXTENT = 0.02
_PILOT_ROW_COUNT, _PILOT_PRIOR_DOF = 1000, 2

# The columns of one side's basis: a line, the rest of a cubic, and a spline for each knot.
_LINE, _CUBIC, _BOUNDARY, _SPLINES = slice(0, 2), slice(2, 4), 4, slice(5, None)


def build_trend_kernel(
    design: TrendedStrip, inputs: Inputs, distance: Distance
) -> PenalisedRegression:
    """Build the trend's kernel for the strip's rows, whose outcome `design` has rescaled."""
    share, is_treated = np.abs(distance) / design.unit, design.cutoff.is_treated(distance)
    side_masks, line_sd, noise_sd = (~is_treated, is_treated), float(_LINE_SD), 1.0
    if inputs.likelihood.has_noise_scale:
        outcome = inputs.likelihood.transform_outcome(inputs.outcome).standardize()
        line_sd *= max(np.ptp(outcome) / 4, 1)
        # A side's bias matters relative to the jump's standard error, which has both sides' noise.
        variances = [_estimate_variance(inputs, outcome, share, mask) for mask in side_masks]
        noise_sd = float(np.sqrt(np.mean(variances)))
    prior_sds = [_compute_prior_sd(share[mask], noise_sd, line_sd) for mask in side_masks]
    loadings = np.zeros((2, len(prior_sds[0]), 3), np.float32)
    for side_loadings, sign in zip(loadings, (-1, 1), strict=True):
        side_loadings[_CUBIC] = _UPPER_LOG_SD, 0, sign * _SIDE_RATIO_LOG_SD / 2
        side_loadings[_SPLINES] = _UPPER_LOG_SD, _SPLINE_RATIO_LOG_SD, sign * _SIDE_RATIO_LOG_SD / 2
    log_sd = np.log(np.concatenate(prior_sds)).astype(np.float32)
    return PenalisedRegression(
        TREND, TREND, log_sd, loadings.reshape(-1, 3), compute_scale_log_prior
    )


def compute_scale_log_prior(scales: Float[Array, " scales"]) -> Float[Array, ""]:
    """Return the log density of standard normals, of which the first has a shorter lower tail."""
    is_shortened = (jnp.arange(len(scales)) == 0) & (scales < 0)
    return (
        -jnp.sum(jnp.where(is_shortened, _UPPER_LOG_SD / _LOWER_LOG_SD * scales, scales) ** 2) / 2
    )


def _compute_prior_sd(
    share: Float[np.ndarray, " rows"], noise_sd: float, line_sd: float
) -> Float[np.ndarray, " basis"]:
    """Return the prior standard deviations of one side's coefficients when the scales are zero."""
    # The range of uniform rows with the same mean square. It may be far shorter than the strip.
    extent = np.clip(np.sqrt(3 * np.mean(share**2)), _MIN_EXTENT, 1)
    basis = build_side_basis(np.linspace(0, extent, 50), KNOTS).T
    curved = basis - basis[:, _LINE] @ np.linalg.lstsq(basis[:, _LINE], basis)[0]
    column_rms = np.sqrt(np.mean(curved**2, axis=0))
    # The first factor is the root of the knots' spacing.
    spline_sd = KNOTS[1:] ** 0.25 / (KNOTS[1:] / extent + _KNOT_OFFSET) ** 2
    # At two distinct values, no number of rows detects any curvature.
    row_count = max(len(share) if len(np.unique(share)) > 2 else 0, _MIN_ROW_COUNT)
    curvature = _MODAL_CURVATURE * noise_sd / np.sqrt(row_count)

    prior_sd = np.full(len(column_rms), line_sd)
    prior_sd[_CUBIC] = curvature * _CUBIC_SHARES / column_rms[_CUBIC]
    prior_sd[_SPLINES] = curvature * spline_sd / np.linalg.norm(spline_sd * column_rms[_SPLINES])
    # Few rows lie within the first knot, so this term widens the interval and barely moves it.
    prior_sd[_BOUNDARY] = _BOUNDARY_SD * noise_sd / np.sqrt(len(share)) / KNOTS[0] ** 2
    return prior_sd


def _estimate_variance(
    inputs: Inputs,
    outcome: Float[np.ndarray, " rows"],
    share: Float[np.ndarray, " rows"],
    side_mask: Bool[np.ndarray, " rows"],
) -> float:
    """Regress a side's rows nearest the cutoff on a cubic and the ordered covariates' bins."""
    indices = np.flatnonzero(side_mask)
    indices = indices[np.argsort(share[indices], stable=True)[:_PILOT_ROW_COUNT]]
    regressors = np.vander(share[indices] / (share[indices].max() or 1), 4)
    if 4 * inputs.features.num_ordered < len(indices):
        bins = np.asarray(inputs.features.bins)[: inputs.features.num_ordered, indices]
        regressors = np.hstack([regressors, bins.T])
    precision = np.ones(len(indices)) if inputs.precision is None else inputs.precision[indices]
    regressors, response = regressors * precision[:, None] ** 0.5, outcome[indices] * precision**0.5
    coefficients, _, rank, _ = np.linalg.lstsq(regressors, response)
    sum_of_squares = np.sum((response - regressors @ coefficients) ** 2)
    # The outcome's scale is the strip's residual standard deviation, so the prior variance is 1.
    variance = (sum_of_squares + _PILOT_PRIOR_DOF) / (len(indices) - rank + _PILOT_PRIOR_DOF)
    return float(variance / precision.mean())

"""The bias that the errors of the two nuisance models leave in a doubly robust estimate.

The bias is the covariance of the outcome model's error r with the error in the log odds of
treatment. If the treatment depends on r as it does on the fitted outcome, with slope s in log odds,
that covariance is s * Var(r). It is zero if the propensity model has captured that dependence, so s
is shrunk by the evidence that it has not: the fitted outcome's association with its residuals.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import logit

from bayescate.learners.averages import Design
from bayescate.learners.scores import Observed

_MIN_PROPENSITY = 1e-3
_MIN_VARIANCE = 1e-12

_Rows = Float[np.ndarray, " rows"]


def estimate_selection_slope(observed: Observed, design: Design, arm: int) -> float:
    """Estimate s for `arm` against the control. The means must be of about unit scale."""
    weight = design.weight * np.isin(observed.arm, [0, arm])
    share = observed.compute_pairwise_propensity(arm).clip(_MIN_PROPENSITY, 1 - _MIN_PROPENSITY)
    means = observed.arm_outcome[[0, arm]]
    prognosis = average_arms(means - np.average(means, 1, weight)[:, None], share)
    residual, design = (observed.arm == arm) - share, design._replace(weight=weight)
    return _estimate_slope(prognosis, logit(share), residual, share * (1 - share), design)


def estimate_slope_bias(
    means: Float[np.ndarray, "roles rows"],
    residuals: Float[np.ndarray, "roles rows"],
    outcome_variance: _Rows,
    design: Design,
) -> _Rows:
    """Estimate each row's bias in a residual-on-residual slope, where s is in the linear mean.

    The roles are the outcome, the treatment and any instrument, each of about unit scale.
    """
    products = residuals @ (design.weight * residuals[-1]) / design.weight.sum()
    prognosis = means[0] - products[0] / products[1] * means[1]
    slope = _estimate_slope(prognosis, means[-1], residuals[-1], 1.0, design)
    # The error in the part of the outcome's mean that the treatment causes cancels in the slope.
    variances = np.cov(prognosis, means[0], ddof=0, aweights=design.weight).diagonal()
    share = variances[0] / max(variances.max(), _MIN_VARIANCE)
    return slope * share * outcome_variance / products[1]


def _estimate_slope(
    prognosis: _Rows, predictor: _Rows, residual: _Rows, curvature: _Rows | float, design: Design
) -> float:
    """Estimate s from the treatment model's linear `predictor`, with James-Stein shrinkage."""
    weight = design.weight
    covariance = np.cov(prognosis, predictor, ddof=0, aweights=weight)
    root = np.sqrt(weight * curvature)
    basis = np.column_stack([np.ones_like(predictor), predictor])
    unexplained = prognosis - basis @ np.linalg.lstsq(basis * root[:, None], prognosis * root)[0]
    information = np.sum((root * unexplained) ** 2)
    terms = design.sum_by_cluster(weight * residual * unexplained)
    if information <= _MIN_VARIANCE * np.sum(root**2) or not terms.any():
        return 0.0
    # One Newton step adds `unexplained` to the predictor.
    residual_covariance = terms.sum() / information * np.average(unexplained**2, weights=weight)
    slope = (covariance[0, 1] + residual_covariance) / covariance[0, 0]
    squared_z_score = terms.sum() ** 2 / (terms @ terms)
    return float(slope * (1 - 1 / max(squared_z_score, 1)))


def average_arms(
    values: Float[np.ndarray, "2 rows"], propensity: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Average the two arms' `values`, weighted by the share of rows for which each is imputed."""
    return propensity * values[0] + (1 - propensity) * values[1]

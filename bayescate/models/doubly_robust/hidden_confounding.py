"""Bounds on an average effect under a confounder that was not measured."""

import numpy as np
import pandas as pd

from bayescate.errors import check_number
from bayescate.inference.intervals import ErrorShape
from bayescate.learners.averages import Estimate

_MAX_SHARE = 1 - 1e-9
# A one-sided limit at this level is the bound itself.
_BOUND_LEVEL = 0.5


def compute_bounds(
    estimate: Estimate,
    shape: ErrorShape,
    outcome_share: float,
    treatment_share: float,
    correlation: float,
    level: float,
) -> pd.Series:
    """Compute the bounds from a joint `estimate` of the effect and of the scale of its bias.

    Each bound's limit uses `shape`, which is the effect's.
    """
    from scipy.optimize import brentq

    check_number("outcome_share", outcome_share, 0, 1, closed=True)
    check_number("treatment_share", treatment_share, 0, _MAX_SHARE, closed=True)
    check_number("correlation", correlation, -1, 1, closed=True)
    check_number("level", level, 0, 1)
    sign = float(np.sign(estimate.value[0]))

    def compute_limit(
        side: float, coverage: float, outcome_r2: float, treatment_r2: float
    ) -> float:
        strength = abs(correlation) * np.sqrt(outcome_r2 * treatment_r2 / (1 - treatment_r2))
        coefficients = np.array([1, side * strength])
        std_error = np.sqrt(coefficients @ estimate.covariance @ coefficients)
        margin = np.ravel(shape.compute_margin(std_error, coverage, side)).item()
        return coefficients @ estimate.value + margin

    def find_robustness_value(coverage: float) -> float:
        def compute_margin(share: float) -> float:
            limit = compute_limit(-sign, coverage, share, share)
            return sign * limit / (np.abs(estimate.value).sum() or 1)

        if compute_margin(0) <= 0 or compute_margin(_MAX_SHARE) > 0:
            return float(compute_margin(0) > 0)
        return brentq(compute_margin, 0, _MAX_SHARE)

    shares = outcome_share, treatment_share
    return pd.Series(
        {
            "estimate": estimate.value[0],
            "lower_bound": compute_limit(-1, _BOUND_LEVEL, *shares),
            "upper_bound": compute_limit(1, _BOUND_LEVEL, *shares),
            "lower": compute_limit(-1, level, *shares),
            "upper": compute_limit(1, level, *shares),
            "robustness_value": find_robustness_value(_BOUND_LEVEL),
            "robustness_value_of_limit": find_robustness_value(level),
        }
    )

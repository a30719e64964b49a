"""Binary outcomes, in every estimator."""

import every_estimator as every
import numpy as np
import pytest
from every_estimator import get_treated_mask, ignore_fit_warnings


@ignore_fit_warnings
@pytest.mark.parametrize("name", every.ALL)
def test_a_boolean_outcome_is_zeros_and_ones(name, frame):
    high = frame["y"] > frame["y"].median()
    result = every.compute_arrays(name, frame.assign(y=high.astype("boolean")))
    every.assert_all_close(result, every.compute_arrays(name, frame.assign(y=1.0 * high)), 0)


@ignore_fit_warnings
@pytest.mark.parametrize("name", every.FREQUENTIST)
def test_a_binary_outcomes_effect_is_a_risk_difference(name, frame):
    risk = 0.1 + 0.7 * get_treated_mask(name, frame)
    ate = every.fit_estimator(
        name, frame.assign(y=np.random.default_rng(0).random(600) < risk)
    ).ate()
    # The log odds ratio is 3.6, and the risk ratio 8.
    assert abs(ate.estimate - 0.7) < 3 * ate.std_error < 0.6

import numpy as np
import pytest
from reference import draw_features

from bayescate.models.bcf.propensity_bias import BiasPrior, Moments
from bayescate.results.terms import Rows, Term

ROW_COUNT, SLOPE, ERROR_SD = 40_000, 0.15, 0.2


def estimate_bias(learnt_share):
    """The treatment's residual variance, which divides the bias, is about 1."""
    rng = np.random.default_rng(0)
    prognosis, other, noise = rng.normal(size=(3, ROW_COUNT))
    noise -= np.linalg.lstsq(np.c_[prognosis, other], noise)[0] @ [prognosis, other]
    contrast = SLOPE * prognosis + other + noise
    columns = {"basis": np.float32([np.ones(ROW_COUNT), prognosis])}
    rows = Rows(draw_features(rng, ROW_COUNT), contrast=contrast, columns=columns)
    draws = np.float32([[-ERROR_SD, 1], [ERROR_SD, 1]])
    treatment = Moments(learnt_share * SLOPE * prognosis + other, np.zeros(ROW_COUNT))
    return BiasPrior().estimate_bias((Term(draws, basis="basis"),), treatment, rows, False)


def test_the_bias_is_the_selection_slope_times_the_outcomes_variance():
    assert estimate_bias(learnt_share=0.5) == pytest.approx(SLOPE * ERROR_SD**2, rel=0.1)


def test_there_is_no_bias_if_the_propensity_explains_the_selection():
    assert estimate_bias(learnt_share=1) == 0

import numpy as np
import pytest
from scipy import stats

from bayescate.inference.single_index import Candidates, Sample, SingleIndex, fit_single_index
from bayescate.inference.sparse_regression import SLAB_VARIANCE, select_terms

ROW_COUNT, BETA = 800, np.array([0.5, -0.3, 0.2, 0, 0, 0, 0, 0])


def fit_outcome(compute_outcome, seed=0, is_coupled=True):
    """Return the fit, its regressors and the outcome's standard deviation."""
    rng = np.random.default_rng(seed)
    x, contrast = rng.normal(size=(len(BETA), ROW_COUNT)), rng.integers(2, size=ROW_COUNT) - 0.5
    outcome = compute_outcome(x, contrast) + rng.normal(size=ROW_COUNT)
    candidates = Candidates(x, *np.ones((3, len(x)), bool), is_coupled)
    return (
        fit_single_index(candidates, Sample(stats.zscore(outcome), contrast, np.ones(ROW_COUNT))),
        x,
        outcome.std(),
    )


def test_the_linearisation_matches_finite_differences():
    rng = np.random.default_rng(0)
    x, contrast, link = rng.normal(size=(3, 20)), rng.normal(size=20), np.array([0.4, 1.5, -0.7])

    def compute_mean(beta):
        index = beta @ x
        curve = (np.exp(0.8 * index) - 1 - 0.8 * index) / 0.8**2
        return index + link @ [contrast * index, curve, contrast * curve]

    beta, steps = BETA[:3], 1e-6 * np.eye(3)
    expected = [(compute_mean(beta + step) - compute_mean(beta - step)) / 2e-6 for step in steps]
    terms = SingleIndex(beta, link, 0.8).linearize(x, contrast)
    np.testing.assert_allclose(terms[6:9], expected, atol=1e-6)
    np.testing.assert_allclose(terms[2] + link @ terms[3:6], compute_mean(beta))


@pytest.mark.parametrize("sign", [-1, 1])
def test_an_exponential_link_in_either_arm_is_recovered(sign):
    fit, _, scale = fit_outcome(
        lambda x, d: np.where(sign * d > 0, 20 * np.exp(BETA @ x), BETA @ x)
    )
    np.testing.assert_allclose(fit.model.rate * fit.model.beta, BETA, atol=0.02)
    assert scale * fit.residual.std() == pytest.approx(1, abs=0.1)
    assert fit.coupling == pytest.approx(2 * sign, abs=0.2)


def test_a_linear_outcome_gets_no_link_and_a_constant_effect():
    fits = [fit_outcome(lambda x, d: 4 * BETA @ x + d, seed)[0] for seed in range(20)]
    assert all(fit.is_active[6:9].all() for fit in fits)
    assert sum(fit.is_active[[3, 5, *range(14, 22)]].any() for fit in fits) <= 2


def test_an_uncoupled_effect_does_not_depend_on_the_link():
    fit, *_ = fit_outcome(lambda x, d: (d > 0) * 20 * np.exp(BETA @ x), is_coupled=False)
    assert not fit.model.link[[0, 2]].any()
    assert not fit.prior_variance[[3, 5]].any()


def test_an_outlier_selects_no_term():
    assert not fit_outcome(lambda x, d: 1e4 * (x[0] == x[0].max()))[0].is_active[3:].any()


def test_a_moderator_can_stay_outside_a_curved_index():
    fit, _, scale = fit_outcome(lambda x, d: 5 * np.exp(BETA @ x) + 2 * (d > 0) * x[7])
    assert np.flatnonzero(fit.model.beta).tolist() == [0, 1, 2]
    assert scale * fit.residual.std() == pytest.approx(1, abs=0.1)


def test_the_index_survives_an_unrelated_small_arm():
    rng = np.random.default_rng(0)
    x, contrast = rng.normal(size=(len(BETA), 2000)), (np.arange(2000) < 40) - 0.5
    x[0] = np.where(contrast > 0, x[0] / 3 - 1, x[0])
    for noise in rng.normal(size=(10, 2000)):
        sample = Sample(stats.zscore((contrast < 0) * (BETA @ x) + noise), contrast, np.ones(2000))
        assert fit_single_index(Candidates(x, *np.ones((3, 8), bool), True), sample).model.beta[0]


def test_the_prior_variance_shrinks_as_the_spike_and_slab_does():
    rng = np.random.default_rng(0)
    terms = np.array([np.ones(ROW_COUNT), np.resize([1.0, -1.0], ROW_COUNT)])
    noise = rng.normal(size=ROW_COUNT)
    noise -= terms @ noise / ROW_COUNT @ terms
    estimate = 0.07
    target = noise + estimate * terms[1]
    fit = select_terms(terms, target, np.arange(2), np.zeros(2, bool), target)
    variance = target.var(ddof=1) / ROW_COUNT
    spike, slab = stats.norm.pdf(estimate, 0, np.sqrt([variance, variance + SLAB_VARIANCE]))
    expected = slab / (spike + slab) * SLAB_VARIANCE / (SLAB_VARIANCE + variance)
    # A lone term's excess score may also widen its spike.
    assert (
        expected
        <= fit.prior_variance[1] / (fit.prior_variance[1] + variance)
        < 1 - variance / estimate**2
    )
    assert not fit.is_active[1]

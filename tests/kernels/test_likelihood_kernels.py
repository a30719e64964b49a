"""The kernels of counts, learnt tails and mean corrections, against quadrature and coverage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from bayescate import kernels as k
from bayescate.kernels.negative_binomial import draw_polya_gamma
from bayescate.trees import Features, Stream


def create_data(outcome, **columns):
    features = Features(np.ones((1, outcome.shape[-1]), np.uint8), 1, 8)
    return k.Data(features, jnp.float32(outcome), np.ones(outcome.shape[-1], bool), columns)


def run_chain(kernel, data, key, step_count):
    def run_step(state, step_key):
        state, _ = kernel.step(step_key, state, data)
        return state, state.get_draw()

    keys = jax.random.split(key, step_count + 1)
    return jax.lax.scan(run_step, kernel.init(keys[0], data), keys[1:])[1]


def draw_final_states(kernel, data, step_count, chain_count=3000):
    keys = jax.random.split(jax.random.key(0), chain_count)
    draws = jax.jit(jax.vmap(lambda key: run_chain(kernel, data, key, step_count)))(keys)
    return {name: np.float64(values[:, -1]) for name, values in draws.items()}


@pytest.mark.parametrize(("count", "tilt"), [(0.3, 0.0), (1, 1.5), (4, -6), (200, 3), (2, 25)])
def test_polya_gamma_variates_match_the_laplace_transform(count, tilt):
    arguments = (jnp.full(100_000, value, jnp.float32) for value in (count, tilt))
    draws = np.float64(jax.jit(draw_polya_gamma)(Stream.from_key(jax.random.key(0)), *arguments))
    for rate in np.array([0.3, 1, 3]) / draws.mean():
        expected = (np.cosh(tilt / 2) / np.cosh(np.sqrt(tilt**2 / 4 + rate / 2))) ** count
        values = np.exp(-rate * draws)
        assert abs(values.mean() - expected) < 4 * stats.sem(values)


@pytest.mark.slow
@pytest.mark.parametrize("is_exact", [True, False])
def test_negative_binomial_posterior_matches_quadrature(is_exact, monkeypatch):
    if not is_exact:
        target = "bayescate.kernels.negative_binomial.draw_polya_gamma"
        monkeypatch.setattr(target, lambda *arguments: 1.1 * draw_polya_gamma(*arguments))
    counts, offset = np.array([0, 0, 0, 1, 1, 2, 4, 9]), 0.5
    kernel = k.Sweep(mean=k.Linear("mean", None, 1.0), shape=k.NegativeBinomial("shape", offset))
    draws = draw_final_states(kernel, create_data(counts), 100)

    mean, log_shape = np.linspace(-4, 4, 801), np.linspace(-6, 8, 1401)
    shape = np.exp(log_shape)[:, None, None]
    distribution = stats.nbinom(shape, shape / (shape + np.exp(offset + mean)[:, None]))
    log_density = distribution.logpmf(counts).sum(axis=-1) + stats.norm.logpdf(mean)
    density = special.softmax(log_density + stats.norm.logpdf(log_shape, 1, 1.5)[:, None])
    marginals = (draws["mean"][:, 0], mean, 0), (np.log(draws["shape"]), log_shape, 1)
    p_values = [
        stats.kstest(np.interp(values, grid, density.sum(axis).cumsum()), "uniform").pvalue
        for values, grid, axis in marginals
    ]
    assert (min(p_values) > 1e-4) == is_exact


def test_degrees_of_freedom_match_enumeration():
    residual, grid = np.array([0.1, -0.4, 0.9, 1.3, -2.2, 3.0]), np.array([3.0, 6.0, 50.0])
    draws = draw_final_states(k.StudentNoise("tails", grid), create_data(residual), 3)["tails"]
    expected = special.softmax(stats.t.logpdf(residual, grid[:, None]).sum(axis=1))
    assert stats.chisquare((draws == grid[:, None]).sum(axis=1), len(draws) * expected)[1] > 1e-4


def sample_arm_models(outcomes, contrast, **kernels):
    """Fit a mean for each arm to each data set. Return the draws, with the data sets first."""
    line = np.float32([np.ones_like(contrast), contrast])
    noise = k.NoiseVariance("noise", 3.0, 1.0)
    kernel = k.Sweep(line=k.Linear("line", "line", 100.0), noise=noise, **kernels)

    def fit_outcome(outcome, key):
        return run_chain(kernel, create_data(outcome, line=line, contrast=line[1]), key, 200)

    keys = jax.random.split(jax.random.key(0), len(outcomes))
    draws = jax.jit(jax.vmap(fit_outcome))(np.float32(outcomes), keys)
    return {name: np.float64(values[:, 30:]) for name, values in draws.items()}


def assert_calibrated(draws, expected):
    estimates = draws.mean(axis=1)
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=1)
    assert abs(estimates.mean() - expected) < 0.5 * estimates.std()
    assert 0.88 < np.mean((lower <= expected) & (expected <= upper)) < 0.995


TREATMENT = "contrast", "contrast"
CONTRAST = np.arange(500) % 2 - 0.5


@pytest.mark.slow
def test_skew_correction_recovers_an_effect_in_the_tail():
    generator, shape = np.random.default_rng(0), (200, len(CONTRAST))
    outcomes = (
        generator.normal(size=shape) + (CONTRAST > 0) * generator.binomial(1, 0.1, shape) * 10
    )
    tails, skew = k.StudentNoise("tails", 3.0), k.SkewCorrection("skew", TREATMENT, "tails")
    draws = sample_arm_models(outcomes, CONTRAST, tails=tails, skew=skew)
    robust, (error_mean, shift) = draws["line"][..., 1], np.moveaxis(draws["skew"][..., 1], -1, 0)
    assert robust.mean() < 0.3
    assert_calibrated(robust + shift + error_mean * np.sqrt(draws["noise"][..., 0]), 1)


@pytest.mark.slow
def test_smearing_recovers_the_ratio_of_means_of_unlike_distributions():
    generator, shape = np.random.default_rng(0), (200, len(CONTRAST))
    control, treated = generator.gamma(5, 1 / 5, shape), generator.exponential(2, shape)
    logs = np.log(np.where(CONTRAST > 0, treated, control))
    draws = sample_arm_models(logs / 2, CONTRAST, smearing=k.Smearing("smearing", TREATMENT, 2.0))
    assert 2 * draws["line"][..., 1].mean() < 0.3
    assert_calibrated(2 * (draws["line"] + draws["smearing"])[..., 1], np.log(2))

"""Forests inside NumPyro models."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, Predictive
from scipy import stats

import bayescate as bc
from bayescate.integrations.numpyro import Forest, ForestNUTS, predict

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


def run_mcmc(model, *args, warmup=300, draws=300, chains=1, method="sequential", **options):
    settings = {"num_chains": chains, "chain_method": method, "progress_bar": False}
    mcmc = MCMC(ForestNUTS(model, **options), num_warmup=warmup, num_samples=draws, **settings)
    mcmc.run(KEY, *args)
    return mcmc


def test_the_posterior_matches_quadrature():
    """One tree on one binary covariate, beside a slope and a noise level for NUTS."""
    rng = np.random.default_rng(0)
    x, continuous_treatment, known = (
        np.arange(20) % 2,
        rng.normal(0.5, 1, 20),
        rng.uniform(0.5, 2, 20),
    )
    y = 0.7 * x + 0.5 * continuous_treatment + rng.normal(0, 0.6 * known)
    f = Forest("f", x[:, None], prior=bc.ForestPrior(num_trees=1, alpha=0.5, beta=1.0))

    def model():
        slope = numpyro.sample("slope", dist.Normal())
        sigma = numpyro.sample("sigma", dist.LogNormal())
        numpyro.sample(
            "y", dist.Normal(2 * f() + slope * continuous_treatment, sigma * known), obs=y
        )

    # Even grids of prior quantiles, for the leaf variance and sigma, by whether the tree splits.
    quantiles = (np.arange(150) + 0.5) / 150
    split, variance, sigma = np.meshgrid(
        [0, 1], stats.invgamma(1.5, scale=0.25).ppf(quantiles), np.exp(stats.norm.ppf(quantiles))
    )
    split, variance, sigma = (values.reshape(-1, 1, 1) for values in (split, variance, sigma))
    same_leaf = (x[:, None] == x) | (split == 0)
    covariance = (
        4 * variance * same_leaf
        + np.outer(continuous_treatment, continuous_treatment)
        + np.diag(known**2) * sigma**2
    )
    solved = np.linalg.solve(covariance, y[:, None])[..., 0]
    prior = np.where(split.ravel(), 0.5 * (1 - 0.25) ** 2, 0.5)
    weight = prior * np.exp(-(solved @ y + np.linalg.slogdet(covariance)[1]) / 2)
    exact = {"slope": solved @ continuous_treatment, "sigma": sigma.ravel(), "split": split.ravel()}

    draws = run_mcmc(model, draws=6000, chains=4, method=jax.vmap, sweeps=0).get_samples(True)
    draws["split"] = np.abs(draws["f"][..., 0] - draws["f"][..., 1]) > 1e-4
    for name, values in exact.items():
        sampled = np.asarray(draws[name], float)
        error = sampled.std() / np.sqrt(effective_sample_size(sampled))
        assert error < 0.01
        assert sampled.mean() == pytest.approx(np.average(values, weights=weight), abs=4 * error)


@pytest.mark.parametrize(("chains", "method"), [(1, "sequential"), (2, jax.vmap)])
def test_a_chain_continues_after_its_warmup(chains, method):
    x = np.linspace(-1, 1, 40)
    y = np.sign(x) + np.random.default_rng(0).normal(0, 0.3, 40)
    f = Forest("f", x[:, None], prior=bc.ForestPrior(num_trees=5))

    def model():
        numpyro.sample("y", dist.Normal(f(), numpyro.sample("sigma", dist.HalfNormal())), obs=y)

    settings = {"num_chains": chains, "chain_method": method, "progress_bar": False}
    mcmc = MCMC(ForestNUTS(model, sweeps=0), num_warmup=200, num_samples=200, **settings)
    mcmc.warmup(KEY)
    mcmc.run(jax.random.key(1))
    first = mcmc.get_samples()["sigma"]
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(jax.random.key(2))
    second = mcmc.get_samples()["sigma"]
    assert not np.array_equal(first, second)
    assert (first.mean(), second.mean()) == pytest.approx((0.3, 0.3), abs=0.1)
    assert (az.bfmi(az.from_numpyro(mcmc))["energy"] > 0.3).all()


def test_two_forests_fit_and_predict_new_rows(capsys):
    def simulate_rows(seed):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"x": rng.normal(size=500), "kind": rng.choice(list("abc"), 500)})
        data["z"], data["effect"] = rng.integers(0, 2, 500), 2.0 * (data["kind"] == "b")
        return data.assign(y=np.sin(2 * data["x"]) + data["z"] * data["effect"]), rng

    (data, rng), (new, _) = simulate_rows(0), simulate_rows(1)
    mu, tau = (Forest(name, data, covariates=["x", "kind"]) for name in ("mu", "tau"))

    def model(rows, y=None):
        mean = numpyro.deterministic("mean", mu(rows) + rows["z"].to_numpy() * tau(rows))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal())), obs=y)

    mcmc = run_mcmc(model, data, data["y"].to_numpy() + rng.normal(0, 0.3, 500))
    samples = mcmc.get_samples()
    assert samples["sigma"].mean() == pytest.approx(0.3, rel=0.12)
    predicted = predict(mcmc, KEY, new)
    assert np.std(predicted["tau"].mean(axis=0) - new["effect"].to_numpy()) < 0.15
    assert np.std(predicted["mean"].mean(axis=0) - new["y"].to_numpy()) < 0.2
    assert np.std(predicted["y"] - predicted["mean"]) == pytest.approx(0.3, rel=0.15)
    np.testing.assert_allclose(predict(mcmc, KEY, data[:9])["mu"], samples["mu"][:, :9], atol=1e-4)

    with pytest.raises(bc.InputError, match="not made from"):
        Predictive(model, samples)(KEY, new)
    mcmc.print_summary()
    assert "mu[0]" not in capsys.readouterr().out
    assert az.from_numpyro(mcmc)["posterior"]["tau"].shape == (1, 300, 500)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda f: dist.Bernoulli(logits=f),
        lambda f: dist.Poisson(jnp.exp(f)),
        lambda f: dist.StudentT(30, f),
        lambda f: dist.Laplace(f),
        lambda f: dist.Normal(0, jnp.exp(f)),
        lambda f: dist.Normal(f - f.mean()),
        lambda f: dist.MultivariateNormal(f, jnp.eye(30) + 0.2),
    ],
)
def test_other_likelihoods_are_rejected(likelihood):
    f = Forest("f", np.arange(30.0)[:, None])
    with pytest.raises(bc.InputError, match="not Gaussian in the forest 'f'"):
        run_mcmc(lambda: numpyro.sample("y", likelihood(f()), obs=jnp.arange(30) % 2))


def test_a_model_that_is_gaussian_only_near_zero_fails_when_the_forest_leaves_it():
    f = Forest("f", np.arange(30.0)[:, None], prior=bc.ForestPrior(variance=1e4))

    def model():
        sigma = numpyro.sample("sigma", dist.Uniform(1, 2))
        numpyro.sample("y", dist.Normal(jnp.minimum(f(), 20), sigma), obs=jnp.full(30, 50.0))

    with pytest.raises(Exception, match="not Gaussian in the forest"):
        jax.block_until_ready(run_mcmc(model, sweeps=0).get_samples())


def test_invalid_usage_errors_name_the_cause():
    x = np.arange(30.0)[:, None]
    f = Forest("f", x)

    def call_in_plate():
        with numpyro.plate("rows", 30):
            f()

    for model, options, message in [
        (lambda: numpyro.sample("a", dist.Normal()), {}, "calls no Forest"),
        (lambda: f(x[::-1]), {}, "made from other rows"),
        (call_in_plate, {}, "outside every plate"),
        (f, {"chains": 2, "method": "vectorized"}, "jax.vmap"),
    ]:
        with pytest.raises(bc.InputError, match=message):
            run_mcmc(model, **options)


def test_the_prior_predictive_has_the_forests_variance():
    f = Forest("f", np.arange(30.0)[:, None], prior=bc.ForestPrior(num_trees=2, variance=4.0))
    draws = Predictive(f, num_samples=500)(KEY)["f"]
    # A normal whose variance is IG(3/2, 1) is a Student t.
    assert stats.kstest(draws[:, 0], stats.t(3, scale=(2 / 3) ** 0.5).cdf).pvalue > 1e-4

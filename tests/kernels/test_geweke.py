"""Geweke's (2004) test of every exact kernel.

A chain that alternates a kernel's step with a new outcome from the likelihood has the joint prior
as its stationary distribution. The final states of many such chains are compared with NumPy draws
from that prior.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bayescate.kernels import (
    Data,
    GroupEffects,
    LeafVariance,
    Linear,
    MetropolisHastings,
    NoiseVariance,
    PenalisedRegression,
    Probit,
    Scale,
    SparseSplits,
    StudentNoise,
    Sweep,
    VarianceForest,
)
from bayescate.kernels.probit import draw_truncated_normal
from bayescate.trees import Features, LogVarianceLeaf, MinimumSize, SplitPrior, Stream

pytestmark = pytest.mark.slow

CHAINS, STEPS, ROWS, TREES = 3000, 400, 12, 3
RNG = np.random.default_rng(0)
BINS = np.array([RNG.permutation(np.arange(ROWS) % k + 1) for k in (6, 3, 2)], np.uint8)
TREATMENT, GROUP, ROW_PRECISION = (
    RNG.normal(size=ROWS),
    np.arange(ROWS) % 3,
    RNG.uniform(0.2, 0.6, ROWS),
)
LINEAR_BASIS = np.array([np.ones(ROWS), TREATMENT])
DATA = Data(
    Features(BINS, 3, 8),
    np.zeros(ROWS, np.float32),
    np.ones(ROWS, bool),
    {"treatment": TREATMENT, "group": GROUP, "arm": GROUP % 2, "line": LINEAR_BASIS},
    ROW_PRECISION,
)
GRID = np.array([0.2, 1.0, 3.0])
OFFSET = 0.4
IS_IDENTIFIED = np.array([False, True, True])


def create_forest_kernel(name, **options):
    return MetropolisHastings(name, TREES, 8, SplitPrior(0.8, 1.5), MinimumSize(2), 0.3, **options)


def draw_prior_forest(rng, sparse=False):
    """Draw the feature weights and each leaf's row mask, until all trees are admissible."""

    def grow_subtree(rows, low, high, depth, weights, split_features):
        if rng.random() > 0.8 * (1 + depth) ** -1.5:
            return [rows]
        split_features.append(feature := rng.choice(3, p=weights))
        if low[feature] == high[feature]:
            return [rows & False]
        cut, is_split_feature = rng.integers(low[feature], high[feature]), np.arange(3) == feature
        left = BINS[feature] <= cut
        return grow_subtree(
            rows & left,
            low,
            np.where(is_split_feature, cut, high),
            depth + 1,
            weights,
            split_features,
        ) + grow_subtree(
            rows & ~left,
            np.where(is_split_feature, cut + 1, low),
            high,
            depth + 1,
            weights,
            split_features,
        )

    while True:
        concentration, split_features = 3 * rng.choice(GRID), []
        weights = rng.dirichlet(np.full(3, concentration / 3)) if sparse else np.full(3, 1 / 3)
        root = np.ones(ROWS, bool), BINS.min(axis=1), BINS.max(axis=1), 0, weights, split_features
        leaves = np.array([leaf for _ in range(TREES) for leaf in grow_subtree(*root)])
        if leaves.sum(axis=1).min() >= 2:
            return leaves, {
                "weight": weights[2],
                "concentration": concentration,
                "split_count": split_features.count(0),
            }


def draw_inverse_gamma(rng, dof, squares, size=None):
    return squares / rng.chisquare(dof, size)


def draw_sparse_forest(rng):
    leaves, sparsity = draw_prior_forest(rng, sparse=True)
    variance, noise = draw_inverse_gamma(rng, 6, 1.5), draw_inverse_gamma(rng, 8, 7, 2)
    mean = rng.normal(0, variance**0.5, len(leaves)) @ leaves
    parameters = {"leaves": len(leaves), "variance": variance, "noise": noise[1], **sparsity}
    return mean, noise[GROUP % 2], parameters


def read_sparse_forest(terms):
    f = terms["f"]
    return {
        "leaves": f.trees.num_leaves.sum(),
        "variance": f.leaf_variance[0],
        "noise": terms["noise"].value[1],
        "weight": f.feature_weight[2],
        "concentration": terms["s"].concentration,
        "split_count": f.trees.count_splits(3)[0],
    }


def draw_causal_model(rng):
    mu, t = (
        rng.normal(0, 0.3**0.5, len(f)) @ f
        for f, _ in (draw_prior_forest(rng), draw_prior_forest(rng))
    )
    c, b = rng.normal(-0.5, rng.choice([0.01, 0.6], 3))[0], rng.normal(0, rng.choice([0.1, 1], 2))
    beta = rng.normal(0, [1, 0.5])
    parameters = {"c": c, "b": b[1], "beta": beta[1], "t": t[0]}
    return mu * (1 + c * TREATMENT) + b[GROUP % 2] * t + beta @ LINEAR_BASIS, 1, parameters


def read_causal_model(terms):
    coefficients = {name: terms[name].value[-1] for name in ("c", "b", "beta")}
    return coefficients | {"t": terms["t"].fitted[0]}


def draw_variance_forest(rng):
    leaves, variance = draw_prior_forest(rng)[0], draw_inverse_gamma(rng, 8, 3)
    log_scales = -np.log(rng.gamma(1 / variance + 0.5, variance, len(leaves)))
    return 0, np.exp(log_scales @ leaves), {"leaves": len(leaves), "variance": variance}


def read_forest(terms):
    return {"leaves": terms["f"].trees.num_leaves.sum(), "variance": terms["f"].leaf_variance[0]}


def draw_group_effects(rng):
    centre, effect_sd = rng.normal(), abs(rng.normal()) * draw_inverse_gamma(rng, 2, 2) ** 0.5
    return (
        rng.normal(centre, effect_sd * IS_IDENTIFIED)[GROUP] * TREATMENT,
        1,
        {"centre": centre, "effect_sd": effect_sd},
    )


def read_group_effects(terms):
    return {"centre": terms["g"].mean, "effect_sd": terms["g"].get_draw().standard_deviation}


def draw_probit_model(rng):
    leaves = draw_prior_forest(rng)[0]
    return rng.normal(0, 0.3**0.5, len(leaves)) @ leaves, 1, {"leaves": len(leaves)}


def draw_penalised_model(rng):
    scale, row_variance = rng.normal(), draw_inverse_gamma(rng, 4, 4, ROWS)
    beta = rng.normal(0, [1, np.exp(0.8 * scale - 0.5)])
    return beta @ LINEAR_BASIS, row_variance, {"scale": scale, "beta": beta[1]}


def read_penalised_model(terms):
    beta, scales = terms["p"].current
    return {"scale": scales[0], "beta": beta[1]}


MODELS = {
    draw_penalised_model: Sweep(
        p=PenalisedRegression("p", "line", np.array([0, -0.5]), np.array([[0], [0.8]])),
        tails=StudentNoise("tails", 4.0),
    ),
    draw_sparse_forest: Sweep(
        f=create_forest_kernel("f"),
        variance=LeafVariance("f", 6.0, 1.5),
        sparsity=SparseSplits("s", "f", GRID),
        noise=NoiseVariance("noise", 8.0, 7.0, (1.0, 1.0), "arm"),
    ),
    draw_causal_model: Sweep(
        beta=Linear("beta", "line", np.array([1, 0.25])),
        mu=create_forest_kernel("mu"),
        t=create_forest_kernel("t"),
        b=Scale("b", "t", np.array([0.01, 1]), (1.0, 1.0), "arm"),
        c=Scale(
            "c", "mu", np.array([1e-4, 0.36]), (0.0,), interaction_basis="treatment", mean=-0.5
        ),
    ),
    draw_variance_forest: Sweep(
        f=create_forest_kernel("f", kind=VarianceForest), variance=LeafVariance("f", 8.0, 3.0)
    ),
    draw_group_effects: Sweep(g=GroupEffects("g", "group", 3, "treatment", IS_IDENTIFIED)),
    draw_probit_model: Sweep(
        probit=Probit(OFFSET), f=create_forest_kernel("f", equal_precision=True)
    ),
}
READERS = {
    draw_sparse_forest: read_sparse_forest,
    draw_causal_model: read_causal_model,
    draw_group_effects: read_group_effects,
}
READERS[draw_penalised_model] = read_penalised_model


def compute_common_statistics(mean, precision, outcome):
    error = (outcome - mean) * precision**0.5
    return {"mean": mean[0], "precision": precision[1], "error": error[0], "fit": error @ mean}


def get_row_precision(model):
    return np.ones(ROWS) if model is draw_probit_model else ROW_PRECISION


@functools.cache
def draw_prior_statistics(model):
    rng, prior_draws = np.random.default_rng(1), []
    for _ in range(CHAINS):
        mean, variance, parameters = model(rng)
        mean, precision = mean + np.zeros(ROWS), get_row_precision(model) / variance
        prior_draws.append(
            parameters
            | compute_common_statistics(mean, precision, rng.normal(mean, precision**-0.5))
        )
    return prior_draws


def compute_min_p_value(model):
    data, kernel = replace(DATA, precision=get_row_precision(model)), MODELS[model]

    def run_step(state, keys):
        mean = state.outcome - state.residual
        noise = jax.random.normal(keys[0], (ROWS,)) / jnp.sqrt(state.precision)
        # The probit kernel receives only the sign, and must draw the latent outcome.
        resampled = (
            state
            if model is draw_probit_model
            else replace(state, outcome=mean + noise, residual=noise)
        )
        return kernel.step(keys[1], resampled, replace(data, outcome=OFFSET + mean + noise))[
            0
        ], None

    def run_chain(key):
        state, _ = jax.lax.scan(run_step, kernel.init(key, data), jax.random.split(key, (STEPS, 2)))
        parameters = READERS.get(model, read_forest)(state.terms)
        return parameters | compute_common_statistics(
            state.outcome - state.residual, state.precision, state.outcome
        )

    sampled = jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), CHAINS))
    prior_draws = draw_prior_statistics(model)
    return min(
        stats.ks_2samp(
            np.float64(sampled[name]).round(4), np.round([d[name] for d in prior_draws], 4)
        )[1]
        for name in prior_draws[0]
    )


@pytest.mark.parametrize("model", MODELS)
def test_the_joint_prior_is_stationary(model):
    assert compute_min_p_value(model) > 1e-4


@pytest.mark.parametrize(
    "model", [draw_sparse_forest, draw_causal_model, draw_variance_forest, draw_probit_model]
)
def test_the_joint_prior_is_stationary_in_gpu_blocks(model, switch_backend, monkeypatch):
    switch_backend("gpu")
    monkeypatch.setattr("bayescate.backend.gpu_tree_loop.LAUNCH_BOUND_ROWS", range(ROWS + 1))
    assert compute_min_p_value(model) > 1e-4


def draw_with_doubled_dof(self, dof, squares, original=Stream.draw_inverse_chi_square):
    return original(self, 2 * dof - 2, 2 * squares - 2)


def draw_inflated_truncated_normal(stream, bound):
    return 1.1 * draw_truncated_normal(stream, bound / 1.1)


def draw_uncorrected_log_gamma(self, concentration):
    return jnp.log(self.draw_gamma(concentration + 1))


def negate_gain(self, *sums, original=LogVarianceLeaf.compute_gain):
    return -original(self, *sums)


def draw_deflated_normal(self, shape, original=Stream.draw_normal):
    return 0.85 * original(self, shape)


@pytest.mark.parametrize(
    ("model", "target", "replacement"),
    [
        (draw_sparse_forest, "bayescate.trees.Stream.draw_log_gamma", draw_uncorrected_log_gamma),
        (draw_causal_model, "bayescate.trees.Stream.draw_normal", draw_deflated_normal),
        (draw_variance_forest, "bayescate.trees.LogVarianceLeaf.compute_gain", negate_gain),
        (
            draw_group_effects,
            "bayescate.trees.Stream.draw_inverse_chi_square",
            draw_with_doubled_dof,
        ),
        (
            draw_penalised_model,
            "bayescate.kernels.penalised.select_pytree",
            lambda accepted, new, old: new,
        ),
        (
            draw_probit_model,
            "bayescate.kernels.probit.draw_truncated_normal",
            draw_inflated_truncated_normal,
        ),
    ],
)
def test_a_wrong_conditional_is_detected(model, target, replacement, monkeypatch):
    monkeypatch.setattr(target, replacement)
    assert compute_min_p_value(model) < 1e-4


@pytest.mark.parametrize("bound", [-40.0, -2.0, 0.0, 3.0, 9.9, 10.1, 60.0])
def test_truncated_normals_are_accurate_in_the_tails(bound):
    draws = draw_truncated_normal(Stream.from_key(jax.random.key(0)), jnp.full(50_000, bound))
    assert stats.kstest(np.float64(draws), stats.truncnorm(bound, np.inf).cdf).pvalue > 1e-4


@pytest.mark.parametrize(("variance", "rows"), [(2.0, 10), (0.03, 300), (1e-3, 2e6)])
def test_the_log_variance_gain_matches_its_closed_form(variance, rows):
    def compute_evidence(count, squares, rate=1 / variance):
        prior = stats.invgamma(rate + 0.5, scale=rate).logpdf(1)
        posterior = stats.invgamma(rate + 0.5 + count / 2, scale=rate + squares / 2).logpdf(1)
        return prior - posterior - squares / 2

    left, right = np.array([0.3, 0.6]) * rows, np.array([0.7, 1.4]) * rows + [0, rows**0.5]
    expected = (
        compute_evidence(*left) + compute_evidence(*right) - compute_evidence(*(left + right))
    )
    gain = LogVarianceLeaf(jnp.array([variance])).compute_gain(
        *(jnp.asarray(sums[::-1]) for sums in (left, right, left + right))
    )
    assert gain == pytest.approx(expected, abs=1e-3, rel=1e-5)

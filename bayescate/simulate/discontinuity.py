"""Sharp discontinuities: the running variable is "x", and rows at or above 0 are treated."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.polynomial.polynomial import polyval
from scipy.special import ndtr, ndtri

from bayescate.errors import check_count, check_number
from bayescate.simulate.sample import Sample, Seed, make_numbered_frame, validate_design_options

_Vector = Float[np.ndarray, " rows"]

# By Monte Carlo, given x = 0.
_DESIGN_1_ATE = {1: 0.0417, 2: 0.0714, 3: 0.0590}
_SCORING_RADIUS = 0.1
_MEAN_ROOT_OF_NORMAL = 2**0.25 * math.gamma(0.75) / math.sqrt(math.pi)


@validate_design_options
def steep_linear_rd(
    n: int = 2000, *, noise: float = 0.5, values: int | None = None, seed: Seed = 0
) -> Sample:
    """A constant effect of 0.5 on a slope of 3, which biases any comparison of means.

    With `values`, x is rounded to the midpoints of that many equal intervals of (-1, 1).
    """
    generator = np.random.default_rng(seed)
    x, w = 2 * generator.beta(2, 4, n) - 1, generator.normal(size=(4, n))
    if values is not None:
        check_count("values", values, 2)
        x = (2 * np.floor((x + 1) * values / 2) + 1) / values - 1
    effect = np.full(n, 0.5)
    return _build_sample(
        x, list(w), 3 * x + 0.5 * w[0], effect, effect, generator.normal(0, noise, n), 0.5
    )


@validate_design_options
def nonlinear_rd(n: int = 2000, *, noise: float = 0.5, seed: Seed = 0) -> Sample:
    """Four normal covariates acting non-linearly; the effect rises with w1 and steps up with w4."""
    generator = np.random.default_rng(seed)
    x, w = 2 * generator.beta(2, 4, n) - 1, generator.normal(size=(4, n))
    prognosis = np.sin(2 * x) * (1 + 0.5 * w[1]) + np.abs(w[0]) + 0.5 * w[1] * w[2]
    effect = 1 + 0.5 * np.tanh(2 * w[0]) + 0.5 * (w[3] > 0)
    return _build_sample(x, list(w), prognosis, effect, effect, generator.normal(0, noise, n), 1.25)


@validate_design_options
def rd_design_1(n: int = 500, *, scenario: int = 1, noise: float = 0.25, seed: Seed = 0) -> Sample:
    """The first design of Alcantara, Wang, Hahn and Lopes, as printed. Its effects are small."""
    check_count("scenario", scenario, 1, 3)
    generator = np.random.default_rng(seed)
    latent = generator.random(n)
    w1, w2 = latent + generator.random(n), generator.random(n) / 2
    w3, w4 = 1 + generator.binomial(2, latent), 1 + generator.binomial(1, 0.6, n)
    x = 2 * generator.beta(2, 4, n) - latent - 0.2
    sine, cosine = np.sin(np.pi * (w1 + w2)), np.cos(np.pi * (w1 + w2))
    cell = np.array([[0.43, 0.27, 0.10], [0.77, 0.93, 1.10]])[w4 - 1, w3 - 1]
    scenarios: dict[int, tuple[Any, ...]] = {
        1: (1, 0.1875 * sine, (1.875, -1.25, 1.75), 0.05 + 0.025 * cosine, (-2.8, 1.4, -0.14)),
        2: (
            w4,
            0.1 * sine + 0.9,
            (1, -0.9, 1),
            0.03 + w4 * (0.0125 * cosine + 0.03),
            (-1.8, 0.9, -0.09),
        ),
        3: (
            cell,
            0.2 * sine + 2,
            (2.27, -1.13, 2),
            0.03 + cell * (0.05 * cosine + 0.06),
            (-3.4, 1.7, -0.17),
        ),
    }
    factor, level, trend, jump, decay = scenarios[scenario]
    prognosis = 1 + factor * (level + x * polyval(x, trend)) + latent / 2
    effect = jump + factor * x * polyval(x, decay)
    errors = generator.normal(0, noise, n)
    return _build_sample(
        x, [w1, w2, w3, w4], prognosis, effect, jump, errors, _DESIGN_1_ATE[scenario]
    )


@validate_design_options
def rd_design_2(
    n: int = 500,
    *,
    model: int = 1,
    effect: float = 2.0,
    heterogeneity: float = 2.0,
    noise: float = 0.25,
    seed: Seed = 0,
) -> Sample:
    """The second design of Alcantara, Wang, Hahn and Lopes, with all five covariates in its sums.

    Models 1 and 2 are linear in the covariates, 3 and 4 in their square roots; the even ones let
    w5 change the slopes. `effect`, `heterogeneity` and `noise` are the authors' xi, nu and kappa.
    """
    check_count("model", model, 1, 4)
    generator = np.random.default_rng(seed)
    x = 2 * generator.beta(2, 4, n) - 1
    standard_deviations, coefficients = np.array([0.25, 0.25, 1, 1]), 1 / np.arange(1, 6)
    normal = standard_deviations[:, None] * generator.normal(size=(4, n)) + np.outer(
        [0, 0, 2 / 3, 3 / 4], x
    )
    w = np.vstack([normal, generator.random(n) < 0.7])
    if model <= 2:
        score, expected = coefficients @ w, 0.7 * coefficients[4]
        trend, decay = polyval(x, [0, 0.1, -0.2, 0.5]), polyval(x, [0, 0.7, 0.4, -0.1])
    else:
        score = coefficients @ np.sqrt(np.abs(w))
        expected = np.sum(
            coefficients * [*(_MEAN_ROOT_OF_NORMAL * np.sqrt(standard_deviations)), 0.7]
        )
        trend, decay = np.exp(x), np.sin(x)
    interaction, score_deviation = (model % 2 == 0) * w[4] * x, score.std(ddof=1)

    def scale_effect(values: _Vector | float) -> _Vector:
        return effect + heterogeneity * (values - score.mean()) / score_deviation

    prognosis = (trend + interaction + 2 * score) / (2 * score_deviation)
    errors = generator.normal(0, noise, n)
    effects = scale_effect(score + decay + interaction / 2), scale_effect(score)
    return _build_sample(x, list(w), prognosis, *effects, errors, float(scale_effect(expected)))


@validate_design_options
def rd_design_p(n: int = 500, *, seed: Seed = 0) -> Sample:
    """Alcantara, Wang, Hahn and Lopes's design for eliciting the bandwidth, as printed."""
    generator = np.random.default_rng(seed)
    x, w = generator.normal(size=n), 1 + generator.binomial(3, 0.7, n)
    prognosis = w * (0.3 + 0.1 * x + 0.1 * (x + 0.05) ** 2 + 0.2 * x**3)
    effect, jump = w * (0.03 - 0.2 * x + 0.05 * (x + 0.01) ** 2 - 0.1 * x**3), 0.03 + 0.05 * 0.01**2
    return _build_sample(x, [w], prognosis, effect, w * jump, generator.normal(size=n), 3.1 * jump)


@validate_design_options
def lee_rd(n: int = 2000, *, noise: float = 0.1295, seed: Seed = 0) -> Sample:
    """Quintics fitted to Lee's elections: an effect of 0.04 near high curvature, plus 0.1 w1."""
    control_coefficients = (0.48, 1.27, 7.18, 20.21, 21.54, 7.33)
    treated_coefficients = (0.52, 0.84, -3.0, 7.99, -9.01, 3.56)
    return _simulate_quintic_design(n, control_coefficients, treated_coefficients, noise, seed)


@validate_design_options
def ludwig_miller_rd(n: int = 2000, *, noise: float = 0.1295, seed: Seed = 0) -> Sample:
    """Quintics after Ludwig and Miller's Head Start data, with an effect of -3.45, plus 0.1 w1."""
    control_coefficients = (3.71, 2.3, 3.28, 1.45, 0.23, 0.03)
    treated_coefficients = (0.26, 18.49, -54.81, 74.3, -45.02, 9.83)
    return _simulate_quintic_design(n, control_coefficients, treated_coefficients, noise, seed)


@validate_design_options
def barddt_rd(
    n: int = 4000,
    *,
    hard: bool = False,
    least_effect: float = 0.0,
    num_covariates: int = 2,
    correlation: float = 0.5,
    seed: Seed = 0,
) -> Sample:
    """The design of the BARDDT paper, with new covariates in each draw.

    Parameters
    ----------
    hard
        A steeper trend that interacts with the covariates, less heterogeneity and more noise.
    least_effect, num_covariates, correlation
        The authors' k5, p and rho; the last is between x and the covariates' sum.
    """
    check_count("num_covariates", num_covariates, 2)
    check_number("correlation", correlation, -1, 1)
    steepness, heterogeneity, power, noise = (5, 0.25, 1, 0.5) if hard else (1, 1, 0, 0.1)
    indices = np.arange(num_covariates)
    covariance = 2 * (1 - np.abs(indices[:, None] - indices) / (num_covariates - 1))
    slope = np.full(num_covariates, correlation / np.sqrt(covariance.sum()))
    cross_covariance = covariance @ slope

    def compute_prognosis(x: _Vector | float, w: np.ndarray) -> _Vector:
        root = np.sign(x + 1) * np.sqrt(np.abs(x + 1))
        return (
            steepness * (x + 1) ** 3 + (w.sum(axis=1) / num_covariates**0.5 + 2) ** 2 * root**power
        )

    def compute_moderation(w: np.ndarray) -> _Vector:
        return ndtr(2 * w[:, 0] + 3) / 2 + np.exp(-(w[:, 0] ** 2) / 2) / math.sqrt(2 * math.pi)

    # The authors scale by rows centred on -slope, though those at the cutoff centre on -link.
    conditional_covariance = covariance - np.outer(cross_covariance, cross_covariance)
    reference_rows = np.random.default_rng(0).multivariate_normal(
        0 * slope, conditional_covariance, 10_000
    )
    reference = compute_moderation(reference_rows - slope)

    def compute_effect(w: np.ndarray) -> _Vector:
        return (
            least_effect
            + heterogeneity * (compute_moderation(w) - reference.min()) / reference.std()
        )

    generator = np.random.default_rng(seed)
    w = generator.multivariate_normal(0 * slope, covariance, n)
    x = generator.normal(1 + w @ slope, np.sqrt(1 - correlation**2))
    mean = compute_prognosis(x, w) / compute_prognosis(0.0, reference_rows - slope).std()
    quantiles = (
        ndtri((np.arange(10_000) + 0.5) / 10_000) * conditional_covariance[0, 0] ** 0.5
        - cross_covariance[0]
    )
    ate, errors = compute_effect(quantiles[:, None]).mean(), generator.normal(0, noise, n)
    return _build_sample(x, list(w.T), mean, compute_effect(w), compute_effect(w), errors, ate)


def _simulate_quintic_design(
    n: int,
    control_coefficients: tuple[float, ...],
    treated_coefficients: tuple[float, ...],
    noise: float,
    seed: Seed,
) -> Sample:
    generator = np.random.default_rng(seed)
    x, w = 2 * generator.beta(2, 4, n) - 1, generator.normal(size=(4, n))
    coefficient_difference = np.subtract(treated_coefficients, control_coefficients)
    errors = generator.normal(0, noise, n)
    effects = polyval(x, coefficient_difference), np.full(n, coefficient_difference[0])
    return _build_sample(
        x,
        list(w),
        polyval(x, control_coefficients) + 0.1 * w[0],
        *effects,
        errors,
        coefficient_difference[0],
    )


def _build_sample(
    x: _Vector,
    covariates: list[np.ndarray],
    prognosis: _Vector,
    effect: _Vector,
    cutoff_effect: _Vector,
    noise: _Vector,
    ate: float,
) -> Sample:
    mean = prognosis + (x >= 0) * effect
    sample = Sample.from_covariates(
        make_numbered_frame("w", covariates), mean, noise, cutoff_effect, running=("x", x)
    )
    sample.roles["cutoff"] = 0.0
    return replace(sample, ate=float(ate), scored=sample.data["x"].abs() <= _SCORING_RADIUS)

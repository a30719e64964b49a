"""Published designs with a binary treatment that only the covariates confound.

Each frame has the outcome "y", the treatment "z" and the true "propensity".
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from bayescate.errors import check_count, check_option
from bayescate.simulate.sample import (
    Sample,
    Seed,
    make_numbered_frame,
    simulate_treatment_and_outcome,
    validate_design_options,
)


@validate_design_options
def hahn_murray_carvalho(
    n: int = 500,
    *,
    linear: bool = False,
    heterogeneous: bool = True,
    noise: float = 1.0,
    seed: Seed = 0,
) -> Sample:
    """The four designs of Hahn, Murray and Carvalho (2020), where prognosis drives treatment.

    x1 to x3 are normal, x4 is binary and x5 has three unordered levels. The frame's column
    "propensity" holds the true propensity score.
    """
    generator = np.random.default_rng(seed)
    x1, x2, x3 = generator.normal(size=(3, n))
    x4, x5 = generator.integers(0, 2, n), generator.integers(1, 4, n)
    level = np.array([2, -1, -4])[x5 - 1]
    prognosis = 1 + level + x1 * x3 if linear else -6 + level + 6 * np.abs(x3 - 1)
    effect = 1 + 2 * x2 * x4 if heterogeneous else np.full(n, 3.0)
    propensity = (
        0.8 * ndtr(3 * prognosis / prognosis.std() - x1 / 2) + 0.05 + generator.random(n) / 10
    )
    covariates = make_numbered_frame("x", [x1, x2, x3, x4]).assign(x5=pd.Categorical(x5))
    ate = 1.0 if heterogeneous else 3.0
    return simulate_treatment_and_outcome(
        generator, covariates, prognosis, propensity, effect, noise, ate
    )


@validate_design_options
def nie_wager(
    n: int = 1000, *, setup: str = "A", p: int = 6, noise: float = 1.0, seed: Seed = 0
) -> Sample:
    """Nie and Wager's (2021) four set-ups, with `p` covariates.

    A has hard nuisances and an easy effect, B is an experiment, C has strong confounding and a
    constant effect, and in D the two arms are unrelated.
    """
    check_option("setup", setup, list("ABCD"))
    check_count("p", p, 5)
    generator = np.random.default_rng(seed)
    x = generator.random((p, n)) if setup == "A" else generator.normal(size=(p, n))
    treated_mean, control_mean = np.maximum(x[:3].sum(axis=0), 0), np.maximum(x[3] + x[4], 0)
    if setup == "A":
        sine = np.sin(np.pi * x[0] * x[1])
        baseline = sine + 2 * (x[2] - 0.5) ** 2 + x[3] + x[4] / 2
        propensity, effect, ate = sine.clip(0.1, 0.9), (x[0] + x[1]) / 2, 0.5
    elif setup == "B":
        baseline = np.maximum(x[0] + x[1], x[2]).clip(0) + control_mean
        propensity, effect = np.full(n, 0.5), x[0] + np.logaddexp(0, x[1])
        ate = _compute_normal_expectation(lambda value: np.logaddexp(0, value))
    elif setup == "C":
        baseline = 2 * np.logaddexp(0, x[:3].sum(axis=0))
        propensity, effect, ate = expit(-x[1] - x[2]), np.ones(n), 1.0
    else:
        baseline = (treated_mean + control_mean) / 2
        propensity = 1 / (1 + np.exp(-x[0]) + np.exp(-x[1]))
        effect, ate = treated_mean - control_mean, (3**0.5 - 2**0.5) / (2 * np.pi) ** 0.5
    untreated = baseline - effect / 2
    return simulate_treatment_and_outcome(
        generator, make_numbered_frame("x", x), untreated, propensity, effect, noise, ate
    )


@validate_design_options
def wager_athey(n: int = 1000, *, setup: int = 3, p: int = 10, seed: Seed = 0) -> Sample:
    """Wager and Athey's (2018) designs: confounding (1), heterogeneity (2) or both (3).

    The surfaces keep their own scales, which grf's generator changes.
    """
    check_count("setup", setup, 1, 3)
    check_count("p", p, 2)
    generator = np.random.default_rng(seed)
    x = generator.random((p, n))
    baseline, propensity = 2 * x[0] - 1, (1 + 20 * x[0] * (1 - x[0]) ** 3) / 4
    if setup == 2:
        baseline, propensity = np.zeros(n), np.full(n, 0.5)
    effect = np.prod(1 + expit(20 * (x[:2] - 1 / 3)), axis=0) * (setup != 1)
    mean_factor = 1 + (np.logaddexp(0, 40 / 3) - np.logaddexp(0, -20 / 3)) / 20
    ate = mean_factor**2 * (setup != 1)
    return simulate_treatment_and_outcome(
        generator, make_numbered_frame("x", x), baseline, propensity, effect, 1.0, ate
    )


@validate_design_options
def kennedy(n: int = 2000, *, setup: int = 1, seed: Seed = 0) -> Sample:
    """Kennedy's (2020) designs, which have no effect.

    Set-up 1 has one covariate, and nuisances with jumps. Set-up 2 has 500 covariates, of which 50
    confound a binary outcome.
    """
    check_count("setup", setup, 1, 2)
    generator = np.random.default_rng(seed)
    if setup == 2:
        columns = generator.normal(size=(500, n))
        linear_predictor = columns[:50].sum(axis=0) / 50**0.5
        frame = make_numbered_frame("x", columns)
        baseline = expit(linear_predictor)
        propensity = expit(linear_predictor / 2)
        sample = simulate_treatment_and_outcome(
            generator, frame, baseline, propensity, np.zeros(n), 0.0, 0.0
        )
        sample.data["y"] = (generator.random(n) < sample.mean).astype(int)
        return sample
    x = generator.uniform(-1, 1, n)
    pieces = [(x + 2) ** 2 / 2, x / 2 + 0.875, 1.075 - 5 * (x - 0.2) ** 2]
    baseline = np.select([x < -0.5, x < 0, x < 0.5], pieces, x + 0.125)
    propensity, noise = 0.1 + 0.8 * (x > 0), 0.2 - 0.1 * np.cos(2 * np.pi * x)
    return simulate_treatment_and_outcome(
        generator, make_numbered_frame("x", [x]), baseline, propensity, np.zeros(n), noise, 0
    )


@validate_design_options
def knaus(n: int = 1000, *, setup: int = 1, seed: Seed = 0) -> Sample:
    """Knaus's teaching designs: a linear effect (1), a sine (2), and a step (3 and 4).

    Set-up 3 is an experiment. Set-up 4 has two covariates, not ten, and little noise.
    """
    check_count("setup", setup, 1, 4)
    generator = np.random.default_rng(seed)
    x = generator.uniform(-np.pi, np.pi, (2 if setup == 4 else 10, n))
    sine = np.sin(x[0])
    propensity = np.full(n, 2 / 3) if setup == 3 else ndtr(sine)
    baseline, noise, ate = sine, 1.0, 0.0
    if setup == 1:
        effect = np.array([0.3, 0.2, 0.1]) @ x[:3]
    elif setup == 2:
        baseline, effect = -sine, 2 * sine
    else:
        effect, noise, ate = 1.0 * (x[0] > -np.pi / 2), 0.5 if setup == 3 else 0.1, 0.75
    return simulate_treatment_and_outcome(
        generator, make_numbered_frame("x", x), baseline, propensity, effect, noise, ate
    )


def _compute_normal_expectation(function: Callable[[np.ndarray], np.ndarray]) -> float:
    points, weights = np.polynomial.hermite_e.hermegauss(60)
    return np.average(function(points), weights=weights)

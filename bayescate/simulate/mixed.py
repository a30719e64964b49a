"""Confounded treatments among many mixed covariates, with response surfaces drawn at random."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from bayescate.errors import check_count, check_option
from bayescate.simulate.sample import (
    Sample,
    Seed,
    simulate_treatment_and_outcome,
    validate_design_options,
)

_Vector = Float[np.ndarray, " rows"]
_SURFACES = ("smooth", "steps", "interactions", "exponential")
_ACTIVE_COUNT = 12


@validate_design_options
def mixed_covariates(
    n: int = 5000,
    *,
    surface: str = "smooth",
    num_covariates: int = 50,
    heterogeneity: float = 2.0,
    coupling: float = 1 / 3,
    noise: float = 1.0,
    seed: Seed = 0,
) -> Sample:
    """Correlated normal, skewed, count, binary and categorical covariates, of which 12 are active.

    Every seed draws new functions as well as new rows. The untreated mean has standard deviation 3,
    and drives treatment. The frame's column "propensity" holds the true propensity score.

    Parameters
    ----------
    surface : {"smooth", "steps", "interactions", "exponential"}
        Curves and their products; thresholds and their products; mostly two- and three-way products
        of both; or curves plus the exponential of a sum.
    heterogeneity
        The standard deviation of the effects, whose mean is 2.
    coupling
        The untreated mean's weight in the effect, relative to 1 for the effect-specific function.
    """
    check_option("surface", surface, _SURFACES)
    check_count("num_covariates", num_covariates, _ACTIVE_COUNT)
    generator = np.random.default_rng(seed)
    covariates = _draw_covariates(generator, n, num_covariates)
    active = generator.permutation(covariates.columns)[:_ACTIVE_COUNT]

    def draw_surface(names: np.ndarray, num_terms: int) -> _Vector:
        return _draw_function(generator, covariates[names], surface, num_terms)

    prognosis, moderation = draw_surface(active[:10], 10), draw_surface(active[6:], 6)
    effect = 2 + heterogeneity * _standardise_values(moderation + coupling * prognosis)
    selection = _standardise_values(prognosis + draw_surface(active[3:9], 4))
    propensity = 0.04 + 0.92 * special.expit(1.5 * selection - generator.uniform(0, 1.5))
    return simulate_treatment_and_outcome(
        generator, covariates, 3 * prognosis, propensity, effect, noise, None
    )


def _draw_covariates(generator: np.random.Generator, n: int, column_count: int) -> pd.DataFrame:
    from scipy import stats  # Slow to import.

    loadings = generator.normal(0, 0.35, (column_count, 4))
    shared = loadings @ generator.normal(size=(4, n))
    latent: np.ndarray = shared + generator.normal(size=(column_count, n))
    latent /= np.sqrt(1 + np.sum(loadings**2, axis=1, keepdims=True))

    def to_categorical(values: _Vector) -> object:
        probabilities = generator.dirichlet(np.full(generator.integers(3, 13), 3.0))
        codes = np.searchsorted(np.cumsum(probabilities)[:-1], special.ndtr(values))
        return pd.Categorical(generator.permutation(len(probabilities))[codes])

    def to_skewed(values: _Vector) -> object:
        return np.exp(values / 2)

    def to_counts(values: _Vector) -> object:
        return stats.poisson.ppf(special.ndtr(values), generator.uniform(2, 8))

    def to_binary(values: _Vector) -> object:
        return (special.ndtr(values) < generator.uniform(0.1, 0.5)).astype(int)

    def to_normal(values: _Vector) -> object:
        return values

    transforms = (
        to_normal,
        to_binary,
        to_skewed,
        to_counts,
        to_binary,
        to_normal,
        to_binary,
        to_skewed,
        to_counts,
        to_categorical,
    )
    return pd.DataFrame(
        {f"x{j + 1}": transforms[j % len(transforms)](values) for j, values in enumerate(latent)}
    )


def _draw_function(
    generator: np.random.Generator, columns: pd.DataFrame, surface: str, num_terms: int
) -> _Vector:
    step_probability = {"steps": 1.0, "interactions": 0.5}.get(surface, 0.0)
    order_probabilities = [0.3, 0.5, 0.2] if surface == "interactions" else [0.7, 0.3, 0.0]

    def draw_term() -> _Vector:
        names = generator.choice(
            columns.columns, 1 + generator.choice(3, p=order_probabilities), replace=False
        )
        factors = [_draw_factor(generator, columns[str(name)], step_probability) for name in names]
        return generator.choice([-1, 1]) * _standardise_values(np.prod(factors, axis=0))

    values = _standardise_values(
        sum(generator.uniform(0.5, 1.5) * draw_term() for _ in range(num_terms))
    )
    if surface == "exponential":
        exponent = _standardise_values(draw_term() + draw_term() + draw_term()).clip(-3, 3)
        values = _standardise_values(values + _standardise_values(np.exp(0.7 * exponent)))
    return values


def _draw_factor(
    generator: np.random.Generator, column: pd.Series, step_probability: float
) -> _Vector:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return generator.normal(size=len(column.cat.categories))[column.cat.codes]
    if column.nunique() == 2:
        return column.to_numpy(float)
    x = _standardise_values(column.to_numpy(float)).clip(-3, 3)
    knot = generator.uniform(-0.8, 0.8)
    if generator.random() < step_probability:
        return 1.0 * (generator.choice([-1, 1]) * (x - knot) > 0)
    curves = x, (x - knot) ** 2, np.sin(2 * (x - knot)), np.maximum(x, knot), np.tanh(2 * x - knot)
    return curves[generator.integers(len(curves))]


def _standardise_values(values: _Vector | float) -> _Vector:
    return np.asarray(values - np.mean(values)) / (np.std(values) or 1)

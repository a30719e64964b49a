"""The variance adjustment for the residual confounding of an estimated propensity score.

An effect's bias is E[(m - m_hat)(e - e_hat)] / Var(z | x), for the outcome's mean m and the
treatment's mean e. The two forests' independent priors make those errors independent. They are
not when outcome and treatment share structure that neither forest has learnt.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from bayescate.data.propensity import PropensityCoding
from bayescate.inference.nuisance_bias import estimate_slope_bias
from bayescate.learners.averages import Design
from bayescate.models.sampler_problem import compute_mean_contrast
from bayescate.results.namespace import get_namespace, promote_on_host
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Chunk, Rows, Term, Values
from bayescate.runtime.stored_classes import store_as


class Moments(NamedTuple):
    """Each row's posterior mean and variance."""

    mean: Float[np.ndarray, " rows"]
    variance: Float[np.ndarray, " rows"]

    @classmethod
    def from_terms(
        cls, terms: tuple[Term, ...], rows: Rows, read: Callable[[Chunk], Values] = Chunk.mean
    ) -> "Moments":
        return cls(*PosteriorFunction(terms, rows, 1, read).reduce_draws(_compute_moments))


class AbstractBiasPrior(abc.ABC):
    """A centred normal prior of that bias, from `max_rows` evenly spaced rows."""

    max_rows: int

    def compute_sd(
        self,
        outcome_model: tuple[Term, ...],
        treatment_model: tuple[Term, ...],
        rows: Rows,
        coding: PropensityCoding,
        has_arms: bool,
    ) -> float:
        """Return the bias's standard deviation, from draws of both models' means at `rows`."""
        row_count = rows.features.num_rows
        rows = rows.take(np.linspace(0, row_count - 1, min(row_count, self.max_rows)).astype(int))
        read = Partial(_read_arm_contrast if has_arms else _read_continuous_contrast, coding)
        treatment = Moments.from_terms(treatment_model, rows._replace(contrast=None), read)
        return abs(self.estimate_bias(outcome_model, treatment, rows, has_arms))

    @abc.abstractmethod
    def estimate_bias(
        self, outcome_model: tuple[Term, ...], treatment: Moments, rows: Rows, has_arms: bool
    ) -> float:
        """Estimate the bias's size, given the moments of the contrast's conditional mean."""


@store_as("estimated_bias_prior")
@dataclass(frozen=True)
class BiasPrior(AbstractBiasPrior):
    """The bias that `aipw` estimates, with the posterior variance as the outcome's error."""

    max_rows: int = 8192

    def estimate_bias(
        self, outcome_model: tuple[Term, ...], treatment: Moments, rows: Rows, has_arms: bool
    ) -> float:
        # Each arm counts by the share of such rows for which it is imputed.
        imputed_rows = rows._replace(contrast=-treatment.mean * has_arms)
        prognosis, residual = (
            Moments.from_terms(outcome_model, imputed_rows),
            rows.contrast - treatment.mean,
        )
        design = Design(np.ones(len(residual)))
        if rows.group is not None:
            design = Design(design.weight, rows.group, int(rows.group.max()) + 1)
        # The outcome's residuals would only remove the treatment's effect, which `prognosis` lacks.
        means, residuals = np.array(
            [[prognosis.mean, treatment.mean], [0 * residual, residual]], float
        )
        return float(estimate_slope_bias(means, residuals, prognosis.variance, design).mean())


def draw_bias(
    standard_deviation: float, count: int, seed: int, part_index: int
) -> Float[np.ndarray, "draws 1"]:
    """Centred exactly, so that they widen intervals and move no estimate."""
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(4 + part_index,)))
    normal = generator.standard_normal((count, 1), np.float32)
    return np.float32(standard_deviation) * (normal - normal.mean())


def _read_arm_contrast(coding: PropensityCoding, chunk: Chunk) -> Values:
    return compute_mean_contrast(coding.convert_fitted(promote_on_host(chunk.mean())), True)


def _read_continuous_contrast(coding: PropensityCoding, chunk: Chunk) -> Values:
    return compute_mean_contrast(coding.convert_fitted(promote_on_host(chunk.mean())), False)


def _compute_moments(values: Values) -> Float[np.ndarray, "2 rows"]:
    """Return each row's mean and variance over the draws."""
    values = promote_on_host(values)
    return get_namespace(values).stack([values.mean(axis=0), values.var(axis=0)])

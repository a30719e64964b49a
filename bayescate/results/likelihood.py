"""The interface between a likelihood and the models and fits that use it."""

import abc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from bayescate.data.values import Outcome
from bayescate.errors import InputError
from bayescate.kernels import AbstractKernel
from bayescate.results.composition import build_difference, build_ratio
from bayescate.results.diagnostics import Draws
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Chunk, Rows, Term, Values

Kernels = dict[str, AbstractKernel]
RowDraws = Float[np.ndarray, "chain draw rows"]

PART_PREFIXES = ("", "hurdle_")
"""The prefixes of the terms' names, in each independent part of a model."""


class FittedModel(NamedTuple):
    """A model's draws by term, with the fitted rows and their known precisions.

    Attributes
    ----------
    predictors
        The terms of each part's linear predictor.
    """

    outcome: Outcome
    terms: Mapping[str, Any]
    predictors: tuple[tuple[Term, ...], ...]
    chains: int
    rows: Rows
    precision: Float[np.ndarray, " rows"] | None

    def build_predictor(self, rows: Rows) -> PosteriorFunction:
        return PosteriorFunction(self.predictors[0], rows, self.chains)


class Part(NamedTuple):
    """An independent part of a model, and the mask of the rows that it describes."""

    likelihood: "AbstractLikelihood"
    outcome: Outcome
    mask: Bool[np.ndarray, " rows"]


def select_part_draws(draws: Mapping[str, Any], part_index: int) -> dict[str, Any]:
    """Return one part's draws by term, without their prefix."""
    prefix = PART_PREFIXES[part_index]
    return {k.removeprefix(prefix): value for k, value in draws.items() if k.startswith(prefix)}


class AbstractLikelihood(abc.ABC):
    """The distribution of the outcome given the linear predictor, which is the sum of the terms.

    A subclass is a frozen dataclass under `store_as`, and its fields are saved with the fit. The
    default methods are those of an identity link on the standardised outcome.

    Attributes
    ----------
    has_identity_link
        Whether the mean is linear in the terms, so that effects do not depend on the other terms.
    has_noise_scale
        Whether the predictor has noise of an unknown variance.
    is_location_scale
        Whether that noise leaves the mean alone, so `precision=` and `variance_forest=` can apply.
    has_equal_precision
        Whether its kernels leave all rows with one precision, as `MetropolisHastings` may assume.
    needs_variance_forest
        Whether the model has a variance forest even if the caller asks for none.
    """

    has_noise_scale: ClassVar[bool]
    has_equal_precision: ClassVar[bool]
    is_location_scale: ClassVar[bool] = False
    needs_variance_forest: ClassVar[bool] = False
    noise_name: ClassVar[str] = "Noise standard deviation"

    @property
    def has_identity_link(self) -> bool:
        return False

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> tuple[Self, Outcome]:
        """Validate the outcome. Return the likelihood, and the outcome as that scales it."""
        return cls(), outcome

    def list_parts(self, outcome: Outcome) -> list[Part]:
        """List the independent parts of the model. The first one's outcome is `outcome`."""
        return [Part(self, outcome, np.ones(len(outcome.values), bool))]

    def transform_outcome(self, outcome: Outcome) -> Outcome:
        """Return the outcome from which bins and priors are calibrated."""
        return outcome

    def encode_outcome(self, outcome: Outcome) -> Float[np.ndarray, " rows"]:
        """Return the values that the kernels read as `Data.outcome`."""
        return outcome.standardize()

    def build_kernels(
        self, outcome: Outcome, noise_kernels: Kernels, treatment: tuple[str, str] | None
    ) -> Kernels:
        """Return the kernels that follow those of the mean, given the model's for its noise.

        `treatment` names the contrast and its unconfounded part in `Data.columns`, if there is one.
        """
        return noise_kernels

    def get_predictor_unit(self, outcome: Outcome) -> float:
        """Return the factor by which terms, such as random effects, are reported."""
        return outcome.scale

    def build_mean_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        """Apply the inverse link to the predictor, and restore the outcome's units."""
        predictor, outcome = model.build_predictor(rows), model.outcome
        return replace(predictor, scale=outcome.scale, offset=outcome.centre)

    def build_arm_function(self, means: PosteriorFunction, contrast: float) -> PosteriorFunction:
        """Return the mean potential outcome at one contrast, given `build_mean_function`'s."""
        return replace(means, read=Partial(means.read, contrast=contrast))

    def build_effect_function(
        self, means: PosteriorFunction, scale: str, treatment_unit: float | None
    ) -> PosteriorFunction:
        """Return the CATE on a valid `scale`. `treatment_unit` is None if there are two arms."""
        if scale == "ratio":
            return build_ratio(means)
        if means.read is not Chunk.mean:
            return build_difference(means, treatment_unit)
        return replace(means, read=_get_slope, scale=means.scale / (treatment_unit or 1), offset=0)

    def describe_scale(self, outcome: Outcome, scale: str, is_continuous: bool) -> str:
        """Return the estimand's suffix for an effect on `scale`, or raise `InputError`."""
        if scale == "ratio":
            if is_continuous or outcome.values.min() < 0:
                raise InputError("scale='ratio' needs two arms, and no negative outcome.")
            return ", as a ratio of means"
        location = "" if self.has_identity_link else ", at the mean treatment"
        return f" per unit of treatment{location}" if is_continuous else ""

    @abc.abstractmethod
    def describe_distribution(self, model: FittedModel) -> str:
        """Return the summary's description of the likelihood."""

    def summarize_parameters(self, model: FittedModel) -> dict[str, Draws]:
        """Return the draws of the likelihood's scalar parameters, by name."""
        return {}

    def list_warnings(self, model: FittedModel) -> list[str]:
        """Return the messages about effects that this likelihood may hide in a causal fit."""
        return []

    def build_noise_function(self, model: FittedModel, rows: Rows) -> PosteriorFunction:
        """Return the quantity that `noise_name` names, without the known precisions."""
        raise InputError(
            f"A {self.describe_distribution(model)} fit has no noise level to estimate."
        )

    @abc.abstractmethod
    def compute_log_density(self, model: FittedModel) -> RowDraws:
        """Return the log density of each fitted row's outcome."""

    @abc.abstractmethod
    def simulate_outcomes(self, model: FittedModel, generator: np.random.Generator) -> RowDraws:
        """Draw from the predictive distribution of each fitted row."""


def _get_slope(chunk: Chunk) -> Values:
    return chunk.slope

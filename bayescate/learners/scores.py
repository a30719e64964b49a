"""Doubly robust scores, and the sensitivity bound for unobserved confounding.

These functions take NumPy or JAX arrays, and return the same type. Arms are on the first axis.
"""

from typing import Any, NamedTuple

from jaxtyping import Float, Int

AnyArray = Any
"""A NumPy or JAX array. A function that takes these returns the same type."""

RowVector = Float[AnyArray, " rows"]


class Score(NamedTuple):
    """An effect is the ratio of these two columns' means, over all rows or within a group."""

    numerator: RowVector
    denominator: RowVector


class Observed(NamedTuple):
    """The outcome and the arm, with cross-fitted predictions of both.

    Attributes
    ----------
    floor
        For each arm, the lower bound at which propensity scores are clipped.
    """

    outcome: RowVector
    arm: Int[AnyArray, " rows"]
    propensity: Float[AnyArray, "arms rows"]
    arm_outcome: Float[AnyArray, "arms rows"]
    floor: Float[AnyArray, " arms"]

    def compute_inverse_propensity(self, arm: int) -> RowVector:
        return 1 / self.propensity[arm].clip(min=self.floor[arm])

    def compute_pseudo_outcome(self, arm: int) -> RowVector:
        """Compute the AIPW pseudo-outcome, whose conditional mean is the outcome's under `arm`."""
        residual = (self.arm == arm) * (self.outcome - self.arm_outcome[arm])
        return self.arm_outcome[arm] + residual * self.compute_inverse_propensity(arm)

    def effect(self, arm: int = 1, control: int = 0) -> Score:
        """Compute the score of the average treatment effect (ATE)."""
        difference = self.compute_pseudo_outcome(arm) - self.compute_pseudo_outcome(control)
        return Score(difference, get_array_namespace(difference).ones_like(difference))

    def compute_att_score(self, arm: int = 1, other: int = 0) -> Score:
        """Compute the score of `arm` minus `other`, among the rows in `arm` (ATT)."""
        weight = self.compute_representer(arm, other, among=arm)[0]
        numerator = weight * (self.outcome - self.arm_outcome[other])
        return Score(numerator, (self.arm == arm).astype(numerator.dtype))

    def compute_pairwise_propensity(self, arm: int = 1, control: int = 0) -> RowVector:
        """Compute the probability of `arm`, given that a row is in `arm` or in `control`."""
        pair_probability = self.propensity[arm] + self.propensity[control]
        return self.propensity[arm] / (pair_probability + (pair_probability == 0))

    def compute_residuals(self, arm: int = 1, control: int = 0) -> tuple[RowVector, RowVector]:
        """Compute outcome and treatment residuals within two arms. They are zero in other arms."""
        share = self.compute_pairwise_propensity(arm, control)
        mean = share * self.arm_outcome[arm] + (1 - share) * self.arm_outcome[control]
        is_in_pair = (self.arm == arm) | (self.arm == control)
        return is_in_pair * (self.outcome - mean), is_in_pair * ((self.arm == arm) - share)

    def compute_representer(
        self, arm: int, other: int, among: int | None
    ) -> tuple[RowVector, RowVector]:
        """Compute the Riesz representer, and the effect functional applied to it.

        Both are for `arm` minus `other`: over all rows or, if `among` names one of the two, over
        that arm and multiplied by its proportion.
        """
        population = 1 if among is None else self.propensity[among]
        arm_weight, other_weight = (
            1 if level == among else population * self.compute_inverse_propensity(level)
            for level in (arm, other)
        )
        is_in_population = 1 if among is None else self.arm == among
        representer = (self.arm == arm) * arm_weight - (self.arm == other) * other_weight
        return representer, is_in_population * (arm_weight + other_weight)


def get_array_namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    namespaces = [array.__array_namespace__() for array in arrays if array is not None]
    return min(namespaces, key=lambda module: module.__name__)


def confounding_scale(
    observed: Observed, weight: RowVector, arm: int = 1, other: int = 0, among: int | None = None
) -> tuple[Float[AnyArray, ""], RowVector]:
    """Compute S in Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis's bound, and its influence.

    A confounder that explains fractions a of the outcome's residual variance and b of the
    representer's biases the estimate by at most ``S * sqrt(a * b / (1 - b))``.
    """
    xp = get_array_namespace(observed.outcome, weight)
    weight = weight / weight.sum()
    fitted = xp.take_along_axis(observed.arm_outcome, observed.arm[None], axis=0)[0]
    squared_residuals = (observed.outcome - fitted) ** 2
    representer, representer_effect = observed.compute_representer(arm, other, among)
    population_fraction = 1 if among is None else weight @ (observed.arm == among)
    debiased = (2 * representer_effect - representer**2) / population_fraction**2
    plug_in = (representer / population_fraction) ** 2
    # The debiased mean square can be negative when a few weights are extreme.
    moments = xp.where(weight @ debiased > 0, debiased, plug_in)
    residual_variance, representer_moment = weight @ squared_residuals, weight @ moments
    scale = xp.sqrt(residual_variance * representer_moment)
    return scale, (
        residual_variance * (moments - representer_moment)
        + representer_moment * (squared_residuals - residual_variance)
    ) / xp.where(scale > 0, 2 * scale, 1)

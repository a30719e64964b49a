"""Inference from the augmented inverse propensity weighted (AIPW) scores of discrete arms."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from bayescate.data.observations import Observations
from bayescate.errors import InputError
from bayescate.inference.balance import compute_balance_adjustment
from bayescate.inference.nuisance_bias import average_arms, estimate_selection_slope
from bayescate.learners import averages
from bayescate.learners.scores import Observed, Score
from bayescate.models.doubly_robust.nuisances import Nuisances
from bayescate.results.score_inference import AbstractScoreInference, Influence

# The default floor is 0.01, or a tenth of the arm's share if that is less.
_DEFAULT_FLOOR, _SHARE_DIVISOR = 0.01, 10
_MAX_CLIPPED_SHARE = 0.05


def compute_propensity_floor(
    observations: Observations, clip: float | None
) -> Float[np.ndarray, " arms"]:
    """Compute, for each arm, the minimum propensity score to divide by."""
    arm = observations.treatment_values
    shares = np.bincount(arm, observations.design.weight) / len(arm)
    default = np.minimum(_DEFAULT_FLOOR, shares / _SHARE_DIVISOR)
    return default if clip is None else np.full(len(shares), clip)


@dataclass(frozen=True, eq=False, repr=False)
class AipwInference(AbstractScoreInference):
    """Scores from each arm's cross-fitted propensity score and mean outcome."""

    nuisances: Nuisances
    floor: Float[np.ndarray, " arms"]

    @cached_property
    def observed(self) -> Observed:
        rows, nuisances = self.observations, self.nuisances
        predictions = nuisances.propensity_scores, nuisances.means
        return Observed(rows.outcome.values, rows.treatment_values, *predictions, self.floor)

    @property
    def is_clipped(self) -> Bool[np.ndarray, "arms rows"]:
        return self.nuisances.propensity_scores < self.floor[:, None]

    def compute_score(self, target: str, arm_index: int) -> Score:
        observed = self.observed
        if target == "all":
            return observed.effect(arm_index)
        if target == "treated":
            return observed.compute_att_score(arm_index, 0)
        if target == "control":
            numerator, denominator = observed.compute_att_score(0, arm_index)
            return Score(-numerator, denominator)
        in_pair = np.isin(observed.arm, [0, arm_index])
        weight = self.observations.design.weight * in_pair
        outcome, treatment = (
            in_pair * (residual - np.average(residual, weights=weight))
            for residual in observed.compute_residuals(arm_index)
        )
        return Score(outcome * treatment, treatment**2)

    def compute_bias(self, target: str, arm_index: int) -> Float[np.ndarray, " rows"] | None:
        if (errors := self.nuisances.mean_errors) is None:
            return None
        # In the outcome's standard deviations, so that no square overflows.
        outcome, observed = self.observations.outcome, self.observed
        means = (observed.arm_outcome - outcome.centre) / outcome.scale
        design = self.observations.design
        slope = estimate_selection_slope(observed._replace(arm_outcome=means), design, arm_index)
        share = observed.compute_pairwise_propensity(arm_index)
        if target in ("treated", "control"):
            share = np.full_like(share, target == "treated")
        elif target == "overlap":
            # The residual is from the marginal mean, which weights each arm by its own share.
            share = 1 - share
        variance = average_arms((errors[[0, arm_index]] / outcome.scale) ** 2, share)
        return outcome.scale * slope * variance

    def compute_adjustment(self, target: str, arm_index: int) -> Float[np.ndarray, " rows"] | None:
        if target == "overlap":
            return None
        among = {"all": None, "treated": arm_index, "control": 0}[target]
        weight = self.observations.design.weight
        return compute_balance_adjustment(self.observed, weight, arm_index, among)

    def compute_loss_scores(self, arm: Hashable | None) -> dict[str, Score]:
        outcome, treatment = self.observed.compute_residuals(self.get_arm_index(arm))
        return super().compute_loss_scores(arm) | {"r": Score(outcome * treatment, treatment**2)}

    def compute_influence(
        self,
        target: str,
        arm_index: int,
        group: Int[np.ndarray, " rows"],
        group_count: int,
        errors: str,
    ) -> Influence:
        if target != "overlap":
            return super().compute_influence(target, arm_index, group, group_count, errors)
        design, residuals = self.observations.design, self.observed.compute_residuals(arm_index)
        design = design._replace(weight=design.weight * np.isin(self.observed.arm, [0, arm_index]))
        effects, terms = averages.compute_slope_influence(
            *residuals, design, group, group_count, errors
        )
        if not np.isfinite(effects).all():
            raise InputError("No overlap: the covariates determine the treatment.")
        return effects, terms

    def list_warnings(self) -> list[str]:
        rows, messages = self.observations, []
        share = np.average(self.is_clipped.any(axis=0), weights=rows.design.weight)
        if share > _MAX_CLIPPED_SHARE:
            messages.append(
                f"Poor overlap: {share:.0%} of rows have a propensity score that was clipped, so "
                "their effects are extrapolated. Consider ate(target='overlap'), or the effect on "
                "the treated or the controls."
            )
        propensity = np.choose(rows.treatment_values, self.nuisances.propensity_scores)
        if self.nuisances.propensity_source == "given" and (count := np.sum(propensity < 1e-6)):
            messages.append(
                f"propensity= is below 1e-6 for the arm that {count:,} rows received. Check that "
                "it is the probability of the treated arm."
            )
        return messages + super().list_warnings()

    def list_facts(self) -> dict[str, str]:
        nuisances, levels = self.nuisances, self.levels
        scores = nuisances.propensity_scores[len(levels) == 2 :]
        low, high = scores.min(), scores.max()
        floors = " or ".join(dict.fromkeys(f"{floor:.2g}" for floor in self.floor))
        r_squared = (f"{self._compute_r_squared(k):.2f} in {arm!r}" for k, arm in enumerate(levels))
        return super().list_facts() | {
            "Propensity": f"{nuisances.propensity_source}; {low:.3g} to {high:.3g}",
            "Clipped": f"{self.is_clipped.any(axis=0).sum():,} rows give an arm under {floors}",
            "Outcome": f"{nuisances.outcome_source}; R-squared {', '.join(r_squared)}",
        }

    def _compute_r_squared(self, arm_index: int) -> float:
        """Evaluate an arm's outcome model on the rows of that arm."""
        values = self.observations.outcome.values
        rows = self.observations.treatment_values == arm_index
        weight, values = self.observations.design.weight[rows], values[rows]
        total = weight @ (values - np.average(values, weights=weight)) ** 2
        unexplained = weight @ (values - self.nuisances.means[arm_index, rows]) ** 2
        return 1 - unexplained / total if np.ptp(values) else 0.0

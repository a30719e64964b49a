"""The first stage of a doubly robust estimator: each arm's propensity score and mean outcome."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from bayescate.data import known
from bayescate.data.observations import Observations
from bayescate.data.regressors import Regressors
from bayescate.errors import InputError
from bayescate.learners.scores import AnyArray, Observed, RowVector, get_array_namespace
from bayescate.models.doubly_robust.cross_fitting import CrossFitting, CrossFittingStage
from bayescate.models.doubly_robust.inference import compute_propensity_floor
from bayescate.models.doubly_robust.nuisances import Nuisances, compute_fingerprint
from bayescate.models.regressions import Regression, RegressionOutput, Target
from bayescate.runtime.padding import pad_axis

_ByArm = Float[AnyArray, "arms rows"]


class OutcomeUnits(NamedTuple):
    """The origin and the unit in which a problem holds the outcome."""

    origin: float
    unit: float

    @classmethod
    def from_observations(cls, observations: Observations, model: Regression) -> "OutcomeUnits":
        """Map an outcome with two values to 0 and 1, and standardise any other if `model` allows.

        Standardised values survive rounding to float32. A model that runs on the host, whose
        penalty may depend on the scale, gets the user's units.
        """
        values = observations.outcome.values
        low, high = values.min(), values.max()
        if ((values == low) | (values == high)).all():
            return cls(low, high - low)
        if not model.is_traceable:
            return cls(0.0, 1.0)
        return cls(values.mean(), (high - low) * np.std((values - low) / (high - low)))

    def standardize(self, values: Float[np.ndarray, "*rows"]) -> Float[np.ndarray, "*rows"]:
        return (values - self.origin) / self.unit

    def restore_units(self, values: Float[np.ndarray, "*rows"]) -> Float[np.ndarray, "*rows"]:
        return self.origin + self.unit * np.asarray(values, float)


class NuisanceOutput(NamedTuple):
    """The nuisance functions at the padded rows, with the means in `OutcomeUnits`.

    Attributes
    ----------
    variances
        The variances of the means, if their model gives them.
    outcome_fits
        If requested, each arm's own regression, with its model.
    """

    propensity: _ByArm
    means: _ByArm
    variances: _ByArm | None = None
    outcome_fits: tuple[RegressionOutput, ...] = ()


class NuisanceStage(eqx.Module):
    """The padded rows, and the regressions of the nuisance functions that the user did not supply.

    Attributes
    ----------
    cross_fitting
        Its targets are those of the propensity score, and then each arm's outcome.
    outcome, known_means
        In `OutcomeUnits`.
    infers_means
        Whether `known_means` is one row, the mean over both arms, from which theirs are inferred.
    floor
        For each arm, the minimum propensity score to divide by.
    """

    cross_fitting: CrossFittingStage
    outcome: RowVector
    arm: Int[AnyArray, " rows"]
    weight: RowVector
    floor: Float[AnyArray, " arms"]
    known_propensity: _ByArm | None
    known_means: _ByArm | None
    num_arms: int = eqx.field(static=True)
    infers_means: bool = eqx.field(static=True)

    def run(self, returns_outcome_models: bool = False) -> NuisanceOutput:
        xp = get_array_namespace(self.outcome)
        outputs = self.cross_fitting.run(returns_outcome_models)
        first_outcome = len(outputs) - (self.num_arms if self.known_means is None else 0)
        propensity, means = self.known_propensity, self.known_means
        if propensity is None:
            propensity = normalize_propensity([each.held_out for each in outputs[:first_outcome]])
        variances = None
        if means is None:
            means = xp.stack([each.held_out for each in outputs[first_outcome:]])
            if outputs[-1].variance is not None:
                variances = xp.stack([each.variance for each in outputs[first_outcome:]])
        elif self.infers_means:
            means = known.infer_arm_means(self.outcome, self.arm, self.weight, propensity, means[0])
        fits = outputs[first_outcome:] if returns_outcome_models else []
        output = NuisanceOutput(propensity, means, variances, tuple(fits))
        if (smoother := self.cross_fitting.smoother) is None:
            return output
        means, variances = self._pool_arms(output)
        residual = self.outcome - self._select_observed_arm(means)
        correction, variance_factor = smoother.compute_correction(
            residual, self._select_observed_arm(variances)
        )
        return output._replace(means=means + correction, variances=variance_factor * variances)

    def _pool_arms(self, output: NuisanceOutput) -> tuple[_ByArm, _ByArm]:
        """Blend each arm's model with one of all arms by held-out loss. Also return the variances.

        The pooled model has more rows, so it detects weaker confounders.
        """
        xp, observed = get_array_namespace(self.outcome), self.make_observed(output)
        scores = xp.stack([observed.compute_pseudo_outcome(k) for k in range(self.num_arms)])
        arm_means = xp.average(scores, axis=1, weights=self.weight)
        pooled = self.cross_fitting.fit_adjusted_outcome(arm_means[self.arm], self.weight)
        weight = self.weight * (self.arm == xp.arange(self.num_arms)[:, None])
        split = self.cross_fitting.splits[0]
        is_training = split.fold[:, None] != xp.arange(split.num_folds)

        def average_other_folds(values: _ByArm) -> _ByArm:
            return ((weight * values) @ is_training / (weight @ is_training))[:, split.fold]

        residual, difference = self.outcome - pooled.held_out, output.means - pooled.held_out
        difference = difference - average_other_folds(difference)
        intercept = average_other_folds(residual)
        covariance = average_other_folds(difference * (residual - intercept))
        blend_weight = (covariance / (average_other_folds(difference**2) + 1e-20)).clip(0, 1)
        means = pooled.held_out + intercept + blend_weight * difference
        errors = blend_weight * xp.sqrt(output.variances)
        return means, (errors + (1 - blend_weight) * xp.sqrt(pooled.variance)) ** 2

    def _select_observed_arm(self, values: _ByArm) -> RowVector:
        return get_array_namespace(values).take_along_axis(values, self.arm[None], axis=0)[0]

    def make_observed(self, output: NuisanceOutput) -> Observed:
        """Collect the arrays from which doubly robust scores are computed, in `OutcomeUnits`."""
        return Observed(self.outcome, self.arm, output.propensity, output.means, self.floor)


@dataclass(frozen=True, eq=False)
class PreparedNuisances:
    """A `NuisanceStage`, and the host data that convert its output to `Nuisances`."""

    stage: NuisanceStage
    units: OutcomeUnits
    observations: Observations
    plan: CrossFitting
    known_propensity: _ByArm | None
    known_means: _ByArm | None

    def build_fit_fields(
        self, output: NuisanceOutput
    ) -> tuple[Observations, int, Nuisances, float | None, Float[np.ndarray, " arms"]]:
        """Return the fields of a `DoublyRobustFit`."""
        plan = self.plan
        return self.observations, plan.seed, self.finish(output), plan.clip, self.stage.floor

    def finish(self, output: NuisanceOutput) -> Nuisances:
        """Remove the padding and restore the units. Supplied values are returned unrounded."""
        observations, plan = self.observations, self.plan
        if plan.nuisances is not None:
            return plan.nuisances
        num_rows = len(observations.treatment_values)
        propensity: _ByArm = self.known_propensity
        means: _ByArm = self.known_means
        fits_propensity, fits_outcome = propensity is None, means is None
        if fits_propensity:
            propensity = np.array(output.propensity[:, :num_rows], float)
        if fits_outcome or self.stage.infers_means:
            means = self.units.restore_units(output.means[:, :num_rows])
        errors = None
        if fits_propensity and output.variances is not None:
            errors = self.units.unit * np.sqrt(output.variances[:, :num_rows], dtype=float)
        return Nuisances(
            propensity,
            means,
            observations.levels,
            observations.covariates.index,
            plan.describe_model("propensity_model", observations) if fits_propensity else "given",
            plan.describe_model("outcome_model", observations) if fits_outcome else "given",
            compute_fingerprint(observations),
            tuple(observations.covariates) if fits_propensity else None,
            errors,
        )


def prepare_nuisances(
    plan: CrossFitting, observations: Observations, regressors: Regressors
) -> PreparedNuisances:
    """Read the nuisance functions that `plan` supplies, and prepare regressions for the others."""
    propensity, means = _read_known_nuisances(plan, observations)
    if plan.repeats > 1 and propensity is not None and means is not None:
        raise InputError("The nuisances are all given, so repeats= has nothing to repeat.")
    units = OutcomeUnits.from_observations(observations, plan.get_model("outcome_model"))
    targets = make_propensity_targets(observations) if propensity is None else []
    if means is None:
        targets += make_arm_outcome_targets(observations, units)
    cross_fitting = CrossFittingStage((), (), (), (), ())
    if plan.nuisances is None:
        cross_fitting = plan.prepare_stage(observations, regressors, targets)
    stage = NuisanceStage(
        cross_fitting=cross_fitting,
        outcome=pad_axis(units.standardize(observations.outcome.values)),
        arm=pad_axis(observations.treatment_values),
        weight=pad_axis(observations.design.weight),
        floor=compute_propensity_floor(observations, plan.clip),
        known_propensity=None if propensity is None else pad_axis(propensity),
        known_means=None if means is None else pad_axis(units.standardize(means)),
        num_arms=len(observations.levels),
        infers_means=plan.expected_outcome is not None,
    )
    return PreparedNuisances(stage, units, observations, plan, propensity, means)


def make_propensity_targets(observations: Observations) -> list[Target]:
    """Make a target for each arm against the rest; of two arms, only for the treated arm."""
    count, weight = len(observations.levels), pad_axis(observations.design.weight)
    arms = [1] if count == 2 else range(count)
    indicators = (pad_axis(1.0 * (observations.treatment_values == arm)) for arm in arms)
    return [Target("propensity_model", values, weight, np.True_) for values in indicators]


def make_outcome_target(
    observations: Observations,
    units: OutcomeUnits,
    row_mask: Bool[np.ndarray, " rows"] | bool = True,
    option: str = "outcome_model",
) -> Target:
    values = units.standardize(observations.outcome.values)
    is_binary = ((values == 0) | (values == 1)).all()
    weight = pad_axis(observations.design.weight * row_mask)
    return Target(option, pad_axis(values), weight, is_binary)


def make_arm_outcome_targets(
    observations: Observations, units: OutcomeUnits, option: str = "outcome_model"
) -> list[Target]:
    masks = (observations.treatment_values == arm for arm in range(len(observations.levels)))
    return [make_outcome_target(observations, units, mask, option) for mask in masks]


def normalize_propensity(held_out: Sequence[RowVector]) -> _ByArm:
    """Compute every arm's propensity score from the fits of `make_propensity_targets`."""
    xp = get_array_namespace(*held_out)
    propensity = xp.stack(held_out).clip(0, 1)
    if len(propensity) == 1:
        return xp.concat([1 - propensity, propensity])
    return (propensity + 1e-12) / (propensity + 1e-12).sum(axis=0)


def _read_known_nuisances(
    plan: CrossFitting, observations: Observations
) -> tuple[_ByArm | None, _ByArm | None]:
    """Return the supplied propensity scores and mean outcomes, in the user's units."""
    if plan.nuisances is not None:
        plan.nuisances.check_rows(observations)
        return plan.nuisances.propensity_scores, plan.nuisances.means
    scores = plan.propensity
    propensity = None if scores is None else known.read_propensities(observations, scores)
    if plan.arm_outcomes is not None:
        return propensity, known.read_arm_means(observations, plan.arm_outcomes)
    if plan.expected_outcome is not None:
        mean = known.read_mean(observations, "expected_outcome", plan.expected_outcome)
        return propensity, mean[None]
    return propensity, None

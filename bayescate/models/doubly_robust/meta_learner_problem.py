"""The pure part of the meta-learners: nuisance functions, pseudo-outcomes and their regressions."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from bayescate.errors import InputError
from bayescate.learners.scores import AnyArray, Observed, RowVector, get_array_namespace
from bayescate.models.doubly_robust.nuisance_stage import NuisanceOutput, NuisanceStage
from bayescate.models.regressions import (
    AbstractRegressionProblem,
    AbstractRegressor,
    FoldSplit,
    Request,
    Target,
    fit_regressions,
)

_MIN_TREATMENT_RESIDUAL = 1e-6


class MetaLearnerOutput(NamedTuple):
    """The nuisance functions, and the `RegressionOutput` fields of each target of the last stage.

    Attributes
    ----------
    has_overlap
        Whether every target of the last stage has weighted rows in at least two folds.
    """

    nuisances: NuisanceOutput
    held_out: tuple[RowVector, ...]
    models: tuple[Any, ...]
    has_overlap: Bool[AnyArray, ""]


class MetaLearnerProblem(AbstractRegressionProblem):
    """Both stages of a meta-learner.

    Attributes
    ----------
    regressor, regressor_index
        The last stage's regressor; or None, and the index of the first stage's that it reuses.
    outcome_targets
        The S- and T-learners' targets. A T-learner with none reuses the first stage's models.
    target_scale
        The factor by which the pseudo-outcomes are multiplied.
    """

    nuisances: NuisanceStage
    regressor: AbstractRegressor | None
    split: FoldSplit
    outcome_targets: tuple[Target, ...]
    target_scale: Float[AnyArray, ""]
    method: str = eqx.field(static=True)
    regressor_index: int | None = eqx.field(static=True)

    def compute_output(self) -> MetaLearnerOutput:
        if self.method == "T" and not self.outcome_targets:
            first = self.nuisances.run(returns_outcome_models=True)
            held_out, models, _ = zip(*first.outcome_fits, strict=True)
            return MetaLearnerOutput(first._replace(outcome_fits=()), held_out, models, np.True_)
        nuisances, xp = self.nuisances.run(), get_array_namespace(self.split.fold)
        observed, targets = self.nuisances.make_observed(nuisances), list(self.outcome_targets)
        for arm in () if targets else range(1, self.nuisances.num_arms):
            targets += self._make_effect_targets(observed, arm)
        has_overlap = xp.stack([self._has_two_folds(target) for target in targets]).all()
        if xp is np:
            validate_overlap(has_overlap)
        regressor = self._get_regressor()
        requests = [Request(regressor, each, self.split, returns_model=True) for each in targets]
        held_out, models, _ = zip(*fit_regressions(requests), strict=True)
        return MetaLearnerOutput(nuisances, held_out, models, has_overlap)

    def _make_effect_targets(self, observed: Observed, arm: int) -> list[Target]:
        """Make the X-, R- or DR-learner's targets for one arm against the control."""

        def make_target(values: RowVector, weight: RowVector | float = 1.0) -> Target:
            return Target("effect_model", values, self.nuisances.weight * weight)

        scale = self.target_scale
        if self.method == "DR":
            return [make_target(scale * observed.effect(arm).numerator)]
        if self.method == "R":
            outcome, treatment = observed.compute_residuals(arm)
            is_informative = abs(treatment) > _MIN_TREATMENT_RESIDUAL
            ratio = outcome / get_array_namespace(treatment).where(is_informative, treatment, 1)
            return [make_target(scale * ratio, is_informative * treatment**2)]
        outcome, means = observed.outcome, observed.arm_outcome
        return [
            make_target(scale * (outcome - means[0]), observed.arm == arm),
            make_target(scale * (means[arm] - outcome), observed.arm == 0),
            # A regression of the propensity scores, so that new rows need none supplied.
            make_target(observed.compute_pairwise_propensity(arm)),
        ]

    def _has_two_folds(self, target: Target) -> Bool[AnyArray, ""]:
        fold, is_used = self.split.fold, target.weight > 0
        return (is_used & (fold != fold[is_used.argmax()])).any()

    def _get_regressor(self) -> AbstractRegressor:
        if self.regressor_index is not None:
            return self.nuisances.cross_fitting.regressors[self.regressor_index]
        assert self.regressor is not None
        return self.regressor


def validate_overlap(has_overlap: Bool[np.ndarray, ""]) -> None:
    if not has_overlap:
        raise InputError("No overlap: the covariates determine the treatment.")

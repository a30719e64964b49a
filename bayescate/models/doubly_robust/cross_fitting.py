"""Cross-fitting: each row is predicted by models trained without it and without its cluster."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Int

from bayescate.data import known
from bayescate.data.assignment import find_assignment_groups, find_matched_sets
from bayescate.data.memory import require_memory
from bayescate.data.observations import AnyTreatment, Observations
from bayescate.data.regressors import Regressors
from bayescate.data.sampling import draw_folds, encode_labels
from bayescate.data.table import Role, Roles
from bayescate.errors import InputError, check_count, check_number, check_seed
from bayescate.learners import Automatic
from bayescate.learners.scores import RowVector, get_array_namespace
from bayescate.models.doubly_robust.debiasing import ResidualSmoother
from bayescate.models.doubly_robust.fixed_effects import (
    FixedEffects,
    LevelAdjustment,
    adjust_target,
)
from bayescate.models.doubly_robust.nuisances import Nuisances
from bayescate.models.estimator import derive_stage_seed
from bayescate.models.options import Options
from bayescate.models.regressions import (
    AbstractRegressor,
    FoldSplit,
    Model,
    Regression,
    RegressionOutput,
    Request,
    Target,
    fit_regressions,
    read_model,
)
from bayescate.models.regressions.built_in import BuiltIn
from bayescate.runtime.padding import pad_axis

_DEFAULT_FOLDS, _MAX_FOLDS = 5, 50
_EXCLUDED_OPTIONS = {
    "nuisances": ["propensity", "propensity_model", "arm_outcomes", "outcome_model"],
    "expected_outcome": ["arm_outcomes", "outcome_model", "nuisances"],
    "arm_outcomes": ["outcome_model"],
    "propensity": ["propensity_model"],
}


class CrossFittingStage(eqx.Module):
    """Targets to cross-fit, as part of a problem. It holds padded arrays, of NumPy or of JAX.

    Attributes
    ----------
    regressors, regressor_indices
        The distinct models, each bound to the covariates, and each target's index among them.
    adjustments
        For each target, the fixed effects that complete its predictions.
    splits
        One for each repeat.
    smoother
        Debiases the outcome model. It is None unless there are many covariates.
    """

    regressors: tuple[AbstractRegressor, ...]
    targets: tuple[Target, ...]
    adjustments: tuple[LevelAdjustment, ...]
    splits: tuple[FoldSplit, ...]
    regressor_indices: tuple[int, ...] = eqx.field(static=True)
    smoother: ResidualSmoother | None = None

    def get_shareable_regressors(self) -> dict[str, int]:
        """Map each option to the index of its regressor, if that has all the covariates."""
        fitted = zip(self.targets, self.adjustments, self.regressor_indices, strict=True)
        return {target.option: index for target, each, index in fitted if not each.masks_covariates}

    def run(self, returns_models: bool = False) -> list[RegressionOutput]:
        """Fit each target. `held_out` is the mean over the splits; the rest is the first's."""
        requests = [
            Request(self.regressors[index], target, split, True, returns_models and not repeat)
            for index, target in zip(self.regressor_indices, self.targets, strict=True)
            for repeat, split in enumerate(self.splits)
        ]
        outputs, repeats = fit_regressions(requests), len(self.splits)
        groups = [outputs[k * repeats : (k + 1) * repeats] for k in range(len(self.targets))]
        means = [sum(each.held_out for each in group) / repeats for group in groups]
        outputs = [
            group[0]._replace(held_out=adjustment.apply(mean, target))
            for adjustment, mean, target, group in zip(
                self.adjustments, means, self.targets, groups, strict=True
            )
        ]
        # One outcome target comes before the treatment's. `NuisanceStage` debiases those of arms.
        if self.smoother is not None and self.targets[0].option == "outcome_model":
            outputs[0] = self._debias_slope(self.smoother, outputs)
        return outputs

    def fit_adjusted_outcome(
        self, treatment_term: RowVector, weight: RowVector
    ) -> RegressionOutput:
        """Fit the outcome model to the outcome less `treatment_term`, which pools the arms."""
        index = [target.option for target in self.targets].index("outcome_model")
        stage = replace(
            self,
            targets=(Target("outcome_model", self.targets[index].values - treatment_term, weight),),
            adjustments=(self.adjustments[index],),
            regressor_indices=(self.regressor_indices[index],),
            smoother=None,
        )
        return stage.run()[0]

    def _debias_slope(
        self, smoother: ResidualSmoother, outputs: list[RegressionOutput]
    ) -> RegressionOutput:
        """Refit and correct the outcome's mean, net of the treatment's estimated linear effect."""
        xp = get_array_namespace(outputs[0].held_out)
        values = xp.stack(
            [
                target.values if each.offset is None else target.values + each.offset
                for target, each in zip(self.targets, self.adjustments, strict=True)
            ]
        )
        residuals = values - xp.stack([output.held_out for output in outputs])
        slope = smoother.compute_slope_weights(residuals) @ residuals[0]
        # The outcome's target already excludes the levels' effects on the treatment.
        refitted = self.fit_adjusted_outcome(slope * self.targets[1].values, self.targets[0].weight)
        mean = refitted.held_out + slope * (self.targets[1].values - residuals[1])
        residuals = xp.concat([(values[0] - mean)[None], residuals[1:]])
        correction, variance_factor = smoother.compute_slope_correction(
            residuals, refitted.variance
        )
        return RegressionOutput(mean + correction, None, variance_factor * outputs[0].variance)


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossFitting(Options):
    """The validated arguments of the estimators that cross-fit their nuisance functions."""

    control: Hashable | None = None
    instrument: Role | None = None
    arm_outcomes: Mapping[object, Role] | None = None
    expected_outcome: Role | float | None = None
    expected_instrument: Role | float | None = None
    propensity_model: Model | None
    outcome_model: Model | None
    effect_model: Model | None = None
    folds: int | Role | None
    repeats: int
    nuisances: Nuisances | None
    clip: float | None
    cluster: Role | None
    weights: Role | None

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if self.clip is not None:
            check_number("clip", self.clip, 0, 0.5)
        check_count("repeats", self.repeats, 1, 1000)
        if not self._has_fold_labels:
            folds = _DEFAULT_FOLDS if self.folds is None else self.folds
            check_count("folds", folds, 2, _MAX_FOLDS)
        elif self.repeats > 1:
            raise InputError("repeats= draws new folds, so folds= must be their number.")
        for option in ("effect_model", "propensity_model", "outcome_model"):
            self.get_model(option)
        if not isinstance(self.arm_outcomes, Mapping | None):
            raise InputError("arm_outcomes must map arms to columns, as in {0: 'm0', 1: 'm1'}.")
        if not isinstance(self.nuisances, Nuisances | None):
            raise InputError("nuisances must be another fit's, as in nuisances=fit.nuisances.")
        conflicts = [(name, k) for name, others in _EXCLUDED_OPTIONS.items() for k in others]
        if self.instrument is not None and self.expected_instrument is None:
            conflicts.remove(("propensity", "propensity_model"))
        for name, other in conflicts:
            if getattr(self, name) is not None and getattr(self, other) is not None:
                raise InputError(f"{name}= leaves nothing for {other}= to do. Pass only one.")

    def read_rows(
        self, read_treatment: Callable[[pd.Series], AnyTreatment]
    ) -> tuple[Observations, Regressors]:
        """Validate the roles, and return the rows with their covariates."""
        required = {"outcome": self.outcome, "treatment": self.treatment}
        optional = {"folds": self.folds if self._has_fold_labels else None}
        for option in ("propensity", "arm_outcomes", "expected_outcome", "expected_instrument"):
            optional |= known.get_row_roles(option, getattr(self, option))
        optional |= {
            "instrument": self.instrument,
            "cluster": self.cluster,
            "weights": self.weights,
        }
        roles = Roles.from_table(
            self.data, required, self.covariates, optional, self.moderators, self.missing
        )
        rows = Observations.from_roles(roles, self.categorical, read_treatment)
        regressors = Regressors.from_table(
            self.data, rows.covariates, self.categorical, rows.outcome
        )
        if self.cluster is None and not self._has_fold_labels:
            groups = find_assignment_groups(regressors, rows.assignment_codes)
            if groups is None:
                groups = find_matched_sets(regressors, rows.assignment_codes)
            rows = rows if groups is None else rows.replace_clusters(groups)
        return rows, regressors

    def prepare_stage(
        self, observations: Observations, regressors: Regressors, targets: Sequence[Target]
    ) -> CrossFittingStage:
        """Draw the folds, and bind the model of each target's option to the covariates."""
        num_rows = len(regressors.frame)
        require_memory(
            self.repeats * num_rows * (4 + 16 * len(targets)),
            f"Cross-fitting {num_rows:,} rows {self.repeats:,} times",
            "Lower repeats.",
        )
        splits = self.draw_splits(observations)
        fixed_effects = self.find_fixed_effects(observations, regressors) if targets else None
        is_by_arm = sum(target.option == "outcome_model" for target in targets) > 1
        adjusted = [
            adjust_target(each, self.get_model(each.option), fixed_effects, is_by_arm)
            for each in targets
        ]
        bound: dict[Hashable, AbstractRegressor] = {}
        indices = []
        for target, adjustment in adjusted:
            covariates = regressors
            if fixed_effects is not None and adjustment.masks_covariates:
                covariates = fixed_effects.other_regressors
            key = get_model_key(getattr(self, target.option)), id(covariates)
            if key not in bound:
                bound[key] = self.get_model(target.option).bind(covariates)
            indices.append(list(bound).index(key))
        return CrossFittingStage(
            tuple(bound.values()),
            tuple(target for target, _ in adjusted),
            tuple(adjustment for _, adjustment in adjusted),
            splits,
            tuple(indices),
            ResidualSmoother.from_regressors(regressors, observations.design)
            if self._should_debias(targets)
            else None,
        )

    def _should_debias(self, targets: Sequence[Target]) -> bool:
        """Whether the outcome has the default model, and no treatment's mean is known."""
        model = self.get_model("outcome_model")
        return (
            {target.option for target in targets} == {"outcome_model", "propensity_model"}
            and self.propensity is None
            and self.expected_instrument is None
            and isinstance(model, BuiltIn)
            and isinstance(model.learner, Automatic)
        )

    def find_fixed_effects(
        self, observations: Observations, regressors: Regressors
    ) -> FixedEffects | None:
        """Select the covariates to absorb. All stages share the result and its offsets."""
        if (key := (observations, regressors)) not in self._fixed_effects:
            seed = tuple(derive_stage_seed(self.seed, 0))
            self._fixed_effects[key] = FixedEffects.from_covariates(*key, seed)
        return self._fixed_effects[key]

    def draw_splits(self, observations: Observations) -> tuple[FoldSplit, ...]:
        """Draw one for each repeat. Every fold's training rows include some of each arm."""
        cluster, stratum = observations.design.cluster, observations.stratum
        count = self._count_folds(observations)
        if self._has_fold_labels:
            folds = [_read_folds(observations)]
        else:
            generator = np.random.default_rng(derive_stage_seed(self.seed, 0))
            folds = [draw_folds(generator, count, stratum, cluster) for _ in range(self.repeats)]
        for fold in folds:
            for arm, level in enumerate(observations.levels):
                if not np.ptp(fold[stratum == arm]):
                    raise InputError(
                        f"All {np.sum(stratum == arm):,} rows of the arm {level!r} are in one "
                        "fold, which leaves none to learn from. Spread them over the folds."
                    )
        cluster = None if cluster is None else pad_axis(cluster)
        seeds = (derive_stage_seed(self.seed, stage) for stage in itertools.count(1))
        return tuple(
            FoldSplit(pad_axis(fold.astype(np.int32)), cluster, next(seeds), int(count))
            for fold in folds
        )

    def get_model(self, option: str) -> Regression:
        return read_model(option, getattr(self, option))

    def describe_model(self, option: str, observations: Observations) -> str:
        count, model = self._count_folds(observations), self.get_model(option)
        repeats = f", averaged over {self.repeats} splits" if self.repeats > 1 else ""
        method = f"cross-fitted in {count} folds" if model.uses_folds else "out of bag"
        return f"{model.description}, {method}{repeats}"

    def _count_folds(self, observations: Observations) -> int:
        if self._has_fold_labels:
            return observations.values["folds"].nunique()
        units = observations.design.num_clusters or len(observations.treatment_values)
        count = min(_DEFAULT_FOLDS, units) if self.folds is None else self.folds
        if observations.has_detected_clusters:
            return min(count, units)
        if count > units:
            raise InputError(f"folds={count} is more than the {units} rows or clusters.")
        return count

    @cached_property
    def _fixed_effects(self) -> dict[tuple[Observations, Regressors], FixedEffects | None]:
        return {}

    @property
    def _has_fold_labels(self) -> bool:
        return not isinstance(self.folds, Real | None)


def get_model_key(model: Model | None) -> Hashable:
    """Return a value that is equal for two options that select the same model."""
    return "auto" if model is None else model if isinstance(model, str) else id(model)


def _read_folds(observations: Observations) -> Int[np.ndarray, " rows"]:
    fold = encode_labels("folds", observations.values["folds"])
    cluster = observations.design.cluster
    check_count("The number of folds", int(fold.max()) + 1, 2, _MAX_FOLDS)
    if cluster is not None and len(np.unique([cluster, fold], axis=1).T) > cluster.max() + 1:
        raise InputError("folds= divides a cluster. Give all of a cluster's rows one fold.")
    return fold

"""The generalized random forest for two arms, a continuous treatment or an instrument."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.data.known import compute_arm_means, read_mean, read_propensities
from bayescate.data.observations import Observations
from bayescate.data.regressors import Regressors
from bayescate.data.table import Names, Role, Table
from bayescate.data.treatment import ContinuousTreatment, read_treatment
from bayescate.data.values import (
    compute_centre_and_scale,
    decode_categorical,
    factorize_sorted,
    is_numeric,
    reject_missing,
    to_finite_floats,
)
from bayescate.errors import InputError, check_count, check_flag, check_number
from bayescate.inference.nuisance_bias import estimate_slope_bias
from bayescate.learners.forest import ForestSettings
from bayescate.learners.forest_driver import store_forest
from bayescate.learners.forest_estimates import LocalEstimates
from bayescate.learners.forest_inputs import ForestPlan
from bayescate.models.causal_forest.correction import fit_bias_correction
from bayescate.models.causal_forest.effect import CorrectedForest, GrownForest, validate_estimates
from bayescate.models.causal_forest.fit import CausalForestFit, ForestFit, SlopeForestFit
from bayescate.models.causal_forest.problem import (
    AbstractCentring,
    ArmCentring,
    CausalForestOutput,
    CausalForestProblem,
    ColumnCentring,
    validate_residuals,
)
from bayescate.models.doubly_robust.aipw import aipw
from bayescate.models.doubly_robust.cross_fitting import CrossFitting, get_model_key
from bayescate.models.doubly_robust.inference import compute_propensity_floor
from bayescate.models.doubly_robust.nuisance_stage import (
    OutcomeUnits,
    PreparedNuisances,
    make_outcome_target,
    normalize_propensity,
    prepare_nuisances,
)
from bayescate.models.doubly_robust.nuisances import Nuisances, compute_fingerprint
from bayescate.models.estimator import Prepared, derive_stage_seed, estimator, inherit_parameters
from bayescate.models.footprint import check_deep_forest
from bayescate.models.regressions import Model, Target
from bayescate.models.regressions.forest import RegressionForest
from bayescate.runtime.padding import pad_axis
from bayescate.trees.deep import ScoreSlopeTarget

# With fewer, some rows would be in every half-sample.
_MIN_TREES = 50
# Past the stages that repeated cross-fitting can use.
_FOREST_STAGE, _CORRECTION_STAGE = 2000, 2003
# The minimum local covariance to divide by, as a share of the average.
_COVARIANCE_FLOORS = {"treatment": 0.01, "instrument": 0.1}
# The correction resolves steps, so its trees can scan fewer bins: 64, doubled at these row counts.
_MIN_CORRECTED_BINS, _BIN_DOUBLING_ROWS, _CORRECTION_BINS = 64, (16_384, 65_536), 256
_MEAN_OPTIONS = {
    "outcome": "expected_outcome",
    "treatment": "propensity",
    "instrument": "expected_instrument",
}

_Values = Float[np.ndarray, " rows"]


@estimator
@inherit_parameters(aipw)
def causal_forest(
    data: Table,
    outcome: Role,
    treatment: Role,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    treated: Hashable | None = None,
    continuous: bool | None = None,
    instrument: Role | None = None,
    bias_correction: bool = True,
    num_trees: int = 2000,
    min_leaf: int = 5,
    sample_fraction: float = 0.5,
    mtry: int | None = None,
    alpha: float = 0.05,
    honesty: bool = True,
    honesty_fraction: float = 0.5,
    prune_leaves: bool = True,
    max_bins: int | None = None,
    propensity: Role | float | None = None,
    expected_outcome: Role | float | None = None,
    expected_instrument: Role | float | None = None,
    propensity_model: Model | None = None,
    outcome_model: Model | None = None,
    folds: int | Role | None = None,
    repeats: int = 1,
    nuisances: Nuisances | None = None,
    clip: float | None = None,
    cluster: Role | None = None,
    weights: Role | None = None,
    missing: str = "error",
    seed: int = 0,
) -> Prepared[ForestFit]:
    """Estimate CATEs with confidence intervals by a causal forest (a generalized random forest).

    The outcome and the treatment are first centred on their predictions given the covariates. A
    row's effect is the slope of one residual on the other, among the rows that share its leaves.
    A sparse regression then corrects its smoothing bias. The other parameters are those of `aipw`.

    Parameters
    ----------
    treatment : column name or vector
        One of two arms, or a continuous treatment.
    continuous : bool, optional
        Whether the treatment is continuous. By default, it is if it has more than ten values.
    instrument : column name or vector, optional
        With an instrument, effects are local instrumental-variables estimates.
    bias_correction : bool, default True
        If False, the splits and the CATEs are grf's, and the intervals ignore smoothing bias.
    num_trees : int, default 2000
        At least 50. Trees grow in pairs, so an odd number is rounded up.
    min_leaf : int, default 5
        The splitting rows that a child needs on each side of its parent's mean treatment or
        instrument: with two arms, about this many of each.
    sample_fraction : float, default 0.5
        The fraction of the rows, or clusters, in each tree; at most 0.5.
    mtry : int, optional
        The mean number of covariates that a node tries. By default sqrt(p) + 20, and at most p.
    alpha : float, default 0.05
        A child's minimum share of its parent's sum of squares of the treatment or instrument.
    honesty : bool, default True
        Whether separate rows choose the splits and fill the leaves.
    honesty_fraction : float, default 0.5
        The fraction of a tree's rows that chooses the splits.
    prune_leaves : bool, default True
        Whether to remove the splits that lead to empty leaves.
    max_bins : int, optional
        The causal trees' bins for a numeric covariate, from 16 to 256. By default, 64 or more.
    propensity : float, column name or vector, optional
        The known or held-out mean of the treatment, given the covariates.
    expected_outcome : float, column name or vector, optional
        The same for the outcome.
    expected_instrument : float, column name or vector, optional
        The same for the instrument.
    propensity_model : str or estimator, optional
        As in `aipw`; it also models the instrument. "forest" for both models is grf's centring.
    nuisances : Nuisances, optional
        As in `aipw`. Only for two arms without an instrument.
    clip : float, optional
        As in `aipw`. Only for two arms without an instrument.
    cluster : column name or vector, optional
        Labels of the groups within which errors may be correlated. Trees sample whole groups.
    seed : int, default 0
        The seed of the folds, the models and the trees.

    Returns
    -------
    CausalForestFit or SlopeForestFit
        The second for a continuous treatment or an instrument.

    References
    ----------
    Athey, S., Tibshirani, J. and Wager, S. (2019). Generalized random forests. Annals of Statistics
    47(2).

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.causal_forest(sample.data, **sample.roles, num_trees=200)
    >>> fit.cate(sample.data.head()).estimate.shape
    (5,)
    """
    settings = ForestSettings(
        min_leaf, mtry, alpha, sample_fraction, honesty, honesty_fraction, prune_leaves
    )
    _check_settings(settings, num_trees)
    check_flag("bias_correction", bias_correction)
    plan = CrossFitting.from_arguments(locals())
    rows, regressors = plan.read_rows(
        partial(read_treatment, treated=treated, continuous=continuous)
    )
    if mtry is not None:
        check_count("mtry", mtry, 1, rows.covariates.shape[1])
    if max_bins is None and bias_correction:
        max_bins = _MIN_CORRECTED_BINS << bisect_left(_BIN_DOUBLING_ROWS, len(rows.covariates))
    binned = regressors.rebin_without_outcome(max_bins)
    check_deep_forest(len(rows.covariates), binned.schema, settings, num_trees)
    known_means = _read_known(rows, plan)
    columns = _read_columns(rows, "instrument" in known_means)
    plan = _configure_centring_forests(plan, settings, num_trees)
    builder = _ForestBuilder(
        rows, regressors, binned, plan, columns, known_means, settings, num_trees, bias_correction
    )
    if instrument is None and not isinstance(rows.treatment, ContinuousTreatment):
        return builder.prepare_arms()
    for name, value in {"nuisances": nuisances, "clip": clip}.items():
        if value is not None:
            raise InputError(f"{name}= is only for two arms without an instrument. Omit it.")
    return builder.prepare_slope()


def _check_settings(settings: ForestSettings, num_trees: int) -> None:
    check_count("num_trees", num_trees, _MIN_TREES, 1_000_000)
    check_count("min_leaf", settings.min_leaf, 1)
    check_number("sample_fraction", settings.sample_fraction, 0, 1)
    if np.asarray(settings.sample_fraction) > 0.5:
        raise InputError(
            f"sample_fraction must be at most 0.5, not {settings.sample_fraction!r}: the intervals "
            "come from trees that share a half of the data."
        )
    check_number("alpha", settings.alpha, 0, 0.25, closed=True)
    check_number("honesty_fraction", settings.honesty_fraction, 0, 1)
    check_flag("honesty", settings.honesty)
    check_flag("prune_leaves", settings.prune_leaves)


def _read_known(rows: Observations, plan: CrossFitting) -> dict[str, _Values]:
    """Return the means that were given, by the role that they centre."""
    if plan.expected_instrument is not None and plan.instrument is None:
        raise InputError("expected_instrument= needs instrument=.")
    return {
        role: read_propensities(rows, value)[1]
        if role == "treatment" and len(rows.levels)
        else read_mean(rows, name, value)
        for role, name in _MEAN_OPTIONS.items()
        if (value := getattr(plan, name)) is not None
    }


def _read_instrument(series: pd.Series, is_centred_by_user: bool) -> _Values:
    """Two labels become 0 and 1. Which is which does not affect the estimates."""
    reject_missing("instrument", series)
    decoded = decode_categorical(series)
    codes, labels = factorize_sorted(decoded)
    is_labelled = len(labels) == 2 and not is_numeric(decoded) and not is_centred_by_user
    values = codes.astype(float) if is_labelled else to_finite_floats("instrument", series)
    compute_centre_and_scale("instrument", series, values)
    return values


def _read_columns(rows: Observations, is_instrument_centred: bool) -> pd.DataFrame:
    columns = {"outcome": rows.outcome.values, "treatment": rows.treatment_values.astype(float)}
    if (series := rows.values.get("instrument")) is not None:
        columns["instrument"] = _read_instrument(series, is_instrument_centred)
    return pd.DataFrame(columns, rows.covariates.index)


def _count_auxiliary_trees(num_trees: int) -> int:
    return max(_MIN_TREES, num_trees // 4)


def _configure_centring_forests(
    plan: CrossFitting, settings: ForestSettings, num_trees: int
) -> CrossFitting:
    """As in grf, a centring "forest" inherits the settings other than leaf size and honesty."""
    inherited = ForestSettings(
        mtry=settings.mtry,
        alpha=settings.alpha,
        sample_fraction=settings.sample_fraction,
        prune_leaves=settings.prune_leaves,
        group_size=1,
    )
    forest = RegressionForest(_count_auxiliary_trees(num_trees), inherited)
    models = {"propensity_model": plan.propensity_model, "outcome_model": plan.outcome_model}
    changes: Any = {k: forest for k, model in models.items() if get_model_key(model) == "forest"}
    return replace(plan, **changes)


@dataclass(frozen=True, eq=False)
class _ForestBuilder:
    """Prepares a problem that centres on `regressors` and grows on `binned`, and builds its fit."""

    rows: Observations
    regressors: Regressors
    binned: Regressors
    plan: CrossFitting
    columns: pd.DataFrame
    known_means: dict[str, _Values]
    settings: ForestSettings
    num_trees: int
    bias_correction: bool

    def prepare_arms(self) -> Prepared[ForestFit]:
        """Each arm has its own outcome model, unless there is one mean for both, as in grf."""
        nuisances, centring = None, None
        is_forest = isinstance(self.plan.outcome_model, RegressionForest)
        if "outcome" not in self.known_means and not is_forest:
            nuisances = prepare_nuisances(self.plan, self.rows, self.regressors)
            centring = ArmCentring(nuisances.units, nuisances.stage)
        problem = self._build_problem(centring or self._prepare_centring())
        return Prepared(problem, partial(self._build_arms_fit, nuisances))

    def prepare_slope(self) -> Prepared[ForestFit]:
        """The scores divide by the local covariance of the treatment and its instrument."""
        tree_count = _count_auxiliary_trees(self.num_trees)
        variance_plan, first_stage_plan = None, None
        if not _is_binary(self.columns.iloc[:, -1]):
            unpaired = ForestSettings(group_size=1)
            variance_plan = self._plan_forest(self.regressors, 1, unpaired, tree_count)
        if "instrument" in self.columns:
            first_stage_plan = self._plan_causal_forest(2, tree_count)
        problem = self._build_problem(self._prepare_centring())
        problem = replace(
            problem, variance_plan=variance_plan, first_stage_plan=first_stage_plan, is_slope=True
        )
        return Prepared(problem, self._build_slope_fit)

    def _build_problem(self, centring: AbstractCentring) -> CausalForestProblem:
        plan = self._plan_causal_forest(0, self.num_trees)
        return CausalForestProblem(pad_axis(self.columns.to_numpy().T), centring, plan)

    def _plan_causal_forest(self, stage: int, tree_count: int) -> ForestPlan:
        """Without the bias correction, the forest replicates grf's split criterion."""
        plan = self._plan_forest(self.binned, stage, self.settings, tree_count)
        return replace(plan, split_target=ScoreSlopeTarget() if self.bias_correction else None)

    def _plan_forest(
        self, regressors: Regressors, stage: int, settings: ForestSettings, tree_count: int
    ) -> ForestPlan:
        seed = derive_stage_seed(self.plan.seed, _FOREST_STAGE + stage).tolist()
        weight, cluster, _ = self.rows.design
        return ForestPlan.create(seed, regressors.features, weight, cluster, settings, tree_count)

    def _prepare_centring(self) -> ColumnCentring:
        rows, known = self.rows, self.known_means
        units = OutcomeUnits.from_observations(rows, self.plan.get_model("outcome_model"))
        targets = [] if "outcome" in known else [make_outcome_target(rows, units)]
        for role, column in self.columns.items():
            if role != "outcome" and role not in known:
                values, weight = pad_axis(column.to_numpy()), pad_axis(rows.design.weight)
                targets.append(Target("propensity_model", values, weight, _is_binary(column)))
        means = tuple(pad_axis(known[role]) if role in known else None for role in self.columns)
        return ColumnCentring(units, self.plan.prepare_stage(rows, self.regressors, targets), means)

    def _describe_means(self) -> dict[str, str]:
        """Return the source of each column's mean, by role."""
        sources = dict.fromkeys(map(str, self.columns), "given")
        for role in sources.keys() - self.known_means.keys():
            option = "outcome_model" if role == "outcome" else "propensity_model"
            sources[role] = self.plan.describe_model(option, self.rows)
        return sources

    def _build_arms_fit(
        self, prepared: PreparedNuisances | None, output: CausalForestOutput
    ) -> CausalForestFit:
        rows, grown = self.rows, self._build_forest(output)
        if prepared is not None and output.nuisances is not None:
            nuisances = prepared.finish(output.nuisances)
        else:
            (outcome, treatment), sources = self._get_means(output), self._describe_means()
            propensity = normalize_propensity([treatment])
            nuisances = Nuisances(
                propensity,
                compute_arm_means(outcome, propensity[1], grown.estimate),
                rows.levels,
                rows.covariates.index,
                sources["treatment"],
                f"{sources['outcome']}, and the forest's effects",
                compute_fingerprint(rows),
                None if "treatment" in self.known_means else tuple(rows.covariates),
            )
        floor = compute_propensity_floor(rows, self.plan.clip)
        fit = CausalForestFit(rows, self.plan.seed, nuisances, self.plan.clip, floor, grown)
        return _include_nuisance_bias(fit)

    def _build_slope_fit(self, output: CausalForestOutput) -> SlopeForestFit:
        columns, role = self.columns.to_numpy().T, self.columns.columns[-1]
        validate_residuals(columns, columns - self._get_means(output))
        covariance = np.array(output.covariance)[: len(self.columns)]
        if not covariance.any():
            raise InputError(
                f"The {role}'s mean given the covariates leaves it no variance, so there is no "
                f"average effect. Check {_MEAN_OPTIONS[role]}=."
            )
        floor = _COVARIANCE_FLOORS[role] * np.average(
            abs(covariance), weights=self.rows.design.weight
        )
        grown, sources = self._build_forest(output), self._describe_means()
        bias = self._estimate_bias(output)
        fit = SlopeForestFit(self.rows, self.plan.seed, grown, covariance, sources, floor, bias)
        return _include_nuisance_bias(fit)

    def _estimate_bias(self, output: CausalForestOutput) -> _Values | None:
        if output.outcome_error is None:
            return None
        columns, means = self.columns.to_numpy().T, self._get_means(output)
        centre, scale = columns.mean(axis=1, keepdims=True), np.ptp(columns, axis=1)[:, None]
        variance = (np.asarray(output.outcome_error)[: len(self.columns)] / scale[0]) ** 2
        standardised = (means - centre) / scale, (columns - means) / scale
        return estimate_slope_bias(*standardised, variance, self.rows.design) * scale[0] / scale[1]

    def _get_means(self, output: CausalForestOutput) -> Float[np.ndarray, "roles rows"]:
        return np.asarray(output.means)[:, : len(self.columns)]

    def _build_forest(self, output: CausalForestOutput) -> GrownForest:
        row_count, (parts, standardized, out_of_bag) = len(self.columns), output.forest
        forest = store_forest(parts, standardized, row_count)
        estimates = validate_estimates(LocalEstimates(*np.array(out_of_bag)[:, :row_count]))
        residuals = self.columns - self._get_means(output).T
        fields = forest, self.binned.schema, self.settings, residuals
        if not self.bias_correction:
            return GrownForest(*fields, *estimates)
        compliance = 1.0 if output.compliance is None else np.array(output.compliance)[:row_count]
        generator = np.random.default_rng(derive_stage_seed(self.plan.seed, _CORRECTION_STAGE))
        schema = self.regressors.rebin_without_outcome(_CORRECTION_BINS).schema
        correction, corrected = fit_bias_correction(
            self.rows, schema, residuals.to_numpy().T, compliance, estimates, generator
        )
        max_effect = self._compute_max_effect()
        estimate = corrected.estimate.clip(-max_effect, max_effect)
        return CorrectedForest(*fields, estimate, corrected.std_error, correction, max_effect)

    def _compute_max_effect(self) -> float:
        """A treatment with two values can move the outcome at most across its range."""
        outcome, treatment = self.columns.to_numpy().T[:2]
        return (
            float(np.ptp(outcome) / np.ptp(treatment)) if len(np.unique(treatment)) == 2 else np.inf
        )


def _include_nuisance_bias[Fit: (CausalForestFit, SlopeForestFit)](fit: Fit) -> Fit:
    """Widen corrected intervals by the bias of the centring, which the residuals cannot show."""
    if not isinstance(fit.grown, CorrectedForest):
        return fit
    if (bias := fit.inference.compute_bias("overlap", 1)) is None:
        return fit
    mean_bias = float(np.average(bias, weights=fit.observations.design.weight))
    return replace(fit, grown=fit.grown.add_variance(mean_bias**2))


def _is_binary(column: pd.Series) -> np.bool_:
    return np.isin(column, [0, 1]).all()

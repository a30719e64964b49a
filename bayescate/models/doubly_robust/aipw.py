"""Doubly robust averages and group effects."""

from collections.abc import Hashable, Mapping
from functools import partial

from bayescate.data.regressors import Regressors
from bayescate.data.table import Names, Role, Table, to_name_list
from bayescate.data.treatment import read_arms
from bayescate.errors import InputError
from bayescate.models.doubly_robust.cross_fitting import CrossFitting
from bayescate.models.doubly_robust.fit import DoublyRobustFit
from bayescate.models.doubly_robust.nuisance_stage import (
    NuisanceOutput,
    NuisanceStage,
    PreparedNuisances,
    prepare_nuisances,
)
from bayescate.models.doubly_robust.nuisances import Nuisances
from bayescate.models.estimator import Prepared, estimator
from bayescate.models.regressions import AbstractRegressionProblem, Model


class DoublyRobustProblem(AbstractRegressionProblem):
    """The problem of `aipw`. Its scores are averaged on the host, in float64."""

    nuisances: NuisanceStage

    def compute_output(self) -> NuisanceOutput:
        return self.nuisances.run()


@estimator
def aipw(
    data: Table,
    outcome: Role,
    treatment: Role,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    treated: Hashable | None = None,
    control: Hashable | None = None,
    propensity: Role | float | Mapping[object, Role | float] | None = None,
    arm_outcomes: Mapping[object, Role] | None = None,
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
) -> Prepared[DoublyRobustFit]:
    """Estimate average effects by cross-fitted augmented inverse propensity weighting (AIPW).

    Parameters
    ----------
    data : DataFrame or 2-D array
        A pandas or Polars frame, or an array with one row for each observation.
    outcome : column name or vector
        The response variable.
    treatment : column name or vector
        Each row's arm.
    covariates : list of column names, optional
        The confounders. Required if any variable is passed as a column name. Otherwise, every
        column by default.
    categorical : list of column names, optional
        Numeric covariates that are unordered codes. Text and category columns are detected.
    treated : hashable, optional
        The treated level, for two arms that are not 0 and 1.
    control : hashable, optional
        The control level, for several arms or in place of `treated`.
    propensity : float, column name, vector or mapping, optional
        The known propensity score. With several arms, a mapping from each level to its score.
    arm_outcomes : mapping, optional
        Held-out predictions of the outcome: a column name or a vector for each level.
    propensity_model : str or estimator, optional
        "auto" (the default), "boosting", "forest", "lasso", "ridge" or "linear"; a learner from
        `bayescate.learners`; or a scikit-learn estimator. A binary target gets a logistic loss.
    outcome_model : str or estimator, optional
        The model of the outcome, in any form that `propensity_model` takes.
    folds : int, column name or vector, optional
        The number of cross-fitting folds, 5 by default, or each row's fold.
    repeats : int, default 1
        The number of times to draw the folds. Predictions are averaged over the repeats.
    nuisances : Nuisances, optional
        The nuisance functions of another fit to the same rows, to reuse.
    clip : float, optional
        The minimum propensity score to divide by. By default 0.01, or a tenth of a rare arm's
        share.
    cluster : column name or vector, optional
        Labels of the groups within which errors may be correlated.
    weights : column name or vector, optional
        Sampling weights. A row with weight zero is dropped.
    missing : {"error", "drop"}, default "error"
        How to handle a row with a missing value outside the covariates, which may be missing.
    seed : int, default 0
        The seed of the folds, the models, and any estimator whose `random_state` is unset.

    Returns
    -------
    DoublyRobustFit
        Each row's doubly robust score, from which `ate`, `gate` and the other averages come.

    References
    ----------
    Chernozhukov, V., Chetverikov, D., Demirer, M., Duflo, E., Hansen, C., Newey, W. and Robins, J.
    (2018). Double/debiased machine learning for treatment and structural parameters. Econometrics
    Journal 21(1), C1-C68.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.aipw(sample.data, **sample.roles)
    >>> fit.ate().interval
    '95% confidence interval'
    """
    prepared, _ = prepare_scores(CrossFitting.from_arguments(locals()))
    problem = DoublyRobustProblem(prepared.stage)
    return Prepared(problem, lambda output: DoublyRobustFit(*prepared.build_fit_fields(output)))


def prepare_scores(
    plan: CrossFitting, allows_several_arms: bool = True
) -> tuple[PreparedNuisances, Regressors]:
    """Prepare the nuisance functions of discrete arms. Also return the moderators."""
    if plan.moderators is not None and not to_name_list(plan.moderators):
        raise InputError("moderators= is empty. Omit it, or use aipw for the average alone.")
    rows, regressors = plan.read_rows(
        partial(read_arms, treated=plan.treated, control=plan.control)
    )
    if len(rows.levels) > 2 and not allows_several_arms:
        raise InputError(
            f"The treatment has {len(rows.levels)} arms, and this method takes two. Keep two arms' "
            "rows, or use dr_learner."
        )
    return prepare_nuisances(plan, rows, regressors), regressors.select_covariates(plan.moderators)

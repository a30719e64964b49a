"""Regression by a sum of trees."""

from functools import partial

import numpy as np

from bayescate.data.schema import Schema, resolve_max_bins
from bayescate.data.table import Names, Role, Roles, Table
from bayescate.kernels import NoiseVariance, Schedule, Sweep
from bayescate.likelihoods import resolve_likelihood
from bayescate.models import builders
from bayescate.models.bart.fit import RegressionFit
from bayescate.models.estimator import Prepared, estimator, inherit_parameters, make_problem
from bayescate.models.options import SamplerOptions, Schedules, gather_inputs
from bayescate.models.prior import ForestPrior, Stage, build_forest_kernels
from bayescate.models.sampler_problem import Output, Problem
from bayescate.models.smooth_terms import select_model
from bayescate.results.inputs import Inputs

_SCHEDULES = Schedules(
    gfr=Schedule(chains=4, warmup=15, draws=25),
    warm_start=Schedule(chains=4, sweeps=4, warmup=300, draws=250, thin=2),
)
_DEFAULT = ForestPrior(num_trees=200, alpha=0.95, beta=2.0, min_leaf=5, variance=1.0, sparse=True)
_PUBLISHED = ForestPrior(num_trees=100, alpha=0.95, beta=1.25, min_leaf=1, variance=1.0)


@estimator
def bart(
    data: Table,
    outcome: Role,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    forest: ForestPrior | None = None,
    smooth: bool = True,
    likelihood: str = "auto",
    variance_forest: ForestPrior | bool = False,
    random_effects: Role | None = None,
    precision: Role | None = None,
    max_bins: int | None = None,
    sampler: str = "warm_start",
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    prior_only: bool = False,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[RegressionFit]:
    """Regress an outcome on covariates with Bayesian additive regression trees (BART).

    The prior is 200 trees, alpha 0.95, beta 2, min_leaf 5 and variance 1, with sparse splits.

    Parameters
    ----------
    data : DataFrame or 2-D array
        A pandas or Polars frame, or an array with one row for each observation.
    outcome : column name or vector
        The response variable.
    covariates : list of column names, optional
        Required if any variable is passed as a column name. Otherwise, every column by default.
    categorical : list of column names, optional
        Numeric covariates that are unordered codes. Text and category columns are detected.
    forest : ForestPrior, optional
        Changes to the forest's prior.
    smooth : bool, default True
        Whether to add, beside the trees, the linear and polynomial terms and the link function
        that a pilot regression selects. False gives a model of trees alone.
    likelihood : str, default "auto"
        "normal", "semiparametric" (heteroskedastic, heavy-tailed or skewed noise), "log_normal",
        "hurdle" (many zeros), "negative_binomial" (counts), "probit" (two values) or "student_t".
        "auto" chooses from the data, and `summary` says why. It never chooses "student_t", which
        ignores outliers and so does not estimate the mean.
    variance_forest : bool or ForestPrior, default False
        True, or a prior, to model heteroskedastic noise with a forest on the covariates. The
        semiparametric likelihood always has one.
    random_effects : column name or vector, optional
        Group labels. Each group gets a random intercept.
    precision : column name or vector, optional
        Known weights, proportional to the rows' inverse noise variances.
    max_bins : int, optional
        The bins for a numeric covariate, 16 to 256. By default 64, 128 or 256, by the data's size.
    sampler : {"warm_start", "gfr", "mcmc"}, default "warm_start"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.
    chains : int, optional
        The number of independent chains. The defaults of this and of the other step counts depend
        on the model and the sampler, and `summary` shows them.
    sweeps : int, optional
        The grow-from-root sweeps of each chain's warm start.
    warmup : int, optional
        The steps that each chain discards.
    draws : int, optional
        The draws that each chain keeps.
    thin : int, optional
        The steps for each kept draw. It is 1 by default if `draws` is passed.
    prior_only : bool, default False
        Sample from the prior. The outcome then determines only the scale and the bins.
    missing : {"error", "drop"}, default "error"
        How to handle a row with a missing value outside the covariates, which may be missing.
    seed : int, default 0
        The seed of every random number in the fit and in its results.
    progress : bool, default True
        Whether to show a progress bar.

    Returns
    -------
    RegressionFit
        The posterior draws. Its `predict` gives the mean outcome with credible intervals.

    References
    ----------
    Chipman, H. A., George, E. I. and McCulloch, R. E. (2010). BART: Bayesian additive regression
    trees. Annals of Applied Statistics 4(1), 266-298.

    Linero, A. R. (2018). Bayesian regression trees for high-dimensional prediction and variable
    selection. Journal of the American Statistical Association 113(522), 626-636.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.friedman(300, num_covariates=5).data
    >>> fit = bc.bart(data, "y", covariates=["x1", "x2", "x3", "x4", "x5"], progress=False)
    >>> len(fit.predict(data.head()).estimate)
    5
    """
    return prepare_regression("BART", SamplerOptions.from_arguments(locals()))


@estimator
@inherit_parameters(bart)
def xbart(
    data: Table,
    outcome: Role,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    forest: ForestPrior | None = None,
    smooth: bool = False,
    likelihood: str = "auto",
    variance_forest: ForestPrior | bool = False,
    random_effects: Role | None = None,
    precision: Role | None = None,
    max_bins: int | None = None,
    sampler: str = "gfr",
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    prior_only: bool = False,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[RegressionFit]:
    """Regress an outcome on covariates with accelerated BART (XBART).

    The prior is the published one: 100 trees, alpha 0.95, beta 1.25, min_leaf 1 and variance 1.
    The parameters are those of `bart`.

    Parameters
    ----------
    smooth : bool, default False
        Whether to add smooth terms to the published model.
    sampler : {"warm_start", "gfr", "mcmc"}, default "gfr"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.

    Returns
    -------
    RegressionFit
        The posterior draws. Its `predict` gives the mean outcome with credible intervals.

    References
    ----------
    He, J. and Hahn, P. R. (2021). Stochastic tree ensembles for regularized nonlinear regression.
    Journal of the American Statistical Association.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.friedman(300, num_covariates=5).data
    >>> fit = bc.xbart(data, "y", covariates=["x1", "x2", "x3", "x4", "x5"], progress=False)
    >>> len(fit.predict(data.head()).estimate)
    5
    """
    return prepare_regression("XBART", SamplerOptions.from_arguments(locals()))


def prepare_regression(
    method: str, options: SamplerOptions, roles: Roles | None = None
) -> Prepared[RegressionFit]:
    """Prepare a regression. If `roles` is given, it replaces those of `options` unvalidated."""
    data, run, variance_forest = (
        options.data,
        _SCHEDULES.resolve_run(options),
        options.variance_forest,
    )
    required, optional = {"outcome": options.outcome}, options.noise_roles
    roles = roles or Roles.from_table(
        data, required, options.covariates, optional, missing=options.missing
    )
    distribution, response = resolve_likelihood(options.likelihood, roles.values["outcome"])
    frame, transformed = roles.covariates, distribution.transform_outcome(response)
    max_bins = resolve_max_bins(options.max_bins, frame)
    schema = Schema.from_table(data, frame, transformed, options.categorical, max_bins)
    features = schema.encode(frame)
    inputs = gather_inputs(roles, distribution, response, schema, features, run, variance_forest)
    inputs = select_model(inputs, options, options.forest)
    default = _DEFAULT if method == "BART" else _PUBLISHED
    has_weights = inputs.precision is not None and np.ptp(inputs.precision) > 0

    def build_sweep(part: Inputs, noise: NoiseVariance, stage: Stage) -> Sweep:
        is_equal = part.likelihood.has_equal_precision and not (variance_forest or has_weights)
        mean = build_forest_kernels(
            "mean", options.forest, default, part, stage, equal_precision=is_equal
        )
        return Sweep(**mean, **builders.build_outcome_kernels(stage, part, noise, variance_forest))

    def build_fit(output: Output) -> RegressionFit:
        return RegressionFit(method, inputs, output.trace.draws, output.trace.info)

    factories = [
        partial(build_sweep, part, builders.calibrate_noise(part)) for part in inputs.list_parts()
    ]
    problem = make_problem(factories, inputs)
    return Prepared(problem, build_fit, options.progress, Problem.tabulate_forests)

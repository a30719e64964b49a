"""Effects of a treatment that is unconfounded given the covariates."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.data.propensity import (
    PropensityCoding,
    from_scores,
    is_constant,
    read_propensity,
    to_scores,
)
from bayescate.data.schema import Schema, resolve_max_bins
from bayescate.data.table import Names, Role, Roles, Table, to_name_list
from bayescate.data.treatment import BinaryTreatment, read_treatment
from bayescate.errors import InputError, check_flag
from bayescate.kernels import Schedule, Sweep, Trace
from bayescate.likelihoods import resolve_likelihood
from bayescate.models import builders
from bayescate.models.bart.estimator import bart
from bayescate.models.bcf.fit import ObservationalFit
from bayescate.models.bcf.propensity_bias import BiasPrior
from bayescate.models.estimator import (
    KernelFactory,
    Prepared,
    derive_stage_seed,
    estimator,
    inherit_parameters,
    make_problem,
)
from bayescate.models.options import SamplerOptions, Schedules, gather_inputs
from bayescate.models.prior import (
    ForestPrior,
    build_forest_kernels,
    excludes_covariates,
    validate_prior,
)
from bayescate.models.sampler_problem import Output, Problem, PropensityStage, add_propensity
from bayescate.models.smooth_terms import TreatmentTerms, select_model
from bayescate.results.inputs import Inputs
from bayescate.results.terms import Term, build_group_terms
from bayescate.runtime.padding import pad_axis

_SCHEDULES = Schedules(
    gfr=Schedule(chains=4, warmup=20, draws=40),
    warm_start=Schedule(chains=8, sweeps=4, warmup=300, draws=125, thin=4),
)
_PROGNOSTIC = ForestPrior(
    num_trees=150, alpha=0.95, beta=2.0, min_leaf=5, variance=1.0, sparse=True
)
_EFFECT = ForestPrior(num_trees=50, alpha=0.7, beta=2.0, min_leaf=5, variance=0.25, sparse=True)
_PUBLISHED_PROGNOSTIC = ForestPrior(num_trees=30, alpha=0.95, beta=1.25, min_leaf=1, variance=0.6)
_PUBLISHED_EFFECT = ForestPrior(num_trees=10, alpha=0.25, beta=3.0, min_leaf=1, variance=0.1)
_PROPENSITY = ForestPrior(num_trees=50, alpha=0.95, beta=2.0, min_leaf=5, variance=2.0, sparse=True)
_PROPENSITY_SCHEDULE = Schedule(chains=2, warmup=400, draws=75, thin=8)


@estimator
@inherit_parameters(bart)
def bcf(
    data: Table,
    outcome: Role,
    treatment: Role,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    moderators: Names | None = None,
    treated: Hashable | None = None,
    continuous: bool | None = None,
    propensity: Role | float | None = None,
    prognostic: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    coupled: bool | None = None,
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
) -> Prepared[ObservationalFit]:
    """Estimate heterogeneous treatment effects with a Bayesian causal forest (BCF).

    The model is ``y = mu(x) + g(propensity) + (z - 1/2) (tau + c mu(x)) + b_z t(x) + noise``. mu
    has 150 trees with alpha 0.95, and t has 50 with alpha 0.7; both have beta 2, min_leaf 5 and
    sparse splits. The parameters that it shares with `bart` have the same meaning.

    Parameters
    ----------
    treatment : column name or vector
        A binary treatment, or a continuous one whose effect is linear.
    moderators : list of column names, optional
        The only columns on which the effect may depend. They count as covariates too.
    treated : label, optional
        The treated level. Required unless the levels are 0 and 1 or booleans.
    continuous : bool, optional
        Whether the treatment is continuous. By default, if it is numeric with over ten values.
    propensity : float, column name or vector, optional
        The propensity score, or the conditional mean of a continuous treatment. By default BART
        estimates it, and a probability is clipped away from 0 and 1.
    prognostic : ForestPrior, optional
        Changes to the prior of the prognostic forest.
    effect : ForestPrior, optional
        Changes to the prior of the treatment effect forest.
    coupled : bool, optional
        Whether part of the effect may be proportional to mu. By default it may, unless some
        covariate is excluded from the effect.
    random_effects : column name or vector, optional
        Group labels. Each group gets a random intercept and, if the treatment varies within it, a
        random shift in its effect.

    Returns
    -------
    ObservationalFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects with credible intervals.

    References
    ----------
    Hahn, P. R., Murray, J. S. and Carvalho, C. M. (2020). Bayesian regression tree models for
    causal inference: regularization, confounding, and heterogeneous effects. Bayesian Analysis.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.hahn_murray_carvalho(500).data
    >>> fit = bc.bcf(data, "y", "z", covariates=["x1", "x2", "x3", "x4", "x5"], progress=False)
    >>> average, by_quartile = fit.ate(), fit.gate("x2", bins=4)
    """
    return _prepare_observational("BCF", SamplerOptions.from_arguments(locals()))


@estimator
@inherit_parameters(bcf)
def xbcf(
    data: Table,
    outcome: Role,
    treatment: Role,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    moderators: Names | None = None,
    treated: Hashable | None = None,
    continuous: bool | None = None,
    propensity: Role | float | None = None,
    prognostic: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    coupled: bool | None = None,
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
) -> Prepared[ObservationalFit]:
    """Estimate heterogeneous treatment effects with accelerated BCF (XBCF).

    The model is ``y = a mu(x, propensity) + b_z t(x) + noise``, with the published priors. mu has
    30 trees, alpha 0.95 and beta 1.25; t has 10 trees, alpha 0.25 and beta 3. The parameters are
    those of `bcf`.

    Parameters
    ----------
    treatment : column name or vector
        A binary treatment.
    continuous : bool, optional
        True is rejected, since the published model has two arms.
    coupled : bool, optional
        True is rejected, since the published model has no coupling.
    smooth : bool, default False
        Whether to add smooth terms to the published model.
    sampler : {"warm_start", "gfr", "mcmc"}, default "gfr"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.

    Returns
    -------
    ObservationalFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects with credible intervals.

    References
    ----------
    Krantsevich, N., He, J. and Hahn, P. R. (2023). Stochastic tree ensembles for estimating
    heterogeneous effects. International Conference on Artificial Intelligence and Statistics.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.hahn_murray_carvalho(500).data
    >>> fit = bc.xbcf(data, "y", "z", covariates=["x1", "x2", "x3", "x4", "x5"], progress=False)
    >>> average, by_quartile = fit.ate(), fit.gate("x2", bins=4)
    """
    return _prepare_observational("XBCF", SamplerOptions.from_arguments(locals()))


def _prepare_observational(method: str, options: SamplerOptions) -> Prepared[ObservationalFit]:
    data, propensity, variance_forest = options.data, options.propensity, options.variance_forest
    run, moderators = _SCHEDULES.resolve_run(options), options.moderators
    required = {"outcome": options.outcome, "treatment": options.treatment}
    optional = {"propensity": None if is_constant(propensity) else propensity} | options.noise_roles
    roles = Roles.from_table(
        data, required, options.covariates, optional, moderators, options.missing
    )
    distribution, response = resolve_likelihood(options.likelihood, roles.values["outcome"])
    frame, transformed = roles.covariates, distribution.transform_outcome(response)
    if method == "XBCF" and (options.continuous or options.coupled):
        raise InputError("The published model has two arms and no coupling. Use bcf.")
    series = roles.values["treatment"]
    encoder = read_treatment(series, options.treated, method == "BCF" and options.continuous)
    contrast = encoder.compute_contrast(series)
    is_treated = contrast > 0 if isinstance(encoder, BinaryTreatment) else None

    provided = scores = None
    if propensity is not None:
        provided = read_propensity(frame, roles.values.get("propensity", propensity), encoder)
        scores = to_scores(provided, encoder)
    max_bins = resolve_max_bins(options.max_bins, frame)
    coding = PropensityCoding.from_scores(is_treated, max_bins, scores, propensity)
    schema = Schema.from_table(
        data, frame, transformed, options.categorical, max_bins, (coding.width,)
    )
    features = schema.encode(frame)
    inputs = gather_inputs(roles, distribution, response, schema, features, run, variance_forest)
    is_continuous = is_treated is None
    effect = _restrict_to_moderators(options.effect, moderators, frame.columns)
    is_coupled = _resolve_coupling(method, options.coupled, effect)
    treatment = TreatmentTerms(contrast, not is_continuous, effect, is_coupled)
    inputs = select_model(inputs, options, options.prognostic, treatment)
    factories = [
        _create_kernel_factory(method, part, options, treatment) for part in inputs.list_parts()
    ]
    bias = BiasPrior() if method == "BCF" and scores is None and not run.prior_only else None

    problem = make_problem(factories, inputs, contrast)
    if scores is None:
        stage = _build_propensity_stage(inputs, coding, contrast, is_continuous)
        problem = replace(problem, propensity=stage)
    else:
        problem = replace(
            problem, data=add_propensity(problem.data, coding, pad_axis(scores), not is_continuous)
        )

    def build_fit(output: Output) -> ObservationalFit:
        fitted_scores, model = scores, None
        if fitted_scores is None:
            draws = cast(Trace, output.propensity_trace).draws
            model = Term(draws["mean"].trees), *build_group_terms(draws)
            fitted_scores = np.asarray(output.propensity, np.float64)[: len(frame)]
        values = from_scores(fitted_scores, encoder) if provided is None else provided
        fitted = replace(
            inputs, features=features.replace_first_feature(coding.encode(fitted_scores))
        )
        draws, info, _ = output.trace
        assignment = contrast, encoder, coding, model, values, fitted_scores
        return ObservationalFit(method, fitted, draws, info, *assignment, bias)

    return Prepared(problem, build_fit, options.progress, Problem.tabulate_forests)


def _restrict_to_moderators(
    effect: ForestPrior | None, moderators: Names | None, covariates: pd.Index
) -> ForestPrior:
    """Exclude from the effect forest every covariate that is not a moderator."""
    prior = validate_prior(effect)
    if moderators is None:
        return prior
    allowed = to_name_list(moderators)
    excluded = {name: 0 for name in covariates if name not in allowed}
    return replace(prior, feature_weights={**(prior.feature_weights or {}), **excluded})


def _resolve_coupling(method: str, coupled: bool | None, effect: ForestPrior) -> bool:
    is_restricted = excludes_covariates(effect)
    coupled = not (method == "XBCF" or is_restricted) if coupled is None else coupled
    check_flag("coupled", coupled)
    if coupled and is_restricted:
        raise InputError("coupled=True would let the effect depend on every covariate, through mu.")
    return bool(coupled)


def _create_kernel_factory(
    method: str,
    inputs: Inputs,
    options: SamplerOptions,
    treatment: TreatmentTerms,
) -> KernelFactory:
    published, prognostic = method == "XBCF", options.prognostic
    contrast, has_arms, effect, coupled = treatment
    noise = builders.PUBLISHED_NOISE if published else builders.calibrate_noise(inputs)
    mu, t = (_PUBLISHED_PROGNOSTIC, _PUBLISHED_EFFECT) if published else (_PROGNOSTIC, _EFFECT)
    # Where one arm has no data, the trees then relate the arms as the smooth terms do.
    coupling_mean = 0.0 if inputs.smooth_basis is None else inputs.smooth_basis.coupling
    build_bcf = partial(
        builders.build_bcf_sweep, coupled=coupled, has_arms=has_arms, coupling_mean=coupling_mean
    )
    return partial(
        builders.build_xbcf_sweep if published else build_bcf,
        # Effects must not depend on the propensity, which new rows may lack.
        prognostic=partial(
            build_forest_kernels, "prognostic", prognostic, mu, inputs, leading_weight=not coupled
        ),
        effect=partial(build_forest_kernels, "effect", effect, t, inputs, leading_weight=0),
        rest=partial(
            builders.build_outcome_kernels,
            inputs=inputs,
            noise=builders.split_noise_by_arm(noise) if has_arms else noise,
            variance_forest=options.variance_forest,
            contrast=contrast,
        ),
    )


def _build_propensity_stage(
    inputs: Inputs,
    coding: PropensityCoding,
    contrast: Float[np.ndarray, " rows"],
    is_continuous: bool,
) -> PropensityStage:
    """BART on the treatment. Its signal is weak enough for MCMC to need no warm start."""
    name = "normal" if is_continuous else "probit"
    likelihood, treatment = resolve_likelihood(name, pd.Series(contrast))
    run = replace(inputs.run, sampler="mcmc")
    inputs = replace(inputs, likelihood=likelihood, outcome=treatment, run=run)
    mask = np.ones(len(contrast), bool)
    if (
        inputs.groups
        and inputs.group is not None
        and not inputs.groups.find_varying(inputs.group, contrast).any()
    ):
        # Whole groups were assigned, so each is one observation. From all of its rows, the model
        # would learn every group's arm, and the propensity would be the treatment itself.
        mask = ~pd.Series(inputs.group).duplicated().to_numpy()
        inputs = replace(inputs, groups=None)
    is_equal, noise = likelihood.has_equal_precision, builders.calibrate_noise(inputs)
    forest = build_forest_kernels(
        "mean", None, _PROPENSITY, inputs, "mcmc", leading_weight=0, equal_precision=is_equal
    )
    kernel = Sweep(**forest, **builders.build_outcome_kernels("mcmc", inputs, noise))
    seed = derive_stage_seed(inputs.run.seed, 1)
    return PropensityStage(
        kernel, coding, pad_axis(mask), seed, _PROPENSITY_SCHEDULE, not is_continuous
    )

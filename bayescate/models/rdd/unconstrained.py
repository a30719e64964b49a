"""The forests that BART-RDD is compared with, whose leaves need not span the cutoff."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from bayescate.data.binning import choose_edges
from bayescate.data.table import Names, Role, Table
from bayescate.errors import InputError
from bayescate.kernels import NoiseVariance, Schedule, Sweep
from bayescate.models import builders
from bayescate.models.estimator import KernelFactory, Prepared, estimator, inherit_parameters
from bayescate.models.options import SamplerOptions, Schedules
from bayescate.models.prior import ForestPrior, Stage, build_forest_kernels
from bayescate.models.rdd import published
from bayescate.models.rdd.assignment import Assignment, DiscontinuityOptions
from bayescate.models.rdd.bart_rdd import bart_rdd
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.strips import LEAVES, Unconstrained
from bayescate.results.inputs import Inputs
from bayescate.results.terms import Term, build_arm_terms, build_causal_terms
from bayescate.trees import ArmSizes

_SCHEDULES = Schedules(
    gfr=published.SCHEDULE, warm_start=Schedule(chains=8, sweeps=2, warmup=250, draws=125, thin=2)
)
_BARDDT = ForestPrior(num_trees=50, alpha=0.95, beta=2.0, min_leaf=20, variance=0.1, max_depth=20)
_XBART = ForestPrior(num_trees=10, alpha=0.95, beta=1.25, min_leaf=5, variance=1.0)
# The prior weights of the arm and the running variable.
_RUNNING_ONLY = (0, 1)
_UNCUT_ROWS = 10

_Model = tuple[KernelFactory, Callable[[Mapping[str, Any]], tuple[Term, ...]]]


@estimator
@inherit_parameters(bart_rdd)
def barddt(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    bandwidth: float | None = None,
    side: str = "above",
    ties: str = "treated",
    treatment: Role | None = None,
    treated: Hashable | None = None,
    forest: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    max_bins: int | None = None,
    sampler: str = "warm_start",
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[DiscontinuityFit]:
    """Estimate effects at a cutoff with BARDDT, a forest with linear leaves.

    One forest splits on the running variable and the covariates, and each leaf holds a line on
    each side of the cutoff: 50 trees, alpha 0.95, beta 2, min_leaf 20 and a fixed variance of 0.1.
    The parameters that it shares with `bart_rdd` have the same meaning.

    Parameters
    ----------
    bandwidth : float, optional
        Every row is fitted; effects are reported for those this close to the cutoff. By default, a
        tenth of the running variable's standard deviation, or enough for 20 rows on each side.
    forest : ForestPrior, optional
        Changes to the prior of each forest.
    effect : None, optional
        A prior is rejected, since there is no treatment effect forest.
    sampler : {"warm_start", "gfr", "mcmc"}, default "warm_start"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.

    Returns
    -------
    DiscontinuityFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects at the cutoff.

    References
    ----------
    A Bayesian additive regression tree model for learning conditional average treatment effects in
    regression discontinuity designs (2025). arXiv:2503.00326.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.nonlinear_rd(1000).data
    >>> fit = bc.barddt(data, "y", "x", cutoff=0.0, covariates=["w1", "w4"], progress=False)
    >>> average, conditional = fit.ate(), fit.cate()
    """
    return _prepare_unconstrained("BARDDT", _build_barddt, locals())


@estimator
@inherit_parameters(barddt)
def s_bart_rdd(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    bandwidth: float | None = None,
    side: str = "above",
    ties: str = "treated",
    treatment: Role | None = None,
    treated: Hashable | None = None,
    forest: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    max_bins: int | None = None,
    sampler: str = "gfr",
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[DiscontinuityFit]:
    """Estimate effects at a cutoff with one forest that also splits on the arm (S-BART).

    It has 10 trees, alpha 0.95, beta 1.25 and min_leaf 5. The parameters are those of `barddt`.

    Parameters
    ----------
    sampler : {"warm_start", "gfr", "mcmc"}, default "gfr"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.

    Returns
    -------
    DiscontinuityFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects at the cutoff.

    References
    ----------
    Alcantara, R., Wang, M., Hahn, P. R. and Lopes, H. (2024). Modified BART for learning
    heterogeneous effects in regression discontinuity designs. arXiv:2407.14365.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.nonlinear_rd(1000).data
    >>> fit = bc.s_bart_rdd(data, "y", "x", cutoff=0.0, covariates=["w1", "w4"], progress=False)
    >>> average, conditional = fit.ate(), fit.cate()
    """
    return _prepare_unconstrained("S-BART", _build_s_bart, locals())


@estimator
@inherit_parameters(barddt)
def t_bart_rdd(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    bandwidth: float | None = None,
    side: str = "above",
    ties: str = "treated",
    treatment: Role | None = None,
    treated: Hashable | None = None,
    forest: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    max_bins: int | None = None,
    sampler: str = "gfr",
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[DiscontinuityFit]:
    """Estimate effects at a cutoff with a forest for each side (T-BART).

    Each has 10 trees, alpha 0.95, beta 1.25 and min_leaf 5. Both predict the same rows. The
    parameters are those of `barddt`.

    Parameters
    ----------
    sampler : {"warm_start", "gfr", "mcmc"}, default "gfr"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.

    Returns
    -------
    DiscontinuityFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects at the cutoff.

    References
    ----------
    Alcantara, R., Wang, M., Hahn, P. R. and Lopes, H. (2024). Modified BART for learning
    heterogeneous effects in regression discontinuity designs. arXiv:2407.14365.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.nonlinear_rd(1000).data
    >>> fit = bc.t_bart_rdd(data, "y", "x", cutoff=0.0, covariates=["w1", "w4"], progress=False)
    >>> average, conditional = fit.ate(), fit.cate()
    """
    return _prepare_unconstrained("T-BART", _build_t_bart, locals())


@estimator
@inherit_parameters(barddt)
def bcf_rdd(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    bandwidth: float | None = None,
    side: str = "above",
    ties: str = "treated",
    treatment: Role | None = None,
    treated: Hashable | None = None,
    forest: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    max_bins: int | None = None,
    sampler: str = "gfr",
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[DiscontinuityFit]:
    """Estimate effects at a cutoff with XBCF: the paper preset of `bart_rdd`, unconstrained.

    The parameters are those of `barddt`.

    Parameters
    ----------
    forest : ForestPrior, optional
        Changes to the prior of the prognostic forest.
    effect : ForestPrior, optional
        Changes to the prior of the treatment effect forest.
    sampler : {"warm_start", "gfr", "mcmc"}, default "gfr"
        Grow-from-root sweeps followed by MCMC in each chain; grow-from-root alone; or MCMC alone.

    Returns
    -------
    DiscontinuityFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects at the cutoff.

    References
    ----------
    Alcantara, R., Wang, M., Hahn, P. R. and Lopes, H. (2024). Modified BART for learning
    heterogeneous effects in regression discontinuity designs. arXiv:2407.14365.

    Krantsevich, N., He, J. and Hahn, P. R. (2023). Stochastic tree ensembles for estimating
    heterogeneous effects. International Conference on Artificial Intelligence and Statistics.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.nonlinear_rd(1000).data
    >>> fit = bc.bcf_rdd(data, "y", "x", cutoff=0.0, covariates=["w1", "w4"], progress=False)
    >>> average, conditional = fit.ate(), fit.cate()
    """
    return _prepare_unconstrained("Unconstrained BCF", _build_bcf, locals())


def _prepare_unconstrained(
    method: str, build_model: Callable[[Inputs, SamplerOptions], _Model], arguments: dict[str, Any]
) -> Prepared[DiscontinuityFit]:
    options = DiscontinuityOptions.from_arguments(arguments)
    run = _SCHEDULES.resolve_run(options)
    if options.effect is not None and build_model is not _build_bcf:
        raise InputError(f"{method} has no effect forest. Use forest=.")
    assignment = Assignment.from_options(options)
    distance = assignment.distance
    edges = choose_edges(distance, assignment.max_bins - 2)
    if build_model in (_build_s_bart, _build_bcf):
        # A cut next to the cutoff would be a proxy for the arm, and absorb the effect.
        edges = edges[np.abs(edges) > assignment.find_min_bandwidth(_UNCUT_ROWS)]
    line_unit = distance.std() if build_model is _build_barddt else None
    design = Unconstrained(
        assignment.cutoff, assignment.resolve_reported_bandwidth(), edges, line_unit
    )
    inputs = assignment.build_inputs(design, run)
    build_kernel, terms = build_model(inputs, options)
    splits_on_arm = build_model is _build_s_bart
    return assignment.prepare(
        method, design, inputs, [build_kernel], terms, splits_on_arm=splits_on_arm
    )


def _build_barddt(inputs: Inputs, options: SamplerOptions) -> _Model:
    forest = partial(build_forest_kernels, leading_weight=_RUNNING_ONLY, basis=LEAVES)

    def build_sweep(stage: Stage) -> Sweep:
        kernels = forest("mean", options.forest, _BARDDT, inputs, stage)
        del kernels["mean_variance"]
        return Sweep(**kernels, noise=NoiseVariance("noise", 0.0, 0.0, initial=(0.1,)))

    return build_sweep, lambda draws: build_arm_terms(Term(draws["mean"].trees, basis=LEAVES))


def _build_s_bart(inputs: Inputs, options: SamplerOptions) -> _Model:
    def build_sweep(stage: Stage) -> Sweep:
        forest = build_forest_kernels("mean", options.forest, _XBART, inputs, stage)
        return Sweep(**forest, noise=builders.calibrate_noise(inputs))

    return build_sweep, lambda draws: build_arm_terms(Term(draws["mean"].trees))


def _build_t_bart(inputs: Inputs, options: SamplerOptions) -> _Model:
    names = "untreated", "treated"

    def build_arm_kernels(stage: Stage, arm: int) -> builders.Kernels:
        def build_rule(min_leaf: np.int32) -> ArmSizes:
            return ArmSizes(min_leaf, *(min_leaf * (np.arange(2) == arm)))

        build = partial(build_forest_kernels, leading_weight=_RUNNING_ONLY, rule=build_rule)
        return build(names[arm], options.forest, _XBART, inputs, stage, basis=builders.IN_ARM[arm])

    def build_sweep(stage: Stage) -> Sweep:
        noise = builders.split_noise_by_arm(builders.calibrate_noise(inputs))
        return Sweep(**build_arm_kernels(stage, 0), **build_arm_kernels(stage, 1), noise=noise)

    return build_sweep, lambda draws: build_arm_terms(*(Term(draws[name].trees) for name in names))


def _build_bcf(inputs: Inputs, options: SamplerOptions) -> _Model:
    forest = partial(build_forest_kernels, leading_weight=_RUNNING_ONLY)
    build_kernel = partial(
        builders.build_xbcf_sweep,
        prognostic=partial(forest, "prognostic", options.forest, published.PROGNOSTIC, inputs),
        effect=partial(forest, "effect", options.effect, published.EFFECT, inputs),
        rest=lambda stage: {"noise": builders.split_noise_by_arm(builders.PUBLISHED_NOISE)},
    )
    return build_kernel, build_causal_terms

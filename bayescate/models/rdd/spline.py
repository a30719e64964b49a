"""A discontinuity as the gap between two penalised splines."""

from collections.abc import Hashable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayescate.data.design_matrix import DesignMatrix
from bayescate.data.table import Names, Role, Table
from bayescate.errors import InputError, check_count, check_number
from bayescate.kernels import NoiseVariance, PenalisedRegression, Schedule, Sweep
from bayescate.likelihoods.student_t import StudentTLikelihood
from bayescate.models import builders
from bayescate.models.estimator import Prepared, estimator, inherit_parameters
from bayescate.models.options import Schedules
from bayescate.models.rdd.assignment import Assignment, DiscontinuityOptions
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.spline_basis import LINEAR, SPLINES, AdditiveSplines
from bayescate.models.rdd.unconstrained import barddt
from bayescate.results.terms import Term, build_arm_terms

_SCHEDULE = Schedule(chains=4, warmup=300, draws=250, thin=2)
# A prior mean of 0.3 and standard deviation of 1.
_NOISE = NoiseVariance("noise", np.float32(4.18), np.float32(0.654))
_LINEAR_SD = 10
_MAX_COLUMNS = 500


@estimator
@inherit_parameters(barddt)
def spline_rdd(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    near_share: float = 0.3,
    near_knots: int = 5,
    far_knots: int = 5,
    dof: float | None = 5.0,
    bandwidth: float | None = None,
    side: str = "above",
    ties: str = "treated",
    treatment: Role | None = None,
    treated: Hashable | None = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[DiscontinuityFit]:
    """Estimate one effect at a cutoff with Bayesian additive splines.

    All rows are fitted, by a natural cubic spline on each side of the cutoff, one for each
    continuous covariate, and linear terms for the others. The effect is the same for every row.
    The parameters that it shares with `barddt` have the same meaning.

    Parameters
    ----------
    near_share : float, default 0.3
        The fraction of each side's rows that lie in its window next to the cutoff.
    near_knots : int, default 5
        The evenly spaced knots within that window. Any with no rows are dropped.
    far_knots : int, default 5
        The evenly spaced knots beyond it.
    dof : float or None, default 5.0
        The degrees of freedom of the Student's t noise; None for normal noise.

    Returns
    -------
    DiscontinuityFit
        The posterior draws. Its `ate`, `cate` and `gate` give effects at the cutoff.

    References
    ----------
    Chib, S., Greenberg, E. and Simoni, A. (2023). Nonparametric Bayes analysis of the sharp and
    fuzzy regression discontinuity designs. Econometric Theory.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.nonlinear_rd(1000).data
    >>> fit = bc.spline_rdd(data, "y", "x", cutoff=0.0, covariates=["w1", "w4"], progress=False)
    >>> average, conditional = fit.ate(), fit.cate()
    """
    warmup = _SCHEDULE.warmup if warmup is None else warmup
    options = DiscontinuityOptions.from_arguments(locals())
    run = Schedules(_SCHEDULE, _SCHEDULE).resolve_run(options)
    check_number("near_share", near_share, 0, 1)
    check_count("near_knots", near_knots, 2, 100)
    check_count("far_knots", far_knots, 1, 100)
    if dof is not None:
        check_number("dof", dof, 2, 1e4, closed=True)
    assignment = Assignment.from_options(options)
    if dof is not None:
        student = StudentTLikelihood(float(np.float32(dof)))
        scaled = student.rescale_outcome(assignment.outcome)
        assignment = replace(assignment, likelihood=student, outcome=scaled)
    variances: builders.Kernels = {"noise": builders.split_noise_by_arm(_NOISE)}
    noise = assignment.likelihood.build_kernels(assignment.outcome, variances, None)
    strip = assignment.cutoff, assignment.resolve_reported_bandwidth(), assignment.distance
    matrix = DesignMatrix.from_frame(assignment.roles.covariates, categorical)
    design = AdditiveSplines.from_data(*strip, matrix, near_share, near_knots, far_knots)
    blocks = design.blocks
    if len(blocks) > _MAX_COLUMNS:
        raise InputError(
            f"The splines and indicators make {len(blocks):,} columns; the limit is "
            f"{_MAX_COLUMNS}. Use fewer covariates, or bart_rdd."
        )
    splines = PenalisedRegression(
        SPLINES,
        SPLINES,
        log_sd=np.float32(np.log(_LINEAR_SD) * (blocks == LINEAR)),
        loadings=np.float32(blocks[:, None] == np.arange(blocks.max() + 1)),
        log_prior=_compute_log_prior,
    )
    return assignment.prepare(
        "Spline RDD",
        design,
        assignment.build_inputs(design, run),
        [lambda stage: Sweep(splines=splines, **noise)],
        lambda kept: build_arm_terms(Term(kept[SPLINES].coefficients, basis=SPLINES)),
    )


def _compute_log_prior(log_sd: Float[Array, " splines"]) -> Float[Array, ""]:
    """Each smoothing precision is gamma, with mean 1 and standard deviation 5."""
    return -0.04 * jnp.sum(2 * log_sd + jnp.exp(-2 * log_sd))

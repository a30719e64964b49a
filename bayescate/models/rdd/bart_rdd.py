"""Effects at the cutoff of a sharp regression discontinuity, from constrained forests."""

from collections.abc import Hashable
from typing import Any

from bayescate.data.table import Names, Role, Table
from bayescate.errors import InputError, check_option
from bayescate.models.bcf.estimator import bcf
from bayescate.models.estimator import Prepared, estimator, inherit_parameters
from bayescate.models.options import Schedules
from bayescate.models.prior import ForestPrior
from bayescate.models.rdd import published, trended
from bayescate.models.rdd.assignment import Assignment, DiscontinuityOptions
from bayescate.models.rdd.elicitation import elicit_bandwidth
from bayescate.models.rdd.fit import DiscontinuityFit


@estimator
@inherit_parameters(bcf)
def bart_rdd(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    preset: str | None = None,
    bandwidth: float | None = None,
    min_side: int = 5,
    strip_share: float = 0.9,
    side: str = "above",
    ties: str = "treated",
    treatment: Role | None = None,
    treated: Hashable | None = None,
    prognostic: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    likelihood: str = "auto",
    random_effects: Role | None = None,
    precision: Role | None = None,
    max_bins: int | None = None,
    sampler: str | None = None,
    chains: int | None = None,
    sweeps: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Prepared[DiscontinuityFit]:
    """Estimate effects at the cutoff of a sharp regression discontinuity with BART-RDD.

    The default fits the rows in a strip around the cutoff. Each side has a smooth trend, whose
    unknown curvature widens the intervals. A prognostic and a treatment effect forest split on the
    covariates; their leaves hold cubics in the running variable, and rows on both sides of the
    cutoff. The parameters that it shares with `bcf` have the same meaning.

    Parameters
    ----------
    running : column name or vector
        The running variable.
    cutoff : float, default 0.0
        The running variable's threshold.
    covariates : list of column names, optional
        The columns on which the outcome and the effect may depend.
    preset : {"paper"}, optional
        "paper" gives the published model: grow-from-root on all rows, with constant leaves and
        normal noise. A trend biases its effect by about the slope times `bandwidth`.
    bandwidth : float, optional
        The strip's half-width, in the running variable's units. By default it is chosen from the
        data; for the paper preset, by `elicit_bandwidth`.
    min_side : int, default 5
        The minimum number of strip rows on each side of the cutoff, in a node that has any.
    strip_share : float, default 0.9
        The minimum fraction of such a leaf's rows that must lie in the strip. The default model's
        leaves lie wholly in it.
    side : {"above", "below"}, default "above"
        The treated side of the cutoff.
    ties : {"treated", "untreated"}, default "treated"
        The arm of rows exactly on the cutoff.
    treatment : column name or vector, optional
        The observed treatment, which is validated against the assignment rule.
    sampler : {"warm_start", "gfr", "mcmc"}, optional
        As in `bart`. By default "warm_start"; the paper preset takes only "gfr".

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
    >>> fit = bc.bart_rdd(data, "y", "x", cutoff=0.0, covariates=["w1", "w4"], progress=False)
    >>> average, conditional = fit.ate(), fit.cate()
    """
    schedules, default_sampler = trended.SCHEDULES, "warm_start"
    if preset is not None:
        check_option("preset", preset, ["paper"])
        schedules, default_sampler = Schedules(published.SCHEDULE, published.SCHEDULE), "gfr"
        check_option("sampler", sampler or default_sampler, [default_sampler])
        if likelihood not in ("auto", "normal") or not (random_effects is precision is None):
            raise InputError(
                "The published model has no random_effects= or precision=, and only "
                "likelihood='normal'. Leave out preset= to use the others."
            )
        likelihood = "normal"
    sampler = sampler or default_sampler
    options = DiscontinuityOptions.from_arguments(locals())
    run = schedules.resolve_run(options)
    constraint = published.Constraint(min_side, strip_share, prognostic, effect)
    assignment = Assignment.from_options(options)
    if bandwidth is None:
        constraint.check_root(assignment, abs(assignment.distance).max())
        if preset is None:
            bandwidth = trended.choose_bandwidth(assignment, min_side)
        else:
            # From the data afresh: this assignment's bins have seen the outcome.
            frame = assignment.roles.covariates
            settings: dict[str, Any] = {"covariates": list(frame.columns)}
            settings |= {"categorical": categorical, "cutoff": cutoff, "side": side, "ties": ties}
            settings |= {"seed": seed, "progress": progress, **vars(constraint)}
            bandwidth = elicit_bandwidth(frame, assignment.running, **settings).bandwidth
    prepare = trended.prepare_trended if preset is None else published.prepare_published
    return prepare(assignment, constraint, bandwidth, run)


# Here, since its own module cannot import this one.
inherit_parameters(bart_rdd)(elicit_bandwidth)

"""The published choice of BART-RDD's bandwidth, by fits to synthetic outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bayescate.data.missing import DroppedRows
from bayescate.data.table import Names, Role, Roles, Table, to_pandas_frame
from bayescate.errors import InputError, check_count, check_number, check_seed, normalize_keywords
from bayescate.kernels import Schedule
from bayescate.models.batching import fit_all
from bayescate.models.prior import ForestPrior
from bayescate.models.rdd.assignment import Assignment, DiscontinuityOptions
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.published import Constraint, prepare_published
from bayescate.results.inputs import Run
from bayescate.results.summary import TableResult

_Vector = Float[np.ndarray, " rows"]
SyntheticMean = Callable[[_Vector, Bool[np.ndarray, " rows"], pd.DataFrame], _Vector]
"""The mean outcome, given distances from the cutoff, who is treated, and the covariates."""

_GRID = 2.0 ** np.arange(-4, 2)
_SCHEDULE = Schedule(chains=1, warmup=10, draws=20)
_MAX_ROWS = 2000
# With rows for fewer leaves than this on a side, an estimate of zero would have the lowest RMSE.
_MIN_LEAVES = 4


@dataclass(frozen=True, eq=False, repr=False)
class Elicitation(TableResult):
    """The bandwidth with the lowest RMSE, and each candidate's rows, bias, RMSE and coverage.

    Attributes
    ----------
    dropped
        The rows that were left out for a missing value, if any.
    """

    bandwidth: float
    table: pd.DataFrame
    dropped: DroppedRows | None = None

    def _list_notes(self) -> list[str]:
        return [f"The least RMSE is at bandwidth {self.bandwidth:.4g}.", *super()._list_notes()]


@normalize_keywords
def elicit_bandwidth(
    data: Table,
    running: Role,
    *,
    cutoff: float = 0.0,
    covariates: Names | None = None,
    categorical: Names | None = None,
    mean: SyntheticMean | None = None,
    noise: float = 0.5,
    grid: Sequence[float] | None = None,
    replications: int = 11,
    min_side: int = 5,
    strip_share: float = 0.9,
    side: str = "above",
    ties: str = "treated",
    prognostic: ForestPrior | None = None,
    effect: ForestPrior | None = None,
    missing: str = "error",
    seed: int = 0,
    progress: bool = True,
) -> Elicitation:
    """Choose the bandwidth of `bart_rdd`'s paper preset, without using the outcome.

    Outcomes are simulated on the observed rows, and fitted at each candidate bandwidth. The result
    is the one whose average effect has the lowest RMSE. The parameters that it shares with
    `bart_rdd` have the same meaning.

    Parameters
    ----------
    mean : callable, optional
        ``mean(distance, treated, covariates)``, the synthetic outcome's mean. Distances are
        positive on the treated side. By default, the published quadratics in distance / sd.
    noise : float, default 0.5
        The synthetic outcome's standard deviation around that mean.
    grid : sequence of float, optional
        The candidates. By default, the running variable's sd times 1/16, 1/8, ..., 2, where the
        strip holds four times `min_side` rows on each side.
    replications : int, default 11
        The number of synthetic outcomes.

    Returns
    -------
    Elicitation
        The chosen `bandwidth`, and a `table` of each candidate's bias, RMSE and coverage.

    References
    ----------
    Alcantara, R., Wang, M., Hahn, P. R. and Lopes, H. (2024). Modified BART for learning
    heterogeneous effects in regression discontinuity designs. arXiv:2407.14365.

    Examples
    --------
    >>> import bayescate as bc
    >>> data = bc.simulate.nonlinear_rd(500).data
    >>> result = bc.elicit_bandwidth(data, "x", covariates=["w1"], grid=[0.1, 0.2], progress=False)
    >>> result.bandwidth in (0.1, 0.2)
    True
    """
    check_seed(seed)
    check_number("noise", noise, 0)
    check_count("replications", replications, 1)
    if grid is not None and (np.ndim(grid) != 1 or not len(grid)):
        raise InputError(f"grid lists no bandwidths. Pass a list of numbers, not {grid!r}.")
    if mean is not None and not callable(mean):
        raise InputError("mean must be a function of the distances, the arms and the covariates.")
    placeholder = np.random.default_rng(0).normal(size=len(to_pandas_frame(data)))
    arguments = locals() | {"outcome": placeholder, "progress": False}
    assignment = Assignment.from_options(DiscontinuityOptions.from_arguments(arguments))
    constraint = Constraint(min_side, strip_share, prognostic, effect)
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(5,)))
    distance_sd, num_rows = assignment.distance.std(), len(assignment.running)
    if grid is None:
        min_bandwidth = assignment.find_min_bandwidth(_MIN_LEAVES * min_side, distinct=3)
        grid = [h for h in distance_sd * _GRID if h >= min_bandwidth] or [min_bandwidth]
    synthetic = partial(_evaluate_mean, mean or _make_published_mean(distance_sd))

    prepared, truths = [], []
    for bandwidth in grid:
        constraint.check_root(assignment, bandwidth)
        subsample = _subsample_rows(assignment, bandwidth, constraint, generator)
        frame, distance = subsample.roles.covariates, subsample.distance
        means = synthetic(distance, subsample.cutoff.is_treated(distance), frame)
        at_cutoff = (synthetic(0 * distance, np.full(len(frame), z), frame) for z in (True, False))
        truth = np.subtract(*at_cutoff)
        for replication in range(replications):
            # Fewer rows with less noise have the same standard error.
            values = generator.normal(means, noise * np.sqrt(len(frame) / num_rows))
            subsample = replace(subsample, outcome=subsample.outcome.replace_values(values))
            run = Run("gfr", _SCHEDULE, seed + replication)
            prepared.append(prepare_published(subsample, constraint, bandwidth, run))
            truths.append(truth)

    table = _tabulate_errors(fit_all(prepared, progress), truths)
    table.insert(0, "rows", [np.sum(np.abs(assignment.distance) <= h) for h in table.index])
    best = float(table.index[int(table["rmse"].argmin())])
    return Elicitation(best, table, assignment.roles.dropped)


def _tabulate_errors(fits: list[DiscontinuityFit], truths: list[_Vector]) -> pd.DataFrame:
    """By bandwidth, how far the fits' averages lie from those of their strips' true effects."""
    records = []
    for fit, truth in zip(fits, truths, strict=True):
        ate = fit.ate(population=False)
        target = truth[fit.design.is_in_strip(fit.input_rows.distance)].mean()
        records.append((fit.bandwidth, ate.estimate - target, ate.lower <= target <= ate.upper))
    by_width = pd.DataFrame(records, columns=["bandwidth", "error", "covers"]).groupby("bandwidth")
    return by_width.agg(
        bias=("error", "mean"),
        rmse=("error", lambda errors: np.sqrt(np.mean(errors**2))),
        coverage=("covers", "mean"),
    )


def _make_published_mean(distance_sd: float) -> SyntheticMean:
    def mean(distance: _Vector, treated: Bool[np.ndarray, " rows"], _: pd.DataFrame) -> _Vector:
        x = distance / distance_sd
        return 0.08 + 0.23 * x + 0.16 * x**2 + treated * (0.01 + 0.24 * x + 0.035 * x**2)

    return mean


def _evaluate_mean(
    mean: SyntheticMean, distance: _Vector, treated: np.ndarray, frame: pd.DataFrame
) -> _Vector:
    values = np.asarray(mean(distance.copy(), treated, frame.copy()), float)
    if values.shape != distance.shape or not np.isfinite(values).all():
        raise InputError("mean must return one finite number for each row that it is given.")
    return values


def _subsample_rows(
    assignment: Assignment, bandwidth: float, constraint: Constraint, generator: np.random.Generator
) -> Assignment:
    """A random subset of a large data set, which keeps the strip enough rows on each side."""
    distance = assignment.distance
    order = generator.permutation(len(distance))
    keep = np.isin(np.arange(len(distance)), order[:_MAX_ROWS])
    treated, inside = assignment.cutoff.is_treated(distance), np.abs(distance) <= bandwidth
    for side in (treated, ~treated):
        keep[order[(side & inside)[order]][: _MIN_LEAVES * constraint.min_side]] = True
    roles = Roles(assignment.roles.covariates[keep], {"running": assignment.running[keep]})
    return replace(assignment, roles=roles)

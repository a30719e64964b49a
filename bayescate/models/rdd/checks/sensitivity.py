"""How BART-RDD's average effect moves with its strip and its constraint."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayescate.data.missing import DroppedRows
from bayescate.data.table import Role, Table
from bayescate.errors import check_count, check_number, normalize_keywords
from bayescate.models import bart_rdd, fit_all
from bayescate.models.estimator import Prepared
from bayescate.models.padding import MAX_PADDING_ROWS
from bayescate.models.problem import get_layout
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.strips import find_covering_bandwidth
from bayescate.models.sampler_problem import Problem, pad_data
from bayescate.results.dispatch import plot_result
from bayescate.results.summary import TableResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SETTINGS = ["bandwidth", "min_side", "strip_share"]
_MULTIPLES = np.array([0.25, 0.5, 0.75, 1.5])

_Refit = Prepared[DiscontinuityFit]


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(TableResult):
    """Fits that each change one setting of a base fit.

    Attributes
    ----------
    table : pandas.DataFrame
        The average effect, the strip's row count and any warnings, by setting and value.
    base : dict
        The base fit's settings.
    dropped : Dropped or None
        The rows that were dropped for a missing value, if any.
    """

    table: pd.DataFrame
    base: dict[str, float]
    dropped: DroppedRows | None = None

    def plot(self, ax: "Axes | None" = None, setting: str | None = None) -> "Axes":
        """Draw the estimates with their 95% intervals.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, the axes of a new figure.
        setting : {"bandwidth", "min_side", "strip_share"}, optional
            The setting to show. By default, all.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return plot_result(self, ax, setting=setting)


@normalize_keywords
def rdd_sensitivity(
    data: Table,
    outcome: Role,
    running: Role,
    *,
    bandwidths: Sequence[float] | None = None,
    min_sides: Sequence[int] | None = None,
    strip_shares: Sequence[float] | None = None,
    **options: Any,
) -> Sensitivity:
    """Run a sensitivity analysis of `bart_rdd`: refit it with one setting changed at a time.

    Parameters
    ----------
    data : data frame or 2-D array
        The rows.
    outcome, running : column name or vector
        The outcome and the running variable.
    bandwidths : sequence of float, optional
        By default, from a quarter of the base fit's to 1.5 times it, if there are enough
        rows.
    min_sides : sequence of int, optional
        By default 1, 5 and 10, if there are enough rows.
    strip_shares : sequence of float, optional
        By default 0.6, 0.75 and 0.9 for the paper preset. The default model does not use
        it.
    **options
        Keywords of `bart_rdd`, for the base fit.

    Returns
    -------
    Sensitivity

    References
    ----------
    Alcantara, Wang, Hahn and Lopes (2024). Modified BART for learning heterogeneous effects
    in regression discontinuity designs. arXiv:2407.14365.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.lee_rd(1000)
    >>> grids = {"bandwidths": [0.3], "min_sides": []}
    >>> result = bc.rdd_sensitivity(sample.data, **sample.roles, **grids, progress=False)
    """
    user_grids = _read_grids(bandwidths, min_sides, strip_shares)
    prepared = bart_rdd.prepare(data, outcome, running, **options)
    fit, defaults = prepared.fit(), inspect.signature(bart_rdd).parameters
    base = {name: options.get(name, defaults[name].default) for name in _SETTINGS}
    base["bandwidth"] = fit.bandwidth
    grids = _get_default_grids(fit, base["min_side"], options.get("preset")) | user_grids
    grid = [
        (name, value)
        for name, values in grids.items()
        if values
        for value in sorted({*values, base[name]})
    ] or [("bandwidth", fit.bandwidth)]

    changes = [(name, value) for name, value in grid if value != base[name]]
    base_options: dict[str, Any] = options | base | {"progress": False}
    changed: list[dict[str, Any]] = [base_options | {name: value} for name, value in changes]
    batch = [bart_rdd.prepare(data, outcome, running, **each) for each in changed]
    batch = _share_compiled_functions(batch, prepared.problem)
    refits = fit_all(batch, options.get("progress", True))
    by_change = dict(zip(changes, refits, strict=True))
    fits = [by_change.get(change, fit) for change in grid]

    index = pd.MultiIndex.from_tuples(grid, names=["setting", "value"])
    table = pd.concat([each.ate().to_frame() for each in fits]).set_axis(index)
    table["rows"] = [each.design.is_in_strip(fit.input_rows.distance).sum() for each in fits]
    table["warnings"] = [" ".join(each.warnings) for each in fits]
    return Sensitivity(table, base, fit.inputs.dropped)


def _read_grids(*lists: Sequence[float] | None) -> dict[str, list[float]]:
    """The caller's values by setting, checked before the base fit takes its time."""
    user_grids = {
        name: np.array(values, object).ravel().tolist()
        for name, values in zip(_SETTINGS, lists, strict=True)
        if values is not None
    }
    for value in user_grids.get("bandwidth", ()):
        check_number("Each of bandwidths", value, 0)
    for value in user_grids.get("min_side", ()):
        check_count("Each of min_sides", value, 1)
    for value in user_grids.get("strip_share", ()):
        check_number("Each of strip_shares", value, 0, 1, closed=True)
    return user_grids


def _get_default_grids(
    fit: DiscontinuityFit, min_side: int, preset: str | None
) -> dict[str, list[float]]:
    """Return each setting's default values, except those with too few rows."""
    distance = fit.input_rows.distance
    treated, in_strip = fit.design.cutoff.is_treated(distance), fit.design.is_in_strip(distance)
    min_bandwidth = find_covering_bandwidth(distance, treated, 2 * min_side)
    bandwidths = (fit.bandwidth * _MULTIPLES).clip(max=np.abs(distance).max())
    return {
        "bandwidth": [h for h in bandwidths if h >= min_bandwidth],
        "min_side": [k for k in (1, 5, 10) if k <= np.bincount(treated[in_strip]).min()],
        "strip_share": [0.6, 0.75, 0.9] if preset else [],
    }


def _share_compiled_functions(batch: list[_Refit], base: Problem) -> list[_Refit]:
    """Pad each strip to the base's size or else the widest's, since every size compiles afresh.

    Padding is masked, but it changes the rounding. So the base is left as `bart_rdd` runs it.
    """
    widest = max([base, *(refit.problem for refit in batch)], key=lambda each: each.data.mask.size)

    def pad_problem(problem: Problem) -> Problem:
        for other in (base, widest):
            if 0 <= other.data.mask.size - problem.data.mask.size <= MAX_PADDING_ROWS:
                padded = replace(problem, data=pad_data(problem.data, other.data.mask.size))
                if get_layout(padded) == get_layout(other):
                    return padded
        return problem

    return [replace(refit, problem=pad_problem(refit.problem)) for refit in batch]

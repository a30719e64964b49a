"""Inference along variables that come from the estimated effects of the rows that test them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.reported import Grouping, ReportedRows
from bayescate.errors import InputError
from bayescate.results.effect import Effect, _NormalEstimates

# In standard deviations of the effects. A cut through a continuum leaves a smaller gap.
_MAX_GAP = 0.25
_QUANTILE_COUNT = 4

_Values = Float[np.ndarray, " rows"]


def group_by_columns(frame: pd.DataFrame, rows: ReportedRows) -> list[Grouping]:
    """Group the rows by each column: by its quantiles if it is numeric, and else by its values."""
    groupings = []
    for name, values in frame.set_axis(rows.covariates.index).items():
        if name not in rows.covariates.columns:
            is_binned = values.dtype.kind in "iuf" and values.nunique() > _QUANTILE_COUNT
            groupings.append(rows.group_rows(values, _QUANTILE_COUNT if is_binned else None))
    return groupings


def detect_selection(
    groupings: Sequence[Grouping],
    covariates: pd.DataFrame,
    predict_effects: Callable[[pd.DataFrame | None], _Values],
    series_names: Collection[Hashable],
    refusal: str | None,
) -> bool:
    """Return whether a column of `groupings` cuts a fit's out-of-fold CATEs into ranges.

    Parameters
    ----------
    predict_effects
        The fit's CATEs for a frame or, with None, those that it reports for its training rows.
    series_names
        The names of the fit's Series, which a grouping inherits if it is computed from one.
    refusal
        If the reported CATEs depend on the rows' own outcomes, the end of the error message.

    Raises
    ------
    InputError
        If a column cuts CATEs that depend on the rows' own outcomes.
    """
    predict_reported, is_selected = cache(lambda: predict_effects(None)), False
    for name, code in _iterate_columns(groupings):
        if name in covariates.columns:
            continue
        is_named = name in series_names
        if _are_ranges(code, predict_reported(), is_named):
            if refusal is not None:
                raise InputError(f"The variable comes from this fit's own estimates, but {refusal}")
            is_selected = True
        elif is_named and _are_ranges(code, predict_effects(covariates), is_named):
            raise InputError(
                "The variable comes from this fit's in-sample CATEs, which depend on each row's "
                "own outcome, so it would predict the scores even if the effect were constant. Use "
                "cate() with no new_data, or pass held-out rows' CATEs to a fit of those rows."
            )
    return is_selected


def adjust_for_selection[Result: Effect](effect: Result) -> Result:
    """Double the covariance of estimates along a variable that was fitted out of fold.

    Row i's score helps to choose row j's group, and j's helps to choose i's. The sandwich omits the
    covariance of such pairs of terms, which by the Cauchy-Schwarz inequality is at most its own.
    """
    normal = effect._uncertainty
    assert isinstance(normal, _NormalEstimates) and normal.covariance is not None
    widened = replace(
        normal,
        covariance=2 * normal.covariance,
        kind=f"{normal.kind}, widened because the same rows chose the variable",
        shape=normal.shape._replace(added_variance=2 * normal.shape.added_variance),
    )
    lower, upper = (
        normal.centre + 2**0.5 * (limit - normal.centre) for limit in (effect.lower, effect.upper)
    )
    std_error = 2**0.5 * effect.std_error
    return replace(effect, std_error=std_error, lower=lower, upper=upper, _uncertainty=widened)


def _iterate_columns(
    groupings: Sequence[Grouping],
) -> Iterator[tuple[Hashable, Int[np.ndarray, " rows"]]]:
    """Yield the name and each row's code for every column that defines a grouping."""
    for group_index, labels in groupings:
        codes = labels.codes if isinstance(labels, pd.MultiIndex) else [np.arange(len(labels))]
        for label_codes, name in zip(codes, labels.names, strict=True):
            yield name, np.asarray(label_codes)[group_index]


def _are_ranges(code: Int[np.ndarray, " rows"], values: _Values, is_named: bool) -> bool:
    """Return whether the groups are ranges of `values`, and if not `is_named`, not by coincidence.

    Prespecified groups can be such ranges too: separated by a strong moderator, or sharing a tie.
    """
    ranges = pd.Series(values).groupby(code).agg(["min", "max"]).sort_values(["min", "max"])
    gaps = ranges["min"].to_numpy()[1:] - ranges["max"].to_numpy()[:-1]
    if not (np.ptp(values) and len(gaps)):
        return False
    return gaps.min() >= 0 if is_named else 0 < gaps.min() <= _MAX_GAP * values.std()

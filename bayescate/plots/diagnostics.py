"""Diagnostic figures: overlap, variable importance and sensitivity to unmeasured confounding."""

__lazy_modules__ = ["matplotlib.axes"]

from collections.abc import Hashable
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayescate.analysis.scoring import ensure_scores
from bayescate.errors import InputError, check_count
from bayescate.models.doubly_robust.fit import DoublyRobustFit
from bayescate.plots.style import (
    add_legend,
    get_axes,
    get_labelled_axes,
    mark_zero,
    set_labels,
    set_title,
)
from bayescate.results.base import Fit
from bayescate.results.causal import CausalFit

_EDGES = np.linspace(0, 1, 41)


def overlap(fit: Fit, ax: Axes | None = None, *, arm: Hashable | None = None) -> Axes:
    """Draw histograms of the propensity scores, with the treated above the controls.

    Parameters
    ----------
    fit : CausalFit
        A fit of discrete arms under unconfoundedness.
    ax : matplotlib.axes.Axes, optional
        By default, the axes of a new figure.
    arm : hashable, optional
        Required with several arms. The scores are then conditional on this arm or the
        control.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.aipw(sample.data, **sample.roles)
    >>> ax = bc.plots.overlap(fit)
    """
    if not isinstance(fit, Fit) or (data := fit.get_overlap_data(arm)) is None:
        raise InputError("Only a fit of unconfounded arms has propensity scores to draw.")
    ax, (propensity, arms, name) = get_axes(ax), data
    for side, (level, in_arm) in reversed(list(enumerate(arms.items()))):
        counts, label = np.histogram(propensity[in_arm], _EDGES)[0], f"{name or 'Arm'} = {level}"
        heights = counts if side else -counts
        ax.stairs(heights, _EDGES, fill=True, color=f"C{side}", alpha=0.7, label=label)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.set_xlim(0, 1)
    set_labels(ax, "Propensity", "Rows")
    ax.yaxis.set_major_formatter(lambda count, _: f"{abs(count):,.0f}")
    set_title(ax, "Overlap")
    add_legend(ax)
    return ax


def importance(fit: Fit, ax: Axes | None = None, *, top: int = 15) -> Axes:
    """Draw variable importance, from `importance()` or from a Bayesian fit's `inclusion()`.

    Parameters
    ----------
    fit : Fit
        A Bayesian forest, a causal forest or a meta-learner.
    ax : matplotlib.axes.Axes, optional
        By default, the axes of a new figure.
    top : int, default 15
        The maximum number of covariates to show.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.dr_learner(sample.data, **sample.roles)
    >>> ax = bc.plots.importance(fit, top=3)
    """
    check_count("top", top, 1)
    if not isinstance(fit, Fit) or (data := fit.get_importance_data()) is None:
        raise InputError(
            "This fit has no variable importance. Use a Bayesian forest, a causal forest or a "
            "meta-learner."
        )
    table = data.table.sort_values(data.table.columns[0], ascending=False).head(top)
    ax, height = get_labelled_axes(ax, list(map(str, table.index))), 0.8 / table.shape[1]
    for index, (name, shares) in enumerate(table.items()):
        positions = np.arange(len(table)) - 0.4 + (index + 0.5) * height
        ax.barh(positions, shares, height, color=f"C{index}", label=f"{name} forest")
    if table.shape[1] > 1:
        add_legend(ax)
    set_labels(ax, data.axis_label)
    set_title(ax, "Importance")
    return ax


def sensitivity(
    fit: Fit,
    ax: Axes | None = None,
    *,
    target: str = "all",
    level: float = 0.95,
    arm: Hashable | None = None,
) -> Axes:
    """Draw `confounding_bound` against the strength of an unmeasured confounder.

    For a Bayesian fit, the bounds are those of `aipw` on its rows. For a discontinuity, see
    `rdd_sensitivity`.

    Parameters
    ----------
    fit : CausalFit
        A fit of discrete arms under unconfoundedness.
    ax : matplotlib.axes.Axes, optional
        By default, the axes of a new figure.
    target : {"all", "treated", "control"}, default "all"
        The population to average over.
    level : float, default 0.95
        The coverage of each one-sided confidence limit.
    arm : hashable, optional
        The level of the treatment to compare with the control. Required with several arms.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.aipw(sample.data, **sample.roles)
    >>> ax = bc.plots.sensitivity(fit)
    """
    if not isinstance(fit, CausalFit) or fit.get_training_data().design != "arms":
        raise InputError(
            "Only a fit of unconfounded arms has bounds on hidden confounding. For a "
            "discontinuity, use rdd_sensitivity(...).plot() or check_rdd(...).plot()."
        )
    scored = cast(DoublyRobustFit, ensure_scores(fit, {}).fit)

    def compute_bound(share: float) -> pd.Series:
        return scored.confounding_bound(share, share, target, level=level, arm=arm)

    robustness_value = compute_bound(0)["robustness_value"]
    shares = np.linspace(0, np.clip(1.5 * robustness_value, 0.05, 0.9), 16)
    table, ax = pd.DataFrame(map(compute_bound, shares)), get_axes(ax)
    bands = {
        f"One-sided {100 * level:g}% limits": (table["lower"], table["upper"], 0.15),
        "Bounds": (table["lower_bound"], table["upper_bound"], 0.3),
    }
    percent = 100 * shares
    ax.plot(percent, table["estimate"].to_numpy(), label="Estimate")
    for label, (lower, upper, alpha) in reversed(bands.items()):
        ax.fill_between(percent, lower, upper, color="C0", alpha=alpha, linewidth=0, label=label)
    mark_zero(ax)
    set_labels(ax, "Variation that the confounder explains (%)", "Average effect")
    set_title(ax, f"Hidden confounding: the bounds reach zero at {robustness_value:.1%}")
    add_legend(ax, loc="upper left")
    return ax

"""The figure of a regression discontinuity."""

__lazy_modules__ = ["matplotlib.axes"]


import numpy as np
from matplotlib.axes import Axes

from bayescate.errors import InputError, check_count, check_number
from bayescate.models.rdd.cutoff import compute_binned_means
from bayescate.plots.style import add_legend, get_axes, set_labels, set_title
from bayescate.results.base import Fit
from bayescate.results.formatting import format_estimate


def discontinuity(
    fit: Fit, ax: Axes | None = None, *, bins: int = 20, within: float | None = None
) -> Axes:
    """Draw the outcome's binned means, the strip or bandwidth, and the fitted lines.

    Parameters
    ----------
    fit : CausalFit
        A fit of a regression discontinuity.
    ax : matplotlib.axes.Axes, optional
        By default, the axes of a new figure.
    bins : int, default 20
        The number of bins on each side.
    within : float, optional
        Show only the rows within this distance of the cutoff.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.lee_rd(1000)
    >>> fit = bc.local_polynomial(sample.data, **sample.roles)
    >>> ax = bc.plots.discontinuity(fit, within=0.5)
    """
    check_count("bins", bins, 1, 10_000)
    if within is not None:
        check_number("within", within, 0)
    if not isinstance(fit, Fit) or (data := fit.get_cutoff_data()) is None:
        raise InputError("This figure needs the fit of a discontinuity.")
    rule, distance, outcome, weight, lines, ate, bandwidth, band_label, is_fuzzy = data
    radius = np.inf if within is None else within
    weight = weight * (np.abs(distance) <= radius)
    means = compute_binned_means(rule, distance, outcome.to_numpy(), weight, bins)
    lines = lines[(lines["running"] - rule.cutoff).abs() <= radius]

    ax = get_axes(ax)
    for side, label in enumerate(get_side_labels(is_fuzzy)):
        points, line = (table[table["treated"] == side] for table in (means, lines))
        areas = 6 + 40 * points["rows"] / means["rows"].max()
        ax.scatter(points["running"], points["outcome"], areas, f"C{side}", alpha=0.7, label=label)
        ax.plot(line["running"], line["estimate"], color="0.15")
        if "lower" in line:
            band = line["running"], line["lower"], line["upper"]
            ax.fill_between(*band, color="0.3", alpha=0.25, linewidth=0)
    extent = max(distance.min(), -radius), min(distance.max(), radius)
    limits = rule.to_running_values(np.clip([-bandwidth, bandwidth], *extent))
    ax.axvspan(*limits, facecolor="0.94", edgecolor="0.8", zorder=0, label=band_label)
    ax.axvline(rule.cutoff, color="0.4", linewidth=1, linestyle="--")
    names = ("Running variable", rule.name), ("Outcome", outcome.name)
    set_labels(ax, *(default if name is None else name for default, name in names))
    set_title(ax, f"Effect at the cutoff: {format_estimate(ate.estimate, ate.lower, ate.upper)}")
    add_legend(ax)
    return ax


def get_side_labels(fuzzy: bool) -> tuple[str, str]:
    return ("Not assigned", "Assigned") if fuzzy else ("Untreated", "Treated")

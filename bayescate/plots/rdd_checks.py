"""The figures of `check_rdd` and `rdd_sensitivity`."""

__lazy_modules__ = ["matplotlib.axes"]


import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayescate.errors import check_option
from bayescate.models.rdd.checks.report import DesignReport
from bayescate.models.rdd.checks.sensitivity import Sensitivity
from bayescate.plots.cutoff import discontinuity, get_side_labels
from bayescate.plots.style import add_legend, get_axes, set_labels, set_title
from bayescate.results.dispatch import plot_result

_MAX_BARS = 60


def _draw_outcome(report: DesignReport, ax: Axes | None) -> Axes:
    return discontinuity(report.fit, ax, bins=report.num_bins)


def _draw_density(report: DesignReport, ax: Axes | None) -> Axes:
    ax, histogram, rule = get_axes(ax), report.histogram, report.fit.inputs.cutoff
    labels = get_side_labels(report.fit.inputs.fuzzy)
    merged = -(-sum(map(len, histogram.sides)) // _MAX_BARS)
    for side, (counts, label) in enumerate(zip(histogram.sides, labels, strict=True)):
        heights = np.add.reduceat(counts, np.arange(0, len(counts), merged))
        edges = (2 * side - 1) * merged * histogram.width * np.arange(len(heights) + 1)
        edges = rule.to_running_values(histogram.boundary + edges)
        ax.stairs(heights, edges, fill=True, color=f"C{side}", alpha=0.6, label=label)
    ax.axvline(rule.cutoff, color="0.4", linewidth=1, linestyle="--")
    set_labels(ax, "Running variable" if rule.name is None else rule.name, "Rows")
    set_title(ax, "Rows along the running variable")
    add_legend(ax)
    return ax


def _draw_bandwidths(report: DesignReport, ax: Axes | None) -> Axes:
    ax, table = get_axes(ax), report.bandwidths
    ax.vlines(table.index, table["lower"], table["upper"])
    ax.plot(table.index, table["estimate"].to_numpy(), "o")
    ax.axvline(report.fit.bandwidth, color="0.85", linewidth=8, zorder=0)
    ax.axhline(0, color="0.4", linewidth=1)
    set_labels(ax, "Bandwidth", "Effect at the cutoff")
    set_title(ax, "Robust 95% intervals; the fit's own is shaded")
    return ax


@plot_result.register(DesignReport)
def draw_report(report: DesignReport, ax: Axes | None, kind: str) -> Axes:
    figures = {"outcome": _draw_outcome, "density": _draw_density, "bandwidths": _draw_bandwidths}
    check_option("kind", kind, list(figures))
    return figures[kind](report, ax)


@plot_result.register(Sensitivity)
def draw_sensitivity(result: Sensitivity, ax: Axes | None, setting: str | None) -> Axes:
    table = result.table
    if setting is not None:
        check_option("setting", setting, list(table.index.unique("setting")))
        table = table.loc[[setting]]
    ax = get_axes(ax)
    numbers = pd.factorize(table.index.get_level_values("setting"))[0]
    heights, colours = np.arange(len(table)) + numbers / 2, [f"C{k}" for k in numbers]
    is_base = np.array([result.base[name] == value for name, value in table.index])
    ax.hlines(heights, table["lower"], table["upper"], colours)
    ax.scatter(table["estimate"], heights, 25 + 65 * is_base, colours)
    ax.set_yticks(heights, [f"{name} = {value:.3g}" for name, value in table.index])
    ax.set_ylim(heights[-1] + 0.5, -0.5)
    set_labels(ax, "Average effect at the cutoff")
    set_title(ax, "95% intervals; the base fit is enlarged")
    return ax

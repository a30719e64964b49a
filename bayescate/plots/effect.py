"""The figure behind `Effect.plot`."""

__lazy_modules__ = ["matplotlib.axes"]

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayescate.plots.style import (
    LINE_WIDTH,
    MAX_LABELS,
    add_legend,
    get_axes,
    get_labelled_axes,
    mark_zero,
    set_labels,
    set_title,
)
from bayescate.results.dispatch import plot_result
from bayescate.results.effect import Effect
from bayescate.results.formatting import format_label

_MAX_LABELLED_ROWS = 30
_MAX_POINTS = 2000


@plot_result.register(Effect)
def draw_effect(
    effect: Effect, ax: Axes | None, along_index: bool = False, is_per_row: bool = False
) -> Axes:
    if along_index:
        ax = _draw_line(effect, effect.to_frame(), get_axes(ax))
    elif effect.has_draws and not isinstance(effect.estimate, pd.Series):
        ax = _draw_posterior(effect, get_axes(ax))
    elif not is_per_row or np.size(effect.estimate) <= _MAX_LABELLED_ROWS:
        ax = _draw_labelled(effect, ax)
    else:
        ranks = np.unique(np.linspace(0, len(effect.estimate) - 1, _MAX_POINTS).astype(int))
        rows = effect.to_frame().sort_values("estimate").iloc[ranks]
        index = pd.Index(ranks + 1, name="Rank of the estimate")
        ax = _draw_line(effect, rows.set_axis(index), get_axes(ax))
    # A curve's estimand ends with its smoother, in brackets, which belongs in a caption.
    set_title(ax, effect.estimand.rsplit(" (", 1)[0] if along_index else effect.estimand)
    return ax


def _draw_posterior(effect: Effect, ax: Axes) -> Axes:
    ax.hist(np.ravel(effect.draws), bins="auto", density=True, alpha=0.4)
    ax.plot([effect.lower, effect.upper], [0, 0], color="C0", linewidth=4, clip_on=False)
    ax.axvline(effect.estimate, color="C0")
    set_labels(ax, f"Draws, mean and {effect.interval}", "Density")
    return ax


def _draw_labelled(effect: Effect, ax: Axes | None) -> Axes:
    table = effect.to_frame()
    if len(table) > MAX_LABELS:
        table = table.sort_values("estimate")
    index = table.index if isinstance(effect.estimate, pd.Series) else [""]
    ax = get_labelled_axes(ax, [format_label(label).replace("<= ", "≤ ") for label in index])
    ax.hlines(range(len(index)), table["lower"], table["upper"], color="C0")
    ax.plot(table["estimate"].to_numpy(), range(len(index)), "o", color="C0")
    mark_zero(ax, vertical=True)
    set_labels(ax, f"Estimate and {effect.interval}" if _has_interval(effect) else "Estimate")
    return ax


def _draw_line(effect: Effect, rows: pd.DataFrame, ax: Axes) -> Axes:
    ax.plot(rows.index, rows["estimate"].to_numpy(), label="Estimate")
    if _has_interval(effect):
        label = textwrap.fill(effect.interval, LINE_WIDTH)
        band = rows.index, rows["lower"], rows["upper"]
        ax.fill_between(*band, alpha=0.25, linewidth=0, label=label)
        add_legend(ax)
    mark_zero(ax)
    set_labels(ax, rows.index.name, "Estimate")
    return ax


def _has_interval(effect: Effect) -> bool:
    return bool(np.isfinite(effect.lower).any())

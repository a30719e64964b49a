"""The axes, labels and legends that all figures share."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.pyplot", "matplotlib.ticker"]

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

MAX_LABELS = 120
LINE_WIDTH = 60


def get_axes(ax: Axes | None, size: tuple[float, float] = (6, 3.8)) -> Axes:
    """The user's axes, or new ones of this size in inches."""
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_labelled_axes(ax: Axes | None, labels: list[str]) -> Axes:
    """Axes with a line for each label, numbered downwards from 0."""
    # Too many to read are thinned evenly, and keep the first and the last.
    ticks = np.linspace(0, len(labels) - 1, min(len(labels), MAX_LABELS)).round().astype(int)
    ax = get_axes(ax, (6, 1.3 + max(0.3 * min(len(ticks), 30), 0.18 * len(ticks))))
    ax.set_yticks(ticks, [labels[index] for index in ticks], parse_math=False)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    return ax


def set_title(ax: Axes, title: str) -> None:
    lines = [textwrap.fill(line, LINE_WIDTH) for line in title.splitlines()]
    ax.set_title("\n".join(lines), loc="left", fontsize="medium", parse_math=False)


def set_labels(ax: Axes, x: object = None, y: object = None) -> None:
    """Label the numeric axes with text that is never read as mathematics."""
    for axis, label in (ax.xaxis, x), (ax.yaxis, y):
        if label is not None:
            axis.set_label_text(textwrap.fill(str(label), LINE_WIDTH), parse_math=False)
            if 1e4 <= np.ptp(axis.get_view_interval()) < 1e9:
                axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
                axis.set_major_formatter("{x:z,.0f}")


def add_legend(ax: Axes, **options: Any) -> None:
    for text in ax.legend(frameon=False, fontsize="small", **options).get_texts():
        text.set_parse_math(False)


def mark_zero(ax: Axes, vertical: bool = False) -> None:
    """Draw the line of no effect, if it is in view."""
    low, high = ax.get_xlim() if vertical else ax.get_ylim()
    if low < 0 < high:
        (ax.axvline if vertical else ax.axhline)(0, color="0.6", linewidth=0.8, zorder=0)

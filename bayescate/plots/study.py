"""The figure behind `Study.plot`."""

__lazy_modules__ = ["matplotlib.axes"]

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayescate.plots.style import add_legend, get_axes


def draw_study(table: pd.DataFrame, measure: str, quantity: str, ax: Axes | None) -> Axes:
    """Draw the column `measure` of the result of `Study.table(quantity)`."""
    designs, estimators = (table.index.unique(level) for level in range(2))
    ax = get_axes(ax, (6.4, max(3, 1 + 0.15 * len(table))))
    for index, name in enumerate(estimators):
        rows = table.xs(name, level=1)
        heights = np.arange(len(designs)) + 0.7 * ((index + 0.5) / len(estimators) - 0.5)
        ax.errorbar(rows[measure], heights, xerr=2 * rows[f"{measure}_mcse"], fmt="o", markersize=4)
    add_legend(
        ax, handles=ax.containers, labels=estimators, loc="upper left", bbox_to_anchor=(1, 1)
    )
    ax.set_yticks(range(len(designs)), designs, parse_math=False)
    label = f"{quantity.upper()} {measure.replace('rmse', 'RMSE')}"
    ax.set(xlabel=label, ylim=(len(designs) - 0.5, -0.5))
    return ax

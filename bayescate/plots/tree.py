"""The figure of a single tree: the root on the left, and a line for each leaf."""

__lazy_modules__ = ["matplotlib", "matplotlib.axes", "matplotlib.typing"]

from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from bayescate.analysis.policy_result import PolicyTree
from bayescate.plots.style import get_axes, set_title
from bayescate.results.dispatch import plot_result
from bayescate.results.partition import Partition
from bayescate.results.subgroups import format_leaf_labels

_FONT_SIZE = 9
_INCHES_PER_CHARACTER, _INCHES_PER_LEAF = 0.075, 0.55
_MARGIN, _MAX_CONDITION_LENGTH = 4, 40


@plot_result.register(Partition)
def draw_estimates(partition: Partition, ax: Axes | None, table: pd.DataFrame, title: str) -> Axes:
    """`table` has the columns of an effect, and "rows". Darker leaves have larger estimates."""
    labels = format_leaf_labels(table, "\n")
    estimates = table["estimate"].to_numpy()
    # Differences that are small beside the intervals get little colour.
    span = max(np.ptp(estimates), (table["upper"] - table["lower"]).mean())
    shades = 0.05 + 0.4 * (estimates - estimates.min()) / (span or 1)
    return draw_tree(partition, labels, list(map(mpl.colormaps["Blues"], shades)), title, ax)


@plot_result.register(PolicyTree)
def draw_policy(
    policy: PolicyTree, ax: Axes | None, labels: Sequence[str], actions: Sequence[int]
) -> Axes:
    colours = [(f"C{arm - 1}", 0.3) if arm else ("0.93", 1.0) for arm in actions]
    return draw_tree(policy.partition, labels, colours, "Policy tree", ax)


def draw_tree(
    partition: Partition,
    labels: Sequence[str],
    colours: Sequence[ColorType],
    title: str,
    ax: Axes | None,
) -> Axes:
    nodes = partition.nodes
    conditions = [_truncate_condition(node.condition) for node in nodes]
    depths = np.array([node.depth for node in nodes])
    lengths = np.array([len(text) for text in conditions]) + _MARGIN
    # In characters: each depth is as wide as its longest condition.
    offsets = np.cumsum([lengths[depths == depth].max() for depth in range(depths.max() + 1)])
    ends = (offsets - offsets[0] * (len(nodes) > 1)).tolist()
    width = ends[-1] + _MARGIN + max(len(line) for label in labels for line in label.splitlines())
    size = max(_INCHES_PER_CHARACTER * width + 0.4, 5), _INCHES_PER_LEAF * len(labels) + 0.8
    ax = get_axes(ax, size)

    heights, stack = np.cumsum([node.is_leaf for node in nodes]) - 1.0, list[int]()
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if not node.is_leaf:
            children = heights[[stack.pop(), stack.pop()]]
            heights[index] = children.mean()
            ax.plot([ends[node.depth]] * 2, children, color="0.4", linewidth=1)
        stack.append(index)
        if node.depth or node.is_leaf:
            start = ends[node.depth - 1] if node.depth else 0
            end = ends[-1 if node.is_leaf else node.depth]
            ax.plot([start, end], [heights[index]] * 2, color="0.4", linewidth=1)
            position, style = (start, heights[index]), {"fontsize": _FONT_SIZE, "parse_math": False}
            ax.annotate(conditions[index], position, (5, 4), textcoords="offset points", **style)  # type: ignore[arg-type]
    for height, (label, colour) in enumerate(zip(labels, colours, strict=True)):
        box = {"boxstyle": "round,pad=0.35", "facecolor": colour, "edgecolor": "0.4"}
        ax.text(
            ends[-1], height, label, fontsize=_FONT_SIZE, va="center", bbox=box, parse_math=False
        )
    ax.set(xlim=(-0.5, width), ylim=(len(labels) - 0.5, -0.6))
    ax.set_axis_off()
    set_title(ax, title)
    return ax


def _truncate_condition(condition: str) -> str:
    text = condition.replace(" <= ", " ≤ ")
    return text if len(text) <= _MAX_CONDITION_LENGTH else text[: _MAX_CONDITION_LENGTH - 1] + "…"

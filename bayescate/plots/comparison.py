"""The figures behind `Comparison.plot`."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.ticker"]

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bayescate.analysis.comparison import Comparison
from bayescate.plots.style import add_legend, get_axes, mark_zero, set_labels, set_title
from bayescate.results.dispatch import plot_result
from bayescate.results.effect import Effect


@plot_result.register(Comparison)
def draw_comparison(
    _: Comparison, ax: Axes | None, effects: Mapping[str, Effect], curve_title: str | None
) -> Axes:
    return draw_curves(effects, curve_title, ax) if curve_title else draw_gates(effects, ax)


def draw_curves(curves: Mapping[str, Effect], title: str, ax: Axes | None) -> Axes:
    ax, all_banded = get_axes(ax), len(curves) <= 2
    for index, (name, curve) in enumerate(curves.items()):
        shares, colour = curve.estimate.index.to_numpy(), f"C{index}"
        if all_banded or not index:
            ax.fill_between(shares, curve.lower, curve.upper, color=colour, alpha=0.15, linewidth=0)
        ax.plot(shares, curve.estimate.to_numpy(), color=colour, label=str(name))
    set_labels(ax, curve.estimate.index.name, curve.estimand)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    suffix = "s" if all_banded else f" for {next(iter(curves))}"
    return _decorate_axes(ax, f"{title}\n{curve.interval}{suffix}")


def draw_gates(effects: Mapping[str, Effect], ax: Axes | None) -> Axes:
    ax = get_axes(ax)
    for index, (name, effect) in enumerate(effects.items()):
        positions = effect.estimate.index.to_numpy() + 0.5 * ((index + 0.5) / len(effects) - 0.5)
        ax.vlines(positions, effect.lower, effect.upper, f"C{index}")
        ax.plot(positions, effect.estimate.to_numpy(), "o", color=f"C{index}", label=str(name))
    set_labels(ax, "Group of predicted effect, lowest first", "Average effect")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _decorate_axes(ax, f"Sorted groups\n{effect.interval}s")


def _decorate_axes(ax: Axes, title: str) -> Axes:
    mark_zero(ax)
    add_legend(ax)
    set_title(ax, title)
    return ax

"""The report of `check_rdd`."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from bayescate.models.rdd.checks.density import DensityHistogram
from bayescate.models.rdd.cutoff import compute_binned_means
from bayescate.models.rdd.local_polynomial.fit import LocalPolynomialFit
from bayescate.results.dispatch import plot_result
from bayescate.results.formatting import format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 96
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class DesignReport:
    """The checks of a discontinuity design. Intervals are robust, with 95% coverage.

    A fit that failed is a row of NaN, whose "note" says why.

    Attributes
    ----------
    fit : LocalPolynomialFit
        The fit that is being checked.
    density : pandas.DataFrame
        Manipulation tests: of a jump in the running variable's density.
    balance, placebos : pandas.DataFrame
        The covariates' jumps at the cutoff, and the outcome's at placebo cutoffs.
    donuts, bandwidths : pandas.DataFrame
        The effect without the rows nearest the cutoff, and at other bandwidths.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.lee_rd(1000)
    >>> report = bc.check_rdd(sample.data, **sample.roles)
    >>> report.density.index.tolist()
    ['McCrary', 'binomial']
    """

    fit: LocalPolynomialFit
    histogram: DensityHistogram
    num_bins: int
    density: pd.DataFrame
    balance: pd.DataFrame
    placebos: pd.DataFrame
    donuts: pd.DataFrame
    bandwidths: pd.DataFrame

    @cached_property
    def bins(self) -> pd.DataFrame:
        """The mean running value and outcome in each bin of the plot."""
        rule, rows = self.fit.inputs.cutoff, self.fit.inputs.rows
        return compute_binned_means(rule, rows.distance, rows.outcome, rows.weight, self.num_bins)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The fit's warnings, then each check that fails at 5%, adjusted for multiple tests."""
        messages, tests = list(self.fit.warnings), self.density[self.density["reliable"]]
        level = _SIGNIFICANCE_LEVEL / max(len(tests), 1)
        if failed_tests := _join_labels(tests, tests["p_value"] < level):
            messages.append(
                f"The density jumps at the cutoff ({failed_tests}): the running variable may have "
                "been manipulated, and then the two sides are not comparable."
            )
        if unbalanced := _join_labels(self.balance, self.balance["p_holm"] < _SIGNIFICANCE_LEVEL):
            messages.append(f"Covariates jump at the cutoff ({unbalanced}), as they should not.")
        if cutoffs := _join_labels(self.placebos, self.placebos["p_holm"] < _SIGNIFICANCE_LEVEL):
            messages.append(
                f"The outcome also jumps at placebo cutoffs ({cutoffs}), so the fit may be "
                "mistaking curvature for an effect."
            )
        if radii := self._join_inconsistent_labels(self.donuts):
            messages.append(f"The effect depends on the rows nearest the cutoff (radius {radii}).")
        # Wider bandwidths are expected to be biased, so their disagreement shows nothing.
        narrower = self.bandwidths[self.bandwidths.index < self.fit.bandwidth]
        if widths := self._join_inconsistent_labels(narrower):
            messages.append(f"The effect changes at a narrower bandwidth ({widths}).")
        return tuple(messages)

    def plot(self, ax: "Axes | None" = None, *, kind: str = "outcome") -> "Axes":
        """Draw one of the report's figures.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, the axes of a new figure.
        kind : {"outcome", "density", "bandwidths"}, default "outcome"
            The binned means with the local fits, the running variable's histogram, or the
            effect against the bandwidth.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return plot_result(self, ax, kind=kind)

    def __repr__(self) -> str:
        parts = ["\n".join(map(_wrap_text, [self._title, *self._list_findings()]))]
        for heading, table, notes in self._iterate_sections():
            text = table.to_string(float_format=format_number, index=False)
            parts.append("\n".join([_wrap_text(heading), text, *map(_wrap_text, notes)]))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(self._title)}</b></p>"]
        parts += map(_format_paragraph, self._list_findings())
        for heading, table, notes in self._iterate_sections():
            parts.append(f"<p><b>{html.escape(heading)}</b></p>")
            parts.append(table.to_html(float_format=format_number, index=False))
            parts += map(_format_paragraph, notes)
        return "".join(parts)

    @property
    def _title(self) -> str:
        return f"Checks of the discontinuity at {self.fit.inputs.cutoff.rule}"

    def _list_findings(self) -> list[str]:
        jump, dropped = self.fit.jump, self.fit.inputs.dropped
        estimate, lower, upper, h = map(
            format_number, (jump.estimate, *jump.compute_interval(), jump.bandwidth)
        )
        findings = [f"Effect {estimate}, robust 95% interval {lower} to {upper}, bandwidth {h}."]
        findings += [f"Dropped {dropped}."] if dropped else []
        passed = ["No check found a problem, which does not prove that the design is valid."]
        return findings + ([f"Warning: {warning}" for warning in self.warnings] or passed)

    def _iterate_sections(self) -> Iterator[tuple[str, pd.DataFrame, list[str]]]:
        sections = {
            "Density: the treated side's over what continuity predicts (expect 1)": self.density,
            "Balance: each covariate's jump at the cutoff (expect 0)": self.balance,
            "Placebos: the outcome's jump at placebo cutoffs (expect 0)": self.placebos,
            "Donuts: the effect without the nearest rows (expect little change)": self.donuts,
            "Bandwidths: the effect at each (expect little change)": self.bandwidths,
        }
        for heading, table in sections.items():
            if len(table):
                table = table.rename(index=_format_label)
                notes = [f"{label}: {note}" for label, note in table["note"].items() if note]
                display_table = table.drop(columns=["note", "reliable"], errors="ignore")
                yield heading, display_table.reset_index(), notes

    def _join_inconsistent_labels(self, refits: pd.DataFrame) -> str:
        centre = self.fit.jump.corrected
        return _join_labels(refits, (refits["lower"] > centre) | (refits["upper"] < centre))


def _format_label(label: str | float) -> str:
    return label if isinstance(label, str) else format_number(label)


def _join_labels(table: pd.DataFrame, chosen: pd.Series) -> str:
    return ", ".join(map(_format_label, table.index[chosen]))


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ")


def _format_paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"

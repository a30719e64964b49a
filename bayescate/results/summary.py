"""The report that a fit prints."""

import abc
import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from bayescate.data.missing import DroppedRows
from bayescate.results.formatting import format_number

_WIDTH = 96

MIN_FIRST_STAGE_F = 10
"""The robust F below which an instrument is reported as weak."""


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The report of a result, which prints as text or HTML.

    Attributes
    ----------
    title, note : str
        The heading, and how to read the table.
    facts : mapping of str
        The estimand, row counts and settings, by name.
    table : pandas.DataFrame
        The main estimates, with any convergence diagnostics.
    warnings : tuple of str
        The result's warning messages.
    """

    title: str
    facts: Mapping[str, str]
    table: pd.DataFrame
    note: str
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        indent = max(map(len, self.facts)) + 2
        facts = [
            textwrap.fill(
                fact, _WIDTH, initial_indent=name.ljust(indent), subsequent_indent=" " * indent
            )
            for name, fact in self.facts.items()
        ]
        remarks = [self.note, *(f"Warning: {warning}" for warning in self.warnings)]
        parts = [self.title, "\n".join(facts), self.table.to_string(float_format=format_number)]
        return "\n\n".join(parts + [textwrap.fill(remark, _WIDTH) for remark in remarks])

    def _repr_html_(self) -> str:
        left = ' style="text-align: left"'
        facts = "".join(
            f"<tr><th{left}>{html.escape(name)}</th><td{left}>{html.escape(fact)}</td></tr>"
            for name, fact in self.facts.items()
        )
        warnings = "".join(f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings)
        return (
            f"<p><b>{html.escape(self.title)}</b></p><table>{facts}</table>"
            f"{self.table.to_html(float_format=format_number)}<p>{html.escape(self.note)}</p>{warnings}"
        )


class SummaryResult(abc.ABC):
    """A result that prints as its summary."""

    @abc.abstractmethod
    def summary(self) -> Summary:
        """Report the estimand, the settings, the main estimates and any warnings.

        Returns
        -------
        Summary
        """

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class TableResult:
    """A result that prints as its table, and says which rows were left out of it."""

    table: pd.DataFrame
    dropped: DroppedRows | None

    def _list_notes(self) -> list[str]:
        return [] if self.dropped is None else [f"Dropped {self.dropped}."]

    def __repr__(self) -> str:
        table = self.table.to_string(float_format=format_number, max_colwidth=40)
        return "\n".join([table, *self._list_notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._list_notes())
        return self.table.to_html(float_format=format_number) + notes

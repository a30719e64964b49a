"""A study's results, and their summary with Monte Carlo standard errors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayescate.errors import check_option, raise_warnings
from bayescate.plots.study import draw_study
from bayescate.results.formatting import format_number
from bayescate.simulate.replication import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KEY_COLUMNS = ["design", "estimator", "replication"]
_MEASURES = ["rmse", "bias", "variance", "coverage", "size"]
_CATE_COLUMNS = ["rows_bias", "rows_mse", "rows_coverage", "rows_size"]
_NUMERIC_COLUMNS = ["truth", "estimate", "lower", "upper", *_CATE_COLUMNS, "seconds"]
_TEXT_COLUMNS = ["warning", "error"]


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `study`.

    Attributes
    ----------
    results
        One row for each design, estimator and replication: the average effect's truth, estimate
        and interval; the CATEs' mean scores; the time; and any warning or error.
    """

    results: pd.DataFrame

    @classmethod
    def from_records(cls, records: list[Record]) -> "Study":
        frame = pd.DataFrame(records, columns=[*KEY_COLUMNS, *_NUMERIC_COLUMNS, *_TEXT_COLUMNS])
        study = cls(
            frame.astype(
                dict.fromkeys(_NUMERIC_COLUMNS, float) | dict.fromkeys(_TEXT_COLUMNS, "string")
            )
        )
        if len(failures := study.failures):
            design, estimator, replication_index, error = failures.iloc[0]
            message = (
                f"{len(failures):,} of {len(frame):,} fits failed, and the measures are of the "
                f"rest. The first is {estimator} on replication {replication_index} of {design}. "
                f"{error}"
            )
            raise_warnings([message])
        return study

    @property
    def failures(self) -> pd.DataFrame:
        """The replications that raised an error, with its text."""
        return self.results.loc[self.results["error"].notna(), [*KEY_COLUMNS, "error"]]

    def table(self, quantity: str = "ate") -> pd.DataFrame:
        """Each measure and its Monte Carlo standard error, by design and estimator.

        Parameters
        ----------
        quantity : {"ate", "cate"}
            "cate" pools the rows of all replications; without a treatment, it is of their means.
        """
        check_option("quantity", quantity, ["ate", "cate"])
        results = self.results
        group_keys = [results["design"], results["estimator"]]
        terms = results[_CATE_COLUMNS].rename(columns=lambda name: name.removeprefix("rows_"))
        if quantity == "ate":
            error = results["estimate"] - results["truth"]
            interval_width = results["upper"] - results["lower"]
            is_covered = results["truth"].between(results["lower"], results["upper"])
            terms = pd.DataFrame({"bias": error, "mse": error**2, "size": interval_width})
            terms["coverage"] = is_covered.astype(float).where(interval_width.notna())
        bias = terms["bias"].groupby(group_keys).transform("mean")
        terms["variance"] = terms["mse"] - 2 * bias * terms["bias"] + bias**2

        grouped = terms.groupby(group_keys, sort=False)
        means, errors = grouped.mean(), grouped.sem()
        means["rmse"] = np.sqrt(means["mse"])
        errors["rmse"] = errors["mse"] / (2 * means["rmse"]).clip(lower=1e-300)
        counts = (
            results[["replication", "error", "warning"]].groupby(group_keys, sort=False).count()
        )
        table = counts.set_axis(["replications", "failed", "warned"], axis=1)
        for name in _MEASURES:
            table[name], table[f"{name}_mcse"] = means[name], errors[name]
        return table

    def plot(
        self, measure: str = "rmse", quantity: str = "ate", ax: "Axes | None" = None
    ) -> "Axes":
        """Plot `measure` by design and estimator, with bars of two Monte Carlo standard errors."""
        check_option("measure", measure, _MEASURES)
        table = self.table(quantity)
        return draw_study(table, measure, quantity, ax)

    def _build_summary_table(self) -> pd.DataFrame:
        quantity = "ate" if self.results["truth"].notna().any() else "cate"
        table = self.table(quantity)[["replications", "failed", "warned", *_MEASURES]]
        return table.rename_axis(columns=quantity)

    def __repr__(self) -> str:
        return self._build_summary_table().to_string(float_format=format_number)

    def _repr_html_(self) -> str:
        return self._build_summary_table().to_html(float_format=format_number)

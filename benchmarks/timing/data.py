"""A data set as the timed processes get it. A peer must not pay for importing bayescate here."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd


class Arrays(NamedTuple):
    """A peer's view of the data. A role that the design lacks is None."""

    x: np.ndarray | pd.DataFrame
    new: np.ndarray | pd.DataFrame
    y: np.ndarray
    z: np.ndarray | None
    running: np.ndarray | None
    propensity: np.ndarray | None
    expected: np.ndarray | None
    group: np.ndarray


@dataclass(frozen=True)
class Data:
    """Rows to fit and new rows, each with the covariates and the roles of `Arrays`.

    `truth` holds the new rows' means in a regression, and otherwise their effects.
    """

    frame: pd.DataFrame
    new: pd.DataFrame
    covariates: list[str]
    truth: np.ndarray | None = None
    ate: float | None = None

    def to_arrays(self, keep_categories=False, keep_missing=False):
        """Code categories as indicators, and missing values as the median and an indicator."""
        x = pd.concat([self.frame[self.covariates], self.new[self.covariates]], ignore_index=True)
        if not keep_missing:
            incomplete_columns = x.loc[:, x.isna().any()]
            x = x.fillna(incomplete_columns.median()).join(
                1.0 * incomplete_columns.isna().add_suffix("_missing")
            )
        if not keep_categories:
            x = np.ascontiguousarray(pd.get_dummies(x), float)
        roles = (self.frame.get(name) for name in Arrays._fields[2:])
        roles = (None if column is None else column.to_numpy(copy=True) for column in roles)
        return Arrays(x[: len(self.frame)], x[len(self.frame) :], *roles)

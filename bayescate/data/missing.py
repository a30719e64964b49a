"""Rows with a missing outcome, treatment or other role."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from bayescate.data.values import reject_missing
from bayescate.errors import check_option
from bayescate.runtime.stored_classes import store_as

_ROLE_DISPLAY_NAMES = {"running": "running variable", "random_effects": "group"}
_REMEDY = "Pass missing='drop' to leave those rows out, or fill them in."


@store_as("dropped_rows", is_complete="complete")
@dataclass(frozen=True, eq=False, repr=False)
class DroppedRows:
    """A record of the rows that a fit dropped for missing values.

    Attributes
    ----------
    covariates, is_complete
        The covariates of every input row, and the mask of the complete rows.
    counts
        The number of missing values in each role.
    """

    covariates: pd.DataFrame
    is_complete: Bool[np.ndarray, " passed"]
    counts: dict[str, int]

    @classmethod
    def from_roles(
        cls, covariates: pd.DataFrame, roles: Mapping[str, pd.Series], missing: str
    ) -> "DroppedRows | None":
        """Find incomplete rows. Unless `missing` is "drop", raise if any has a non-zero weight."""
        check_option("missing", missing, ["error", "drop"])
        incomplete = {_ROLE_DISPLAY_NAMES.get(k, k): v for k, v in roles.items() if v.hasnans}
        if not incomplete:
            return None
        if missing == "error":
            weights = roles.get("weights", pd.Series(1, covariates.index))
            has_weight = ~weights.isin([0]).to_numpy()
            for role, values in incomplete.items():
                reject_missing(role, values[has_weight], _REMEDY)
        missing_masks = {role: values.isna().to_numpy() for role, values in incomplete.items()}
        counts = {role: int(mask.sum()) for role, mask in missing_masks.items()}
        return cls(covariates, ~np.logical_or.reduce(list(missing_masks.values())), counts)

    def __len__(self) -> int:
        return int(np.sum(~self.is_complete))

    def __str__(self) -> str:
        causes = ", ".join(f"{role} in {count:,}" for role, count in self.counts.items())
        return f"{len(self):,} of {len(self.is_complete):,} rows, for missing values ({causes})"


def expand_row_mask(
    dropped: DroppedRows | None, covariates: pd.DataFrame, row_mask: Bool[np.ndarray, " rows"]
) -> tuple[pd.DataFrame, Bool[np.ndarray, " passed"]]:
    """Expand a mask over the complete rows to a mask over all input rows."""
    if dropped is None:
        return covariates, row_mask
    input_mask = dropped.is_complete.copy()
    input_mask[dropped.is_complete] = row_mask
    return dropped.covariates, input_mask


def summarise_dropped_rows(dropped: DroppedRows | None) -> dict[str, str]:
    """Return the summary's entry for dropped rows, or an empty mapping if there are none."""
    return {} if dropped is None else {"Dropped": str(dropped)}

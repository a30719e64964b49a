"""The rule by which a running variable assigns treatment."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bayescate.data.table import Names, Role, Roles, Table
from bayescate.data.treatment import BinaryTreatment
from bayescate.data.values import describe_role, to_finite_floats
from bayescate.errors import InputError, check_number, check_option
from bayescate.runtime.stored_classes import store_as

_MIN_DISTINCT = 3
# Rows on the cutoff have the most leverage, so a small share of them can halve an estimate.
_HEAP_SHARE, _MAX_IGNORED_TIES = 0.005, 4

_Rows = Float[np.ndarray, " rows"]


@store_as("cutoff")
@dataclass(frozen=True)
class Cutoff:
    """A threshold, the side of it that is treated, and the arm of rows exactly on it."""

    name: Hashable
    cutoff: float
    side: str
    ties: str

    @classmethod
    def from_data(cls, running: pd.Series, cutoff: float, side: str, ties: str) -> "Cutoff":
        """Validate the options, and the number of distinct running values on each side."""
        check_number("cutoff", cutoff)
        check_option("side", side, ["above", "below"])
        check_option("ties", ties, ["treated", "untreated"])
        rule = cls(running.name, cutoff, side, ties)
        distinct = np.unique(rule.compute_distance(running))
        untreated, treated = np.bincount(rule.is_treated(distinct), minlength=2)
        if min(untreated, treated) < _MIN_DISTINCT:
            raise InputError(
                f"{describe_role('running variable', running)} runs from {running.min()} to "
                f"{running.max()}, and cutoff={cutoff} leaves {treated:,} distinct values on the "
                f"treated side and {untreated:,} on the other. Telling a jump from a trend takes "
                f"at least {_MIN_DISTINCT} on each."
            )
        return rule

    @property
    def rule(self) -> str:
        """The condition for treatment, as an inequality."""
        sign = (">" if self.side == "above" else "<") + ("=" if self.ties == "treated" else "")
        return f"{'running' if self.name is None else self.name} {sign} {self.cutoff:.15g}"

    def compute_distance(
        self, running: pd.Series, bandwidth: float = 0.0
    ) -> Float[np.ndarray, " rows"]:
        """Distance from the cutoff, positive on the treated side.

        Float32 values that stand for the cutoff, or for `bandwidth` from it, are moved onto it.
        """
        values, cutoff = to_finite_floats("running variable", running), self.cutoff
        if np.asarray(running).dtype == np.float32:
            # A float32 0.3 is meant to be on a boundary at 0.3, though as a float64 it lies above.
            for boundary in (cutoff - bandwidth, cutoff + bandwidth, cutoff):
                values = np.where(values == np.float32(boundary), boundary, values)
        return values - cutoff if self.side == "above" else cutoff - values

    def to_running_values(self, distance: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        """The running variable's values at these distances."""
        return self.cutoff + distance if self.side == "above" else self.cutoff - distance

    def get_radius(self, bandwidth: float) -> float:
        """The greatest distance that counts as within `bandwidth` of the cutoff."""
        # The tolerance keeps 0.4 within 0.1 of 0.3, which in floating point it is not.
        return bandwidth + 2 * np.spacing(float(abs(self.cutoff) + bandwidth))

    def is_treated(self, distance: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        return distance >= 0 if self.ties == "treated" else distance > 0

    def check_treatment(
        self,
        treatment: pd.Series | None,
        treated: Hashable | None,
        by_rule: Bool[np.ndarray, " rows"],
    ) -> None:
        """Reject a treatment column, if there is one, that differs from the rule."""
        if treatment is None:
            if treated is not None:
                raise InputError(
                    "treated= names a level of treatment=, which was not given. Use side=."
                )
            return
        is_treated = BinaryTreatment.from_series(treatment, treated).encode(treatment)
        if mismatch_count := np.sum(is_treated != by_rule):
            raise InputError(
                f"{describe_role('treatment', treatment)} disagrees with the rule {self.rule} in "
                f"{mismatch_count:,} of {len(by_rule):,} rows. Check cutoff=, side= and ties=. If "
                "the rule is not always followed, leave out treatment= for the effect of crossing "
                "the cutoff, or use local_polynomial with fuzzy=True for that of the treatment."
            )

    def list_heaping_warnings(
        self, rows_on_cutoff: int, rows_nearby: int, can_confirm: bool = True
    ) -> list[str]:
        """A warning, if enough of the rows that decide the estimate depend on the tie rule."""
        if rows_on_cutoff <= max(_HEAP_SHARE * rows_nearby, _MAX_IGNORED_TIES):
            return []
        return [
            f"{rows_on_cutoff:,} rows lie exactly on the cutoff and count as {self.ties}. Set "
            f"ties= if that is wrong{', or pass treatment= to confirm it' if can_confirm else ''}."
        ]


def read_design(
    data: Table,
    provided: Mapping[str, Role | None],
    covariates: Names | None,
    rule: tuple[float, str, str],
    missing: str,
) -> tuple[Roles, Cutoff]:
    """Check a discontinuity's roles, and its `rule`: the cutoff, side and ties."""
    required = {role: provided[role] for role in ("outcome", "running")}
    optional = {role: value for role, value in provided.items() if role not in required}
    roles = Roles.from_table(data, required, covariates, optional, missing=missing)
    return roles, Cutoff.from_data(roles.values["running"], *rule)


def compute_binned_means(
    rule: Cutoff, distance: _Rows, outcome: _Rows, weight: _Rows, bins: int
) -> pd.DataFrame:
    """Weighted means in evenly spaced bins on each side, so that no bin straddles the cutoff."""
    distance, outcome, weight = (values[weight > 0] for values in (distance, outcome, weight))
    magnitude, assigned = np.abs(distance), rule.is_treated(distance)
    if assigned.all() or not assigned.any():
        raise InputError("One side of the cutoff has no rows to show. Widen within=.")
    extent = np.where(assigned, magnitude[assigned].max(), magnitude[~assigned].max())
    bin_index = np.minimum(bins * magnitude / extent.clip(1e-300), bins - 1).astype(int)
    signed_index = np.where(assigned, bin_index, -1 - bin_index)
    _, first, bin_of_row = np.unique(signed_index, return_index=True, return_inverse=True)
    distance, outcome = (
        np.bincount(bin_of_row, weight * values) / np.bincount(bin_of_row, weight)
        for values in (distance, outcome)
    )
    columns = {
        "running": rule.to_running_values(distance),
        "outcome": outcome,
        "rows": np.bincount(bin_of_row),
        "treated": assigned[first],
    }
    return pd.DataFrame(columns).sort_values("running", ignore_index=True)

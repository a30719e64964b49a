"""A fit's training rows, in a form that another estimator can refit."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pandas as pd

from bayescate.data.observations import Observations

_DESIGN_ROLES = ("cluster", "weights", "instrument", "propensity")

DesignKind = Literal["arms", "slope", "cutoff"]


class TrainingData(NamedTuple):
    """Rows and roles, as arguments of the frequentist estimator for the same design.

    Attributes
    ----------
    roles
        Each role's values. A Series has a name only if the role was given as a column name.
    options
        The keywords that say how to read the roles.
    """

    covariates: pd.DataFrame
    roles: dict[str, pd.Series]
    options: dict[str, Any]

    @classmethod
    def from_observations(cls, rows: Observations) -> "TrainingData":
        index, levels = rows.covariates.index, rows.levels.tolist()
        codes = rows.treatment_values
        treatment = rows.levels[codes].to_numpy() if levels else codes
        roles = {
            "outcome": pd.Series(rows.outcome.values, index, name=rows.outcome.name),
            "treatment": pd.Series(treatment, index, name=rows.treatment.name),
        }
        roles |= {role: values for role, values in rows.values.items() if role in _DESIGN_ROLES}
        options: dict[str, Any] = {"control": levels[0]} if levels else {"continuous": True}
        options = {"treated": levels[1]} if len(levels) == 2 else options
        return cls(rows.covariates, roles, options | {"categorical": rows.categorical})

    @property
    def design(self) -> DesignKind:
        return classify_design(self.roles | self.options)


def classify_design(arguments: Mapping[str, Any]) -> DesignKind:
    """Tell from an estimator's arguments how the effect is identified."""
    if "running" in arguments:
        return "cutoff"
    has_slope = arguments.get("continuous") or arguments.get("instrument") is not None
    return "slope" if has_slope else "arms"

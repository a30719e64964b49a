"""The two components of a causal fit: an effect function and an inference strategy."""

import abc
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from bayescate.data.reported import Bins
from bayescate.data.table import Role, Table, to_pandas_frame
from bayescate.errors import InputError, format_suggestion, format_values
from bayescate.results.curves import Curve
from bayescate.results.effect import Effect
from bayescate.results.query import Query
from bayescate.results.subgroups import SubgroupInputs

ROW_ROLES = ("propensity", "random_effects")
"""The roles that an effect function may read for new rows, in addition to the covariates."""

GroupSpec = Role | Sequence[Role]
BasisSpec = str | Sequence[Hashable] | Table


class AbstractEffectFunction(abc.ABC):
    """A map from covariates to conditional average treatment effects."""

    @abc.abstractmethod
    def predict(self, new_data: Table | None, query: Query) -> Effect:
        """Estimate the effect for each new row or, with none, for each reported training row."""

    @property
    def row_roles(self) -> tuple[str, ...]:
        """The subset of `ROW_ROLES` that `predict` reads from the query."""
        return ()

    @property
    def is_constant(self) -> bool:
        """Whether the estimator has no model of heterogeneity."""
        return False


class AbstractInference(abc.ABC):
    """A way to estimate averages of the effect, with intervals."""

    unsupported_options: ClassVar[tuple[str, ...]]
    """The fields of `Query` that must keep their defaults in every question."""

    @property
    @abc.abstractmethod
    def levels(self) -> list[Hashable]:
        """The treatment's levels, with the control first. A continuous treatment has none."""

    def get_arm_index(self, arm: Hashable | None) -> int:
        """Return the index of `arm` in `levels`. It may be None unless there are several arms."""
        arms = self.levels[1:]
        if arm is None and len(arms) < 2:
            return 1
        if arm not in arms:
            raise InputError(
                "arm= must name the arm to compare with the control: "
                f"{format_values(arms) or None}." + format_suggestion(arm, arms)
            )
        return 1 + arms.index(arm)

    @abc.abstractmethod
    def estimate_ate(self, query: Query) -> Effect: ...

    @abc.abstractmethod
    def estimate_gate(self, by: GroupSpec, bins: Bins | None, query: Query) -> Effect: ...

    @abc.abstractmethod
    def estimate_projection(self, on: BasisSpec, query: Query) -> Effect: ...

    @abc.abstractmethod
    def estimate_curve(self, along: Role, query: Query) -> Curve: ...

    @abc.abstractmethod
    def build_subgroup_inputs(
        self, effect_function: AbstractEffectFunction, query: Query
    ) -> SubgroupInputs: ...


@dataclass(frozen=True, eq=False)
class ConstantEffect(AbstractEffectFunction):
    """The average effect for every row. `reason` explains why there is no interval."""

    inference: AbstractInference
    training_index: pd.Index
    reason: str

    @property
    def is_constant(self) -> bool:
        return True

    def predict(self, new_data: Table | None, query: Query) -> Effect:
        index = self.training_index if new_data is None else to_pandas_frame(new_data).index
        ate = self.inference.estimate_ate(query)
        estimate = np.full(len(index), ate.estimate)
        estimand = f"{ate.estimand}, repeated for each row"
        return Effect.from_point_estimates(estimate, index, estimand, query.level, self.reason)

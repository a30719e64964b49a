"""A model's mean as a sum of stored terms, each linear in the treatment's contrast."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from bayescate.data.groups import NEW_GROUP
from bayescate.kernels.linear import GroupDraw
from bayescate.results.namespace import get_namespace, to_float32
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import Features
from bayescate.trees.stored import AbstractForestDraws
from bayescate.trees.traversal import AbstractDeviceForest

ZONES = "zones"
"""The column of indicators of the groups of rows that each have their own noise variance."""

Values = Float[np.ndarray, "draws #rows"]
_Coefficient = Float[np.ndarray, "draws 1"] | float | None


class Rows(NamedTuple):
    """The model inputs of some rows. A field that the model does not use may be None.

    Attributes
    ----------
    contrast
        The treatment: -1/2 or 1/2 for an arm, or a scaled continuous value.
    columns
        Named bases. One with three axes gives every row's values in each arm, untreated first.
    """

    features: Features
    group: Int[np.ndarray, " rows"] | None = None
    contrast: Float[np.ndarray, " rows"] | None = None
    columns: Mapping[str, Float[np.ndarray, "*arms basis rows"]] = {}

    def add_columns(self, columns: Mapping[str, Float[np.ndarray, "*arms basis rows"]]) -> "Rows":
        return self._replace(columns={**self.columns, **columns})

    def take(self, selection: slice | np.ndarray) -> "Rows":
        group, contrast = (None if values is None else values[selection] for values in self[1:3])
        columns = {name: values[..., selection] for name, values in self.columns.items()}
        return Rows(self.features.select_rows(selection), group, contrast, columns)


@store_as("term")
class Term(NamedTuple):
    """Adds ``source * (level + slope * contrast)``. No source means one; no coefficient, zero.

    Attributes
    ----------
    basis
        The name of the columns that multiply a forest's leaves, or an array of coefficients.
    arm
        Evaluate the source as if every row were in this arm: by that arm's basis or, in a forest
        with none, by setting feature 0.
    """

    source: AbstractForestDraws | GroupDraw | Float[np.ndarray, "draws basis"] | None
    level: _Coefficient = 1.0
    slope: _Coefficient = None
    basis: str | None = None
    arm: int | None = None

    @property
    def num_draws(self) -> int:
        """For a forest, coefficients, or a term with a drawn level."""
        if isinstance(self.source, AbstractForestDraws):
            return self.source.num_draws
        return len(self.source if isinstance(self.source, np.ndarray) else np.asarray(self.level))


def build_arm_terms(term: Term, treated: Term | None = None) -> tuple[Term, Term]:
    """Terms that add one source as it is in each row's arm, or one source for each arm."""
    pair = (term._replace(arm=0), term._replace(arm=1)) if treated is None else (term, treated)
    return pair[0]._replace(level=0.5, slope=-1.0), pair[1]._replace(level=0.5, slope=1.0)


def set_arm(features: Features, arm: int | None) -> Features:
    """Set feature 0 of every row to the bin of `arm`, if there is one."""
    if arm is None:
        return features
    return features.replace_first_feature(np.full(features.num_rows, 1 + arm))


def build_causal_terms(draws: Mapping[str, Any], basis: str | None = None) -> tuple[Term, ...]:
    """The prognostic and effect forests, with whichever of the scales a, b and c they have."""
    b = draws["b"]
    level, slope = (b.mean(axis=1, keepdims=True), np.diff(b)) if b.shape[1] == 2 else (None, b)
    return (
        Term(draws["prognostic"].trees, draws.get("a", 1.0), draws.get("c"), basis),
        Term(draws["effect"].trees, level, slope, basis),
    )


def build_group_terms(draws: Mapping[str, Any]) -> tuple[Term, ...]:
    """Whichever random effects a model has."""
    coefficients = {"group_intercept": (1.0, None), "group_effect": (None, 1.0)}
    return tuple(Term(draws[name], *pair) for name, pair in coefficients.items() if name in draws)


@dataclass(frozen=True)
class Chunk:
    """Every draw of the terms at a few rows. Each part is computed when it is first needed.

    The arrays are all NumPy's, or all traced by JAX.
    """

    terms: tuple[Term, ...]
    rows: Rows
    predict: Callable[[int, int | None], Float[np.ndarray | Array, "draws basis rows"]]
    """The leaf sums of the forest in the term at an index, with feature 0 set to an arm or left."""

    @cached_property
    def level(self) -> Values:
        return self._sum_terms([term.level for term in self.terms])

    @cached_property
    def slope(self) -> Values:
        return self._sum_terms([term.slope for term in self.terms])

    def mean(self, contrast: Float[np.ndarray, " rows"] | float | None = None) -> Values:
        """The sum of the terms at a contrast; by default, at each row's own."""
        contrast = self.rows.contrast if contrast is None else contrast
        return self.level if contrast is None else self.level + self.slope * to_float32(contrast)

    def select_terms(self, start: int, stop: int) -> "Chunk":
        return Chunk(self.terms[start:stop], self.rows, lambda k, arm: self.predict(start + k, arm))

    def list_new_group_terms(self, contrast: float | None) -> list[tuple[GroupDraw, Any]]:
        """Pair each random effect with its coefficient in the rows of new groups, and else zero."""
        value: Any = self.rows.contrast if contrast is None else contrast
        return [
            (source, (self.rows.group == NEW_GROUP) * to_float32(level if slope is None else value))
            for source, level, slope, *_ in self.terms
            if isinstance(source, GroupDraw)
        ]

    def _sum_terms(self, coefficients: list[_Coefficient]) -> Any:
        parts = [self._evaluate_source(k) * c for k, c in enumerate(coefficients) if c is not None]
        return sum(parts[1:], parts[0]) if parts else np.float32(0)

    def _evaluate_source(self, index: int) -> Any:
        source, _, _, name, arm = self.terms[index]
        arrays = get_namespace(self.rows.features.bins)
        if isinstance(source, GroupDraw):
            return arrays.column_stack([source.effects, source.mean])[:, self.rows.group]
        if source is None:
            return np.float32(1)
        first = next(k for k, term in enumerate(self.terms) if term.source is source)
        if name is None:
            return self.predict(first, arm)[:, 0]
        basis = self.rows.columns[name] if arm is None else self.rows.columns[name][arm]
        if isinstance(source, AbstractForestDraws | AbstractDeviceForest):
            return arrays.einsum("dbr,br->dr", self.predict(first, None), basis)
        return source @ basis

"""Each covariate's basis functions, and a score test of their association with the effect."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayescate.data.columns import ColumnCoding, OrderedColumn
from bayescate.models.causal_forest.basis import (
    CovariateTables,
    Table,
    bin_values,
    tabulate_levels,
    tabulate_ranks,
)
from bayescate.models.causal_forest.steps import Step, find_steps

MIN_VARIANCE = 1e-24
"""For scores of at most 1. It only keeps an exact fit from dividing by zero."""

_Values = Float[np.ndarray, " rows"]


class WeightedEffects(NamedTuple):
    """Each row's terms of a weighted regression of the effect.

    Attributes
    ----------
    weight, score
        The row's weight, and its weight times its pseudo-outcome's deviation from the mean.
    design_effect
        The factor by which clustering multiplies the variance of a sum of scores.
    """

    weight: _Values
    score: _Values
    design_effect: float

    def compute_dispersion(self) -> float:
        """Estimate the variance of a sum of scores, divided by the sum of their weights."""
        return self.design_effect * max(self.score @ self.score, MIN_VARIANCE) / self.weight.sum()


class Covariate(NamedTuple):
    """A tabulated covariate. `evidence` is the largest test statistic of its main effects."""

    coding: ColumnCoding
    bins: Int[np.ndarray, " rows"]
    steps: Sequence[Step]
    tables: CovariateTables
    evidence: float


def tabulate_covariate(
    coding: ColumnCoding,
    values: np.ndarray,
    effects: WeightedEffects,
    steps: Sequence[Step] | None = None,
) -> Covariate | None:
    """Tabulate the basis functions by bin, unless there are none. By default, find the `steps`."""
    if isinstance(coding, OrderedColumn) and len(coding.edges) > 1:
        steps = find_steps(values, *effects) if steps is None else steps
        coding = replace(coding, edges=np.unique(np.concatenate([coding.edges, *steps])))
    bins, steps = bin_values(coding, values), steps or []
    weight, score = (np.bincount(bins, column, coding.width) for column in effects[:2])
    if np.count_nonzero(weight) < 2:
        return None
    if isinstance(coding, OrderedColumn):
        tables = tabulate_ranks(coding, np.bincount(bins, minlength=coding.width), weight, steps)
    else:
        tables = tabulate_levels(weight)
    variance = weight * effects.compute_dispersion()
    evidence = [_measure_evidence(table, score, variance) for _, table in tables.main_effects]
    return Covariate(coding, bins, steps, tables, max(evidence)) if evidence else None


def _measure_evidence(
    table: Table, score: Float[np.ndarray, " bins"], variance: Float[np.ndarray, " bins"]
) -> float:
    """Return the excess of a score test's statistic over its null mean, in standard deviations."""
    gram = table.T @ (variance[:, None] * table)
    return (np.sum((score @ table) ** 2) - gram.trace()) / (np.linalg.norm(gram) * 2**0.5 or np.inf)

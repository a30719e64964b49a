"""What a fit supplies to the functions of `bayescate.plots`."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bayescate.results.effect import Effect


class OverlapData(NamedTuple):
    """Propensity scores, and the rows of the control and of one other arm, by level."""

    propensity: Float[np.ndarray, " rows"]
    arm_masks: Mapping[Hashable, Bool[np.ndarray, " rows"]]
    treatment_name: Hashable


class ImportanceData(NamedTuple):
    """Variable importance, with a row for each covariate and a column for each forest."""

    table: pd.DataFrame
    axis_label: str = "Share of the splits"


class CutoffPlotData(NamedTuple):
    """A discontinuity's rows and fitted lines. `rule` is a `models.rdd.cutoff.Cutoff`."""

    rule: Any
    distance: Float[np.ndarray, " rows"]
    outcome: pd.Series
    weight: Float[np.ndarray, " rows"]
    lines: pd.DataFrame
    ate: Effect
    bandwidth: float
    bandwidth_label: str
    is_fuzzy: bool = False

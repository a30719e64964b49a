"""The honest regression forest as a nuisance model or a final stage."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.data.regressors import Regressors
from bayescate.data.schema import Schema
from bayescate.learners.forest import ForestData, ForestSettings
from bayescate.learners.forest_driver import StoredDeepForest, drive_forest, regression_forest
from bayescate.models.regressions.base import FoldSplit, Target
from bayescate.models.regressions.host import HostRegression
from bayescate.models.regressions.predictors import Predictor
from bayescate.runtime.stored_classes import store_as

_Values = Float[np.ndarray, " rows"]


@dataclass(frozen=True)
class RegressionForest(HostRegression):
    """It needs no folds: each row is predicted by the trees that did not see it or its cluster."""

    num_trees: int = 500
    settings: ForestSettings = field(default_factory=lambda: ForestSettings(group_size=1))

    description = "forest"
    uses_folds = False

    def _predict_held_out(
        self, regressors: Regressors, target: Target, split: FoldSplit
    ) -> tuple[_Values, float]:
        rows = regressors.features, target.values, target.weight, split.cluster
        used = target.values[target.weight > 0]
        predictions, _ = regression_forest(
            *rows, split.seed.tolist(), self.num_trees, self.settings
        )
        return predictions.clip(used.min(), used.max()), 0.0

    def _fit(self, regressors: Regressors, target: Target, split: FoldSplit) -> Predictor:
        data = ForestData(regressors.features, target.values, target.weight, unit=split.cluster)
        forest = drive_forest(split.seed.tolist(), data, self.settings, self.num_trees)
        return ForestPredictor(regressors.schema, forest)


@store_as("forest_predictor")
@dataclass(frozen=True, eq=False)
class ForestPredictor:
    schema: Schema
    forest: StoredDeepForest

    def __call__(self, frame: pd.DataFrame) -> _Values:
        return self.forest.predict(self.schema.encode(frame))

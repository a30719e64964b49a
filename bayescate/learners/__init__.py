"""Frequentist estimators as pure functions of arrays, for `jax.jit` and `jax.vmap`."""

from bayescate.learners.automatic import Automatic
from bayescate.learners.averages import Design, Estimate, group_effects, project
from bayescate.learners.backfitting import Backfitting
from bayescate.learners.boosting import Boosting
from bayescate.learners.causal_tree import grow_causal_tree
from bayescate.learners.curves import kernel_curve
from bayescate.learners.forest import DeepForest, ForestData, ForestSettings, grow_forest
from bayescate.learners.forest_driver import StoredDeepForest, drive_forest, regression_forest
from bayescate.learners.forest_estimates import (
    LocalEstimates,
    forest_weights,
    predict_forest,
    split_counts,
    split_importance,
)
from bayescate.learners.lasso import LassoPath, lasso_path
from bayescate.learners.linear import AdaptiveLasso, Lasso, Ridge, Unpenalised
from bayescate.learners.local_polynomial.jump import CutoffData, Estimates, LocalFit, local_jump
from bayescate.learners.local_polynomial.windows import KERNELS, Kernel
from bayescate.learners.scores import Observed, Score, confounding_scale
from bayescate.learners.task import AbstractLearner, FittedRegression, Task

__all__ = [
    "KERNELS",
    "AbstractLearner",
    "AdaptiveLasso",
    "Automatic",
    "Backfitting",
    "Boosting",
    "CutoffData",
    "DeepForest",
    "Design",
    "Estimate",
    "Estimates",
    "FittedRegression",
    "ForestData",
    "ForestSettings",
    "Kernel",
    "Lasso",
    "LassoPath",
    "LocalEstimates",
    "LocalFit",
    "Observed",
    "Ridge",
    "Score",
    "StoredDeepForest",
    "Task",
    "Unpenalised",
    "confounding_scale",
    "drive_forest",
    "forest_weights",
    "group_effects",
    "grow_causal_tree",
    "grow_forest",
    "kernel_curve",
    "lasso_path",
    "local_jump",
    "predict_forest",
    "project",
    "regression_forest",
    "split_counts",
    "split_importance",
]

"""The shared array layer: tree arrays, node statistics, split search, routing and prediction."""

from bayescate.trees.admissibility import (
    AbstractAdmissibility,
    ArmSizes,
    MinimumSize,
    StripConstraint,
)
from bayescate.trees.choice import AbstractChooser, BestSplit, SplitPrior
from bayescate.trees.features import Features
from bayescate.trees.grow import Grower
from bayescate.trees.leaves import AbstractLeaf, AbstractScore, GaussianLeaf
from bayescate.trees.log_variance import LogVarianceLeaf
from bayescate.trees.stored import StoredForest
from bayescate.trees.stream import Stream
from bayescate.trees.tree import Split, Tree

__all__ = [
    "AbstractAdmissibility",
    "AbstractChooser",
    "AbstractLeaf",
    "AbstractScore",
    "ArmSizes",
    "BestSplit",
    "Features",
    "GaussianLeaf",
    "Grower",
    "LogVarianceLeaf",
    "MinimumSize",
    "Split",
    "SplitPrior",
    "StoredForest",
    "Stream",
    "StripConstraint",
    "Tree",
]

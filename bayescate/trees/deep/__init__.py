"""Honest trees of unlimited depth, grown many at a time, for generalized random forests."""

from bayescate.trees.deep.grow import DeepGrower
from bayescate.trees.deep.pool import NodePool
from bayescate.trees.deep.sampling import SamplingPlan
from bayescate.trees.deep.targets import AbstractTarget, MeanTarget, ScoreSlopeTarget, SlopeTarget

__all__ = [
    "AbstractTarget",
    "DeepGrower",
    "MeanTarget",
    "NodePool",
    "SamplingPlan",
    "ScoreSlopeTarget",
    "SlopeTarget",
]

"""The public import path of the classes that estimators and their methods return."""

from bayescate.models.bart.fit import RegressionFit
from bayescate.models.bcf.fit import ObservationalFit
from bayescate.models.causal_forest.fit import CausalForestFit, ForestFit, SlopeForestFit
from bayescate.models.causal_tree.fit import CausalTreeFit
from bayescate.models.doubly_robust.fit import DoublyRobustFit
from bayescate.models.doubly_robust.meta_learner_fit import MetaLearnerFit
from bayescate.models.doubly_robust.nuisances import Nuisances
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.local_polynomial.fit import LocalPolynomialFit
from bayescate.models.rdd.local_polynomial.jump import Jump
from bayescate.results.base import Fit
from bayescate.results.causal import CausalFit
from bayescate.results.curves import Curve
from bayescate.results.fit import PosteriorFit
from bayescate.results.scored import ScoredFit
from bayescate.results.subgroups import SubgroupTree
from bayescate.results.summary import Summary

__all__ = [
    "CausalFit",
    "CausalForestFit",
    "CausalTreeFit",
    "Curve",
    "DiscontinuityFit",
    "DoublyRobustFit",
    "Fit",
    "ForestFit",
    "Jump",
    "LocalPolynomialFit",
    "MetaLearnerFit",
    "Nuisances",
    "ObservationalFit",
    "PosteriorFit",
    "RegressionFit",
    "ScoredFit",
    "SlopeForestFit",
    "SubgroupTree",
    "Summary",
]

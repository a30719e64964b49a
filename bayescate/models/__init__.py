"""The estimators. Each method's package holds its preparation, model and fit."""

from bayescate.models.bart.estimator import bart, xbart
from bayescate.models.batching import fit_all
from bayescate.models.bcf.estimator import bcf, xbcf
from bayescate.models.causal_forest.estimator import causal_forest
from bayescate.models.causal_tree.estimator import causal_tree
from bayescate.models.doubly_robust.aipw import aipw
from bayescate.models.doubly_robust.meta_learners import (
    dr_learner,
    r_learner,
    s_learner,
    t_learner,
    x_learner,
)
from bayescate.models.estimator import Prepared
from bayescate.models.prior import ForestPrior
from bayescate.models.problem import run, stack, unstack
from bayescate.models.rdd.bart_rdd import bart_rdd
from bayescate.models.rdd.elicitation import elicit_bandwidth
from bayescate.models.rdd.local_polynomial.estimator import local_polynomial
from bayescate.models.rdd.spline import spline_rdd
from bayescate.models.rdd.unconstrained import barddt, bcf_rdd, s_bart_rdd, t_bart_rdd
from bayescate.models.sampler_problem import Output, Problem

__all__ = [
    "ForestPrior",
    "Output",
    "Prepared",
    "Problem",
    "aipw",
    "barddt",
    "bart",
    "bart_rdd",
    "bcf",
    "bcf_rdd",
    "causal_forest",
    "causal_tree",
    "dr_learner",
    "elicit_bandwidth",
    "fit_all",
    "local_polynomial",
    "r_learner",
    "run",
    "s_bart_rdd",
    "s_learner",
    "spline_rdd",
    "stack",
    "t_bart_rdd",
    "t_learner",
    "unstack",
    "x_learner",
    "xbart",
    "xbcf",
]

"""For whom does the treatment work? Compiled Bayesian and frequentist estimators on JAX."""

from bayescate import analysis, backend, datasets, kernels, learners, models, plots, simulate, trees
from bayescate.analysis import check_rdd, compare, policy_tree, rdd_sensitivity
from bayescate.errors import BayescateWarning, InputError
from bayescate.io import load
from bayescate.models import (
    ForestPrior,
    aipw,
    barddt,
    bart,
    bart_rdd,
    bcf,
    bcf_rdd,
    causal_forest,
    causal_tree,
    dr_learner,
    elicit_bandwidth,
    local_polynomial,
    r_learner,
    s_bart_rdd,
    s_learner,
    spline_rdd,
    t_bart_rdd,
    t_learner,
    x_learner,
    xbart,
    xbcf,
)
from bayescate.results.effect import Effect
from bayescate.runtime.programs import enable_compilation_cache

__version__ = "0.1.0"
__all__ = [
    "BayescateWarning",
    "Effect",
    "ForestPrior",
    "InputError",
    "aipw",
    "analysis",
    "backend",
    "barddt",
    "bart",
    "bart_rdd",
    "bcf",
    "bcf_rdd",
    "causal_forest",
    "causal_tree",
    "check_rdd",
    "compare",
    "datasets",
    "dr_learner",
    "elicit_bandwidth",
    "enable_compilation_cache",
    "kernels",
    "learners",
    "load",
    "local_polynomial",
    "models",
    "plots",
    "policy_tree",
    "r_learner",
    "rdd_sensitivity",
    "s_bart_rdd",
    "s_learner",
    "simulate",
    "spline_rdd",
    "t_bart_rdd",
    "t_learner",
    "trees",
    "x_learner",
    "xbart",
    "xbcf",
]

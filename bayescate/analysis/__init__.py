"""Questions about a design or a fit, beyond its estimates."""

from bayescate.analysis.comparison import Comparison
from bayescate.analysis.held_out import compare
from bayescate.analysis.policy import policy_tree
from bayescate.analysis.policy_result import PolicyTree
from bayescate.models.rdd.checks.design import check_rdd
from bayescate.models.rdd.checks.report import DesignReport
from bayescate.models.rdd.checks.sensitivity import Sensitivity, rdd_sensitivity

__all__ = [
    "Comparison",
    "DesignReport",
    "PolicyTree",
    "Sensitivity",
    "check_rdd",
    "compare",
    "policy_tree",
    "rdd_sensitivity",
]

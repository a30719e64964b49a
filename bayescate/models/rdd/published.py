"""The published BART-RDD, whose trees trim themselves to the strip and have constant leaves."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayescate.errors import check_count, check_number
from bayescate.kernels import Schedule
from bayescate.models import builders
from bayescate.models.estimator import Prepared
from bayescate.models.prior import ForestPrior, build_forest_kernels, validate_prior
from bayescate.models.rdd.assignment import Assignment
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.strips import BinnedStrip
from bayescate.results.inputs import Run
from bayescate.results.terms import build_causal_terms
from bayescate.runtime import strategy
from bayescate.trees import StripConstraint

SCHEDULE = Schedule(chains=4, warmup=20, draws=100)
PROGNOSTIC = ForestPrior(
    num_trees=10, alpha=0.95, beta=1.25, min_leaf=5, variance=2.0, max_depth=50
)
EFFECT = ForestPrior(num_trees=10, alpha=0.25, beta=3.0, min_leaf=5, variance=0.5, max_depth=50)


@dataclass(frozen=True)
class Constraint:
    """A caller's checked settings for the two constrained forests."""

    min_side: int
    strip_share: float
    prognostic: ForestPrior | None
    effect: ForestPrior | None

    def __post_init__(self) -> None:
        check_count("min_side", self.min_side, 1)
        check_number("strip_share", self.strip_share, 0, 1, closed=True)
        for prior in (self.prognostic, self.effect):
            validate_prior(prior)

    def check_root(self, assignment: Assignment, bandwidth: float) -> None:
        assignment.check_strip(bandwidth, self.min_side, f"min_side={self.min_side}")


def prepare_published(
    assignment: Assignment, constraint: Constraint, bandwidth: float, run: Run
) -> Prepared[DiscontinuityFit]:
    constraint.check_root(assignment, bandwidth)
    design = BinnedStrip.from_data(
        assignment.running, assignment.cutoff, bandwidth, assignment.max_bins
    )
    inputs = assignment.build_inputs(design, run)
    min_side, share = constraint.min_side, constraint.strip_share

    def build_rule(min_leaf: np.int32) -> StripConstraint:
        below_bin = np.int32(design.below_bin)
        return StripConstraint(min_leaf, below_bin, np.int32(min_side), np.float32(share))

    # Forced splits can carry on down to the smallest leaves, but only in nodes with strip rows.
    # The lower limit lets all bandwidths of a small data set share a program.
    num_rows, strip_rows = inputs.features.num_rows, design.is_in_strip(assignment.distance).sum()
    constrained_rows = min(max(25 * int(strip_rows) // min_side, 2560), num_rows)
    capacity = max(
        strategy.get_default_max_leaves(num_rows),
        strategy.get_default_max_leaves(constrained_rows, rows_per_leaf=5),
    )

    forest = partial(build_forest_kernels, rule=build_rule, published_stopping=True)
    prognostic, effect = (replace(prior, max_leaves=capacity) for prior in (PROGNOSTIC, EFFECT))

    def describe_constraint(fit: DiscontinuityFit) -> dict[str, str]:
        leaves = sum(int(fit.info[name]["leaves"].sum()) for name in fit.forests)
        return {
            "Constraint": f"min_side={min_side}, strip_share={share:g}; "
            f"{fit.invalid_leaves:,} of {leaves:,} leaves miss that share",
            "Limit": "leaves are constant across the strip, so a trend in the running variable "
            "biases the effect by about its slope times the bandwidth",
        }

    build_kernel = partial(
        builders.build_xbcf_sweep,
        prognostic=partial(forest, "prognostic", constraint.prognostic, prognostic, inputs),
        effect=partial(forest, "effect", constraint.effect, effect, inputs),
        rest=lambda stage: {"noise": builders.split_noise_by_arm(builders.PUBLISHED_NOISE)},
    )
    method = "BART-RDD (paper preset)"
    return assignment.prepare(
        method, design, inputs, [build_kernel], build_causal_terms, describe_constraint
    )

"""The default BART-RDD: a smooth trend on each side, and constrained forests with cubic leaves."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayescate.backend.devices import use_host
from bayescate.errors import InputError
from bayescate.kernels import AbstractKernel, NoiseVariance, Schedule, Sweep
from bayescate.likelihoods.selection import select_likelihood
from bayescate.models import builders
from bayescate.models.estimator import Prepared
from bayescate.models.options import Schedules
from bayescate.models.prior import ForestPrior, Stage, build_forest_kernels, excludes_covariates
from bayescate.models.rdd.assignment import Assignment
from bayescate.models.rdd.fit import DiscontinuityFit
from bayescate.models.rdd.local_polynomial.jump import estimate_jump
from bayescate.models.rdd.published import Constraint
from bayescate.models.rdd.strips import LEAVES, Discontinuity
from bayescate.models.rdd.trend import TREND, TrendedStrip
from bayescate.models.rdd.trend_prior import build_trend_kernel
from bayescate.results.inputs import Inputs, Run
from bayescate.results.terms import ZONES, Term, build_arm_terms, build_causal_terms
from bayescate.trees import ArmSizes

SCHEDULES = Schedules(
    gfr=Schedule(chains=4, warmup=20, draws=100),
    warm_start=Schedule(chains=4, sweeps=4, warmup=200, draws=200, thin=2),
)
_PROGNOSTIC = ForestPrior(
    num_trees=50, alpha=0.95, beta=2.0, min_leaf=10, variance=1.0, sparse=True
)
_EFFECT = ForestPrior(num_trees=20, alpha=0.7, beta=2.0, min_leaf=10, variance=0.5, sparse=True)
# Factors on the common variance, which a zone with few rows keeps near 1.
_ZONES = NoiseVariance("noise", np.float32(10), np.float32(10), (1.0,) * 4, ZONES)

# The trend adapts to the curvature, so its strip can be far wider than a local line's.
_PILOT_MULTIPLE = 3
_MIN_ROWS, _MIN_DISTINCT = 50, 8


def choose_bandwidth(assignment: Assignment, min_side: int) -> float:
    """A multiple of the bandwidth that suits a local quadratic; with too few values, all rows."""
    distance, is_treated = assignment.distance, assignment.cutoff.is_treated
    max_bandwidth = np.abs(distance).max()
    outcome = assignment.likelihood.transform_outcome(assignment.outcome)
    try:
        # Too small for a GPU, where it would also wait behind a study's running stack.
        with use_host():
            pilot = estimate_jump(distance, is_treated(distance), outcome.values, "rdrobust")
    except InputError:
        return float(max_bandwidth)
    min_bandwidth = assignment.find_min_bandwidth(max(_MIN_ROWS, min_side), _MIN_DISTINCT)
    return float(np.clip(_PILOT_MULTIPLE * pilot.bias_bandwidth, min_bandwidth, max_bandwidth))


def prepare_trended(
    assignment: Assignment, constraint: Constraint, bandwidth: float, run: Run
) -> Prepared[DiscontinuityFit]:
    constraint.check_root(assignment, bandwidth)
    strip = Discontinuity(assignment.cutoff, bandwidth)
    distance = strip.compute_distance(assignment.running)
    distance = distance[strip.is_in_strip(distance)]
    design = TrendedStrip(assignment.cutoff, bandwidth, np.abs(distance).max())
    inputs = assignment.build_inputs(design, run)
    if not np.ptp(inputs.outcome.values):
        raise InputError(
            f"The outcome is {inputs.outcome.values[0]:g} in all {len(distance):,} rows within "
            f"{bandwidth:g} of the cutoff. Check the data, or give a wider bandwidth=."
        )
    contrast = assignment.cutoff.is_treated(distance) - 0.5
    powers = (distance / design.unit) ** np.arange(1, 5)[:, None]
    pilot_design = np.vstack([contrast, *powers, *(contrast * powers)])
    inputs = select_likelihood(
        assignment.options.likelihood,
        inputs,
        lambda rows: pilot_design[:, rows],
        is_treated=contrast > 0,
    )
    if (first := inputs.list_parts()[0]).likelihood.has_noise_scale:
        rescaled = design.rescale_outcome(
            first.likelihood.transform_outcome(first.outcome), distance
        )
        inputs = replace(inputs, outcome=replace(rescaled, values=inputs.outcome.values))
    has_forests = bool(inputs.schema.covariates)

    def build_sweep(part: Inputs, trend: AbstractKernel, stage: Stage) -> Sweep:
        common = {}
        if part.likelihood.has_noise_scale:
            # Covariates may explain nearly all that the trend leaves, but not from a few rows.
            squares = np.float32(np.clip(70 / len(distance), 0.1, 1.75))
            common["common_noise"] = NoiseVariance("common_noise", np.float32(3), squares)
        forests = _build_forests(stage, part, constraint) if has_forests else {}
        rest = builders.build_outcome_kernels(stage, part, _ZONES, contrast=contrast)
        return Sweep(trend=trend, **forests, **common, **rest)

    def build_terms(draws: Mapping[str, Any]) -> tuple[Term, ...]:
        forests = build_causal_terms(draws, LEAVES) if has_forests else ()
        return *build_arm_terms(Term(draws[TREND].coefficients, basis=TREND)), *forests

    def describe_constraint(fit: DiscontinuityFit) -> dict[str, str]:
        return {"Constraint": f"min_side={constraint.min_side}"} if has_forests else {}

    factories = [
        partial(build_sweep, part, build_trend_kernel(design, part, distance))
        for part in inputs.list_parts()
    ]
    return assignment.prepare(
        "BART-RDD", design, inputs, factories, build_terms, describe_constraint
    )


def _build_forests(stage: Stage, inputs: Inputs, constraint: Constraint) -> builders.Kernels:
    def build_rule(min_leaf: np.int32) -> ArmSizes:
        return ArmSizes(min_leaf, *np.full(2, constraint.min_side, np.int32))

    build = partial(build_forest_kernels, leading_weight=0, rule=build_rule, basis=LEAVES)
    kernels = build("prognostic", constraint.prognostic, _PROGNOSTIC, inputs, stage)
    kernels |= build("effect", constraint.effect, _EFFECT, inputs, stage)
    return kernels | builders.build_effect_scales(
        not excludes_covariates(constraint.effect), has_arms=True
    )

"""Compile every hot program for an H100, with no GPU, and fail if one is over its budget.

python benchmarks/gpu_cost.py [--only mcmc growth study others] [--rows 10000 1000000]

Launches and memory come from XLA's schedule. Bytes and times are modelled: see gpu_model/.
"""

import argparse
import functools
import gc
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from gpu_model.compiler import compile_for_gpu  # isort: skip

import jax
import numpy as np
from gpu_model.schedule import LoopCost, analyze_loops

import bayescate as bc
from bayescate.backend import use_backend
from bayescate.kernels import chains
from bayescate.kernels.forest import AbstractForestKernel
from bayescate.models.batching import get_study_program
from bayescate.trees import StoredForest, Tree
from bayescate.trees.traversal import PooledForest

BUDGET_ROWS = 10_000
MAX_MCMC_LAUNCHES, MAX_LEVEL_LAUNCHES, MAX_TREE_LAUNCHES = 3, 25, 20
STUDY_ROWS, STUDY_REPLICATIONS, MAX_STUDY_GB, MAX_STUDY_BYTES = 500, 1000, 40, 30
# The modelled tree has six leaves, and the largest of a study's thousands is deeper.
TREE_LEVELS, STUDY_TREE_LEVELS = 4, 6
# Models that miss a budget, for the reasons in docs/gpu.md. They are
# reported as misses, and fail above these limits.
KNOWN_MISSES = {
    ("bart_rdd", "launches a tree"): 7,
    ("xbcf", "more a tree"): 31,
    ("paper preset", "more a tree"): 31,
}


class Measurement(NamedTuple):
    label: str
    value: float
    budget: float | None = None

    def exceeds(self, limit: float | None) -> bool:
        return limit is not None and self.value > limit

    def __str__(self) -> str:
        missed = ", MISSED" if self.exceeds(self.budget) else ""
        budget = "" if self.budget is None else f" (budget {self.budget}{missed})"
        return f"{round(self.value, 1):g} {self.label}{budget}"


def prepare_model(name: str, rows: int) -> Any:
    """Prepare an estimator with its default settings on 20 columns, or on its own design."""
    regression = functools.partial(bc.simulate.friedman, rows, num_covariates=20)
    causal = functools.partial(bc.simulate.wager_athey, rows, p=20)
    discontinuity = functools.partial(bc.simulate.rd_design_1, rows)
    design, estimator, options = {
        "bart": (regression, bc.bart, {}),
        "bart, one chain": (regression, bc.bart, {"chains": 1}),
        "bart, probit": (regression, bc.bart, {}),
        "bart, variance forest": (regression, bc.bart, {"variance_forest": True}),
        "bcf": (causal, bc.bcf, {"propensity": 0.5}),
        "bart_rdd": (discontinuity, bc.bart_rdd, {"bandwidth": 10.0}),
        "xbart": (regression, bc.xbart, {}),
        "xbart, one chain": (regression, bc.xbart, {"chains": 1}),
        "xbcf": (causal, bc.xbcf, {"propensity": 0.5}),
        "paper preset": (discontinuity, bc.bart_rdd, {"preset": "paper", "bandwidth": 0.2}),
        "aipw": (causal, bc.aipw, {}),
        "causal_forest": (causal, bc.causal_forest, {"propensity": 0.5, "expected_outcome": 0.0}),
        "local_polynomial": (discontinuity, bc.local_polynomial, {}),
    }[name]
    sample = design()
    if "probit" in name:
        sample.data["y"] = sample.data["y"] > sample.data["y"].median()
    return estimator.prepare(sample.data, **sample.roles, **options)


def count_trees(kernel: Any) -> int:
    parts = jax.tree.leaves(kernel, lambda part: isinstance(part, AbstractForestKernel))
    return sum(part.num_trees for part in parts if isinstance(part, AbstractForestKernel))


def compile_sweep(name: str, rows: int) -> tuple[LoopCost, int]:
    """Return the cost of one step of all of a fit's chains, and its number of trees."""
    problem = prepare_model(name, rows).problem
    kernel = chains.list_phases(problem.kernel, problem.schedule)[-1].kernel
    start = jax.vmap(chains.initialize_chain, (None, None, None, 0))
    indices = np.arange(problem.schedule.chains)
    states = jax.eval_shape(start, kernel, problem.data, jax.random.key(0), indices)

    def advance(states: Any, kernel: Any, data: Any) -> Any:
        return jax.vmap(lambda chain: chains.advance_chain(chain, kernel, data, 0, 2, 1, 2))(states)

    program = analyze_loops(compile_for_gpu(advance, states, kernel, problem.data).as_text())
    (sweep,) = program.inner_loops
    sweep.trip_count = 1
    return sweep, count_trees(kernel)


def measure_mcmc(name: str, rows: int) -> list[Measurement]:
    sweep, num_trees = compile_sweep(name, rows)
    # One iteration of the only data-dependent loop visits eight of a node's ancestors.
    launches = sweep.accumulate(LoopCost.count_launches, 1) / num_trees
    seconds = sweep.accumulate(LoopCost.estimate_seconds, 1) / num_trees
    return [
        Measurement(
            "launches a tree", launches, MAX_MCMC_LAUNCHES if rows == BUDGET_ROWS else None
        ),
        Measurement("us a tree", 1e6 * seconds),
    ]


def measure_growth(name: str, rows: int) -> list[Measurement]:
    sweep, num_trees = compile_sweep(name, rows)
    tree_loops = [loop for loop in sweep.inner_loops if loop.inner_loops]
    dynamic = [[each for each in loop.walk() if not each.trip_count] for loop in tree_loops]
    level = max(loop.accumulate(LoopCost.count_launches, 1) for loops in dynamic for loop in loops)
    tree = max(loop.count_launches() for loop in tree_loops)
    has_budget = rows == BUDGET_ROWS
    return [
        Measurement("dynamic loops a tree", max(map(len, dynamic)), 1),
        Measurement("launches a level", level, MAX_LEVEL_LAUNCHES if has_budget else None),
        Measurement("more a tree", tree, MAX_TREE_LAUNCHES if has_budget else None),
        Measurement(
            "us a tree", 1e6 * sweep.accumulate(LoopCost.estimate_seconds, TREE_LEVELS) / num_trees
        ),
    ]


def measure_study(name: str, rows: int) -> list[Measurement]:
    sample = bc.simulate.hahn_murray_carvalho(rows)
    prepared = getattr(bc, name).prepare(sample.data, **sample.roles)
    function, shapes = get_study_program(prepared, STUDY_REPLICATIONS)
    compiled = compile_for_gpu(function, shapes)
    program, problem = analyze_loops(compiled.as_text()), prepared.problem
    _, warm_start, _ = [loop for loop in program.inner_loops if loop.inner_loops]
    stages = (
        (problem.kernel.main, problem.schedule),
        (problem.propensity.kernel, problem.propensity.schedule),
    )
    updates = sum(
        count_trees(kernel) * schedule.chains * (schedule.warmup + schedule.draws * schedule.thin)
        for kernel, schedule in stages
    )
    cells = STUDY_REPLICATIONS * problem.data.features.num_rows * updates

    def accumulate(measure: Callable[[LoopCost], float]) -> tuple[float, float]:
        mcmc = program.accumulate(measure, 1) - warm_start.accumulate(measure, 1)
        return mcmc, warm_start.accumulate(measure, STUDY_TREE_LEVELS)

    mcmc_bytes, warm_start_bytes = accumulate(LoopCost.count_bytes)
    return [
        Measurement("GB", measure_memory(compiled) / 1e9, MAX_STUDY_GB),
        Measurement("bytes a row, chain and MCMC update", mcmc_bytes / cells, MAX_STUDY_BYTES),
        Measurement("more for the warm start", warm_start_bytes / cells),
        Measurement(
            "ms a replication",
            1e3 * sum(accumulate(LoopCost.estimate_seconds)) / STUDY_REPLICATIONS,
        ),
    ]


def measure_other(name: str, rows: int) -> list[Measurement]:
    """Measure a program whose loops' lengths depend too much on the data for a modelled time."""
    if name == "prediction":
        features = prepare_model("bart", 1024).problem.data.features
        stumps = jax.tree.map(
            lambda array: np.tile(array, (100, 200) + (1,) * array.ndim),
            Tree.create_stump(features, 1),
        )
        compiled = compile_for_gpu(
            PooledForest.sum_leaves, StoredForest.from_trees(stumps).to_device(), features
        )
    else:
        prepared = prepare_model(name, rows)
        with jax.enable_x64(prepared.problem.needs_float64):
            compiled = compile_for_gpu(*get_study_program(prepared, 1))
    loops = list(analyze_loops(compiled.as_text()).walk())
    return [
        Measurement("kernels", sum(loop.count_launches() for loop in loops)),
        Measurement("dynamic loops", sum(not loop.trip_count for loop in loops)),
        Measurement("MB", measure_memory(compiled) / 1e6),
    ]


def measure_memory(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


GROUPS = {
    "study": (measure_study, ["bcf"]),
    "mcmc": (
        measure_mcmc,
        ["bart", "bart, one chain", "bart, probit", "bart, variance forest", "bcf", "bart_rdd"],
    ),
    "growth": (measure_growth, ["xbart", "xbart, one chain", "xbcf", "paper preset"]),
    "others": (measure_other, ["prediction", "aipw", "causal_forest", "local_polynomial"]),
}


def measure_program(job: tuple[str, str, int]) -> list[Measurement]:
    group, name, rows = job
    # The default thresholds repeatedly scan the long-lived objects that tracing allocates.
    gc.set_threshold(100_000, 50, 100)
    with use_backend("gpu"):
        return GROUPS[group][0](name, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=GROUPS, choices=GROUPS)
    parser.add_argument("--rows", nargs="+", type=int, default=[BUDGET_ROWS])
    options = parser.parse_args()
    jobs = [
        (group, name, rows)
        for group in options.only
        for rows in ([STUDY_ROWS] if group == "study" else options.rows)
        for name in GROUPS[group][1]
    ]
    is_over_budget = False
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for (group, name, rows), results in zip(jobs, pool.map(measure_program, jobs), strict=True):
            print(f"{group}: {name}, {rows:,} rows: {'; '.join(map(str, results))}", flush=True)
            is_over_budget |= any(
                result.exceeds(KNOWN_MISSES.get((name, result.label), result.budget))
                for result in results
            )
    sys.exit(is_over_budget)


if __name__ == "__main__":
    main()

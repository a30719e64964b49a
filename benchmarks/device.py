"""Check the engine on the device that JAX finds, and time it there against its goals. For Linux.

python benchmarks/device.py [--only checks mcmc studies large defaults] [--timeout 470]

The checks, the compilations and the CPU baselines run concurrently, so this needs about 16 cores.
The device's jobs are then timed one at a time. Times are for whole public calls, after compilation.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A few of each kind of exact check, since compiling them all for a GPU takes over six minutes.
CHECKS = {
    "trees/test_grower.py": "whole_trees and gpu or width and strip",
    "kernels/test_metropolis.py": "tree_frequencies and gpu",
    "kernels/test_geweke.py": "gpu_blocks and causal",
    "trees/test_node_statistics.py": "gpu",
    "trees/test_deep_trees.py": "gpu and (maximise_the_gain or formulas)",
    "backend/test_device_prediction.py": "gpu",
}
# One core takes replications one after another, so a few of them give its rate.
CORE_REPLICATIONS = {"bcf": 4, "bart_rdd": 6, "paper_preset": 3, "dr_learner": 40}
DEFAULT_FITS = ["bart", "xbart", "bcf", "bart_rdd", "dr_learner", "causal_forest"]


@dataclass(frozen=True)
class Task:
    """A job of device_jobs.py, on the device or on `cores` CPU cores, that makes `fits` fits."""

    job: str
    argument: str
    cores: int = 0
    fits: int = 1


@dataclass(frozen=True)
class Comparison:
    group: str
    label: str
    task: Task
    baseline: Task
    goal: float


def list_comparisons(replications: int, rows: int) -> list[Comparison]:
    comparisons = [
        Comparison("mcmc", f"MCMC, {size:,} rows, over bartz", *tasks, 2)
        for size in (10_000, rows)
        for tasks in [(Task("mcmc", str(size)), Task("bartz", str(size)))]
    ]
    for job, name, goal in [("xbart", "xbart", 50), ("forest", "causal_forest", 20)]:
        tasks = Task(job, str(rows)), Task(job, str(rows), cores=1)
        comparisons.append(
            Comparison("large", f"{name}, {rows:,} rows, over one core", *tasks, goal)
        )
    for name in DEFAULT_FITS:
        tasks = Task("default", name), Task("default", name, cores=2)
        comparisons.append(Comparison("defaults", f"{name}, 5,000 rows, over two cores", *tasks, 1))
    for name, count in CORE_REPLICATIONS.items():
        task = Task("study", f"{name}:{replications}", fits=replications)
        baseline = Task("study", f"{name}:{count}", cores=1, fits=count)
        comparisons.append(
            Comparison("studies", f"{name} study, over one core", task, baseline, 100)
        )
    return comparisons


class Runner:
    """Starts processes, and kills those that outlast the deadline."""

    def __init__(self, timeout: float):
        self.start_time, self.timeout = time.monotonic(), timeout
        self.cores = sorted(os.sched_getaffinity(0))

    def report(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start_time:3.0f} s] {text}", flush=True)

    def start(self, arguments: list[str], cores: list[int], **variables: str) -> subprocess.Popen:
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *arguments]
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)
        timer = threading.Timer(self.start_time + self.timeout - time.monotonic(), process.kill)
        timer.daemon = True
        timer.start()
        return process

    def start_task(self, task: Task, cores: list[int]) -> subprocess.Popen:
        mode = "once" if task.cores == 1 and task.fits == 1 else "warm"
        arguments = ["benchmarks/device_jobs.py", task.job, task.argument, mode]
        return self.start(arguments, cores, **({"JAX_PLATFORMS": "cpu"} if task.cores else {}))

    def run_checks(self, cores: list[int]) -> bool:
        files = [f"tests/{path}" for path in CHECKS]
        selection = " or ".join(
            f"{Path(path).name} and ({tests})" for path, tests in CHECKS.items()
        )
        options = ["-q", "--tb=line", "-n", str(min(len(cores), 4)), "-k", selection]
        process = self.start(["-m", "pytest", *options, *files], cores)
        self.report("checks: " + "\n".join(process.communicate()[0].splitlines()[-12:]))
        return process.returncode == 0


def finish_task(task: Task, process: subprocess.Popen) -> tuple[float, float] | None:
    """Let the process time its job. Return the seconds for each fit and the RMSE, if it ends."""
    output = process.communicate("\n")[0]
    if process.returncode:
        return None
    result = json.loads(output.splitlines()[-1])
    return result["seconds"] / task.fits, result["rmse"]


def format_result(comparison: Comparison, result: tuple | None, baseline: tuple | None) -> str:
    parts = [
        f"{each[0]:.4g} s, RMSE {each[1]:.3f}" if each else "no result"
        for each in (result, baseline)
    ]
    ratio = f"{baseline[0] / result[0]:.1f}x" if result and baseline else "unknown"
    return f"{comparison.label}: {ratio} (goal {comparison.goal}); {' against '.join(parts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    groups = ["checks", "mcmc", "large", "defaults", "studies"]
    parser.add_argument("--only", nargs="+", default=groups, choices=groups)
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--timeout", type=float, default=470, help="seconds for the whole run")
    options = parser.parse_args()
    comparisons = list_comparisons(options.replications, options.rows)
    comparisons = [each for each in comparisons if each.group in options.only]
    runner = Runner(options.timeout)
    describe = "import jax; print(jax.devices()[0].device_kind, 'under jax', jax.__version__)"
    runner.report(runner.start(["-c", describe], runner.cores).communicate()[0].strip())

    # Each queue of CPU baselines has cores of its own, and everything else shares the rest.
    cpu_tasks = [each.baseline for each in comparisons if each.baseline.cores]
    queues = [
        [task for task in cpu_tasks if task.job == job]
        for job in ("xbart", "forest", "study", "default")
    ]
    reserved = [runner.cores[index % len(runner.cores)] for index in range(5)]
    shared = runner.cores[5:] or runner.cores

    def run_queue(tasks: list[Task], cores: list[int]) -> dict[Task, tuple | None]:
        return {task: finish_task(task, runner.start_task(task, cores)) for task in tasks}

    with ThreadPoolExecutor(len(queues) + 1) as pool:
        checks = pool.submit(runner.run_checks, shared) if "checks" in options.only else None
        core_sets = [reserved[:1], reserved[1:2], reserved[2:3], reserved[3:]]
        baselines = pool.map(run_queue, queues, core_sets)
        tasks = [
            task for each in comparisons for task in (each.task, each.baseline) if not task.cores
        ]
        processes = {task: runner.start_task(task, shared) for task in tasks}
        for task, process in processes.items():
            status = "compiled" if process.stdout.readline() else "failed"
            runner.report(f"{status}: {task.job} {task.argument}")
        passed = checks is None or checks.result()
        results = {}
        for task, process in processes.items():
            results[task] = finish_task(task, process)
            runner.report(f"timed: {task.job} {task.argument} {results[task]}")
        for queue_results in baselines:
            results |= queue_results
    for each in comparisons:
        print(format_result(each, results[each.task], results[each.baseline]))
    sys.exit(not (passed and all(results.values())))


if __name__ == "__main__":
    main()

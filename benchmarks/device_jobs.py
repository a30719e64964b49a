"""The jobs of device.py. Each runs in a process of its own, since JAX selects its device once.

python benchmarks/device_jobs.py JOB ARGUMENT {warm,once}

"warm" runs a warm-up, prints a line, waits for one, and then times the job. "once" times its only
run and subtracts compilation, which is valid on one core. Both end by printing a JSON object.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import bayescate as bc

Job = Callable[[bool], float]
"""Called with whether this is the warm-up. Returns a root mean squared error."""

STUDIES = {
    "bcf": (bc.simulate.hahn_murray_carvalho, bc.bcf),
    "bart_rdd": (bc.simulate.rd_design_1, bc.bart_rdd),
    "paper_preset": (bc.simulate.rd_design_1, partial(bc.bart_rdd, preset="paper", bandwidth=0.2)),
    "dr_learner": (bc.simulate.hahn_murray_carvalho, bc.dr_learner),
}
SCORED_ROWS = 2000


def compute_rmse(estimate: object, truth: object) -> float:
    return float(np.sqrt(np.mean((np.asarray(estimate) - np.asarray(truth)) ** 2)))


def create_study(argument: str) -> Job:
    name, count = argument.split(":")
    replications, batch_size = int(count), min(int(count), 250)

    def run(is_warmup: bool) -> float:
        size = batch_size if is_warmup else replications
        study = bc.simulate.study(*STUDIES[name], size, batch_size=batch_size, progress=False)
        return study.table("cate")["rmse"].item()

    return run


def create_regression(estimator: Callable, argument: str, **options: object) -> Job:
    sample = bc.simulate.friedman(int(argument), num_covariates=20)

    def run(is_warmup: bool) -> float:
        fit = estimator(sample.data, **sample.roles, chains=1, progress=False, **options)
        estimate = fit.predict(sample.data[:SCORED_ROWS]).estimate
        return compute_rmse(estimate, sample.mean[:SCORED_ROWS])

    return run


def create_bartz(argument: str) -> Job:
    import bartz

    sample = bc.simulate.friedman(int(argument), num_covariates=20)
    x = sample.data[sample.roles["covariates"]].to_numpy(np.float32).T
    y = sample.data["y"].to_numpy(np.float32)

    def run(is_warmup: bool) -> float:
        options = {"num_trees": 200, "num_chains": None, "printevery": None}
        model = bartz.Bart(x, y, n_burn=1900, n_save=100, **options)
        estimate = model.predict(x[:, :SCORED_ROWS], kind="mean")
        return compute_rmse(estimate, sample.mean[:SCORED_ROWS])

    return run


def create_forest(argument: str) -> Job:
    sample = bc.simulate.wager_athey(int(argument), setup=3, p=20)

    def run(is_warmup: bool) -> float:
        fit = bc.causal_forest(sample.data, **sample.roles, num_trees=50)
        return compute_rmse(fit.cate().estimate, sample.cate)

    return run


def create_default_fit(name: str) -> Job:
    if name in ("bart_rdd", "local_polynomial"):
        sample = bc.simulate.nonlinear_rd(5000)
    elif name in ("bart", "xbart"):
        sample = bc.simulate.friedman(5000, num_covariates=20)
    else:
        sample = bc.simulate.wager_athey(5000, setup=3, p=20)
    options = {"progress": False} if "b" in name else {}

    def run(is_warmup: bool) -> float:
        fit = getattr(bc, name)(sample.data, **sample.roles, **options)
        if sample.cate is None:
            return compute_rmse(fit.predict().estimate, sample.mean)
        truth = sample.cate.mean() if sample.ate is None else sample.ate
        return compute_rmse(fit.ate().estimate, truth)

    return run


JOBS: dict[str, Callable[[str], Job]] = {
    "study": create_study,
    "mcmc": partial(
        create_regression, bc.bart, smooth=False, sampler="mcmc", warmup=1900, draws=100
    ),
    "bartz": create_bartz,
    "xbart": partial(create_regression, bc.xbart, warmup=5, draws=5),
    "forest": create_forest,
    "default": create_default_fit,
}


def main() -> None:
    name, argument, mode = sys.argv[1:]
    warnings.simplefilter("ignore", bc.BayescateWarning)
    job, compile_seconds = JOBS[name](argument), []
    if mode == "warm":
        job(True)
        print("ready", flush=True)
        input()
    else:
        events = "backend_compile_duration", "jaxpr_to_mlir_module_duration"
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, seconds, **_: compile_seconds.append(seconds * event.endswith(events))
        )
    start_time = time.perf_counter()
    rmse = job(False)
    seconds = time.perf_counter() - start_time - sum(compile_seconds)
    print(json.dumps({"seconds": seconds, "rmse": rmse}), flush=True)


if __name__ == "__main__":
    main()

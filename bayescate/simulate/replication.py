"""Some replications of one design and one estimator: the unit of work in a study."""

import functools
import inspect
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayescate.backend import get_backend
from bayescate.errors import InputError, suppress_fit_warnings
from bayescate.models import Prepared
from bayescate.models.batching import STACK_FAILURE, StackRunner, run_single_fits, suppress_failure
from bayescate.models.problem import AbstractProblem
from bayescate.results.base import Fit
from bayescate.results.effect import Effect
from bayescate.runtime import strategy
from bayescate.runtime.context import BACKEND_OVERRIDE
from bayescate.runtime.threads import map_in_threads
from bayescate.simulate.sample import Sample

Design = Callable[..., Sample]
"""Called as ``design(seed=...)``."""

Estimator = Callable[..., Any]
"""Called as ``estimator(data, **roles)``, with `seed` too if it has that argument."""

Record = dict[str, Any]

# Preparation holds the interpreter lock for most of its time, so more threads only contend.
_MAX_PREPARING_THREADS = 4


def derive_replication_seeds(seed: int, number: int) -> tuple[int, int]:
    """Seeds for the data and the estimator: distinct within a study, and below 2**32."""
    first = int(np.random.SeedSequence(seed).generate_state(1)[0]) + 2 * number
    return first % 2**32, (first + 1) % 2**32


def draw_sample(design: Design, seed: int, number: int) -> Sample:
    sample = design(seed=derive_replication_seeds(seed, number)[0])
    if not isinstance(sample, Sample):
        raise InputError(f"A design must return a simulate.Sample, not a {type(sample).__name__}.")
    return sample


def is_stacked(estimator: Estimator) -> bool:
    """Whether the present backend runs this estimator's replications under `vmap`."""
    return get_backend().scheduling.is_batched and hasattr(_unwrap_partial(estimator), "prepare")


class Replication(NamedTuple):
    """A prepared replication. `problem` is reduced and padded, and `seconds` were spent so far."""

    number: int
    sample: Sample
    prepared: Prepared[Any]
    problem: AbstractProblem
    seconds: float


@dataclass(frozen=True)
class Batch:
    """One task of a study.

    Attributes
    ----------
    labels
        The names of the design and the estimator in each record.
    backend
        The name given to `use_backend`, if any, which a worker in another process must repeat.
    """

    labels: Mapping[str, str]
    design: Design
    estimator: Estimator
    numbers: tuple[int, ...]
    seed: int
    level: float
    backend: str | None

    def run(self) -> list[Record]:
        """One record for each replication. A failure is a record too."""
        with BACKEND_OVERRIDE(self.backend):
            if not is_stacked(self.estimator):
                return [self._run_unstacked(number) for number in self.numbers]
            runner = StackRunner(len(self.numbers))
            return self.run_prepared(runner, self.prepare(runner))

    def prepare(self, runner: StackRunner) -> list[Replication]:
        """Draw and prepare the replications on the host, and leave out any that fail."""
        keywords = getattr(self.estimator, "keywords", {})
        prepare = functools.partial(_unwrap_partial(self.estimator).prepare, **keywords)

        def prepare_replication(number: int) -> Replication | None:
            runner.raise_if_cancelled()
            with suppress_failure():
                sample, prepared, seconds = self._fit_replication(number, prepare)
                problem = prepared.reduce_problem(prepared.problem)
                return Replication(number, sample, prepared, problem, seconds)
            return None

        num_threads = min(strategy.get_thread_count(), _MAX_PREPARING_THREADS)
        with suppress_fit_warnings():
            ready = list(
                filter(None, map_in_threads(prepare_replication, self.numbers, num_threads))
            )
        with suppress_failure(STACK_FAILURE):
            pairs = zip(ready, runner.pad_problems([each.problem for each in ready]), strict=True)
            return [each._replace(problem=problem) for each, problem in pairs]
        return [each for each in ready if not each.problem.is_batchable]

    def run_prepared(self, runner: StackRunner, ready: Sequence[Replication]) -> list[Record]:
        """Run and score the replications in stacks, and then any that are left one at a time.

        A replication that fails in a stack runs again alone. That records the true cause, or
        succeeds if its scores need more than the reduced output holds.
        """

        def score_output(index: int, output: Any, seconds: float) -> Record | None:
            number, sample, prepared, _, prepare_seconds = ready[index]
            try:
                fit = prepared.finish(output)
                return self._score_fit(number, sample, fit, prepare_seconds + seconds)
            except Exception:
                return None

        def run_remaining(number: int) -> Record:
            runner.raise_if_cancelled()
            return self._run_unstacked(number)

        with suppress_fit_warnings():
            scored = runner.run([each.problem for each in ready], score_output, skip_failures=True)
            records = {ready[index].number: record for index, record in scored if record}
        remaining = [number for number in self.numbers if number not in records]
        unbatchable = {each.number for each in ready if not each.problem.is_batchable}
        records |= run_single_fits(run_remaining, remaining, set(remaining) - unbatchable)
        return [records[number] for number in self.numbers]

    def _run_unstacked(self, number: int) -> Record:
        try:
            with suppress_fit_warnings():
                return self._score_fit(number, *self._fit_replication(number, self.estimator))
        except Exception as error:
            message = "".join(traceback.format_exception_only(error)).strip()
            return {**self.labels, "replication": number, "error": message}

    def _score_fit(self, number: int, sample: Sample, fit: Any, seconds: float) -> Record:
        record = {**self.labels, "replication": number, **_compute_metrics(sample, fit, self.level)}
        warning = " ".join(getattr(fit, "warnings", ()))
        return record | {"seconds": seconds, "warning": warning or None}

    def _fit_replication(self, number: int, call: Estimator) -> tuple[Sample, Any, float]:
        sample, start_time = draw_sample(self.design, self.seed, number), time.perf_counter()
        accepted, bound = inspect.signature(call).parameters, getattr(call, "keywords", {})
        extras = {"seed": derive_replication_seeds(self.seed, number)[1], "progress": False}
        arguments = sample.roles | {name: v for name, v in extras.items() if name in accepted}
        # What a partial has bound comes first, so a study can change a role such as the covariates.
        unbound = {name: value for name, value in arguments.items() if name not in bound}
        return sample, call(sample.data, **unbound), time.perf_counter() - start_time


def _unwrap_partial(estimator: Estimator) -> Any:
    return estimator.func if isinstance(estimator, functools.partial) else estimator


def _compute_metrics(sample: Sample, fit: Any, level: float) -> dict[str, float]:
    if sample.cate is None:
        if not hasattr(fit, "predict"):
            raise InputError(
                "This design has no treatment, so an estimator must return a fit that has "
                f"predict(); this gave a {type(fit).__name__}."
            )
        return _score_rows(fit.predict(level=level), sample.mean)
    truth = sample.cate.mean() if sample.ate is None else sample.ate
    estimate, lower, upper = _read_ate(
        fit.ate(level=level) if isinstance(fit, Fit) or hasattr(fit, "ate") else fit
    )
    scores = {"truth": float(truth), "estimate": estimate, "lower": lower, "upper": upper}
    if not hasattr(fit, "cate"):
        return scores
    rows = None if sample.scored is None else sample.data[sample.scored]
    return scores | _score_rows(fit.cate(rows, level=level), sample.cate)


def _read_ate(result: Any) -> tuple[float, float, float]:
    if isinstance(result, Effect):
        result = result.estimate, result.lower, result.upper
    values: Any = (result, np.nan, np.nan) if isinstance(result, Real) else result
    if np.shape(values) != (3,):
        raise InputError(
            "An estimator must return a fit, an Effect, a number or (estimate, lower, upper), for "
            f"one effect; this gave a {type(result).__name__}."
        )
    estimate, lower, upper = map(float, values)
    if not np.isfinite(estimate):
        raise InputError(f"The estimate is {estimate}.")
    return estimate, lower, upper


def _score_rows(effect: Effect, truths: pd.Series) -> dict[str, float]:
    estimate, _, lower, upper = effect.to_frame().to_numpy().T
    index = effect.estimate.index
    truth = (truths if truths.index.equals(index) else truths.loc[index]).to_numpy()
    if non_finite_count := np.sum(~np.isfinite(estimate)):
        raise InputError(f"The estimate is not finite in {non_finite_count:,} rows.")
    covered = np.where(np.isnan(upper - lower), np.nan, (lower <= truth) & (truth <= upper))
    parts = {
        "bias": estimate - truth,
        "mse": (estimate - truth) ** 2,
        "coverage": covered,
        "size": upper - lower,
    }
    return {f"rows_{name}": float(values.mean()) for name, values in parts.items()}

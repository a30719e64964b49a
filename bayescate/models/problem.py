"""The pure middle of every estimator: a prepared problem in, arrays out."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, UInt32

from bayescate.backend.devices import count_bytes
from bayescate.errors import InputError
from bayescate.trees.table import TabulatedForest

_WORKING_COPIES = 32


class AbstractProblem(eqx.Module):
    """Everything that a run needs. Whatever depends on the data or the seed is an array."""

    @abc.abstractmethod
    def run(self) -> Any:
        """Compute the output in one pure function, for `jit` and `vmap`."""

    @abc.abstractmethod
    def run_single(self, progress: bool) -> Any:
        """Compute the same output for a single fit, multithreaded and interruptible."""

    def copy_to_host(self, output: Any) -> Any:
        """Convert the output to the NumPy arrays from which a fit is built."""
        return jax.device_get(output)

    @property
    def needs_float64(self) -> bool:
        """Whether `run` must be traced under `jax.enable_x64`."""
        return False

    @property
    def is_batchable(self) -> bool:
        """Whether `run` can be traced. If not, `run_single` is called on each problem in turn."""
        return True

    def estimate_bytes(self) -> int:
        """Estimate the device memory of `run`, inputs and outputs included, without tracing it.

        This sets the first stack size to compile. If it is too low, a second one is compiled.
        """
        return _WORKING_COPIES * count_bytes(self)

    @classmethod
    def pad_missing_terms(cls, problems: Sequence[Self]) -> list[Self]:
        """Give each problem the terms that only others selected, with no effect on its fit."""
        return list(problems)

    @classmethod
    def pad_to_common_shape(cls, problems: Sequence[Self]) -> list[Self]:
        """Pad the problems so that as many as possible share a layout.

        Each one's `Prepared.finish` accepts the output of its padded problem.
        """
        return list(problems)


def run(problem: AbstractProblem) -> Any:
    """Run a prepared problem. This is pure, for `jit` and `vmap`."""
    return problem.run()


def get_layout(problem: AbstractProblem) -> tuple[object, ...]:
    """What problems must share to be stacked."""
    arrays, structure = jax.tree.flatten(problem)
    return structure, *map(np.shape, arrays)


def stack[Problem: AbstractProblem](problems: Sequence[Problem]) -> Problem:
    """Stack problems of one shape, for ``jax.vmap(run)``."""
    if len(set(map(type, problems))) == 1:
        problems = problems[0].pad_missing_terms(problems)
    expected = get_layout(problems[0])
    for index, problem in enumerate(problems):
        if get_layout(problem) != expected:
            raise InputError(
                f"Problem {index} differs in shape from problem 0. They need the same model, "
                "schedule and columns, about as many rows and distinct values, and missing "
                "values in all or none. Pass likelihood= if 'auto' may choose differently."
            )
    return jax.tree.map(lambda *arrays: np.stack(arrays), *problems)


def unstack[Output](outputs: Output) -> list[Output]:
    """Separate the result of ``jax.vmap(run)`` into one output for each problem.

    Arrays are copied to the host, apart from those of a `TabulatedForest`.
    """
    parts, structure = jax.tree.flatten(outputs, lambda part: isinstance(part, TabulatedForest))
    arrays = jax.device_get([None if isinstance(part, TabulatedForest) else part for part in parts])
    pairs = list(zip(parts, arrays, strict=True))
    return [
        jax.tree.unflatten(
            structure, [p.select_problem(k) if v is None else v[k] for p, v in pairs]
        )
        for k in range(len(jax.tree.leaves(outputs)[0]))
    ]


def to_key(seed: UInt32[np.ndarray, " 2"]) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.device_put(seed), impl="threefry2x32")

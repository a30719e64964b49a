"""Run estimators on many simulated data sets."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from importlib.metadata import version
from typing import Any

from tqdm.auto import tqdm

from bayescate.backend import get_backend
from bayescate.backend.devices import list_devices
from bayescate.errors import (
    InputError,
    check_count,
    check_flag,
    check_number,
    check_seed,
)
from bayescate.runtime.context import BACKEND_OVERRIDE
from bayescate.simulate.checkpoint import Checkpoint
from bayescate.simulate.pipeline import run_batches
from bayescate.simulate.replication import Batch, Design, Estimator, Record, draw_sample, is_stacked
from bayescate.simulate.tables import KEY_COLUMNS, Study


def study(
    designs: Mapping[str, Design] | Sequence[Design] | Design,
    estimators: Mapping[str, Estimator] | Sequence[Estimator] | Estimator,
    replications: int = 1000,
    seed: int = 0,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    level: float = 0.95,
    batch_size: int | None = None,
    progress: bool = True,
) -> Study:
    """Fit every estimator to the same replications of every design, and score it on the truth.

    Parameters
    ----------
    designs
        Functions of `seed` that return a `Sample`, by name. Set options with `functools.partial`.
    estimators
        Functions called as ``estimator(sample.data, **sample.roles)``, by name. They are given a
        `seed` if they take one. They return a fit, an `Effect`, a number, or a tuple of an estimate
        and its interval's ends.
    replications, seed
        A replication's data depend only on the seed and its number.
    executor
        Any `concurrent.futures.Executor`. By default, a thread for each core of a CPU, or all the
        GPUs of this machine.
    checkpoint
        A directory in which to save each finished batch. The same call then resumes from it.
    level
        That of the fits' intervals.
    batch_size
        The replications in one task. On a GPU, they run together if they fit in its memory.
    """
    check_count("replications", replications, 1)
    check_seed(seed)
    check_number("level", level, 0, 1)
    check_flag("progress", progress)
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    named_designs = _index_by_name("designs", designs)
    named_estimators = _index_by_name("estimators", estimators)
    # A design that cannot be drawn at all is a mistake in the call, so it is not just recorded.
    data_bytes = {
        name: _count_data_bytes(draw_sample(design, seed, 0).data)
        for name, design in named_designs.items()
    }

    cells = list(itertools.product(named_designs, named_estimators))

    def create_batch(design_name: str, name: str, numbers: tuple[int, ...]) -> Batch:
        labels = {"design": design_name, "estimator": name}
        functions = named_designs[design_name], named_estimators[name]
        return Batch(labels, *functions, numbers, seed, level, BACKEND_OVERRIDE.value)

    store = None
    if checkpoint is not None:
        definition: dict[str, Any] = {f"the design {name}": v for name, v in named_designs.items()}
        definition |= {f"the estimator {name}": v for name, v in named_estimators.items()}
        definition |= {"seed": int(seed), "level": float(level), "version": version("bayescate")}
        store = Checkpoint.open(checkpoint, definition)
        reference = [create_batch(*cell, (0,)) for cell in cells]
        store.verify_results(lambda: [rows[0] for rows in run_batches(reference, executor)])
    records = {_get_record_key(row): row for row in (store.read_records() if store else [])}
    batches = []
    for design_name, name in cells:
        numbers = [k for k in range(replications) if (design_name, name, k) not in records]
        size = batch_size or get_backend().scheduling.get_study_batch_size(
            replications,
            is_stacked(named_estimators[name]),
            data_bytes[design_name],
            len(list_devices()),
        )
        parts = itertools.batched(numbers, size)
        batches += [create_batch(design_name, name, part) for part in parts]

    total = sum(len(batch.numbers) for batch in batches)
    bar = tqdm(desc="Fitting", total=total, leave=False, disable=not progress)
    with bar, closing(run_batches(batches, executor)) as finished:
        for rows in finished:
            if store:
                store.save_records(rows)
            records |= {_get_record_key(row): row for row in rows}
            bar.update(len(rows))
    return Study.from_records([records[*cell, k] for cell in cells for k in range(replications)])


def _get_record_key(record: Record) -> tuple[Any, ...]:
    return tuple(record[name] for name in KEY_COLUMNS)


def _count_data_bytes(data: Any) -> int:
    """Estimate the size of a frame or an array from its shape."""
    return 8 * max(math.prod(getattr(data, "shape", ())), 1)


def _index_by_name(option: str, argument: Any) -> dict[str, Callable[..., Any]]:
    if isinstance(argument, Mapping):
        pairs = [(str(name), function) for name, function in argument.items()]
    else:
        functions = argument if isinstance(argument, list | tuple) else [argument]
        pairs = [(_format_function_name(function), function) for function in functions]
    if not pairs or not all(callable(function) for _, function in pairs):
        raise InputError(
            f"{option} must be functions, alone, in a list or in a dict by name. To set a "
            "function's options, use functools.partial and do not call it."
        )
    if len(named := dict(pairs)) < len(pairs):
        raise InputError(f"Two of the {option} have the same name. Pass a dict that names each.")
    return named


def _format_function_name(function: Any) -> str:
    if hasattr(function, "__name__") or not hasattr(function, "keywords"):
        return getattr(function, "__name__", type(function).__name__)
    options = [*map(repr, function.args), *(f"{k}={v!r}" for k, v in function.keywords.items())]
    return f"{_format_function_name(function.func)}({', '.join(options)})"

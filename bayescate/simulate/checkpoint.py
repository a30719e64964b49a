"""A checkpoint directory of a study's finished batches, tied to the study's definition."""

import functools
import hashlib
import json
import math
import os
import pickle
import types
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayescate.errors import InputError, format_values
from bayescate.io.atomic import write_atomically
from bayescate.simulate.replication import Record

_MANIFEST_NAME = "study.json"
_REFERENCE_NAME = "reference.json"
_RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Checkpoint:
    directory: Path

    @classmethod
    def open(cls, path: str | os.PathLike[str], definition: Mapping[str, Any]) -> "Checkpoint":
        """Create the directory, or check that it was created with the same `definition`."""
        checkpoint = cls(Path(path))
        directory = checkpoint.directory
        digests = {k: _compute_digest(v) for k, v in definition.items()}
        if not (directory / _MANIFEST_NAME).exists():
            if directory.is_file() or any(directory.glob("*.json")):
                raise InputError(
                    f"checkpoint={str(directory)!r} holds other files. Name a new directory."
                )
            directory.mkdir(parents=True, exist_ok=True)
            checkpoint._write_json(_MANIFEST_NAME, digests)
        saved_digests = checkpoint._read_json(directory / _MANIFEST_NAME)
        if changed_keys := sorted(
            k for k in {*saved_digests, *digests} if saved_digests.get(k) != digests.get(k)
        ):
            raise InputError(
                f"checkpoint={str(directory)!r} belongs to a study that differs in "
                f"{format_values(changed_keys)}. Name a new directory, or delete that one."
            )
        return checkpoint

    def verify_results(self, run_reference: Callable[[], list[Record]]) -> None:
        """Store the records of `run_reference`, or check that it reproduces the stored ones.

        This detects changes that a digest cannot, such as those to a function in another module.
        """
        path, records = self.directory / _REFERENCE_NAME, run_reference()
        if not path.exists():
            self._write_json(_REFERENCE_NAME, records)
        elif changed := _find_changed_cells(self._read_json(path), records):
            # Unseeded code differs in every run, so only its digest can be compared.
            changed -= _find_changed_cells(run_reference(), records)
            if changed:
                design, estimator = min(changed)
                raise InputError(
                    f"checkpoint={str(self.directory)!r} belongs to a study that differs in the "
                    f"results of the estimator {estimator!r} on the design {design!r}. Name a new "
                    f"directory. If only the hardware has changed, delete {path} to resume."
                )

    def read_records(self) -> list[Record]:
        return [
            row
            for path in sorted(self.directory.glob("batch-*.json"))
            for row in self._read_json(path)
        ]

    def save_records(self, records: list[Record]) -> None:
        self._write_json(f"batch-{uuid.uuid4().hex}.json", records)

    def _read_json(self, path: Path) -> Any:
        try:
            return json.loads(path.read_text("utf-8"))
        except ValueError as error:
            remedy = (
                "its directory"
                if path.name == _MANIFEST_NAME
                else "it, and its fits will run again"
            )
            raise InputError(f"{path} is damaged. Delete {remedy}.") from error

    def _write_json(self, name: str, content: Any) -> None:
        with write_atomically(self.directory / name) as file:
            file.write(json.dumps(content).encode())


def _find_changed_cells(first: list[Record], second: list[Record]) -> set[tuple[str, str]]:
    """Return the pairs of design and estimator whose records differ, apart from their times."""

    def is_equal(left: Any, right: Any) -> bool:
        if isinstance(left, float) and isinstance(right, float):
            is_nan = math.isnan(left) and math.isnan(right)
            return is_nan or math.isclose(left, right, rel_tol=_RELATIVE_TOLERANCE)
        return left == right

    left, right = ({(r["design"], r["estimator"]): r for r in each} for each in (first, second))
    return {
        cell
        for cell, record in left.items()
        for key in (record.keys() | right[cell].keys()) - {"seconds"}
        if not is_equal(record.get(key), right[cell].get(key))
    }


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(repr(_canonicalise_value(value, set())).encode()).hexdigest()


def _canonicalise_value(value: Any, visited_ids: set[int]) -> Any:
    """Return a canonical form of `value` that is the same in every process.

    A function is represented by its code, and by the global values and same-module functions that
    it references.
    """
    canonicalise = functools.partial(_canonicalise_value, visited_ids=visited_ids)
    if isinstance(value, functools.partial):
        return canonicalise([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType | types.MethodType):
        return _canonicalise_function(value, visited_ids)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, canonicalise(value.co_consts)
    if isinstance(value, Mapping):
        return sorted((repr(key), repr(canonicalise(entry))) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return [canonicalise(entry) for entry in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(canonicalise(entry)) for entry in value)
    if isinstance(value, pd.DataFrame | pd.Series):
        labels = value.columns.tolist() if value.ndim == 2 else value.name
        return labels, canonicalise(pd.util.hash_pandas_object(value).to_numpy())
    if isinstance(value, np.ndarray):
        content = pickle.dumps(value.tolist()) if value.dtype == object else value.tobytes()
        return value.shape, hashlib.sha256(content).hexdigest()
    if isinstance(value, np.random.Generator):
        return canonicalise(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return canonicalise(value.get_state())
    if isinstance(value, types.ModuleType | type):
        return value.__name__
    if hasattr(value, "__dict__") and id(value) not in visited_ids:
        visited_ids.add(id(value))
        return type(value).__name__, getattr(value, "__name__", None), canonicalise(vars(value))
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _canonicalise_function(function: Any, visited_ids: set[int]) -> Any:
    if isinstance(function, types.MethodType):
        return _canonicalise_value([function.__self__, function.__func__], visited_ids)
    is_library_function = (function.__module__ or "").partition(".")[0] == "bayescate"
    if is_library_function or id(function) in visited_ids:
        return function.__qualname__
    visited_ids.add(id(function))
    referenced_names = _collect_names(function.__code__)
    referenced_globals = {
        name: value
        for name in sorted(referenced_names & function.__globals__.keys())
        if not callable(value := function.__globals__[name])
        or isinstance(value, functools.partial)
        or getattr(value, "__module__", None) == function.__module__
    }
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    return _canonicalise_value(
        [function.__code__, defaults, cells, referenced_globals], visited_ids
    )


def _collect_names(code: types.CodeType) -> set[str]:
    """Collect the names that `code` references, including in nested code objects."""
    inner = (_collect_names(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*inner)

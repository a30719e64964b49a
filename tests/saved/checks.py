"""Helpers for the serialization tests."""

import dataclasses
import inspect
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

TESTS_DIRECTORY = Path(__file__).parents[1]
SMALL_FIT_PATH = TESTS_DIRECTORY / "saved/format_1/local_polynomial.fit"


def get_field_names(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return getattr(value, "_fields", None)


def assert_deep_equal(actual, expected, shared=None):
    """Assert recursive equality of types and values, and the same sharing of objects."""
    shared = {} if shared is None else shared
    assert type(actual) is type(expected)
    names = get_field_names(expected)
    if names is not None or isinstance(expected, np.ndarray | pd.DataFrame):
        assert shared.setdefault(id(expected), (expected, actual))[1] is actual
    if names is not None:
        for name in names:
            assert_deep_equal(getattr(actual, name), getattr(expected, name), shared)
    elif isinstance(expected, dict):
        assert_deep_equal(list(actual.items()), list(expected.items()), shared)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_deep_equal(*pair, shared)
    elif isinstance(expected, pd.DataFrame | pd.Series | pd.Index):
        first, second = (
            pd.DataFrame(index=v) if isinstance(v, pd.Index) else pd.DataFrame(v)
            for v in (actual, expected)
        )
        pd.testing.assert_frame_equal(first, second, check_exact=True, check_index_type=True)
        # pandas takes None for NaN, 1 for True, and one decimal for another of equal value.
        assert repr(actual.to_numpy(object).tolist()) == repr(expected.to_numpy(object).tolist())
    elif isinstance(expected, np.ndarray | jax.Array):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert repr(actual) == repr(expected)


def run_in_subprocess(code, *arguments):
    paths = os.pathsep.join([str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", inspect.cleandoc(code), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)

"""The frames behind the saved fits, and the methods that are called on each fit."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd

from bayescate.errors import InputError, suppress_fit_warnings

NEW_ROWS = pd.DataFrame(
    {
        "age": [19, 33, 45, 52, 68],
        "income": [0.3, np.nan, 1.1, 4.0, 0.8],
        "region": ["west", "north", "east", "south", "north"],
        "owner": [0, 1, 1, 0, 1],
        "score": [-0.3, -0.1, 0.05, 0.1, 0.3],
        "z": [1, 0, 1, 0, 0],
        "dose": [0.5, -1.0, 2.0, 0.0, 1.0],
        "chance": [0.4, 0.45, 0.5, 0.55, 0.6],
        "site": ["a", "b", "c", "unseen", "a"],
    }
)
_ROWS = 60


def _build_frame(columns, index):
    """Each column's few values in an order of its own, with no generator that could change."""
    cycled = {}
    for k, (name, values) in enumerate(columns.items()):
        values = values if isinstance(values, pd.Series) else pd.Series(values)
        order = np.arange(_ROWS) ** 2 * (k + 2) % 211 % len(values)
        cycled[name] = values.take(order).reset_index(drop=True)
    return pd.DataFrame(cycled).set_axis(index)


def build_mixed_dtype_frame():
    """Every kind of column and label that pandas holds without Arrow."""
    # Clocks in New York went back in the middle of these hours.
    hours = pd.date_range("2021-11-07 04:00", periods=4, freq="h", tz="UTC", unit="ns")
    zoned = hours.tz_convert("America/New_York") + pd.Timedelta(1, "ns")
    columns = {
        "nullable": pd.array([2**62 + 1, None, 2**62 + 3], "Int64"),
        "unsigned": pd.array([0, 255, None], "UInt8"),
        "fraction": pd.array([0.1, None, -2.5], "Float32"),
        "answer": pd.array([True, None, False], "boolean"),
        "flag": [True, False],
        "string": pd.array(["Zürich", None, "", "<NA>"], "string[python]"),
        "text": ["nan", np.nan, "東京"],
        "ordered": pd.Categorical(["low", "high", None], ["low", "unused", "high"], ordered=True),
        "unordered": pd.Categorical([30, 10, 20], [20, 30, 10]),
        "binned": pd.cut([1, 5, 9], [-np.inf, 2, 6, np.inf]),
        "day": np.array(["1900-01-01", "NaT", "2020-02-29"], "datetime64[s]"),
        "zoned": zoned,
        "offset": hours.tz_convert(dt.timezone(dt.timedelta(hours=5, minutes=30))),
        "wait": np.array([1, "NaT", 86_400_001], "timedelta64[ms]"),
        "quarter": pd.PeriodIndex(["2019Q4", None, "2021Q1"], freq="Q-MAR"),
        "date": [dt.date(1999, 12, 31), None, dt.date(2024, 2, 29)],
        "moment": pd.Series([dt.datetime(2020, 1, k, 12, 30) for k in (1, 9)], dtype=object),
        "clock": pd.Categorical([dt.time(9, 30), dt.time(17, 0, 0, 1)]),
        "price": [Decimal("1.10"), Decimal("2.5"), None],
        "sparse": pd.arrays.SparseArray([0, 0, 3]),
        "mixed": ["x", 1.5, 2, np.inf, pd.NA, pd.NaT],
        "bytes": [b"\xff", b"\x00"],
        "key": [uuid.UUID(int=7), uuid.UUID(int=2**127)],
        "month": pd.Categorical(pd.period_range("2020-01", periods=2, freq="M")),
        7: np.float32([0.5, np.nan, 2.0]),
        ("pair", 1): np.int8([-1, 0, 1]),
    }
    levels = [np.arange(_ROWS) // 20, pd.period_range("2020-01", periods=3, freq="M").repeat(20)]
    return _build_frame(columns, pd.MultiIndex.from_arrays(levels, names=["site", None]))


def build_arrow_frame():
    import pyarrow as pa

    columns = {
        "count": pa.array([2**62 + 1, None, 2**62 + 5]),
        "size": pa.array([0.5, None, -1.5], pa.float32()),
        "flag": pa.array([True, None, False]),
        "text": pa.array(["é", None, ""]),
        "label": pa.array(["b", None, "a"]).dictionary_encode(),
        "date": pa.array([dt.date(2020, 1, 1), None, dt.date(2021, 6, 1)]),
        "zoned": pa.array([1, None, 10**18 + 1], pa.timestamp("ns", "Asia/Tokyo")),
        "wait": pa.array([5, None, 90], pa.duration("s")),
        "price": pa.array([Decimal("1.10"), None, Decimal("-2.50")], pa.decimal128(5, 2)),
    }
    columns = {name: pd.arrays.ArrowExtensionArray(values) for name, values in columns.items()}
    columns["string"] = pd.array(["a", None, "b"], "string[pyarrow]")
    return _build_frame(columns, pd.date_range("2020-01-05", periods=_ROWS, freq="W", unit="s"))


FRAMES = {"awkward_frame": build_mixed_dtype_frame, "arrow_frame": build_arrow_frame}


@suppress_fit_warnings()
def compute_estimates(name, fit):
    """Return each method's result as a float array, omitting methods that the fit rejects."""
    new, by = (FRAMES[name]().iloc[::-9], "flag") if name in FRAMES else (NEW_ROWS, "owner")
    queries = {
        "ate": lambda: fit.ate().to_frame(),
        "cate": lambda: fit.cate(new).to_frame(),
        "gate": lambda: fit.gate(by).to_frame(),
        "predict": lambda: fit.predict(new).to_frame(),
        "noise_sd": lambda: fit.noise_sd(new).to_frame(),
        "random_effects": lambda: fit.random_effects().to_frame(),
        "forest_weights": lambda: fit.forest_weights(new).iloc[:, :4],
        "potential_outcomes": lambda: fit.potential_outcomes().to_frame(),
        # Its diagnostics use ranks, which rounding can change.
        "summary": lambda: fit.summary().table[["estimate", "lower", "upper"]],
    }
    result = {}
    for method_name, query in queries.items():
        try:
            if hasattr(fit, method_name):
                result[method_name] = np.asarray(query(), float)
        except InputError:
            continue
    return result


@suppress_fit_warnings()
def compute_all_outputs(name, fit):
    """Add the outputs that may differ between machines and versions, but not between processes."""
    result = compute_estimates(name, fit) | {
        "text": repr(fit),
        "subgroups": repr(fit.subgroup_tree()),
    }
    exported = fit.to_inference_data()
    for group in ("posterior", "log_likelihood", "posterior_predictive", "observed_data"):
        variables = exported[group].data_vars if group in exported else {}
        result |= {f"{group} {variable}": array.values for variable, array in variables.items()}
    return result

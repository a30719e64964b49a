"""The stored form of every type that a file may hold, through public interfaces alone."""

import datetime as dt
import functools
import uuid
import zoneinfo
from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from pandas import arrays
from pandas.tseries.frequencies import to_offset

from bayescate.io import arrow, scaled_terms, tuned_bias  # noqa: F401 (they register classes)
from bayescate.io.codecs import Codec, CodecRegistry, UnreadableError, UnsavableError, get_type_name
from bayescate.runtime.stored_classes import STORED_CLASSES

_NULLABLE_ARRAY_TYPES: dict[str, type] = {
    "b": arrays.BooleanArray,
    "i": arrays.IntegerArray,
    "u": arrays.IntegerArray,
    "f": arrays.FloatingArray,
}


def _join_object_array(items: list[Any], shape: list[int]) -> np.ndarray:
    # np.array would unpack the items that are tuples.
    return np.fromiter(items, object, len(items)).reshape(shape)


def _join_device_array(values: np.ndarray) -> jax.Array:
    with jax.enable_x64():
        return jax.device_put(values)


def _split_numpy_scalar(value: np.generic) -> tuple[str, str]:
    array = np.asarray(value)
    return array.dtype.str, array.tobytes().hex()


def _split_zone(zone: Any) -> tuple[str | None, dt.timedelta | None]:
    """Return the zone's name from zoneinfo, pytz or dateutil, or else its fixed offset."""
    file = getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or file
    if name and name in _get_zone_names():
        return name, None
    if (offset := zone.utcoffset(None)) is None:
        raise UnsavableError(
            f"a time zone of the type {get_type_name(zone)} with no standard name",
            "Convert it with tz_convert('UTC'), and refit",
        )
    return None, offset


def _join_zone(key: str | None, offset: dt.timedelta) -> dt.tzinfo:
    if key is None:
        return dt.timezone(offset)
    if key not in _get_zone_names():
        raise UnreadableError(f"uses the time zone {key!r}, which is unknown here. Install tzdata.")
    # pandas' own choice of class makes dtypes equal to those of new frames.
    return pd.DatetimeTZDtype(tz=key).tz


_get_zone_names = functools.cache(zoneinfo.available_timezones)


def _join_datetime(text: str, zone: dt.tzinfo | None, fold: int) -> dt.datetime:
    timestamp = dt.datetime.fromisoformat(text)
    timestamp = timestamp if zone is None else timestamp.astimezone(zone)
    return timestamp.replace(fold=1) if fold else timestamp


def _join_timestamp(utc: np.datetime64, zone: dt.tzinfo | None) -> pd.Timestamp:
    timestamp = pd.Timestamp(utc)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


def _get_values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _split_frame(frame: pd.DataFrame) -> tuple[pd.Index, pd.Index, list[pd.Series]]:
    return frame.index, frame.columns, [s for _, s in frame.reset_index(drop=True).items()]


def _join_frame(index: pd.Index, labels: pd.Index, columns: list[pd.Series]) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)))
    frame.index, frame.columns = index, labels
    return frame


def _join_series(values: Any, index: pd.Index, name: Hashable) -> pd.Series:
    # Without a dtype, pandas would read objects as text or dates.
    return pd.Series(values, index, values.dtype, name, copy=False)


def _split_index(index: pd.Index) -> tuple[Any, Hashable, str | None]:
    step = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    frequency = None
    with suppress(ValueError):  # A custom calendar has no name.
        if step is not None and to_offset(step.freqstr) == step:
            frequency = step.freqstr
    return _get_values(index), index.name, frequency


def _join_index(values: Any, name: Hashable, frequency: str | None) -> pd.Index:
    index: Any = pd.Index(values, values.dtype, name=name, tupleize_cols=False)
    if frequency is not None:
        with suppress(ValueError):  # pandas renames frequencies, and no result depends on one.
            index.freq = frequency
    return index


def _split_nullable(array: Any) -> tuple[np.ndarray, Bool[np.ndarray, " rows"]]:
    dtype = array.dtype.numpy_dtype
    return array.to_numpy(dtype, na_value=dtype.type(0)), array.isna()


def _split_text(array: Any) -> tuple[list[str | None], bool, bool]:
    items = array.to_numpy(object, na_value=None).tolist()
    return items, array.dtype.storage != "python", array.dtype.na_value is pd.NA


def _join_text(items: list[str | None], in_arrow: bool, nullable: bool) -> Any:
    """Build a string array, with Python storage if pyarrow is not installed."""
    missing: Any = pd.NA if nullable else np.nan
    if in_arrow:
        with suppress(ImportError):
            return pd.array(items, pd.StringDtype("pyarrow", missing))
    return pd.array(items, pd.StringDtype("python", missing))


def _join_zoned_times(utc: np.ndarray, zone: dt.tzinfo) -> Any:
    return pd.DatetimeIndex(utc).tz_localize("UTC").tz_convert(zone).array


def _join_periods(ordinals: Int[np.ndarray, " rows"], frequency: str) -> Any:
    return pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).array


_VALUE_CODECS = [
    Codec("tuple", tuple, lambda v: [list(v)], lambda items: tuple(items)),
    Codec(
        "dict",
        dict,
        lambda v: (list(v), list(v.values())),
        lambda keys, values: dict(zip(keys, values, strict=True)),
    ),
    Codec("object_array", np.ndarray, lambda v: (list(v.flat), list(v.shape)), _join_object_array),
    Codec(
        "device_array",
        jax.Array,
        lambda v: [np.asarray(v)],
        _join_device_array,
        includes_subclasses=True,
    ),
    Codec(
        "numpy_scalar",
        np.generic,
        _split_numpy_scalar,
        lambda dtype, hex: np.frombuffer(bytes.fromhex(hex), np.dtype(dtype))[0],
        includes_subclasses=True,
    ),
    Codec("non_finite", float, lambda v: [repr(v)], lambda text: float(text)),
    Codec("bytes", bytes, lambda v: [v.hex()], lambda hex: bytes.fromhex(hex)),
    Codec("decimal", Decimal, lambda v: [str(v)], lambda text: Decimal(text)),
    Codec("uuid", uuid.UUID, lambda v: [v.hex], lambda hex: uuid.UUID(hex)),
    Codec("date", dt.date, lambda v: [v.isoformat()], lambda text: dt.date.fromisoformat(text)),
    Codec("time", dt.time, lambda v: [v.isoformat()], lambda text: dt.time.fromisoformat(text)),
    Codec("datetime", dt.datetime, lambda v: (v.isoformat(), v.tzinfo, v.fold), _join_datetime),
    Codec(
        "timedelta",
        dt.timedelta,
        lambda v: [v // dt.timedelta(microseconds=1)],
        lambda microseconds: dt.timedelta(microseconds=microseconds),
    ),
    Codec("time_zone", dt.tzinfo, _split_zone, _join_zone, includes_subclasses=True),
    Codec("na", type(pd.NA), lambda v: (), lambda: pd.NA),
    Codec("nat", type(pd.NaT), lambda v: (), lambda: pd.NaT),
    Codec("timestamp", pd.Timestamp, lambda v: (v.asm8, v.tz), _join_timestamp),
    Codec("duration", pd.Timedelta, lambda v: [v.asm8], lambda value: pd.Timedelta(value)),
    Codec(
        "period",
        pd.Period,
        lambda v: (v.ordinal, v.freqstr),
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    Codec(
        "interval",
        pd.Interval,
        lambda v: (v.left, v.right, v.closed),
        lambda left, right, closed: pd.Interval(left, right, closed),
    ),
]

_FRAME_CODECS = [
    Codec("frame", pd.DataFrame, _split_frame, _join_frame, includes_subclasses=True),
    Codec(
        "series",
        pd.Series,
        lambda v: (_get_values(v), v.index, v.name),
        _join_series,
        includes_subclasses=True,
    ),
    Codec("index", pd.Index, _split_index, _join_index, includes_subclasses=True),
    Codec(
        "range_index",
        pd.RangeIndex,
        lambda v: (v.start, v.stop, v.step, v.name),
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    Codec(
        "multi_index",
        pd.MultiIndex,
        lambda v: (list(v.levels), list(v.codes), list(v.names)),
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    Codec(
        "nullable_array",
        tuple(_NULLABLE_ARRAY_TYPES.values()),
        _split_nullable,
        lambda values, missing: _NULLABLE_ARRAY_TYPES[values.dtype.kind](values, missing),
    ),
    Codec(
        "text_array",
        (arrays.StringArray, arrays.ArrowStringArray),
        _split_text,
        _join_text,
        includes_subclasses=True,
    ),
    Codec(
        "categorical_array",
        pd.Categorical,
        lambda v: (v.codes, v.categories, v.ordered),
        lambda codes, categories, ordered: pd.Categorical.from_codes(codes, categories, ordered),
    ),
    Codec(
        "zoned_time_array",
        arrays.DatetimeArray,
        lambda v: (v.tz_convert(None).to_numpy(), v.tz),
        _join_zoned_times,
    ),
    Codec(
        "period_array", arrays.PeriodArray, lambda v: (v.astype(np.int64), v.freqstr), _join_periods
    ),
    Codec(
        "interval_array",
        arrays.IntervalArray,
        lambda v: (v.left, v.right, v.closed),
        lambda left, right, closed: arrays.IntervalArray.from_arrays(left, right, closed),
    ),
    Codec(
        "sparse_array",
        arrays.SparseArray,
        lambda v: (v.to_dense(), v.fill_value, v.kind),
        lambda values, fill, layout: arrays.SparseArray(
            values, fill_value=fill, kind=layout, dtype=values.dtype
        ),
    ),
    Codec("arrow_array", arrays.ArrowExtensionArray, arrow.split_column, arrow.join_column),
]

# Importing `bayescate.models` has registered all of the library's stored classes.
_CLASS_CODECS = [Codec.from_stored_class(name, stored) for name, stored in STORED_CLASSES.items()]
CODECS = CodecRegistry([*_VALUE_CODECS, *_FRAME_CODECS, *_CLASS_CODECS])
"""Every type that a file may hold. Loading resolves names only through this table."""

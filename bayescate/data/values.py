"""Checks and conversions for the outcome and other numeric roles."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.text import find_non_numeric_labels, format_parsing_advice
from bayescate.errors import InputError, format_values
from bayescate.runtime.stored_classes import store_as

_NUMERIC_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def describe_role(role: str, values: pd.Series) -> str:
    """Name a role for a message, with its column if it has one."""
    return f"The {role}" if values.name is None else f"The {role} {values.name!r}"


def decode_categorical(values: pd.Series) -> pd.Series:
    """Replace a categorical column by its labels."""
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    return values.astype(object).infer_objects() if is_categorical else values


def get_label_sort_key(label: Hashable) -> tuple[int, float, str]:
    """A key that sorts labels of any types: numbers first, and then the rest by their text."""
    return (0, label, "") if isinstance(label, int | float) else (1, 0, str(label))


def factorize_sorted(
    values: pd.Series, missing_is_label: bool = False
) -> tuple[Int[np.ndarray, " rows"], pd.Index]:
    """Number the labels in order, and list them. A missing value comes last, or else gets -1."""
    try:
        return pd.factorize(values, sort=True, use_na_sentinel=not missing_is_label)
    except TypeError:  # Such as bytes beside numbers.
        codes, labels = pd.factorize(values, use_na_sentinel=not missing_is_label)
        keys = list(zip(labels.isna(), map(get_label_sort_key, labels), strict=True))
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return np.append(np.argsort(order), -1)[codes], labels[order]


def is_numeric(values: pd.Series) -> bool:
    return pd.api.types.infer_dtype(values, skipna=True) in _NUMERIC_TYPES


def is_numpy_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def extract_finite_columns(
    frame: pd.DataFrame, names: Iterable[Hashable]
) -> dict[Hashable, Float[np.ndarray, " rows"]]:
    """Those of the named columns that hold only finite NumPy numbers, and so need no checks.

    They are converted together, which for few rows costs far less than a Series of each.
    """
    if not frame.columns.is_unique:
        return {}
    requested, columns = set(names), zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
    indices = {
        name: index
        for index, (name, dtype) in enumerate(columns)
        if name in requested and is_numpy_number(dtype)
    }
    is_all = len(indices) == frame.shape[1]
    numeric = frame if is_all else frame.take(list(indices.values()), axis=1)
    floats = numeric.to_numpy(np.float64, copy=is_all).T
    is_finite = np.isfinite(floats).all(axis=1)
    return {name: floats[k] for k, name in enumerate(indices) if is_finite[k]}


def to_floats(role: str, values: pd.Series) -> Float[np.ndarray, " rows"]:
    """Convert to float64, with NaN for missing values. Text and infinities are errors."""
    values = decode_categorical(values)
    if not is_numeric(values) and values.notna().any():
        if pd.api.types.infer_dtype(values, skipna=True).startswith(("date", "time", "period")):
            raise InputError(
                f"{describe_role(role, values)} must hold numbers, but holds times. Convert them "
                "to time elapsed, as in (dates - start) / pandas.Timedelta(days=1)."
            )
        text = values.dropna().map(str)
        unparsable = find_non_numeric_labels(text.unique())
        count = text.isin(unparsable).sum()
        example = f", such as {format_values(unparsable, 3)} in {count:,} rows"
        raise InputError(
            f"{describe_role(role, values)} must hold numbers, but holds {values.dtype} values"
            f"{example if unparsable else ''}. {format_parsing_advice(unparsable)}."
        )
    if is_numpy_number(values.dtype):
        floats = values.to_numpy(np.float64)  # Asking for NaN would search for missing values.
    else:
        floats = values.to_numpy(np.float64, na_value=np.nan)
    if infinite_count := np.count_nonzero(np.isinf(floats)):
        raise InputError(
            f"{describe_role(role, values)} is infinite in {infinite_count:,} rows. Recode or drop "
            "them."
        )
    return floats


def reject_objects(role: str, values: pd.Series) -> None:
    """Refuse lists, complex numbers and the like, which are neither labels nor on a scale."""
    inferred_type = pd.api.types.infer_dtype(values, skipna=True)
    if inferred_type.startswith(("mixed", "unknown", "complex")):
        for value in values:
            if isinstance(value, complex) or not pd.api.types.is_hashable(value):
                raise InputError(
                    f"{describe_role(role, values)} must hold real numbers, times or labels, but "
                    f"holds a {type(value).__name__}. Convert or drop those values."
                )


def reject_missing(
    role: str, values: pd.Series, remedy: str = "Drop those rows, or fill them in."
) -> None:
    if missing := np.count_nonzero(pd.isna(values.array)):
        raise InputError(
            f"{describe_role(role, values)} is missing in {missing:,} of {len(values):,} rows. "
            f"{remedy}"
        )


def to_finite_floats(role: str, values: pd.Series) -> Float[np.ndarray, " rows"]:
    """Convert a role that must be a finite number in every row."""
    floats = to_floats(role, values)
    if np.isnan(floats).any():
        reject_missing(role, pd.Series(floats, name=values.name))
    return floats


def read_probabilities(role: str, values: pd.Series) -> Float[np.ndarray, " rows"]:
    floats = to_finite_floats(role, values)
    if invalid_count := np.sum((floats < 0) | (floats > 1)):
        raise InputError(
            f"{describe_role(role, values)} must be a probability, but lies outside [0, 1] in "
            f"{invalid_count:,} rows."
        )
    return floats


def compute_centre_and_scale(
    role: str, series: pd.Series, values: Float[np.ndarray, " rows"]
) -> tuple[float, float]:
    """The mean and standard deviation of a role that must vary."""
    if not (value_range := np.ptp(values)):
        raise InputError(f"{describe_role(role, series)} is {values[0]:g} in every row.")
    centre = values.mean()
    # Dividing first keeps the squares in range, whatever the units.
    return centre, value_range * np.std((values - centre) / value_range, ddof=1)


def read_precisions(series: pd.Series) -> Float[np.ndarray, " rows"]:
    values = to_finite_floats("precision", series).copy()
    if invalid_count := np.sum(values <= 0):
        raise InputError(
            f"{describe_role('precision', series)} must be positive, but is not in "
            f"{invalid_count:,} rows. Drop the rows that should not count."
        )
    return values


@store_as("outcome")
@dataclass(frozen=True)
class Outcome:
    """The outcome, with the float64 centre and scale that standardize it."""

    name: Hashable
    values: Float[np.ndarray, " rows"]
    centre: float
    scale: float

    @classmethod
    def from_series(cls, series: pd.Series) -> "Outcome":
        values = to_finite_floats("outcome", series).copy()
        return cls(series.name, values, *compute_centre_and_scale("outcome", series, values))

    def replace_values(self, values: Float[np.ndarray, " rows"]) -> "Outcome":
        """Return an outcome of the same name with `values`, and their own centre and scale."""
        return self.from_series(pd.Series(values, name=self.name))

    def standardize(self) -> Float[np.ndarray, " rows"]:
        return ((self.values - self.centre) / self.scale).astype(np.float32)

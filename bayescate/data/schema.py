"""The stored coding of all covariates, which matches new rows to the fit by name."""

import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.columns import (
    CategoricalColumn,
    ColumnCoding,
    ColumnSource,
    OrderedColumn,
    iterate_coded_columns,
    map_coded_columns,
    read_column,
    resolve_covariate_names,
)
from bayescate.data.table import Names, Table, to_pandas_frame
from bayescate.data.values import Outcome
from bayescate.errors import InputError, check_count, format_suggestion
from bayescate.runtime import strategy
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import NARROW_FEATURES_PER_BYTE, Features


@store_as("schema", array_column_count="array_columns")
@dataclass(frozen=True)
class Schema:
    """The mapping from covariates to binned features.

    Attributes
    ----------
    covariates
        Their codings, in the order of the features: wide, narrow, categorical.
    leading_widths
        The numbers of bins in the features that the model puts first, such as the propensity or
        the running variable.
    array_column_count
        The number of columns, if the data came as an array.
    """

    covariates: tuple[ColumnCoding, ...]
    leading_widths: tuple[int, ...] = ()
    array_column_count: int | None = None

    @classmethod
    def from_table(
        cls,
        data: Table,
        covariates: pd.DataFrame,
        outcome: Outcome | None,
        categorical: Names | None,
        max_bins: int,
        leading_widths: tuple[int, ...] = (),
    ) -> "Schema":
        schema = cls.from_table_unbinned(data, covariates, categorical)
        return replace(
            schema.fit_bins(covariates, outcome, max_bins), leading_widths=leading_widths
        )

    @classmethod
    def from_table_unbinned(
        cls, data: Table, covariates: pd.DataFrame, categorical: Names | None
    ) -> "Schema":
        """Validate the covariates and infer their types. They are not yet binned or reordered."""
        declared = resolve_covariate_names(covariates, categorical)
        codings = [read_column(values, name in declared) for name, values in covariates.items()]
        ordered = [coding for coding in codings if isinstance(coding, OrderedColumn)]
        for _ in iterate_coded_columns(ordered, covariates):
            pass
        return cls(tuple(codings), (), None if hasattr(data, "columns") else np.shape(data)[1])

    def fit_bins(self, frame: ColumnSource, outcome: Outcome | None, max_bins: int) -> "Schema":
        """Choose the bins, and put the covariates in the order of the features."""
        standardised_outcome = None if outcome is None else outcome.standardize()

        def choose_bins(coding: OrderedColumn, numbers: np.ndarray) -> OrderedColumn:
            return coding.fit_edges(numbers, max_bins, standardised_outcome)

        ordered = [c for c in self.covariates if isinstance(c, OrderedColumn)]
        codings: list[ColumnCoding] = [
            *map_coded_columns(choose_bins, ordered, frame),
            *(c for c in self.covariates if isinstance(c, CategoricalColumn)),
        ]
        codings.sort(key=_get_sort_key)
        return replace(self, covariates=tuple(codings))

    def read_frame(self, new_data: Table) -> pd.DataFrame:
        """Read new rows. An array has no names, so it must be in the training array's layout."""
        frame = to_pandas_frame(new_data)
        if not len(frame):
            raise InputError("The new data have no rows.")
        if not hasattr(new_data, "columns") and frame.shape[1] != self.array_column_count:
            raise InputError(
                "The fit matches columns by name, so pass a data frame, not an array."
                if self.array_column_count is None
                else f"The fit's array had {self.array_column_count} columns; "
                f"this has {frame.shape[1]}."
            )
        return frame

    def encode(
        self, frame: ColumnSource, leading: Int[np.ndarray, "some rows"] | int = 1
    ) -> Features:
        """Bin the covariates. `leading` holds the bins of any features that the model adds."""
        ordered = [coding for coding in self.covariates if isinstance(coding, OrderedColumn)]
        widths = [*self.leading_widths, *(coding.width for coding in ordered)]
        level_counts = [coding.width for coding in self.covariates[len(ordered) :]]
        dtype = np.min_scalar_type(max(widths + level_counts) - 1)
        bins = np.empty((len(widths) + len(level_counts), len(frame)), dtype)
        bins[: len(self.leading_widths)] = leading

        def encode_column(coding: ColumnCoding, values: np.ndarray) -> np.ndarray:
            codes = coding.assign_bins(values) if isinstance(coding, OrderedColumn) else values
            return codes.astype(dtype)

        columns = map_coded_columns(encode_column, self.covariates, frame)
        for index, values in enumerate(columns, len(self.leading_widths)):
            bins[index] = values
        num_narrow, narrow_width = _choose_narrow_features([coding.width for coding in ordered])
        return Features(
            bins,
            num_ordered=len(widths),
            ordered_width=_round_up_to_power_of_two(max(widths, default=1)),
            category_width=_round_up_to_power_of_two(max(level_counts)) if level_counts else 0,
            has_missing=any(coding.has_missing for coding in ordered),
            num_narrow=num_narrow,
            narrow_width=narrow_width,
        )

    def get_feature_indices(self, names: Iterable[Hashable]) -> list[int]:
        offset = len(self.leading_widths)
        index_by_name = {coding.name: index for index, coding in enumerate(self.covariates, offset)}
        return [index_by_name[name] for name in names]

    def arrange_feature_weights(
        self, weight_by_name: Mapping[Hashable, float], leading: float | Sequence[float]
    ) -> Float[np.ndarray, " features"]:
        """Arrange the weights of `weight_by_name` in feature order. Unlisted covariates get 1."""
        names = [coding.name for coding in self.covariates]
        for name in weight_by_name.keys() - names:
            raise InputError(
                f"feature_weights names {name!r}, which is not a covariate."
                + format_suggestion(name, names)
            )
        leading_weights = np.broadcast_to(leading, len(self.leading_widths))
        weights = [weight_by_name.get(name, 1) for name in names]
        return np.array([*leading_weights, *weights], np.float32)


def resolve_max_bins(max_bins: int | None, covariates: pd.DataFrame) -> int:
    if max_bins is None:
        row_count, column_count = covariates.shape
        return strategy.get_default_max_bins(strategy.get_padded_rows(row_count), column_count)
    check_count("max_bins", max_bins, 16, 256)
    return int(max_bins)


def _get_sort_key(coding: ColumnCoding) -> int:
    """Order the features as wide, then narrow by decreasing width, then categorical."""
    if isinstance(coding, CategoricalColumn):
        return len(NARROW_FEATURES_PER_BYTE) + 1
    return sum(coding.width <= width for width in NARROW_FEATURES_PER_BYTE)


def _choose_narrow_features(widths: Sequence[int]) -> tuple[int, int]:
    """Return `num_narrow` and `narrow_width`: the packing that leaves the fewest bytes in a row."""
    packings = []
    for width, per_byte in NARROW_FEATURES_PER_BYTE.items():
        count = len(list(takewhile(partial(operator.ge, width), reversed(widths))))
        # A single narrow feature saves too little to justify compiling a separate path.
        count *= count > 1
        byte_count = len(widths) - count + math.ceil(count / per_byte)
        # A tie goes to the packing with more features, since each has fewer cuts to score.
        packings.append((byte_count, -count, width))
    _, negative_count, width = min(packings)
    return -negative_count, width


def _round_up_to_power_of_two(width: int) -> int:
    """Round up to a power of two, so that similar data sets share a program."""
    return max(8, 1 << (width - 1).bit_length())

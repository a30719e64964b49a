"""The labels of the groups that share a random effect."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Real

from bayescate.data.values import (
    decode_categorical,
    describe_role,
    factorize_sorted,
    reject_missing,
)
from bayescate.errors import InputError
from bayescate.runtime.stored_classes import store_as

NEW_GROUP = -1


@store_as("groups")
@dataclass(frozen=True)
class Groups:
    """Group labels in sorted order. A group's code is its index in `labels`.

    Attributes
    ----------
    is_marginalized
        Whether questions about covariates average over the random effects. They do not in a fit
        that was saved before format 6.
    """

    name: Hashable
    labels: pd.Index
    is_marginalized: bool = True

    @classmethod
    def from_series(cls, series: pd.Series) -> "Groups":
        reject_missing("group", series)
        labels = factorize_sorted(decode_categorical(series))[1]
        if not 1 < len(labels) < len(series):
            raise InputError(
                f"{describe_role('group', series)} has {len(labels):,} labels in {len(series):,} "
                "rows. random_effects needs at least two groups, and some with several rows."
            )
        return cls(series.name, pd.Index(labels, name=series.name))

    def encode(self, series: pd.Series) -> Int[np.ndarray, " rows"]:
        """Return each row's group index, or `NEW_GROUP` for a label not in the training data."""
        reject_missing("group", series)
        return self.labels.get_indexer(pd.Index(decode_categorical(series))).astype(np.int32)

    def find_varying(
        self, group: Int[np.ndarray, " rows"], values: Real[np.ndarray, " rows"]
    ) -> Bool[np.ndarray, " groups"]:
        """Return whether each group has more than one of `values`."""
        last_value = np.zeros(len(self.labels), values.dtype)
        last_value[group] = values
        return np.bincount(group, values != last_value[group], len(self.labels)) > 0

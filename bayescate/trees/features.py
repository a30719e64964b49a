"""Binned covariates, the only input format of the trees."""

from dataclasses import replace

import equinox as eqx
import numpy as np
from jaxtyping import Array, Int, UInt

from bayescate.runtime.stored_classes import store_as

MISSING_BIN = 0
NARROW_FEATURES_PER_BYTE = {4: 4, 16: 2}
"""By `narrow_width`, the number of features that a CPU packs into one byte."""


@store_as("features")
class Features(eqx.Module):
    """Bin indices, one row for each feature, with the ordered features first.

    An ordered feature reserves bin 0 for missing values and numbers the rest upwards from 1. A
    categorical feature numbers its levels from 0; "missing" is one of its levels.

    Attributes
    ----------
    ordered_width, category_width
        Histogram widths: every bin index is below the width for its kind.
    has_missing
        Whether any ordered feature uses the missing bin.
    num_narrow, narrow_width
        The last `num_narrow` ordered features have bins below `narrow_width`, which is 4 or 16.
        These take a faster path to the same result.
    """

    bins: UInt[Array | np.ndarray, "features rows"]
    num_ordered: int = eqx.field(static=True)
    ordered_width: int = eqx.field(static=True)
    category_width: int = eqx.field(static=True, default=0)
    has_missing: bool = eqx.field(static=True, default=False)
    num_narrow: int = eqx.field(static=True, default=0)
    narrow_width: int = eqx.field(static=True, default=4)

    @property
    def num_features(self) -> int:
        return self.bins.shape[-2]

    @property
    def num_rows(self) -> int:
        return self.bins.shape[-1]

    @property
    def num_wide(self) -> int:
        return self.num_ordered - self.num_narrow

    @property
    def num_categorical(self) -> int:
        return self.num_features - self.num_ordered

    @property
    def category_words(self) -> int:
        """Number of 32-bit words in a bitset of levels."""
        return -(-self.category_width // 32)

    def pad_rows(self, num_rows: int) -> "Features":
        """Pad to `num_rows` in NumPy by repeating rows, as runs of equal bins are slow to sum."""
        padding = [(0, 0), (0, num_rows - self.num_rows)]
        return replace(self, bins=np.pad(np.asarray(self.bins), padding, mode="wrap"))

    def disable_narrow_features(self) -> "Features":
        """Treat every ordered feature as wide."""
        return replace(self, num_narrow=0, narrow_width=4)

    def select_rows(self, row_indices: slice | np.ndarray) -> "Features":
        return replace(self, bins=self.bins[:, row_indices])

    def replace_first_feature(self, bins: Int[Array | np.ndarray, " rows"]) -> "Features":
        """Replace feature 0's bins, in NumPy or in JAX."""
        namespace = self.bins.__array_namespace__()
        return replace(
            self, bins=namespace.concat([bins[None].astype(self.bins.dtype), self.bins[1:]])
        )

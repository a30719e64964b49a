"""Pad arrays to the few sizes for which functions are compiled."""

from typing import Any

import numpy as np

from bayescate.runtime import strategy


def pad_axis(values: np.ndarray, length: int | None = None, axis: int = -1) -> Any:
    """Pad `axis` with zeros to `length`, or by default to the next padded row count."""
    shape = list(values.shape)
    shape[axis] = strategy.get_padded_rows(shape[axis]) if length is None else length
    padded = np.zeros_like(values, shape=shape, subok=False)
    padded[tuple(map(slice, values.shape))] = values
    return padded

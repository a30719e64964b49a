"""The few operations in which NumPy on the host and JAX on the device differ.

Formulas over draws are written once, with these and the array's own namespace.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special


def get_namespace(values: Any) -> ModuleType:
    return jnp if isinstance(values, jax.Array) else np


def get_special_functions(values: Any) -> ModuleType:
    return jax.scipy.special if isinstance(values, jax.Array) else scipy.special


def to_float32(values: Any) -> Any:
    return get_namespace(values).float32(values)


def promote_on_host(values: Any) -> Any:
    """Convert NumPy arrays to float64. On the device, where that is slow, keep float32."""
    return values if isinstance(values, jax.Array) else np.asarray(values, np.float64)


def sort_columns(values: Any) -> Any:
    """Return the sorted columns of a matrix as rows."""
    if isinstance(values, jax.Array):
        return jnp.sort(values.T, axis=1, stable=False)
    # Sorting contiguous rows is vectorised, and several times faster than `np.quantile`.
    rows = values.T.copy()
    rows.sort(axis=1)
    return rows

"""Scoped float64 for the learners, which leaves JAX's global default unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from bayescate.errors import InputError


def is_traced(*arguments: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))


@contextmanager
def enable_float64(*arguments: object) -> Iterator[None]:
    """Enable float64. Raise if an enclosing transformation has cast `arguments` to float32."""
    if is_traced(arguments) and jax.dtypes.canonicalize_dtype(float) != "float64":
        raise InputError(
            "This function works in float64, but jit and vmap round their arguments to float32. "
            "Call the transformed function inside `with jax.enable_x64():`."
        )
    with jax.enable_x64():
        yield

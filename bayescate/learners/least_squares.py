"""Normal equations that may be singular."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

COLLINEARITY_TOLERANCE = 1e-10
"""A column is collinear if at most this fraction of its sum of squares is unexplained."""


def sweep_columns(
    gram: Float[Array, "columns columns"], min_pivot: Float[Array, " first"]
) -> tuple[Float[Array, "columns columns"], Bool[Array, " first"]]:
    """Regress the other columns of a Gram matrix on the first few, by the sweep operator.

    The result's blocks are the negated inverse for the first columns, the slopes, and the residual
    cross-products. A column is dropped, and set to zero, if its residual sum of squares given the
    retained columns before it is at most its `min_pivot`. Also returns the mask of retained
    columns.
    """
    indices = jnp.arange(len(gram))

    def eliminate_column(matrix: Array, index: Array) -> tuple[Array, Array]:
        pivot, is_pivot = matrix[index, index], indices == index
        is_independent = pivot > min_pivot[index]
        pivot_row = jnp.where(is_pivot, -1, matrix[index])
        remainder = jnp.where(is_pivot[:, None] | is_pivot, 0, matrix)
        inverse = jnp.where(is_independent, 1 / pivot, 0)
        return remainder - jnp.outer(pivot_row, pivot_row) * inverse, is_independent

    return jax.lax.scan(eliminate_column, gram, indices[: len(min_pivot)])


def invert_independent_columns(
    gram: Float[Array, "columns columns"], min_pivot: Float[Array, " columns"]
) -> tuple[Float[Array, "columns columns"], Bool[Array, " columns"]]:
    """Invert `gram` on the columns that `sweep_columns` retains. Also return their mask."""
    swept, is_retained = sweep_columns(gram, min_pivot)
    return -swept, is_retained

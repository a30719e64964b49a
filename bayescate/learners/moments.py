"""Cross-products by fold: a regression's sufficient statistics, from one pass over the rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import gather_values
from bayescate.learners.least_squares import COLLINEARITY_TOLERANCE, invert_independent_columns
from bayescate.trees.deep.lists import list_rows

_FLOAT32_COLLINEARITY_TOLERANCE = 1e-5


class Moments(NamedTuple):
    """Cross-products of the penalised columns and the response, net of the unpenalised columns.

    The response is the last column. Fit 0 uses every row, and fit k + 1 holds out fold k.

    Attributes
    ----------
    training
        Means over each fit's rows.
    held_out
        Sums over each fold, for the fit that holds it out, with weights that sum to `fold_weights`.
    slopes
        Each fit's regression of these columns on the unpenalised ones.
    """

    training: Float[Array, "fits columns columns"]
    held_out: Float[Array, "folds columns columns"]
    slopes: Float[Array, "fits unpenalised columns"]
    fold_weights: Float[Array, " folds"]

    @classmethod
    def from_sums(
        cls,
        sums: Float[Array, "folds all all"],
        fold_weights: Float[Array, " folds"],
        num_unpenalised: int,
        num_responses: int = 1,
    ) -> "Moments":
        """Build from `compute_fold_products`, whose last columns are the responses."""
        shared_count, fits = sums.shape[-1] - num_responses, jnp.arange(len(sums) + 1)
        held_out_sums = jnp.concatenate([jnp.zeros_like(sums[:1]), sums])

        def select_response(products: Array, fit: Array) -> Array:
            response_index = shared_count + jnp.minimum(fit, num_responses - 1)
            rows = jnp.concatenate([products[:shared_count], products[response_index][None]])
            response = rows[:, response_index][:, None]
            return jnp.concatenate([rows[:, :shared_count], response], axis=1)

        training = jax.vmap(select_response)(sums.sum(axis=0) - held_out_sums, fits)
        training /= (1 - jnp.append(0, fold_weights))[:, None, None]
        count = num_unpenalised
        slopes, training = jax.vmap(lambda gram: _partial_out_columns(gram, count))(training)
        held_out = jax.vmap(select_response)(sums, fits[1:])
        held_out = held_out[:, :, count:] - held_out[:, :, :count] @ slopes[1:]
        held_out = held_out[:, count:] - slopes[1:].mT @ held_out[:, :count]
        return cls(training, held_out, slopes, fold_weights)

    def compute_fold_losses(
        self, coefficients: Float[Array, "fits *path features"]
    ) -> Float[Array, " folds *path"]:
        """Compute each fold's contribution to the held-out mean squared error."""
        contrast = _make_residual_coefficients(coefficients[1:])
        return jnp.einsum("k...i,kij,k...j->k...", contrast, self.held_out, contrast)

    def compute_unpenalised_coefficients(
        self, coefficients: Float[Array, "fits *path features"]
    ) -> Float[Array, "fits *path unpenalised"]:
        """Compute the unpenalised columns' coefficients, given the penalised `coefficients`."""
        contrast = _make_residual_coefficients(coefficients)
        return jnp.einsum("k...i,kui->k...u", contrast, self.slopes)


def compute_fold_products(
    blocks: list[Float[Array, "rows some"]],
    weight: Float[Array, " rows"],
    fold: Int[Array, " rows"],
    num_folds: int,
) -> Float[Array, "folds all all"]:
    """Compute each fold's weighted cross-products of `blocks`. Every row must be finite."""

    def compute_products(rows: Int[Array, " block"], weight: Float[Array, " block"]) -> Array:
        matrix = jnp.hstack([gather_values(block, rows) for block in blocks])
        matrix *= jnp.sqrt(weight)[:, None]
        return get_backend().regression.compute_gram(matrix)

    def sum_fold(fold_index: Array) -> Array:
        return sum_weighted_blocks(compute_products, jnp.where(fold == fold_index, weight, 0))

    return get_backend().regression.map_folds(sum_fold, jnp.arange(num_folds))


def sum_weighted_blocks(
    compute_terms: Callable[[Array, Array], Array], weight: Float[Array, " rows"]
) -> Array:
    """Sum `compute_terms(rows, weights)` over blocks of rows. Zero weights must contribute 0."""
    regression = get_backend().regression
    block_size = regression.get_table_rows(len(weight))
    row_count: Array | int = len(weight)
    if regression.skips_zero_weights:
        row_indices, row_count = list_rows(weight > 0, len(weight) + block_size)

    def sum_block(step: Array | int) -> Array:
        positions = step * block_size + jnp.arange(block_size)
        if regression.skips_zero_weights:
            rows = jax.lax.dynamic_slice_in_dim(row_indices, step * block_size, block_size)
        else:
            rows = jnp.minimum(positions, row_count - 1)
        return compute_terms(rows, jnp.where(positions < row_count, gather_values(weight, rows), 0))

    zeros = jnp.zeros_like(jax.eval_shape(sum_block, 0), float)
    block_count = -(-row_count // block_size)
    return jax.lax.fori_loop(0, block_count, lambda step, sums: sums + sum_block(step), zeros)


def compute_fold_weights(
    weight: Float[Array, " rows"], fold: Int[Array, " rows"], num_folds: int
) -> Float[Array, " folds"]:
    return (fold == jnp.arange(num_folds)[:, None]) @ weight


def _make_residual_coefficients(
    coefficients: Float[Array, "*fits features"],
) -> Float[Array, "*fits columns"]:
    return jnp.concatenate([-coefficients, jnp.ones_like(coefficients[..., :1])], axis=-1)


def _partial_out_columns(
    gram: Float[Array, "all all"], unpenalised_count: int
) -> tuple[Float[Array, "first rest"], Float[Array, "rest rest"]]:
    """Regress on the leading `unpenalised_count` columns. Return slopes and residual products."""
    is_double = gram.dtype == jnp.float64
    tolerance = COLLINEARITY_TOLERANCE if is_double else _FLOAT32_COLLINEARITY_TOLERANCE
    first, rest = slice(unpenalised_count), slice(unpenalised_count, None)
    min_pivots = tolerance * jnp.diag(gram)
    inverse, _ = invert_independent_columns(gram[first, first], min_pivots[first])
    slopes = inverse @ gram[first, rest]
    residual_products = gram[rest, rest] - gram[rest, first] @ slopes
    has_variance = jnp.diag(residual_products) > min_pivots[rest]
    return slopes, residual_products * (has_variance[:, None] & has_variance)

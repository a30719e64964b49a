"""Kernel-weighted polynomial fits on each side of a cutoff."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayescate.learners.least_squares import COLLINEARITY_TOLERANCE, sweep_columns
from bayescate.learners.local_polynomial.sorted_rows import RowBlock, SortedRows, map_windows

RESPONSE_COUNT = 2


class Kernel(NamedTuple):
    """The weight ``1 - linear |u| - quadratic u^2`` on [-1, 1].

    Attributes
    ----------
    reference
        The constant of its normal-reference bandwidth for a density.
    """

    linear: float
    quadratic: float
    reference: float

    def __call__[Values: (Array, np.ndarray)](
        self, distance: Values, bandwidth: Values | float
    ) -> Values:
        absolute_distance = abs(distance)
        u = absolute_distance / bandwidth
        # XLA divides by multiplying with a reciprocal, so u may miss 1 for a row on the edge.
        edge_weight = (absolute_distance == bandwidth) * (1 - self.linear - self.quadratic)
        weight = 1 - u * (self.linear + self.quadratic * u)
        return (absolute_distance < bandwidth) * weight + edge_weight


KERNELS = {
    "triangular": Kernel(1.0, 0.0, 2.576),
    "epanechnikov": Kernel(0.0, 1.0, 2.34),
    "uniform": Kernel(0.0, 0.0, 1.843),
}


class WindowFits(NamedTuple):
    """Two fits on each side, of every column by a polynomial in distance / bandwidth.

    The leading axes are the fit and the side. The terms above a fit's order are zero, so that all
    orders share a program.

    Attributes
    ----------
    row_count
        The number of rows with a positive weight.
    inverse
        The inverse of the polynomial terms' weighted Gram matrix.
    bias_coefficients
        The bias in the first fit's coefficients per unit of the next power, which it omits.
    residual_products, sum_of_squares
        The first fit's weighted residual cross-products, and its columns' weighted sums of squares.
    """

    bandwidth: Float[Array, "2 2"]
    order: Int[Array, " 2"]
    row_count: Int[Array, "2 2"]
    inverse: Float[Array, "2 2 terms terms"]
    coefficients: Float[Array, "2 2 columns terms"]
    bias_coefficients: Float[Array, "2 terms"]
    residual_products: Float[Array, "2 columns columns"]
    sum_of_squares: Float[Array, "2 columns"]

    def select_term(self, fit: int, power: Int[Array, ""] | int) -> Bool[Array, "2 terms"]:
        """Return loadings that select the coefficient of `power` in `fit`."""
        is_power = jnp.arange(self.bias_coefficients.shape[-1]) == power
        return is_power & (np.arange(2) == fit)[:, None]

    def compute_adjustment(
        self, is_pooled: Bool[Array, ""]
    ) -> tuple[Float[Array, "2 2 columns"], Bool[Array, "2 covariates"]]:
        """Compute, by side, the column weights of the covariate-adjusted outcome and treatment.

        The covariates' slopes come from that side's first fit or, if `is_pooled`, from both sides'.
        Also returns the mask of covariates not collinear with the trend or with earlier covariates.
        """
        residual_products, sum_of_squares = (
            jnp.where(is_pooled, by_side[0] + by_side[1], by_side)
            for by_side in (self.residual_products, self.sum_of_squares)
        )
        return jax.vmap(_partial_out_covariates)(residual_products, sum_of_squares)


def fit_windows(
    rows: SortedRows,
    kernel: Kernel,
    bandwidths: Float[Array, "2 2"],
    order: Int[Array, ""],
    max_order: int,
) -> WindowFits:
    """Fit polynomials of this order and of the next, at bandwidths given by fit and side."""
    term_count, orders = max_order + 1, order + np.arange(2)
    row_count = rows.count_rows_where(lambda distance: kernel(distance, bandwidths) > 0)

    def compute_gram(fit: Array, side: Array) -> Float[Array, "width width"]:
        """Compute a window's Gram matrix of the polynomial terms followed by the columns."""
        bandwidth, width = bandwidths[fit, side], term_count + len(rows.origin)

        def add_block(gram: Array, block: RowBlock) -> Array:
            u = block.distance / bandwidth
            matrix = jnp.vstack([*(u**power for power in range(term_count)), block.columns.T])
            return gram + (matrix * (kernel(block.distance, bandwidth) * block.weight)) @ matrix.T

        return rows.reduce_window(side, row_count[fit, side], add_block, jnp.zeros((width, width)))

    gram = map_windows(compute_gram, row_count.shape)
    min_pivot = jnp.where(np.arange(term_count) <= orders[:, None], 0, jnp.inf)
    swept, _ = jax.vmap(jax.vmap(sweep_columns, (0, None)))(gram, min_pivot)
    inverse = -swept[..., :term_count, :term_count]
    coefficients = swept[..., term_count:, :term_count]
    first_gram = gram[0]
    bias_coefficients = (inverse[0] * first_gram[:, order + 1, None, :term_count]).sum(axis=2)
    squares = first_gram.diagonal(axis1=1, axis2=2)[:, term_count:]
    products = swept[0, :, term_count:, term_count:]
    return WindowFits(
        bandwidths, orders, row_count, inverse, coefficients, bias_coefficients, products, squares
    )


def _partial_out_covariates(
    residual_products: Float[Array, "columns columns"], sum_of_squares: Float[Array, " columns"]
) -> tuple[Float[Array, "2 columns"], Bool[Array, " covariates"]]:
    count = RESPONSE_COUNT
    if len(sum_of_squares) == count:
        return jnp.eye(count), jnp.zeros(0, bool)
    covariates_first = jnp.roll(residual_products, -count, (0, 1))
    min_pivots = COLLINEARITY_TOLERANCE * sum_of_squares[count:]
    swept, is_retained = sweep_columns(covariates_first, min_pivots)
    return jnp.hstack([np.eye(count), -swept[-count:, :-count]]), is_retained

"""Weighted sums of local polynomials' coefficients, and their sandwich variances."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import sum_terms
from bayescate.learners.local_polynomial.neighbours import compute_neighbour_residuals
from bayescate.learners.local_polynomial.sorted_rows import RowBlock, SortedRows, map_windows
from bayescate.learners.local_polynomial.windows import Kernel, WindowFits


class Contrasts(NamedTuple):
    """For each of two targets, a pair of weighted sums of each side's coefficients.

    With clusters, a pair's first member takes its residuals from the first fit, and its second
    from the second.

    Attributes
    ----------
    combination
        The weights of the columns that make a target.
    loadings
        The weights of the coefficients that make a member.
    row_count
        The row count of the window that gives the variance. With zero, no rows are read.
    """

    combination: Float[Array, "targets sides columns"]
    loadings: Float[Array, "members sides fits terms"]
    row_count: Int[Array, "targets members sides"]


class ContrastEstimates(NamedTuple):
    """The values of contrasts, with their variances from nearest neighbours or from clusters.

    Attributes
    ----------
    cluster_terms
        With clusters, independent influence terms whose squares sum to the variance.
    """

    value: Float[Array, "targets members sides"]
    variance: Float[Array, "targets members sides"]
    cluster_terms: Float[Array, "targets members sides clusters"] | None


def evaluate_contrasts(
    rows: SortedRows, kernel: Kernel, fits: WindowFits, contrasts: Contrasts
) -> ContrastEstimates:
    """Evaluate the contrasts of these fits, and read their windows for the variances."""
    # Sums of products, unlike `einsum`, compile to one kernel each.
    inverse, coefficients = fits.inverse.swapaxes(0, 1), fits.coefficients.swapaxes(0, 1)
    trends = (contrasts.combination[:, :, None, :, None] * coefficients).sum(axis=3)
    smoothers = (contrasts.loadings[..., None, :] * inverse).sum(axis=4)

    def compute_variance(target: Array, member: Array, side: Array) -> tuple[Array, Array | None]:
        row_count = contrasts.row_count[target, member, side]
        combination, bandwidths = contrasts.combination[target, side], fits.bandwidth[:, side]
        row_sum = _RowSum(side, row_count, combination, kernel, bandwidths, smoothers[member, side])
        if rows.table.cluster is None:
            return row_sum.compute_neighbour_variance(rows), None
        trend, order = trends[target, side, member], fits.order[member]
        influence_terms = row_sum.compute_cluster_terms(rows, trend, bandwidths[member], order)
        return influence_terms @ influence_terms, influence_terms

    value = (trends[:, None] * contrasts.loadings).sum(axis=(3, 4))
    return ContrastEstimates(value, *map_windows(compute_variance, contrasts.row_count.shape))


class _RowSum(NamedTuple):
    """One contrast as a sum over a window's rows. Each fit adds a kernel times a polynomial."""

    side: Int[Array, ""]
    row_count: Int[Array, ""]
    combination: Float[Array, " columns"]
    kernel: Kernel
    bandwidths: Float[Array, " fits"]
    smoothers: Float[Array, "fits terms"]

    def compute_weights(self, block: RowBlock) -> Float[Array, " rows"]:
        return block.weight * sum_terms(
            self.kernel(block.distance, bandwidth)
            * _evaluate_polynomial(smoother, block.distance / bandwidth)
            for smoother, bandwidth in zip(self.smoothers, self.bandwidths, strict=True)
        )

    def compute_neighbour_variance(self, rows: SortedRows) -> Float[Array, ""]:
        point_range = rows.get_end_points(self.side, self.row_count)

        def add_block(variance: Array, block: RowBlock) -> Array:
            influence_terms = self.compute_weights(block) * compute_neighbour_residuals(
                rows.points, block.point, block.columns, self.combination, point_range
            )
            return variance + influence_terms @ influence_terms

        return rows.reduce_window(self.side, self.row_count, add_block, jnp.zeros(()))

    def compute_cluster_terms(
        self,
        rows: SortedRows,
        trend: Float[Array, " terms"],
        bandwidth: Float[Array, ""],
        order: Int[Array, ""],
    ) -> Float[Array, " clusters"]:
        """Sum each cluster's weighted residuals from `trend`, with the CR1 correction."""

        def add_block(influence_terms: Array, block: RowBlock) -> Array:
            assert block.cluster is not None
            fitted = _evaluate_polynomial(trend, block.distance / bandwidth)
            residuals = block.columns @ self.combination - fitted
            terms = self.compute_weights(block) * residuals
            return get_backend().reductions.add_by_index(influence_terms, block.cluster, terms)

        zeros = jnp.zeros_like(rows.table.weight)
        influence_terms = rows.reduce_window(self.side, self.row_count, add_block, zeros)
        size = self.row_count.astype(float)
        cluster_count = rows.count_clusters(self.side, self.row_count)
        correction = (size - 1) / (size - order - 1) * cluster_count / (cluster_count - 1)
        return influence_terms * jnp.sqrt(correction)


def _evaluate_polynomial(
    coefficients: Float[Array, " terms"], u: Float[Array, " rows"]
) -> Float[Array, " rows"]:
    return sum_terms(coefficient * u**power for power, coefficient in enumerate(coefficients))

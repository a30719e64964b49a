"""Clustered variances at a cutoff: bias-reduced, with Satterthwaite's degrees of freedom.

As in CR2 (Bell and McCaffrey, 2002), the variance is unbiased under a working model. As in Imbens
and Kolesar (2016), that model has estimated intraclass correlations. Each cluster's influence term
is rescaled by one factor, which equals CR2's matrix if its rows have the same regressors. The term
sums over both sides: a shock that they share cancels, and an effect that varies by cluster adds.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from bayescate.models.rdd.local_polynomial.linear_form import LinearForm

# Below this share of its variance, a cluster's residual term is rounding error.
_MIN_RESIDUAL_SHARE = 1e-8


class ClusterVariance(NamedTuple):
    """The variance of a weighted sum of the rows' responses.

    Attributes
    ----------
    correction
        The part of `variance` that the sandwich with no rescaling omits.
    terms
        The influence term of each of `clusters`.
    design_effects
        By side, the variance of the weighted mean residual over that for independent rows.
    """

    variance: float
    correction: float
    degrees_of_freedom: float
    clusters: Int[np.ndarray, " clusters"]
    terms: Float[np.ndarray, " clusters"]
    design_effects: Float[np.ndarray, " 2"]


class _WorkingCovariance(NamedTuple):
    """A variance for each side, and a cluster's correlations within a side and across the cutoff.

    Attributes
    ----------
    membership
        The indicators of the cells. A cell has the index 2 * cluster + side.
    """

    membership: csr_array
    cell_index: Int[np.ndarray, " rows"]
    row_sd: Float[np.ndarray, " rows"]
    correlation: float
    cross_correlation: float

    @classmethod
    def from_residuals(cls, form: LinearForm, cluster_index: Int[np.ndarray, " rows"]) -> Self:
        """Estimate the correlations from the weighted products of standardised residuals."""
        row_count, cell_index = len(cluster_index), 2 * cluster_index + form.assigned
        shape = 2 * (cluster_index.max() + 1), row_count
        membership = csr_array((np.ones(row_count), (cell_index, np.arange(row_count))), shape)
        row_sd = np.sqrt(form.compute_side_means(form.residuals**2))[cell_index % 2]
        standardised = form.residuals / np.where(row_sd > 0, row_sd, 1)

        def sum_pair_products(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " 2"]:
            sums = membership @ values
            return np.array([np.sum(sums**2 - membership @ values**2), sums[::2] @ sums[1::2]])

        pair_weights = sum_pair_products(form.weight * (row_sd > 0))
        products = sum_pair_products(form.weight * standardised)
        within, across = products / np.where(pair_weights > 0, pair_weights, np.inf)
        within = np.clip(within, 0, 1)
        return cls(membership, cell_index, row_sd, within, np.clip(across, -within, within))

    def multiply_columns(
        self, values: Float[np.ndarray, "rows columns"]
    ) -> Float[np.ndarray, "rows columns"]:
        scaled = self.row_sd[:, None] * values
        sums = self.membership @ scaled
        shared = self.correlation * sums[self.cell_index]
        shared += self.cross_correlation * sums[self.cell_index ^ 1]
        return self.row_sd[:, None] * ((1 - self.correlation) * scaled + shared)

    def compute_design_effects(self, form: LinearForm) -> Float[np.ndarray, " 2"]:
        cell_weight = (self.membership @ form.weight)[self.cell_index]
        cell_size = form.compute_side_means(cell_weight) / form.compute_side_means(form.weight)
        return 1 + self.correlation * (cell_size - 1)


def estimate_cluster_variance(
    form: LinearForm, cluster: Int[np.ndarray, " rows"], multipliers: Float[np.ndarray, " rows"]
) -> ClusterVariance:
    """Estimate the variance of the sum of `multipliers` times the response."""
    clusters, cluster_index = np.unique(cluster, return_inverse=True)
    membership = csr_array((np.ones(len(cluster)), (cluster_index, np.arange(len(cluster)))))
    covariance = _WorkingCovariance.from_residuals(form, cluster_index)
    # If every residual is zero, so is the variance, but the degrees of freedom are still defined.
    has_residuals = covariance.row_sd.any()
    if not has_residuals:
        covariance = covariance._replace(row_sd=np.ones(len(cluster)))

    # The residual terms have the working covariance diag(variances) + left right' + right left'.
    projector = form.projector
    correlated = covariance.multiply_columns(multipliers[:, None])
    variances = membership @ (multipliers * correlated[:, 0])
    left = membership @ (multipliers[:, None] * form.regressors)
    right = left @ (projector.T @ covariance.multiply_columns(projector)) / 2
    right -= membership @ (correlated * projector)
    residual_variances = variances + 2 * (left * right).sum(axis=1)
    is_estimable = residual_variances > _MIN_RESIDUAL_SHARE * variances.clip(0)
    factors = np.sqrt(variances.clip(0) / np.where(is_estimable, residual_variances, np.inf))
    unscaled_terms = membership @ (multipliers * form.residuals)
    terms = factors * unscaled_terms
    # A cluster that the regression fits exactly gets the working model's variance.
    variance = np.where(is_estimable, terms**2, has_residuals * variances).sum()

    diagonal = np.where(is_estimable, factors**2 * variances, variances)
    degrees_of_freedom = _match_chi_squared(
        diagonal, factors[:, None] * left, factors[:, None] * right
    )
    correction = max(variance - unscaled_terms @ unscaled_terms, 0)
    design_effects = covariance.compute_design_effects(form)
    return ClusterVariance(
        variance, correction, degrees_of_freedom, clusters, terms, design_effects
    )


def _match_chi_squared(
    diagonal: Float[np.ndarray, " clusters"],
    left: Float[np.ndarray, "clusters columns"],
    right: Float[np.ndarray, "clusters columns"],
) -> float:
    """Return tr(G)^2 / tr(G^2) for G = diag(`diagonal`) + left right' + right left'."""
    scale = np.abs(diagonal).max() or 1  # Variances of tiny outcomes would underflow when squared.
    diagonal, right = diagonal / scale, right / scale
    update, cross = 2 * (left * right).sum(axis=1), left.T @ right
    low_rank = np.sum(cross * cross.T) + np.sum((left.T @ left) * (right.T @ right))
    squared_norm = diagonal @ (diagonal + 2 * update) + 2 * low_rank
    if squared_norm <= 0:
        return np.inf
    # The bounds hold exactly, but a nearly exact fit magnifies rounding.
    return float(np.clip(np.sum(diagonal + update) ** 2 / squared_norm, 1, len(diagonal)))

"""Removes the regularisation bias of an outcome model that has many covariates.

A sparse model omits weak confounders. Each is undetectable, but their joint bias is the covariance
of row i's treatment residual with row j's outcome residual, over pairs with similar covariates.
Adding a leave-one-out regression of the residuals, rescaled to undo its shrinkage, to the outcome
model subtracts that second-order term from every doubly robust average.
"""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from bayescate.data.dictionary import CategoricalTerms, Dictionary
from bayescate.data.regressors import Regressors
from bayescate.learners.averages import Design, sum_by_label
from bayescate.learners.scores import AnyArray, RowVector, get_array_namespace
from bayescate.runtime.padding import pad_axis

# A covariate with more levels is a fixed effect or a cluster label.
_MAX_LEVEL_COUNT = 12
_MAX_TREATMENT_SHARE = 0.5
_EPSILON = 1e-20


class ResidualSmoother(eqx.Module):
    """A ridge regression on the other clusters' rows, whose mean gain on a linear signal is 1.

    Attributes
    ----------
    basis
        The smoother's matrix is ``basis @ basis.T * weight``, less its within-cluster entries.
    weight
        The sampling weights, which sum to 1.
    noise_variance
        The sampling variance of the mean product of one standardised noise vector with the
        smoothed values of another.
    """

    basis: Float[AnyArray, "rows components"]
    weight: RowVector
    cluster: Int[AnyArray, " rows"] | None
    noise_variance: Float[AnyArray, ""]

    @classmethod
    def from_regressors(cls, regressors: Regressors, design: Design) -> "ResidualSmoother | None":
        """Return None if the bias, of order columns / rows, is below the standard error."""
        row_count, indices = len(design.weight), _select_base_columns(regressors)
        if len(indices) ** 2 <= 4 * row_count:
            return None
        weight = design.weight / design.weight.sum()
        root = np.sqrt(weight)[:, None]
        columns = regressors.extended_columns.values[:row_count, indices]
        vectors, singular_values, _ = np.linalg.svd(root * (columns - weight @ columns), False)
        # A sparse model learns the leading factors, so they get the Marchenko-Pastur edge.
        max_eigenvalue = (1 + np.sqrt(len(indices) / row_count)) ** 2
        signal = np.minimum(singular_values**2, max_eigenvalue)
        shrinkage = signal / (signal + signal.sum() / row_count)
        gain, squared_norm = (
            _sum_between_clusters(vectors, shrinkage, other, design.cluster)
            for other in (signal, shrinkage)
        )
        if gain <= 1e-8 * signal.sum():
            return None
        scale = signal.sum() / gain
        basis = pad_axis(vectors * np.sqrt(scale * shrinkage) / root, axis=0)
        cluster = None if design.cluster is None else pad_axis(design.cluster)
        noise_variance = np.asarray(squared_norm * (scale / row_count) ** 2)
        return cls(basis, pad_axis(weight), cluster, noise_variance)

    def smooth_values(self, values: RowVector) -> RowVector:
        """Predict each row's value from the rows of the other clusters."""
        terms = self.basis * (self.weight * values)[:, None]
        excluded = terms
        if self.cluster is not None:
            excluded = sum_by_label(self.cluster, terms, len(terms))[self.cluster]
        return (self.basis * (terms.sum(axis=0) - excluded)).sum(axis=1)

    def compute_correction(
        self, residual: RowVector, variance: RowVector
    ) -> tuple[RowVector, Float[AnyArray, ""]]:
        """Return the addition to a model's predictions, and the factor for their `variance`."""
        smoothed, fraction, variance_factor = self._fit_residual(residual, variance)
        return fraction * smoothed, variance_factor

    def compute_slope_weights(self, residuals: Float[AnyArray, "roles rows"]) -> RowVector:
        """Compute the rows' weights in a slope on the treatment, instrumented by the last role."""
        instrument = self.weight * residuals[-1] / (abs(residuals[-1]).max() + _EPSILON)
        covariance = instrument @ residuals[1]
        return instrument / (covariance + (covariance == 0))

    def compute_slope_correction(
        self, residuals: Float[AnyArray, "roles rows"], variance: RowVector
    ) -> tuple[RowVector, Float[AnyArray, ""]]:
        """As `compute_correction`, for the outcome, a continuous treatment and any instrument."""
        slope_weights, treatment = self.compute_slope_weights(residuals), residuals[1]
        structural = residuals[0] - (slope_weights @ residuals[0]) * treatment
        smoothed, fraction, variance_factor = self._fit_residual(structural, variance)
        # The initial slope absorbed this share of the omitted signal.
        share = fraction * (slope_weights @ self.smooth_values(treatment))
        share = share.clip(-_MAX_TREATMENT_SHARE, _MAX_TREATMENT_SHARE)
        return fraction * smoothed / (1 - share), variance_factor

    def _fit_residual(
        self, residual: RowVector, variance: RowVector
    ) -> tuple[RowVector, Float[AnyArray, ""], Float[AnyArray, ""]]:
        """Return the smoothed `residual`, the fraction of it to add, and the variance factor."""
        xp, smoothed = get_array_namespace(residual), self.smooth_values(residual)
        total = self.weight @ residual**2 + _EPSILON
        jackknife = self.weight @ variance + _EPSILON
        # Each of a pair's rows trained the other's model, which subtracts the model's variance.
        omitted = self.weight @ (residual * smoothed) + 2 * jackknife
        omitted = xp.minimum(xp.maximum(omitted, jackknife), total)
        # This minimises the squared error if the omitted share confounds fully.
        fraction = 1 / (1 + self.noise_variance * (total / omitted) ** 2)
        return smoothed, fraction, (1 - fraction) * omitted / jackknife


def _select_base_columns(regressors: Regressors) -> Int[np.ndarray, " columns"]:
    dictionary = regressors.extended_columns.coding
    assert isinstance(dictionary, Dictionary)
    is_included = [
        not isinstance(terms, CategoricalTerms) or terms.coding.width <= _MAX_LEVEL_COUNT
        for terms in dictionary.covariates
        for _ in range(terms.num_base_terms)
    ]
    return np.flatnonzero(is_included)


def _sum_between_clusters(
    vectors: Float[np.ndarray, "rows components"],
    first: Float[np.ndarray, " components"],
    second: Float[np.ndarray, " components"],
    cluster: Int[np.ndarray, " rows"] | None,
) -> float:
    """Sum the between-cluster entries of the elementwise product of two symmetric matrices.

    They have the eigenvectors `vectors`, and the eigenvalues `first` and `second`.
    """
    if cluster is None:
        squares = vectors**2
        return first @ second - (squares @ first) @ (squares @ second)
    within = 0.0
    for block in np.split(vectors[cluster.argsort()], np.bincount(cluster).cumsum()[:-1]):
        if len(block) > len(first):
            within += first @ (block.T @ block) ** 2 @ second
        else:
            within += np.vdot(block * first @ block.T, block * second @ block.T)
    return first @ second - within

"""The correction of a causal forest's smoothing bias.

A forest averages over neighbourhoods that are wide in every covariate, which flattens the effect.
A sparse regression on `EffectBasis` is fitted twice: to the effect, and to the part of it that the
forest missed. The result blends the first with the forest plus the second.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from bayescate.data.columns import ColumnSource, cache_coded_columns
from bayescate.data.observations import Observations
from bayescate.data.sampling import draw_folds
from bayescate.data.schema import Schema
from bayescate.learners.averages import sum_by_label
from bayescate.learners.spike_and_slab import Group, fit_spike_and_slab
from bayescate.models.causal_forest.basis import EffectBasis
from bayescate.models.causal_forest.covariates import MIN_VARIANCE, WeightedEffects
from bayescate.models.causal_forest.remainder import estimate_squared_error
from bayescate.models.causal_forest.screening import Selection, select_basis
from bayescate.runtime import strategy
from bayescate.runtime.stored_classes import store_as
from bayescate.runtime.threads import map_in_threads

_FOLDS = 10
_CHUNK_ROWS = 2048
# The prior precision of the forest's share, whose prior mean is one half.
_SHARE_PRECISION = 4

_Values = Float[np.ndarray, " rows"]
_Pair = Float[np.ndarray, "2 rows"]
_Bins = Int[np.ndarray, "covariates rows"]


class Estimates(NamedTuple):
    estimate: _Values
    std_error: _Values


class _FoldSums(NamedTuple):
    """Sums over the rows outside each fold, and last over all rows.

    Attributes
    ----------
    squares
        For all rows, the variance of each column's product with the forest's scores.
    """

    gram: Float[np.ndarray, "fits columns columns"]
    products: Float[np.ndarray, "fits 2 columns"]
    squares: Float[np.ndarray, " columns"]


@store_as("bias_correction")
@dataclass(frozen=True, eq=False)
class BiasCorrection:
    """The two regressions, and how they combine with a forest.

    Attributes
    ----------
    centre
        The weighted means of the basis's columns, but zero for the constant.
    coefficients, covariance
        The posterior of each regression on the centred columns, given all the rows.
    forest_share
        The weight of the forest plus the second regression.
    remaining_variance
        The mean squared error that the held-out residuals still show, plus the squared bias that
        the nuisance models leave.
    """

    basis: EffectBasis
    centre: Float[np.ndarray, " columns"]
    coefficients: Float[np.ndarray, "2 columns"]
    covariance: Float[np.ndarray, "2 columns columns"]
    forest_share: float = 0.5
    remaining_variance: float = 0.0

    def correct_estimates(self, frame: ColumnSource, forest: Estimates) -> Estimates:
        """Correct the `forest`'s estimates for the rows of `frame`."""
        bins, fold = self.basis.assign_bins(frame), np.zeros(len(frame), int)
        return self.blend_estimates(*self.predict_rows(bins, self.coefficients[None], fold), forest)

    def predict_rows(
        self,
        bins: _Bins,
        coefficients: Float[np.ndarray, "fits 2 columns"],
        fold: Int[np.ndarray, " rows"],
    ) -> tuple[_Pair, _Pair]:
        """Compute both regressions' means, by the fit that `fold` selects, and their variances."""
        means, variances = np.zeros((2, 2, len(fold)))

        def predict_chunk(start: int) -> None:
            rows = slice(start, start + _CHUNK_ROWS)
            columns = self.basis.evaluate(bins[:, rows])
            columns -= self.centre
            by_fit = np.tensordot(columns, coefficients, (1, 2))
            means[:, rows] = by_fit[np.arange(len(columns)), fold[rows]].T
            for group in (slice(1), *self.basis.slices):
                block = columns.T[group]
                products = np.dot(self.covariance[:, group, group].reshape(-1, len(block)), block)
                variances[:, rows] += (products.reshape(2, *block.shape) * block).sum(axis=1)

        starts = range(0, len(fold), _CHUNK_ROWS)
        list(map_in_threads(predict_chunk, starts, strategy.get_numpy_thread_count(len(fold))))
        return means, variances

    def blend_estimates(self, means: _Pair, variances: _Pair, forest: Estimates) -> Estimates:
        """Mix the two estimators. The bias that was found in the forest bounds what is left."""
        share, difference = self.forest_share, forest.estimate + means[1] - means[0]
        variance = (1 - share) * variances[0] + share * (variances[1] + means[1] ** 2)
        variance += share * (1 - share) * difference**2
        # The forest's variance also stands for local effects too weak for either to detect.
        variance += forest.std_error**2 + self.remaining_variance
        return Estimates(means[0] + share * difference, np.sqrt(variance))

    def rescale(self, offset: float, unit: float) -> Self:
        """Convert to the units in which an effect is `offset + unit * effect`."""
        coefficients = unit * self.coefficients
        coefficients[0, 0] += offset
        return replace(
            self,
            coefficients=coefficients,
            covariance=unit**2 * self.covariance,
            remaining_variance=unit**2 * self.remaining_variance,
        )


def fit_bias_correction(
    rows: Observations,
    schema: Schema,
    residuals: Float[np.ndarray, "roles rows"],
    compliance: _Values | float,
    forest: Estimates,
    generator: np.random.Generator,
) -> tuple[BiasCorrection, Estimates]:
    """Fit the correction, and apply it to each row with the regressions that hold out its fold.

    Parameters
    ----------
    residuals
        The outcome, the treatment and any instrument, minus their means given the covariates.
    compliance
        The instrument's local effect on the treatment, or 1 without an instrument.
    forest
        The out-of-bag estimates.
    """
    design, frame = rows.design, cache_coded_columns(schema.covariates, rows.covariates)
    weight, scores, offset, unit = _compute_scores(residuals, compliance, forest, design.weight)
    forest = Estimates((forest.estimate - offset) / unit, forest.std_error / unit)
    total_variance = max(_sum_squares(scores[1, :, None], design.cluster).item(), MIN_VARIANCE)
    design_effect = total_variance / max(scores[1] @ scores[1], MIN_VARIANCE)
    effects, dispersion = (
        WeightedEffects(weight, scores[0], design_effect),
        total_variance / weight.sum(),
    )
    selection = select_basis(schema.covariates, frame, effects, generator)
    bins = selection.basis.assign_bins(frame)
    fold = draw_folds(generator, _FOLDS, np.zeros(len(weight), int), design.cluster)
    sums = _sum_training_folds(selection.basis, bins, fold, design.cluster, weight, scores)
    correction, coefficients = _fit_regressions(selection, sums, dispersion)

    means, variances = correction.predict_rows(bins, coefficients, fold)
    difference, error_score = forest.estimate + means[1] - means[0], scores[0] - weight * means[0]
    share = _estimate_share(difference, weight, error_score, dispersion)
    leading = selection.basis.rank_covariates(coefficients[-1, 0] ** 2 * sums.gram[-1].diagonal())
    coordinates = bins.T / np.array([coding.width for coding in selection.basis.codings])
    error_score -= weight * share * difference
    held_out = means[0] + share * difference
    remaining = estimate_squared_error(
        coordinates[:, leading], held_out, weight, error_score, design.cluster, generator
    )
    correction = replace(correction, forest_share=share, remaining_variance=remaining)
    estimate, std_error = correction.blend_estimates(means, variances, forest)
    return correction.rescale(offset, unit), Estimates(offset + unit * estimate, unit * std_error)


def _compute_scores(
    residuals: Float[np.ndarray, "roles rows"],
    compliance: _Values | float,
    forest: Estimates,
    sampling_weight: _Values,
) -> tuple[_Values, _Pair, float, float]:
    """Compute each row's weight, and its products with the two regressions' pseudo-outcomes.

    Without an instrument these are the R-learner's. The pseudo-outcomes are standardised by an
    offset and a unit, which are returned too.
    """
    centred = residuals - np.average(residuals, axis=1, weights=sampling_weight)[:, None]
    regressor = compliance * centred[-1]
    scale = np.abs(regressor).max()
    weight = sampling_weight * (regressor / scale) ** 2
    error = (centred[0] - forest.estimate * centred[1]) / scale
    forest_score = sampling_weight * regressor / scale * error
    offset = (weight @ forest.estimate + forest_score.sum()) / weight.sum()
    scores = np.array([forest_score + weight * (forest.estimate - offset), forest_score])
    unit = np.abs(scores).max() or 1.0
    return weight, scores / unit, float(offset), float(unit)


def _fit_regressions(
    selection: Selection, sums: _FoldSums, dispersion: float
) -> tuple[BiasCorrection, Float[np.ndarray, "fits 2 columns"]]:
    """Return the fit to all rows, and the coefficients for each of the Gram matrices."""
    (basis, _, omitted_counts), (gram, products, squares) = selection, sums
    # A group's own dispersion is unreliable if few rows inform it, so the pooled one is a floor.
    groups = [
        Group(
            columns,
            family,
            max(dispersion, squares[columns].sum() / (gram[-1, columns, columns].trace() or 1)),
        )
        for columns, family in selection.list_groups()
    ]
    mean, covariance = fit_spike_and_slab(gram, products, groups, omitted_counts)
    # Intercepts that differ by fold would correlate negatively with the fold's own outcomes.
    total_weight = gram[-1, 0, 0]
    mean[..., 0], covariance[:, 0, 0] = products[-1, :, 0] / total_weight, dispersion / total_weight
    centre = np.append(0, gram[-1, 0, 1:] / total_weight)
    return BiasCorrection(basis, centre, mean[-1], covariance), mean


def _sum_squares(
    scores: Float[np.ndarray, "rows columns"], cluster: Int[np.ndarray, " rows"] | None
) -> Float[np.ndarray, " columns"]:
    """Estimate the variance of each column's sum: by row, or by cluster if that is larger."""
    squares = np.vecdot(scores, scores, axis=0)
    if cluster is None:
        return squares
    labels, label = np.unique(cluster, return_inverse=True)
    sums = sum_by_label(label, scores, len(labels))
    return np.maximum(squares, np.vecdot(sums, sums, axis=0))


def _sum_training_folds(
    basis: EffectBasis,
    bins: _Bins,
    fold: Int[np.ndarray, " rows"],
    cluster: Int[np.ndarray, " rows"] | None,
    weight: _Values,
    scores: _Pair,
) -> _FoldSums:
    def sum_fold(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = np.flatnonzero(fold == index)
        columns = basis.evaluate(bins[:, rows])
        products = scores[:, rows] @ columns
        fold_cluster = None if cluster is None else cluster[rows]
        squares = _sum_squares(columns * scores[1, rows, None], fold_cluster)
        columns *= np.sqrt(weight[rows, None])
        return columns.T @ columns, products, squares

    def sum_complements(parts: Sequence[np.ndarray]) -> np.ndarray:
        stacked = np.array([*parts, np.zeros_like(parts[0])])
        return np.subtract(stacked.sum(axis=0), stacked, out=stacked)

    thread_count = strategy.get_numpy_thread_count(len(fold))
    sums = map_in_threads(sum_fold, range(fold.max() + 1), thread_count)
    grams, products, squares = zip(*sums, strict=True)
    return _FoldSums(sum_complements(grams), sum_complements(products), np.sum(squares, axis=0))


def _estimate_share(
    difference: _Values, weight: _Values, score: _Values, dispersion: float
) -> float:
    """Regress the first regression's held-out errors on its `difference` from the second."""
    prior_precision = _SHARE_PRECISION * dispersion
    share = (score @ difference + prior_precision / 2) / (weight @ difference**2 + prior_precision)
    return float(share.clip(0, 1))

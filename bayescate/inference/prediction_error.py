"""The mean squared error of any model's predicted effects, as a function of the covariates."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.binning import compute_mid_ranks
from bayescate.data.columns import OrderedColumn
from bayescate.data.design_matrix import DesignMatrix
from bayescate.data.regressors import StandardisedCoding
from bayescate.data.schema import Schema
from bayescate.inference.single_effects import Bins, Partitions, Posterior
from bayescate.learners import averages
from bayescate.learners.averages import Design
from bayescate.learners.least_squares import COLLINEARITY_TOLERANCE
from bayescate.learners.scores import Score
from bayescate.learners.spike_and_slab import Group, fit_spike_and_slab
from bayescate.trees.features import MISSING_BIN

_PREDICTION_BIN_COUNT, _ROUNDING_TOLERANCE = 64, 1e-6
# An additive model of the folds' deviations can reach zero, so it keeps this share of their mean.
_MIN_DEVIATION_SHARE = 0.5
_MAX_DENSE_COLUMNS, _MAX_DENSE_CELLS = 500, 20_000_000

_Values = Float[np.ndarray, " rows"]


def centre_folds(
    held_out: _Values, in_sample: _Values, fold: Int[np.ndarray, " rows"], design: Design
) -> _Values:
    """Remove from out-of-fold predictions each fold model's offset from the full model.

    A fold with high scores is predicted by a model of the other folds' lower scores, so the offsets
    rank a nearly constant model's rows against their scores. The offsets are shrunk by their
    sampling variance, since for a model that overfits they hold the fold's own noise.
    """
    deviations = Score(held_out - in_sample, np.ones(len(fold)))
    offsets, covariance = averages.group_effects(deviations, design, fold, fold.max() + 1, "HC0")
    signal = offsets @ offsets - np.trace(covariance)
    return held_out - offsets[fold] * signal / (offsets @ offsets) if signal > 0 else held_out


def compute_fold_deviations(held_out: _Values, in_sample: _Values, score: Score) -> _Values:
    """Compute each fold model's deviation from the full model, as it would be at a new row.

    The full model also moves towards a row's own residual, so that component is regressed out.
    """
    deviations, residual = held_out - in_sample, _subtract_predictions(score, held_out).numerator
    return deviations - residual * (residual @ deviations) / (residual @ residual or 1)


def estimate_dense_variance(
    schema: Schema, frame: pd.DataFrame, score: Score, design: Design, held_out: _Values
) -> float:
    """Estimate the mean posterior variance of a linear effect of all the ordered covariates.

    Out-of-fold residuals hide weak moderators, since the model has fitted their noise with their
    signal. So `score` itself is regressed on the covariates' ranks, each of which can also enter
    alone. The variance is near zero unless they are significant only jointly.
    """
    pairs = zip(schema.covariates, np.asarray(schema.encode(frame).bins), strict=True)
    ordered = [bins for coding, bins in pairs if isinstance(coding, OrderedColumn)]
    numerator, weight = (design.weight * part for part in score)
    residual, count = numerator - held_out * weight, len(ordered)
    squares = max(residual @ residual, np.sum(design.sum_by_cluster(residual) ** 2))
    max_count = min(_MAX_DENSE_COLUMNS, _MAX_DENSE_CELLS // len(frame))
    if not 1 < count <= max_count or not squares:
        return 0.0
    columns = np.array([_compute_rank_scores(bins) for bins in ordered])
    columns -= (columns @ weight / weight.sum())[:, None]
    columns = np.vstack([np.ones(len(frame)), columns])
    # Each column is repeated: once for its own group, and once for the joint group.
    index, joint = np.r_[: count + 1, 1 : count + 1], slice(count + 1, None)
    gram = (columns * weight @ columns.T)[np.ix_(index, index)]
    dispersion = squares / weight.sum()
    groups = [Group(slice(k, k + 1), "linear", dispersion) for k in range(1, count + 1)]
    groups.append(Group(joint, "dense", dispersion))
    products = (columns @ numerator)[None, None, index]
    covariance = fit_spike_and_slab(gram[None], products, groups, Counter()).covariance[0]
    return float(np.sum((covariance * gram)[joint, joint]) / weight.sum())


@dataclass(frozen=True, eq=False)
class ResidualError:
    """A model's variance, from its folds, plus the error that its out-of-fold residuals allow.

    Neither suffices: the fold models share their bias, and the residuals of all folds together
    cannot show noise that the model has fitted.

    Attributes
    ----------
    edges
        The edges that bin the predictions, which are a variable beside the covariates.
    residual, deviation
        The regressions of the residual score, and of the fold models' absolute deviations.
    variance_factor
        Converts the latter's square to the variance of the full model.
    """

    schema: Schema
    edges: Float[np.ndarray, " edges"]
    partitions: Partitions
    residual: Posterior
    deviation: Posterior
    variance_factor: float

    @classmethod
    def from_predictions(
        cls,
        schema: Schema,
        frame: pd.DataFrame,
        score: Score,
        design: Design,
        held_out: _Values,
        in_sample: _Values,
        fold_count: int,
    ) -> "ResidualError":
        edges = _choose_edges(held_out)
        bins = _bin_rows(schema, edges, frame, held_out)
        widths = [len(edges) + 2, *(coding.width for coding in schema.covariates)]
        is_ordered = [True, *(isinstance(coding, OrderedColumn) for coding in schema.covariates)]
        residuals = _subtract_predictions(score, held_out)
        weighted_residuals = design.weight * residuals.numerator
        partitions = Partitions.from_bins(bins, widths, is_ordered, weighted_residuals)
        residual = partitions.fit_score(residuals, design)
        deviations = compute_fold_deviations(held_out, in_sample, score)
        deviation = partitions.fit_score(Score(abs(deviations), np.ones(len(frame))), design)
        scale = _predict_deviation(partitions, deviation, bins)
        variance = _estimate_mean_variance(held_out, in_sample, score, design.weight, fold_count)
        factor = variance and variance / np.average(scale**2, weights=design.weight)
        return cls(schema, edges, partitions, residual, deviation, factor)

    def predict_squared_error(self, frame: pd.DataFrame, predictions: _Values) -> _Values:
        bins = _bin_rows(self.schema, self.edges, frame, predictions)
        mean, variance = self.partitions.predict_moments(self.residual, bins)
        scale = _predict_deviation(self.partitions, self.deviation, bins)
        return mean**2 + variance + self.variance_factor * scale**2


@dataclass(frozen=True, eq=False)
class SandwichError:
    """The HC2 or cluster-robust variance of the least-squares regression of a score.

    Attributes
    ----------
    rotation
        Maps a constant and the standardised columns to a basis of full rank.
    """

    coding: StandardisedCoding
    rotation: Float[np.ndarray, "columns rank"]
    coefficients: averages.Estimate

    @classmethod
    def from_score(
        cls, frame: pd.DataFrame, categorical: Sequence[Hashable], score: Score, design: Design
    ) -> "SandwichError":
        coding = StandardisedCoding.from_matrix(DesignMatrix.from_frame(frame, list(categorical)))
        columns = np.c_[np.ones(len(frame)), coding.encode(frame)]
        values, vectors = np.linalg.eigh(columns.T * (design.weight * score.denominator) @ columns)
        rotation = vectors[:, values > COLLINEARITY_TOLERANCE * values[-1]]
        fit = averages.project(score, design, columns @ rotation, "HC2")
        return cls(coding, rotation, fit.coefficients.estimate)

    def predict_effects(self, frame: pd.DataFrame) -> _Values:
        return self._build_basis(frame) @ self.coefficients.value

    def predict_squared_error(self, frame: pd.DataFrame, predictions: _Values) -> _Values:
        basis = self._build_basis(frame)
        return np.vecdot(basis @ self.coefficients.covariance, basis).clip(0)

    def _build_basis(self, frame: pd.DataFrame) -> Float[np.ndarray, "rows rank"]:
        return self.rotation[0] + self.coding.encode(frame) @ self.rotation[1:]


def _estimate_mean_variance(
    held_out: _Values, in_sample: _Values, score: Score, weight: _Values, fold_count: int
) -> float:
    """Estimate the full model's variance, averaged over rows, by the delete-a-group jackknife.

    That overstates an unstable model's. So it is capped at the covariance of the predictions with
    their own rows' scores, which bounds the variance of a smoother that does not amplify noise.
    """
    deviations = compute_fold_deviations(held_out, in_sample, score)
    mean_square = np.average(deviations**2, weights=weight)
    residual = weight * _subtract_predictions(score, held_out).numerator
    covariance = residual @ (in_sample - held_out) / (weight @ score.denominator)
    return np.clip(covariance, mean_square, (fold_count - 1) * mean_square)


def _compute_rank_scores(bins: Int[np.ndarray, " rows"]) -> _Values:
    """Compute each row's mid-rank less one half, which is zero for a missing value."""
    is_observed = bins != MISSING_BIN
    return (compute_mid_ranks(np.bincount(bins, is_observed))[bins] - 0.5) * is_observed


def _subtract_predictions(score: Score, predictions: _Values) -> Score:
    return Score(score.numerator - predictions * score.denominator, score.denominator)


def _choose_edges(predictions: _Values) -> Float[np.ndarray, " edges"]:
    """Cut between distinct quantiles, so that no bin is empty and rounding splits no tie."""
    probabilities = (np.arange(_PREDICTION_BIN_COUNT) + 0.5) / _PREDICTION_BIN_COUNT
    quantiles = np.quantile(predictions, probabilities, method="inverted_cdf")
    gaps = np.diff(quantiles)
    return (quantiles[:-1] + gaps / 2)[gaps > _ROUNDING_TOLERANCE * np.ptp(predictions)]


def _bin_rows(
    schema: Schema, edges: Float[np.ndarray, " edges"], frame: pd.DataFrame, predictions: _Values
) -> Bins:
    return [1 + np.searchsorted(edges, predictions), *np.asarray(schema.encode(frame).bins)]


def _predict_deviation(partitions: Partitions, deviation: Posterior, bins: Bins) -> _Values:
    mean, _ = partitions.predict_moments(deviation, bins)
    return mean.clip(_MIN_DEVIATION_SHARE * deviation.intercept)

"""A forest's estimands: their moments, splitting labels and admissibility rules.

Every target's moments start with a count, the weight and the weighted outcome, and end with the
weighted squared outcome. Its labels start with a count, the weight in the split criterion and the
weighted pseudo-outcome. Both are padded to a multiple of four, so that one vector addition sums a
row.
"""

import abc
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayescate.runtime.stored_classes import store_as

_Columns = Sequence[Float[Array, "..."]]
# A covariance below this fraction of its uncentred sum is float32 rounding error.
_ROUNDING_TOLERANCE = 1e-6


class AbstractTarget(eqx.Module):
    """A local quantity, defined by moments of the columns: weight, outcome, and any others.

    Attributes
    ----------
    label_width
        The number of labels, after padding.
    """

    label_width: eqx.AbstractClassVar[int]

    @abc.abstractmethod
    def compute_moments(self, columns: _Columns) -> _Columns:
        """Return each row's terms of the moments that a node sums."""

    @abc.abstractmethod
    def fit_nodes(self, sums: _Columns) -> _Columns:
        """Return each node's parameters for `compute_labels`, given its summed moments."""

    @abc.abstractmethod
    def compute_labels(self, columns: _Columns, fit: _Columns) -> _Columns:
        """Return each row's terms of the sums that score a split of its node."""

    @abc.abstractmethod
    def is_admissible(
        self, child: _Columns, parent: _Columns, min_leaf: Int[Array, ""], alpha: Float[Array, ""]
    ) -> Bool[Array, "..."]:
        """Whether a child with these sums of labels is large enough."""

    @abc.abstractmethod
    def get_min_split_rows(self, min_leaf: Int[Array, ""]) -> Int[Array, ""]:
        """Return the size of the smallest node that can split."""

    @abc.abstractmethod
    def estimate_label_scale(self, sums: _Columns, parent: _Columns) -> Float[Array, "..."]:
        """Approximate a node's sum of squared labels for an uncentred outcome."""

    @abc.abstractmethod
    def solve_moments(self, means: _Columns) -> Float[Array, "..."]:
        """Return the estimate, given local means of all moments but the first and the last."""


@store_as("mean_target")
class MeanTarget(AbstractTarget):
    """The outcome's mean, as in a regression forest."""

    label_width: ClassVar[int] = 4

    def compute_moments(self, columns: _Columns) -> _Columns:
        weight, outcome = columns
        return [jnp.ones_like(weight), weight, weight * outcome, weight * outcome**2]

    def fit_nodes(self, sums: _Columns) -> _Columns:
        return [sums[2] / sums[1]]

    def compute_labels(self, columns: _Columns, fit: _Columns) -> _Columns:
        weight, outcome = columns
        return [jnp.ones_like(weight), weight, weight * (outcome - fit[0])]

    def is_admissible(
        self, child: _Columns, parent: _Columns, min_leaf: Int[Array, ""], alpha: Float[Array, ""]
    ) -> Bool[Array, "..."]:
        return child[0] >= jnp.maximum(alpha * parent[0] * (1 - _ROUNDING_TOLERANCE), 1)

    def get_min_split_rows(self, min_leaf: Int[Array, ""]) -> Int[Array, ""]:
        return min_leaf + 1

    def estimate_label_scale(self, sums: _Columns, parent: _Columns) -> Float[Array, "..."]:
        return sums[-1]

    def solve_moments(self, means: _Columns) -> Float[Array, "..."]:
        return means[1] / means[0]


@store_as("slope_target")
class SlopeTarget(AbstractTarget):
    """Cov(Y, Z) / Cov(W, Z), for a treatment W and an instrument Z. A causal forest has Z = W.

    Splits are stabilised: each child needs `min_leaf` rows on each side of the parent's mean of Z,
    and a fraction `alpha` of the parent's sum of squares of Z.
    """

    label_width: ClassVar[int] = 8

    def compute_moments(self, columns: _Columns) -> _Columns:
        weight, y, w, z = columns
        return [jnp.ones_like(y), weight, *(weight * x for x in (y, w, z, y * z, w * z, y * y))]

    def fit_nodes(self, sums: _Columns) -> _Columns:
        y, w, z, yz, wz = (moment / sums[1] for moment in sums[2:-1])
        covariance = wz - w * z
        # Where the slope is undefined, the labels are NaN, and no split's gain is positive.
        covariance = jnp.where(
            jnp.abs(covariance) > _ROUNDING_TOLERANCE * jnp.abs(wz), covariance, jnp.nan
        )
        slope = (yz - y * z) / covariance
        return [y - slope * w, slope, z]

    def compute_labels(self, columns: _Columns, fit: _Columns) -> _Columns:
        (weight, y, w, z), (intercept, slope, centre) = columns, fit
        deviation = weight * (z - centre)
        is_below = (z < centre).astype(z.dtype)
        pseudo_outcome = deviation * (y - intercept - slope * w)
        return [
            jnp.ones_like(z),
            weight,
            pseudo_outcome,
            is_below,
            deviation,
            deviation * (z - centre),
        ]

    def is_admissible(
        self, child: _Columns, parent: _Columns, min_leaf: Int[Array, ""], alpha: Float[Array, ""]
    ) -> Bool[Array, "..."]:
        count, weight, _, below_count, deviation, squares = child[:6]
        has_min_variance = (squares - alpha * parent[5]) * weight >= deviation**2
        return (jnp.minimum(below_count, count - below_count) >= min_leaf) & (
            has_min_variance | (alpha == 0)
        )

    def get_min_split_rows(self, min_leaf: Int[Array, ""]) -> Int[Array, ""]:
        return 4 * min_leaf

    def estimate_label_scale(self, sums: _Columns, parent: _Columns) -> Float[Array, "..."]:
        return sums[-1] * parent[5] / parent[1]

    def solve_moments(self, means: _Columns) -> Float[Array, "..."]:
        mean_weight, y, w, z, yz, wz = means
        return (yz * mean_weight - y * z) / (wz * mean_weight - w * z)


class ScoreSlopeTarget(SlopeTarget):
    """A slope whose splits maximise the score test's statistic for a difference in slope.

    A child's size is its sum of squares of Z about the parent's mean, in the criterion as in the
    rule for `alpha`. That leaves four labels, so the histograms are half as large.
    """

    label_width: ClassVar[int] = 4

    def compute_labels(self, columns: _Columns, fit: _Columns) -> _Columns:
        count, _, pseudo_outcome, is_below, _, squares = super().compute_labels(columns, fit)
        return [count, squares, pseudo_outcome, is_below]

    def is_admissible(
        self, child: _Columns, parent: _Columns, min_leaf: Int[Array, ""], alpha: Float[Array, ""]
    ) -> Bool[Array, "..."]:
        count, squares, _, below_count = child
        has_min_rows = jnp.minimum(below_count, count - below_count) >= min_leaf
        return has_min_rows & (squares >= alpha * parent[1])

    def estimate_label_scale(self, sums: _Columns, parent: _Columns) -> Float[Array, "..."]:
        return sums[-1]


def unstack_columns(stacked: Float[Array, "... columns"]) -> _Columns:
    return [stacked[..., index] for index in range(stacked.shape[-1])]

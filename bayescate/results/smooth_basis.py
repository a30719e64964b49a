"""The stored basis of a model's smooth terms."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from bayescate.data.columns import ColumnCoding, ColumnSource
from bayescate.data.transforms import Transform, evaluate_transforms
from bayescate.errors import format_values
from bayescate.inference.single_index import SingleIndex
from bayescate.results.terms import Term
from bayescate.runtime.stored_classes import store_as

SMOOTH, _SLOPE = "smooth", "smooth_slope"
BASIS_SIZE = 32
"""It is fixed, so that fits share a compiled program."""
_CHUNK_ROWS = 2**11


@store_as("smooth_basis")
@dataclass(frozen=True, eq=False)
class SmoothBasis:
    """Combinations of the terms of a linearised index model, whose coefficients are N(0, 1).

    Attributes
    ----------
    transforms
        The regressors of `model`.
    coupling
        The slope of the pilot's effects on its prognosis, if it found them to be related.
    is_selected
        Whether the pilot selected each regressor for the prognosis, and for the effect.
    """

    transforms: tuple[Transform, ...]
    model: SingleIndex
    weights: Float[np.ndarray, "basis terms"]
    has_contrast: bool
    coupling: float
    is_selected: Bool[np.ndarray, "2 transforms"]

    def evaluate(
        self, codings: Sequence[ColumnCoding], frame: ColumnSource
    ) -> Float[np.ndarray, "order basis rows"]:
        """Return the basis at a contrast of zero and, with `has_contrast`, its slope in that."""
        x = evaluate_transforms(self.transforms, codings, frame)
        basis = np.empty((1 + self.has_contrast, len(self.weights), len(frame)), np.float32)
        for start in range(0, len(frame), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            level = self.model.linearize(x[:, rows], 0.0)
            basis[0, :, rows] = self.weights @ level
            if self.has_contrast:
                basis[1, :, rows] = self.weights @ (self.model.linearize(x[:, rows], 1.0) - level)
        return basis

    def list_selected_covariates(self, order: int) -> list[int]:
        """List the covariates' indices: at `order` 0 for the prognosis, and at 1 for the effect."""
        selected = itertools.compress(self.transforms, self.is_selected[order])
        return sorted({transform.covariate_index for transform in selected})

    def describe_terms(self, codings: Sequence[ColumnCoding]) -> str:
        index, effect = (
            format_values([codings[k].name for k in self.list_selected_covariates(order)], 10)
            for order in range(2)
        )
        link = ", through a curved link" if self.model.link[1:].any() else ""
        parts = [index and f"{index}{link}", effect and f"{effect} in the effect"]
        return ", and ".join(filter(None, parts))

    def freeze_covariate(self, index: int) -> "SmoothBasis":
        """Return the basis with the regressors of the covariate at `index` held at their means."""
        transforms = tuple(
            each._replace(values=0 * each.values, missing_value=0.0)
            if each.covariate_index == index
            else each
            for each in self.transforms
        )
        return replace(self, transforms=transforms)

    def build_columns(
        self, codings: Sequence[ColumnCoding], frame: ColumnSource
    ) -> dict[str, Float[np.ndarray, "basis rows"]]:
        return dict(zip((SMOOTH, _SLOPE), self.evaluate(codings, frame), strict=False))

    def build_terms(self, draws: Float[np.ndarray, "draws basis"]) -> tuple[Term, ...]:
        return (Term(draws, basis=SMOOTH), Term(draws, None, 1.0, _SLOPE))[: 1 + self.has_contrast]


def compute_observed_basis(
    columns: Mapping[str, Float[np.ndarray, "basis rows"]],
    contrast: Float[np.ndarray, " rows"] | None,
) -> Float[np.ndarray, "basis rows"]:
    """Return the basis at each row's own contrast."""
    if contrast is None:
        return columns[SMOOTH]
    return columns[SMOOTH] + columns[_SLOPE] * contrast.astype(np.float32)

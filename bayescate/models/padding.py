"""Find and apply a shape that several samplers' problems can share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt

from bayescate.kernels.chains import Sampler
from bayescate.kernels.footprint import list_forests
from bayescate.kernels.forest import AbstractForestKernel
from bayescate.trees.features import Features

MAX_PADDING_ROWS = 8192
"""Sampling this many masked rows takes well under the time of a compilation."""


def group_features(features: Sequence[Features]) -> list[list[int]]:
    """Group the indices of those with the same kinds of column and similar numbers of rows."""
    groups: list[list[int]] = []
    latest: dict[tuple[int, int], list[int]] = {}
    for index in sorted(range(len(features)), key=lambda index: -features[index].num_rows):
        row_count = features[index].num_rows
        key = features[index].num_features, features[index].num_ordered
        max_rows = features[latest[key][0]].num_rows if key in latest else np.inf
        if max_rows - row_count > max(MAX_PADDING_ROWS, row_count // 2):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(index)
    return groups


def find_common_features(features: Sequence[Features]) -> Features:
    """Return placeholder features whose shape and static fields are valid for all of these."""
    shape = features[0].num_features, max(each.num_rows for each in features)
    dtype = np.result_type(*{each.bins.dtype for each in features})
    return replace(
        features[0],
        bins=np.broadcast_to(np.zeros((), dtype), shape),
        ordered_width=max(each.ordered_width for each in features),
        category_width=max(each.category_width for each in features),
        has_missing=any(each.has_missing for each in features),
        num_narrow=min(each.num_narrow for each in features),
        narrow_width=max(each.narrow_width for each in features),
    )


def widen_features(features: Features, template: Features) -> Features:
    """Give `features` the dtype and the static fields of `template`."""
    return replace(template, bins=np.asarray(features.bins, template.bins.dtype))


def pad_bins(
    bins: UInt[np.ndarray, "features rows"], num_rows: int
) -> UInt[np.ndarray, "features num_rows"]:
    """Repeat rows up to `num_rows`."""
    return bins[:, np.arange(num_rows) % bins.shape[1]]


def find_max_capacities(samplers: Sequence[Sampler]) -> dict[str, int]:
    """Return the largest `max_leaves` of each forest, by name."""
    capacities: dict[str, int] = {}
    for sampler in samplers:
        for forest in list_forests(sampler):
            capacities[forest.name] = max(capacities.get(forest.name, 0), forest.max_leaves)
    return capacities


def set_capacities(sampler: Any, capacities: Mapping[str, int]) -> Any:
    """Set each forest's `max_leaves`, by name."""

    def is_forest(part: object) -> bool:
        return isinstance(part, AbstractForestKernel)

    def set_capacity(part: Any) -> Any:
        is_smaller = is_forest(part) and part.max_leaves < capacities[part.name]
        return replace(part, max_leaves=capacities[part.name]) if is_smaller else part

    return jax.tree.map(set_capacity, sampler, is_leaf=is_forest)

"""Sampling weights, cluster indices, subsamples and the assignment of folds."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.values import (
    decode_categorical,
    describe_role,
    factorize_sorted,
    reject_missing,
    to_finite_floats,
)
from bayescate.errors import InputError


def read_sampling_weights(series: pd.Series | None, row_count: int) -> Float[np.ndarray, " rows"]:
    if series is None:
        return np.ones(row_count)
    weight = to_finite_floats("weights", series)
    if negative_count := np.sum(weight < 0):
        raise InputError(
            f"{describe_role('weights', series)} must not be negative, but are in "
            f"{negative_count:,} rows."
        )
    return weight / (weight.max() or 1)


def encode_labels(role: str, series: pd.Series) -> Int[np.ndarray, " rows"]:
    """Return each row's index among the sorted labels of `series`."""
    reject_missing(role, series)
    return factorize_sorted(decode_categorical(series))[0]


def draw_balanced_sample(
    arm: Int[np.ndarray, " rows"], max_rows: int
) -> Int[np.ndarray, " sample"]:
    """Return the sorted indices of a fixed sample, with as many rows from each arm as possible."""
    # Random keys, since evenly spaced rows can alias with an alternating assignment.
    keys = np.random.default_rng(0).random(len(arm)) * np.bincount(arm)[arm]
    return np.sort(np.argpartition(keys, min(len(arm), max_rows) - 1)[:max_rows])


def draw_folds(
    generator: np.random.Generator,
    num_folds: int,
    stratum: Int[np.ndarray, " rows"],
    cluster: Int[np.ndarray, " rows"] | None,
) -> Int[np.ndarray, " rows"]:
    """Assign shuffled rows, or whole clusters, to folds round-robin within each stratum."""
    # Indexed by first appearance, so that the folds are invariant to relabelling.
    stratum = pd.factorize(stratum)[0]
    unit = np.arange(len(stratum)) if cluster is None else pd.factorize(cluster)[0]
    sizes = np.bincount(unit)
    # A cluster is assigned to its rarest stratum, for which balance matters most.
    frequency_rank = np.argsort(np.argsort(np.bincount(stratum), kind="stable"))
    min_rank = np.full(len(sizes), len(frequency_rank))
    np.minimum.at(min_rank, unit, frequency_rank[stratum])
    order = generator.permutation(len(sizes))
    order = order[np.argsort(min_rank[order], kind="stable")]
    fold = np.empty(len(sizes), np.int32)
    fold[order] = np.arange(len(sizes)) % num_folds
    return fold[unit]

"""The host interface to forests: NumPy and float64, multithreaded and interruptible."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from bayescate.backend import get_backend
from bayescate.learners.forest import DeepForest, ForestData, ForestSettings
from bayescate.learners.forest_estimates import (
    LeafSums,
    LocalEstimates,
    split_counts,
    split_importance,
    sum_leaf_summaries,
    sum_leaf_weights,
)
from bayescate.learners.forest_inputs import ForestPlan, StandardizedData
from bayescate.learners.forest_parts import (
    add_sums,
    append_trees,
    count_filled_leaves,
    grow_all_parts,
    grow_part,
)
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.programs import CompiledFunction
from bayescate.runtime.stored_classes import store_as
from bayescate.runtime.threads import map_in_threads
from bayescate.trees.deep.sampling import NO_UNIT
from bayescate.trees.features import Features


@store_as("deep_forest")
@dataclass(frozen=True, eq=False)
class StoredDeepForest:
    """A forest in parts of one shape, so that forests of any size share their programs.

    Attributes
    ----------
    data
        The training rows, padded and standardised.
    offset, scale
        They convert an estimate to the columns' original units.
    """

    parts: tuple[DeepForest, ...]
    data: ForestData
    num_rows: int
    offset: float
    scale: float

    @property
    def unit(self) -> Int[np.ndarray, " rows"]:
        return np.asarray(self.data.unit)[: self.num_rows]

    def predict_out_of_bag(self) -> LocalEstimates:
        """Predict each training row from the trees whose samples exclude its cluster."""
        features = self.data.features.select_rows(slice(self.num_rows))
        return self.compute_estimates(features, self.unit)

    def predict(self, features: Features) -> Float[np.ndarray, " rows"]:
        return np.asarray(self.compute_estimates(features).estimate)

    def compute_estimates(
        self, features: Features, unit: Int[np.ndarray, " rows"] | None = None
    ) -> LocalEstimates:
        """Compute estimates and variances in chunks of rows; out of bag if `unit` is given."""
        chunk_size = get_backend().deep_forest.get_routed_rows(features.num_rows)
        chunks = self._split_rows(features, unit, chunk_size)
        jobs = ((part, *chunk) for chunk in chunks for part in self.parts)
        totals = _sum_parts(_map_program(sum_leaf_summaries, jobs), len(self.parts))
        solve = CompiledFunction(LeafSums.compute_estimates, float64=True)
        columns = np.hstack([jax.device_get(solve(sums, self.data.target)) for sums in totals])
        return LocalEstimates(*columns[:, : features.num_rows]).rescale(self.offset, self.scale)

    def compute_weights(
        self, features: Features, unit: Int[np.ndarray, " rows"] | None = None
    ) -> Float[np.ndarray, "rows fitted"]:
        """Compute each row's weights on the training rows: summing to 1, or NaN with no trees."""
        chunk_size = strategy.get_weight_chunk_rows(features.num_rows, self.data.features.num_rows)
        data, weights = jax.device_put(self.data), np.empty((features.num_rows, self.num_rows))
        chunks = self._split_rows(features, unit, chunk_size)
        jobs = ((part, data, *chunk) for chunk in chunks for part in self.parts)
        totals = _sum_parts(_map_program(sum_leaf_weights, jobs), len(self.parts))
        for start, sums in zip(range(0, len(weights), chunk_size), totals, strict=True):
            chunk = weights[start : start + chunk_size]
            chunk[:] = np.asarray(sums)[: len(chunk), : self.num_rows]
        with np.errstate(invalid="ignore"):
            return np.divide(weights, weights.sum(axis=1, keepdims=True), out=weights)

    def compute_importance(self) -> Float[np.ndarray, " features"]:
        jobs, num_features = zip(self.parts), self.data.features.num_features
        counts = _map_program(split_counts, jobs, num_features=num_features)
        return np.asarray(split_importance(np.sum(list(counts), axis=0)))

    @property
    def num_trees(self) -> int:
        return sum(int(part.num_trees) for part in self.parts)

    @functools.cached_property
    def mean_leaf_count(self) -> float:
        """The mean number of non-empty leaves per tree."""
        counts = (
            count_filled_leaves(part)
            if isinstance(part.summary, np.ndarray)
            else CompiledFunction(count_filled_leaves)(part)
            for part in self.parts
        )
        return sum(map(int, counts)) / self.num_trees

    def _split_rows(
        self, features: Features, unit: Int[np.ndarray, " rows"] | None, chunk_size: int
    ) -> Iterator[tuple[Features, jax.Array]]:
        units = np.full(features.num_rows, NO_UNIT, np.int32) if unit is None else unit
        for start in range(0, features.num_rows, chunk_size):
            rows = slice(start, start + chunk_size)
            # The trees depend on the fitted features' widths, which a stack may have padded.
            bins = features.select_rows(rows).pad_rows(chunk_size).bins
            chunk = replace(self.data.features, bins=bins)
            yield jax.device_put((chunk, np.resize(units[rows], chunk_size)))


class ForestOutput(NamedTuple):
    """A forest as a pytree of arrays, with its out-of-bag estimates for the padded rows."""

    parts: tuple[DeepForest, ...]
    standardized: StandardizedData
    out_of_bag: LocalEstimates

    def fill_estimates(self) -> Float[Any, " rows"]:
        """Return the estimates, with the overall one for any row that has no trees."""
        estimate = self.out_of_bag.estimate
        arrays = estimate.__array_namespace__()
        return arrays.where(arrays.isnan(estimate), self.standardized.offset, estimate)


def fit_forest(plan: ForestPlan, columns: Sequence[Float[Any, " rows"]]) -> ForestOutput:
    """Grow the planned forest on padded `columns`, and predict every row out of bag.

    Given JAX arrays it is pure. Given NumPy arrays it calls one program for each batch of trees.
    """
    standardized = plan.standardize(columns)
    data, offset, scale = standardized
    if isinstance(columns[0], np.ndarray):
        parts = _drive_batches(plan, data)
        estimates = store_forest(parts, standardized, int(plan.row_count)).predict_out_of_bag()
        estimates = jax.tree.map(lambda values: pad_axis(values, len(plan.unit)), estimates)
    else:
        parts, sums = grow_all_parts(plan, data)
        estimates = sums.compute_estimates(data.target).rescale(offset, scale)
    return ForestOutput(parts, standardized, estimates)


def store_forest(
    parts: tuple[DeepForest, ...], standardized: StandardizedData, row_count: int
) -> StoredDeepForest:
    data, offset, scale = standardized
    return StoredDeepForest(parts, data, row_count, float(offset), float(scale))


def drive_forest(
    seed: int | Sequence[int], data: ForestData, settings: ForestSettings, num_trees: int
) -> StoredDeepForest:
    """Grow a forest on NumPy columns in any units, in batches of trees.

    The data's `unit` may hold any integers as cluster labels. Whole groups are grown, so
    `num_trees` is rounded up to a multiple of the group size.
    """
    plan = ForestPlan.create(seed, data.features, data.weight, data.unit, settings, num_trees)
    columns = [data.outcome] if data.treatment is None else [data.outcome, data.treatment]
    if data.treatment is not None and data.instrument is not None:
        columns.append(data.instrument)
    standardized = plan.standardize([pad_axis(np.asarray(column, float)) for column in columns])
    parts = _drive_batches(plan, standardized.data)
    return store_forest(parts, standardized, data.features.num_rows)


def regression_forest(
    features: Features,
    target: Float[np.ndarray, " rows"],
    weight: Float[ArrayLike, " rows"],
    cluster: Int[ArrayLike, " rows"] | None = None,
    seed: int | Sequence[int] = 0,
    num_trees: int = 500,
    settings: ForestSettings | None = None,
) -> tuple[Float[np.ndarray, " rows"], StoredDeepForest]:
    """Fit grf's honest regression forest for local centring, and predict every row out of bag.

    Rows with zero weight are predicted but not trained on. A tree never predicts a cluster in its
    sample. A row with no out-of-bag trees gets the weighted mean.
    """
    settings = replace(settings or ForestSettings(), group_size=1)
    plan = ForestPlan.create(seed, features, weight, cluster, settings, num_trees)
    output, row_count = fit_forest(plan, [pad_axis(np.asarray(target, float))]), features.num_rows
    forest = store_forest(output.parts, output.standardized, row_count)
    return output.fill_estimates()[:row_count], forest


def _drive_batches(plan: ForestPlan, data: ForestData) -> tuple[DeepForest, ...]:
    batch_size = get_backend().deep_forest.get_batch_trees(data.features.num_rows)
    shared, end_tree = jax.device_put((plan.stream, data, plan.settings)), np.int32(plan.tree_count)
    jobs = ((*shared, np.int32(first), end_tree) for first in range(0, end_tree, batch_size))
    batches = _map_program(grow_part, jobs, batch_size=batch_size, split_target=plan.split_target)
    return tuple(_offload_excess(_merge_batches(batches)))


def _merge_batches(batches: Iterator[DeepForest]) -> Iterator[DeepForest]:
    """Append each batch to the part before it, while that has the capacity."""
    part, append = next(batches), CompiledFunction(append_trees, float64=True)
    # Compiled even for a single batch, so that another number of trees compiles nothing.
    append.prepare_call(part, part)
    for batch in batches:
        node_count = int(part.num_nodes) + int(batch.num_nodes)
        tree_count = int(part.num_trees) + int(batch.num_trees)
        if node_count <= len(part.summary) and tree_count <= len(part.pool.root):
            part = append(part, batch)
        else:
            yield part
            part = batch
    yield part


def _offload_excess(parts: Iterable[DeepForest]) -> Iterator[DeepForest]:
    """Move to the host the parts that exceed the device's budget. Each use copies them back."""
    remaining_bytes = get_backend().deep_forest.get_resident_bytes()
    for part in parts:
        remaining_bytes -= sum(array.nbytes for array in jax.tree.leaves(part))
        yield part if remaining_bytes >= 0 else jax.device_get(part)


def _sum_parts[Sums](results: Iterator[Sums], part_count: int) -> Iterator[Sums]:
    """Add each run of `part_count` results on the device, in order."""
    add = CompiledFunction(add_sums, float64=True, donates_first_argument=True)
    for first in results:
        # Compiled even for a single part, so that another number of trees compiles nothing.
        add.prepare_call(first, first)
        yield functools.reduce(add, itertools.islice(results, part_count - 1), first)


def _map_program[Result](
    function: Callable[..., Result], jobs: Iterable[tuple[Any, ...]], **static: Hashable
) -> Iterator[Result]:
    """Compile `function` with float64 on, and yield its result for each job, on the device."""
    program = CompiledFunction(function, float64=True)
    worker_count = get_backend().deep_forest.worker_count
    return map_in_threads(
        lambda job: jax.block_until_ready(program(*job, **static)), jobs, worker_count
    )

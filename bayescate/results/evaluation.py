"""Evaluate a model's terms at a chunk of rows and reduce the draws, on the host or the device."""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from bayescate.backend import devices, get_backend
from bayescate.inference import bootstrap
from bayescate.results.terms import Chunk, Rows, Term, Values, set_arm
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.programs import CompiledFunction
from bayescate.trees.stored import AbstractForestDraws, StoredForest
from bayescate.trees.traversal import MAX_TRAVERSED_NODES

Reduction = Callable[..., Any]
"""Takes draws x rows of values, then arrays whose last axis is the rows, then static keywords.

It must work in NumPy and in JAX. On the device the rows are padded: the values with repeats, and
the other arrays with zeros.
"""

_MIN_CHUNK_ROWS = 32
_REDUCTION_COPIES = 6
# One thread prepares a chunk while the other's is on the device.
_DEVICE_THREADS = 2
_REMEDY = "Fit with fewer draws or trees, or predict under jax.default_device with a CPU."


class AbstractEvaluator(abc.ABC):
    """Computes ``read(terms)`` for up to `chunk_size` rows in a call, in `num_threads` threads."""

    num_threads: int

    def __init__(self, terms: tuple[Term, ...], read: Callable[[Chunk], Values], rows: Rows):
        self.terms, self.read, self.rows = terms, read, rows
        self.num_draws, self.num_rows = terms[0].num_draws, rows.features.num_rows
        max_rows = bootstrap.get_block_size(self.num_draws)
        self.chunk_size = get_backend().prediction.get_chunk_rows(self.num_rows, max_rows)

    def list_chunks(self) -> list[slice]:
        starts = range(0, max(self.num_rows, 1), self.chunk_size)
        return [slice(start, min(start + self.chunk_size, self.num_rows)) for start in starts]

    @abc.abstractmethod
    def reduce_chunk(
        self, reduce: Reduction, chunk: slice, arrays: Sequence[np.ndarray], **static: Hashable
    ) -> Any:
        """Return ``reduce(values, *arrays, **static)`` in NumPy, for a slice of the rows."""


def create_evaluator(
    terms: tuple[Term, ...], read: Callable[[Chunk], Values], rows: Rows
) -> AbstractEvaluator:
    is_on_device = get_backend().prediction.is_on_device
    return (DeviceEvaluator if is_on_device else HostEvaluator)(terms, read, rows)


class HostEvaluator(AbstractEvaluator):
    """Only the forests are compiled, so a new reduction compiles nothing."""

    def __init__(self, terms: tuple[Term, ...], read: Callable[[Chunk], Values], rows: Rows):
        super().__init__(terms, read, rows)
        self.num_threads = strategy.get_thread_count()
        self._get_predictor = functools.cache(lambda index: terms[index].source.predictor())  # type: ignore[union-attr]

    def reduce_chunk(
        self, reduce: Reduction, chunk: slice, arrays: Sequence[np.ndarray], **static: Hashable
    ) -> Any:
        rows = self.rows.take(chunk)
        padded, row_count = rows.features.pad_rows(self.chunk_size), rows.features.num_rows

        @functools.cache
        def predict(index: int, arm: int | None) -> Float[np.ndarray, "draws basis rows"]:
            return self._get_predictor(index)(set_arm(padded, arm))[..., :row_count]

        values = self.read(Chunk(self.terms, rows, predict))
        return reduce(np.broadcast_to(values, (self.num_draws, row_count)), *arrays, **static)


class DeviceEvaluator(AbstractEvaluator):
    """One compiled function evaluates the forests and reduces the draws, in float32."""

    num_threads = _DEVICE_THREADS

    def __init__(self, terms: tuple[Term, ...], read: Callable[[Chunk], Values], rows: Rows):
        super().__init__(terms, read, rows)
        # Prediction ignores these static fields, so fits that differ in them share a program.
        self.rows = rows._replace(
            features=replace(rows.features.disable_narrow_features(), ordered_width=0)
        )
        self._request = f"Predicting from {self.num_draws:,} draws"
        # Terms may share a source, which is then copied and evaluated once.
        sources = {id(term.source): term.source for term in terms}
        self._layout = tuple(
            (list(sources).index(id(term.source)), term.basis, term.arm) for term in terms
        )
        with devices.translate_memory_errors(self._request, _REMEDY):
            self._sources = [
                source.to_device() if isinstance(source, AbstractForestDraws) else source
                for source in sources.values()
            ]
        if stored := [source for source in sources.values() if isinstance(source, StoredForest)]:
            self._limit_chunk_size(stored)

    def reduce_chunk(
        self, reduce: Reduction, chunk: slice, arrays: Sequence[np.ndarray], **static: Hashable
    ) -> Any:
        rows = self.rows.take(np.resize(np.arange(chunk.start, chunk.stop), self.chunk_size))
        with devices.translate_memory_errors(self._request, _REMEDY):
            result = CompiledFunction(_reduce_on_device)(
                self._sources,
                [(term.level, term.slope) for term in self.terms],
                self.read if isinstance(self.read, Partial) else Partial(self.read),
                rows,
                [pad_axis(array, self.chunk_size) for array in arrays],
                layout=self._layout,
                num_draws=self.num_draws,
                reduce=reduce,
                **static,
            )
            return jax.device_get(result)

    def _limit_chunk_size(self, forests: Sequence[StoredForest]) -> None:
        """Halve the chunks until those of all threads fit in the device's free memory."""
        num_sums = sum(forest.root_value.shape[-1] for forest in forests)
        num_trees = self.num_draws * max(forest.num_trees for forest in forests)

        def estimate_bytes() -> int:
            nodes = min(num_trees * self.chunk_size, MAX_TRAVERSED_NODES)
            values = (2 * num_sums + _REDUCTION_COPIES) * self.num_draws * self.chunk_size
            return 4 * self.num_threads * (3 * nodes + values)

        free_bytes = devices.get_free_bytes()
        while self.chunk_size > _MIN_CHUNK_ROWS and estimate_bytes() > free_bytes:
            self.chunk_size //= 2
        request = f"Predicting {self.chunk_size} rows at a time from {self.num_draws:,} draws"
        devices.require_device_memory(estimate_bytes(), request, _REMEDY)


def _reduce_on_device(
    sources: list[Any],
    coefficients: list[tuple[Any, Any]],
    read: Callable[[Chunk], Values],
    rows: Rows,
    arrays: list[jax.Array],
    *,
    layout: tuple[tuple[int, str | None, int | None], ...],
    num_draws: int,
    reduce: Reduction,
    **static: Hashable,
) -> Any:
    """`layout` holds each term's index in `sources`, its basis and its arm."""
    terms = tuple(
        Term(sources[index], level, slope, basis, arm)
        for (index, basis, arm), (level, slope) in zip(layout, coefficients, strict=True)
    )

    @functools.cache
    def predict(index: int, arm: int | None) -> Float[jax.Array, "draws basis rows"]:
        return sources[layout[index][0]].sum_leaves(set_arm(rows.features, arm))

    with jax.default_matmul_precision("highest"):
        shape = num_draws, rows.features.num_rows
        values = jnp.broadcast_to(read(Chunk(terms, rows, predict)), shape)
        return reduce(values, *arrays, **static)

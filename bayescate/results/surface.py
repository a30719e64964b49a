"""A posterior function of the covariates, evaluated from stored terms a chunk of rows at a time."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.backend import get_backend
from bayescate.data.memory import require_memory
from bayescate.errors import check_number
from bayescate.inference import bootstrap
from bayescate.results.effect import Effect, summarize_draws
from bayescate.results.evaluation import AbstractEvaluator, Reduction, create_evaluator
from bayescate.results.namespace import get_namespace, promote_on_host
from bayescate.results.terms import Chunk, Rows, Term, Values
from bayescate.runtime.threads import map_in_threads


@dataclass(frozen=True)
class PosteriorFunction:
    """``offset + scale * read(terms)`` at some rows.

    The terms stay standardised, in float32; the units are restored afterwards, in float64. `read`
    is a module-level function or a `jax.tree_util.Partial` of one, so that it is compiled once.
    `cluster` holds the rows' groups for the Bayesian bootstrap, where `rows` does not.
    """

    terms: tuple[Term, ...]
    rows: Rows
    chains: int
    read: Callable[[Chunk], Values] = Chunk.mean
    scale: float = 1.0
    offset: float = 0.0
    cluster: Int[np.ndarray, " rows"] | None = None

    def summarize_rows(self, index: pd.Index, estimand: str, level: float) -> Effect:
        """Summarise every row, without ever holding all rows' draws."""
        check_number("level", level, 0, 1)
        table = self.scale * np.asarray(
            self.reduce_draws(summarize_draws, level=float(level)), float
        )
        table[[0, 2, 3]] += self.offset
        return Effect.from_table(table, index, estimand, level, self.compute_draws, is_per_row=True)

    def compute_mean(self) -> Float[np.ndarray, " rows"]:
        return self._restore_units(self.reduce_draws(_average_draws))

    def reduce_draws(self, reduce: Reduction, **static: Hashable) -> Float[np.ndarray, "... rows"]:
        """Apply a reduction over the draws to the standardised values of every row."""
        return np.concatenate([part for _, part in self._map_rows(reduce, **static)], axis=-1)

    def compute_draws(
        self, rows: Int[np.ndarray, " chosen"] | None = None
    ) -> Float[np.ndarray, "chain draw chosen"]:
        chosen = self if rows is None else replace(self, rows=self.rows.take(rows))
        shape = self._num_draws, chosen.rows.features.num_rows
        require_memory(
            8 * math.prod(shape),
            "{:,} draws of {:,} rows".format(*shape),
            "Ask for fewer rows at a time, as in fit.cate(data[:10_000]).draws. Estimates and "
            "intervals need no such array.",
        )
        values = np.empty(shape)
        for rows_slice, chunk in chosen._map_rows(_keep_draws):
            values[:, rows_slice] = self._restore_units(chunk)
        return values.reshape(self.chains, shape[0] // self.chains, -1)

    def compute_averages(
        self,
        group: Int[np.ndarray, " rows"],
        weight: Float[np.ndarray, " rows"],
        bootstrap_seed: int | None = None,
        population_weight: Float[np.ndarray, " rows"] | None = None,
    ) -> list[Float[np.ndarray, "chain draw groups"]]:
        """Compute each draw's weighted mean in groups numbered from 0.

        Given a seed, a second array follows, in which every draw also reweights the rows by a
        Bayesian bootstrap and any `population_weight`. The same seed gives the same weights, so
        that averages over different groups are draws from one posterior.
        """
        num_groups, num_draws = int(group.max()) + 1, self._num_draws
        require_memory(
            32 * num_draws * num_groups,
            f"{num_draws:,} draws of {num_groups:,} groups",
            "Merge groups, or cut a continuous column with bins=.",
        )

        evaluator = create_evaluator(self.terms, self.read, self.rows)
        max_groups = min(1 << (num_groups - 1).bit_length(), evaluator.chunk_size)

        def sum_chunk(
            rows: slice, random: Values
        ) -> tuple[Int[np.ndarray, " present"], Float[np.ndarray, "kinds 2 draws present"]]:
            present, group_index = np.unique(group[rows], return_inverse=True)
            arrays: list[Any] = [group_index, weight[rows].astype(np.float32)]
            if bootstrap_seed is not None:
                factor = 1 if population_weight is None else np.float32(population_weight[rows])
                arrays += [arrays[1] * factor, random]
            sums = evaluator.reduce_chunk(_sum_groups, rows, arrays, max_groups=max_groups)
            return present, sums[..., : len(present)]

        totals = np.zeros((1 if bootstrap_seed is None else 2, 2, num_draws, num_groups))
        randoms = self._draw_weights(evaluator, bootstrap_seed, group)
        for present, part in self._map_chunks(evaluator, sum_chunk, randoms):
            totals[..., present] += part
        return [self._split_chains(weighted / total_weight) for weighted, total_weight in totals]

    def compute_regressions(
        self,
        basis: Float[np.ndarray, "rows columns"],
        weight: Float[np.ndarray, " rows"],
        bootstrap_seed: int | None,
    ) -> Float[np.ndarray, "chain draw columns"]:
        """Regress each draw on a basis, under the bootstrap of `compute_averages`."""
        # Whitened, since the normal equations square the condition of a column such as a year.
        inverse_root = np.linalg.inv(np.linalg.qr(basis * np.sqrt(weight)[:, None], mode="r"))
        first, second = np.triu_indices(basis.shape[1])
        evaluator = create_evaluator(self.terms, self.read, self.rows)

        def sum_chunk(rows: slice, random: Values) -> tuple[np.ndarray, np.ndarray]:
            arrays = [(basis[rows] @ inverse_root).T, weight[rows], random]
            return evaluator.reduce_chunk(_sum_normal_equations, rows, arrays)

        upper: Any = 0
        moments: Any = 0
        randoms = self._draw_weights(evaluator, bootstrap_seed, np.zeros(len(basis), int))
        for left, right in self._map_chunks(evaluator, sum_chunk, randoms):
            upper, moments = upper + promote_on_host(left), moments + promote_on_host(right)
        gram = np.empty((len(upper), *inverse_root.shape))
        gram[:, first, second] = gram[:, second, first] = upper
        solution = np.linalg.solve(gram, moments[..., None])[..., 0]
        return self._split_chains(solution @ inverse_root.T)

    @property
    def _num_draws(self) -> int:
        return self.terms[0].num_draws

    def _draw_weights(
        self, evaluator: AbstractEvaluator, seed: int | None, group: Int[np.ndarray, " rows"]
    ) -> Iterable[Values]:
        """Yield each chunk's bootstrap weights; with no seed, ones."""
        if seed is None:
            return (np.ones((1, rows.stop - rows.start)) for rows in evaluator.list_chunks())
        size = evaluator.chunk_size
        cluster = self.rows.group if self.cluster is None else self.cluster
        return bootstrap.draw_weights(seed, self._num_draws, group, cluster, size)

    def _restore_units(self, values: np.ndarray) -> np.ndarray:
        return self.offset + np.multiply(self.scale, values, dtype=np.float64)

    def _split_chains(
        self, values: Float[np.ndarray, "draws units"]
    ) -> Float[np.ndarray, "chain draw units"]:
        return self._restore_units(values).reshape(self.chains, len(values) // self.chains, -1)

    def _map_rows(
        self, reduce: Reduction, **static: Hashable
    ) -> Iterator[tuple[slice, Float[np.ndarray, "... rows"]]]:
        """Yield each chunk's slice of the rows, and the reduction's result for each row in it."""
        evaluator = create_evaluator(self.terms, self.read, self.rows)

        def reduce_chunk(rows: slice) -> tuple[slice, Float[np.ndarray, "... rows"]]:
            result = evaluator.reduce_chunk(reduce, rows, (), **static)
            return rows, result[..., : rows.stop - rows.start]

        return self._map_chunks(evaluator, reduce_chunk)

    def _map_chunks[Result](
        self, evaluator: AbstractEvaluator, function: Callable[..., Result], *items: Iterable[Any]
    ) -> Iterator[Result]:
        """Call `function` in threads, on each chunk's slice and its entry of each of `items`."""
        chunks = evaluator.list_chunks()
        jobs = zip(chunks, *items, strict=True)
        num_threads = min(evaluator.num_threads, len(chunks))
        return map_in_threads(lambda job: function(*job), jobs, num_threads)


def _keep_draws(values: Values) -> Values:
    return values


def _average_draws(values: Values) -> Float[np.ndarray, " rows"]:
    return values.mean(axis=0)


def _sum_groups(
    values: Values,
    group_index: Int[np.ndarray, " rows"],
    weight: Float[np.ndarray, " rows"],
    population_weight: Float[np.ndarray, " rows"] | None = None,
    random: Values | None = None,
    *,
    max_groups: int,
) -> Float[np.ndarray, "kinds 2 draws groups"]:
    """Sum the weighted values and the weights; given `random`, under the bootstrap too."""
    arrays, sum_groups = get_namespace(values), get_backend().prediction.sum_groups
    kinds = [weight[None]] if random is None else [weight[None], population_weight * random]
    sums: Sequence[Any] = [
        sum_groups(summands, group_index, max_groups)
        for weights in kinds
        for summands in (weights * values, weights)
    ]
    return arrays.stack(arrays.broadcast_arrays(*sums)).reshape(len(kinds), 2, len(values), -1)


def _sum_normal_equations(
    values: Values,
    basis: Float[np.ndarray, "columns rows"],
    weight: Float[np.ndarray, " rows"],
    random: Values,
) -> tuple[Float[np.ndarray, "#draws pairs"], Float[np.ndarray, "draws columns"]]:
    """Return the upper triangle of each draw's Gram matrix, and its right-hand side."""
    first, second = np.triu_indices(len(basis))
    weights = promote_on_host(weight) * random
    return weights @ (basis[first] * basis[second]).T, (weights * values) @ basis.T

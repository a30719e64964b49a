"""The primitives of the regressions."""

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float

from bayescate.backend import lasso
from bayescate.backend.arrays import put_entry, take_entry
from bayescate.backend.lasso import LassoSolution
from bayescate.runtime.strategy import get_matmul_precision

# Backfitting holds about a kilobyte for each row of each target in a batch.
_MAX_BATCH_ROWS, _MAX_BATCH_TARGETS = 2**22, 16
_MIN_BLOCKED_COLUMNS, _MAX_LOOPED_COLUMNS = 192, 8

_Basis = Float[Array, "columns rows"]
_Rows = Float[Array, " rows"]
_Columns = Float[Array, " columns"]


class AbstractRegression(abc.ABC):
    """How the regressions iterate over rows, folds, targets and penalties.

    Attributes
    ----------
    prefers_float64
        Whether the estimators use float64 even for a learner that does not need it.
    skips_zero_weights
        Whether a sum over rows first lists those with non-zero weight. Its trip count then depends
        on data.
    penalty_block_size
        The number of penalties on a lasso's path that are solved at once.
    """

    prefers_float64: bool
    skips_zero_weights: bool
    penalty_block_size: int

    @abc.abstractmethod
    def use_full_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which matrix products keep all of float32's precision."""

    @abc.abstractmethod
    def map_folds[Input, Output](
        self, function: Callable[[Input], Output], inputs: Input
    ) -> Output:
        """Apply `function` along the first axis of `inputs`, which has an entry for each fold."""

    @abc.abstractmethod
    def map_targets[Input, Output](
        self, function: Callable[[Input], Output], inputs: Input, num_rows: int
    ) -> Output:
        """Apply a regression of `num_rows` rows along the first axis of `inputs`."""

    @abc.abstractmethod
    def solve_lasso(
        self,
        gram: Float[Array, "columns columns"],
        start: LassoSolution,
        thresholds: Float[Array, "penalties features"],
        tolerance: Float[ArrayLike, ""],
    ) -> LassoSolution:
        """Solve for a block of `penalty_block_size` penalties, from the solution before it."""

    def _get_precision(self) -> str:
        return get_matmul_precision()

    def compute_gram(self, matrix: Float[Array, "rows columns"]) -> Float[Array, "columns columns"]:
        """Compute the cross-products of the columns of `matrix`."""
        return matrix.T @ matrix

    def sweep_coordinates(
        self, basis: _Basis, weight: _Rows, residual: _Rows, curvature: _Columns, offset: _Columns
    ) -> tuple[_Columns, _Rows]:
        """Make one Gauss-Seidel pass. Return the coefficients' increments, and the new residual.

        An increment is `offset` plus the column's weighted product with the residual so far, over
        `curvature`.
        """

        def update_coordinate(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            increments, residual = carry
            column = take_entry(basis, index)
            gradient = jnp.matmul(weight * residual, column, precision=self._get_precision())
            increment = take_entry(offset, index) + gradient / take_entry(curvature, index)
            increments = put_entry(increments, index, increment)
            return increments, residual - take_entry(increments, index) * column

        initial = jnp.zeros_like(offset), residual
        return jax.lax.fori_loop(0, len(basis), update_coordinate, initial)

    @abc.abstractmethod
    def get_table_rows(self, num_rows: int) -> int:
        """Return the number of rows of a wide table that are formed at a time."""

    @abc.abstractmethod
    def get_window_rows(self, num_rows: int) -> int:
        """Return the number of rows of a kernel's window that are read at a time."""


class CpuRegression(AbstractRegression):
    """Sequential loops that skip unnecessary work."""

    prefers_float64 = True
    skips_zero_weights = True
    penalty_block_size = 1

    def use_full_precision(self) -> contextlib.AbstractContextManager[Any]:
        if (precision := get_matmul_precision()) == "default":
            return contextlib.nullcontext()
        return jax.default_matmul_precision(precision)

    def map_folds[Input, Output](
        self, function: Callable[[Input], Output], inputs: Input
    ) -> Output:
        return jax.lax.map(function, inputs)

    def map_targets[Input, Output](
        self, function: Callable[[Input], Output], inputs: Input, num_rows: int
    ) -> Output:
        return jax.lax.map(function, inputs)

    def solve_lasso(
        self,
        gram: Float[Array, "columns columns"],
        start: LassoSolution,
        thresholds: Float[Array, "1 features"],
        tolerance: Float[ArrayLike, ""],
    ) -> LassoSolution:
        solution = lasso.solve_by_coordinate_descent(gram, start, thresholds[0], tolerance)
        return LassoSolution(*(part[None] for part in solution))

    def compute_gram(self, matrix: Float[Array, "rows columns"]) -> Float[Array, "columns columns"]:
        if matrix.shape[1] < _MIN_BLOCKED_COLUMNS:
            return super().compute_gram(matrix)
        # XLA has no symmetric product, so one off-diagonal block is computed and mirrored.
        first, second = jnp.array_split(matrix.T, 2)
        cross = first @ second.T
        return jnp.block([[first @ first.T, cross], [cross.T, second @ second.T]])

    def get_table_rows(self, num_rows: int) -> int:
        return 256

    def get_window_rows(self, num_rows: int) -> int:
        return min(max(num_rows // 32, 128), 1024, num_rows)


class GpuRegression(AbstractRegression):
    """Batches and dense matrix products, which need few kernel launches."""

    prefers_float64 = False
    skips_zero_weights = False
    penalty_block_size = 8

    def use_full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def map_folds[Input, Output](
        self, function: Callable[[Input], Output], inputs: Input
    ) -> Output:
        return jax.vmap(function)(inputs)

    def map_targets[Input, Output](
        self, function: Callable[[Input], Output], inputs: Input, num_rows: int
    ) -> Output:
        target_count = len(jax.tree.leaves(inputs)[0])
        limit = min(max(_MAX_BATCH_ROWS // num_rows, 1), _MAX_BATCH_TARGETS)
        if target_count <= limit:
            return jax.vmap(function)(inputs)
        # A remainder would compile `function` twice.
        batch_size = max(size for size in range(1, limit + 1) if target_count % size == 0)
        return jax.lax.map(function, inputs, batch_size=batch_size)

    def solve_lasso(
        self,
        gram: Float[Array, "columns columns"],
        start: LassoSolution,
        thresholds: Float[Array, "penalties features"],
        tolerance: Float[ArrayLike, ""],
    ) -> LassoSolution:
        return lasso.solve_by_proximal_gradient(gram, start, thresholds, tolerance)

    def _get_precision(self) -> str:
        return "highest"

    def sweep_coordinates(
        self, basis: _Basis, weight: _Rows, residual: _Rows, curvature: _Columns, offset: _Columns
    ) -> tuple[_Columns, _Rows]:
        if len(basis) <= _MAX_LOOPED_COLUMNS:
            return super().sweep_coordinates(basis, weight, residual, curvature, offset)
        # The pass is a forward substitution in the Gram matrix.
        with self.use_full_precision():
            weighted = basis * weight
            triangle = jnp.tril(weighted @ basis.T, -1) + jnp.diag(curvature)
            solve = functools.partial(solve_triangular, lower=True)
            increments = factorize_matrix(solve, triangle, curvature * offset + weighted @ residual)
            return increments, residual - increments @ basis

    def get_table_rows(self, num_rows: int) -> int:
        return min(num_rows, 65_536)

    def get_window_rows(self, num_rows: int) -> int:
        return num_rows


def factorize_matrix[Result](function: Callable[..., Result], *arrays: Array) -> Result:
    """Apply a matrix factorisation. Under `vmap` on a CPU device, it takes one matrix at a time.

    A batched LAPACK call blocks one of XLA's threads while it waits for the others, so calls from
    several threads can deadlock. That depends on the device, and not on the backend.
    """
    sequential = jax.custom_batching.sequential_vmap(lambda *operands: function(*operands))
    return jax.lax.platform_dependent(*arrays, cpu=sequential, default=function)

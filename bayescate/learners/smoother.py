"""A kernel ridge regression that adds non-linear terms and interactions to a linear model.

The kernel is Gaussian in the covariates that the linear model selected, each scaled by its
relevance, plus a Gaussian kernel in the linear predictor, which adapts the link function. Each fold
has a separate kernel, so that it does not depend on held-out rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayescate.backend import get_backend, multiply_matrices
from bayescate.backend.arrays import gather_values
from bayescate.backend.regression import factorize_matrix
from bayescate.learners.moments import sum_weighted_blocks
from bayescate.learners.scores import AnyArray, get_array_namespace
from bayescate.learners.task import Task
from bayescate.runtime import strategy
from bayescate.runtime.stored_classes import store_as
from bayescate.trees import Stream

_MAX_INPUT_COUNT = 8
_MAX_INPUT = np.float32(3)
_LENGTH_SCALE = 0.85
_PREDICTOR_KNOTS = np.linspace(-3, 3, 8, dtype=np.float32)[:, None]
_PREDICTOR_SCALE, _INTERCEPT_SCALE = 0.5, 10.0
_PENALTIES = np.geomspace(1e4, 1e-2, 13)
_MIN_CURVATURE = 0.02
_JITTER = 1e-4


@store_as("kernel_smoother", input_scale="stretch")
class KernelSmoother(NamedTuple):
    """One fold's correction; with a leading axis, every fold's.

    Attributes
    ----------
    inputs, input_scale
        The indices of the kernel's input columns, and their scale factors.
    intercept, slopes
        The coefficients of the standardised linear predictor.
    max_input, predictor_knots
        The limit of the standardised inputs and predictor, and the centres of the latter's kernels.
    coefficients
        The coefficients of the kernels, a constant and the linear predictor.
    """

    inputs: Int[AnyArray, " inputs"]
    input_scale: Float[AnyArray, " inputs"]
    centres: Float[AnyArray, "centres inputs"]
    intercept: Float[AnyArray, ""]
    slopes: Float[AnyArray, " columns"]
    max_input: Float[AnyArray, ""]
    predictor_knots: Float[AnyArray, "knots 1"]
    coefficients: Float[AnyArray, " basis"] = None

    def __call__(self, columns: Float[AnyArray, "rows columns"]) -> Float[AnyArray, " rows"]:
        monomials = self.compute_monomials(columns, self.intercept + columns @ self.slopes)
        return _evaluate_basis(monomials, self.compute_exponents()) @ self.coefficients

    def compute_monomials(
        self, columns: Float[AnyArray, "rows columns"], linear_predictor: Float[AnyArray, " rows"]
    ) -> Float[AnyArray, "rows powers"]:
        """Compute the monomials of the kernels' exponents, followed by `linear_predictor`."""
        points = _scale_inputs(columns, self.inputs, self.input_scale, self.max_input)
        predictor = linear_predictor.astype(np.float32)[:, None]
        clipped = predictor.clip(-self.max_input, self.max_input)
        xp = get_array_namespace(columns, self.centres)
        squared_norm = (points**2).sum(axis=1, keepdims=True)
        monomials = points, squared_norm, clipped, clipped**2, xp.ones_like(predictor), predictor
        return xp.concat(monomials, axis=1)

    def compute_exponents(self) -> Float[AnyArray, "powers basis"]:
        """Compute the exponents' coefficients for the centres, knots, constant and predictor."""
        xp, (centre_count, input_count) = get_array_namespace(self.centres), self.centres.shape
        zero = xp.zeros((centre_count, 1), np.float32)
        squared_norm = (self.centres**2).sum(1, keepdims=True)
        exponents = self.centres, zero - 0.5, zero, zero, -squared_norm / 2, zero
        centre_kernels = xp.concat(exponents, axis=1)
        other_exponents = np.zeros((len(self.predictor_knots) + 2, input_count + 5), np.float32)
        other_exponents[:-2, -4:-1] = self.predictor_knots ** [1, 0, 2] * [1, -0.5, -0.5]
        return xp.concat([centre_kernels, other_exponents]).T


def choose_centre_count(row_count: int) -> int:
    """Return the default number of kernel centres for `row_count` rows."""
    return 40 if row_count <= 2048 else 86


def fit_kernel_correction(
    stream: Stream,
    task: Task,
    linear_predictor: Float[Array, "folds rows"],
    intercept: Float[Array, " folds"],
    slopes: Float[Array, "folds columns"],
    centre_count: int,
) -> tuple[KernelSmoother, Float[Array, "folds rows"]]:
    """Take a penalised Newton step from each fold's linear model. Also return the new predictor."""
    weight, random_keys = task.normalise_weight(), stream.draw_uniform(task.weight.shape)
    regression = get_backend().regression
    table_rows = max(regression.get_table_rows(len(weight)), 1024)
    block_rows = strategy.get_block_rows(len(weight), table_rows)

    def fit_fold(
        fold_inputs: tuple[Array, ...],
    ) -> tuple[KernelSmoother, tuple[Array, Array], Array]:
        fold, linear_predictor, intercept, slopes = fold_inputs
        training_weight = weight * (task.fold != fold)
        centre = jnp.average(linear_predictor, weights=training_weight)
        variance = jnp.average((linear_predictor - centre) ** 2, weights=training_weight)
        scale = 1 / (jnp.sqrt(variance) + 1e-6)
        standardised = (linear_predictor - centre) * scale

        inputs, input_scale = _select_inputs(task, slopes)
        rows = jax.lax.top_k(random_keys * (training_weight > 0), centre_count)[1]
        centres = _scale_inputs(task.columns[rows], inputs, input_scale, _MAX_INPUT)
        linear = (intercept - centre) * scale, slopes * scale
        smoother = KernelSmoother(
            inputs, input_scale, centres, *linear, _MAX_INPUT, _PREDICTOR_KNOTS
        )
        monomials = smoother.compute_monomials(task.columns, standardised)
        exponents = smoother.compute_exponents()

        def evaluate_basis(rows: Int[Array, " block"]) -> Float[Array, "block basis"]:
            return _evaluate_basis(gather_values(monomials, rows), exponents)

        def compute_losses(rows: Int[Array, " block"], weight: Float[Array, " block"]) -> Array:
            corrections = multiply_matrices(paths, evaluate_basis(rows).T)
            corrected = jnp.float32(gather_values(linear_predictor, rows)) + corrections
            block_task = replace(task, target=gather_values(task.target, rows))
            return multiply_matrices(block_task.compute_loss(corrected), jnp.float32(weight))

        paths = _solve_ridge_path(task, centres, evaluate_basis, linear_predictor, training_weight)
        held_out_losses = sum_weighted_blocks(compute_losses, weight - training_weight)
        return smoother._replace(coefficients=paths), (monomials, exponents), held_out_losses

    def predict_fold(fold_inputs: tuple[Array, Array, Array]) -> Array:
        monomials, exponents, coefficients = fold_inputs
        blocks = monomials.reshape(-1, block_rows, len(exponents))
        return jax.lax.map(
            lambda block: multiply_matrices(_evaluate_basis(block, exponents), coefficients), blocks
        )

    folds = jnp.arange(task.num_folds)
    smoothers, factors, losses = regression.map_folds(
        fit_fold, (folds, linear_predictor, intercept, slopes)
    )
    best_index = losses.sum(axis=0).argmin()
    # Shrinking a propensity score biases an average effect, whereas its variance averages out.
    best_index = jnp.minimum(best_index + (task.is_binary & (best_index > 0)), len(_PENALTIES))
    smoothers = smoothers._replace(coefficients=smoothers.coefficients[:, best_index])
    corrections = regression.map_folds(predict_fold, (*factors, smoothers.coefficients))
    return smoothers, linear_predictor + corrections.reshape(linear_predictor.shape)


def _select_inputs(
    task: Task, slopes: Float[Array, " columns"]
) -> tuple[Int[Array, " inputs"], Float[Array, " inputs"]]:
    """Return the base columns with the largest squared coefficients, and their scale factors."""
    squares = jnp.tile(slopes**2, len(task.parents))
    relevance = get_backend().reductions.add_by_index(
        jnp.zeros_like(slopes), task.parents.ravel(), squares
    )
    relevance, inputs = jax.lax.top_k(jnp.float32(relevance), min(_MAX_INPUT_COUNT, len(relevance)))
    return inputs, jnp.sqrt(relevance / (relevance.sum() + 1e-30)) / _LENGTH_SCALE


def _solve_ridge_path(
    task: Task,
    centres: Float[Array, "centres inputs"],
    basis: Callable[[Int[Array, " block"]], Float[Array, "block basis"]],
    linear_predictor: Float[Array, " rows"],
    weight: Float[Array, " rows"],
) -> Float[Array, "penalties basis"]:
    """Compute the basis coefficients for a zero correction, and then for each penalty."""
    # Whitening by the centres' kernel matrix turns a ridge penalty into the RKHS norm.
    centre_kernels = _compute_kernel_matrix(centres.astype(float)) + _JITTER * np.eye(len(centres))
    predictor_kernels = _compute_kernel_matrix(_PREDICTOR_KNOTS) / _PREDICTOR_SCALE**2
    norm = jax.scipy.linalg.block_diag(
        centre_kernels, predictor_kernels, np.diag([_INTERCEPT_SCALE**-2, 1])
    )
    whitening = jnp.float32(factorize_matrix(_invert_cholesky_factor, norm))

    mean = task.apply_inverse_link(linear_predictor)
    curvature = jnp.maximum(task.compute_curvature(mean), _MIN_CURVATURE)
    response = jnp.float32((task.target - mean) / curvature)
    # An extra column for the response yields its cross-products with the basis too.
    padded_whitening = jnp.pad(whitening.T, [(0, 0), (0, 1)])
    is_response = np.arange(len(norm) + 1) == len(norm)

    def compute_products(rows: Int[Array, " block"], weight: Float[Array, " block"]) -> Array:
        whitened = multiply_matrices(basis(rows), padded_whitening)
        matrix = jnp.where(is_response, gather_values(response, rows)[:, None], whitened)
        matrix *= jnp.float32(jnp.sqrt(weight))[:, None]
        return multiply_matrices(matrix.T, matrix)

    gram = sum_weighted_blocks(compute_products, weight * curvature)

    def solve_ridge(penalty: Float[Array, ""]) -> Float[Array, " basis"]:
        # The eigenvalues span more than float32 resolves, but Cholesky is invariant to scaling.
        matrix = gram[:-1, :-1] + penalty * jnp.eye(len(norm))
        return factorize_matrix(_solve_by_cholesky, matrix, gram[-1, :-1])

    path = jax.vmap(solve_ridge)(jnp.asarray(_PENALTIES, float))
    # Rounding can leave the smallest penalties' matrices indefinite. They give no correction.
    path = jnp.where(jnp.isfinite(path).all(axis=1, keepdims=True), path, 0)
    return jnp.float32(jnp.pad(path, [(1, 0), (0, 0)]) @ whitening)


def _solve_by_cholesky(
    matrix: Float[Array, "size size"], vector: Float[Array, " size"]
) -> Float[Array, " size"]:
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix, lower=True), vector)


def _invert_cholesky_factor(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)


def _scale_inputs(
    columns: Float[Array, "rows columns"],
    inputs: Int[Array, " inputs"],
    input_scale: Float[Array, " inputs"],
    max_input: Float[AnyArray, ""],
) -> Float[Array, "rows inputs"]:
    return columns[:, inputs].clip(-max_input, max_input).astype(np.float32) * input_scale


def _evaluate_basis(
    monomials: Float[AnyArray, "rows powers"], exponents: Float[AnyArray, "powers basis"]
) -> Float[AnyArray, "rows basis"]:
    xp, basis_size = get_array_namespace(monomials, exponents), exponents.shape[1]
    log_kernels = monomials @ exponents if xp is np else multiply_matrices(monomials, exponents)
    return xp.where(np.arange(basis_size) == basis_size - 1, monomials[:, -1:], xp.exp(log_kernels))


def _compute_kernel_matrix(
    points: Float[Array | np.ndarray, "points inputs"],
) -> Float[Array, "points points"]:
    return jnp.exp(-((points[:, None] - points) ** 2).sum(axis=-1) / 2)

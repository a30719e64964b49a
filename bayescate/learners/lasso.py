"""The weighted lasso along a path of penalties, and cross-validation of the penalty.

With weights w that sum to one, the coefficients minimise

    sum_i w_i (y_i - a - u_i'g - x_i'b)^2 / 2 + penalty * sum_j loading_j |b_j|,

for unpenalised columns u and features x. Everything is computed from Gram matrices, so the rows are
read once, and the cost of the path depends only on the number of columns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayescate.backend import get_backend
from bayescate.backend.arrays import create_indices, put_entry
from bayescate.backend.lasso import LassoSolution
from bayescate.learners.moments import Moments, compute_fold_products, compute_fold_weights
from bayescate.learners.precision import enable_float64

_TOLERANCE = 1e-10
_MIN_PENALTY_RATIO = 1e-3
_MIN_PENALTY_RATIO_IF_WIDE = 1e-2


class LassoPath(NamedTuple):
    """Fits at decreasing penalties, starting from the smallest that excludes every feature.

    Attributes
    ----------
    loss, loss_error
        The held-out weighted mean squared error, and its standard error over folds.
    """

    penalties: Float[Array, " penalties"]
    intercept: Float[Array, " penalties"]
    unpenalised: Float[Array, "penalties unpenalised"]
    coefficients: Float[Array, "penalties features"]
    loss: Float[Array, " penalties"]
    loss_error: Float[Array, " penalties"]

    @property
    def best_index(self) -> Int[Array, ""]:
        """The index of the penalty with the minimum held-out loss."""
        return self.loss.argmin()

    @property
    def sparsest_index(self) -> Int[Array, ""]:
        """The index of the largest penalty within one standard error of the minimum loss."""
        return (self.loss <= self.loss[self.best_index] + self.loss_error[self.best_index]).argmax()


def lasso_path(
    features: Float[ArrayLike, "rows features"],
    outcome: Float[ArrayLike, " rows"],
    weight: Float[ArrayLike, " rows"],
    fold: Int[ArrayLike, " rows"],
    loadings: Float[ArrayLike, " features"] | None = None,
    unpenalised: Float[ArrayLike, "rows unpenalised"] | None = None,
    num_folds: int = 10,
    num_penalties: int = 100,
) -> LassoPath:
    """Fit the path to all rows, and score it on each fold in turn. The two counts are static.

    It is pure, and works in float64, so transform it inside ``with jax.enable_x64():``.

    Parameters
    ----------
    weight
        Also the row mask: a row with zero weight is padding, and must be finite. Constant features
        are never selected, so zeros can pad the features.
    fold
        Each row's fold index, below `num_folds`. At least two folds must be non-empty.
    loadings
        Each feature's penalty factor. By default, its weighted standard deviation.
    """
    with enable_float64(features, outcome, weight, fold):
        weight, fold = jnp.asarray(weight, float) / jnp.sum(weight), jnp.asarray(fold)
        blocks = [block for block in (unpenalised, features, outcome) if block is not None]
        matrix = jnp.column_stack([jnp.asarray(block, float) for block in blocks])
        means = weight @ matrix
        matrix = jnp.column_stack([jnp.ones_like(weight), matrix - means])
        unpenalised_count = matrix.shape[1] - np.shape(features)[1] - 1

        sums = compute_fold_products([matrix], weight, fold, num_folds)
        fold_weights = compute_fold_weights(weight, fold, num_folds)
        moments = Moments.from_sums(sums, fold_weights, unpenalised_count)
        standard_deviation = jnp.sqrt(jnp.diag(sums.sum(axis=0)))[unpenalised_count:-1]
        scale = standard_deviation if loadings is None else jnp.asarray(loadings)
        is_wide = jnp.sum(jnp.diag(moments.training[0])[:-1] > 0) >= jnp.sum(weight > 0)
        min_ratio = jnp.where(is_wide, _MIN_PENALTY_RATIO_IF_WIDE, _MIN_PENALTY_RATIO)
        ratios = min_ratio ** np.linspace(0, 1, num_penalties)
        penalties = _compute_max_penalty(moments, scale) * ratios
        paths, losses = solve_path(moments, penalties, scale[None], _TOLERANCE, num_penalties)

        loss = losses.sum(axis=0)
        squares = jnp.where(
            fold_weights[:, None] > 0, (losses / fold_weights[:, None] - loss) ** 2, 0
        )
        standard_error = jnp.sqrt(fold_weights @ squares / (jnp.sum(fold_weights > 0) - 1))
        fixed = moments.compute_unpenalised_coefficients(paths)[0]
        intercept = means[-1] + fixed[:, 0] - jnp.hstack([fixed[:, 1:], paths[0]]) @ means[:-1]
        return LassoPath(penalties, intercept, fixed[:, 1:], paths[0], loss, standard_error)


def _compute_max_penalty(moments: Moments, loadings: Float[Array, " features"]) -> Float[Array, ""]:
    """Compute the smallest penalty that excludes every feature from the fit to all rows."""
    return jnp.where(loadings > 0, jnp.abs(moments.training[0, -1, :-1]) / loadings, 0).max()


def solve_path(
    moments: Moments,
    penalties: Float[Array, " penalties"],
    loadings: Float[Array, "#fits features"],
    tolerance: Float[ArrayLike, ""],
    early_stopping_rounds: Int[ArrayLike, ""],
    is_active: Bool[ArrayLike, ""] = True,
) -> tuple[Float[Array, "fits penalties features"], Float[Array, "folds penalties"]]:
    """Solve each fit's path, up to `early_stopping_rounds` penalties past the best held-out loss.

    Returns the coefficients, and `Moments.compute_fold_losses`, which are infinite after the path
    stops. A step is taken only if it gains more than `tolerance` times the unexplained variance.

    Under `vmap`, a loop repeats its body for members that have finished. Pass False as `is_active`
    for those, so that they do not prolong the loops here.
    """
    regression, grams, penalty_count = get_backend().regression, moments.training, len(penalties)
    block_size = regression.penalty_block_size
    padded = jnp.pad(penalties, (0, -penalty_count % block_size), mode="edge")
    blocks = padded.reshape(-1, block_size)
    loadings = jnp.broadcast_to(loadings, grams[:, 0, 1:].shape)
    solve = jax.vmap(regression.solve_lasso, (0, 0, 0, None))

    def should_continue(state: _PathState) -> Bool[Array, ""]:
        return state.block_index * block_size <= state.last_index

    def solve_block(state: _PathState) -> _PathState:
        thresholds = blocks[state.block_index, :, None] * loadings[:, None]
        # An infinite tolerance ends the solver's loop at once, for a path that has stopped.
        block_tolerance = jnp.where(should_continue(state), tolerance, jnp.inf)
        solutions = solve(grams, state.solution, thresholds, block_tolerance)
        block_losses = moments.compute_fold_losses(solutions.coefficients)
        losses = put_entry(state.losses, state.block_index, block_losses)
        return _PathState(
            state.block_index + 1,
            LassoSolution(*(part[:, -1] for part in solutions)),
            put_entry(state.coefficients, state.block_index, solutions.coefficients),
            losses,
            find_last_index(losses),
        )

    def find_last_index(losses: Float[Array, "blocks folds size"]) -> Int[Array, ""]:
        """Apply the stopping rule one penalty at a time, so that it ignores `block_size`."""
        loss, index = losses.sum(axis=1).ravel()[:penalty_count], create_indices(penalty_count)
        is_earlier = index <= index[:, None]
        is_running_min = loss <= jnp.where(is_earlier, loss, jnp.inf).min(axis=1)
        best_index = jnp.where(is_earlier & is_running_min, index, 0).max(axis=1)
        should_stop = index >= best_index + early_stopping_rounds
        return jnp.where(should_stop, index, penalty_count - 1).min()

    initial_state = _PathState(
        jnp.int32(0),
        LassoSolution(jnp.zeros_like(loadings), grams[:, -1, :-1]),
        jnp.zeros((len(blocks), len(grams), block_size, loadings.shape[1])),
        jnp.full((len(blocks), len(grams) - 1, block_size), jnp.inf, float),
        jnp.int32(jnp.where(is_active, penalty_count - 1, -1)),
    )
    final_state = jax.lax.while_loop(should_continue, solve_block, initial_state)
    coefficients, losses = (
        jax.lax.collapse(part.swapaxes(0, 1), 1, 3)[:, :penalty_count]
        for part in (final_state.coefficients, final_state.losses)
    )
    is_solved = jnp.arange(penalty_count) <= final_state.last_index
    return coefficients, jnp.where(is_solved, losses, jnp.inf)


class _PathState(NamedTuple):
    block_index: Int[Array, ""]
    solution: LassoSolution
    coefficients: Float[Array, "blocks fits size features"]
    losses: Float[Array, "blocks folds size"]
    last_index: Int[Array, ""]

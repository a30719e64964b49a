"""Two solvers of the lasso on a Gram matrix, whose last row and column are the response's.

Both stop when no coordinate update would lower the objective by more than `tolerance` times the
unexplained variance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

_MAX_STEPS_PER_FEATURE = 500
_STEPS_PER_CHECK, _MAX_CHECKS = 8, 500
# As a fraction of the response's variance: a squared step below this is float32 rounding error.
_MIN_GAIN = 1e-12

_PenaltyBlock = Float[Array, "penalties features"]


class LassoSolution(NamedTuple):
    """Coefficients, and the features' covariances with the residual that they leave."""

    coefficients: Float[Array, "*penalties features"]
    negative_gradient: Float[Array, "*penalties features"]


def solve_by_coordinate_descent(
    gram: Float[Array, "columns columns"],
    start: LassoSolution,
    threshold: Float[Array, " features"],
    tolerance: Float[ArrayLike, ""],
) -> LassoSolution:
    """Update the coordinate with the largest gain first, so inactive features cost no steps."""
    variances = jnp.diag(gram)[:-1]
    inverse_variances = jnp.where(variances > 0, 1 / variances, 0)
    residual_variance = gram[-1, -1] - start.coefficients @ (
        gram[-1, :-1] + start.negative_gradient
    )
    min_gain = tolerance * jnp.abs(residual_variance)
    max_steps = _MAX_STEPS_PER_FEATURE * len(variances)

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        coefficients, negative_gradient, _, step_count = state
        optima = _apply_soft_threshold(negative_gradient + variances * coefficients, threshold)
        updates = optima * inverse_variances - coefficients
        gains = variances * updates**2
        index = gains.argmax()
        update = jnp.where(gains[index] > min_gain, updates[index], 0)
        updated = coefficients + update * (jnp.arange(len(variances)) == index)
        return updated, negative_gradient - update * gram[index, :-1], update != 0, step_count + 1

    state: tuple[Array, ...] = (*start, jnp.array(True), jnp.array(0))
    state = jax.lax.while_loop(lambda state: state[2] & (state[3] < max_steps), take_step, state)
    return LassoSolution(*state[:2])


class _FistaState(NamedTuple):
    """The state of FISTA for each penalty.

    Attributes
    ----------
    curvature
        The largest curvature along any step so far. The step size is its inverse.
    momentum_steps
        The number of steps since the momentum was last reset.
    """

    current: LassoSolution
    previous: LassoSolution
    curvature: Float[Array, "penalties 1"]
    momentum_steps: Float[Array, "penalties 1"]


def solve_by_proximal_gradient(
    gram: Float[Array, "columns columns"],
    start: LassoSolution,
    thresholds: _PenaltyBlock,
    tolerance: Float[ArrayLike, ""],
) -> LassoSolution:
    """Solve for several penalties at once by FISTA, at one float32 matrix product for each step.

    The columns are scaled to unit variance, and the momentum is reset whenever it opposes the step.
    """
    scales = jnp.sqrt(jnp.diag(gram))
    inverse_scales = jnp.where(scales > 0, 1 / scales, 0)
    correlations = jnp.float32(gram * inverse_scales * inverse_scales[:, None])
    matrix, response = correlations[:-1, :-1], correlations[-1, :-1]
    gradient_factor = inverse_scales[:-1] * inverse_scales[-1]
    thresholds = jnp.float32(thresholds * gradient_factor)

    def evaluate_gradient(coefficients: _PenaltyBlock) -> LassoSolution:
        product = jnp.matmul(coefficients, matrix, precision="highest")
        return LassoSolution(coefficients, response - product)

    def compute_min_gain(solution: LassoSolution) -> Float[Array, "penalties 1"]:
        residual_variance = 1 - _compute_dot(
            solution.coefficients, response + solution.negative_gradient
        )
        return jnp.maximum(jnp.float32(tolerance) * jnp.abs(residual_variance), _MIN_GAIN)

    def take_step(_: Array, state: _FistaState) -> _FistaState:
        (coefficients, negative_gradient), previous = state.current, state.previous
        change = coefficients - previous.coefficients
        gradient_change = previous.negative_gradient - negative_gradient
        step_curvature = _compute_dot(change, gradient_change) / (
            _compute_dot(change, change) + _MIN_GAIN
        )
        curvature = jnp.maximum(state.curvature, step_curvature)
        momentum = state.momentum_steps / (state.momentum_steps + 3)
        point = coefficients + momentum * change
        descent = negative_gradient - momentum * gradient_change
        updated = _apply_soft_threshold(point + descent / curvature, thresholds / curvature)
        is_opposed = _compute_dot(updated - point, updated - coefficients) < 0
        momentum_steps = jnp.where(is_opposed, 0, state.momentum_steps + 1)
        return _FistaState(evaluate_gradient(updated), state.current, curvature, momentum_steps)

    def take_steps(carry: tuple[_FistaState, Int[Array, ""]]) -> tuple[_FistaState, Int[Array, ""]]:
        # A fixed trip count needs no synchronisation with the host.
        return jax.lax.fori_loop(0, _STEPS_PER_CHECK, take_step, carry[0], unroll=2), carry[1] + 1

    def should_continue(carry: tuple[_FistaState, Int[Array, ""]]) -> Bool[Array, ""]:
        coefficients, negative_gradient = solution = carry[0].current
        updates = _apply_soft_threshold(coefficients + negative_gradient, thresholds) - coefficients
        return (updates**2 > compute_min_gain(solution)).any() & (carry[1] < _MAX_CHECKS)

    scaled = start.coefficients * scales[:-1] * inverse_scales[-1]
    parts = scaled, start.negative_gradient * gradient_factor
    initial = LassoSolution(*(jnp.broadcast_to(jnp.float32(p), thresholds.shape) for p in parts))
    ones = jnp.ones_like(thresholds[:, :1])
    carry = _FistaState(initial, initial, ones, 0 * ones), jnp.int32(0)
    final = jax.lax.while_loop(should_continue, take_steps, carry)[0].current
    # As in coordinate descent, a feature whose gain is below the tolerance is set to zero.
    is_active = final.coefficients**2 > compute_min_gain(final)
    coefficients, negative_gradient = evaluate_gradient(jnp.where(is_active, final.coefficients, 0))
    return LassoSolution(
        coefficients * inverse_scales[:-1] * scales[-1],
        negative_gradient * scales[:-1] * scales[-1],
    )


def _apply_soft_threshold(values: Array, threshold: Array) -> Array:
    return values - jnp.clip(values, -threshold, threshold)


def _compute_dot(first: _PenaltyBlock, second: _PenaltyBlock) -> Float[Array, "penalties 1"]:
    # A sum of products fuses with its operands, which `vecdot` does not.
    return (first * second).sum(axis=-1, keepdims=True)

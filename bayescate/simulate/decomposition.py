"""The decomposition of an effect's mean squared error, given the true values."""

from typing import NamedTuple

from jaxtyping import Array, Float


class ErrorDecomposition(NamedTuple):
    """Lechner's (2018) decomposition: ``effect = treated + control - 2 * correlated``.

    Attributes
    ----------
    effect, treated, control
        The mean squared errors of the effect and of each arm's mean outcome.
    correlated
        The mean product of the two arms' errors. Errors that the arms share cancel in the effect.
    """

    effect: Float[Array, "*batch"]
    treated: Float[Array, "*batch"]
    control: Float[Array, "*batch"]
    correlated: Float[Array, "*batch"]


def decompose_error(
    treated_error: Float[Array, "*batch rows"], control_error: Float[Array, "*batch rows"]
) -> ErrorDecomposition:
    """Average over the last axis, given each arm's fitted minus true mean, in NumPy or in JAX."""
    parts = (
        (treated_error - control_error) ** 2,
        treated_error**2,
        control_error**2,
        treated_error * control_error,
    )
    return ErrorDecomposition(*(part.mean(axis=part.ndim - 1) for part in parts))

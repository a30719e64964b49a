"""User-supplied nuisances: each a number, a column name or a vector, or one of those per arm."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from bayescate.data.observations import Observations
from bayescate.data.propensity import is_constant
from bayescate.data.table import Role
from bayescate.data.values import read_probabilities, to_finite_floats
from bayescate.errors import InputError, check_number, format_values
from bayescate.learners.scores import AnyArray, RowVector

_SUM_TOLERANCE = 1e-3

_Values = Float[np.ndarray, " rows"]
_ArmValues = Float[np.ndarray, "arms rows"]


def get_row_roles(
    option: str, provided: Role | Mapping[object, Role] | None
) -> dict[str, Role | None]:
    """Return the entries of `option` that have per-row values, for `Roles.from_table`."""
    parts = {option: provided}
    if isinstance(provided, Mapping):
        parts = {f"{option}[{arm!r}]": part for arm, part in provided.items()}
    return {name: role for name, role in parts.items() if not is_constant(role)}


def read_mean(observations: Observations, role: str, provided: Role) -> _Values:
    if role in observations.values:
        return to_finite_floats(role, observations.values[role])
    check_number(role, provided)
    return np.full(len(observations.treatment_values), provided, float)


def read_propensities(
    observations: Observations, provided: Role | Mapping[object, Role]
) -> _ArmValues:
    """Read every arm's propensity score."""

    def read_arm(role: str, part: Role) -> _Values:
        if role in observations.values:
            return read_probabilities(role, observations.values[role])
        check_number(role, part, 0, 1)
        return read_mean(observations, role, part)

    if isinstance(provided, Mapping):
        parts = _order_by_arm("propensity", provided, observations)
        propensities = np.array([read_arm(*part) for part in parts])
        if invalid_count := np.sum(np.abs(propensities.sum(axis=0) - 1) > _SUM_TOLERANCE):
            raise InputError(
                f"The arms' propensities do not add up to 1 in {invalid_count:,} rows."
            )
        return propensities / propensities.sum(axis=0)
    if len(observations.levels) > 2:
        raise InputError(
            "With several arms, propensity must map each of "
            f"{format_values(observations.levels.tolist())} to a number, a column or a vector."
        )
    treated = read_arm("propensity", provided)
    return np.array([1 - treated, treated])


def read_arm_means(observations: Observations, provided: Mapping[object, Role]) -> _ArmValues:
    parts = _order_by_arm("arm_outcomes", provided, observations)
    return np.array([read_mean(observations, *part) for part in parts])


def infer_arm_means(
    outcome: RowVector,
    arm: Int[AnyArray, " rows"],
    weight: RowVector,
    propensity: Float[AnyArray, "2 rows"],
    marginal_mean: RowVector,
) -> Float[AnyArray, "2 rows"]:
    """Infer two arms' means from `marginal_mean` and the best constant effect."""
    residual = arm - propensity[1]
    variance = (weight * residual**2).sum()
    effect = (weight * residual * (outcome - marginal_mean)).sum() / (variance + (variance == 0))
    return compute_arm_means(marginal_mean, propensity[1], effect)


def compute_arm_means(
    marginal_mean: RowVector, propensity: RowVector, effect: RowVector | float
) -> Float[AnyArray, "2 rows"]:
    """Compute two arms' means from `marginal_mean`, the propensity score and the effect."""
    return marginal_mean + effect * (np.arange(2)[:, None] - propensity)


def _order_by_arm(
    option: str, provided: Mapping[object, Role], observations: Observations
) -> list[tuple[str, Role]]:
    """Return the names and values of a mapping's roles, in the order of the arms."""
    levels, keys = observations.levels.tolist(), list(provided)
    if set(keys) != set(levels):
        raise InputError(
            f"{option} must map the arms {format_values(levels)}, not {format_values(keys)}."
        )
    return [(f"{option}[{keys[keys.index(level)]!r}]", provided[level]) for level in levels]

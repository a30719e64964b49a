"""Treatment encodings: binary, multi-arm and continuous."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayescate.data.text import reject_spelling_variants, reject_unparsed_text
from bayescate.data.values import (
    compute_centre_and_scale,
    decode_categorical,
    describe_role,
    factorize_sorted,
    is_numeric,
    reject_missing,
    to_finite_floats,
)
from bayescate.errors import InputError, check_flag, format_suggestion, format_values
from bayescate.runtime.stored_classes import store_as

MIN_ARM_SIZE = 5
MAX_ARMS = 20
_MAX_ARM_CODES = 10


@store_as("two_arms")
@dataclass(frozen=True)
class BinaryTreatment:
    """The labels of a binary treatment."""

    name: Hashable
    control: Hashable
    treated: Hashable

    unit = 1.0

    @property
    def levels(self) -> tuple[Hashable, ...]:
        return self.control, self.treated

    @classmethod
    def from_series(cls, series: pd.Series, treated: Hashable | None) -> "BinaryTreatment":
        levels, description = _read_levels(series), describe_role("treatment", series)
        if len(levels) != 2:
            raise InputError(
                f"{description} must have two levels, but has {len(levels):,}: "
                f"{format_values(levels)}."
            )
        if treated is None and set(levels) != {0, 1}:
            raise InputError(
                f"{description} has the levels {format_values(levels)}. Say which is the treated "
                f"one, as in treated={max(levels, key=str)!r}."
            )
        treated = _find_level(description, levels, "treated", 1 if treated is None else treated)
        return cls(series.name, levels[1 - levels.index(treated)], treated)

    def encode(self, series: pd.Series) -> Bool[np.ndarray, " rows"]:
        """Return the mask of treated rows."""
        reject_missing("treatment", series)
        codes, levels = pd.factorize(decode_categorical(series))
        if unknown := [v for v in levels.tolist() if v not in (self.control, self.treated)]:
            raise InputError(
                f"{describe_role('treatment', series)} holds {format_values(unknown)}, but the "
                f"fit's levels are {self.control!r} and {self.treated!r}."
            )
        return np.array([level == self.treated for level in levels], bool)[codes]

    def compute_contrast(self, series: pd.Series) -> Float[np.ndarray, " rows"]:
        return self.encode(series) - 0.5


@store_as("several_arms")
@dataclass(frozen=True)
class MultiArmTreatment:
    """The labels of a treatment with more than two arms, the control first."""

    name: Hashable
    levels: tuple[Hashable, ...]

    @classmethod
    def from_series(cls, series: pd.Series, control: Hashable | None) -> "MultiArmTreatment":
        """Read the arms. A third level may be a typo, so only codes 0, 1, ... need no `control`."""
        codes, labels = factorize_sorted(decode_categorical(series))
        levels, description = labels.tolist(), describe_role("treatment", series)
        if len(levels) > MAX_ARMS:
            raise InputError(
                f"{description} has {len(levels):,} levels, and the limit is {MAX_ARMS} arms. For "
                "a continuous treatment, use causal_forest or bcf."
            )
        if control is None and levels != list(range(len(levels))):
            raise InputError(
                f"{description} has {len(levels)} levels: {format_values(levels)}. If they are all "
                f"arms, say which is the control, as in control={levels[0]!r}."
            )
        control = _find_level(description, levels, "control", 0 if control is None else control)
        if (counts := np.bincount(codes)).min() < MIN_ARM_SIZE:
            raise InputError(
                f"{description} has the level {levels[counts.argmin()]!r} in {counts.min()} rows; "
                f"each arm needs at least {MIN_ARM_SIZE}."
            )
        return cls(series.name, (control, *(level for level in levels if level != control)))

    def encode(self, series: pd.Series) -> Int[np.ndarray, " rows"]:
        return pd.Index(self.levels).get_indexer(pd.Index(decode_categorical(series)))


def read_arms(
    series: pd.Series, treated: Hashable | None, control: Hashable | None
) -> BinaryTreatment | MultiArmTreatment:
    """Read a binary treatment, of which either arm may be named, or a multi-arm one."""
    levels, description = _read_levels(series), describe_role("treatment", series)
    if len(levels) > 2 and (treated is None or control is not None):
        if treated is not None:
            raise InputError(f"{description} has {len(levels):,} levels. Name only the control.")
        return MultiArmTreatment.from_series(series, control)
    if len(levels) == 2 and control is not None:
        levels.remove(_find_level(description, levels, "control", control))
        if treated == control:
            raise InputError(f"treated= and control= both name {control!r}.")
        treated = levels[0] if treated is None else treated
    return _read_binary_treatment(series, treated)


def _read_binary_treatment(series: pd.Series, treated: Hashable | None) -> BinaryTreatment:
    arms = BinaryTreatment.from_series(series, treated)
    check_arm_sizes(arms.encode(series))
    return arms


def _read_levels(series: pd.Series) -> list[Hashable]:
    """Return the distinct labels. Raise if some appear to be data-entry errors."""
    reject_missing("treatment", series)
    levels = decode_categorical(series).unique().tolist()
    description = describe_role("treatment", series)
    if not is_numeric(decode_categorical(series)):
        if len(levels) > 2:
            reject_unparsed_text(description, levels, "If they are arms, give them names.")
        reject_spelling_variants(description, levels)
    return levels


def _find_level(
    description: str, levels: list[Hashable], option: str, provided: Hashable
) -> Hashable:
    if provided not in levels:
        negation = "neither" if len(levels) == 2 else "none of them"
        raise InputError(
            f"{description} has the levels {format_values(levels)}, and {option}={provided!r} is "
            f"{negation}." + format_suggestion(provided, levels)
        )
    return levels[levels.index(provided)]


@store_as("dose")
@dataclass(frozen=True)
class ContinuousTreatment:
    """A continuous treatment.

    Attributes
    ----------
    unit
        Two standard deviations, so that its contrast has the variance of a balanced binary one.
    """

    name: Hashable
    centre: float
    unit: float

    def compute_contrast(self, series: pd.Series) -> Float[np.ndarray, " rows"]:
        return (to_finite_floats("treatment", series) - self.centre) / self.unit


Treatment = BinaryTreatment | ContinuousTreatment
"""Its `contrast` is the regressor that an effect multiplies, and increases by 1 per `unit`."""


def read_treatment(
    series: pd.Series, treated: Hashable | None, continuous: bool | None
) -> Treatment:
    """Read a binary or continuous treatment.

    Up to `_MAX_ARM_CODES` distinct numbers may be arm codes or include a typo, so they are read as
    continuous only if `continuous` is True.
    """
    if continuous is None:
        level_count, has_numeric_type = series.nunique(), is_numeric(series)
        continuous = has_numeric_type and level_count > _MAX_ARM_CODES
        if has_numeric_type and 2 < level_count <= _MAX_ARM_CODES:
            raise InputError(
                f"{describe_role('treatment', series)} must have two levels, but has "
                f"{level_count}: {format_values(series.dropna().unique().tolist())}. If it is a "
                "continuous treatment with a linear effect, pass continuous=True."
            )
    check_flag("continuous", continuous)
    if not continuous:
        return _read_binary_treatment(series, treated)
    if treated is not None:
        raise InputError("treated= names an arm, and a continuous treatment has none.")
    values = to_finite_floats("treatment", series)
    centre, scale = compute_centre_and_scale("treatment", series, values)
    return ContinuousTreatment(series.name, centre, 2 * scale)


def check_arm_sizes(treated: Bool[np.ndarray, " rows"]) -> None:
    if min(treated.sum(), (~treated).sum()) < MIN_ARM_SIZE:
        raise InputError(
            f"There are {treated.sum():,} treated and {(~treated).sum():,} control rows; each arm "
            f"needs at least {MIN_ARM_SIZE}."
        )

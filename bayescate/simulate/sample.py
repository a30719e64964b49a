"""A simulated data set with its ground truth."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.errors import check_count, check_number

Seed = int | np.random.SeedSequence | np.random.Generator


@dataclass(frozen=True, eq=False)
class Sample:
    """One draw from a design. Fit it with ``estimator(sample.data, **sample.roles)``.

    Attributes
    ----------
    mean
        Each row's true mean outcome.
    cate
        Each row's true effect; in a discontinuity, at the cutoff. None without a treatment.
    ate
        The average effect in the population (in a discontinuity, at the cutoff), if it is known.
    scored
        The rows whose CATEs a study scores, if not all.
    """

    data: pd.DataFrame
    roles: dict[str, Any]
    mean: pd.Series
    cate: pd.Series | None = None
    ate: float | None = None
    scored: pd.Series | None = None

    @classmethod
    def from_covariates(
        cls,
        covariates: pd.DataFrame,
        mean: Float[np.ndarray, " rows"],
        noise: Float[np.ndarray, " rows"],
        cate: Float[np.ndarray, " rows"] | None = None,
        **columns: tuple[str, np.ndarray],
    ) -> "Sample":
        """Add the outcome "y", and each further role's named column, to the covariates."""
        data = covariates.assign(**dict(columns.values()), y=mean + noise)
        roles = {"outcome": "y", "covariates": list(covariates.columns)}
        roles |= {role: name for role, (name, _) in columns.items()}
        return cls(data, roles, pd.Series(mean), None if cate is None else pd.Series(cate))


def validate_design_options[**Arguments](
    design: Callable[Arguments, Sample],
) -> Callable[Arguments, Sample]:
    """Wrap `design` to reject invalid values of `n` and `noise`."""
    signature = inspect.signature(design)

    @functools.wraps(design)
    def call_design(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Sample:
        arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
        check_count("n", arguments.get("n", 1), 1)
        check_number("noise", arguments.get("noise", 0), 0, closed=True)
        return design(*args, **kwargs)

    return call_design


def simulate_treatment_and_outcome(
    generator: np.random.Generator,
    covariates: pd.DataFrame,
    untreated: Float[np.ndarray, " rows"],
    propensity: Float[np.ndarray, " rows"],
    effect: Float[np.ndarray, " rows"],
    noise: Float[np.ndarray, " rows"] | float,
    ate: float | None,
) -> Sample:
    """Draw the treatment "z" and normal errors, and keep the true "propensity" as a column."""
    treatment = (generator.random(len(effect)) < propensity).astype(int)
    mean, errors = untreated + treatment * effect, generator.normal(0, noise, len(effect))
    sample = Sample.from_covariates(covariates, mean, errors, effect, treatment=("z", treatment))
    sample.data["propensity"] = propensity
    return replace(sample, ate=None if ate is None else float(ate))


def make_numbered_frame(
    prefix: str, columns: Float[np.ndarray, "columns rows"] | list[np.ndarray]
) -> pd.DataFrame:
    """Build a frame whose columns are named prefix1, prefix2, ..."""
    return pd.DataFrame({f"{prefix}{index}": values for index, values in enumerate(columns, 1)})

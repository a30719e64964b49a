"""Detection of covariates that duplicate the outcome, the treatment or another role."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.values import extract_finite_columns, factorize_sorted, is_numpy_number
from bayescate.errors import InputError

_HEAD_ROWS, _SAMPLE_ROWS = 64, 2000


def reject_duplicate_roles(
    roles: Mapping[str, pd.Series], covariates: pd.DataFrame, include_recodings: bool
) -> None:
    """Raise if a covariate equals a role or, if `include_recodings`, is a monotone recoding of it.

    Comparing ranks requires sorting, so the first rows and then a subsample are screened first.
    """
    heads = extract_finite_columns(covariates.iloc[:_HEAD_ROWS], covariates.columns)
    sample = slice(None, None, 1 + len(covariates) // _SAMPLE_ROWS)
    for role, values in roles.items():
        distinct_names = set()
        if heads and is_numpy_number(values.dtype):
            role_head = values.iloc[:_HEAD_ROWS].to_numpy(np.float64)
            signs = _compute_difference_signs(np.array(list(heads.values())))
            sign_products = signs * _compute_difference_signs(role_head)
            has_both_signs = (sign_products.min(axis=1) < 0) & (sign_products.max(axis=1) > 0)
            distinct_names = set(itertools.compress(heads, has_both_signs))
        for name in covariates.columns.tolist():
            if name not in distinct_names and all(
                _is_copy(covariates[name].iloc[rows], values.iloc[rows], include_recodings)
                for rows in (sample, slice(None))
            ):
                raise InputError(
                    f"The covariate {name!r} is the same as the {role} variable, or a recoding of "
                    "it. Leave it out of covariates."
                )


def _compute_difference_signs(
    values: Float[np.ndarray, "*columns rows"],
) -> Int[np.ndarray, "*columns steps"]:
    """Return the sign of the difference between consecutive rows, or 0 if it is undefined."""
    before, after = values[..., :-1], values[..., 1:]
    return (after > before).astype(int) - (after < before)


def _is_copy(first: pd.Series, second: pd.Series, include_recodings: bool) -> bool:
    if not include_recodings:
        return first.astype(object).equals(second.astype(object))
    ranks, other_ranks = (factorize_sorted(series)[0] for series in (first, second))
    return ranks.max() > 0 and 0 in (np.ptp(ranks - other_ranks), np.ptp(ranks + other_ranks))

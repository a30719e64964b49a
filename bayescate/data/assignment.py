"""Detection of groups of rows that were assigned their treatment together."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from jaxtyping import Int

from bayescate.data.columns import CategoricalColumn
from bayescate.data.regressors import Regressors

_Codes = Int[np.ndarray, " rows"]

# Of the rate at which any two rows' treatments differ: the most that a group's rows may show.
_MAX_DISCORDANCE = 0.02
# With fewer expected discordant rows than this, a search can find none by chance.
_MIN_EXPECTED_DISCORDANT = 25
_MIN_GROUPS = 10
_MAX_CANDIDATES = 32
# In larger sets, a row's treatment says little about each other row's.
_MAX_SET_SIZE, _MIN_SET_COUNT = 10, 20
# The variance of the sets' treatment counts, relative to that under independent assignment.
_MAX_DISPERSION = 0.5


def is_assigned_by_group(treatment: _Codes, group: _Codes) -> bool:
    """Return whether rows of one `group` almost always have the same `treatment` code."""
    return _compute_discordance(treatment, group)[0] <= _MAX_DISCORDANCE


def find_assignment_groups(regressors: Regressors, treatment: _Codes) -> _Codes | None:
    """Return each row's group, if rows that share some covariates also share the treatment."""
    names = _select_columns(regressors.sample_ranks, treatment[regressors.sample_rows])
    if not names:
        return None
    group = np.zeros(len(treatment), int)
    for values in regressors.iterate_columns([c for c in regressors.codings if c.name in names]):
        group = intersect_groups(group, pd.factorize(values, use_na_sentinel=False)[0])
    discordance, expected_count = _compute_discordance(treatment, group)
    min_expected_count = len(treatment) * _compute_discordance_rate(treatment) / 2
    is_constant = discordance <= _MAX_DISCORDANCE and expected_count >= min_expected_count
    return group if is_constant and group.max() + 1 >= _MIN_GROUPS else None


def find_matched_sets(regressors: Regressors, treatment: _Codes) -> _Codes | None:
    """Return the codes of any covariate whose small levels have fixed shares of each treatment."""
    min_width = max(len(treatment) / _MAX_SET_SIZE, _MIN_SET_COUNT)
    codings = [
        coding
        for coding in regressors.codings
        if isinstance(coding, CategoricalColumn) and coding.width >= min_width
    ]
    for codes in regressors.iterate_columns(codings):
        if _are_shares_fixed(treatment, group := pd.factorize(codes)[0]):
            return group
    return None


def _are_shares_fixed(treatment: _Codes, group: _Codes) -> bool:
    """Return whether the groups' treatment counts vary much less than multinomial counts do."""
    is_paired = np.bincount(group)[group] > 1
    group, treatment = group[is_paired], treatment[is_paired]
    if (group_count := len(np.unique(group))) < _MIN_SET_COUNT:
        return False
    cell, shares = intersect_groups(group, treatment), np.bincount(treatment) / len(treatment)
    # The sum over groups and treatments of (count - size * share)^2 / size.
    squares = np.sum(np.bincount(cell)[cell] / np.bincount(group)[group] - shares[treatment])
    return squares + 1e-6 < _MAX_DISPERSION * group_count * _compute_discordance_rate(treatment)


def _select_columns(columns: dict[Hashable, _Codes], treatment: _Codes) -> list[Hashable]:
    """Add the column that lowers the discordance most, until there is almost none; or fail."""
    candidates = [name for name, codes in columns.items() if 0 < codes.max() < len(codes) - 1]
    group, selected, discordance = np.zeros(len(treatment), int), [], 1.0
    while discordance > _MAX_DISCORDANCE:
        scores = {}
        for name in candidates:
            score, expected_count = _compute_discordance(
                treatment, intersect_groups(group, columns[name])
            )
            if expected_count >= _MIN_EXPECTED_DISCORDANT:
                scores[name] = score
        if min(scores.values(), default=np.inf) >= discordance:
            return []
        # Of several columns that suffice, the coarsest has the groups that were assigned.
        ranks = {k: (max(v, _MAX_DISCORDANCE), columns[k].max()) for k, v in scores.items()}
        best, *candidates = sorted(ranks, key=ranks.__getitem__)[:_MAX_CANDIDATES]
        group, discordance = intersect_groups(group, columns[best]), scores[best]
        selected.append(best)
    return selected


def intersect_groups(first: _Codes, second: _Codes) -> _Codes:
    """Number the distinct pairs of codes in order of first appearance."""
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _compute_discordance(treatment: _Codes, group: _Codes) -> tuple[float, float]:
    """Compare each row with a random other row of its group, if there is one.

    Returns the number of differing treatments relative to that expected without groups, and the
    expected number.
    """
    cell = intersect_groups(group, treatment)
    group_size, cell_size = np.bincount(group)[group], np.bincount(cell)[cell]
    is_paired = group_size > 1
    if not (expected_count := is_paired.sum() * _compute_discordance_rate(treatment[is_paired])):
        return 0.0, 0.0
    discordant_count = np.sum((group_size - cell_size)[is_paired] / (group_size[is_paired] - 1))
    return discordant_count / expected_count, expected_count


def _compute_discordance_rate(treatment: _Codes) -> float:
    return 1 - np.sum((np.bincount(treatment) / len(treatment)) ** 2)

"""Growing and pruning the small tree that summarises a fit."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, Int, UInt
from scipy.special import chdtri, stdtr

from bayescate.data.columns import CategoricalColumn, read_column, resolve_covariate_names
from bayescate.data.reported import ReportedRows
from bayescate.data.schema import Schema
from bayescate.data.table import Names
from bayescate.data.values import Outcome
from bayescate.errors import InputError
from bayescate.learners.cart import grow_cart
from bayescate.results.partition import Branch, RowIndices, remove_small_leaves
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.programs import CompiledFunction
from bayescate.trees import ArmSizes

_MIN_ARM_ROWS = 10
_SIGNIFICANCE_LEVEL = 0.05
# About the 95% point of one covariate's best chi-squared over all its cuts, under no effect.
_NULL_CRITICAL_VALUE = 11.0

_Values = Float[np.ndarray, " rows"]
_Bins = UInt[np.ndarray, "covariates rows"]
_SplitCriterion = Callable[[Branch, RowIndices, RowIndices], float]


def build_moderator_schema(
    rows: ReportedRows, moderators: Names | None, max_bins: int, target: _Values | None = None
) -> Schema:
    """Encode the covariates that a tree may split, with bins from the reported rows.

    Their levels and missing values are those of every row that was passed, so that all have a leaf.
    """
    names = list(rows.input_covariates)
    if moderators is not None:
        selected = resolve_covariate_names(rows.input_covariates, moderators)
        names = list(dict.fromkeys(selected))
    if not names:
        raise InputError("A tree needs covariates to split, and there are none.")
    has_missing = dict(zip(names, rows.input_covariates[names].isna().any().tolist(), strict=True))
    frame, declared = rows.covariates[names], [name for name in rows.categorical if name in names]
    outcome = None if target is None else Outcome(None, target, 0, 1)
    codings = [
        read_column(rows.input_covariates[coding.name], True)
        if isinstance(coding, CategoricalColumn)
        else replace(coding, has_missing=has_missing[coding.name])
        for coding in Schema.from_table(frame, frame, outcome, declared, max_bins).covariates
    ]
    return Schema(tuple(codings), array_column_count=rows.array_column_count)


def grow_tree(
    rows: ReportedRows,
    schema: Schema,
    target: _Values,
    weight: _Values,
    max_depth: int,
    min_leaf: int,
) -> tuple[Branch | None, _Bins]:
    """Grow a least-squares tree whose leaves all support an interval. Also return the bins."""
    count, schema = len(target), replace(schema, leading_widths=(3,))
    # The grower counts two arms, so any others count as controls until small leaves are removed.
    *controls, treated = rows.arms.values() or [np.zeros(count, bool)]
    min_arm_rows = min(max(min_leaf // 2, 2), _MIN_ARM_ROWS) * bool(controls)
    features = schema.encode(rows.covariates, 1 + treated)
    padded = features.pad_rows(strategy.get_padded_rows(count))
    columns = (pad_axis(values, padded.num_rows) for values in (target, weight))
    rule = ArmSizes(np.int32(min_leaf), np.int32(min_arm_rows), np.int32(min_arm_rows))
    arguments = jax.random.key(0), padded, *columns, rule, np.int32(max_depth)
    tree = jax.device_get(CompiledFunction(grow_cart)(*arguments))
    root, bins = Branch.from_tree(tree, schema), np.asarray(features.bins[1:])
    is_too_small = functools.partial(rows.has_too_few_rows, min_count=min_arm_rows)
    return remove_small_leaves(root, bins, np.arange(count), is_too_small), bins


def prune_tree(
    branch: Branch | None, bins: _Bins, rows: RowIndices, compute_gain: _SplitCriterion
) -> tuple[Branch | None, float]:
    """Return the subtree whose splits have the maximum total gain, and that total."""
    if branch is None:
        return None, 0.0
    sides = branch.split_rows(bins, rows)
    (left, first), (right, second) = (
        prune_tree(child, bins, side, compute_gain)
        for child, side in zip((branch.left, branch.right), sides, strict=True)
    )
    total = first + second + compute_gain(branch, *sides)
    return (replace(branch, left=left, right=right), total) if total > 0 else (None, 0.0)


def make_variance_criterion(target: _Values, weight: _Values, share: float) -> _SplitCriterion:
    """The gain is the fraction of a standardised target's variance explained, minus `share`."""

    def compute_gain(branch: Branch, *sides: RowIndices) -> float:
        squares = [(weight[k] @ target[k]) ** 2 / weight[k].sum() for k in (*sides, np.r_[sides])]
        return (squares[0] + squares[1] - squares[2]) / weight.sum() - share

    return compute_gain


def make_significance_criterion(
    scores: _Values, weight: _Values, cluster: Int[np.ndarray, " rows"] | None, schema: Schema
) -> _SplitCriterion:
    """The gain is a robust chi-squared statistic, minus the critical value for the best split."""
    unit, count = np.arange(len(scores)) if cluster is None else cluster, len(schema.covariates)

    def compute_mean_and_terms(rows: RowIndices) -> tuple[float, _Values, float]:
        """With each unit's jackknife term, and the effective number of units."""
        share = weight[rows] / weight[rows].sum()
        mean, shares = share @ scores[rows], np.bincount(unit[rows], share, unit.max() + 1)
        terms = np.bincount(unit[rows], share * (scores[rows] - mean), len(shares))
        return mean, terms / (1 - shares).clip(1e-12), 1 / np.sum(shares**2)

    def compute_gain(branch: Branch, *sides: RowIndices) -> float:
        means, terms, units = zip(*map(compute_mean_and_terms, sides), strict=True)
        t = abs(means[0] - means[1]) / max(np.linalg.norm(terms[0] - terms[1]), 1e-12)
        statistic = chdtri(1, max(2 * stdtr(max(min(units) - 1, 1), -t), 1e-300))
        critical_value = _NULL_CRITICAL_VALUE + 2 * np.log(count)
        coding = schema.covariates[branch.covariate_index]
        if isinstance(coding, CategoricalColumn):
            level = _SIGNIFICANCE_LEVEL / count
            critical_value = max(critical_value, chdtri(coding.width - 1, level))
        return statistic - critical_value

    return compute_gain

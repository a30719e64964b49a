"""The columns that an effect is projected on."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bayescate.data.columns import OrderedColumn, read_column
from bayescate.data.design_matrix import DesignMatrix, remove_origin
from bayescate.data.reported import ReportedRows
from bayescate.data.table import Role, Table, to_name_list, to_pandas_frame
from bayescate.errors import InputError, format_suggestion, format_values, raise_warnings

_COLLINEARITY_TOLERANCE = 1e-11
_MIN_INCOMPLETE_ROWS = 2


def build_basis(rows: ReportedRows, on: str | Sequence[Hashable] | Table) -> pd.DataFrame:
    """Build the projection's named columns, and check that they have full rank in each arm.

    The complete rows alone determine these columns' coefficients. The others get an indicator.
    """
    is_formula = isinstance(on, str) and on not in rows.covariates.columns
    frame = _select_formula_columns(str(on), rows) if is_formula else select_columns(on, rows)
    is_missing = frame.isna()
    is_complete = ~is_missing.any(axis=1).to_numpy()
    incomplete_names = " or ".join(map(str, frame.columns[is_missing.any()]))
    if not is_complete.any():
        raise InputError(f"{incomplete_names} is missing in every row. Project on other columns.")
    frame = frame[is_complete]
    table = _evaluate_formula(str(on), frame) if is_formula else _encode_columns(frame, rows)
    _check_rank(table, "")
    for level, in_arm in rows.arms.items():
        _check_rank(table[in_arm[is_complete]], f" in the arm {level!r}")
    if is_complete.all():
        return table
    return _add_incomplete_rows(table, is_complete, f"{incomplete_names} is missing", rows)


def check_leverage(leverage: Float[np.ndarray, " units"], rows: ReportedRows) -> None:
    # A cluster's is found by iteration, and so less closely.
    units, limit = ("rows", 1 - 1e-8) if rows.cluster is None else ("clusters", 0.99)
    if count := np.sum(leverage > limit):
        raise InputError(
            f"{count:,} {units} each determine a coefficient alone (leverage 1), so it has no "
            "standard error. Merge rare levels, or use fewer terms."
        )


def _add_incomplete_rows(
    table: pd.DataFrame, is_complete: Bool[np.ndarray, " rows"], label: str, rows: ReportedRows
) -> pd.DataFrame:
    """Add rows that leave the coefficients of `table` unchanged."""
    values, incomplete_rows = np.zeros((len(is_complete), table.shape[1])), ~is_complete
    values[is_complete] = table
    if rows.has_too_few_rows(np.flatnonzero(incomplete_rows), _MIN_INCOMPLETE_ROWS):
        message = (
            f"The projection omits the {incomplete_rows.sum():,} rows in which {label}: an arm has "
            "too few of them, or of their clusters, to estimate their effect."
        )
        raise_warnings([message])
        return pd.DataFrame(values, columns=table.columns)
    # At the columns' means, the indicator's coefficient is a difference of average effects.
    values[incomplete_rows] = table.mean()
    return pd.DataFrame(np.column_stack([values, incomplete_rows]), columns=[*table, label])


def select_columns(on: str | Sequence[Hashable] | Table, rows: ReportedRows) -> pd.DataFrame:
    columns: dict[Hashable, Role]
    if len(getattr(on, "shape", ())) == 2:
        is_aligned, items = isinstance(on, pd.DataFrame), to_pandas_frame(on).items()
        columns = {name: v if is_aligned else v.to_numpy() for name, v in items}
    elif isinstance(on, pd.Series):
        columns = {on.name: on}
    else:
        columns = {name: name for name in to_name_list(on)}
    arrays = {name: rows.resolve_values(role).array for name, role in columns.items()}
    return pd.DataFrame(arrays, range(len(rows.covariates)))


def _encode_columns(frame: pd.DataFrame, rows: ReportedRows) -> pd.DataFrame:
    matrix = DesignMatrix.from_frame(frame, [k for k in rows.categorical if k in frame.columns])
    table = pd.DataFrame(matrix.values, columns=list(matrix.labels))
    table.insert(0, "Intercept", 1.0, allow_duplicates=True)
    return table


def _select_formula_columns(formula: str, rows: ReportedRows) -> pd.DataFrame:
    """Return the covariates that `formula` reads, converted for it."""
    from formulaic.parser.algos.tokenize import tokenize

    items = rows.covariates.items()
    columns = {str(k): _convert_column(v, k in rows.categorical) for k, v in items}
    frame = pd.DataFrame(columns, range(len(rows.covariates)))
    # Only an evaluation finds the variables inside transforms, and some transforms reject NaN.
    used = _build_model_matrix(formula, frame.ffill().bfill()).model_spec.required_variables
    tokens = list(tokenize(_quote_names(formula, frame.columns)))
    removable = frame.columns if any(token.token == "." for token in tokens) else ()
    for token in tokens:
        if token.kind is token.Kind.NAME and token.token not in {*used, *removable}:
            raise InputError(
                f"{formula!r} is not a covariate's name, and as a formula it ignores "
                f"{token.token!r}. For a column that is not a covariate, pass its values."
            )
    return frame[[name for name in frame if name in used]]


def _build_model_matrix(formula: str, frame: pd.DataFrame) -> Any:
    from formulaic import model_matrix

    try:
        with np.errstate(all="ignore"):
            quoted = _quote_names(formula, frame.columns)
            table = model_matrix(quoted, frame, na_action="ignore", context={})
    except Exception as error:  # A formula is Python code, and can raise anything.
        raise InputError(
            f"The formula {formula!r} cannot be used with the covariates "
            f"{format_values(frame.columns.tolist(), 10)}."
            f"{_suggest_names(formula, frame.columns)} {error}"
        ) from error
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"The formula {formula!r} must have only a right-hand side.")
    return table


def _evaluate_formula(formula: str, frame: pd.DataFrame) -> pd.DataFrame:
    """`frame` holds the columns from `_select_formula_columns`."""
    labelled = frame.select_dtypes("category").items()
    frame = frame.assign(**{str(k): v.cat.remove_unused_categories() for k, v in labelled})
    table = _build_model_matrix(formula, frame)
    labels = [re.sub(r"(?<=\d)\.0\]", "]", label) for label in table.columns]
    table = pd.DataFrame(table.to_numpy(float), columns=labels)
    if len(non_finite := table.columns[~np.isfinite(table.to_numpy()).all(axis=0)]):
        raise InputError(
            f"The formula makes {format_values(non_finite.tolist())} infinite or NaN in some rows."
        )
    return table


def _quote_names(formula: str, names: pd.Index) -> str:
    """Put backticks around each name that would otherwise be parsed, such as post-pre."""
    candidates = (n for n in names if not n.isidentifier() and re.search(r"[^\W\d]", n))
    if not (choices := "|".join(map(re.escape, sorted(candidates, key=len, reverse=True)))):
        return formula
    pattern = rf"""`[^`]*`|(?<![\w.])({choices})(?!\w)|'[^']*'|"[^"]*\""""
    return re.sub(pattern, lambda match: f"`{match[1]}`" if match[1] else match[0], formula)


def _suggest_names(formula: str, names: pd.Index) -> str:
    """Suggest the nearest name to each unknown one."""
    formula = _quote_names(formula, names)
    unquoted = re.sub(r"`[^`]*`", "", formula)
    used = re.findall(r"`([^`]*)`", formula) + re.findall(r"[^\W\d]\w*\b(?![.(])", unquoted)
    return "".join(format_suggestion(word, names) for word in used if word not in names)


def _convert_column(values: pd.Series, declared: bool) -> np.ndarray | pd.Categorical:
    """Convert to floats, whose squares cannot overflow, or to labels."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    coding = remove_origin(read_column(values, declared))
    if isinstance(coding, OrderedColumn):
        return coding.to_floats(values)
    return pd.Categorical(values.astype(object), list(coding.levels))


def _check_rank(table: pd.DataFrame, where: str) -> None:
    if not 0 < table.shape[1] < len(table):
        raise InputError(
            f"The projection has {table.shape[1]:,} columns for {len(table):,} rows{where}."
        )
    values = table.to_numpy()
    residual_norms = np.abs(np.diag(np.linalg.qr(values, mode="r")))
    is_redundant = residual_norms <= _COLLINEARITY_TOLERANCE * np.linalg.norm(values, axis=0)
    if len(redundant := table.columns[is_redundant]):
        raise InputError(
            "The earlier columns of the projection determine "
            f"{format_values(redundant.tolist())}{where}. Remove those, or merge rare levels."
        )

"""Detection of numbers and dates stored as text, and of variant spellings of one label."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable

import pandas as pd

from bayescate.errors import InputError, format_values

MAX_CODE_LABELS = 20
_MIN_MATCH_FRACTION = 0.8
_DATE_PATTERN = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b|(?:\d\d?[ -]?[A-Za-z]+|[A-Za-z]+ \d\d?,?)[ -]?\d{4}\b"
)
_NUMBER_PATTERN = r"[\s$€£(+\u2212-]*\d[\d\s.,']*(?:[eE][+-]?\d+)?[\s%$€£)-]*"
_COMMA_NUMBER_PATTERN = r"[+-]?\d[\d\s.]*,[\d,.]+"
# What Stata, SAS, R, databases and spreadsheets write for a missing number.
_MISSING_PATTERN = r"(?i)|[.?-]|\.[a-z]|n/?a|null|#.+"


def find_non_numeric_labels(labels: Iterable[Hashable]) -> list[str]:
    """Return the `labels` that do not parse as numbers."""
    text = pd.Series([str(label) for label in labels], dtype=object)
    return text[pd.to_numeric(text, errors="coerce").isna()].tolist()


def format_parsing_advice(non_numeric: list[str]) -> str:
    """Return advice on parsing a numeric column that `non_numeric` caused to be read as text."""
    text = pd.Series(non_numeric, dtype=object).str.strip()
    if text.str.fullmatch(_COMMA_NUMBER_PATTERN).any():
        return "If that is a decimal comma, read the file with decimal=','; else with thousands=','"
    if len(non_numeric) and text.str.fullmatch(_MISSING_PATTERN).all():
        return f"If such values mean missing, read the file with na_values={non_numeric[:3]}"
    return "Convert it, for instance with pandas.to_numeric"


def reject_unparsed_text(
    description: str, levels: Iterable[Hashable], alternative_remedy: str
) -> None:
    """Raise if `levels` are dates or numbers stored as text, which would silently lose their order.

    Up to `MAX_CODE_LABELS` labels may be codes, so they are rejected only if they are numbers mixed
    with missing-value markers or commas.
    """
    labels = pd.Series([str(level).strip() for level in levels], dtype=object)
    if len(labels) > MAX_CODE_LABELS:
        if labels.str.match(_DATE_PATTERN).mean() > _MIN_MATCH_FRACTION:
            raise InputError(
                f"{description} looks like dates held as text, such as {labels[0]!r}. Convert it "
                f"with pandas.to_datetime. {alternative_remedy}"
            )
        is_numeric_text = labels.str.fullmatch(_NUMBER_PATTERN).mean() > _MIN_MATCH_FRACTION
    else:
        non_numeric = pd.Series(find_non_numeric_labels(labels), dtype=object)
        is_missing = non_numeric.str.fullmatch(_MISSING_PATTERN)
        has_comma = non_numeric.str.fullmatch(_COMMA_NUMBER_PATTERN)
        is_malformed = len(non_numeric) > 0 and all(is_missing | has_comma)
        is_numeric_text = is_malformed and len(labels) - sum(is_missing) > 1
    if is_numeric_text:
        causes = find_non_numeric_labels(labels)
        cause = f", because of values such as {format_values(causes, 3)}" if causes else ""
        raise InputError(
            f"{description} looks like numbers held as text{cause}. "
            f"{format_parsing_advice(causes)}. {alternative_remedy}"
        )


def reject_spelling_variants(description: str, levels: Iterable[Hashable]) -> None:
    """Raise if `levels` differ only in case, whitespace or Unicode normalisation."""
    spellings = defaultdict(list)
    for level in levels:
        words = unicodedata.normalize("NFKC", str(level)).casefold().split()
        spellings["".join(words)].append(level)
    for variants in spellings.values():
        if len(variants) > 1:
            raise InputError(
                f"{description} has the levels {format_values(variants)}, which differ only in "
                "case, spaces or encoding. Merge them, as with .str.strip().str.lower(), or "
                "rename them if they are different arms."
            )

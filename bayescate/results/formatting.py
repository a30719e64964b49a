"""Numbers and labels as text."""

import math
from typing import Any

import pandas as pd


def format_label(label: Any) -> str:
    """Format a group's label, with bins as ranges."""
    if isinstance(label, tuple):
        return ", ".join(map(format_label, label))
    if not isinstance(label, pd.Interval) or label.closed != "right":
        return "missing" if pd.isna(label) is True else str(label)
    low, high = (str(end).removesuffix(".0") for end in (label.left, label.right))
    return f"<= {high}" if low == "-inf" else f"> {low}" if high == "inf" else f"({low}, {high}]"


def format_estimate(estimate: float, lower: float, upper: float) -> str:
    """Format an estimate and its interval, rounded to two digits of the interval's width."""
    if not 1e-6 < upper - lower < 1e12:
        interval = f" ({format_number(lower)} to {format_number(upper)})" if upper > lower else ""
        return format_number(estimate) + interval
    digits = max(1 - math.floor(math.log10(upper - lower)), 0)
    return f"{estimate:z,.{digits}f} ({lower:z,.{digits}f} to {upper:z,.{digits}f})"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"

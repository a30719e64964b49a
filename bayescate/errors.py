"""The library's exception and warning, and the checks that options share."""

import difflib
import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_WARNINGS_SUPPRESSED = ContextVar("warnings_suppressed", default=False)
_COLUMN_LIST_OPTIONS = ("covariates", "categorical", "moderators")


class InputError(ValueError):
    """The data or an option cannot be used. The message names the cause and the remedy."""


class BayescateWarning(UserWarning):
    """A fit finished, but there is a statistical reason to doubt it."""


def raise_warnings(warning_messages: Iterable[str]) -> None:
    """Warn from the line of the user's code that called the library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("bayescate."):
        frame, level = frame.f_back, level + 1
    for message in () if _WARNINGS_SUPPRESSED.get() else warning_messages:
        warnings.warn(message, BayescateWarning, stacklevel=level)


@contextmanager
def suppress_fit_warnings() -> Iterator[None]:
    """Leave this thread's warnings in their fits. `warnings.catch_warnings` is not thread-safe."""
    token = _WARNINGS_SUPPRESSED.set(True)
    try:
        yield
    finally:
        _WARNINGS_SUPPRESSED.reset(token)


def format_suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence offering the nearest known name, or nothing."""
    by_text = {str(option).casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name).casefold(), by_text, n=1)
    return f" Did you mean {by_text[nearest[0]]!r}?" if nearest else ""


def format_values(values: Sequence[object], limit: int = 5) -> str:
    """The first few values, for a message."""
    more = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(repr, values[:limit])) + more


def normalize_keywords[**Arguments, Result](
    function: Callable[Arguments, Result], alternatives: Mapping[str, str] | None = None
) -> Callable[Arguments, Result]:
    """Convert iterators of column names to lists, since they are read several times.

    A keyword in `alternatives` is rejected with a message that names its alternative.
    """

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for option, value in kwargs.items():
            if alternatives and option in alternatives:
                raise InputError(
                    f"{function.__name__} cannot honour {option}=. Use {alternatives[option]}."
                )
            if option in _COLUMN_LIST_OPTIONS and isinstance(value, Iterator):
                kwargs[option] = list(value)
        return function(*args, **kwargs)

    return call_function


def check_option(name: str, value: object, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise InputError(
            f"{name}={value!r} is not available; use {' or '.join(map(repr, options))}."
            + format_suggestion(value, options)
        )


def check_flag(name: str, value: object) -> None:
    if getattr(value, "shape", ()):
        raise InputError(f"{name} must be True or False, not a {type(value).__name__}.")
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")


def check_count(name: str, value: object, min_value: int, max_value: int = 2**31 - 1) -> None:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and min_value <= int(value) <= max_value):  # type: ignore[call-overload]
        raise InputError(
            f"{name} must be an integer from {min_value} to {max_value:,}, not {value!r}."
        )


def check_seed(seed: object) -> None:
    check_count("seed", seed, 0, 2**64 - 1)


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, closed: bool = False
) -> None:
    """Require a finite number between the limits, which only `closed` includes."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (math.isfinite(number) and (low <= number <= high if closed else low < number < high)):
        interval = f"[{low:g}, {high:g}]" if closed else f"({low:g}, {high:g})"
        raise InputError(f"{name} must be a finite number in {interval}, not {value!r}.")

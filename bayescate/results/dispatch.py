"""Operations on results that higher layers implement, so that imports point only downwards."""

import functools
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FilePath = str | os.PathLike[str]


@functools.singledispatch
def plot_result(result: object, ax: "Axes | None", **options: Any) -> "Axes":
    """Draw `result` with the function that `bayescate.plots` registers for its type."""
    raise TypeError(f"No figure is registered for {type(result).__name__}.")


@functools.singledispatch
def save_result(result: object, path: FilePath) -> None:
    """Write `result` with the function that `bayescate.io` registers for its type."""
    raise TypeError(f"No file format is registered for {type(result).__name__}.")

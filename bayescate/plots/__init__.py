"""Figures of a fit. Each takes `ax=` and returns the axes. Other results have a `plot` method."""

# These modules register the figures of `plot` methods.
from bayescate.plots import comparison, effect, rdd_checks, tree  # noqa: F401
from bayescate.plots.cutoff import discontinuity
from bayescate.plots.diagnostics import importance, overlap, sensitivity

__all__ = ["discontinuity", "importance", "overlap", "sensitivity"]

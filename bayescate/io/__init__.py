"""Saved fits: an archive of arrays and JSON, its type registry and its migrations."""

from bayescate.io.archive import load

__all__ = ["load"]

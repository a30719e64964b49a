"""Compilation, threading and device selection. Nothing here changes a result."""

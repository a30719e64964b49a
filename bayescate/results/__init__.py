"""Fits, effects, summaries and their export to ArviZ."""

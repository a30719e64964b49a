"""Falsification tests and sensitivity analysis for a regression discontinuity."""

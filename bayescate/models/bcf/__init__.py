"""Bayesian causal forests."""

"""The honest causal tree."""

"""The generalized random forest."""

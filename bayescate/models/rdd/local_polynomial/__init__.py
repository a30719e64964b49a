"""The local polynomial estimator of a regression discontinuity."""

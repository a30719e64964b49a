"""The array level of the local polynomial estimator."""

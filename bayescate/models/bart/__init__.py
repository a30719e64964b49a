"""BART and accelerated BART: regression with no treatment."""

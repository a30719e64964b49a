"""Forests inside other libraries: `numpyro` and `sklearn`. Import the one you need."""

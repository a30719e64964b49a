"""The row primitives, each with a CPU implementation and a GPU implementation.

Scores, priors, admissibility and acceptance are written once, above this package. A backend changes
the order of floating-point additions, and the solver of the lasso.
"""

from bayescate.backend.dispatch import (
    Backend,
    compute_prefix_sum,
    get_backend,
    multiply_matrices,
    sum_last_axis,
    use_backend,
)

__all__ = [
    "Backend",
    "compute_prefix_sum",
    "get_backend",
    "multiply_matrices",
    "sum_last_axis",
    "use_backend",
]

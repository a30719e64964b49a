"""Designs with no treatment."""

import numpy as np

from bayescate.errors import check_count
from bayescate.simulate.sample import Sample, Seed, make_numbered_frame, validate_design_options


@validate_design_options
def friedman(
    n: int = 1000, *, num_covariates: int = 10, noise: float = 2.0, seed: Seed = 0
) -> Sample:
    """Friedman's (1991) function of the first five of some uniform covariates."""
    check_count("num_covariates", num_covariates, 5)
    generator = np.random.default_rng(seed)
    x = generator.random((num_covariates, n))
    mean = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    return Sample.from_covariates(make_numbered_frame("x", x), mean, generator.normal(0, noise, n))

import jax
import numpy as np

from bayescate.backend import get_backend


def test_a_coordinate_sweep_matches_a_loop_in_numpy(backend):
    rng = np.random.default_rng(0)
    basis, residual = rng.normal(size=(12, 50)) + rng.normal(size=50), rng.normal(size=50)
    weight, offset = rng.random(50), rng.normal(size=12)
    curvature = 1 + basis**2 @ weight
    arguments = [np.float32(each) for each in (basis, weight, residual, curvature, offset)]
    actual = jax.jit(get_backend().regression.sweep_coordinates)(*arguments)
    increments = np.zeros(12)
    for index, column in enumerate(basis):
        increments[index] = offset[index] + (weight * residual) @ column / curvature[index]
        residual = residual - increments[index] * column
    np.testing.assert_allclose(actual[0], increments, atol=1e-4)
    np.testing.assert_allclose(actual[1], residual, atol=1e-4)

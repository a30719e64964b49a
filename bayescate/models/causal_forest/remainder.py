"""The mean squared error that remains in estimates of the effect, measured from their residuals.

The noise of two rows is independent, but neighbours share an estimate's error. So the mean product
of neighbours' held-out residuals estimates the part of the squared error that is smooth at their
distance, whatever its form.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from bayescate.runtime import strategy

_MAX_ROWS = 5000
# The numbers of leading coordinates in which to find neighbours.
_DIMENSIONS = (2, 4, 8)
# Rows are closer in one dimension, so more of them are neighbours in the estimates' order.
_COVARIATE_NEIGHBOURS, _ESTIMATE_NEIGHBOURS = 10, 50

_Values = Float[np.ndarray, " rows"]


def estimate_squared_error(
    coordinates: Float[np.ndarray, "rows covariates"],
    held_out: _Values,
    weight: _Values,
    score: _Values,
    cluster: Int[np.ndarray, " rows"] | None,
    generator: np.random.Generator,
) -> float:
    """Return the largest estimate, less its standard error, over the neighbourhoods; or zero.

    Neighbours are close in the leading `coordinates`, which are in decreasing order of relevance,
    or in the `held_out` estimates. `score` is each row's `weight` times the difference between its
    pseudo-outcome and its held-out estimate.
    """
    rows = generator.permutation(len(weight))[:_MAX_ROWS]
    unit = rows if cluster is None else cluster[rows]
    # Jitter breaks ties, so that tied rows do not all have the same neighbours.
    points = coordinates[rows] + 1e-6 * generator.random((len(rows), coordinates.shape[1]))
    dimensions = {min(dimension, points.shape[1]) for dimension in _DIMENSIONS} - {0}
    searches = [(points[:, :dimension], _COVARIATE_NEIGHBOURS) for dimension in dimensions]
    # The search is approximate, so the ranks need an orientation that is the same for either arm.
    oriented = held_out[rows] * np.sign(held_out[rows[0]] - held_out.mean())
    searches.append((oriented.argsort().argsort()[:, None], _ESTIMATE_NEIGHBOURS))
    weight, score, estimates = weight[rows], score[rows], [0.0]
    thread_count = strategy.get_numpy_thread_count(len(rows))
    for space, count in searches:
        tree = KDTree(space)
        neighbours = tree.query(space, min(count + 1, len(rows)), eps=0.5, workers=thread_count)[1]
        is_independent = unit[:, None] != unit[neighbours]
        products = score[:, None] * score[neighbours] * is_independent
        if total_weight := np.sum(weight[:, None] * weight[neighbours] * is_independent):
            # Most pairs occur twice.
            estimates.append((products.sum() - np.sqrt(2 * np.sum(products**2))) / total_weight)
    return float(max(estimates))

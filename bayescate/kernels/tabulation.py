"""Run chains that keep each forest's leaf sums at fixed rows, and none of its nodes."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt

from bayescate.kernels.base import Data, State
from bayescate.kernels.chains import Sampler, Schedule, Trace, sample
from bayescate.kernels.footprint import list_forests
from bayescate.trees.table import TabulatedForest, route_rows, sum_leaf_values


def sample_tabulated(
    sampler: Sampler,
    data: Data,
    key: PRNGKeyArray,
    schedule: Schedule,
    query_bins: UInt[Array | np.ndarray, "features entries"] | None = None,
) -> Trace:
    """Run the same chains as `sample`, and return each forest as a `TabulatedForest`.

    Its rows are `query_bins`; by default the data's, whose leaves are already in the state.
    """
    forests = list_forests(sampler)
    bins = jnp.asarray(data.features.bins if query_bins is None else query_bins)

    def record_sums(state: State) -> dict[str, Any]:
        draws = state.get_draw()
        for forest in forests:
            term = state.terms[forest.name]
            leaf_of_row = term.leaf_of_row
            if query_bins is not None:
                leaf_of_row = route_rows(term.trees, replace(data.features, bins=bins))
            sums = sum_leaf_values(term.trees, leaf_of_row)
            draws[forest.name] = draws[forest.name]._replace(trees=sums)
        return draws

    trace = sample(sampler, data, key, schedule, record_sums)
    for forest in forests:
        draws = trace.draws[forest.name]
        is_splittable = jnp.asarray(forest.prior.feature_weight) > 0
        table = TabulatedForest(draws.trees, bins, is_splittable, forest.num_trees)
        trace.draws[forest.name] = draws._replace(trees=table)
    return trace

"""The device memory of a chain, estimated from its kernels' settings."""

import jax
import numpy as np

from bayescate.kernels.base import Data
from bayescate.kernels.chains import Sampler
from bayescate.kernels.forest import AbstractForestKernel

CHAIN_REMEDY = (
    "Lower num_trees or max_leaves in ForestPrior, fit a sample of the rows, or fit under "
    "jax.default_device with a CPU."
)

_SPLIT_BYTES = 4
# A step holds the state before and after, and temporary arrays of the same shapes.
_STATE_COPIES = 6
_BYTES_PER_ROW = 256


def list_forests(sampler: Sampler) -> list[AbstractForestKernel]:
    """Return one kernel for each forest; after a warm start, that of the main phase."""
    parts = jax.tree.leaves(sampler, lambda part: isinstance(part, AbstractForestKernel))
    return list(
        {part.name: part for part in parts if isinstance(part, AbstractForestKernel)}.values()
    )


def get_basis_size(forest: AbstractForestKernel, data: Data) -> int:
    basis = None if forest.basis is None else data.columns[forest.basis]
    return 1 if basis is None or basis.ndim == 1 else len(basis)


def count_pool_bytes(forest: AbstractForestKernel, data: Data) -> int:
    """Return a lower bound on the size of one draw of the forest's nodes."""
    node_bytes = _SPLIT_BYTES + 4 * get_basis_size(forest, data)
    return forest.num_trees * (2 * forest.max_leaves - 1) * node_bytes


def count_state_bytes(sampler: Sampler, data: Data) -> int:
    """Return a lower bound on the size of one chain's state: its nodes, and its rows' leaves."""
    num_rows, byte_count = data.features.num_rows, 0
    for forest in list_forests(sampler):
        index_bytes = np.min_scalar_type(2 * forest.max_leaves - 1).itemsize
        byte_count += count_pool_bytes(forest, data) + forest.num_trees * num_rows * index_bytes
    return byte_count


def estimate_chain_bytes(sampler: Sampler, data: Data) -> int:
    """Estimate the peak memory of one chain's step, without its stored draws."""
    state_bytes = count_state_bytes(sampler, data)
    return _STATE_COPIES * state_bytes + _BYTES_PER_ROW * data.features.num_rows

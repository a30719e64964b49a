"""The Bayesian bootstrap, which turns an average over rows into one over their population."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.runtime import strategy
from bayescate.runtime.threads import map_in_threads

_Weights = Float[np.ndarray, "draws some"]

# Each block of rows has a random stream of its own, so other sizes would give other answers.
_BLOCK_SIZES = (256, 1024, 4096)
_MAX_BLOCK_VALUES = 1 << 23


def get_block_size(num_draws: int) -> int:
    """Return the maximum number of rows whose draws are held at a time."""
    sizes = [size for size in _BLOCK_SIZES if size * num_draws <= _MAX_BLOCK_VALUES]
    return max(sizes, default=_BLOCK_SIZES[0])


def draw_weights(
    seed: int,
    num_draws: int,
    group: Int[np.ndarray, " rows"],
    cluster: Int[np.ndarray, " rows"] | None,
    chunk_size: int,
) -> Iterator[_Weights]:
    """Yield the rows' weights in chunks, whose size must divide `get_block_size`.

    The rows of a cluster were sampled together, so they share a weight, unless their group holds
    only that one cluster.
    """
    size = get_block_size(num_draws)
    if cluster is not None:
        cluster_weights = _draw_exponential(seed, (3,), (num_draws, cluster.max() + 1))
        is_only_cluster = pd.Series(cluster).groupby(group).transform("nunique").to_numpy() == 1

    def draw_block(start: int) -> _Weights:
        rows = slice(start, start + size)
        row_weights = _draw_exponential(seed, (2, start), (num_draws, len(group[rows])))
        if cluster is None:
            return row_weights
        return np.where(is_only_cluster[rows], row_weights, cluster_weights[:, cluster[rows]])

    starts = range(0, len(group), size)
    for block in map_in_threads(draw_block, starts, min(len(starts), strategy.get_thread_count())):
        for start in range(0, block.shape[1], chunk_size):
            yield block[:, start : start + chunk_size]


def _draw_exponential(seed: int, stream: tuple[int, ...], shape: tuple[int, int]) -> _Weights:
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))
    values = generator.standard_exponential(shape, np.float32)
    # In float32 an exact zero turns up, and could be an average's whole weight.
    values += np.float32(1e-9)
    return values

"""Lists of the rows that a mask selects."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from bayescate.backend import compute_prefix_sum
from bayescate.backend.arrays import scatter_values


def list_rows(
    mask: Bool[Array, "*lists rows"], capacity: int
) -> tuple[Int[Array, "*lists capacity"], Int[Array, "*lists"]]:
    """Return the indices of the rows in `mask`, up to `capacity` of them, and their count."""
    *batch_shape, num_rows = mask.shape
    mask = mask.reshape(-1, num_rows)
    rank = compute_prefix_sum(mask.astype(jnp.float32)).astype(jnp.int32)
    list_offset = jnp.arange(len(mask), dtype=jnp.int32)[:, None] * capacity
    sink_index = len(mask) * capacity
    index = jnp.where(mask & (rank <= capacity), list_offset + rank - 1, sink_index)
    row_indices = jnp.broadcast_to(jnp.arange(num_rows, dtype=jnp.int32), index.shape)
    rows = scatter_values(jnp.zeros(sink_index + 1, jnp.int32), index, row_indices)
    return rows[:-1].reshape(*batch_shape, capacity), jnp.minimum(rank[:, -1], capacity).reshape(
        batch_shape
    )

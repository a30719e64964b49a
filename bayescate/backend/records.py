"""Small pytrees as rows of 32-bit words, so that storing one is a single write."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from bayescate.backend.arrays import gather_values, stack_scalars


def pack_record(record: object) -> Int[Array, " words"]:
    """Give each element of the arrays in `record` one word. Each is a scalar or a vector."""
    words = [
        lax.bitcast_convert_type(array, jnp.int32) if array.itemsize == 4 else jnp.int32(array)
        for array in jax.tree.leaves(record)
    ]
    return stack_scalars([word for array in words for word in array.ravel()])


def unpack_records[Record](
    table: Int[Array, "records words"], template: Record, index: Array | None = None
) -> Record:
    """Invert `pack_record` for every row of `table`, or for the rows at `index`."""
    arrays, structure = jax.tree.flatten(template)
    ends = np.cumsum([array.size for array in arrays]).tolist()

    def read_array(prototype: Array, end: int) -> Array:
        columns = slice(end - prototype.size, end) if prototype.ndim else end - 1
        words = table[:, columns] if index is None else gather_values(table, (index, columns))
        if prototype.itemsize == 4:
            return lax.bitcast_convert_type(words, prototype.dtype)
        return words.astype(prototype.dtype)

    return jax.tree.unflatten(structure, map(read_array, arrays, ends))

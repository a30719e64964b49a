"""Row statistics in fixed point.

Integer sums are exact in any order, so a small node's sums are exact even when computed by
subtraction. In float32 they would have the root's rounding error, which at a million rows is as
large as whole rows' values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayescate.backend import sum_last_axis
from bayescate.backend.arrays import stack_scalars
from bayescate.backend.frontier import Histogram

# The sum of a statistic's absolute values in fixed point. It leaves int32 headroom for rounding.
_FULL_SCALE = 0.95 * 2**31


class FixedPointStatistics(NamedTuple):
    """Each statistic as integers, and the value of one integer step of each."""

    columns: list[Int[Array, " rows"]]
    unit: Float[Array, " statistics"]

    @classmethod
    def from_columns(
        cls, indicators: Sequence[Bool[Array, " rows"]], statistics: Sequence[Float[Array, " rows"]]
    ) -> "FixedPointStatistics":
        """Convert the indicators in `indicators` exactly, and round the values in `statistics`."""
        units = [
            jnp.maximum(sum_last_axis(jnp.abs(values)) / _FULL_SCALE, 1e-30)
            for values in statistics
        ]
        quantized = [
            jnp.round(values * (1 / unit)) for values, unit in zip(statistics, units, strict=True)
        ]
        columns = [column.astype(jnp.int32) for column in (*indicators, *quantized)]
        return cls(columns, stack_scalars([*map(jnp.float32, [1] * len(indicators) + units)]))

    def restore_units(self, histogram: Histogram) -> tuple[Float[Array, " statistics"], Histogram]:
        """Convert one node's integer histogram. Return the node's totals, and the histogram."""
        if ordered := [sums for sums in (histogram.wide, histogram.narrow) if sums.size]:
            totals = ordered[0][:, 0, -1]
        else:
            totals = histogram.by_level[:, 0].sum(axis=-1, dtype=jnp.int32)
        scaled = jax.tree.map(lambda sums: sums * self.unit[:, None, None], histogram)
        return totals * self.unit, scaled

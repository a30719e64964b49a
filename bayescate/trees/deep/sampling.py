"""Subsampling and honest sample splitting for each tree.

A unit is a cluster, or a row where there are no clusters. Its role in a tree is a function of the
seed, so a forest stores no lists of rows, and padding changes no draw.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from bayescate.backend import get_backend
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.stream import Stream, mix_bits

NO_UNIT = -1
# Each round halves the dependence between any two indices.
_SHUFFLE_ROUNDS = 20
_HASH_INCREMENT = np.uint32(0x9E3779B9)


def hash_label(
    seed: UInt32[Array, "*#shape"], label: Int[ArrayLike, "*#shape"]
) -> UInt32[Array, "..."]:
    """Return random bits for each pair of `seed` and `label`."""
    return mix_bits(seed + (jnp.asarray(label).astype(jnp.uint32) + 1) * _HASH_INCREMENT)


def shuffle_indices(
    seed: UInt32[Array, "orders 1"],
    index: Int[Array, "#orders items"],
    size: Int[ArrayLike, ""],
    is_needed: Bool[ArrayLike, ""] = True,
) -> Int[Array, "orders items"]:
    """Map `index` through a random permutation of `size` items, without sorting.

    This is the swap-or-not shuffle: each round pairs the indices, and swaps each pair at random.
    Unless `is_needed`, the result may be any permutation.
    """
    size = jnp.maximum(jnp.asarray(size, jnp.int32), 1)
    round_seeds = hash_label(seed, jnp.arange(_SHUFFLE_ROUNDS, dtype=jnp.uint32)[:, None, None])
    pivots = (round_seeds % size.astype(jnp.uint32)).astype(jnp.int32)

    def swap_pairs(step: Int[Array, ""], index: Int[Array, "orders items"]) -> Array:
        partner = pivots[step] - index
        partner = jnp.where(partner < 0, partner + size, partner)
        return jnp.where(
            hash_label(round_seeds[step], jnp.maximum(index, partner)) & 1, partner, index
        )

    start = jnp.broadcast_to(index, (len(seed), index.shape[-1])).astype(jnp.int32)
    return get_backend().deep_forest.iterate_elementwise(
        _SHUFFLE_ROUNDS, swap_pairs, start, is_needed
    )


@store_as("deep_sampling", estimation_start="first_filling")
class SamplingPlan(eqx.Module):
    """The numbers of units in each role.

    A group of trees draws `group_units`, and each of its trees permutes them independently. The
    first `splitting_units` choose the splits. Those from `estimation_start` up to `tree_units` are
    the estimation sample, which populates the leaves.
    """

    stream: Stream
    num_units: Int[ArrayLike, ""]
    group_units: Int[ArrayLike, ""]
    tree_units: Int[ArrayLike, ""]
    splitting_units: Int[ArrayLike, ""]
    estimation_start: Int[ArrayLike, ""]
    group_size: int = eqx.field(static=True)

    @classmethod
    def from_units(
        cls,
        stream: Stream,
        unit: Int[Array | np.ndarray, " rows"],
        sample_fraction: Float[ArrayLike, ""],
        honesty: Bool[ArrayLike, ""],
        honesty_fraction: Float[ArrayLike, ""],
        group_size: int,
    ) -> "SamplingPlan":
        """Count the units, in NumPy or in JAX."""
        namespace = unit.__array_namespace__()

        def scale_count(count: Array, fraction: ArrayLike) -> Array:
            return count.astype(np.float32) * namespace.asarray(fraction, np.float32)

        unit_count = unit.max() + 1
        if group_size > 1:
            group_units = unit_count // 2
            tree_units = namespace.minimum(
                namespace.ceil(2 * scale_count(group_units, sample_fraction)), group_units
            )
        else:
            group_units = tree_units = namespace.floor(scale_count(unit_count, sample_fraction))
        splitting_units = namespace.minimum(
            namespace.ceil(scale_count(tree_units, honesty_fraction)), tree_units - 1
        )
        role_bounds = (
            namespace.where(honesty, splitting_units, tree_units),
            namespace.where(honesty, splitting_units, 0),
        )
        counts = [
            namespace.asarray(count).astype(np.int32)
            for count in (unit_count, group_units, tree_units, *role_bounds)
        ]
        return cls(stream, *counts, group_size=group_size)  # type: ignore[misc]

    def derive_seeds(self, label: int, index: Int[Array, " trees"]) -> UInt32[Array, " trees"]:
        seed = self.stream.fork(label).seed
        return mix_bits(hash_label(seed[0], index) ^ seed[1])

    def is_in_bag(
        self, tree: Int[Array, " trees"], unit: Int[Array, " rows"]
    ) -> Bool[Array, "trees rows"]:
        """Whether each tree uses each row's unit in either role. `tree` must list whole groups."""
        is_subsample = jnp.less(self.tree_units, self.group_units)
        return self._compute_indices(tree, unit, is_subsample) < self.tree_units

    def assign_roles(
        self, tree: Int[Array, " trees"], unit: Int[Array, " rows"]
    ) -> Bool[Array, "2 trees rows"]:
        """Return row masks of each tree's splitting sample and of its estimation sample."""
        index = self._compute_indices(tree, unit, True)
        is_estimation = (index >= self.estimation_start) & (index < self.tree_units)
        return jnp.stack([index < self.splitting_units, is_estimation])

    def _compute_indices(
        self,
        tree: Int[Array, " trees"],
        unit: Int[Array, " rows"],
        should_permute: Bool[ArrayLike, ""],
    ) -> Int[Array, "trees rows"]:
        group = tree[:: self.group_size] // self.group_size
        index = shuffle_indices(
            self.derive_seeds(0, group)[:, None], unit, self.num_units, unit.max() >= 0
        )
        index = jnp.repeat(jnp.where(unit >= 0, index, self.num_units), self.group_size, axis=0)
        if self.group_size == 1:
            return index
        tree_index = shuffle_indices(
            self.derive_seeds(1, tree)[:, None], index, self.group_units, should_permute
        )
        return jnp.where(index < self.group_units, tree_index, self.num_units)

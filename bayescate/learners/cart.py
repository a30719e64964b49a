"""A least-squares tree, grown greedily."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bayescate.trees import AbstractScore, ArmSizes, BestSplit, Features, Grower, Stream, Tree
from bayescate.trees.leaves import Sums

MAX_CART_DEPTH = 8


class SquaredError(AbstractScore):
    """The decrease in weighted squared error. The first sums are of weight and weight * target."""

    def compute_gain(self, left: Sums, right: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        difference = compute_node_mean(left) - compute_node_mean(right)
        return difference**2 * left[0] * right[0] / parent[0]

    def compute_level_key(self, sums: Sums, parent: Sums) -> Float[Array, "*nodes"]:
        return compute_node_mean(sums)


def compute_node_mean(sums: Sums) -> Float[Array, "*nodes"]:
    return sums[1] / jnp.maximum(sums[0], 1e-6)


def grow_cart(
    key: PRNGKeyArray,
    features: Features,
    target: Float[ArrayLike, " rows"],
    weight: Float[ArrayLike, " rows"],
    rule: ArmSizes,
    max_depth: Int[ArrayLike, ""],
) -> Tree:
    """Grow an unpruned tree up to `MAX_CART_DEPTH` deep. `target` and `weight` have unit scale."""
    target, weight = jnp.float32(target), jnp.float32(weight)
    grower = Grower(SquaredError(), rule, BestSplit(max_depth))
    stump = Tree.create_stump(features, 2**MAX_CART_DEPTH)
    statistics = [weight, weight * target]
    return grower.grow_tree(Stream.from_key(key), stump, features, weight > 0, statistics).tree

"""One tree fitted to a loss's gradient: the step that boosting and backfitting share."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from bayescate.backend import sum_last_axis
from bayescate.backend.arrays import gather_values
from bayescate.learners.task import Task
from bayescate.trees import GaussianLeaf, Grower, MinimumSize, SplitPrior, Stream, Tree

_Rows = Float[Array, " rows"]


class NewtonTree(eqx.Module):
    """Samples a tree by grow-from-root, and sets each leaf to its posterior mean.

    So tree size adapts to the evidence, splits are not biased towards high-cardinality features,
    and uncertain cuts vary between trees, which smooths their sum.

    Attributes
    ----------
    beta
        The exponent with which the prior split probability decays with depth.
    max_rows
        With more training rows than this, each tree uses a subsample of about this size; up to
        three times larger if a numeric target is mostly noise, as a pseudo-outcome is.
    """

    beta: Float[ArrayLike, ""]
    min_leaf: Int[ArrayLike, ""] = 5
    max_rows: Int[ArrayLike, ""] = 10_000
    max_leaves: int = eqx.field(static=True, default=128)

    def make_stump(self, task: Task) -> Tree:
        return Tree.create_stump(task.features, self.max_leaves)

    def __call__(
        self,
        stream: Stream,
        task: Task,
        fold: Int[Array, ""],
        linear_predictor: _Rows,
        leaf_variance: Float[ArrayLike, ""],
        replaced_values: _Rows | float = 0.0,
    ) -> tuple[Tree, _Rows]:
        """Fit a tree with `fold` held out, to replace `replaced_values` in `linear_predictor`.

        The task is from `Task.to_tree_task`. Also returns the tree's value in every row.
        """
        weight = jnp.where(task.fold != fold, task.weight, 0)
        row_count = jnp.maximum(sum_last_axis(jnp.float32(weight > 0)), 1)
        mean = task.apply_inverse_link(linear_predictor)
        residual, curvature = task.target - mean, task.compute_curvature(mean)
        mean_square = sum_last_axis(weight * residual**2) / row_count
        noise_variance = jnp.where(task.is_binary, 1, mean_square + 1e-12)
        multiple = jnp.where(task.is_binary, 1, jnp.clip(4 * noise_variance, 1, 3))
        sample_fraction = jnp.float32(self.max_rows * multiple / row_count)
        is_sampled = stream.fork(0).draw_uniform(weight.shape) < sample_fraction
        statistics = [weight * (residual + curvature * replaced_values), weight * curvature]
        variance = jnp.float32(leaf_variance)
        prior = SplitPrior(0.95, jnp.float32(self.beta))
        grower = Grower(
            GaussianLeaf(variance[None]), MinimumSize(self.min_leaf), prior, sparse_mask=True
        )
        grown = grower.grow_tree(
            stream.fork(1),
            self.make_stump(task),
            task.features,
            is_sampled & (weight > 0),
            [column / noise_variance for column in statistics],
        )
        value = jnp.where(grown.is_leaf, grown.sums[0] / (grown.sums[1] + 1 / variance), 0)
        return replace(grown.tree, value=value[:, None]), gather_values(value, grown.leaf_of_row)


def scale_leaf_values(trees: Tree, weight: Float[Array, "*leading"]) -> Tree:
    """Scale the leaf values by `weight`: a scalar, or a vector along the first axis."""
    scale = jnp.float32(weight).reshape(-1, *[1] * (trees.value.ndim - 1))
    return replace(trees, value=trees.value * scale)

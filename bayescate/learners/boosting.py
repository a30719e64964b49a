"""Gradient boosting, with early stopping on the held-out loss."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bayescate.backend import get_backend, sum_last_axis
from bayescate.backend.arrays import allocate_zeros, is_any_in_batch, put_entry, take_entry
from bayescate.learners.newton_tree import NewtonTree, scale_leaf_values
from bayescate.learners.task import AbstractLearner, FittedRegression, Task
from bayescate.trees import Stream, Tree

_MIN_IMPROVEMENT = 1e-4


class _BoostingState(NamedTuple):
    round_count: Int[Array, ""]
    fold_predictions: Float[Array, "folds rows"]
    trees: Tree
    best_round_count: Int[Array, ""]
    best_fold_predictions: Float[Array, "folds rows"]
    best_loss: Float[Array, ""]


class Boosting(AbstractLearner):
    """Newton boosting, in all folds at once. The final model is the mean of the folds' models.

    Attributes
    ----------
    leaf_variance
        The prior variance of a leaf; on the logit scale, four times this.
    early_stopping_rounds, rounds
        Stop after `early_stopping_rounds` rounds without a lower held-out loss, or after `rounds`
        in total.
    """

    learning_rate: Float[ArrayLike, ""] = 0.15
    leaf_variance: Float[ArrayLike, ""] = 0.05
    early_stopping_rounds: Int[ArrayLike, ""] = 15
    tree: NewtonTree = eqx.field(default_factory=lambda: NewtonTree(beta=0.5, max_rows=20_000))
    rounds: int = eqx.field(static=True, default=500)

    needs_float64: ClassVar[bool] = False

    def _fit(self, key: PRNGKeyArray, task: Task) -> FittedRegression:
        constant = task.fit_intercepts()[1:]
        initial = jnp.float32(constant[:, None] * jnp.ones_like(task.weight))
        state = self._run_rounds(Stream.from_key(key), task.to_tree_task(), initial)
        is_kept = jnp.arange(self.rounds) < state.best_round_count
        trees = scale_leaf_values(state.trees, is_kept * self.learning_rate / task.num_folds)
        predictions, slopes = (
            state.best_fold_predictions.astype(float),
            jnp.zeros_like(task.loadings),
        )
        return FittedRegression(predictions, constant.mean(), slopes, trees)

    def _run_rounds(
        self, stream: Stream, task: Task, initial: Float[Array, "folds rows"]
    ) -> _BoostingState:
        variance = self.leaf_variance * jnp.where(task.is_binary, 4, 1)

        def compute_held_out_loss(fold_predictions: Float[Array, "folds rows"]) -> Float[Array, ""]:
            losses = task.compute_loss(task.select_held_out(fold_predictions))
            return sum_last_axis(task.weight * losses)

        def add_round(state: _BoostingState) -> _BoostingState:
            def add_tree(fold: Array) -> tuple[Tree, Array]:
                fold_stream = stream.fork(state.round_count).fork(fold)
                linear_predictor = take_entry(state.fold_predictions, fold)
                tree, values = self.tree(fold_stream, task, fold, linear_predictor, variance)
                return tree, linear_predictor + jnp.float32(self.learning_rate) * values

            trees, fold_predictions = get_backend().regression.map_folds(
                add_tree, jnp.arange(task.num_folds)
            )
            loss, round_count = compute_held_out_loss(fold_predictions), state.round_count + 1
            is_improved = should_continue(state) & (loss < state.best_loss * (1 - _MIN_IMPROVEMENT))
            return _BoostingState(
                round_count,
                fold_predictions,
                put_entry(state.trees, state.round_count, trees),
                jnp.where(is_improved, round_count, state.best_round_count),
                jnp.where(is_improved, fold_predictions, state.best_fold_predictions),
                jnp.where(is_improved, loss, state.best_loss),
            )

        def should_continue(state: _BoostingState) -> Array:
            limit = state.best_round_count + self.early_stopping_rounds
            return state.round_count < jnp.minimum(limit, self.rounds)

        stumps = allocate_zeros(self.tree.make_stump(task), task.num_folds)
        zero, empty_trees = jnp.int32(0), allocate_zeros(stumps, self.rounds)
        initial_state = _BoostingState(
            zero, initial, empty_trees, zero, initial, compute_held_out_loss(initial)
        )
        # Under `vmap`, a stopped batch member grows trees that get zero weight. A batched condition
        # would instead copy all rounds' trees in every round.
        return jax.lax.while_loop(
            lambda state: is_any_in_batch(should_continue(state)), add_round, initial_state
        )

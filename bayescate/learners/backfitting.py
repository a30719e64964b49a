"""A small sum of trees, each regrown on its partial residuals, averaged over the sweeps.

Unlike boosting, it does not shrink strong signals, whose residuals would bias an average effect.
"""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from bayescate.backend import get_backend, multiply_matrices
from bayescate.backend.arrays import allocate_zeros, put_entry, take_entry
from bayescate.learners.newton_tree import NewtonTree, scale_leaf_values
from bayescate.learners.task import Task
from bayescate.trees import Stream, Tree

_BLEND_WEIGHTS = np.linspace(0, 1, 11, dtype=np.float32)
_MIN_IMPROVEMENT = 5e-4
# The prior variance of the whole sum, for a standardised target and for a logit.
_PRIOR_VARIANCE, _LOGIT_PRIOR_VARIANCE = 1.5, 2.5

_FoldPredictions = Float[Array, "folds rows"]


class BackfittingResult(NamedTuple):
    """Each fold's predictions, trees that sum to their mean, and the optimal blend weight."""

    fold_predictions: _FoldPredictions
    trees: Tree
    blend_weight: Float[Array, ""]


class _BackfittingState(NamedTuple):
    """The loop state. `tree_predictions` holds each current tree's prediction for every row."""

    fit: BackfittingResult
    tree_predictions: Float[Array, "folds trees rows"]
    sweep_count: Int[Array, ""]
    best_sweep_count: Int[Array, ""]
    best_loss: Float[Array, ""]


class Backfitting(eqx.Module):
    """Runs backfitting sweeps while they improve a blend with a baseline fit.

    Attributes
    ----------
    early_stopping_rounds, sweeps
        Stop after `early_stopping_rounds` sweeps without a lower held-out loss, or after `sweeps`
        in total.
    """

    tree: NewtonTree = eqx.field(default_factory=lambda: NewtonTree(beta=3.0))
    early_stopping_rounds: Int[ArrayLike, ""] = 3
    num_trees: int = eqx.field(static=True, default=16)
    sweeps: int = eqx.field(static=True, default=12)

    def __call__(
        self,
        stream: Stream,
        task: Task,
        intercept: Float[Array, " folds"],
        baseline: _FoldPredictions,
    ) -> BackfittingResult:
        task = task.to_tree_task()
        intercept, baseline = jnp.float32(intercept), jnp.float32(baseline)
        held_out_baseline = task.select_held_out(baseline)

        def advance_state(state: _BackfittingState) -> _BackfittingState:
            # Under `vmap`, a stopped batch member gets zero weights, so it prolongs no loop.
            active_task = replace(task, weight=task.weight * should_continue(state))

            def sweep_fold(fold: Array) -> tuple[Array, Array, Tree]:
                fold_stream = stream.fork(state.sweep_count).fork(fold)
                current = take_entry(state.tree_predictions, fold)
                return self._run_sweep(fold_stream, active_task, fold, intercept[fold], current)

            predictions, tree_predictions, trees = get_backend().regression.map_folds(
                sweep_fold, jnp.arange(task.num_folds)
            )
            # Weighting each sweep by the square of its number discounts the burn-in.
            sweep_count, mean = state.sweep_count + 1, state.fit.fold_predictions
            rate = jnp.float32(6 * sweep_count / ((sweep_count + 1) * (2 * sweep_count + 1)))
            mean += (predictions - mean) * rate
            change = task.select_held_out(mean) - held_out_baseline
            blends = held_out_baseline + _BLEND_WEIGHTS[:, None] * change
            losses = multiply_matrices(task.compute_loss(blends), task.weight)
            blend_weight = jnp.asarray(_BLEND_WEIGHTS)[losses.argmin()]
            trees = put_entry(state.fit.trees, sweep_count - 1, trees)
            is_improved = losses.min() < state.best_loss * (1 - _MIN_IMPROVEMENT)
            best_count = jnp.where(is_improved, sweep_count, state.best_sweep_count)
            best_loss = jnp.where(is_improved, losses.min(), state.best_loss)
            result = BackfittingResult(mean, trees, blend_weight)
            return _BackfittingState(result, tree_predictions, sweep_count, best_count, best_loss)

        def should_continue(state: _BackfittingState) -> Array:
            limit = state.best_sweep_count + self.early_stopping_rounds
            return state.sweep_count < jnp.clip(limit, 1, self.sweeps)

        stumps = allocate_zeros(self.tree.make_stump(task), self.num_trees)
        empty_trees = allocate_zeros(stumps, task.num_folds)
        fit = BackfittingResult(baseline, allocate_zeros(empty_trees, self.sweeps), jnp.float32(0))
        zeros = jnp.zeros((task.num_folds, self.num_trees, held_out_baseline.size), jnp.float32)
        initial_state = _BackfittingState(
            fit, zeros, jnp.int32(0), jnp.int32(0), jnp.float32(jnp.inf)
        )
        final_state = jax.lax.while_loop(should_continue, advance_state, initial_state)
        sweep_number = jnp.arange(1, self.sweeps + 1)
        weight = jnp.where(sweep_number <= final_state.sweep_count, sweep_number**2, 0)
        trees = scale_leaf_values(final_state.fit.trees, weight / weight.sum() / task.num_folds)
        return final_state.fit._replace(trees=trees)

    def _run_sweep(
        self,
        stream: Stream,
        task: Task,
        fold: Int[Array, ""],
        intercept: Float[Array, ""],
        tree_predictions: Float[Array, "trees rows"],
    ) -> tuple[Float[Array, " rows"], Float[Array, "trees rows"], Tree]:
        total_variance = jnp.where(task.is_binary, _LOGIT_PRIOR_VARIANCE, _PRIOR_VARIANCE)
        variance = total_variance / self.num_trees

        def regrow_tree(
            linear_predictor: Array, tree_input: tuple[Array, Array]
        ) -> tuple[Array, tuple[Array, Tree]]:
            tree_index, old_values = tree_input
            tree, new_values = self.tree(
                stream.fork(tree_index), task, fold, linear_predictor, variance, old_values
            )
            return linear_predictor - old_values + new_values, (new_values, tree)

        tree_inputs = jnp.arange(self.num_trees), tree_predictions
        linear_predictor, scan_outputs = jax.lax.scan(
            regrow_tree, intercept + tree_predictions.sum(axis=0), tree_inputs
        )
        return linear_predictor, *scan_outputs

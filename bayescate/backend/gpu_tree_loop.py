"""The MCMC pass over a forest on a GPU: one pass over the rows for each block of trees.

Within a block, each tree's sums are corrected for the other trees through their Gram matrix, which
does not depend on the residual. The result is that of updating one tree at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float, Int, UInt, UInt8

from bayescate.backend.arrays import stack_scalars, sum_terms, take_entry
from bayescate.backend.reductions import LAUNCH_BOUND_ROWS
from bayescate.backend.tree_loop import AbstractTreeLoop, AbstractTreeUpdate

_Rows = Float[Array, " rows"]
_Leaves = UInt[Array, "trees rows"]
_Decision = Float[Array, " outputs"]
_Decisions = Float[Array, "trees outputs"]

# Or XLA may store the trees innermost, and transpose them in every pass over the rows.
_ROW_MAJOR = Layout(major_to_minor=(0, 1))
_SCALAR_LEAF_OUTPUTS = 3
# An iteration costs two launches of its own; unrolling it costs compilation time.
_UNROLLED_OUTPUTS = 30


class _TreeBlock(NamedTuple):
    """Consecutive trees, as `AbstractTreeUpdate.prepare_proposal` returns them."""

    codes: UInt8[Array, "trees rows"]
    current: _Decisions
    proposals: Any


class _Coupling(NamedTuple):
    """What the other trees of a block add to a tree's sums, for each pair in `np.tril_indices`.

    Attributes
    ----------
    gram
        What one unit of each coefficient of the earlier tree adds to the later tree's sums, if the
        earlier move is rejected and if it is accepted.
    pending
        What the later tree, as it is now, adds to the earlier tree's sums.
    """

    gram: Float[Array, "pairs 2 2 1 cells"]
    pending: Float[Array, "pairs 1 cells"]


class GpuTreeLoop(AbstractTreeLoop):
    """Prepares all trees at once, which leaves only the residual's work in the loop."""

    ancestors_per_iteration = 8
    packs_regrown_trees = True

    def scan_trees(
        self, update: AbstractTreeUpdate, change: _Rows, inputs: Any
    ) -> tuple[_Rows, _Decisions]:
        codes, current, proposals = jax.vmap(update.prepare_proposal)(inputs)
        (num_trees, num_rows), num_outputs = codes.shape, current.shape[1]
        codes = with_layout_constraint(codes, _ROW_MAJOR)
        # With vector leaves, a Gram matrix takes too long to compute and to compile.
        is_blocked = update.is_linear and num_outputs == _SCALAR_LEAF_OUTPUTS
        size = choose_block_size(num_trees, num_rows) if is_blocked else 1
        # Where launches matter, each output gets its own copy of the proposal. No value is then
        # shared between threads, and XLA computes a decision in one kernel.
        copies = num_outputs if num_rows >= LAUNCH_BOUND_ROWS.start else 1
        proposals = jax.tree.map(lambda array: array[:, None].repeat(copies, 1), proposals)
        blocks = jax.tree.map(
            lambda array: array.reshape(num_trees // size, size, *array.shape[1:]),
            _TreeBlock(codes, current, proposals),
        )
        coupling = jax.vmap(functools.partial(_couple_trees, update))(blocks) if size > 1 else None

        def evaluate_current(index: Int[Array, ""] | int) -> _Rows:
            block = take_entry(blocks, index)
            return sum_terms(map(update.evaluate_tree, block.codes, block.current))

        def update_block(carry: tuple[Array, _Rows], _: None) -> tuple[tuple[Array, _Rows], Array]:
            index, statistic = carry
            block = take_entry(blocks, index)
            decisions = _decide_block(update, statistic, block, take_entry(coupling, index))
            # One pass puts this block back, and takes the next one out.
            step = sum_terms(map(update.evaluate_tree, block.codes, decisions)) - evaluate_current(
                index + 1
            )
            # Or XLA repeats this pass in the next one.
            statistic = lax.optimization_barrier(update.compute_statistic(step, statistic))
            return (index + 1, statistic), jnp.stack(decisions)

        start = jnp.int32(0), update.compute_statistic(change - evaluate_current(0))
        unroll = max(_UNROLLED_OUTPUTS // (size * num_outputs), 1)
        _, decisions = lax.scan(update_block, start, length=num_trees // size, unroll=unroll)
        decisions, evaluate = lax.collapse(decisions, 0, 2), jax.vmap(update.evaluate_tree)
        return change + (evaluate(codes, decisions) - evaluate(codes, current)).sum(0), decisions

    def reroute_rows(
        self,
        reroute: Callable[[Any, UInt[Array, " rows"]], UInt[Array, " rows"]],
        moves: Any,
        leaf_of_row: _Leaves,
        accepted: Bool[Array, " trees"],
    ) -> _Leaves:
        # Or XLA stores each row's side of the rule, which costs more than testing it again.
        moves, accepted = lax.optimization_barrier((moves, accepted))
        leaf_of_row = with_layout_constraint(leaf_of_row, _ROW_MAJOR)
        moved = jnp.where(accepted[:, None], jax.vmap(reroute)(moves, leaf_of_row), leaf_of_row)
        return with_layout_constraint(moved, _ROW_MAJOR)


def choose_block_size(num_trees: int, num_rows: int) -> int:
    """Return the number of trees that share a pass over the rows. It divides `num_trees`."""
    # The Gram matrix's arithmetic grows with the block, and only saved launches repay it.
    limit = 5 if num_rows in LAUNCH_BOUND_ROWS else 3
    return max(size for size in range(1, limit + 1) if num_trees % size == 0)


def _couple_trees(update: AbstractTreeUpdate, block: _TreeBlock) -> _Coupling:
    def sum_effect(target: Array, source: Array, decision: _Decision) -> Float[Array, "1 cells"]:
        effect = update.evaluate_tree(source, decision)
        return update.sum_cells(target, update.compute_statistic(effect, jnp.zeros_like(effect)))

    later, earlier = np.tril_indices(len(block.current), -1)
    units = jnp.array([[[accepted, 1, 0], [accepted, 0, 1]] for accepted in (0, 1)], jnp.float32)
    sum_units = jax.vmap(jax.vmap(sum_effect, (None, None, 0)), (None, None, 0))
    gram = jax.vmap(sum_units, (0, 0, None))(block.codes[later], block.codes[earlier], units)
    # The matrix is symmetric, and the later tree's present leaves are its cells 0 and 2.
    pending = (gram[..., 0, ::2] * block.current[later, None, None, 1:]).sum(axis=-1)
    return _Coupling(gram, pending.mT.reshape(len(later), 1, 4))


def _decide_block(
    update: AbstractTreeUpdate, statistic: _Rows, block: _TreeBlock, coupling: _Coupling | None
) -> list[_Decision]:
    """Decide each tree in turn, given the `statistic` without any of the block's trees."""
    size = len(block.current)
    sums = jax.vmap(update.sum_cells, (0, None))(block.codes, statistic)
    pairs = list(zip(*np.tril_indices(size, -1), strict=True))
    decisions: list[_Decision] = []
    for tree, tree_sums in enumerate(sums):
        for pair, (later, earlier) in enumerate(pairs):
            assert coupling is not None
            if tree == earlier:
                tree_sums += coupling.pending[pair]
            elif tree == later:
                accepted, left, right = decisions[earlier]
                gram = jnp.where(accepted > 0, coupling.gram[pair, 1], coupling.gram[pair, 0])
                tree_sums += left * gram[0] + right * gram[1]
        outputs = jax.vmap(update.evaluate_proposal, (0, None))(
            take_entry(block.proposals, tree), tree_sums
        )
        decisions.append(lax.optimization_barrier(stack_scalars(outputs)))
    return decisions

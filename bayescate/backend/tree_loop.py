"""The sequential pass over a forest's trees in MCMC."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt, UInt8

from bayescate.backend.arrays import put_entry, stack_scalars, take_entry

_Rows = Float[Array, " rows"]
_Leaves = UInt[Array, "trees rows"]
_CellCode = UInt8[Array, " rows"]
_Decision = Float[Array, " outputs"]
_Decisions = Float[Array, "trees outputs"]
_Sums = Float[Array, "basis cells"]


class AbstractTreeUpdate(abc.ABC):
    """One tree's update, divided into stages by their data dependencies.

    A decision is a short vector: 1 if the move was accepted or else 0, then the coefficients of a
    left and a right leaf, in which `evaluate_tree` is linear. The four cells are the left leaf if
    the move is rejected and if it is accepted, and then the right leaf likewise.
    """

    @property
    @abc.abstractmethod
    def is_linear(self) -> bool:
        """Whether `compute_statistic` is linear in `change`."""

    @abc.abstractmethod
    def prepare_proposal(self, inputs: Any) -> tuple[_CellCode, _Decision, Any]:
        """Compute the values that do not depend on other trees' updates.

        Returns the rows' cell codes, the decision that leaves the tree unchanged, and a proposal.
        """

    @abc.abstractmethod
    def evaluate_tree(self, code: _CellCode, decision: _Decision) -> _Rows:
        """Compute the affected leaves' contribution to each row's fit."""

    @abc.abstractmethod
    def compute_statistic(self, change: _Rows, start: _Rows | None = None) -> _Rows:
        """Compute the row statistic after `change` to the fit, from `start` or from the state."""

    @abc.abstractmethod
    def sum_cells(self, code: _CellCode, statistic: _Rows) -> _Sums:
        """Sum the statistic over the cells. The result is linear in it."""

    @abc.abstractmethod
    def evaluate_proposal(self, proposal: Any, sums: _Sums) -> list[Float[Array, ""]]:
        """Return the decision's entries, given the sums of the statistic without this tree."""


class AbstractTreeLoop(abc.ABC):
    """Loops over the trees of one forest."""

    ancestors_per_iteration: int
    """The number of a node's ancestors that one iteration of a data-dependent loop visits."""

    packs_regrown_trees: bool
    """Whether grow-from-root writes each tree as one record, in one launch, or else in place."""

    @abc.abstractmethod
    def scan_trees(
        self, update: AbstractTreeUpdate, change: _Rows, inputs: Any
    ) -> tuple[_Rows, _Decisions]:
        """Update each tree of `inputs` in turn. Return the total `change` and the decisions."""

    @abc.abstractmethod
    def reroute_rows(
        self,
        reroute: Callable[[Any, UInt[Array, " rows"]], UInt[Array, " rows"]],
        moves: Any,
        leaf_of_row: _Leaves,
        accepted: Bool[Array, " trees"],
    ) -> _Leaves:
        """Apply `reroute` to the move and the rows of each `accepted` tree."""


class CpuTreeLoop(AbstractTreeLoop):
    """Finishes one tree before it reads the next, so that the rows stay in the cache."""

    ancestors_per_iteration = 1
    packs_regrown_trees = False

    def scan_trees(
        self, update: AbstractTreeUpdate, change: _Rows, inputs: Any
    ) -> tuple[_Rows, _Decisions]:
        def update_tree(index: Int[Array, ""], carry: tuple[_Rows, Array]) -> tuple[_Rows, Array]:
            code, current, proposal = update.prepare_proposal(take_entry(inputs, index))
            partial_change = carry[0] - update.evaluate_tree(code, current)
            sums = update.sum_cells(code, update.compute_statistic(partial_change))
            decisions = put_entry(
                carry[1], index, stack_scalars(update.evaluate_proposal(proposal, sums))
            )
            # Reading from the buffer stops XLA from recomputing the decision for every row.
            return partial_change + update.evaluate_tree(
                code, take_entry(decisions, index)
            ), decisions

        shape = jax.eval_shape(jax.vmap(update.prepare_proposal), inputs)[1]
        return lax.fori_loop(0, len(shape), update_tree, (change, jnp.zeros_like(shape)))

    def reroute_rows(
        self,
        reroute: Callable[[Any, UInt[Array, " rows"]], UInt[Array, " rows"]],
        moves: Any,
        leaf_of_row: _Leaves,
        accepted: Bool[Array, " trees"],
    ) -> _Leaves:
        accepted_indices = jnp.flatnonzero(accepted, size=accepted.size)

        def reroute_tree(position: Int[Array, ""], leaf_of_row: _Leaves) -> _Leaves:
            index = take_entry(accepted_indices, position)
            return put_entry(leaf_of_row, index, reroute(*take_entry((moves, leaf_of_row), index)))

        return lax.fori_loop(0, accepted.sum(), reroute_tree, leaf_of_row)

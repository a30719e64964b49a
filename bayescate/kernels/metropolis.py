"""Metropolis-Hastings: the exact update of a forest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt, UInt8

from bayescate.backend import get_backend
from bayescate.backend.arrays import select_pytree, sum_terms
from bayescate.backend.tree_loop import AbstractTreeUpdate
from bayescate.kernels.base import Data, Info, State
from bayescate.kernels.forest import AbstractForestKernel, Forest, MeanForest
from bayescate.trees.admissibility import AbstractAdmissibility
from bayescate.trees.moves import Move, propose_move
from bayescate.trees.stream import Stream
from bayescate.trees.tree import Tree

# The bits of a row's cell code: its current leaf, and its leaf under the proposed rule.
_BITS = _LEFT, _NEW_LEFT, _RIGHT, _NEW_RIGHT = [np.uint8(1 << bit) for bit in range(4)]
_Rows = Float[Array, " rows"]
_CellCode = UInt8[Array, " rows"]
_Decision = Float[Array, " outputs"]


class _AcceptanceVariates(NamedTuple):
    """The log likelihood ratio that a move must exceed, and its leaves' random variates."""

    threshold: Float[Array, ""]
    noise: Any


class _Proposal(NamedTuple):
    """The inputs of a move's evaluation that do not depend on other trees' updates.

    Attributes
    ----------
    threshold
        As in `_AcceptanceVariates`, but infinite if the move is inadmissible.
    noise
        The leaves' random variates, for each bit of the cell code and then for their parent.
    fixed_sums
        By bit of the cell code, the sums of the statistics that do not depend on the residual.
    """

    is_birth: Bool[Array, ""]
    is_death: Bool[Array, ""]
    threshold: Float[Array, ""]
    noise: Float[Array, "basis 5"]
    fixed_sums: Float[Array, "statistics 4"]


class MetropolisHastings(AbstractForestKernel):
    """Propose a birth, a death or a change in each tree in turn (Chipman et al., 2010).

    The target is the posterior given that every tree is admissible and fits in its pool. A move is
    evaluated with its one or two leaves integrated out, and then redraws only those, so its cost
    does not depend on the size of the tree. Moves never pass through a leaf that `rule` requires to
    split, so they cannot make or undo forced splits.

    Attributes
    ----------
    equal_precision
        Whether to assume, without checking, that all rows in the mask have the same precision and
        that no kernel scales the forest. Counts then replace sums of precisions, which saves a
        quarter of the time.
    """

    equal_precision: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        if self.equal_precision and (self.basis is not None or self.kind is not MeanForest):
            raise ValueError("equal_precision=True requires kind=MeanForest and basis=None.")
        if self.prior.subset_size is not None or self.prior.equal_candidates:
            raise ValueError("prior.subset_size and prior.equal_candidates require GrowFromRoot.")

    def step(self, key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Info]:
        forest: Forest = state.terms[self.name]
        prior = replace(self.prior, feature_weight=forest.feature_weight)

        def draw_move(index: Int[Array, ""], tree: Tree) -> tuple[Move, _AcceptanceVariates]:
            stream = Stream.from_key(key).fork(index)
            move = propose_move(
                stream.fork(0), tree, data.features, forest.bin_ranges, prior, self.rule
            )
            threshold = jnp.log(stream.fork(1).draw_uniform(())) - move.log_ratio
            return move, _AcceptanceVariates(threshold, forest.leaf.draw_noise(stream.fork(2), 5))

        def reroute_rows(move: Move, leaf_of_row: UInt[Array, " rows"]) -> UInt[Array, " rows"]:
            return move.reroute_rows(leaf_of_row, data.features)

        moves, variates = jax.vmap(draw_move)(jnp.arange(self.num_trees), forest.trees)
        change, decisions = self._evaluate_moves(moves, variates, state, data)
        accepted = decisions[:, 0] > 0
        tree_loop = get_backend().tree_loop
        forest = replace(
            forest,
            trees=jax.vmap(Move.apply_to_tree)(
                moves, forest.trees, accepted, decisions[:, 1:].reshape(moves.value.shape)
            ),
            leaf_of_row=tree_loop.reroute_rows(reroute_rows, moves, forest.leaf_of_row, accepted),
        )
        state = forest.shift_fit(self.name, state, change)
        return state, self._summarize_tree_sizes(state) | {
            "capped_trees": jnp.sum(forest.trees.num_leaves == self.max_leaves),
            "acceptance": accepted.mean(),
        }

    def _evaluate_moves(
        self, moves: Move, variates: _AcceptanceVariates, state: State, data: Data
    ) -> tuple[_Rows, Float[Array, "trees outputs"]]:
        """Accept or reject each tree's move in turn. Return the change in the forest's fit too."""
        forest: Forest = state.terms[self.name]
        update = _TreeUpdate(
            self.rule, self.equal_precision, forest, state, data, data.get_basis(self.basis)
        )
        # With this origin, the change equals the row statistic, which saves a pass over the rows.
        origin = -state.residual if self.equal_precision else jnp.zeros_like(forest.fitted)
        inputs = moves, variates, forest.leaf_of_row
        change, decisions = get_backend().tree_loop.scan_trees(update, origin, inputs)
        return change - origin, decisions


@dataclass
class _TreeUpdate(AbstractTreeUpdate):
    """A decision is 1 if the move was accepted, then the left and right leaves' coefficients."""

    rule: AbstractAdmissibility
    equal_precision: bool
    forest: Forest
    state: State
    data: Data
    basis: Float[Array, " basis #rows"]

    def __post_init__(self) -> None:
        # Computed here, so that they are outside the loop over trees.
        mask, row_masks = self.data.mask, self.rule.get_counted_rows(self.data.features)
        self.count_masks = [mask, *(mask & rows for rows in row_masks)]
        self.common_precision = self.state.precision.max()
        terms = self.forest.compute_row_terms(self.state, self.data)
        self.initial_statistic, self.weight = lax.optimization_barrier(terms)
        self.fixed_statistics = self.forest.expand_statistic(
            self.initial_statistic, self.weight, self.basis
        )[1]

    @property
    def is_linear(self) -> bool:
        return self.forest.is_linear

    def prepare_proposal(
        self, inputs: tuple[Move, _AcceptanceVariates, UInt[Array, " rows"]]
    ) -> tuple[_CellCode, _Decision, _Proposal]:
        move, (threshold, noise), leaf_of_row = inputs
        left, right, new_left, new_right = move.get_leaf_masks(leaf_of_row, self.data.features)
        code = left * _LEFT | right * _RIGHT | new_left * _NEW_LEFT | new_right * _NEW_RIGHT
        # The barrier stops XLA from recomputing `code` for each of its uses.
        code = lax.optimization_barrier(code)
        if self.equal_precision:
            counts = _sum_by_bit(code, _BITS, self.count_masks)
            counts, fixed_sums = counts[:, 1::2], self.common_precision * counts[:1]
        else:
            counts = _sum_by_bit(code, _BITS[1::2], self.count_masks)
            fixed_sums = _sum_by_bit(code, _BITS, self.fixed_statistics)
        parent = fixed_sums[:, :1] + fixed_sums[:, 2:3]
        noise = self.forest.leaf.condition_noise(noise, jnp.hstack([fixed_sums, parent]))
        threshold = jnp.where(self._is_admissible(move, counts), threshold, jnp.inf)
        current = jnp.pad(move.value.ravel(), (1, 0))
        return code, current, _Proposal(move.is_birth, move.is_death, threshold, noise, fixed_sums)

    def evaluate_tree(self, code: _CellCode, decision: _Decision) -> _Rows:
        is_left = code & jnp.where(decision[0] > 0, _NEW_LEFT, _LEFT) != 0
        pairs = zip(decision[1:].reshape(2, -1).T, self.basis, strict=True)
        values = sum_terms(
            jnp.where(is_left, left, right) * column for (left, right), column in pairs
        )
        return jnp.where(code != 0, values, 0)

    def compute_statistic(self, change: _Rows, start: _Rows | None = None) -> _Rows:
        if self.equal_precision:
            return change if start is None else start + change
        return self.forest.shift_statistic(
            self.initial_statistic if start is None else start, self.weight, change
        )

    def sum_cells(self, code: _CellCode, statistic: _Rows) -> Float[Array, "statistics 4"]:
        if self.equal_precision:
            masked_code = jnp.where(self.data.mask, code, 0)
            return -self.common_precision * _sum_by_bit(masked_code, _BITS, [statistic])
        columns, _ = self.forest.expand_statistic(statistic, self.weight, self.basis)
        return _sum_by_bit(code, _BITS, columns)

    def evaluate_proposal(
        self, proposal: _Proposal, sums: Float[Array, "statistics 4"]
    ) -> list[Float[Array, ""]]:
        leaf, (is_birth, is_death, threshold, noise, fixed_sums) = self.forest.leaf, proposal
        share_value = get_backend().reductions.share_value
        sums, fixed_sums, noise = share_value((sums, fixed_sums, noise))
        # Use scalars: slices of small arrays would make XLA split this into several GPU kernels.
        cells: list[Any] = [[row[bit] for row in (*sums, *fixed_sums)] for bit in range(4)]
        # No sum uses subtraction, which would cancel badly for a small leaf beside precise rows.
        cells.append([left + right for left, right in zip(cells[0], cells[2], strict=True)])
        current_gain, proposed_gain = (
            leaf.compute_gain(cells[bit], cells[bit + 2], cells[4]) for bit in range(2)
        )
        accepted = share_value(
            jnp.where(is_death, 0, proposed_gain) - jnp.where(is_birth, 0, current_gain) > threshold
        )

        nodes: list[Any] = [
            (cell, [row[index] for row in noise]) for index, cell in enumerate(cells)
        ]
        children = select_pytree(accepted, nodes[1:4:2], nodes[0:4:2])
        is_merged = jnp.where(accepted, is_death, is_birth)
        left, right = (
            leaf.draw_coefficients(*select_pytree(is_merged, nodes[4], child)) for child in children
        )
        return [accepted.astype(jnp.float32), *left, *right]

    def _is_admissible(self, move: Move, counts: Float[Array, "counts 2"]) -> Bool[Array, ""]:
        """Check the rule on the tree that `move` makes, given the proposed leaves' counts."""
        left, right, parent = counts[:, 0], counts[:, 1], counts[:, 0] + counts[:, 1]
        flag, left_flag, right_flag = move.flags
        is_split_admissible = jnp.bool(True)
        for child_flag, child in ((left_flag, left), (right_flag, right)):
            is_split_admissible &= self.rule.allows_child(child_flag, child, parent)
            is_split_admissible &= self.rule.allows_leaf(child_flag, child)
        return jnp.where(move.is_death, self.rule.allows_leaf(flag, parent), is_split_admissible)


def _sum_by_bit(
    code: _CellCode, bits: Sequence[np.uint8], columns: Sequence[Array]
) -> Float[Array, "columns bits"]:
    return jnp.stack(get_backend().reductions.sum_by_bit(code, bits, columns))

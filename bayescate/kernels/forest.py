"""A sum of trees as a model term, and the base class of the kernels that update one."""

import abc
from dataclasses import replace
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt

from bayescate.backend.arrays import allocate_zeros
from bayescate.kernels.base import AbstractKernel, AbstractTerm, Data, Info, State
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.admissibility import AbstractAdmissibility
from bayescate.trees.choice import SplitPrior
from bayescate.trees.leaves import AbstractLeaf, GaussianLeaf
from bayescate.trees.log_variance import LogVarianceLeaf
from bayescate.trees.rules import BinRange
from bayescate.trees.tree import Tree

_Rows = Float[Array, " rows"]


@store_as("forest_draws")
class ForestDraw(NamedTuple):
    """The stored draw of a forest."""

    trees: Tree
    leaf_variance: Float[Array, "*draws basis"]


class Forest(AbstractTerm):
    """A forest's state. Its subclass determines how it enters the likelihood.

    Attributes
    ----------
    feature_weight
        The prior's current weights, zero for a feature with no valid cut.
    fitted
        The sum over trees of leaf coefficients times the basis.
    multiplier
        One, unless another kernel scales the forest.
    """

    trees: Tree
    leaf_of_row: UInt[Array, "trees rows"]
    leaf_variance: Float[Array, " basis"]
    feature_weight: Float[Array, " features"]
    bin_ranges: BinRange
    fitted: _Rows
    multiplier: _Rows

    is_linear: ClassVar[bool] = False
    """Whether `shift_statistic` is linear in its `change`."""

    def get_draw(self) -> ForestDraw:
        return ForestDraw(self.trees, self.leaf_variance)

    @property
    @abc.abstractmethod
    def leaf(self) -> AbstractLeaf:
        """The leaf model."""

    @abc.abstractmethod
    def compute_row_terms(self, state: State, data: Data) -> tuple[_Rows, _Rows]:
        """Compute the one row statistic that depends on `fitted`, and a weight that does not."""

    @abc.abstractmethod
    def shift_statistic(self, statistic: _Rows, weight: _Rows, change: _Rows) -> _Rows:
        """Return the value of `statistic` after adding `change` to `fitted`."""

    @abc.abstractmethod
    def expand_statistic(
        self, statistic: _Rows, weight: _Rows, basis: Float[Array, " basis #rows"]
    ) -> tuple[list[_Rows], list[_Rows]]:
        """Return the leaves' row statistics: those that depend on `statistic`, then the rest."""

    @abc.abstractmethod
    def shift_fit(self, name: str, state: State, change: _Rows) -> State:
        """Add `change` to `fitted`, and store this forest in `state` as the term `name`."""


class MeanForest(Forest):
    """Adds ``multiplier * fitted`` to each row's mean."""

    is_linear = True

    @property
    def leaf(self) -> GaussianLeaf:
        return GaussianLeaf(self.leaf_variance)

    def compute_row_terms(self, state: State, data: Data) -> tuple[_Rows, _Rows]:
        scaled_precision = state.precision * self.multiplier
        return scaled_precision * state.residual, scaled_precision * self.multiplier

    def shift_statistic(self, statistic: _Rows, weight: _Rows, change: _Rows) -> _Rows:
        return statistic - weight * change

    def expand_statistic(
        self, statistic: _Rows, weight: _Rows, basis: Float[Array, " basis #rows"]
    ) -> tuple[list[_Rows], list[_Rows]]:
        columns = GaussianLeaf.compute_row_statistics(statistic, weight, basis)
        return columns[: len(basis)], columns[len(basis) :]

    def shift_fit(self, name: str, state: State, change: _Rows) -> State:
        forest = replace(self, fitted=self.fitted + change)
        return state.replace_term(name, forest, residual=state.residual - self.multiplier * change)


class VarianceForest(Forest):
    """Multiplies each row's noise variance by ``exp(fitted)``. It has no basis or multiplier."""

    @property
    def leaf(self) -> LogVarianceLeaf:
        return LogVarianceLeaf(self.leaf_variance)

    def compute_row_terms(self, state: State, data: Data) -> tuple[_Rows, _Rows]:
        squares = state.residual**2 + data.resolution**2
        return state.precision * squares, (state.precision > 0).astype(jnp.float32)

    def shift_statistic(self, statistic: _Rows, weight: _Rows, change: _Rows) -> _Rows:
        return statistic * jnp.exp(-change)

    def expand_statistic(
        self, statistic: _Rows, weight: _Rows, basis: Float[Array, " basis #rows"]
    ) -> tuple[list[_Rows], list[_Rows]]:
        return [statistic], [weight]

    def shift_fit(self, name: str, state: State, change: _Rows) -> State:
        forest = replace(self, fitted=self.fitted + change)
        return state.replace_term(name, forest, precision=state.precision * jnp.exp(-change))


class AbstractForestKernel(AbstractKernel):
    """Updates a forest. Kernels with the same settings can update the same forest.

    Attributes
    ----------
    name
        The forest's term in the state.
    leaf_variance
        Prior variance of each leaf coefficient, until a `LeafVariance` kernel changes it.
    basis
        The name of a (basis, rows) array in `data.columns`, or None for constant leaves.
    kind
        `MeanForest` or `VarianceForest`.
    """

    name: str = eqx.field(static=True)
    num_trees: int = eqx.field(static=True)
    max_leaves: int = eqx.field(static=True)
    prior: SplitPrior
    rule: AbstractAdmissibility
    leaf_variance: Float[ArrayLike, "#basis"]
    basis: str | None = eqx.field(static=True, default=None)
    kind: type[Forest] = eqx.field(static=True, default=MeanForest)

    def __check_init__(self) -> None:
        if self.kind is VarianceForest and self.basis is not None:
            raise ValueError(f"kind=VarianceForest requires basis=None, not {self.basis!r}.")

    def extend(self, key: PRNGKeyArray, state: State, data: Data) -> State:
        stump = self._create_stump(data)
        bin_ranges = BinRange.from_features(data.features, data.mask)
        weight = jnp.where(bin_ranges.can_split(data.features), self.prior.feature_weight, 0)
        forest = self.kind(
            trees=allocate_zeros(stump, self.num_trees),
            leaf_of_row=jnp.zeros((self.num_trees, data.features.num_rows), stump.left_child.dtype),
            leaf_variance=jnp.full(stump.value.shape[-1], self.leaf_variance, jnp.float32),
            feature_weight=weight.astype(jnp.float32),
            bin_ranges=bin_ranges,
            fitted=jnp.zeros_like(state.residual),
            multiplier=jnp.ones_like(state.residual),
        )
        return state.replace_term(self.name, forest)

    def _create_stump(self, data: Data) -> Tree:
        return Tree.create_stump(data.features, self.max_leaves, len(data.get_basis(self.basis)))

    def _summarize_tree_sizes(self, state: State) -> Info:
        leaf_counts = state.terms[self.name].trees.num_leaves
        return {"leaves": leaf_counts.sum(), "largest_tree": leaf_counts.max()}

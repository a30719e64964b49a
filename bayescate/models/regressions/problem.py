"""The problem of an estimator whose stages are regressions."""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayescate.errors import InputError
from bayescate.learners.precision import is_traced
from bayescate.models.padding import find_common_features, group_features, widen_features
from bayescate.models.problem import AbstractProblem
from bayescate.models.regressions.base import AbstractRegressor, FoldSplit, Target
from bayescate.models.regressions.built_in import LearnerRegressor
from bayescate.trees import Features

_MIN_TARGETS = 3


class AbstractRegressionProblem(AbstractProblem):
    """A problem whose logic is one function of either NumPy or JAX arrays.

    Given JAX arrays, it is traced whole. Given NumPy arrays, only its regressions are compiled,
    so they share programs with other estimators and run in threads. Zeros must be valid padding
    for each of its arrays.
    """

    @abc.abstractmethod
    def compute_output(self) -> Any:
        """Run every stage, in the array namespace of this problem's arrays."""

    def run(self) -> Any:
        if self.is_batchable:
            return jax.tree.map(jnp.asarray, self).compute_output()
        if is_traced(self):
            raise InputError(
                "This problem has a model that runs on the host, such as a scikit-learn estimator, "
                "so it cannot be traced by jit or vmap. Use prepared.fit() or models.fit_all."
            )
        return self.compute_output()

    def run_single(self, progress: bool) -> Any:
        return self.compute_output()

    @property
    def needs_float64(self) -> bool:
        return any(regressor.needs_float64 for regressor in self._list_nodes(AbstractRegressor))

    @property
    def is_batchable(self) -> bool:
        return all(regressor.is_traceable for regressor in self._list_nodes(AbstractRegressor))

    def estimate_bytes(self) -> int:
        splits, regressors = self._list_nodes(FoldSplit), self._list_nodes(AbstractRegressor)
        if not splits or not regressors:
            return super().estimate_bytes()
        target_bytes = max(each.estimate_bytes(splits[0].num_folds) for each in regressors)
        # A last stage's targets are made during the run, and are about as many as the first's.
        num_targets = max(len(self._list_nodes(Target)), _MIN_TARGETS)
        return max(super().estimate_bytes(), num_targets * target_bytes)

    @classmethod
    def pad_to_common_shape(cls, problems: Sequence[Self]) -> list[Self]:
        flattened = [jax.tree.flatten(problem, is_leaf=_is_features) for problem in problems]
        padded = list(problems)
        for indices in _group_problems(flattened):
            columns = zip(*(flattened[index][0] for index in indices), strict=True)
            rows = zip(*map(_pad_leaves, columns), strict=True)
            for index, leaves in zip(indices, rows, strict=True):
                original, structure = flattened[index]
                if any(old is not new for old, new in zip(original, leaves, strict=True)):
                    problem = jax.tree.unflatten(structure, leaves)
                    padded[index] = _map_learners(_restore_loadings, problem)
        return padded

    def replace_models_with_fitted_values(self) -> Self:
        """Make the learners output their predictions for the training rows, and no trees."""
        return _map_learners(partial(replace, returns_fitted_values=True), self)

    def _list_nodes(self, kind: type) -> list[Any]:
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, kind))
        return [node for node in nodes if isinstance(node, kind)]


def _is_features(node: object) -> bool:
    return isinstance(node, Features)


def _group_problems(flattened: Sequence[tuple[list[Any], Any]]) -> Iterator[list[int]]:
    """Group the indices of problems that differ only in ways that padding removes cheaply."""
    groups = defaultdict(list)
    for index, (leaves, structure) in enumerate(flattened):
        kinds = [(each.num_features, each.num_ordered) for each in filter(_is_features, leaves)]
        groups[structure, *kinds].append(index)
    for (_, *kinds), indices in groups.items():
        if not kinds:
            yield indices
            continue
        features = [next(filter(_is_features, flattened[index][0])) for index in indices]
        yield from ([indices[member] for member in group] for group in group_features(features))


def _pad_leaves(leaves: Sequence[Any]) -> Sequence[Any]:
    """Give the corresponding leaves of several problems their largest shape."""
    if _is_features(leaves[0]):
        return _pad_features(leaves)
    shapes = set(map(np.shape, leaves))
    if len(shapes) == 1:
        return leaves
    shape = np.max(list(shapes), axis=0)
    return [np.pad(leaf, [(0, extra) for extra in shape - leaf.shape]) for leaf in leaves]


def _pad_features(features: Sequence[Features]) -> Sequence[Features]:
    layouts = {(jax.tree.structure(each), each.bins.shape, each.bins.dtype) for each in features}
    if len(layouts) == 1:
        return features
    template = find_common_features(features)
    return [widen_features(each, template).pad_rows(template.num_rows) for each in features]


def _restore_loadings(regressor: LearnerRegressor) -> LearnerRegressor:
    """Give the padding columns a loading of 1, since penalties are divided by the loadings."""
    return replace(regressor, loadings=np.where(regressor.loadings > 0, regressor.loadings, 1))


def _map_learners[Problem](
    function: Callable[[LearnerRegressor], LearnerRegressor], problem: Problem
) -> Problem:
    def apply(node: Any) -> Any:
        return function(node) if isinstance(node, LearnerRegressor) else node

    return jax.tree.map(apply, problem, is_leaf=lambda node: isinstance(node, AbstractRegressor))

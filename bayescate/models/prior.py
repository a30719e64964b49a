"""A forest's settings, and the kernels that they make."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool

from bayescate.data.schema import Schema
from bayescate.errors import InputError, check_count, check_flag, check_number
from bayescate.kernels import (
    AbstractKernel,
    Forest,
    GrowFromRoot,
    LeafVariance,
    MeanForest,
    MetropolisHastings,
    SparseSplits,
)
from bayescate.results.inputs import Inputs
from bayescate.runtime import strategy
from bayescate.trees import AbstractAdmissibility, MinimumSize, SplitPrior
from bayescate.trees.choice import UNLIMITED_DEPTH

_LEAF_VARIANCE_DOF = np.float32(3)

Stage = Literal["warm", "gfr", "mcmc"]
"""What a kernel is for: a warm start, or the main run of either sampler."""


@dataclass(frozen=True, kw_only=True)
class ForestPrior:
    """The prior of one forest. A field left unset takes the model's default.

    Attributes
    ----------
    num_trees
        The number of trees summed.
    alpha, beta
        A node at depth d splits with prior probability ``alpha * (1 + d) ** -beta``.
    min_leaf
        The minimum number of rows in a leaf.
    variance
        The whole forest's prior variance, as a fraction of the outcome's. The leaf variance starts
        at this over `num_trees`, and is then sampled.
    max_depth
        The depth at which nodes no longer split; the root's is 0.
    max_leaves
        Each tree's leaf capacity. The default grows with the rows; a fit warns if it is reached.
    feature_weights
        Relative prior split probabilities, by covariate name. The default is 1; 0 excludes.
    sparse
        Learn the split probabilities from the data, under a Dirichlet prior (Linero, 2018).
    features_per_node
        In grow-from-root after the warm-up, each node considers only this many features,
        favouring those that the other trees use. By default it considers all.
    """

    num_trees: int | None = None
    alpha: float | None = None
    beta: float | None = None
    min_leaf: int | None = None
    variance: float | None = None
    max_depth: int | None = None
    max_leaves: int | None = None
    feature_weights: Mapping[Hashable, float] | None = None
    sparse: bool | None = None
    features_per_node: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._get_overrides().items():
            _CHECKS[name](name, value)

    def _get_overrides(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def _check_weights(name: str, weights: object) -> None:
    if not isinstance(weights, Mapping):
        raise InputError(f"{name} must be a dict from covariate names to weights.")
    for covariate, weight in weights.items():
        check_number(f"{name}[{covariate!r}]", weight, 0, 1e30, closed=True)


_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "num_trees": lambda name, value: check_count(name, value, 1),
    "alpha": lambda name, value: check_number(name, value, 0, 1),
    "beta": lambda name, value: check_number(name, value, 0, 10, closed=True),
    "min_leaf": lambda name, value: check_count(name, value, 1),
    "variance": lambda name, value: check_number(name, value, 1e-12, 1e12, closed=True),
    "max_depth": lambda name, value: check_count(name, value, 0),
    "max_leaves": lambda name, value: check_count(name, value, 1, 32_768),
    "feature_weights": _check_weights,
    "sparse": check_flag,
    "features_per_node": lambda name, value: check_count(name, value, 1),
}


def validate_prior(overrides: ForestPrior | None) -> ForestPrior:
    """Return a caller's settings, validated. None leaves every field unset."""
    if not isinstance(overrides, ForestPrior | None):
        raise InputError(
            f"A forest's settings must be a ForestPrior, not a {type(overrides).__name__}."
        )
    return overrides or ForestPrior()


def merge_priors(overrides: ForestPrior | None, default: ForestPrior) -> ForestPrior:
    return replace(default, **validate_prior(overrides)._get_overrides())


def excludes_covariates(prior: ForestPrior | None) -> bool:
    """Whether a caller's settings exclude some covariate from a forest."""
    prior = validate_prior(prior)
    return _cannot_split(prior) or 0 in (prior.feature_weights or {}).values()


def find_usable_covariates(
    prior: ForestPrior | None, schema: Schema
) -> Bool[np.ndarray, " covariates"]:
    """Return whether a forest may split on each covariate, in the order of `schema`."""
    prior = validate_prior(prior)
    weights = schema.arrange_feature_weights(prior.feature_weights or {}, leading=0)
    return (weights[len(schema.leading_widths) :] > 0) & (not _cannot_split(prior))


def _cannot_split(prior: ForestPrior) -> bool:
    return prior.max_depth == 0 or prior.max_leaves == 1


def build_forest_kernels(
    name: str,
    overrides: ForestPrior | None,
    default: ForestPrior,
    inputs: Inputs,
    stage: Stage,
    *,
    leading_weight: float | Sequence[float] = 1,
    rule: Callable[[np.int32], AbstractAdmissibility] = MinimumSize,
    published_stopping: bool = False,
    after_tree: AbstractKernel | None = None,
    basis: str | None = None,
    kind: type[Forest] = MeanForest,
    equal_precision: bool = False,
) -> dict[str, AbstractKernel]:
    """Named kernels that update a forest and its prior.

    Parameters
    ----------
    leading_weight
        The prior weights of the model's own features; 0 excludes one from this forest.
    rule
        Makes the admissibility rule from the smallest leaf size.
    published_stopping
        Weight all cuts alike and multiply the weight of stopping by the number of rows.
    equal_precision
        As in `MetropolisHastings`.
    """
    prior: Any = merge_priors(overrides, default)
    num_rows, is_exact = inputs.features.num_rows, inputs.run.sampler != "gfr"
    if is_exact and prior.features_per_node:
        raise InputError("features_per_node needs sampler='gfr'. With MCMC, use sparse=True.")
    split_prior = SplitPrior(
        alpha=np.float32(prior.alpha),
        beta=np.float32(prior.beta),
        feature_weight=inputs.schema.arrange_feature_weights(
            prior.feature_weights or {}, leading_weight
        ),
        max_depth=np.int32(UNLIMITED_DEPTH if prior.max_depth is None else prior.max_depth),
        stop_penalty=np.float32(np.log(num_rows) if published_stopping else 0),
        subset_size=prior.features_per_node and np.int32(prior.features_per_node),
        equal_candidates=published_stopping,
    )
    num_trees, leaf_variance = int(prior.num_trees), np.float32(prior.variance / prior.num_trees)
    capacity = strategy.get_default_max_leaves(num_rows)
    capacity = strategy.get_mcmc_max_leaves(num_rows, num_trees) if is_exact else capacity
    shared: Any = name, num_trees, int(prior.max_leaves or capacity), split_prior
    shared += rule(np.int32(prior.min_leaf)), leaf_variance, basis, kind
    regrowth: Any = {"after_tree": after_tree, "subsets_from": np.int32(inputs.run.schedule.warmup)}
    exact: Any = {"equal_precision": equal_precision}
    update, specific = (MetropolisHastings, exact) if stage == "mcmc" else (GrowFromRoot, regrowth)
    kernels: dict[str, AbstractKernel] = {
        name: update(*shared, **specific),
        f"{name}_variance": LeafVariance(name, _LEAF_VARIANCE_DOF, leaf_variance / 2),
    }
    # A warm start must consider every feature: MCMC is slow to recover one whose weight is near 0.
    if prior.sparse and stage != "warm":
        kernels[f"{name}_sparsity"] = SparseSplits(f"{name}_sparsity", name)
    return kernels

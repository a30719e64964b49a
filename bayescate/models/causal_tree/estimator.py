"""One honest tree of subgroups with different effects."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from bayescate.data.sampling import draw_folds
from bayescate.data.table import Names, Role, Table
from bayescate.errors import check_count, check_flag
from bayescate.learners.causal_tree import grow_causal_tree
from bayescate.learners.scores import AnyArray, get_array_namespace
from bayescate.models.causal_tree.fit import CausalTreeFit
from bayescate.models.doubly_robust.aipw import aipw, prepare_scores
from bayescate.models.doubly_robust.cross_fitting import CrossFitting
from bayescate.models.doubly_robust.nuisance_stage import (
    NuisanceOutput,
    NuisanceStage,
)
from bayescate.models.doubly_robust.nuisances import Nuisances
from bayescate.models.estimator import Prepared, estimator, inherit_parameters
from bayescate.models.problem import to_key
from bayescate.models.regressions import AbstractRegressionProblem, Model
from bayescate.results.partition import Branch, Partition, RowIndices, remove_small_leaves
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.programs import CompiledFunction
from bayescate.trees import Features, Tree
from bayescate.trees.choice import UNLIMITED_DEPTH

_PRUNING_FOLDS = 10
_MIN_ESTIMATION_ROWS = 10


class CausalTreeOutput(NamedTuple):
    nuisances: NuisanceOutput
    tree: Tree


class CausalTreeProblem(AbstractRegressionProblem):
    """The nuisance functions, and a pruned tree of the scores in half of the rows.

    Attributes
    ----------
    is_splitting
        Whether each row is in the half that chooses the splits.
    fold
        The folds of the pruning.
    size_ratio
        The number of splitting rows divided by the number of estimation rows.
    """

    nuisances: NuisanceStage
    features: Features
    is_splitting: Bool[AnyArray, " rows"]
    fold: Int[AnyArray, " rows"]
    seed: UInt32[AnyArray, " 2"]
    size_ratio: Float[AnyArray, ""]
    min_leaf: Int[AnyArray, ""]
    max_depth: Int[AnyArray, ""]
    prune: Bool[AnyArray, ""]

    def compute_output(self) -> CausalTreeOutput:
        nuisances, mask = self.nuisances.run(), self.is_splitting
        score = self.nuisances.make_observed(nuisances).effect().numerator
        xp = get_array_namespace(mask)
        score = xp.where(mask, score - score.mean(where=mask), 0)
        standard_deviation = score.std(where=mask)
        pruned = (CompiledFunction(grow_causal_tree) if xp is np else grow_causal_tree)(
            to_key(self.seed),
            self.features,
            score / xp.where(standard_deviation > 0, standard_deviation, 1),
            mask * self.nuisances.weight,
            self.fold,
            self.size_ratio,
            self.min_leaf,
            self.max_depth,
            self.prune,
            num_folds=_PRUNING_FOLDS,
        )
        return CausalTreeOutput(nuisances, pruned.tree)


@estimator
@inherit_parameters(aipw)
def causal_tree(
    data: Table,
    outcome: Role,
    treatment: Role,
    *,
    covariates: Names | None = None,
    moderators: Names | None = None,
    min_leaf: int = 20,
    max_depth: int | None = None,
    prune: bool = True,
    expected_outcome: Role | float | None = None,
    categorical: Names | None = None,
    treated: Hashable | None = None,
    control: Hashable | None = None,
    propensity: Role | float | None = None,
    arm_outcomes: Mapping[object, Role] | None = None,
    propensity_model: Model | None = None,
    outcome_model: Model | None = None,
    folds: int | Role | None = None,
    repeats: int = 1,
    nuisances: Nuisances | None = None,
    clip: float | None = None,
    cluster: Role | None = None,
    weights: Role | None = None,
    missing: str = "error",
    seed: int = 0,
) -> Prepared[CausalTreeFit]:
    """Fit an honest causal tree: find subgroups on half of the rows, and estimate on the rest.

    The tree splits doubly robust scores, so it adjusts for confounding. The other parameters are
    those of `aipw`.

    Parameters
    ----------
    moderators : list of column names, optional
        The columns that the tree may split. By default, the covariates. They are also adjusted for.
    min_leaf : int, default 20
        The minimum number of rows of each arm in a leaf, in the splitting half.
    max_depth : int, optional
        The maximum number of splits above a leaf.
    prune : bool, default True
        Whether to prune by cross-validation.
    expected_outcome : float, column name or vector, optional
        Held-out predictions of the outcome, marginal over the arms, in place of `arm_outcomes`.
    control : hashable, optional
        The control level, in place of `treated`.
    propensity : float, column name or vector, optional
        The known propensity score.

    Returns
    -------
    CausalTreeFit
        Its `leaves` gives each subgroup's effect with a confidence interval.

    References
    ----------
    Athey, S. and Imbens, G. (2016). Recursive partitioning for heterogeneous causal effects.
    Proceedings of the National Academy of Sciences 113(27), 7353-7360.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.causal_tree(sample.data, **sample.roles)
    >>> fit.cate(sample.data.head()).estimate.shape
    (5,)
    """
    check_count("min_leaf", min_leaf, 1)
    check_count("max_depth", UNLIMITED_DEPTH if max_depth is None else max_depth, 1)
    check_flag("prune", prune)
    plan = CrossFitting.from_arguments(locals())
    prepared, regressors = prepare_scores(plan, allows_several_arms=False)
    regressors = regressors.rebin_without_outcome()
    rows, generator = prepared.observations, np.random.default_rng([seed, 2])
    fold = draw_folds(generator, 2 * _PRUNING_FOLDS, rows.stratum, rows.design.cluster)
    is_splitting, schema = fold % 2 == 0, replace(regressors.schema, leading_widths=(3,))
    features = schema.encode(regressors.frame, 1 + rows.treatment_values)
    problem = CausalTreeProblem(
        prepared.stage,
        features.pad_rows(strategy.get_padded_rows(len(fold))),
        pad_axis(is_splitting),
        pad_axis(fold // 2),
        generator.integers(2**32, size=2, dtype=np.uint32),
        np.float32(is_splitting.sum() / np.sum(~is_splitting)),
        np.int32(min_leaf),
        np.int32(max_depth or UNLIMITED_DEPTH),
        np.bool_(prune),
    )
    is_estimating, reported = ~is_splitting, rows.get_reported_rows()
    min_rows = min(max(int(min_leaf), 2), _MIN_ESTIMATION_ROWS)

    def is_too_small(indices: RowIndices) -> bool:
        return reported.has_too_few_rows(indices[is_estimating[indices]], min_rows)

    def build_fit(output: CausalTreeOutput) -> CausalTreeFit:
        """Keep the splits whose leaves have enough estimation rows."""
        root, bins = Branch.from_tree(output.tree, schema), np.asarray(features.bins[1:])
        root = remove_small_leaves(root, bins, np.arange(len(fold)), is_too_small)
        partition = Partition.from_root(regressors.frame, schema, root)
        num_leaves = 1 + int(np.count_nonzero(output.tree.left_child))
        fields = prepared.build_fit_fields(output.nuisances)
        return CausalTreeFit(*fields, partition, is_estimating, int(min_leaf), num_leaves)

    return Prepared(problem, build_fit)

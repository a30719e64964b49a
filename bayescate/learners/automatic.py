"""The default regression, which needs no tuning."""

from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
from jaxtyping import PRNGKeyArray

from bayescate.errors import check_count
from bayescate.learners.backfitting import Backfitting
from bayescate.learners.linear import AdaptiveLasso
from bayescate.learners.newton_tree import scale_leaf_values
from bayescate.learners.smoother import choose_centre_count, fit_kernel_correction
from bayescate.learners.task import AbstractLearner, FittedRegression, Task
from bayescate.trees import Stream

# Centres are sampled from the rows, and the smallest padded data set has this many.
_MAX_CENTRE_COUNT = 128


class Automatic(AbstractLearner):
    """A lasso with a kernel correction, and a sum of trees, blended by their held-out loss.

    The two are fitted independently: a smooth fit oscillates at a discontinuity, and trees are slow
    to correct that.

    Attributes
    ----------
    centre_count
        The number of centres in the kernel correction. The default depends on the number of rows.
    """

    lasso: AdaptiveLasso = eqx.field(default_factory=AdaptiveLasso)
    trees: Backfitting = eqx.field(default_factory=Backfitting)
    centre_count: int | None = eqx.field(static=True, default=None)

    needs_float64: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if self.centre_count is not None:
            check_count("centre_count", self.centre_count, 1, _MAX_CENTRE_COUNT)

    def resolve_defaults(self, row_count: int) -> Self:
        return replace(self, centre_count=self._get_centre_count(row_count))

    def _get_centre_count(self, row_count: int) -> int:
        return self.centre_count or choose_centre_count(row_count)

    def _fit(self, key: PRNGKeyArray, task: Task) -> FittedRegression:
        stream, constant = Stream.from_key(key), task.fit_intercepts()[1:]
        linear_predictor, intercept, slopes = (part[1:] for part in self.lasso.fit_folds(task)[:3])
        centre_count = self._get_centre_count(len(task.weight))
        smoothers, smooth_prediction = fit_kernel_correction(
            stream.fork(0), task, linear_predictor, intercept, slopes, centre_count
        )
        tree_prediction, trees, tree_weight = self.trees(
            stream.fork(1), task, constant, smooth_prediction
        )
        coefficients = smoothers.coefficients * (1 - tree_weight) / task.num_folds
        return FittedRegression(
            smooth_prediction + tree_weight * (tree_prediction - smooth_prediction),
            tree_weight * constant.mean() + (1 - tree_weight) * intercept.mean(),
            (1 - tree_weight) * slopes.mean(axis=0),
            scale_leaf_values(trees, tree_weight),
            smoothers._replace(coefficients=coefficients),
        )

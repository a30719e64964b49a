"""The interface between the estimators and any regression.

Every array here is padded to `strategy.get_padded_rows`, with zero weight in the padding. The
arrays are NumPy's in `run_single` and JAX's in `run`, and the results are of the same kind.
"""

import abc
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Int, UInt32

from bayescate.backend import get_backend
from bayescate.data.regressors import Regressors
from bayescate.learners.scores import AnyArray, RowVector, get_array_namespace
from bayescate.models.regressions.predictors import Predictor
from bayescate.runtime.threads import map_in_threads


class Target(eqx.Module):
    """A response to regress on the covariates.

    Attributes
    ----------
    option
        The name of the option that selects the model, such as "outcome_model".
    weight
        A row with zero weight is predicted, but is not used for training.
    is_binary
        Whether the values are 0 and 1, to be fitted as a probability.
    """

    option: str = eqx.field(static=True)
    values: RowVector
    weight: RowVector
    is_binary: Bool[AnyArray, ""] = np.False_


class FoldSplit(eqx.Module):
    """One partition of the rows into folds, and the seed of the regressions that use it."""

    fold: Int[AnyArray, " rows"]
    cluster: Int[AnyArray, " rows"] | None
    seed: UInt32[AnyArray, " 2"]
    num_folds: int = eqx.field(static=True)


class Request(NamedTuple):
    """One regression to fit, and the fields of `RegressionOutput` that the caller reads."""

    regressor: "AbstractRegressor"
    target: Target
    split: FoldSplit
    returns_held_out: bool = True
    returns_model: bool = False


class RegressionOutput(NamedTuple):
    """The result of a `Request`. A field that was not requested is None.

    Attributes
    ----------
    held_out
        Each row's prediction by a model that was not trained on its fold.
    model
        The fit to all weighted rows, for `Regression.build_predictor`.
    variance
        An estimate of each prediction's squared error, such as its jackknife variance.
    """

    held_out: RowVector
    model: Any
    variance: RowVector | None = None


class AbstractRegressor(eqx.Module):
    """A regression bound to its covariates: the part of a problem that fits targets."""

    is_traceable: ClassVar[bool]
    has_own_threads: ClassVar[bool]

    @property
    def needs_float64(self) -> bool:
        return False

    def estimate_bytes(self, num_folds: int) -> int:
        """Estimate the device memory that fitting one target takes, beyond the inputs."""
        return 0

    @abc.abstractmethod
    def fit_batch(self, requests: Sequence[Request]) -> list[RegressionOutput]:
        """Fit requests that all have this regressor."""


class Regression(abc.ABC):
    """A model that a user can select for a nuisance function or for the effect."""

    description: str
    is_traceable: ClassVar[bool]
    uses_folds: ClassVar[bool] = True

    @property
    def is_classifier(self) -> bool:
        """Whether it can fit only a binary target."""
        return False

    @property
    def is_penalised(self) -> bool:
        """Whether it is known not to overfit many irrelevant columns."""
        return True

    @abc.abstractmethod
    def bind(self, regressors: Regressors) -> AbstractRegressor:
        """Encode the covariates as this model reads them."""

    @abc.abstractmethod
    def build_predictor(self, regressors: Regressors, model: Any, unit: float = 1.0) -> Predictor:
        """Convert `RegressionOutput.model` to a function of a frame.

        A traceable regression multiplies its predictions by `unit`. For others it must be 1.
        """


def fit_regressions(requests: Sequence[Request]) -> list[RegressionOutput]:
    """Fit every request: a thread for each on a CPU, and otherwise a batch for each regressor."""
    values = (request.target.values for request in requests)
    is_concrete = get_array_namespace(np.empty(0), *values) is np
    if is_concrete and not get_backend().scheduling.is_batched:
        is_serial = any(request.regressor.has_own_threads for request in requests)
        batches = (map if is_serial else map_in_threads)(_fit_batch, [[each] for each in requests])
        return list(itertools.chain.from_iterable(batches))
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        groups[id(request.regressor)].append(index)
    outputs: dict[int, RegressionOutput] = {}
    for indices in groups.values():
        outputs |= zip(indices, _fit_batch([requests[index] for index in indices]), strict=True)
    return [outputs[index] for index in range(len(requests))]


def _fit_batch(requests: Sequence[Request]) -> list[RegressionOutput]:
    return requests[0].regressor.fit_batch(requests)

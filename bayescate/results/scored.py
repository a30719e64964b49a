"""What a frequentist fit of unconfounded or instrumented data stores and reports."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from bayescate.data.observations import Observations
from bayescate.results.base import Fit
from bayescate.results.export import export_sampling_distribution
from bayescate.results.query import Query
from bayescate.results.score_inference import AbstractScoreInference
from bayescate.results.summary import Summary
from bayescate.results.training_data import TrainingData


@dataclass(frozen=True, eq=False, repr=False)
class ScoredFit(Fit):
    """The stored rows and the report of a `CausalFit` whose averages come from influence scores.

    Attributes
    ----------
    observations : Observations
        The validated training rows.
    seed : int
        The estimator's seed, which also fixes the critical values of uniform bands.
    """

    observations: Observations
    seed: int

    _title: ClassVar[str]

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self.inference.list_warnings())

    def summary(self) -> Summary:
        name, arms = self.observations.outcome.name, self.inference.arms
        table = self.inference.estimate_ate(Query()).to_frame()
        table.index = pd.Index(["ate"] if arms is None else [f"ate[{arm}]" for arm in arms])
        title = self._title + ("" if name is None else f" of {name}")
        note = "The 95% confidence interval comes from doubly robust scores."
        return Summary(title, self._list_facts(), table, note, self.warnings)

    def to_inference_data(self) -> Any:
        """Export normal draws from the sampling distribution of the average effect, for ArviZ.

        Returns
        -------
        xarray.DataTree
            The draws are ``posterior["ate"]``. Each group's `draws` attribute says that they are
            not a posterior.
        """
        rows, arms = self.observations, self.inference.arms
        outcome = pd.Series(rows.outcome.values, rows.covariates.index)
        value, covariance, *_ = self.inference.estimate_arm_effects(Query())
        return export_sampling_distribution(
            value, covariance, "the estimate", outcome, self.seed, arms
        )

    @property
    @abc.abstractmethod
    def inference(self) -> AbstractScoreInference: ...

    def get_score_inference(self) -> AbstractScoreInference:
        return self.inference

    def get_training_data(self) -> TrainingData:
        return TrainingData.from_observations(self.observations)

    def _list_facts(self) -> dict[str, str]:
        return self.inference.list_facts()

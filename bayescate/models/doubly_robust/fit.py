"""A fit whose scores come from each arm's propensity score and mean outcome."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.data.schema import Schema
from bayescate.errors import check_option, format_values
from bayescate.learners import averages
from bayescate.learners.scores import Observed, Score, confounding_scale
from bayescate.models.doubly_robust.hidden_confounding import compute_bounds
from bayescate.models.doubly_robust.inference import AipwInference
from bayescate.models.doubly_robust.nuisances import Nuisances
from bayescate.results.causal import CausalFit
from bayescate.results.components import AbstractEffectFunction, ConstantEffect
from bayescate.results.effect import Effect
from bayescate.results.plot_data import OverlapData
from bayescate.results.query import Query
from bayescate.results.scored import ScoredFit
from bayescate.results.training_data import TrainingData
from bayescate.runtime.stored_classes import store_as


@store_as("doubly_robust_fit")
@dataclass(frozen=True, eq=False, repr=False)
class DoublyRobustFit(ScoredFit, CausalFit):
    """A fit of `aipw`, and the base of every other frequentist fit of discrete arms.

    Attributes
    ----------
    nuisances : Nuisances
        The cross-fitted propensity scores and mean outcomes.
    clip : float or None
        The minimum propensity score to divide by, if the user set one.
    floor : numpy.ndarray
        That minimum for each arm, whether it was set or is the default.

    References
    ----------
    Chernozhukov et al. (2018). Double/debiased machine learning for treatment and structural
    parameters. Econometrics Journal 21(1).

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.aipw(sample.data, **sample.roles)
    >>> fit.potential_outcomes().estimate.shape, fit.scores().shape
    ((2,), (1000,))
    >>> robustness_value = fit.confounding_bound(0.05, 0.05)["robustness_value"]
    """

    nuisances: Nuisances
    clip: float | None
    floor: Float[np.ndarray, " arms"]

    _title = "Doubly robust (AIPW) fit"

    def potential_outcomes(self, *, level: float = 0.95) -> Effect:
        """Estimate the mean potential outcome of each arm.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of each confidence interval.

        Returns
        -------
        Effect
            Indexed by the treatment's levels. Its `contrast` compares any two.
        """
        rows = self.observations
        scores = [self.observed.compute_pseudo_outcome(arm) for arm in range(len(rows.levels))]
        estimate = self.inference.estimate_arm_means(np.array(scores))
        return Effect.from_estimate(estimate, rows.levels, "Mean potential outcome", level)

    def scores(self, arm: Hashable | None = None) -> pd.Series:
        """Return each row's doubly robust score, or pseudo-outcome.

        Parameters
        ----------
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.

        Returns
        -------
        pandas.Series
            Values whose mean given the covariates is the CATE.
        """
        score = self.inference.compute_score("all", self.inference.get_arm_index(arm))
        return pd.Series(score.numerator, self.observations.covariates.index, name="score")

    def confounding_bound(
        self,
        outcome_share: float = 0.03,
        treatment_share: float = 0.03,
        target: str = "all",
        *,
        correlation: float = 1.0,
        level: float = 0.95,
        arm: Hashable | None = None,
    ) -> pd.Series:
        """Run a sensitivity analysis: bound the average effect under an unmeasured confounder.

        Parameters
        ----------
        outcome_share : float, default 0.03
            The share of the outcome's residual variance that the confounder explains.
        treatment_share : float, default 0.03
            The share of the inverse propensity weights' mean square that it explains.
        target : {"all", "treated", "control"}, default "all"
            The population to average over.
        correlation : float, default 1.0
            The correlation between its contributions to the two; 1 is the worst case.
        level : float, default 0.95
            The coverage of each one-sided confidence limit.
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.

        Returns
        -------
        pandas.Series
            `lower_bound` and `upper_bound`; their one-sided confidence limits, `lower` and `upper`;
            and the equal shares that would bring the bound (`robustness_value`) or its limit
            (`robustness_value_of_limit`) to zero.

        References
        ----------
        Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis (2022). Long story short: omitted
        variable bias in causal machine learning. NBER working paper 30302.
        """
        check_option("target", target, ["all", "treated", "control"])
        arm_index, design = self.inference.get_arm_index(arm), self.observations.design
        target_arm = {"all": None, "treated": arm_index, "control": 0}[target]
        scale, terms = confounding_scale(self.observed, design.weight, arm_index, 0, target_arm)
        single_group, ones = np.zeros(len(terms), int), np.ones(len(terms))
        parts = [
            self.inference.compute_influence(target, arm_index, single_group, 1, "HC1"),
            averages.compute_influence(Score(scale + terms, ones), design, single_group, 1, "HC1"),
        ]
        estimate = averages.combine_estimates(parts, design)
        effect = self.inference.estimate_arm_effects(
            Query(target, arm=self.inference.levels[arm_index])
        )
        # The effect's variance includes its squared nuisance bias.
        estimate.covariance[0, 0] = effect.covariance.item()
        shares = outcome_share, treatment_share
        return compute_bounds(estimate, effect.shape, *shares, correlation, level)

    @property
    def clipped(self) -> pd.Series:
        """For each arm, the number of rows whose propensity score was raised to the floor."""
        counts = self.inference.is_clipped.sum(axis=1)
        return pd.Series(counts, self.observations.levels, name="clipped")

    @property
    def observed(self) -> Observed:
        """The arrays that the scores are computed from, for use with `bayescate.learners`."""
        return self.inference.observed

    @cached_property
    def inference(self) -> AipwInference:
        return AipwInference(self.observations, self.seed, self.nuisances, self.floor)

    @property
    def effect_function(self) -> AbstractEffectFunction:
        reason = "aipw estimates averages, and not CATEs; use gate(), curve() or dr_learner"
        return ConstantEffect(self.inference, self.observations.covariates.index, reason)

    def get_training_data(self) -> TrainingData:
        data, nuisances = super().get_training_data(), self.nuisances
        if nuisances.propensity_source != "given" or "propensity" in data.roles:
            return data
        roles, index = self.observations.values, data.covariates.index
        by_arm = {}
        for level, row in zip(nuisances.levels.tolist(), nuisances.propensity_scores, strict=True):
            value = pd.Series(row, index) if np.ptp(row) else row[0].item()
            by_arm[level] = roles.get(f"propensity[{level!r}]", value)
        _, treated, *others = by_arm.values()
        data.options["propensity"] = by_arm if others else treated
        return data

    def get_overlap_data(self, arm: Hashable | None) -> OverlapData:
        rows, arm_index = self.observations, self.inference.get_arm_index(arm)
        pair = self.nuisances.propensity_scores[[0, arm_index]]
        propensity = pair[1] / pair.sum(axis=0).clip(1e-300)
        return OverlapData(propensity, rows.get_reported_rows(arm_index).arms, rows.treatment.name)

    def _describe_moderators(self, schema: Schema) -> str:
        moderators = {coding.name for coding in schema.covariates}
        names = [name for name in self.observations.covariates if name in moderators]
        is_subset = len(names) < self.observations.covariates.shape[1]
        return f", on {format_values(names, 10)}" if is_subset else ""

"""Cross-fitted predictions of the treatment and the outcome, which methods can share."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayescate.data.observations import Observations
from bayescate.errors import InputError, format_values
from bayescate.runtime.stored_classes import store_as


@store_as("nuisances", propensity_scores="chances")
@dataclass(frozen=True, eq=False, repr=False)
class Nuisances:
    """Cross-fitted nuisance functions. Pass them to another estimator as `nuisances=`.

    Attributes
    ----------
    propensity_scores, means : numpy.ndarray
        By arm, with the control first: each row's unclipped propensity score and mean
        outcome.
    propensity_source, outcome_source : str
        Descriptions of the models.
    fingerprint : str
        A hash of the rows that they belong to.
    covariates : tuple or None
        The covariates adjusted for; None if the propensity score was known.
    mean_errors : numpy.ndarray or None
        The standard errors of `means`, from which the remaining bias is estimated. None if either
        function was known.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.aipw(sample.data, **sample.roles)
    >>> other = bc.r_learner(sample.data, **sample.roles, nuisances=fit.nuisances)
    """

    propensity_scores: Float[np.ndarray, "arms rows"]
    means: Float[np.ndarray, "arms rows"]
    levels: pd.Index
    index: pd.Index
    propensity_source: str
    outcome_source: str
    fingerprint: str
    covariates: tuple[Hashable, ...] | None
    mean_errors: Float[np.ndarray, "arms rows"] | None = None

    @property
    def propensity(self) -> pd.DataFrame:
        """Each row's propensity score for each arm."""
        return pd.DataFrame(self.propensity_scores.T, self.index, self.levels, copy=True)

    @property
    def arm_outcomes(self) -> pd.DataFrame:
        """Each row's mean outcome under each arm."""
        return pd.DataFrame(self.means.T, self.index, self.levels, copy=True)

    @property
    def expected_outcome(self) -> pd.Series:
        """Each row's mean outcome, marginal over the arms."""
        return pd.Series((self.propensity_scores * self.means).sum(axis=0), self.index)

    def check_rows(self, observations: Observations) -> None:
        if self.fingerprint != compute_fingerprint(observations):
            raise InputError(
                "These nuisances belong to another fit's data. To share them, pass the same rows "
                "in the same order, with the same outcome, arms, weights and clusters."
            )
        adjusted = self.covariates or observations.covariates.columns
        if unadjusted := [name for name in observations.covariates if name not in adjusted]:
            raise InputError(
                f"These nuisances do not adjust for {format_values(unadjusted)}. Omit nuisances=, "
                "or fit them with those covariates too."
            )

    def __repr__(self) -> str:
        return (
            f"Nuisances for {len(self.index):,} rows and the arms "
            f"{format_values(self.levels.tolist())}\nPropensity: "
            f"{self.propensity_source}\nOutcome: {self.outcome_source}"
        )


def compute_fingerprint(observations: Observations) -> str:
    digest, design = hashlib.sha256(), observations.design
    cluster = None if observations.has_detected_clusters else design.cluster
    columns = observations.outcome.values, observations.treatment_values, design.weight, cluster
    for values in columns:
        digest.update(b"" if values is None else np.asarray(values, "<f8").tobytes())
    return digest.hexdigest()

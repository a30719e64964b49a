"""The variance adjustment of a `bcf` fit that was saved in formats 1 to 5."""

from dataclasses import dataclass

import numpy as np

from bayescate.models.bcf.propensity_bias import AbstractBiasPrior, Moments
from bayescate.results.terms import Rows, Term
from bayescate.runtime.stored_classes import store_as


@store_as("propensity_bias_prior")
@dataclass(frozen=True)
class TunedBiasPrior(AbstractBiasPrior):
    """The two models' errors have a correlation whose standard deviation is `correlation_sd`."""

    correlation_sd: float
    max_rows: int

    def estimate_bias(
        self, outcome_model: tuple[Term, ...], treatment: Moments, rows: Rows, has_arms: bool
    ) -> float:
        outcome = Moments.from_terms(outcome_model, rows)
        residual_variance = np.mean((rows.contrast - treatment.mean) ** 2 + treatment.variance)
        error_product = np.sqrt(outcome.variance.mean() * treatment.variance.mean())
        return float(self.correlation_sd * error_product / residual_variance)

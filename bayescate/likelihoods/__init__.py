"""The likelihoods of the Bayesian estimators: one module each, and an entry in `LIKELIHOODS`."""

import pandas as pd

from bayescate.data.values import Outcome
from bayescate.errors import check_option
from bayescate.likelihoods.hurdle import HurdleLikelihood
from bayescate.likelihoods.log_normal import LogNormalLikelihood
from bayescate.likelihoods.negative_binomial import NegativeBinomialLikelihood
from bayescate.likelihoods.normal import NormalLikelihood
from bayescate.likelihoods.probit import ProbitLikelihood, is_binary
from bayescate.likelihoods.semiparametric import SemiparametricLikelihood
from bayescate.likelihoods.student_t import StudentTLikelihood
from bayescate.results.likelihood import AbstractLikelihood

LIKELIHOODS: dict[str, type[AbstractLikelihood]] = {
    "normal": NormalLikelihood,
    "probit": ProbitLikelihood,
    "student_t": StudentTLikelihood,
    "semiparametric": SemiparametricLikelihood,
    "log_normal": LogNormalLikelihood,
    "hurdle": HurdleLikelihood,
    "negative_binomial": NegativeBinomialLikelihood,
}
"""By the value of ``likelihood=``."""


def resolve_likelihood(name: str, series: pd.Series) -> tuple[AbstractLikelihood, Outcome]:
    """Return the likelihood that `name` selects, and the outcome as it validates and scales it.

    For "auto" this is the probit or the normal, which `select_likelihood` may later replace.
    """
    check_option("likelihood", name, ["auto", *LIKELIHOODS])
    outcome = Outcome.from_series(series)
    if name == "auto":
        name = "probit" if is_binary(outcome.values) else "normal"
    return LIKELIHOODS[name].from_outcome(outcome)

"""The choice of a likelihood under ``likelihood="auto"``, from a pilot regression's residuals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayescate.data.sampling import draw_balanced_sample
from bayescate.data.values import Outcome
from bayescate.inference.adaptive_splines import fit_adaptive_splines
from bayescate.likelihoods.hurdle import HurdleLikelihood
from bayescate.likelihoods.log_normal import LogNormalLikelihood
from bayescate.likelihoods.negative_binomial import NegativeBinomialLikelihood, is_count
from bayescate.likelihoods.normal import NormalLikelihood
from bayescate.likelihoods.probit import ProbitLikelihood
from bayescate.likelihoods.semiparametric import SemiparametricLikelihood
from bayescate.likelihoods.student_t import FENCE_WIDTH
from bayescate.results.inputs import Inputs
from bayescate.results.likelihood import AbstractLikelihood

_MAX_PILOT_ROWS, _MIN_ROWS, _MIN_NONZERO_ROWS, _MIN_SUBGROUP_ROWS = 2000, 30, 10, 5
# The normal model's limits: the residuals' excess kurtosis, and the coefficient of variation of
# their fitted standard deviation. In a small sample, each limit is a multiple of its
# standard error instead.
_MAX_EXCESS_KURTOSIS, _KURTOSIS_ERRORS = 1.5, 5
_MAX_SD_VARIATION, _VARIATION_ERRORS = 0.35, 6
# A pilot on bins cannot tell less noise than this, relative to the outcome, from its own error.
_MIN_RELATIVE_NOISE = 0.03
# With more than this share of one value, a t distribution may collapse onto it in some subgroup.
_MAX_MODE_SHARE = 0.2
# The share of zeros that needs a hurdle, and the share that does if the noise is not normal.
_MANY_ZEROS, _SOME_ZEROS = 1 / 3, 0.1
# Small counts have many ones among the nonzero values, at least about Poisson dispersion, and
# no upper limit at which they accumulate.
_MIN_ONE_SHARE, _DISPERSION_RANGE, _MAX_TOP_SHARE = 0.05, (0.8, 30), 0.01

_Rows = Float[np.ndarray, " rows"]
_Design = Callable[[Int[np.ndarray, " rows"]], Float[np.ndarray, "terms rows"]]


class _Choice(NamedTuple):
    likelihood: AbstractLikelihood
    outcome: Outcome
    reason: str


def select_likelihood(
    name: str,
    inputs: Inputs,
    get_design: _Design,
    has_variance_forest: bool = False,
    is_treated: Bool[np.ndarray, " rows"] | None = None,
    is_continuous: bool = False,
) -> Inputs:
    """Make the choices that ``likelihood=name`` leaves to the data.

    Parameters
    ----------
    get_design
        Returns, at some rows, the regressors other than the covariates.
    is_treated
        The rows' arms, if there are any.
    is_continuous
        Whether the treatment is continuous. Its effect must then stay linear.
    """
    outcome, pilot = inputs.outcome, _Pilot(inputs, get_design, is_treated)
    all_rows = np.arange(len(outcome.values))
    if name == "semiparametric":
        likelihood, outcome = _calibrate_semiparametric(
            pilot, outcome.replace_values(outcome.values), all_rows
        )
        return replace(inputs, likelihood=likelihood, outcome=outcome)
    if name not in ("auto", "hurdle") or inputs.run.prior_only:
        return inputs
    if isinstance(inputs.likelihood, ProbitLikelihood):
        return replace(inputs, likelihood_reason="the outcome has two values")
    if name == "hurdle":
        choice = _choose_hurdle(pilot)
    elif is_continuous or inputs.precision is not None or has_variance_forest:
        choice = _choose_noise(pilot, all_rows, allows_log=False)
    else:
        choice = _choose_family(pilot)
    outcome = replace(outcome, centre=choice.outcome.centre, scale=choice.outcome.scale)
    return replace(
        inputs, likelihood=choice.likelihood, outcome=outcome, likelihood_reason=choice.reason
    )


@dataclass(frozen=True)
class _Pilot:
    inputs: Inputs
    get_design: _Design
    is_treated: Bool[np.ndarray, " rows"] | None

    def draw_sample(
        self, values: _Rows, rows: Int[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " sample"]:
        """Return indices into `rows`: as many from each arm as possible, and the two extremes."""
        sample = draw_balanced_sample(self._get_arms(rows), _MAX_PILOT_ROWS)
        return np.union1d(sample, [values.argmin(), values.argmax()])

    def compute_residuals(self, values: _Rows, rows: Int[np.ndarray, " rows"]) -> _Rows:
        """Return residuals in the units of `values`, given the precisions and random intercepts."""
        precision = self.inputs.precision
        weight = np.ones(len(rows)) if precision is None else np.sqrt(precision[rows])
        residual, leverage = self._fit_regression(values, rows, weight)
        if self.inputs.group is not None:
            # A second pass, since the first may have fitted a large intercept with the covariates.
            group = self.inputs.group[rows]
            intercepts = residual - _centre_within_groups(residual, group)
            residual, leverage = self._fit_regression(values - intercepts / weight, rows, weight)
            size = np.bincount(group)[group]
            residual = _centre_within_groups(residual, group) * np.sqrt(size / (size - 1).clip(1))
        return residual / np.sqrt(np.maximum(1 - leverage, 0.1))

    def describe_irregularity(self, values: _Rows, rows: Int[np.ndarray, " rows"]) -> str | None:
        """Say how the noise differs from the normal model's, or return None if it does not."""
        sample = self.draw_sample(values, rows)
        values, rows = values[sample], rows[sample]
        residual = self.compute_residuals(values, rows)
        if len(rows) < _MIN_ROWS or residual.std() <= _MIN_RELATIVE_NOISE * values.std():
            return None
        arm = self._get_arms(rows)
        variance = np.bincount(arm, residual**2) / np.bincount(arm).clip(1)
        residual /= np.sqrt(variance + 1e-6 * variance.max())[arm]
        excess = np.mean(residual**4) - 3
        if excess > max(_MAX_EXCESS_KURTOSIS, _KURTOSIS_ERRORS * np.sqrt(24 / len(rows))):
            return f"a kurtosis of {3 + excess:.1f}"
        fitted_sd = np.abs(residual) - self._fit_regression(np.abs(residual), rows)[0]
        variation = fitted_sd.std() / fitted_sd.mean()
        if variation > max(_MAX_SD_VARIATION, _VARIATION_ERRORS / np.sqrt(len(rows))):
            return f"a standard deviation that varies by {variation:.0%}"
        return None

    def find_fences(self, values: _Rows, rows: Int[np.ndarray, " rows"]) -> tuple[float, float]:
        """Return the bounds beyond which a value is noise, and not the mean of a small subgroup."""
        sample = self.draw_sample(values, rows)
        values, residual = values[sample], self._fit_regression(values[sample], rows[sample])[0]
        fitted, rank = values - residual, min(_MIN_SUBGROUP_ROWS, len(values))
        margin = FENCE_WIDTH * np.ptp(np.quantile(values, [0.25, 0.75])) or np.inf
        lowest = np.sort(np.maximum(values, fitted))[rank - 1]
        return lowest - margin, np.sort(np.minimum(values, fitted))[-rank] + margin

    def _get_arms(self, rows: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
        return np.zeros(len(rows), int) if self.is_treated is None else 1 * self.is_treated[rows]

    def _fit_regression(
        self, values: _Rows, rows: Int[np.ndarray, " rows"], weight: _Rows | float = 1.0
    ) -> tuple[_Rows, _Rows]:
        scale = values.std() or 1
        parents = weight * np.vstack([np.ones(len(rows)), self.get_design(rows)])
        residual, leverage = fit_adaptive_splines(
            *self.inputs.get_covariate_bins(rows),
            weight * (values - values.mean()) / scale,
            parents,
        )
        return scale * residual, leverage


def _centre_within_groups(values: _Rows, group: Int[np.ndarray, " rows"]) -> _Rows:
    """Subtract each group's mean, unless it has only one row."""
    size = np.bincount(group)[group]
    return values - (size > 1) * np.bincount(group, values)[group] / size


def _choose_family(pilot: _Pilot) -> _Choice:
    outcome, rows = pilot.inputs.outcome, np.arange(len(pilot.inputs.outcome.values))
    values, nonzero = outcome.values, outcome.values[outcome.values != 0]
    if len(nonzero) < _MIN_NONZERO_ROWS or not np.ptp(nonzero):
        return _choose_noise(pilot, rows, allows_log=False)
    if is_count(values) and np.mean(nonzero == 1) >= _MIN_ONE_SHARE:
        sample = pilot.draw_sample(values, rows)
        dispersion = np.mean(pilot.compute_residuals(values[sample], sample) ** 2) / values.mean()
        is_unbounded = np.sum(values == values.max()) <= 2 + _MAX_TOP_SHARE * len(values)
        if is_unbounded and _DISPERSION_RANGE[0] <= dispersion <= _DISPERSION_RANGE[1]:
            reason = f"the outcome is a count, with a variance {dispersion:.1f} times its mean"
            return _Choice(NegativeBinomialLikelihood(), outcome, reason)
    zero_share, min_share = (
        np.mean(values == 0),
        _SOME_ZEROS if values.min() >= 0 else _MAX_MODE_SHARE,
    )
    if zero_share >= _MANY_ZEROS or (
        zero_share >= min_share and pilot.describe_irregularity(values, rows)
    ):
        return _choose_hurdle(pilot)
    return _choose_noise(pilot, rows, allows_log=True)


def _choose_hurdle(pilot: _Pilot) -> _Choice:
    is_nonzero = pilot.inputs.outcome.values != 0
    likelihood, outcome, reason = _choose_noise(pilot, np.flatnonzero(is_nonzero), allows_log=True)
    reason = f"{1 - is_nonzero.mean():.0%} of outcomes are zero; in the others, {reason}"
    return _Choice(HurdleLikelihood(likelihood), outcome, reason)


def _choose_noise(pilot: _Pilot, rows: Int[np.ndarray, " rows"], allows_log: bool) -> _Choice:
    outcome = pilot.inputs.outcome.replace_values(pilot.inputs.outcome.values[rows])
    if (evidence := pilot.describe_irregularity(outcome.values, rows)) is None:
        return _Choice(NormalLikelihood(), outcome, "a pilot regression's residuals look normal")
    reason = f"a pilot regression's residuals have {evidence}"
    is_positive = allows_log and outcome.values.min() > 0
    if is_positive and pilot.describe_irregularity(np.log(outcome.values), rows) is None:
        reason += ", and those of the logs look normal"
        return _Choice(*LogNormalLikelihood.from_outcome(outcome), reason)
    if (mode_share := np.unique_counts(outcome.values).counts.max() / len(rows)) > _MAX_MODE_SHARE:
        return _Choice(NormalLikelihood(), outcome, f"{mode_share:.0%} of outcomes have one value")
    return _Choice(*_calibrate_semiparametric(pilot, outcome, rows), reason)


def _calibrate_semiparametric(
    pilot: _Pilot, outcome: Outcome, rows: Int[np.ndarray, " rows"]
) -> tuple[AbstractLikelihood, Outcome]:
    return SemiparametricLikelihood.from_outcome(outcome, pilot.find_fences(outcome.values, rows))

"""The result of `compare`."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Int

from bayescate.data.columns import read_column
from bayescate.data.design_matrix import DesignMatrix
from bayescate.errors import InputError, check_count, check_option, format_suggestion, format_values
from bayescate.inference import heterogeneity
from bayescate.inference.ranking import (
    TREATED_FRACTIONS,
    RankingMetrics,
    compute_ranking_metrics,
    iterate_ranking_terms,
    summarize_half_samples,
)
from bayescate.learners.averages import Design, group_effects
from bayescate.learners.scores import Score
from bayescate.results.causal import CausalFit
from bayescate.results.curves import Curve
from bayescate.results.dispatch import plot_result
from bayescate.results.effect import Effect
from bayescate.results.query import Query
from bayescate.results.score_inference import AbstractScoreInference
from bayescate.results.summary import Summary, SummaryResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIGNIFICANCE_LEVEL = 0.05
_SHARED_FACTS = ("Estimand", "Rows", "Dropped", "Propensity", "Outcome", "First stage")
_RATES = {"autoc": "Area under the TOC curve", "qini": "Qini coefficient"}
_CURVES = {"toc": "Targeting operator characteristic", "qini": "Qini curve"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(SummaryResult):
    """CATE models evaluated on shared scores. Standard errors treat the predictions as fixed.

    Attributes
    ----------
    scored : CausalFit
        The fit of the held-out rows that supplies the scores.
    predictions : pandas.DataFrame
        Each model's effects for those rows.
    seen : mapping of int
        By model, the number of those rows that it was trained on or that share a cluster
        with its training rows, if that can be determined.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(2000)
    >>> fit = bc.dr_learner(sample.data[:1000], **sample.roles)
    >>> comparison = bc.compare(fit, data=sample.data[1000:])
    >>> finding, autoc = comparison.finding, comparison.rate()
    >>> comparison.gates(groups=3).estimate.index.tolist()
    [1, 2, 3]
    """

    scored: CausalFit
    predictions: pd.DataFrame
    seen: Mapping[str, int]
    arm: Hashable | None
    _inference: AbstractScoreInference

    def loss(self, kind: str = "dr", *, level: float = 0.95) -> Effect:
        """Estimate each model's loss minus that of the best constant effect; lower is better.

        Parameters
        ----------
        kind : {"dr", "r"}, default "dr"
            The DR-loss differs between models as the mean squared errors of their effects do.
            The R-loss weights those errors by the treatment's variance, and is less noisy.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed by model. Its `contrast` gives the paired difference of two.
        """
        check_option("kind", kind, list(self._scores))
        score = self._scores[kind]
        estimate = heterogeneity.estimate_excess_losses(score, self._design, self._matrix)
        estimand = f"{kind.upper()}-loss minus that of the best constant effect"
        return Effect.from_estimate(estimate, self._models, estimand, level)

    def calibration(self) -> pd.DataFrame:
        """Regress the scores on each model's mean effect, and on its deviations from that mean.

        Returns
        -------
        pandas.DataFrame
            By model, the coefficients "mean" and "slope" with standard errors. Both are 1 for a
            calibrated model. "p_value" is the one-sided test of a positive slope, which shows
            heterogeneity. A model with a constant effect has no slope.

        References
        ----------
        Chernozhukov, Demirer, Duflo and Fernández-Val (2018). Generic machine learning
        inference on heterogeneous treatment effects in randomized experiments. NBER working
        paper 24678.
        """
        table, target = [], "overlap" if "r" in self._scores else "all"
        for coefficients, weights, residual in self._calibrations:
            quantities = ((weight, weight * residual) for weight in weights)
            value, covariance, shape, _ = self._inference.complete_estimate(
                coefficients.estimate, quantities, target, self._arm_index
            )
            std_error = np.sqrt(covariance.diagonal())
            tail = shape.compute_p_value(value, std_error)[1] / 2
            p_value = tail if value[1] > 0 else 1 - tail
            table.append([value[0], std_error[0], value[1], std_error[1], p_value])
        return pd.DataFrame(
            table, self._models, ["mean", "mean_se", "slope", "slope_se", "p_value"]
        )

    def rate(self, kind: str = "autoc", *, level: float = 0.95) -> Effect:
        """Estimate each model's rank-weighted average treatment effect: zero for a random ranking.

        Parameters
        ----------
        kind : {"autoc", "qini"}, default "autoc"
            The first has more power if a few rows gain most, and the second if gains are
            diffuse.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed by model. Its `contrast` gives the paired difference of two.

        References
        ----------
        Yadlowsky, Fleming, Shah, Brunskill and Wager (2021). Evaluating treatment
        prioritization rules via rank-weighted average treatment effects. arXiv:2111.07966.
        """
        check_option("kind", kind, list(_RATES))
        samples = getattr(self._ranking_metrics, kind)
        quantities = (each for row in self._matrix for each in self._iterate_terms(row, kind))
        estimate = self._inference.complete_estimate(
            summarize_half_samples(samples), quantities, "all", self._arm_index
        )
        return Effect.from_estimate(estimate, self._models, _RATES[kind], level)

    def toc(self, model: str | None = None, *, level: float = 0.95) -> Curve:
        """Estimate the TOC curve: the effect in each top fraction of the rows, minus the ATE.

        Parameters
        ----------
        model : str, optional
            The model's name. Required if there are several.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Curve
            Indexed by the fraction treated, with a pointwise band.
        """
        ones = np.ones_like(TREATED_FRACTIONS)
        return self._build_curve(model, ones, "Effect in that share, minus the average", level)

    def qini(self, model: str | None = None, *, level: float = 0.95) -> Curve:
        """Estimate the Qini curve: the gain from treating each top fraction, over a random one.

        Parameters
        ----------
        model : str, optional
            The model's name. Required if there are several.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Curve
            Indexed by the fraction treated, with a pointwise band.
        """
        return self._build_curve(model, TREATED_FRACTIONS, "Gain over random targeting", level)

    def gates(self, model: str | None = None, groups: int = 5, *, level: float = 0.95) -> Effect:
        """Estimate the sorted group average treatment effects (GATES).

        Parameters
        ----------
        model : str, optional
            The model's name. Required if there are several.
        groups : int, default 5
            The number of quantile groups of the predicted effect.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed by group, from 1 for the lowest predicted effects.
        """
        group = 1 + self._assign_groups(model, groups)
        labels = pd.Series(group, self.predictions.index, name="group of predicted effect")
        return self._inference.estimate_gate(labels, None, Query(level=level, arm=self.arm))

    def clan(self, model: str | None = None, groups: int = 5) -> pd.DataFrame:
        """Run a classification analysis (CLAN): compare covariates in the two extreme groups.

        Parameters
        ----------
        model : str, optional
            The model's name. Required if there are several.
        groups : int, default 5
            The number of quantile groups of the predicted effect.

        Returns
        -------
        pandas.DataFrame
            Each covariate's mean in the lowest and the highest group, and their difference. Means
            omit missing values. A time is in days after the earliest.
        """
        rows, group = self._inference.observations, self._assign_groups(model, groups)
        if not (top := group.max()):
            raise InputError("This model predicts one effect for everyone, so it forms no groups.")
        table = {}
        for label, values in _iterate_numeric_columns(rows.covariates, rows.categorical):
            design = rows.design._replace(weight=rows.design.weight * ~np.isnan(values))
            # A group with every value missing has no mean.
            with np.errstate(divide="ignore", invalid="ignore"):
                score = Score(np.nan_to_num(values), np.ones(len(values)))
                means = group_effects(score, design, group, top + 1)
            contrast = Effect.from_normal(*means, pd.RangeIndex(top + 1), "", 0.95).contrast(top, 0)
            difference = contrast.estimate, contrast.std_error, contrast.p_value
            table[label] = [*means.value[[0, top]], *difference]
        return pd.DataFrame(table, ["lowest", "highest", "difference", "std_error", "p_value"]).T

    @cached_property
    def p_value(self) -> float:
        """The p-value for a constant effect: the best calibration test, adjusted for multiplicity.

        Models trained on these rows are excluded. It is NaN if no other has effects that vary.
        """
        p_values = self.calibration()["p_value"].to_numpy()
        is_tested = np.isfinite(p_values) & [not self.seen.get(name) for name in self._models]
        if not is_tested.any():
            return np.nan
        terms = np.column_stack([fit.coefficients.terms[:, 1] for fit in self._calibrations])
        tests = p_values[is_tested], terms[:, is_tested]
        return heterogeneity.adjust_min_p_value(*tests, self._inference.seed)

    @property
    def finding(self) -> str:
        """The conclusion at the 5% level, in words."""
        held_out = [name for name in self._models if not self.seen.get(name)]
        if not held_out:
            return "none, since every model was fitted to these rows"
        if np.isnan(self.p_value):
            return "no detectable heterogeneity: every held-out model predicts a constant effect"
        if self.p_value >= _SIGNIFICANCE_LEVEL:
            return (
                f"no detectable heterogeneity (p = {self.p_value:.2g}), which does not show that "
                "the effect is constant"
            )
        kind = list(self._scores)[-1]
        loss = self.loss(kind)
        best = loss.estimate[held_out].idxmin()
        tied = [k for k in held_out if k != best and not loss.contrast(k, best).lower > 0]
        if loss.upper[best] >= 0:
            tied.append("a constant effect")
        return (
            f"the effect varies (p = {self.p_value:.2g}). {best} has the lowest {kind.upper()}-loss"
            + (f", but is not clearly better than {' or '.join(map(str, tied))}" if tied else "")
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warning messages about leaked training rows and about the scores."""
        messages = [
            f"{name!r} was fitted to {count:,} of the rows in data=, or to other rows of their "
            "clusters, so its metrics are not held out, and are optimistic. The finding excludes "
            "it."
            for name, count in self.seen.items()
            if count
        ]
        return (*messages, *self._inference.list_warnings())

    def to_frame(self) -> pd.DataFrame:
        """Convert to a table.

        Returns
        -------
        pandas.DataFrame
            Each model's losses, RATEs and calibration slope, with their standard errors.
        """
        effects = {f"{kind}_loss": self.loss(kind) for kind in self._scores}
        effects |= {kind: self.rate(kind) for kind in _RATES}
        columns: dict[str, pd.Series] = {}
        for name, effect in effects.items():
            columns |= {name: effect.estimate, f"{name}_se": effect.std_error}
        return pd.DataFrame(columns).join(self.calibration()[["slope", "slope_se", "p_value"]])

    def summary(self) -> Summary:
        """Report the finding, and a column of metrics for each model.

        Returns
        -------
        Summary
        """
        shared = self._inference.list_facts()
        facts = {"Finding": self.finding}
        facts |= {name: shared[name] for name in _SHARED_FACTS if name in shared}
        if unknown := [name for name in self._models if name not in self.seen]:
            facts["Assumed"] = (
                f"that training of {format_values(unknown)} excluded these rows, which cannot be "
                "checked"
            )
        note = (
            "Losses are relative to that of the best constant effect, so below zero is better. "
            "autoc and qini are zero for a random ranking. The calibration slope is 1 for a "
            "calibrated model; p_value is its one-sided test of zero."
        )
        table = self.to_frame().T.rename_axis(columns=None)
        return Summary("Comparison of effect models", facts, table, note, self.warnings)

    def plot(self, kind: str = "toc", ax: "Axes | None" = None) -> "Axes":
        """Draw every model on one figure. Of more than two curves, only the first has a band.

        Parameters
        ----------
        kind : {"toc", "qini", "gates"}, default "toc"
            The method whose results to draw.
        ax : matplotlib.axes.Axes, optional
            By default, the axes of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        check_option("kind", kind, [*_CURVES, "gates"])
        effects = {name: getattr(self, kind)(name) for name in self._models}
        return plot_result(self, ax, effects=effects, curve_title=_CURVES.get(kind))

    @property
    def _models(self) -> pd.Index:
        return self.predictions.columns.rename("model")

    @property
    def _matrix(self) -> np.ndarray:
        return np.ascontiguousarray(self.predictions.to_numpy().T)

    @property
    def _design(self) -> Design:
        return self._inference.observations.design

    @property
    def _arm_index(self) -> int:
        return self._inference.get_arm_index(self.arm)

    @cached_property
    def _scores(self) -> dict[str, Score]:
        """By loss, with the least noisy last."""
        return self._inference.compute_loss_scores(self.arm)

    @cached_property
    def _calibrations(self) -> list[heterogeneity.Calibration]:
        *_, score = self._scores.values()
        return [heterogeneity.fit_calibration(score, self._design, row) for row in self._matrix]

    @cached_property
    def _ranking_metrics(self) -> RankingMetrics:
        scores = self._scores["dr"].numerator
        return compute_ranking_metrics(scores, self._design, self._matrix, self._inference.seed)

    def _iterate_terms(
        self, priority: np.ndarray, kind: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return iterate_ranking_terms(
            self._scores["dr"].numerator, self._design.weight, priority, kind
        )

    def _get_model_index(self, model: str | None) -> int:
        names = self._models.tolist()
        if model is None and len(names) == 1:
            return 0
        if model not in names:
            raise InputError(
                f"Name one of the models {format_values(names)}." + format_suggestion(model, names)
            )
        return names.index(model)

    def _assign_groups(self, model: str | None, count: int) -> Int[np.ndarray, " rows"]:
        check_count("groups", count, 2, 100)
        prediction = self._matrix[self._get_model_index(model)]
        rows = self._inference.observations.get_reported_rows()
        return rows.group_rows(prediction, count).group_index

    def _build_curve(
        self, model: str | None, multipliers: np.ndarray, estimand: str, level: float
    ) -> Curve:
        index = self._get_model_index(model)
        sandwich = summarize_half_samples(self._ranking_metrics.toc[:, index] * multipliers)
        pairs = zip(multipliers, self._iterate_terms(self._matrix[index], "toc"), strict=True)
        quantities = ((scale * weight, scale * terms) for scale, (weight, terms) in pairs)
        estimate = self._inference.complete_estimate(sandwich, quantities, "all", self._arm_index)
        shares = pd.Index(TREATED_FRACTIONS, name="Share treated, in order of predicted effect")
        return Curve(**vars(Effect.from_estimate(estimate, shares, estimand, level)), uniform=False)


def _iterate_numeric_columns(
    covariates: pd.DataFrame, categorical: tuple[Hashable, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    """The columns of their design matrix, but with NaN where a number is missing."""
    for name, values in covariates.items():
        declared = [name] if name in categorical else []
        matrix = DesignMatrix.from_frame(covariates[[name]], declared, keep_all_levels=True)
        labels, columns = list(matrix.labels), list(matrix.values.T)
        if not matrix.categorical:
            columns[0] = np.where(values.isna(), np.nan, columns[0])
            if not isinstance(getattr(read_column(values, False), "origin", 0), int):
                labels[0], columns[0] = f"{name} (days)", columns[0] / 86_400
        yield from zip(labels, columns, strict=True)

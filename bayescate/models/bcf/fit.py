"""The fit of a treatment that is unconfounded given the covariates."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bayescate.data.propensity import (
    PropensityCoding,
    from_scores,
    is_constant,
    read_propensity,
    to_scores,
)
from bayescate.data.table import Role, Table, resolve_role
from bayescate.data.treatment import BinaryTreatment, ContinuousTreatment, Treatment
from bayescate.errors import InputError
from bayescate.inference.populations import format_arm_counts
from bayescate.models.bcf.propensity_bias import AbstractBiasPrior, draw_bias
from bayescate.results.causal import CausalFit
from bayescate.results.diagnostics import Draws
from bayescate.results.effect import Effect
from bayescate.results.fit import PosteriorFit
from bayescate.results.inputs import annotate_new_groups, reject_new_row_roles
from bayescate.results.likelihood import select_part_draws
from bayescate.results.plot_data import OverlapData
from bayescate.results.posterior_inference import PosteriorEffect, PosteriorInference
from bayescate.results.query import Query
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term, build_causal_terms
from bayescate.results.training_data import TrainingData
from bayescate.runtime.stored_classes import store_as

_MAX_EXTREME_SHARE = 0.05
_MIN_RESIDUAL_SHARE = 0.02
_MIN_ARM_ROWS = 20
_PROPENSITY = "propensity"


@store_as("observational_fit")
@dataclass(frozen=True, eq=False, repr=False)
class ObservationalFit(PosteriorFit, CausalFit):
    """A fit of `bcf` or `xbcf`.

    Attributes
    ----------
    contrast : numpy.ndarray
        The training rows' treatment: -1/2 or 1/2 for an arm, or a scaled continuous value.
    propensity_model : tuple or None
        The terms of the internal propensity model, or None if the propensity was given.
    bias_prior : AbstractBiasPrior or None
        The variance adjustment for errors in that model, or None if there is no adjustment.

    References
    ----------
    Hahn, Murray and Carvalho (2020). Bayesian regression tree models for causal inference.
    Bayesian Analysis 15(3).

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.bcf(sample.data, **sample.roles, progress=False)
    >>> fit.predict(sample.data.head(), treatment=0).estimate.shape
    (5,)
    """

    contrast: Float[np.ndarray, " rows"]
    treatment: Treatment
    coding: PropensityCoding
    propensity_model: tuple[Term, ...] | None
    _propensity: Float[np.ndarray, " rows"]
    _scores: Float[np.ndarray, " rows"]
    bias_prior: AbstractBiasPrior | None

    _row_quantity = "cate"

    @property
    def treated(self) -> Bool[np.ndarray, " rows"]:
        """Which of the training rows were treated."""
        if self._treatment_unit is not None:
            raise InputError("A continuous treatment has no arms.")
        return self.contrast > 0

    @property
    def propensity(self) -> pd.Series:
        """The training rows' propensity scores, or a continuous treatment's conditional means."""
        index = self.inputs.covariates.index
        return pd.Series(self._propensity, index, name="propensity", copy=True)

    def get_training_data(self) -> TrainingData:
        treatment, source = self.treatment, self.coding.source
        options: dict[str, object] = {"continuous": True}
        if isinstance(treatment, BinaryTreatment):
            values = pd.Index(treatment.levels)[self.treated.astype(int)].to_numpy()
            options = {"treated": treatment.treated}
        else:
            values = treatment.centre + treatment.unit * self.contrast
        roles = {"treatment": pd.Series(values, self.propensity.index, name=treatment.name)}
        if is_constant(source):
            options["propensity"] = source
        elif self.propensity_model is None:
            roles["propensity"] = pd.Series(self._propensity, self.propensity.index, name=source)
        return self._build_training_data(roles, **options)

    @property
    def warnings(self) -> tuple[str, ...]:
        messages = list(super().warnings)
        if not self.inputs.run.prior_only:
            messages += self.inputs.likelihood.list_warnings(self._fitted_model)
        if isinstance(self.treatment, ContinuousTreatment):
            residual_share = np.mean((2 * self.contrast - self._scores) ** 2)
            if residual_share < _MIN_RESIDUAL_SHARE:
                messages.append(
                    f"Poor overlap: the covariates leave only {residual_share:.1%} of the "
                    "treatment's variance, so its effect is weakly identified."
                )
            return tuple(messages)
        if (share := self.coding.is_extreme(self._scores).mean()) > _MAX_EXTREME_SHARE:
            low, high = from_scores(self.coding.limits, self.treatment)
            messages.append(
                f"Poor overlap: {share:.0%} of rows have a propensity score at or beyond {low:.3g} "
                f"or {high:.3g}, so their effects are extrapolated. Consider ate(target='overlap') "
                "or ate(target='treated')."
            )
        if (min_arm_size := min(self.treated.sum(), (~self.treated).sum())) < _MIN_ARM_ROWS:
            messages.append(
                f"One arm has only {min_arm_size} rows, so the effects depend heavily on the prior."
            )
        return tuple(messages)

    def predict(
        self,
        new_data: Table | None = None,
        *,
        treatment: Role | float | None = None,
        propensity: Role | float | None = None,
        random_effects: Role | None = None,
        level: float = 0.95,
    ) -> Effect:
        """Estimate the conditional mean of the outcome.

        Parameters
        ----------
        new_data : data frame or 2-D array, optional
            Rows whose columns are matched by name. By default, the training rows.
        treatment : level, number, column name or vector, optional
            One value for every row, or a value for each. By default, each row's own treatment.
        propensity : column name, vector or float, optional
            The propensity scores of `new_data`, if the fit was given them as a vector.
        random_effects : column name or vector, optional
            The group labels of `new_data`. By default, the column that the fit used. A row with
            a missing or new label gets the average over groups.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed like the rows. The interval is for the mean, and not for a new outcome.
        """
        frame, rows = self.inputs.covariates, self._fitted_rows
        if new_data is None:
            reject_new_row_roles(propensity=propensity, random_effects=random_effects)
        else:
            frame = self.inputs.schema.read_frame(new_data)
            rows = self.inputs.encode_rows(frame, random_effects)
            rows = self._add_propensity(frame, rows, propensity)
        if new_data is not None or treatment is not None:
            rows = rows._replace(contrast=self._read_contrast(frame, treatment))
        estimand = annotate_new_groups("Mean outcome", rows)
        return self._build_means(rows).summarize_rows(frame.index, estimand, level)

    def noise_sd(
        self,
        new_data: Table | None = None,
        *,
        treatment: Role | float | None = None,
        propensity: Role | float | None = None,
        level: float = 0.95,
    ) -> Effect:
        """Estimate the noise's standard deviation in each row, excluding any known precision.

        Parameters
        ----------
        new_data : data frame or 2-D array, optional
            Rows whose columns are matched by name. By default, the training rows.
        treatment : level, number, column name or vector, optional
            One value for every row, or a value for each. By default, each row's own treatment.
        propensity : column name, vector or float, optional
            As in `predict`. It is needed only where the noise depends on the mean.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed like the rows.
        """
        frame, rows = self.inputs.covariates, self._fitted_rows
        if new_data is not None:
            frame = self.inputs.schema.read_frame(new_data)
            rows = self.inputs.encode_rows(frame, None)
            if not self.inputs.likelihood.is_location_scale:
                rows = self._add_propensity(frame, rows, propensity)
        else:
            reject_new_row_roles(propensity=propensity)
        is_constant_in_treatment = self._treatment_unit and self.inputs.likelihood.is_location_scale
        if treatment is not None or (new_data is not None and not is_constant_in_treatment):
            rows = rows._replace(contrast=self._read_contrast(frame, treatment))
        return self._estimate_noise(frame.index, rows, level)

    @cached_property
    def inference(self) -> PosteriorInference:
        covariates, levels, treated = self.inputs.covariates, tuple[Hashable, ...](), None
        if isinstance(self.treatment, BinaryTreatment):
            levels, treated = self.treatment.levels, self.treated
        rows = self._select_reported_rows(covariates, np.ones(len(covariates), bool), treated)
        means = self._build_means(self._fitted_rows)
        return PosteriorInference(
            self.inputs, means, rows, levels, self._treatment_unit, self._propensity
        )

    @property
    def effect_function(self) -> PosteriorEffect:
        index, takes_propensity = self.inputs.covariates.index, self.propensity_model is None
        return PosteriorEffect(self.inference, index, self._encode_effect_rows, takes_propensity)

    def get_overlap_data(self, arm: Hashable | None) -> OverlapData | None:
        if self._treatment_unit is not None:
            return None
        self.inference.get_arm_index(arm)
        arm_masks = dict(zip(self.inference.levels, (~self.treated, self.treated), strict=True))
        return OverlapData(self._propensity, arm_masks, self.treatment.name)

    def _build_row_function(self) -> PosteriorFunction:
        return self.inference.build_effects()

    def _draw_estimates(self) -> dict[str, Draws]:
        return self.inference.ate_draws

    def _get_group_unit(self, on: str) -> np.float64:
        return super()._get_group_unit(on) / ((on == "effect" and self._treatment_unit) or 1)

    @property
    def _treatment_unit(self) -> float | None:
        return self.treatment.unit if isinstance(self.treatment, ContinuousTreatment) else None

    @property
    def _fitted_rows(self) -> Rows:
        columns = {_PROPENSITY: self.coding.compute_basis(self._scores)}
        return super()._fitted_rows._replace(contrast=self.contrast).add_columns(columns)

    def _build_sampled_terms(self, part_index: int) -> tuple[Term, ...]:
        draws = select_part_draws(self.terms, part_index)
        forests = build_causal_terms(draws) + self._build_smooth_terms(part_index)
        if "linear" not in draws:
            return forests
        intercept, average, on_propensity = np.split(draws["linear"], [1, 2], axis=1)
        return *forests, Term(None, intercept, average), Term(on_propensity, basis=_PROPENSITY)

    def _build_model_terms(self, part_index: int) -> tuple[Term, ...]:
        terms = self._build_sampled_terms(part_index)
        if self.bias_prior is None or self.propensity_model is None:
            return terms
        has_arms = self._treatment_unit is None
        bias_sd = self.bias_prior.compute_sd(
            terms, self.propensity_model, self._fitted_rows, self.coding, has_arms
        )
        bias = draw_bias(bias_sd, terms[0].num_draws, self.inputs.run.seed, part_index)
        return *terms, Term(None, None, bias)

    def _encode_effect_rows(self, frame: pd.DataFrame, query: Query) -> Rows:
        rows = self.inputs.encode_rows(frame, query.random_effects)
        # Only through a nonlinear link does an effect depend on the propensity score.
        is_linear = self.inputs.likelihood.has_identity_link and query.scale == "difference"
        if is_linear and query.propensity is None:
            return rows.add_columns({_PROPENSITY: self.coding.compute_basis(np.zeros(len(frame)))})
        return self._add_propensity(frame, rows, query.propensity)

    def _read_contrast(
        self, frame: pd.DataFrame, value: Role | float | None
    ) -> Float[np.ndarray, " rows"]:
        treatment = self.treatment
        if isinstance(treatment, BinaryTreatment):
            levels = treatment.control, treatment.treated
            is_constant = pd.api.types.is_scalar(value) and value in levels
            choices = f"arm to predict: treatment={levels[0]!r}, treatment={levels[1]!r},"
        else:
            is_constant = pd.api.types.is_number(value)
            choices = "value to predict: treatment= takes a number,"
        if is_constant:
            return treatment.compute_contrast(pd.Series([value])).repeat(len(frame))
        if value is None and treatment.name not in frame.columns:
            raise InputError(f"Say which {choices} a column name or a vector.")
        series = resolve_role(frame, "treatment", treatment.name if value is None else value)
        return treatment.compute_contrast(series)

    def _add_propensity(self, frame: pd.DataFrame, rows: Rows, value: Role | float | None) -> Rows:
        if self.propensity_model is not None:
            if value is not None:
                raise InputError("This fit estimated its own propensity. Omit propensity=.")
            fitted = PosteriorFunction(self.propensity_model, rows, chains=1).compute_mean()
            scores = self.coding.convert_fitted(fitted)
        else:
            if value is None and self.coding.source is None:
                raise InputError(
                    "The fit took its propensity as a vector, so new rows need propensity= too."
                )
            source = self.coding.source if value is None else value
            scores = to_scores(read_propensity(frame, source, self.treatment), self.treatment)
        features = rows.features.replace_first_feature(self.coding.encode(scores))
        columns = {_PROPENSITY: self.coding.compute_basis(scores)}
        return rows._replace(features=features).add_columns(columns)

    def _list_facts(self) -> dict[str, str]:
        treatment, source = self.treatment, "given"
        name = "treatment" if treatment.name is None else treatment.name
        if self.propensity_model is not None:
            clipped = self.coding.is_extreme(self._scores).sum()
            source = f"estimated by BART, clipped in {clipped:,} rows"
            if self.bias_prior is not None:
                source += "; the intervals include a variance adjustment for its errors"
        if isinstance(treatment, BinaryTreatment):
            contrast = f"{name} = {treatment.treated!r} against {treatment.control!r}"
            rows, label = format_arm_counts(self.treated), "Propensity"
        else:
            contrast, rows, label = str(name), f"{len(self.contrast):,}", "Treatment mean"
        scale = self.inference.describe_scale("difference")
        return {
            "Estimand": f"average effect of {contrast}{scale}",
            "Rows": rows,
            label: f"{self._propensity.min():.3g} to {self._propensity.max():.3g}, {source}",
        }

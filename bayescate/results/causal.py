"""The questions that every fit of a treatment answers."""

import abc
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bayescate.data.reported import Bins, Grouping, ReportedRows
from bayescate.data.table import Role, Table, is_name
from bayescate.inference.formulas import select_columns
from bayescate.results.base import Fit
from bayescate.results.components import (
    ROW_ROLES,
    AbstractEffectFunction,
    AbstractInference,
    BasisSpec,
    GroupSpec,
)
from bayescate.results.curves import Curve
from bayescate.results.effect import Effect
from bayescate.results.query import Query
from bayescate.results.score_inference import AbstractScoreInference
from bayescate.results.selection import adjust_for_selection, detect_selection, group_by_columns
from bayescate.results.subgroups import SubgroupInputs
from bayescate.results.training_data import TrainingData


class CausalFit(Fit):
    """A fit of a treatment's effects: treated minus control, in the outcome's units.

    Every estimator answers the same questions, with the same signatures. `cate` evaluates the
    fit's effect function. The averages come from its inference strategy: posterior draws for a
    Bayesian estimator, and influence scores (never the predicted effects) for a frequentist one.
    An option that the estimator does not support raises an `InputError` that names it.

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.dr_learner(sample.data, **sample.roles)
    >>> isinstance(fit, bc.fits.CausalFit)
    True
    """

    _estimate_names: ClassVar[tuple[str, ...]] = ("estimate",)

    def ate(
        self,
        target: str = "all",
        *,
        level: float = 0.95,
        population: bool = True,
        scale: str = "difference",
        arm: Hashable | None = None,
        errors: str | None = None,
    ) -> Effect:
        """Estimate the average treatment effect (ATE), or that on the treated (ATT).

        In a regression discontinuity the effect is at the cutoff; in a fuzzy one, on the compliers.

        Parameters
        ----------
        target : {"all", "treated", "control", "overlap"}, default "all"
            The population to average over. "overlap" weights each row by e(1 - e), where e is its
            propensity score. At a sharp cutoff, the first three are the same population.
        level : float, default 0.95
            The probability of the credible or confidence interval.
        population : bool, default True
            Average over the population that the rows were sampled from. A Bayesian estimator uses
            the Bayesian bootstrap for this; with False, it averages over the sample.
        scale : {"difference", "ratio"}, default "difference"
            "ratio" divides the mean outcome under treatment by that under control. It needs a
            Bayesian estimator, two arms and no negative outcome.
        arm : hashable, optional
            The level of the treatment to compare with the control. By default, every other level.
        errors : {"HC0", "HC1", "HC2", "HC3"}, optional
            The small-sample correction of standard errors from influence scores. The default is
            HC1, or HC3 for the overlap population. With clusters, HC1 to HC3 all mean CR1.

        Returns
        -------
        Effect
            A scalar; with several arms and no `arm`, one entry for each arm but the control.

        References
        ----------
        Rubin (1981). The Bayesian bootstrap. Annals of Statistics 9(1).

        Examples
        --------
        >>> import bayescate as bc
        >>> sample = bc.simulate.hahn_murray_carvalho(1000)
        >>> fit = bc.aipw(sample.data, **sample.roles)
        >>> fit.ate("treated", level=0.9).interval
        '90% confidence interval'
        """
        query = Query(target, level, arm, population, scale, errors)
        return self._get_inference(query).estimate_ate(query)

    def cate(
        self,
        new_data: Table | None = None,
        *,
        level: float = 0.95,
        scale: str = "difference",
        arm: Hashable | None = None,
        propensity: Role | float | None = None,
        random_effects: Role | None = None,
    ) -> Effect:
        """Estimate the conditional average treatment effect (CATE) of each row.

        Each fit's class says what its intervals cover. `aipw` and `local_polynomial` have none, and
        repeat the average effect for each row.

        Parameters
        ----------
        new_data : data frame or 2-D array, optional
            Rows whose columns are matched by name. By default, the training rows, which a
            meta-learner predicts out of fold and a forest out of bag.
        level : float, default 0.95
            The probability of each pointwise interval.
        scale : {"difference", "ratio"}, default "difference"
            Differences or ratios of each row's two means, as in `ate`.
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.
        propensity : column name, vector or float, optional
            The propensity scores of `new_data`, for a fit of `bcf` or `xbcf` that was given them.
            Differences under a normal or t likelihood are the same at every score, and need none.
        random_effects : column name or vector, optional
            The group labels of `new_data`. By default, the column that the fit used. A row with a
            missing or new label gets the average over groups.

        Returns
        -------
        Effect
            Indexed like the rows.

        Examples
        --------
        >>> import bayescate as bc
        >>> sample = bc.simulate.hahn_murray_carvalho(1000)
        >>> fit = bc.dr_learner(sample.data, **sample.roles)
        >>> fit.cate(sample.data.head()).estimate.shape
        (5,)
        """
        query = Query(
            level=level, arm=arm, scale=scale, propensity=propensity, random_effects=random_effects
        )
        function = self.effect_function
        query.reject_options(*(role for role in ROW_ROLES if role not in function.row_roles))
        self._get_inference(query).get_arm_index(arm)
        return function.predict(new_data, query)

    def gate(
        self,
        by: GroupSpec,
        target: str = "all",
        *,
        bins: Bins | None = None,
        level: float = 0.95,
        population: bool = True,
        scale: str = "difference",
        arm: Hashable | None = None,
        errors: str | None = None,
    ) -> Effect:
        """Estimate group average treatment effects (GATEs).

        Random effects are averaged over, unless each of their groups lies within one of these.
        `local_polynomial` refits each group, with its own bandwidths unless they were given.
        A frequentist fit recognises groups that are ranges of its own `cate`. It widens their
        intervals if those estimates are held out, and otherwise raises `InputError`.

        Parameters
        ----------
        by : column name, vector, or a list or data frame of those
            Each combination of values is a group, and missing values form one. Every group needs
            rows in both arms.
        target : {"all", "treated", "control", "overlap"}, default "all"
            The population to average over in each group, as in `ate`.
        bins : int, sequence of float, or a mapping from column names to those, optional
            The number of quantile bins, or the cut points, for the numeric columns of `by`. In a
            discontinuity design, the quantiles are those at the cutoff.
        level : float, default 0.95
            The probability of each interval.
        population : bool, default True
            As in `ate`.
        scale : {"difference", "ratio"}, default "difference"
            As in `ate`.
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.
        errors : {"HC0", "HC1", "HC2", "HC3"}, optional
            As in `ate`, but the default is HC2.

        Returns
        -------
        Effect
            Indexed by group. Its `contrast` compares two groups.

        Examples
        --------
        >>> import bayescate as bc
        >>> sample = bc.simulate.hahn_murray_carvalho(1000)
        >>> fit = bc.aipw(sample.data, **sample.roles)
        >>> difference = fit.gate("x4").contrast(1, 0)
        >>> fit.gate("x2", bins=3).estimate.shape
        (3,)
        """
        query = Query(target, level, arm, population, scale, errors)
        effect = self._get_inference(query).estimate_gate(by, bins, query)
        return self._adjust_if_selected(effect, by, lambda rows: [rows.group_rows(by, bins)])

    def projection(
        self,
        on: BasisSpec,
        target: str = "all",
        *,
        level: float = 0.95,
        population: bool = True,
        arm: Hashable | None = None,
        errors: str | None = None,
    ) -> Effect:
        """Estimate the coefficients of the best linear predictor of the CATE.

        A column that is a monotone function of the fit's own `cate` is handled as in `gate`.

        Parameters
        ----------
        on : str, list of column names, or data frame
            A formula in the covariates, such as ``"age + C(region)"``; a list of their names; or
            a frame of other columns. There is an intercept unless a formula removes it.
        target : {"all", "treated", "control", "overlap"}, default "all"
            The population in which the predictor is best, as in `ate`.
        level : float, default 0.95
            The probability of each interval.
        population : bool, default True
            As in `ate`.
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.
        errors : {"HC0", "HC1", "HC2", "HC3"}, optional
            As in `ate`, but the default is HC2.

        Returns
        -------
        Effect
            Indexed by term.

        References
        ----------
        Semenova and Chernozhukov (2021). Debiased machine learning of conditional average
        treatment effects and other causal functions. Econometrics Journal 24(2).

        Examples
        --------
        >>> import bayescate as bc
        >>> sample = bc.simulate.hahn_murray_carvalho(1000)
        >>> fit = bc.aipw(sample.data, **sample.roles)
        >>> fit.projection("x1 + x2").estimate.index.tolist()
        ['Intercept', 'x1', 'x2']
        """
        query = Query(target, level, arm, population, errors=errors)
        effect = self._get_inference(query).estimate_projection(on, query)
        return self._adjust_if_selected(
            effect, on, lambda rows: group_by_columns(select_columns(on, rows), rows)
        )

    def curve(
        self,
        along: Role,
        target: str = "all",
        *,
        method: str = "spline",
        at: Sequence[float] | None = None,
        uniform: bool = True,
        knots: int | None = None,
        bandwidth: float | None = None,
        level: float = 0.95,
        population: bool = True,
        arm: Hashable | None = None,
    ) -> Curve:
        """Estimate the average effect as a smooth function of one variable.

        A variable that is a monotone function of the fit's own `cate` is handled as in `gate`.

        Parameters
        ----------
        along : column name or vector
            A numeric variable.
        target : {"all", "treated", "control", "overlap"}, default "all"
            The population to average over at each value, as in `ate`.
        method : {"spline", "kernel"}, default "spline"
            Cubic B-splines or, for a frequentist estimator, a Gaussian kernel.
        at : sequence of float, optional
            The evaluation points. By default, up to 50 across the central 95% of the rows.
        uniform : bool, default True
            Whether the band covers the whole curve simultaneously, or each point separately.
        knots : int, optional
            The spline's number of interior knots. By default, leave-one-out error selects it, and
            the band is centred on an undersmoothed fit.
        bandwidth : float, optional
            The kernel's bandwidth. By default, it is selected as `knots` is.
        level : float, default 0.95
            The probability of the band.
        population : bool, default True
            As in `ate`.
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.

        Returns
        -------
        Curve
            Indexed by the evaluation points.

        Examples
        --------
        >>> import bayescate as bc
        >>> sample = bc.simulate.hahn_murray_carvalho(1000)
        >>> fit = bc.aipw(sample.data, **sample.roles)
        >>> fit.curve("x2", at=[-1, 0, 1]).estimate.shape
        (3,)
        """
        query = Query(
            target,
            level,
            arm,
            population,
            method=method,
            at=at,
            uniform=uniform,
            knots=knots,
            bandwidth=bandwidth,
        )
        curve = self._get_inference(query).estimate_curve(along, query)
        return self._adjust_if_selected(
            curve, along, lambda rows: group_by_columns(rows.resolve_values(along).to_frame(), rows)
        )

    # The rest is the interface between estimators and the package's other layers.

    @property
    @abc.abstractmethod
    def effect_function(self) -> AbstractEffectFunction: ...

    @property
    @abc.abstractmethod
    def inference(self) -> AbstractInference: ...

    @abc.abstractmethod
    def get_training_data(self) -> TrainingData: ...

    def get_score_inference(self) -> AbstractScoreInference | None:
        # A fit without scores is refitted to get them: see `analysis.scoring`.
        return None

    def get_refit_options(self) -> dict[str, Any]:
        # Added to the training data's options in that refit, but not for other rows.
        return {}

    def build_subgroup_inputs(self, arm: Hashable | None) -> SubgroupInputs:
        query = Query(arm=arm)
        inference = self._get_inference(query)
        inputs = inference.build_subgroup_inputs(self.effect_function, query)
        if inputs.are_scores or not isinstance(inference, AbstractScoreInference):
            return inputs
        score = inference.compute_score("all", inference.get_arm_index(arm))
        return inputs._replace(scores=score.numerator)

    @property
    def _selection_refusal(self) -> str | None:
        """Why `gate` cannot test groups that are chosen from ``cate()``, if it cannot."""
        return None

    def _adjust_if_selected[Result: Effect](
        self,
        effect: Result,
        variables: GroupSpec | BasisSpec,
        list_groupings: Callable[[ReportedRows], list[Grouping]],
    ) -> Result:
        """Widen `effect` if a frequentist fit's own held-out CATEs define its `variables`."""
        inference = self.inference
        if not isinstance(inference, AbstractScoreInference):
            return effect
        if is_name(variables) or self.effect_function.is_constant:
            return effect
        rows = inference.observations.get_reported_rows()
        groupings = list_groupings(rows)

        def predict_effects(arm: Hashable, frame: pd.DataFrame | None) -> np.ndarray:
            return self.cate(frame, arm=arm).estimate.to_numpy()

        options = self._estimate_names, self._selection_refusal
        is_selected = any(
            detect_selection(groupings, rows.covariates, partial(predict_effects, arm), *options)
            for arm in inference.levels[1:] or [None]
        )
        return adjust_for_selection(effect) if is_selected else effect

    def _get_inference(self, query: Query) -> AbstractInference:
        """Return the inference strategy, after checking that it supports `query`."""
        inference = self.inference
        query.reject_options(*inference.unsupported_options)
        if query.arm is not None:
            inference.get_arm_index(query.arm)
        return inference

"""The fit of a meta-learner."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayescate.data.schema import Schema
from bayescate.errors import InputError
from bayescate.models.doubly_robust.fit import DoublyRobustFit
from bayescate.models.doubly_robust.meta_learner_effect import ArmModel, MetaLearnerEffect
from bayescate.models.regressions.predictors import Ensemble, Predictor, Values
from bayescate.results.plot_data import ImportanceData
from bayescate.results.subgroups import remove_rounding_noise
from bayescate.runtime.stored_classes import store_as

_MAX_PERMUTED_ROWS = 2000
_LEAST_SQUARES_MODELS = ("linear", "Unpenalised", "LinearRegression")


@store_as("difference_predictor")
@dataclass(frozen=True, eq=False)
class DifferencePredictor:
    """The difference of two mean outcomes."""

    treated: Predictor
    control: Predictor
    unit: float

    def __call__(self, frame: pd.DataFrame) -> Values:
        return self.unit * (self.treated(frame) - self.control(frame))


@store_as("under_arm_predictor")
@dataclass(frozen=True, eq=False)
class FixedArmPredictor:
    """A model that takes the treatment as a covariate, with every row given one arm."""

    model: Predictor
    name: str
    arm: int

    def __call__(self, frame: pd.DataFrame) -> Values:
        rows = frame.copy(deep=False)
        rows[self.name] = self.arm
        return self.model(rows)


@store_as("crossed_predictor")
@dataclass(frozen=True, eq=False)
class XLearnerPredictor:
    """Effects learnt from each arm, each weighted by the propensity score of the other arm."""

    from_treated: Predictor
    from_controls: Predictor
    propensity: Predictor

    def __call__(self, frame: pd.DataFrame) -> Values:
        share = self.propensity(frame).clip(0, 1)
        return share * self.from_controls(frame) + (1 - share) * self.from_treated(frame)


@store_as("meta_learner_fit")
@dataclass(frozen=True, eq=False, repr=False)
class MetaLearnerFit(DoublyRobustFit):
    """A fit of a meta-learner: a model of the CATE, and doubly robust scores for averages.

    `cate` is out of fold for the training rows. Its intervals cover the true CATE at their level on
    average over rows, and not for each row. Those of a linear R- or DR-learner are sandwich
    intervals for the CATE's best linear predictor.

    Attributes
    ----------
    effects : tuple of callable
        For each arm but the control, a function from a data frame to effects.
    held_out, fold : numpy.ndarray or None
        For each of those arms, each row's effect from the model that holds out its fold; and each
        row's fold. They are None in a fit that was saved without them.
    dense_variance_factor : float
        Converts the posterior variance of many weak moderators' joint effect to a squared error. It
        is 2, as for a draw from that posterior, or 0 in a fit that was saved without it.

    References
    ----------
    Künzel, Sekhon, Bickel and Yu (2019). Metalearners for estimating heterogeneous
    treatment effects using machine learning. PNAS 116(10).

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.dr_learner(sample.data, **sample.roles, effect_model="linear")
    >>> coefficients, importance = fit.coefficients(), fit.importance()
    """

    method: str
    schema: Schema
    effects: tuple[Predictor, ...]
    effect_model: str
    held_out: Float[np.ndarray, "contrasts rows"] | None
    fold: Int[np.ndarray, " rows"] | None
    dense_variance_factor: float = 2.0

    @property
    def _title(self) -> str:  # type: ignore[override]
        return f"{self.method}-learner fit"

    def importance(self, arm: Hashable | None = None) -> pd.Series:
        """Compute permutation variable importance for the predicted effects.

        Parameters
        ----------
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.

        Returns
        -------
        pandas.Series
            Each covariate's share of the squared changes in the effects when it alone is permuted.
            The shares sum to one if the effects vary at all, so they are not a test.
        """
        model = self.effects[self.inference.get_arm_index(arm) - 1]
        covariates = self.observations.covariates
        generator = np.random.default_rng(self.seed)
        frame = covariates.iloc[generator.permutation(len(covariates))[:_MAX_PERMUTED_ROWS]]
        effects, changes = model(frame), []
        for name, values in frame.items():
            shuffled = frame.copy(deep=False)
            shuffled[name] = values.array[generator.permutation(len(frame))]
            changes.append(np.mean((model(shuffled) - effects) ** 2))
        shares = pd.Series(changes, frame.columns, name="importance") / (sum(changes) or 1)
        return shares * bool(np.ptp(remove_rounding_noise(effects)))

    def coefficients(self, arm: Hashable | None = None) -> pd.Series:
        """Return the coefficients of an R- or DR-learner's linear, ridge or lasso `effect_model`.

        Parameters
        ----------
        arm : hashable, optional
            The level of the treatment to compare with the control. Required with several arms.

        Returns
        -------
        pandas.Series
            Indexed by term.
        """
        model = self.effects[self.inference.get_arm_index(arm) - 1]
        coefficients = model.coefficients() if isinstance(model, Ensemble) else None
        if coefficients is None:
            raise InputError(
                "Only an R- or DR-learner with effect_model='linear', 'ridge' or 'lasso' has "
                "coefficients. Use projection() for those of the best linear predictor."
            )
        return coefficients

    @cached_property
    def effect_function(self) -> MetaLearnerEffect:
        is_linear = self.method in ("R", "DR") and self.effect_model in _LEAST_SQUARES_MODELS
        held_out = [None] * len(self.effects) if self.held_out is None else self.held_out
        shared = self.fold, is_linear, self.dense_variance_factor
        models = (
            ArmModel(self.inference, self.schema, arm, self.method, predictor, values, *shared)
            for arm, (predictor, values) in enumerate(zip(self.effects, held_out, strict=True), 1)
        )
        return MetaLearnerEffect(self.inference, tuple(models))

    @property
    def _selection_refusal(self) -> str | None:
        if self.held_out is None:
            return "this fit was saved without its out-of-fold predictions. Fit it again."
        if self.method == "X":
            return (
                "the X-learner imputes effects with outcome models that were trained on every "
                "fold, so the groups would differ even if the effect were constant. Use r_learner "
                "or dr_learner, or pass the groups of held-out rows to a fit of those rows."
            )
        return None

    def get_importance_data(self) -> ImportanceData:
        return ImportanceData(self.importance().to_frame(), "Share of the change when permuted")

    def _list_facts(self) -> dict[str, str]:
        effect = self.effect_model + self._describe_moderators(self.schema)
        return super()._list_facts() | {"Effect": effect}

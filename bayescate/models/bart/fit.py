"""The fit of an outcome's mean, with no treatment."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayescate.data.reported import Grouping
from bayescate.data.table import Role, Table
from bayescate.errors import InputError
from bayescate.results.diagnostics import Draws
from bayescate.results.effect import Effect
from bayescate.results.fit import PosteriorFit
from bayescate.results.inputs import annotate_new_groups, reject_new_row_roles
from bayescate.results.likelihood import select_part_draws
from bayescate.results.query import Query
from bayescate.results.subgroups import SubgroupInputs
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term
from bayescate.runtime.stored_classes import store_as


class NoTreatmentError(InputError, AttributeError):
    """A regression was asked for an effect. As an `AttributeError`, it keeps `hasattr` false."""


@store_as("regression_fit")
@dataclass(frozen=True, eq=False, repr=False)
class RegressionFit(PosteriorFit):
    """A fit of `bart` or `xbart`. It has no treatment, so it is not a `CausalFit`.

    References
    ----------
    Chipman, George and McCulloch (2010). BART: Bayesian additive regression trees. Annals
    of Applied Statistics 4(1).

    Examples
    --------
    >>> import bayescate as bc
    >>> sample = bc.simulate.hahn_murray_carvalho(1000)
    >>> fit = bc.xbart(sample.data, "y", covariates=["x1", "x2", "x3"], progress=False)
    >>> fit.predict(sample.data.head()).estimate.shape
    (5,)
    """

    _row_quantity = "mean"

    def predict(
        self,
        new_data: Table | None = None,
        *,
        random_effects: Role | None = None,
        level: float = 0.95,
    ) -> Effect:
        """Estimate the conditional mean of the outcome: for a 0/1 outcome, a probability.

        Parameters
        ----------
        new_data : data frame or 2-D array, optional
            Rows whose columns are matched by name. By default, the training rows.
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
        index, rows = self._encode_rows(new_data, random_effects)
        estimand = annotate_new_groups("Mean outcome", rows)
        return self._build_means(rows).summarize_rows(index, estimand, level)

    def noise_sd(self, new_data: Table | None = None, *, level: float = 0.95) -> Effect:
        """Estimate the noise's standard deviation in each row, excluding any known precision.

        Parameters
        ----------
        new_data : data frame or 2-D array, optional
            Rows whose columns are matched by name. By default, the training rows.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Effect
            Indexed like the rows.
        """
        return self._estimate_noise(*self._encode_rows(new_data, None), level)

    def build_subgroup_inputs(self, arm: Hashable | None) -> SubgroupInputs:
        if arm is not None:
            raise InputError("This fit has no treatment. Omit arm=.")
        means = self._build_covariate_function().compute_mean()
        weight = np.ones(len(self.inputs.covariates))
        rows = self._select_reported_rows(self.inputs.covariates, weight > 0, None)
        return SubgroupInputs(
            rows, means, weight, "estimated means", self._estimate_group_means, Query()
        )

    # Hidden from type checkers, which would otherwise accept every attribute name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("ate", "cate", "gate", "projection", "curve"):
                raise NoTreatmentError(
                    f"This fit has no treatment, and so no {name}(). Use predict(), or fit bcf for "
                    "effects."
                )
            return super().__getattribute__(name)

    def _encode_rows(
        self, new_data: Table | None, random_effects: Role | None
    ) -> tuple[pd.Index, Rows]:
        if new_data is None:
            reject_new_row_roles(random_effects=random_effects)
            return self.inputs.covariates.index, self._fitted_rows
        frame = self.inputs.schema.read_frame(new_data)
        return frame.index, self.inputs.encode_rows(frame, random_effects)

    def _build_model_terms(self, part_index: int) -> tuple[Term, ...]:
        forest = select_part_draws(self.forests, part_index)["mean"]
        return Term(forest), *self._build_smooth_terms(part_index)

    def _build_row_function(self) -> PosteriorFunction:
        return self._build_means(self._fitted_rows)

    def _build_covariate_function(self) -> PosteriorFunction:
        return self.inputs.marginalize_groups(self._build_row_function())

    def _estimate_group_means(self, groups: Grouping, query: Query) -> Effect:
        function, (group, labels) = self._build_covariate_function(), groups
        _, draws = function.compute_averages(group, np.ones(len(group)), self.inputs.run.seed)
        return Effect.from_draws(draws, labels, f"Mean outcome, by {groups.name}", query.level)

    def _list_facts(self) -> dict[str, str]:
        return {
            "Estimand": "the outcome's mean given the covariates",
            "Rows": f"{len(self.inputs.covariates):,}",
        }

    def _draw_estimates(self) -> dict[str, Draws]:
        if self.inputs.likelihood.has_identity_link:
            return {}
        weight = np.ones(len(self.inputs.covariates))
        (average,) = self._build_row_function().compute_averages(np.zeros(len(weight), int), weight)
        return {"average": average[..., 0]}

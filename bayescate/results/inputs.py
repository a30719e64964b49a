"""The inputs that a Bayesian fit stores, and the encoding of new rows to match them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayescate.data.groups import NEW_GROUP, Groups
from bayescate.data.missing import DroppedRows
from bayescate.data.schema import Schema
from bayescate.data.table import Role, resolve_role
from bayescate.data.values import Outcome
from bayescate.errors import InputError
from bayescate.kernels.chains import Schedule
from bayescate.results.likelihood import AbstractLikelihood
from bayescate.results.smooth_basis import SmoothBasis
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows
from bayescate.runtime.stored_classes import store_as
from bayescate.trees.features import Features

SAMPLERS = {
    "warm_start": "grow-from-root, then MCMC",
    "gfr": "grow-from-root",
    "mcmc": "MCMC",
}


@store_as("run")
@dataclass(frozen=True)
class Run:
    """How the draws are made."""

    sampler: str
    schedule: Schedule
    seed: int
    prior_only: bool = False

    def __str__(self) -> str:
        schedule = self.schedule
        sweeps = f"sweeps={schedule.sweeps}, " if schedule.sweeps else ""
        thin = f"thin={schedule.thin}, " if schedule.thin > 1 else ""
        return (
            f"{SAMPLERS[self.sampler]}; chains={schedule.chains}, {sweeps}"
            f"warmup={schedule.warmup}, draws={schedule.draws}, {thin}seed={self.seed}"
        )


@store_as("sampler_inputs")
@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """The fitted rows and the run's settings.

    Attributes
    ----------
    group
        Each row's index in `groups`.
    precision
        The rows' known precisions, relative to their harmonic mean.
    likelihood_reason
        Why the data selected `likelihood`, if they did.
    smooth_basis
        The basis of the smooth terms, if there are any. They belong to the model's first part.
    """

    likelihood: AbstractLikelihood
    outcome: Outcome
    covariates: pd.DataFrame
    schema: Schema
    features: Features
    run: Run
    groups: Groups | None = None
    group: Int[np.ndarray, " rows"] | None = None
    precision: Float[np.ndarray, " rows"] | None = None
    dropped: DroppedRows | None = None
    likelihood_reason: str | None = None
    smooth_basis: SmoothBasis | None = None

    @cached_property
    def rows(self) -> Rows:
        """The fitted rows."""
        return Rows(self.features, self.group, columns=self._build_columns(self.covariates))

    def list_parts(self) -> list["Inputs"]:
        """List the inputs of the model's independent parts."""
        parts = self.likelihood.list_parts(self.outcome)
        return [
            replace(self, likelihood=part.likelihood, outcome=part.outcome, smooth_basis=basis)
            for part, basis in zip(parts, (self.smooth_basis, None), strict=False)
        ]

    def get_covariate_bins(
        self, rows: Int[np.ndarray, " chosen"]
    ) -> tuple[Int[np.ndarray, "covariates chosen"], int]:
        """Return the covariates' bins at `rows`, and the number of ordered covariates."""
        start = len(self.schema.leading_widths)
        return np.asarray(self.features.bins)[start:, rows], self.features.num_ordered - start

    def marginalize_groups(self, function: PosteriorFunction) -> PosteriorFunction:
        """Average over the random effects, for a question about the covariates."""
        if self.groups is None or not self.groups.is_marginalized:
            return function
        group = np.asarray(function.rows.group)
        rows = function.rows._replace(group=np.full_like(group, NEW_GROUP))
        return replace(function, rows=rows, cluster=group)

    def take(self, rows: Bool[np.ndarray, " rows"]) -> "Inputs":
        """Keep some rows, with the coding that was learnt from all."""
        return replace(
            self,
            outcome=replace(self.outcome, values=self.outcome.values[rows]),
            covariates=self.covariates[rows],
            features=self.features.select_rows(rows),
            group=None if self.group is None else self.group[rows],
            precision=None if self.precision is None else self.precision[rows],
        )

    def encode_rows(
        self,
        frame: pd.DataFrame,
        random_effects: Role | None,
        leading: Int[np.ndarray, "features rows"] | int = 1,
    ) -> Rows:
        """Encode new rows. Without group labels, each is taken to be from a new group."""
        features, group = (
            self.schema.encode(frame, leading),
            self._encode_groups(frame, random_effects),
        )
        return Rows(features, group, columns=self._build_columns(frame))

    def _encode_groups(
        self, frame: pd.DataFrame, random_effects: Role | None
    ) -> Int[np.ndarray, " rows"] | None:
        if self.groups is None:
            if random_effects is not None:
                raise InputError("This fit has no random effects; leave out random_effects=.")
            return None
        if random_effects is None and self.groups.name not in frame.columns:
            return np.full(len(frame), NEW_GROUP)
        role = self.groups.name if random_effects is None else random_effects
        return self.groups.encode(resolve_role(frame, "random_effects", role))

    def _build_columns(self, frame: pd.DataFrame) -> dict[str, Float[np.ndarray, "basis rows"]]:
        basis = self.smooth_basis
        return {} if basis is None else basis.build_columns(self.schema.covariates, frame)


def reject_new_row_roles(**roles: Role | None) -> None:
    for name, value in roles.items():
        if value is not None:
            raise InputError(f"{name}= is for new rows; the fitted rows keep their own.")


def annotate_new_groups(estimand: str, rows: Rows) -> str:
    count = 0 if rows.group is None else np.sum(rows.group == NEW_GROUP)
    return f"{estimand} (averaged over groups for {count:,} rows)" if count else estimand

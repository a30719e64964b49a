"""The roles of a frequentist estimator that adjusts for covariates."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayescate.data.missing import DroppedRows, expand_row_mask
from bayescate.data.reported import MIN_CLUSTERS, ReportedRows
from bayescate.data.sampling import encode_labels, read_sampling_weights
from bayescate.data.table import MIN_ROWS, Names, Roles, to_name_list
from bayescate.data.treatment import BinaryTreatment, ContinuousTreatment, MultiArmTreatment
from bayescate.data.values import Outcome, describe_role, to_finite_floats
from bayescate.errors import InputError
from bayescate.learners.averages import Design
from bayescate.runtime.stored_classes import store_as

AnyTreatment = BinaryTreatment | MultiArmTreatment | ContinuousTreatment


@store_as("observations", is_retained="kept", treatment_values="received", input_covariates="given")
@dataclass(frozen=True, eq=False, repr=False)
class Observations:
    """The validated rows, excluding those that were dropped or have zero weight.

    Attributes
    ----------
    treatment_values
        Each row's arm index, with the control as 0, or its continuous treatment.
    design
        The weights, normalised to a mean of one, and the clusters.
    values
        The values of each optional role that was provided.
    input_covariates, is_retained
        The covariates of every input row, and the mask of the retained rows.
    has_normal_intervals
        Whether averages get plain normal intervals, as in fits saved in formats 1 to 4.
    has_detected_clusters
        Whether the clusters are groups that were found to share their treatment, or matched sets.
    """

    outcome: Outcome
    treatment: AnyTreatment
    treatment_values: Int[np.ndarray, " rows"] | Float[np.ndarray, " rows"]
    covariates: pd.DataFrame
    categorical: tuple[Hashable, ...]
    design: Design
    values: dict[str, pd.Series]
    input_covariates: pd.DataFrame
    is_retained: Bool[np.ndarray, " given"]
    dropped: DroppedRows | None = None
    has_normal_intervals: bool = False
    has_detected_clusters: bool = False

    @classmethod
    def from_roles(
        cls,
        roles: Roles,
        categorical: Names | None,
        read_treatment: Callable[[pd.Series], AnyTreatment],
    ) -> "Observations":
        frame, values = roles.covariates, roles.values
        weight = read_sampling_weights(values.get("weights"), len(frame))
        if (is_retained := weight > 0).sum() < MIN_ROWS:
            raise InputError(
                f"{is_retained.sum()} rows have any weight; a fit takes at least {MIN_ROWS}."
            )
        is_complete = is_retained.all()
        values = {role: v.copy() if is_complete else v[is_retained] for role, v in values.items()}
        outcome_values = Outcome.from_series(values.pop("outcome"))
        treatment_series = values.pop("treatment")
        coding = read_treatment(treatment_series)
        treatment_values = (
            to_finite_floats("treatment", treatment_series)
            if isinstance(coding, ContinuousTreatment)
            else coding.encode(treatment_series).astype(np.int32)
        )
        design = _build_design(weight[is_retained], values.get("cluster"))
        retained_frame = frame if is_complete else frame[is_retained]
        columns = outcome_values, coding, treatment_values, retained_frame
        names = tuple(to_name_list(categorical))
        input_rows = expand_row_mask(roles.dropped, frame, is_retained)
        observations = cls(*columns, names, design, values, *input_rows, roles.dropped)
        observations._check_clusters()
        return observations

    @cached_property
    def levels(self) -> pd.Index:
        """The arms' labels, the control first. Empty for a continuous treatment."""
        labels = () if isinstance(self.treatment, ContinuousTreatment) else self.treatment.levels
        return pd.Index(list(labels), name=self.treatment.name)

    @property
    def stratum(self) -> Int[np.ndarray, " rows"]:
        """The labels by which folds are stratified."""
        values = self.treatment_values
        return values if len(self.levels) else np.zeros(len(values), np.int32)

    @cached_property
    def assignment_codes(self) -> Int[np.ndarray, " rows"]:
        """Integer codes of what was assigned: the instrument or, without one, the treatment."""
        return pd.factorize(self.values.get("instrument", self.treatment_values), False, False)[0]

    def replace_clusters(self, cluster: Int[np.ndarray, " rows"]) -> "Observations":
        """Return a copy with these clusters, if each arm has enough of them; otherwise `self`."""
        design = Design(self.design.weight, cluster, int(cluster.max()) + 1)
        clustered = replace(self, design=design, has_detected_clusters=True)
        return clustered if min(clustered._count_clusters()) >= MIN_CLUSTERS else self

    def get_reported_rows(self, arm: int = 1) -> ReportedRows:
        """Return the rows on which the contrast of `arm` with the control is reported."""
        levels = self.levels.tolist()
        arms = {levels[k]: self.treatment_values == k for k in ((0, arm) if levels else ())}
        return ReportedRows(
            self.input_covariates, self.is_retained, self.categorical, arms, self.design.cluster
        )

    def _count_clusters(self) -> list[int]:
        """Count the clusters in each stratum."""
        cluster, strata = np.asarray(self.design.cluster), range(max(len(self.levels), 1))
        return [len(np.unique(cluster[self.stratum == index])) for index in strata]

    def _check_clusters(self) -> None:
        if self.design.cluster is None:
            return
        description = describe_role("cluster", self.values["cluster"])
        levels = self.levels.tolist() or [None]
        for level, cluster_count in zip(levels, self._count_clusters(), strict=True):
            if cluster_count < MIN_CLUSTERS:
                location = "" if level is None else f" in the arm {level!r}"
                raise InputError(
                    f"{description} has {cluster_count} labels{location}. Clustered standard "
                    f"errors need at least {MIN_CLUSTERS}, and many more to be reliable."
                )


def _build_design(weight: Float[np.ndarray, " rows"], cluster: pd.Series | None) -> Design:
    if cluster is None:
        return Design(weight / weight.mean())
    cluster_indices = encode_labels("cluster", cluster)
    return Design(weight / weight.mean(), cluster_indices, int(cluster_indices.max()) + 1)

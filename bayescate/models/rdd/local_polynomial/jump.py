"""One local polynomial fit on NumPy arrays: its checks, its padding and its compiled program."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bayescate.backend.devices import use_host
from bayescate.errors import InputError, check_count, check_number, check_option
from bayescate.inference.intervals import ErrorShape
from bayescate.learners import KERNELS, CutoffData, Estimates, LocalFit, local_jump
from bayescate.learners.local_polynomial.bandwidth import EXTRA_ORDERS
from bayescate.learners.local_polynomial.jump import MAX_ORDER
from bayescate.learners.local_polynomial.windows import Kernel
from bayescate.models.rdd.local_polynomial.clusters import estimate_cluster_variance
from bayescate.models.rdd.local_polynomial.column_order import order_covariates
from bayescate.models.rdd.local_polynomial.heavy_tails import (
    compute_distant_event_square,
    correct_variance,
)
from bayescate.models.rdd.local_polynomial.linear_form import LinearForm
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.runtime.programs import CompiledFunction
from bayescate.runtime.stored_classes import store_as

_MIN_PADDED_ROWS = 512
_MAX_DOUBLED_ROWS = 2**16
# Below this, compiling for another size would take longer than passing over idle rows.
_MIN_TRIMMED_ROWS = 2**18
_ROUNDING_TOLERANCE = 1e-12


class JumpArguments(NamedTuple):
    """The array arguments of `local_jump`. A bandwidth is NaN if it is to be chosen."""

    data: CutoffData
    kernel: Kernel
    bandwidth: Float[np.ndarray, ""]
    bias_bandwidth: Float[np.ndarray, ""]
    replicates_rdrobust: Bool[np.ndarray, ""]


def compute_jump(arguments: JumpArguments, order: int) -> LocalFit:
    return local_jump(**arguments._asdict(), order=order)


_LOCAL_JUMP = CompiledFunction(compute_jump, float64=True)


def compute_jump_on_host(arguments: JumpArguments, order: int) -> LocalFit:
    """Run `local_jump` on the CPU. One fit is many small float64 steps, too few for a GPU."""
    with use_host():
        return jax.tree.map(np.asarray, _LOCAL_JUMP(arguments, order=order))


@store_as("jump")
@dataclass(frozen=True, eq=False)
class Jump:
    """The effect at a cutoff, in the outcome's units. Pairs are untreated, then treated.

    The attributes not listed here are as in `learners.LocalFit`.

    Attributes
    ----------
    estimate, std_error : float
        The conventional estimate and its standard error.
    corrected, robust_std_error : float
        The bias-corrected estimate, and a standard error that counts the correction's noise. Unless
        the preset is "rdrobust", it allows for few clusters, rare events and heavy tails.
    bandwidth, bias_bandwidth : float
        h and b, in the running variable's units.
    degrees_of_freedom : float
        Those of the robust interval's t distribution. Infinite without clusters.
    """

    estimate: float
    corrected: float
    std_error: float
    robust_std_error: float
    bandwidth: float
    bias_bandwidth: float
    first_stage: Estimates
    rows_within: tuple[int, int]
    clusters_within: tuple[int, int]
    kept: Bool[np.ndarray, " covariates"]
    error_terms: Float[np.ndarray, " terms"] | None
    degrees_of_freedom: float = np.inf

    def compute_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Compute the robust confidence interval, which is centred on the corrected estimate.

        Parameters
        ----------
        level : float, default 0.95
            Its coverage.

        Returns
        -------
        tuple of float
        """
        lower, upper = ErrorShape(self.degrees_of_freedom).compute_limits(
            self.corrected, self.robust_std_error, level
        )
        return float(lower), float(upper)

    @property
    def p_value(self) -> float:
        """The p-value of the robust test of no jump."""
        shape = ErrorShape(self.degrees_of_freedom)
        return float(shape.compute_p_value(self.corrected, self.robust_std_error))


@store_as("local_smoother")
@dataclass(frozen=True)
class Smoother:
    """The checked options of a local polynomial fit. With no bandwidth, both are chosen.

    Attributes
    ----------
    one_bandwidth
        A chosen h also serves as b.
    preset
        As in `local_polynomial`.
    """

    kernel: str = "triangular"
    order: int = 1
    bandwidth: float | None = None
    bias_bandwidth: float | None = None
    one_bandwidth: bool = False
    preset: str | None = None

    def __post_init__(self) -> None:
        check_option("kernel", self.kernel, list(KERNELS))
        if self.preset is not None:
            check_option("preset", self.preset, ["rdrobust"])
        check_count("order", self.order, 0, MAX_ORDER)
        if self.bandwidth is not None:
            check_number("bandwidth", self.bandwidth, 0)
        if self.bias_bandwidth is not None:
            check_number("bias_bandwidth", self.bias_bandwidth, 0)
            if self.bandwidth is None:
                raise InputError("bias_bandwidth= needs bandwidth= too. Omit both to choose them.")

    def fit(self, data: CutoffData) -> Jump:
        """Fit the rows that have a positive weight, or say why they are not enough."""
        output = compute_jump_on_host(self.prepare_arguments(data), int(self.order))
        jump = self.build_jump(output, data)
        if self.one_bandwidth and self.bandwidth is None:
            return replace(self, bandwidth=jump.bandwidth).fit(data)
        return jump

    def prepare_arguments(self, data: CutoffData) -> JumpArguments:
        """Validate, sort and pad the rows, and order the covariates."""
        self.check_rows(data)
        data = data._replace(covariates=data.covariates[:, order_covariates(data)])
        bandwidths = np.array([self.bandwidth, self.bias_bandwidth], float)
        radius = max(self.bandwidth or np.inf, self.bias_bandwidth or 0)
        rows, (h, b) = _sort_and_pad(data, radius), bandwidths
        return JumpArguments(rows, KERNELS[self.kernel], h, b, np.array(self.preset is not None))

    def build_jump(self, output: LocalFit, data: CutoffData) -> Jump:
        """Convert the NumPy output of `local_jump` on `data`, or say why it has no estimate."""
        jump = _convert_to_jump(output, order_covariates(data))
        self._check_covariate_count(jump)
        if self.preset is None and np.isfinite(jump.robust_std_error):
            jump = self._correct_std_error(jump, data)
        _check_std_error(jump, data)
        return jump

    def compute_weights(self, data: CutoffData, bandwidth: float) -> Float[np.ndarray, " rows"]:
        """Each row's own weight times the kernel's."""
        return data.weight * KERNELS[self.kernel](data.distance, bandwidth)

    def check_rows(self, data: CutoffData) -> None:
        """Reject rows with too few distinct values of the running variable for these fits."""
        has_weight, order = data.weight > 0, self.order
        if self.bandwidth is None:
            purpose = f"to choose a bandwidth for order={order}. Give bandwidth=, or lower order=."
            _require_distinct(data, has_weight, order + EXTRA_ORDERS + 1, purpose)
            return
        for extra, width in ((1, self.bias_bandwidth or self.bandwidth), (0, self.bandwidth)):
            purpose = f"within {width:g} of the cutoff for order={order}. Widen the bandwidth."
            _require_distinct(
                data, self.compute_weights(data, width) > 0, order + extra + 1, purpose
            )

    def build_linear_form(
        self, jump: Jump, data: CutoffData, indices: Int[np.ndarray, " window"]
    ) -> LinearForm:
        """Express `jump` by the rows at `indices`, which are those within h or b."""
        outcome = data.outcome[indices] - data.outcome[indices[0]]
        first_stage = float(jump.first_stage.estimate)
        return LinearForm(
            data.distance[indices],
            data.assigned[indices],
            (outcome - jump.estimate * data.treatment[indices]) / first_stage,
            data.covariates.T.take(indices, axis=1)[jump.kept].T,
            data.weight[indices],
            KERNELS[self.kernel],
            int(self.order),
            jump.bandwidth,
            jump.bias_bandwidth,
            compute_distant_event_square(data, indices) / first_stage**2,
        )

    def _correct_std_error(self, jump: Jump, data: CutoffData) -> Jump:
        """Apply the small-sample corrections, for clusters and then for heavy tails."""
        radius = max(jump.bandwidth, jump.bias_bandwidth)
        indices = np.flatnonzero(self.compute_weights(data, radius) > 0)
        form = self.build_linear_form(jump, data, indices)
        variance, design_effects = jump.robust_std_error**2, np.ones(2)
        if data.cluster is not None and jump.error_terms is not None:
            clustered = estimate_cluster_variance(form, data.cluster[indices], form.multipliers)
            variance, design_effects = clustered.variance, clustered.design_effects
            terms = np.bincount(clustered.clusters, clustered.terms, len(jump.error_terms))
            jump = replace(jump, error_terms=terms, degrees_of_freedom=clustered.degrees_of_freedom)
        variance = correct_variance(form, variance, design_effects)
        return replace(jump, robust_std_error=float(np.sqrt(variance)))

    def _check_covariate_count(self, jump: Jump) -> None:
        rows, covariates = sum(jump.rows_within), int(jump.kept.sum())
        if covariates and rows <= covariates + 2 * (self.order + 1):
            raise InputError(
                f"The covariates fit all {rows:,} rows within the bandwidth exactly. Use fewer, "
                "or pass select_covariates=True."
            )


def _check_std_error(jump: Jump, data: CutoffData) -> None:
    rounding_error = _ROUNDING_TOLERANCE * np.std(data.outcome, where=data.weight > 0)
    if rounding_error < jump.robust_std_error < np.inf:
        return
    causes = ["the outcome does not vary there, or is fitted exactly"]
    causes += ["the treatment does not jump"] * bool(np.any(data.treatment != data.assigned))
    causes += ["a side has one cluster or no rows to spare"] * (data.cluster is not None)
    raise InputError(
        f"The rows near the cutoff give no standard error: {'; or '.join(causes)}. Check the "
        "data, or give a wider bandwidth=."
    )


def estimate_jump(
    distance: Float[np.ndarray, " rows"],
    treated: Bool[np.ndarray, " rows"],
    outcome: Float[np.ndarray, " rows"],
    preset: str | None = None,
) -> Jump:
    """Fit local lines to a sharp design's validated values. Too few rows raise `InputError`."""
    covariates, weight = np.empty((len(distance), 0)), np.ones(len(distance))
    data = CutoffData(distance, treated, outcome, treated, covariates, weight)
    return Smoother(preset=preset).fit(data)


def get_padded_row_count(num_rows: int) -> int:
    """Use few distinct sizes, since one compilation costs as much as hundreds of fits."""
    if num_rows > _MAX_DOUBLED_ROWS:
        return strategy.get_padded_rows(num_rows)
    return max(_MIN_PADDED_ROWS, 1 << (num_rows - 1).bit_length())


def pad_matrix(matrix: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "more wider"]:
    rows, columns = matrix.shape
    step = 4 if columns <= 8 else 8
    padded = np.zeros((get_padded_row_count(rows), -(-columns // step) * step))
    padded[:rows, :columns] = matrix
    return padded


def pad_vector(values: np.ndarray, dtype: type = float) -> np.ndarray:
    return pad_axis(np.asarray(values, dtype), get_padded_row_count(len(values)))


def _require_distinct(
    data: CutoffData, rows: Bool[np.ndarray, " rows"], min_count: int, purpose: str
) -> None:
    treated, untreated = (
        len(np.unique(data.distance[rows & side])) for side in (data.assigned, ~data.assigned)
    )
    if min(treated, untreated) < min_count:
        raise InputError(
            f"There are {treated:,} treated and {untreated:,} untreated distinct values of the "
            f"running variable, and each side needs {min_count} {purpose}"
        )


def _sort_and_pad(data: CutoffData, radius: float) -> CutoffData:
    """Sorted, and with few more than the rows that have weight and lie within `radius`."""
    used = (data.weight > 0) & (np.abs(data.distance) <= radius)
    indices = np.argsort(np.where(used, data.distance, np.inf))
    if data.cluster is None:  # Fits that share clusters need error terms of one length.
        indices = indices[: max(_MIN_TRIMMED_ROWS, 1 << int(used.sum() - 1).bit_length())]
    data = data._replace(weight=data.weight * used)
    data = jax.tree.map(lambda values: np.asarray(values)[indices], data)
    return CutoffData(
        pad_vector(data.distance),
        pad_vector(data.assigned, bool),
        pad_vector(data.outcome),
        pad_vector(data.treatment),
        pad_matrix(data.covariates),
        pad_vector(data.weight),
        None if data.cluster is None else pad_vector(data.cluster, np.int32),
    )


def _convert_to_jump(output: LocalFit, column_order: Int[np.ndarray, " covariates"]) -> Jump:
    estimate, corrected, std_error, robust_std_error = map(float, output.effect)
    return Jump(
        estimate,
        corrected,
        std_error,
        robust_std_error,
        float(output.bandwidth),
        float(output.bias_bandwidth),
        jax.tree.map(float, output.first_stage),
        tuple(output.rows_within.tolist()),
        tuple(output.clusters_within.tolist()),
        np.asarray(output.kept)[np.argsort(column_order)],
        None if output.error_terms is None else np.asarray(output.error_terms),
    )

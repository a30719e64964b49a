"""The problem of a Bayesian estimator: kernels and data in, draws out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt, UInt32

from bayescate.backend.devices import count_bytes
from bayescate.data.propensity import PropensityCoding
from bayescate.kernels import AbstractKernel, Data, Linear, Schedule, Trace, WarmStart, sample
from bayescate.kernels.base import Prefixed
from bayescate.kernels.chains import Sampler
from bayescate.kernels.driver import drive, store_forests
from bayescate.kernels.footprint import (
    count_pool_bytes,
    estimate_chain_bytes,
    get_basis_size,
    list_forests,
)
from bayescate.kernels.tabulation import sample_tabulated
from bayescate.models import padding
from bayescate.models.builders import CONTRAST, INSTRUMENT, IS_NONZERO, LINEAR
from bayescate.models.problem import AbstractProblem, to_key
from bayescate.results.likelihood import PART_PREFIXES
from bayescate.results.namespace import get_special_functions
from bayescate.results.smooth_basis import BASIS_SIZE, SMOOTH
from bayescate.runtime import strategy
from bayescate.runtime.padding import pad_axis
from bayescate.trees.features import Features

# Beyond about this many rows, a table of leaf sums is larger than the nodes that it replaces.
_MAX_TABULATED_ROWS = 2**15


class PropensityStage(eqx.Module):
    """A regression of the treatment, whose clipped fit gives the main model its propensity.

    Attributes
    ----------
    mask
        The rows that it learns from.
    """

    kernel: AbstractKernel
    coding: PropensityCoding
    mask: Bool[Array, " rows"]
    seed: UInt32[np.ndarray, " 2"]
    schedule: Schedule = eqx.field(static=True)
    has_arms: bool = eqx.field(static=True)


class Problem(AbstractProblem):
    """Everything that a run needs. Whatever depends on the data or the seed is an array.

    Attributes
    ----------
    hurdle
        A model of the column `IS_NONZERO`. If there is one, `kernel` describes only those rows.
    is_tabulated
        Whether `run` returns each forest's leaf sums at some rows, in place of its nodes.
    query_bins
        Those rows, if they are not the data's.
    """

    kernel: Sampler
    data: Data
    seed: UInt32[np.ndarray, " 2"]
    schedule: Schedule = eqx.field(static=True)
    propensity: PropensityStage | None = None
    hurdle: Sampler | None = None
    is_tabulated: bool = eqx.field(static=True, default=False)
    query_bins: UInt[np.ndarray, "features entries"] | None = None

    def run(self) -> "Output":
        if not self.is_tabulated:
            return _run_stages(self, sample)
        return _run_stages(self, functools.partial(sample_tabulated, query_bins=self.query_bins))

    def run_single(self, progress: bool) -> "Output":
        return _run_stages(self, functools.partial(drive, progress=progress))

    def copy_to_host(self, output: "Output") -> "Output":
        return store_forests(output)

    def tabulate_forests(
        self, query_bins: UInt[np.ndarray, "features rows"] | None = None
    ) -> "Problem":
        """Return the problem whose fit can predict only at `query_bins`, or at the data's rows."""
        if query_bins is not None:
            query_bins = padding.pad_bins(query_bins, strategy.get_padded_rows(query_bins.shape[1]))
        tabulated = replace(self, is_tabulated=True, query_bins=query_bins)
        return tabulated if tabulated._num_entries <= _MAX_TABULATED_ROWS else self

    def add_smooth_term(self, basis: Float[np.ndarray, "basis rows"]) -> Self:
        """Add a regression on `basis`. A basis of zeros changes no other draw."""
        # It is updated first, so that the trees start from its residuals.
        add_regression = functools.partial(Prefixed, Linear(SMOOTH, SMOOTH, np.float32(1)))
        if isinstance(self.kernel, WarmStart):
            kernel: Sampler = WarmStart(*map(add_regression, (self.kernel.first, self.kernel.main)))
        else:
            kernel = add_regression(self.kernel)
        columns = self.data.columns | {SMOOTH: pad_axis(basis, self.data.features.num_rows)}
        return replace(self, kernel=kernel, data=replace(self.data, columns=columns))

    @classmethod
    def pad_missing_terms(cls, problems: Sequence[Self]) -> list[Self]:
        is_needed = any(SMOOTH in problem.data.columns for problem in problems)
        zeros = np.zeros((BASIS_SIZE, 1), np.float32)
        return [
            each.add_smooth_term(zeros) if is_needed and SMOOTH not in each.data.columns else each
            for each in problems
        ]

    def estimate_bytes(self) -> int:
        stages = [(kernel, self.schedule) for kernel in (self.kernel, self.hurdle) if kernel]
        if self.propensity is not None:
            stages.append((self.propensity.kernel, self.propensity.schedule))
        total = count_bytes(self.data)
        for kernel, schedule in stages:
            draw_bytes = sum(
                4 * get_basis_size(forest, self.data) * self._num_entries
                if self.is_tabulated
                else count_pool_bytes(forest, self.data)
                for forest in list_forests(kernel)
            )
            # Draws are held in the loop, in the output, and in the output of the previous stack.
            chain_bytes = estimate_chain_bytes(kernel, self.data) + 3 * schedule.draws * draw_bytes
            total += schedule.chains * chain_bytes
        return total

    @classmethod
    def pad_to_common_shape(cls, problems: Sequence[Self]) -> list[Self]:
        """Pad rows and histogram widths; in a study, the trees' capacities too.

        More rows change only the rounding. The others change which random numbers are drawn.
        """
        padded = list(problems)
        for indices in padding.group_features([problem.data.features for problem in problems]):
            group = cls.pad_missing_terms([problems[index] for index in indices])
            template = padding.find_common_features([problem.data.features for problem in group])
            # Only a study tabulates, and its capacities differ only as defaults that follow the
            # number of rows. Elsewhere they may be the caller's choice.
            tabulated = [problem for problem in group if problem.is_tabulated]
            capacities = padding.find_max_capacities([problem.kernel for problem in tabulated])
            stages = [problem.propensity for problem in tabulated if problem.propensity]
            stage_capacities = padding.find_max_capacities([stage.kernel for stage in stages])
            num_entries = max(problem._num_entries for problem in group)
            for index, problem in zip(indices, group, strict=True):
                padded[index] = problem._pad_data(template, num_entries)
                if problem.is_tabulated:
                    padded[index] = padded[index]._set_capacities(capacities, stage_capacities)
        return padded

    def _pad_data(self, template: Features, num_entries: int) -> Self:
        data, stage, query_bins = self.data, self.propensity, self.query_bins
        data = replace(data, features=padding.widen_features(data.features, template))
        if data.features.num_rows < template.num_rows:
            data = pad_data(data, template.num_rows)
            stage = stage and replace(
                stage, mask=pad_axis(np.asarray(stage.mask), template.num_rows)
            )
        if query_bins is not None:
            query_bins = padding.pad_bins(query_bins, num_entries).astype(template.bins.dtype)
        return replace(self, data=data, propensity=stage, query_bins=query_bins)

    def _set_capacities(self, main: dict[str, int], propensity: dict[str, int]) -> Self:
        stage = self.propensity
        stage = stage and replace(stage, kernel=padding.set_capacities(stage.kernel, propensity))
        kernel, hurdle = padding.set_capacities((self.kernel, self.hurdle), main)
        return replace(self, kernel=kernel, hurdle=hurdle, propensity=stage)

    @property
    def _num_entries(self) -> int:
        return self.data.features.num_rows if self.query_bins is None else self.query_bins.shape[1]


class Output(NamedTuple):
    """The main model's trace and, if it was estimated, the propensity's scores and trace."""

    trace: Trace
    propensity: Float[Array, " rows"] | None = None
    propensity_trace: Trace | None = None


Driver = Callable[[Sampler, Data, PRNGKeyArray, Schedule], Trace]


def _run_stages(problem: Problem, driver: Driver) -> Output:
    data, stage = problem.data, problem.propensity
    if stage is None:
        return Output(_run_parts(problem, data, driver))
    scaled_treatment = 2 * data.columns[CONTRAST]
    treatment = replace(data, outcome=scaled_treatment, mask=stage.mask, precision=np.float32(1))
    stage_trace = driver(stage.kernel, treatment, to_key(stage.seed), stage.schedule)
    scores = stage.coding.convert_fitted(stage_trace.mean_fitted)
    data = add_propensity(data, stage.coding, scores, stage.has_arms)
    return Output(_run_parts(problem, data, driver), scores, stage_trace)


def _run_parts(problem: Problem, data: Data, driver: Driver) -> Trace:
    key, schedule = to_key(problem.seed), problem.schedule
    if problem.hurdle is None:
        return driver(problem.kernel, data, key, schedule)
    is_nonzero = data.columns[IS_NONZERO]
    trace = driver(problem.kernel, replace(data, mask=is_nonzero), key, schedule)
    indicator = replace(data, outcome=is_nonzero.astype(np.float32))
    hurdle = driver(problem.hurdle, indicator, to_key(~problem.seed), schedule)
    draws, info = (
        first | {PART_PREFIXES[1] + name: value for name, value in second.items()}
        for first, second in zip(trace[:2], hurdle[:2], strict=True)
    )
    return trace._replace(draws=draws, info=info)


def compute_mean_contrast[Scores: (np.ndarray, Array)](scores: Scores, has_arms: bool) -> Scores:
    """Convert propensity scores, on the scale of `PropensityCoding`, to the contrast's mean."""
    return get_special_functions(scores).ndtr(scores) - 0.5 if has_arms else scores / 2


def add_propensity(
    data: Data, coding: PropensityCoding, scores: Float[Array, " rows"], has_arms: bool
) -> Data:
    """Make the propensity feature 0, and part of the linear basis; in NumPy or in JAX."""
    arrays, contrast = scores.__array_namespace__(), data.columns[CONTRAST]
    linear = arrays.stack([arrays.ones_like(contrast), contrast, *coding.compute_basis(scores)])
    features = data.features.replace_first_feature(coding.encode(scores))
    instrument = contrast - compute_mean_contrast(scores, has_arms)
    columns = data.columns | {LINEAR: linear, INSTRUMENT: instrument.astype(np.float32)}
    return replace(data, features=features, columns=columns)


def pad_data(data: Data, num_rows: int) -> Data:
    """Add masked rows, in NumPy."""
    by_row = {name: getattr(data, name) for name in ("outcome", "mask", "columns", "precision")}
    padded = jax.tree.map(lambda values: pad_axis(values, num_rows), by_row)
    return replace(data, features=data.features.pad_rows(num_rows), **padded)

"""Prepare, run, finish: the three steps behind every public estimator."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
from jaxtyping import Float, UInt32

from bayescate.backend.devices import translate_memory_errors
from bayescate.errors import normalize_keywords, raise_warnings
from bayescate.kernels import AbstractKernel, Data, WarmStart
from bayescate.kernels.chains import Sampler
from bayescate.models.builders import CONTRAST, GROUP, IN_ARM, IS_NONZERO
from bayescate.models.footprint import check_chains
from bayescate.models.options import get_role_alternatives
from bayescate.models.prior import Stage
from bayescate.models.sampler_problem import Problem, pad_data
from bayescate.results.base import Fit as BaseFit
from bayescate.results.inputs import Inputs
from bayescate.results.smooth_basis import compute_observed_basis
from bayescate.runtime import strategy

KernelFactory = Callable[[Stage], AbstractKernel]

_RESOLUTION = np.float32(1e-3)


@dataclass(frozen=True, repr=False)
class Prepared[Fit: BaseFit]:
    """Validated, scaled and binned input: a problem to run, and a function that builds its fit.

    Attributes
    ----------
    reduce_problem
        Turns `problem` into the one that a study runs, whose output may be smaller. Its fit need
        answer only `warnings`, and `ate()` and `cate()` or else `predict()` at the data's rows.
    """

    problem: Any
    build: Callable[[Any], Fit]
    progress: bool = False
    reduce_problem: Callable[[Any], Any] = lambda problem: problem

    def finish(self, output: Any) -> Fit:
        """Make the fit from the output of `run`. Its `warnings` are listed, not raised."""
        return self.build(self.problem.copy_to_host(output))

    def fit(self) -> Fit:
        """Run on all cores, and finish."""
        remedy = "Fit a sample of the rows, or fit under jax.default_device with a CPU."
        with translate_memory_errors("The fit", remedy):
            return self.finish(self.problem.run_single(self.progress))


class Estimator[**Arguments, Fit: BaseFit](Protocol):
    """A function that returns a fit. `prepare` takes the same arguments, and does not run."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Fit: ...

    def prepare(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Prepared[Fit]: ...


def estimator[**Arguments, Fit: BaseFit](
    prepare: Callable[Arguments, Prepared[Fit]],
) -> Estimator[Arguments, Fit]:
    """Make the public function from its first step."""
    signature = inspect.signature(prepare)
    alternatives = get_role_alternatives(signature.parameters) | {"random_state": "seed="}
    normalized_prepare = normalize_keywords(prepare, alternatives)

    @functools.wraps(prepare)
    def estimate(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Fit:
        fit = normalized_prepare(*args, **kwargs).fit()
        raise_warnings(fit.warnings)
        return fit

    (fit_type,) = signature.return_annotation.__args__
    vars(estimate).update(
        prepare=normalized_prepare, __signature__=signature.replace(return_annotation=fit_type)
    )
    return cast(Estimator[Arguments, Fit], estimate)


def inherit_parameters[Function: Callable[..., object]](
    source: Callable[..., object],
) -> Callable[[Function], Function]:
    """Complete a NumPy-style docstring's Parameters section with the entries of `source`.

    Entries are put in the signature's order. The function's own take precedence.
    """

    def complete_docstring(function: Function) -> Function:
        if function.__doc__ and source.__doc__:  # python -OO removes them.
            head, entries, tail = _split_docstring(function)
            entries = _split_docstring(source)[1] | entries
            section = "".join(entries[name] for name in inspect.signature(function).parameters)
            function.__doc__ = head + section + tail
        return function

    return complete_docstring


def _split_docstring(function: Callable[..., object]) -> tuple[str, dict[str, str], str]:
    """Return the text before the parameters' entries, those entries by name, and the rest."""
    head, heading, rest = (inspect.getdoc(function) or "").partition("Parameters\n----------\n")
    section, separator, tail = rest.partition("\nReturns\n")
    entries = re.finditer(r"^(\w+) :.*\n(?: .*\n)*", section, re.MULTILINE)
    return head + heading, {entry[1]: entry[0] for entry in entries}, separator + tail


def derive_stage_seed(seed: int, stage: int) -> UInt32[np.ndarray, " 2"]:
    """Key data for one stage of a run."""
    return np.random.SeedSequence(seed, spawn_key=(1, stage)).generate_state(2)


def make_problem(
    factories: Sequence[KernelFactory],
    inputs: Inputs,
    contrast: Float[np.ndarray, " rows"] | None = None,
    bases: Mapping[str, Float[np.ndarray, "basis rows"]] | None = None,
) -> Problem:
    """Pad the rows to one of a few sizes, mask the padding, and make the run's kernels.

    `factories` has one entry for each of ``inputs.list_parts()``.
    """
    run, num_rows = inputs.run, inputs.features.num_rows
    columns: Any = dict(bases or {}) | ({} if inputs.group is None else {GROUP: inputs.group})
    if contrast is not None:
        columns |= dict(zip(IN_ARM, (contrast <= 0, contrast > 0), strict=True))
        columns[CONTRAST] = contrast.astype(np.float32)
    precision = np.ones(num_rows) if inputs.precision is None else inputs.precision
    first, *others = inputs.likelihood.list_parts(inputs.outcome)
    if others:
        columns[IS_NONZERO] = first.mask
    outcome: Any = first.likelihood.encode_outcome(first.outcome)
    mask: Any = np.ones(num_rows, bool)
    data = Data(
        features=inputs.features,
        outcome=outcome,
        mask=mask,
        columns=columns,
        precision=(precision * (not run.prior_only)).astype(np.float32),
        resolution=_RESOLUTION,
    )
    data = pad_data(data, strategy.get_padded_rows(num_rows))

    def build_sampler(build_kernel: KernelFactory) -> Sampler:
        main = build_kernel("gfr" if run.sampler == "gfr" else "mcmc")
        check_chains(main, data, run.schedule)
        return WarmStart(build_kernel("warm"), main) if run.schedule.sweeps else main

    kernel, *hurdle = map(build_sampler, factories)
    seed = derive_stage_seed(run.seed, 0)
    problem = Problem(kernel, data, seed, run.schedule, hurdle=hurdle[0] if hurdle else None)
    if inputs.smooth_basis is None:
        return problem
    return problem.add_smooth_term(compute_observed_basis(inputs.rows.columns, contrast))

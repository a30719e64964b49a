"""Posterior functions that are computed from the values of others."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from jax.tree_util import Partial

from bayescate.results.namespace import promote_on_host
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Chunk, Values

# In units of the contrast, whose standard deviation is 1/2.
_DERIVATIVE_STEP = 2.0**-6

_Reader = Callable[..., Values]


def combine_functions(
    operation: Callable[..., Values], *functions: PosteriorFunction
) -> PosteriorFunction:
    """Apply a module-level `operation` to the values of `functions`, at the first one's rows.

    A device restores their units in float32, so keep the values near 1 and scale the result.
    """
    bounds = tuple(itertools.accumulate((len(each.terms) for each in functions), initial=0))
    operands = [(_to_pytree(each.read), each.scale, each.offset) for each in functions]
    terms = tuple(term for each in functions for term in each.terms)
    read = Partial(_Combination(operation, bounds), operands)
    return replace(functions[0], terms=terms, read=read, scale=1.0, offset=0.0)


def divide_function(function: PosteriorFunction, divisor: float) -> PosteriorFunction:
    return replace(function, scale=function.scale / divisor, offset=function.offset / divisor)


def build_difference(means: PosteriorFunction, treatment_unit: float | None) -> PosteriorFunction:
    """Return treated minus control or, given `treatment_unit`, the slope at the mean treatment."""
    step = 1.0 if treatment_unit is None else _DERIVATIVE_STEP
    read = Partial(_read_difference, _to_pytree(means.read), step)
    return replace(means, read=read, scale=means.scale / step / (treatment_unit or 1), offset=0)


def build_ratio(means: PosteriorFunction) -> PosteriorFunction:
    """Return treated over control."""
    read = Partial(_read_ratio, _to_pytree(means.read), means.offset / means.scale)
    return replace(means, read=read, scale=1, offset=0)


@dataclass(frozen=True)
class _Combination:
    """Compared by value, so that equal combinations share a compiled program."""

    operation: Callable[..., Values]
    bounds: tuple[int, ...]

    def __call__(
        self,
        operands: list[tuple[_Reader, float, float]],
        chunk: Chunk,
        contrast: float | None = None,
    ) -> Values:
        chunks = itertools.starmap(chunk.select_terms, itertools.pairwise(self.bounds))
        values = (
            offset + scale * promote_on_host(read(part, contrast=contrast))
            for (read, scale, offset), part in zip(operands, chunks, strict=True)
        )
        return self.operation(*values)


def _to_pytree(read: _Reader) -> Partial:
    return read if isinstance(read, Partial) else Partial(read)


def _read_difference(read: _Reader, step: float, chunk: Chunk) -> Values:
    return read(chunk, contrast=step / 2) - read(chunk, contrast=-step / 2)


def _read_ratio(read: _Reader, offset: float, chunk: Chunk) -> Values:
    treated, control = (offset + promote_on_host(read(chunk, contrast=arm)) for arm in (0.5, -0.5))
    return treated / control

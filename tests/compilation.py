"""The XLA options of the tests, whose time on a CPU goes mostly to compilation."""

import contextlib
from unittest import mock

import jax

from bayescate.runtime import strategy
from bayescate.runtime.strategy import get_compiler_options

_LOOP_PASSES = (
    "simplify-while-loops,small-while-loop-hoisting,"
    "while-loop-constant-sinking,while-loop-invariant-code-motion"
)
# This flag applies to eager operations and `jax.jit`. The library's options override it.
_JAX_FLAG = "jax_disable_most_optimizations"


@contextlib.contextmanager
def _use_options(get_options, flag_value):
    previous_value = jax.config.values[_JAX_FLAG]
    jax.config.update(_JAX_FLAG, flag_value)
    try:
        with mock.patch.object(strategy, "get_compiler_options", get_options):
            yield
    finally:
        jax.config.update(_JAX_FLAG, previous_value)


def disable_optimizations():
    """A context in which a CPU compiles faster, to code that runs long loops many times slower."""
    if jax.default_backend() != "cpu":
        return contextlib.nullcontext()
    options = get_compiler_options() | {"xla_backend_optimization_level": 0}
    options["xla_disable_hlo_passes"] += f",{_LOOP_PASSES}"
    return _use_options(lambda: options, True)


def enable_optimizations():
    """A context that undoes `disable_optimizations`, which changes the rounding of results."""
    return _use_options(get_compiler_options, False)


def jit_optimized(function):
    """`jax.jit` with the library's options, for a function that runs long loops."""
    return jax.jit(function, compiler_options=get_compiler_options())

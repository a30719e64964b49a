"""A result depends on the data and the seed, and not on the process, its cores or its settings."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import every_estimator as every
import jax
import numpy as np
import pytest

from bayescate.models.bart.fit import RegressionFit
from bayescate.runtime import strategy

SUBPROCESS_SCRIPT = """
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax
before = dict(jax.config.values)
import every_estimator, test_isolation
for name in sys.argv[1:]:
    print(test_isolation.encode_estimates(every_estimator.get_default_fit(name)))
assert before.items() <= jax.config.values.items()
"""


def encode_estimates(fit):
    effect = fit.predict() if isinstance(fit, RegressionFit) else fit.gate("owner")
    return effect.to_frame().to_numpy().tobytes().hex()


@pytest.mark.slow
def test_another_process_on_one_core_agrees_and_keeps_jaxs_settings():
    names = ["xbcf", "aipw", "causal_forest"]
    result = subprocess.run(
        [sys.executable, "-c", SUBPROCESS_SCRIPT, *names],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONHASHSEED": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [
        encode_estimates(every.get_default_fit(name)) for name in names
    ]


@pytest.mark.slow
# `fit_estimator`'s own filter is not thread-safe.
@pytest.mark.allow_unconverged
def test_concurrent_calls_agree_with_sequential_calls(frame, monkeypatch):
    expected = [encode_estimates(every.get_default_fit(name)) for name in every.ALL]
    settings = dict(jax.config.values)
    monkeypatch.setattr(strategy, "get_thread_count", lambda: 3)
    with ThreadPoolExecutor(6) as pool:
        actual = pool.map(
            lambda name: encode_estimates(every.fit_estimator(name, frame)), every.ALL
        )
        assert list(actual) == expected
    assert jax.config.values == settings


@pytest.mark.parametrize("scoped", [False, True])
@pytest.mark.parametrize("name", ["spline_rdd", "bart", *every.FREQUENTIST])
@pytest.mark.slow
def test_x64_mode_gives_the_same_effects(name, scoped, frame):
    default = every.get_default_fit(name)
    if not scoped:
        jax.config.update("jax_enable_x64", True)
    try:
        with jax.enable_x64():
            table = every.fit_estimator(name, frame).summary().table
    finally:
        jax.config.update("jax_enable_x64", False)
    np.testing.assert_allclose(table, default.summary().table, rtol=1e-4)

"""One interface to every public estimator, for the tests that apply to all of them."""

import functools
import inspect
import warnings

import jax
import numpy as np
import pytest
from compilation import enable_optimizations
from reference import QUICK_OPTIONS, simulate_survey

import bayescate as bc

COVARIATES = ["age", "income", "region", "owner"]
_SMALL_FOREST = bc.ForestPrior(num_trees=20)
_ARMS, _CUTOFF = {"treatment": "z"}, {"running": "score"}
_LINEAR = _ARMS | {"propensity_model": "linear", "outcome_model": "linear"}
_LEARNER = _LINEAR | {"effect_model": "linear"}

_OPTIONS = {
    "bart": {"forest": _SMALL_FOREST, "sampler": "mcmc"},
    "xbart": {"forest": _SMALL_FOREST},
    "bcf": _ARMS | {"prognostic": _SMALL_FOREST, "effect": _SMALL_FOREST, "sweeps": 2},
    "xbcf": _ARMS,
    # Without z the noise is a mixture, for which "auto" chooses a model that is slow to compile.
    "bart_rdd": _CUTOFF | {"bandwidth": 1.0, "sampler": "mcmc", "likelihood": "normal"},
    "paper": _CUTOFF | {"preset": "paper", "bandwidth": 0.3},
    "barddt": _CUTOFF | {"sampler": "gfr", "forest": _SMALL_FOREST},
    "s_bart_rdd": _CUTOFF,
    "t_bart_rdd": _CUTOFF,
    "bcf_rdd": _CUTOFF,
    "spline_rdd": _CUTOFF,
    "local_polynomial": _CUTOFF,
    "aipw": _LINEAR,
    "s_learner": _LEARNER,
    "t_learner": _LEARNER,
    "x_learner": _LEARNER,
    "r_learner": _LEARNER,
    "dr_learner": _LEARNER,
    "causal_tree": _LINEAR,
    "causal_forest": _LINEAR | {"num_trees": 50},
}


def get_estimator(name):
    return bc.bart_rdd if name == "paper" else getattr(bc, name)


ALL = list(_OPTIONS)
BAYESIAN = [name for name in ALL if "chains" in inspect.signature(get_estimator(name)).parameters]
FREQUENTIST = [name for name in ALL if name not in BAYESIAN]
WITH_ARMS = [name for name in ALL if "treatment" in _OPTIONS[name]]
WITH_CUTOFF = [name for name in ALL if "running" in _OPTIONS[name]]
CAUSAL = WITH_ARMS + WITH_CUTOFF
# The estimators whose prediction for a new row depends on its covariates.
WITH_ROW_PREDICTIONS = [name for name in ALL if name not in ("aipw", "local_polynomial")]

KNOWN_NUISANCES = {"propensity": 0.5, "arm_outcomes": {0: 2.0, 1: 4.0}}
CONVERGENCE_WARNING = "The chains have not converged"

ignore_fit_warnings = pytest.mark.filterwarnings("ignore::bayescate.BayescateWarning")


def get_options(name, **changes):
    """The arguments for a frame shaped like `simulate_survey()`."""
    defaults = {"outcome": "y", "covariates": COVARIATES} | (
        QUICK_OPTIONS if name in BAYESIAN else {}
    )
    defaults |= _OPTIONS[name]
    if "propensity" in changes:
        defaults.pop("propensity_model", None)
    return defaults | changes


def fit_estimator(name, data, **changes):
    """Fit `name`, ignoring the convergence warning: the chains of `QUICK_OPTIONS` are short."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", CONVERGENCE_WARNING, bc.BayescateWarning)
        return get_estimator(name)(data, **get_options(name, **changes))


@functools.cache
def get_default_fit(name):
    with enable_optimizations():
        return fit_estimator(name, simulate_survey())


def predict_rows(fit, data=None):
    """Return per-row predictions, or CATEs, which depend on every covariate."""
    return fit.predict(data) if hasattr(fit, "predict") else fit.cate(data)


def compute_arrays(name, data, **changes):
    """Return arrays that determine the result: a Bayesian problem's leaves, or the estimates."""
    if name in BAYESIAN:
        return jax.tree.leaves(
            get_estimator(name).prepare(data, **get_options(name, **changes)).problem
        )
    result = fit_estimator(name, data, **changes)
    by_row = [] if name == "aipw" else [result.cate()]
    return [effect.to_frame().to_numpy() for effect in (result.ate(), *by_row)]


@functools.cache
def get_default_arrays(name):
    with enable_optimizations():
        return compute_arrays(name, simulate_survey())


def assert_all_close(actual, expected, tolerance=1e-6):
    for first, second in zip(actual, expected, strict=True):
        assert np.shape(first) == np.shape(second)
        np.testing.assert_allclose(*np.float64([first, second]), tolerance, tolerance)


def fit_aipw(data, **changes):
    """Fit `aipw` with known nuisances, which needs no compilation."""
    roles = {"outcome": "y", "treatment": "z", "covariates": COVARIATES}
    return bc.aipw(data, **roles | KNOWN_NUISANCES | changes)


def get_treated_mask(name, frame):
    return frame["z"] == 1 if name in WITH_ARMS else frame["score"] >= 0

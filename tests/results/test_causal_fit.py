"""Every causal fit has the same query methods with the same options."""

import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
from saved.cases import NEW_ROWS

import bayescate as bc
from bayescate.errors import suppress_fit_warnings

QUERIES = {
    "ate": (),
    "cate": (NEW_ROWS,),
    "gate": ("owner",),
    "projection": ("age",),
    "curve": ("age",),
    "subgroup_tree": (),
}
NON_DEFAULT_OPTIONS = {
    "population": False,
    "scale": "ratio",
    "errors": "HC0",
    "method": "kernel",
    "bandwidth": 10.0,
    "arm": "unknown",
    "propensity": 0.5,
    "random_effects": "site",
}
_BAYESIAN = {"scale", "errors", "method", "bandwidth", "arm", "random_effects"}
_FREQUENTIST = {"population", "scale", "arm", "propensity", "random_effects"}
# The outcome of xbcf and bart_rdd is never negative, so they have ratios.
UNSUPPORTED_OPTIONS = {
    "xbcf": _BAYESIAN - {"scale"},
    "bcf_dose": _BAYESIAN,
    "bart_rdd": _BAYESIAN - {"scale"} | {"propensity"},
    "aipw": _FREQUENTIST,
    "dr_learner": _FREQUENTIST,
    "causal_tree": _FREQUENTIST,
    "causal_forest": _FREQUENTIST,
    "instrumental_forest": _FREQUENTIST,
    "local_polynomial": _FREQUENTIST,
}


@functools.cache
def load_fit(name):
    """Load a saved fit, which needs no compilation."""
    return bc.load(Path(__file__).parents[1] / "saved/format_1" / f"{name}.fit")


def list_subclasses(cls):
    return [each for child in cls.__subclasses__() for each in (child, *list_subclasses(child))]


@pytest.mark.parametrize("query_name", QUERIES)
def test_no_causal_fit_overrides_a_query_method(query_name):
    for cls in list_subclasses(bc.fits.CausalFit):
        assert getattr(cls, query_name) is getattr(bc.fits.CausalFit, query_name), cls


def test_every_fit_class_is_exported_and_every_causal_one_is_tested():
    assert {cls.__name__ for cls in list_subclasses(bc.fits.Fit)} <= set(bc.fits.__all__)
    concrete = {cls for cls in list_subclasses(bc.fits.CausalFit) if not inspect.isabstract(cls)}
    assert {type(load_fit(name)) for name in UNSUPPORTED_OPTIONS} == concrete


@pytest.mark.parametrize("name", UNSUPPORTED_OPTIONS)
def test_an_unsupported_option_is_rejected_by_name(name):
    for query_name, arguments in QUERIES.items():
        method = getattr(load_fit(name), query_name)
        for option in UNSUPPORTED_OPTIONS[name] & inspect.signature(method).parameters.keys():
            with pytest.raises(bc.InputError, match=f"^{option}="):
                method(*arguments, **{option: NON_DEFAULT_OPTIONS[option]})


def test_local_polynomial_accepts_errors_only_where_it_uses_scores():
    fit = load_fit("local_polynomial")
    for query_name in ("ate", "gate"):
        with pytest.raises(bc.InputError, match=r"^errors='HC0'"):
            getattr(fit, query_name)(*QUERIES[query_name], errors="HC0")
    assert (fit.projection("age", errors="HC0").std_error < fit.projection("age").std_error).all()


@pytest.mark.parametrize("name", ["xbcf", "bart_rdd", "causal_tree", "local_polynomial"])
def test_naming_the_only_treated_arm_changes_nothing(name):
    fit = load_fit(name)
    with suppress_fit_warnings():
        np.testing.assert_array_equal(fit.ate(arm=1).to_frame(), fit.ate().to_frame())


def test_ate_of_one_arm_is_its_entry_among_all_arms():
    fit = load_fit("aipw")
    effect = fit.ate(arm="z")
    np.testing.assert_allclose(effect.to_frame().iloc[0], fit.ate().to_frame().loc["z"])
    assert effect.estimand.endswith("z minus x")


@pytest.mark.parametrize("query_name", ["ate", "cate", "gate", "projection", "curve"])
def test_causal_methods_of_a_regression_raise_an_input_error(query_name):
    fit = load_fit("bart")
    assert not hasattr(fit, query_name)
    with pytest.raises(bc.InputError, match=rf"no treatment, and so no {query_name}\(\)"):
        getattr(fit, query_name)

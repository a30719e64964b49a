"""bayescate, through its public functions."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import bayescate as bc

enable_compilation_cache = bc.enable_compilation_cache


class Frames(NamedTuple):
    frame: pd.DataFrame
    new: pd.DataFrame
    one: pd.DataFrame
    roles: dict
    group: pd.Series


def prepare(data):
    roles = {"outcome": "y", "covariates": data.covariates}
    if "running" in data.frame:
        roles["running"] = "running"
    elif "z" in data.frame:
        roles["treatment"] = "z"
    return Frames(data.frame, data.new, data.new[:1], roles, data.frame["group"])


def _render_plot(plot):
    axes = plot()
    axes.figure.canvas.draw()
    from matplotlib import pyplot

    pyplot.close(axes.figure)


def _save_fit(fit):
    fit.save("fit")
    return Path("fit")


def _collect_methods(fit, data, by_row=True):
    """Return the methods that `fit` supports, by name."""
    covariate, is_causal = data.roles["covariates"][0], len(data.roles) > 2
    rows = fit.cate if is_causal else fit.predict
    methods = {}
    if by_row:
        methods["new rows"] = lambda: rows(data.new).to_frame()["estimate"].to_numpy()
        methods["one row"] = lambda: rows(data.one).to_frame()
        methods["fitted rows"] = lambda: rows().to_frame()
        methods["draws"] = lambda: rows(data.new[:200]).draws[0].to_numpy()
    if is_causal:
        methods |= {
            "ate": lambda: fit.ate().estimate,
            "gate": lambda: fit.gate(data.group).to_frame(),
            "projection": lambda: fit.projection([covariate]).to_frame(),
            "curve": lambda: fit.curve(covariate).to_frame(),
            "policy tree": lambda: bc.policy_tree(fit, depth=2).value(),
            "compare": lambda: bc.compare({"fit": fit}, data.new).to_frame(),
            "plot groups": lambda: _render_plot(fit.gate(data.group).plot),
        }
        figure = bc.plots.discontinuity if "running" in data.roles else bc.plots.overlap
        methods[f"plot {figure.__name__}"] = lambda: _render_plot(partial(figure, fit))
    if is_causal and hasattr(fit, "predict"):
        methods["predict outcomes"] = lambda: fit.predict(data.new).to_frame()
    if hasattr(fit, "forest_weights"):
        methods["forest_weights"] = lambda: fit.forest_weights(data.new[:100])
    if getattr(fit, "forests", None):
        methods["inclusion"] = fit.inclusion
    optional = ["importance", "potential_outcomes", "confounding_bound", "leaves"]
    methods |= {name: getattr(fit, name) for name in optional if hasattr(fit, name)}
    return methods | {
        "summary": lambda: str(fit.summary()),
        "InferenceData": fit.to_inference_data,
        "subgroup tree": lambda: fit.subgroup_tree().to_frame(),
        "save": lambda: _save_fit(fit),
        "load": lambda: bc.load("fit"),
    }


def _fit_bayesian(name, forest, data, settings):
    """`forest` names the argument that takes the settings' trees and prior."""
    options = dict(settings)
    prior = {key: options.pop(key, None) for key in ("alpha", "beta", "min_leaf")}
    if "trees" in options:
        options[forest] = bc.ForestPrior(num_trees=options.pop("trees"), **prior)
    if "effect_trees" in options:
        options["effect"] = bc.ForestPrior(num_trees=options.pop("effect_trees"))
    if "propensity" in options:
        options["propensity"] = "propensity"
    return _collect_methods(
        getattr(bc, name)(data.frame, **data.roles, **options, progress=False), data
    )


def _fit_frequentist(name, data, settings, by_row=True):
    return _collect_methods(getattr(bc, name)(data.frame, **data.roles, **settings), data, by_row)


bart = partial(_fit_bayesian, "bart", "forest")
xbart = partial(_fit_bayesian, "xbart", "forest")
bcf = partial(_fit_bayesian, "bcf", "prognostic")
xbcf = partial(_fit_bayesian, "xbcf", "prognostic")
bart_rdd = partial(_fit_bayesian, "bart_rdd", "prognostic")
barddt = partial(_fit_bayesian, "barddt", "forest")
s_bart_rdd = partial(_fit_bayesian, "s_bart_rdd", "forest")
t_bart_rdd = partial(_fit_bayesian, "t_bart_rdd", "forest")
bcf_rdd = partial(_fit_bayesian, "bcf_rdd", "forest")
spline_rdd = partial(_fit_bayesian, "spline_rdd", None)
aipw = partial(_fit_frequentist, "aipw", by_row=False)
local_polynomial = partial(_fit_frequentist, "local_polynomial", by_row=False)
s_learner = partial(_fit_frequentist, "s_learner")
t_learner = partial(_fit_frequentist, "t_learner")
x_learner = partial(_fit_frequentist, "x_learner")
r_learner = partial(_fit_frequentist, "r_learner")
dr_learner = partial(_fit_frequentist, "dr_learner")
causal_tree = partial(_fit_frequentist, "causal_tree")


def causal_forest(data, settings):
    known_nuisances = {"expected_outcome": "expected", "propensity": "propensity"}
    centring = known_nuisances if settings["centring"] == "given" else {}
    fit = bc.causal_forest(data.frame, **data.roles, num_trees=settings["trees"], **centring)
    fit.cate().to_frame()
    return _collect_methods(fit, data)


def compare(data, settings):
    result = bc.compare({"model": data.roles["covariates"][0]}, data.frame, **data.roles)
    result.to_frame()
    return {
        "summary": lambda: str(result.summary()),
        **{name: getattr(result, name) for name in ("toc", "qini", "gates", "clan")},
        "plot": lambda: _render_plot(result.plot),
    }


def check_rdd(data, settings):
    report = bc.check_rdd(data.frame, **data.roles, **settings)
    return {"summary": lambda: str(report), "plot": lambda: _render_plot(report.plot)}


def rdd_sensitivity(data, settings):
    result = bc.rdd_sensitivity(data.frame, **data.roles, **settings, progress=False)
    return {"plot": lambda: _render_plot(result.plot)}


def elicit_bandwidth(data, settings):
    covariates = data.roles["covariates"]
    bc.elicit_bandwidth(data.frame, "running", covariates=covariates, **settings, progress=False)
    return {}


def study(data, settings):
    design = partial(bc.simulate.nonlinear_rd, len(data.frame))
    result = bc.simulate.study(design, bc.local_polynomial, **settings, progress=False)
    return {"table": result.table, "plot": lambda: _render_plot(result.plot)}

"""stochtree. It takes frames, and codes their categories itself."""

import numpy as np
import pandas as pd
import stochtree

from timing.libraries.shared import (
    FIT_PATH,
    THREADS,
    create_prediction_methods,
    fit_surrogate_tree,
    summarise_draws,
)


def prepare(data):
    return data.to_arrays(keep_categories=True)


def _convert_schedule(settings):
    """As many sweeps and steps in all as bayescate's chains take."""
    chains, general = settings["chains"], {"num_threads": THREADS, "random_seed": 0}
    if settings["sampler"] == "gfr":
        sweeps = chains * (settings["warmup"] + settings["draws"])
        return {"num_gfr": sweeps, "num_mcmc": 0, "general_params": general | {"keep_gfr": True}}
    return {
        "num_gfr": chains * settings.get("sweeps", 0),
        "num_burnin": settings["warmup"],
        "num_mcmc": settings["draws"],
        "general_params": general | {"num_chains": chains, "keep_every": settings.get("thin", 1)},
    }


def _convert_prior(settings):
    names = {"trees": "num_trees", "alpha": "alpha", "beta": "beta", "min_leaf": "min_samples_leaf"}
    return {peer_name: settings[name] for name, peer_name in names.items() if name in settings}


def _bootstrap_averages(draws, groups):
    """Intervals for groups' averages in the population, by a Bayesian bootstrap."""
    generator = np.random.default_rng(0)

    def bootstrap_average(rows):
        weights = generator.standard_exponential(rows.shape, np.float32)
        return np.einsum("rd,rd->d", rows, weights) / weights.sum(axis=0)

    return summarise_draws(
        np.array([bootstrap_average(draws[groups == group]) for group in np.unique(groups)])
    )


def _create_fitted_row_methods(draws, data):
    def estimate_subgroups():
        return _bootstrap_averages(
            draws, fit_surrogate_tree(pd.get_dummies(data.x), draws.mean(axis=1))
        )

    return {"fitted rows": lambda: summarise_draws(draws), "subgroup tree": estimate_subgroups}


def _create_model_methods(model):
    def save():
        FIT_PATH.write_text(model.to_json())
        return FIT_PATH

    def load():
        type(model)().from_json(FIT_PATH.read_text())

    return {"summary": model.summary, "save": save, "load": load}


def bart(data, settings):
    model = stochtree.BARTModel()
    model.sample(
        data.x, data.y, mean_forest_params=_convert_prior(settings), **_convert_schedule(settings)
    )
    # It keeps every sweep or none. Dropping the warm-up leaves it no more draws to predict from.
    warmup = settings["warmup"] * (settings["sampler"] == "gfr")
    for _ in range(warmup):
        model.forest_container_mean.delete_sample(0)
    model.num_samples -= warmup
    methods = create_prediction_methods(lambda x: model.predict(x, terms="y_hat"), data)
    return (
        methods
        | _create_fitted_row_methods(model.y_hat_train[:, warmup:], data)
        | _create_model_methods(model)
    )


def bcf(data, settings):
    model, has_propensity = stochtree.BCFModel(), "propensity" in settings
    model.sample(
        data.x,
        1.0 * data.z,
        data.y,
        propensity_train=data.propensity if has_propensity else None,
        prognostic_forest_params=_convert_prior(settings),
        treatment_effect_forest_params={"num_trees": settings["effect_trees"]},
        **_convert_schedule(settings),
    )

    def predict_effects(x):
        # The effect forest never splits on the propensity, so any value spares predicting it.
        return model.predict(x, np.ones(len(x)), np.full(len(x), 0.5), terms="cate")

    draws = model.tau_hat_train
    averages = {
        "ate": lambda: _bootstrap_averages(draws, np.zeros(len(draws)))[0],
        "gate": lambda: _bootstrap_averages(draws, data.group),
    }
    return (
        create_prediction_methods(predict_effects, data)
        | averages
        | _create_fitted_row_methods(draws, data)
        | _create_model_methods(model)
    )


def barddt(data, settings):
    """Alcantara, Hahn, Carvalho and Lopes's leaf basis, whose third coefficient is the effect."""
    x, z = data.running / data.running.std(), data.z
    trees = settings["trees"] + settings.get("effect_trees", 0)
    prior = {"num_trees": trees, "min_samples_leaf": 20, "max_depth": 20}
    prior |= {"sample_sigma2_leaf": False, "sigma2_leaf_init": np.eye(4) * 0.1 / trees}
    basis = np.column_stack([z * x, (1 - z) * x, z, np.ones(len(z))])
    model = stochtree.BARTModel()
    model.sample(
        data.x.assign(running=x),
        data.y,
        basis,
        mean_forest_params=prior,
        **_convert_schedule(settings),
    )

    def predict_effects(rows):
        third = np.tile([0.0, 0.0, 1.0, 0.0], (len(rows), 1))
        return model.predict(rows.assign(running=0.0), third, terms="y_hat") - model.y_bar

    return create_prediction_methods(predict_effects, data) | _create_model_methods(model)

"""bartz. It has no grow-from-root, so it takes an MCMC step in place of each sweep."""

from pathlib import Path

import bartz
import jax
import numpy as np

from timing.libraries.shared import FIT_PATH, create_prediction_methods


def prepare(data):
    arrays = data.to_arrays()
    names = [name for name in ("x", "new", "y", "z") if getattr(arrays, name) is not None]
    return arrays._replace(**{name: np.float32(getattr(arrays, name)) for name in names})


def _get_chain_count(settings):
    return settings["chains"] if settings["chains"] > 1 else None


def bart(data, settings):
    model = bartz.Bart(
        data.x.T,
        data.y,
        num_trees=settings["trees"],
        num_chains=_get_chain_count(settings),
        n_burn=settings.get("sweeps", 0) + settings["warmup"],
        n_save=settings["draws"],
        n_skip=settings.get("thin", 1),
        printevery=None,
    )
    jax.block_until_ready(jax.live_arrays())

    def save():
        model.dump(FIT_PATH)
        return FIT_PATH

    methods = create_prediction_methods(
        lambda x: np.asarray(model.predict(x.T, kind="mean_samples")).T, data
    )
    return methods | {"save": save, "load": lambda: bartz.Bart.load(FIT_PATH)}


def bcf(data, settings):
    short = {"num_trees": 50, "num_chains": 2, "n_burn": 400, "n_save": 75, "n_skip": 8}
    probit = bartz.Bart(data.x.T, data.z, outcome_type="binary", printevery=None, **short)
    # It cannot thin, so the steps that bayescate skips lengthen its warm-up.
    skipped = settings["draws"] * (settings["thin"] - 1)
    model = bartz.bcf.bcf(
        data.x,
        data.y,
        data.z,
        pihat_train=np.asarray(probit.predict(data.x.T, kind="mean")),
        num_trees_mu=settings["trees"],
        num_trees_tau=settings["effect_trees"],
        num_chains=_get_chain_count(settings),
        nskip=settings["sweeps"] + settings["warmup"] + skipped,
        ndpost=settings["draws"],
    )
    jax.block_until_ready(jax.live_arrays())

    def predict_effects(x):
        draws = model.predict(x, pihat_test=np.full(len(x), 0.5, np.float32))["tau"]
        return np.asarray(draws).reshape(-1, len(x)).T

    def save():
        model.save_npz("fit.npz")
        return Path("fit.npz")

    saving = {"save": save, "load": lambda: bartz.bcf.bcf.load_npz("fit.npz")}
    return create_prediction_methods(predict_effects, data) | saving

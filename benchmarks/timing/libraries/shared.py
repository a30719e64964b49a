"""Wrappers that compute bayescate's results from a peer's output."""

import os
import pickle
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))
LIGHTGBM = {"verbose": -1, "n_jobs": THREADS}
FIT_PATH = Path("fit")


def summarise_draws(draws):
    """Find each row's interval from (rows, draws), and return its mean."""
    np.quantile(draws, [0.025, 0.975], axis=-1)
    return draws.mean(axis=-1)


def create_prediction_methods(predict, data):
    """The methods of a Bayesian model whose `predict` gives (rows, draws)."""
    return {
        "new rows": lambda: summarise_draws(predict(data.new)),
        "one row": lambda: summarise_draws(predict(data.new[:1]).reshape(1, -1)),
        "draws": lambda: predict(data.new[:200]).T,
    }


def fit_surrogate_tree(x, estimates):
    """Each row's leaf in scikit-learn's tree, under the defaults of `subgroup_tree`."""
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(max_depth=3, min_samples_leaf=max(20, len(x) // 50))
    return tree.fit(x, estimates).apply(x)


def create_pickle_methods(model):
    def save():
        FIT_PATH.write_bytes(pickle.dumps(model))
        return FIT_PATH

    return {"save": save, "load": lambda: pickle.loads(FIT_PATH.read_bytes())}

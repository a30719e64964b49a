"""Pruning of subgroup trees."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayescate as bc
from bayescate.errors import suppress_fit_warnings


def test_pruning_keeps_a_weak_split_that_leads_to_strong_ones():
    cells = pd.DataFrame({"a": np.tile([0, 0, 1, 1], 100), "b": np.tile([0, 1, 0, 1], 100)})
    cells["z"] = np.arange(400) // 4 % 2
    effect = 5.0 * (cells["a"] != cells["b"]) + 0.1 * cells["a"]
    cells["y"] = cells["z"] * effect + np.random.default_rng(0).normal(size=400)
    fit = bc.aipw(cells, "y", "z", covariates=["a", "b"], propensity=0.5, outcome_model="linear")
    assert len(fit.subgroup_tree().to_frame()) == 4


@pytest.mark.parametrize("scenario", ["none", "uneven noise", "clusters", "levels"])
@pytest.mark.slow
def test_scores_are_rarely_split_under_the_null(scenario):
    def has_split(seed):
        rng = np.random.default_rng(seed)
        unit = np.arange(1000) // (20 if scenario == "clusters" else 1)
        a, shock = rng.normal(size=(2, 1000))[:, unit]
        data = pd.DataFrame({"a": a, "z": rng.integers(2, size=1000), "unit": unit})
        data["kind"] = pd.Categorical(rng.integers(30 if scenario == "levels" else 2, size=1000))
        data["y"] = data["z"] * shock + rng.normal(size=1000) * np.exp(
            a * (scenario == "uneven noise")
        )
        known = {"propensity": 0.5, "arm_outcomes": {0: 0.0, 1: 0.0}, "cluster": "unit"}
        with suppress_fit_warnings():
            tree = bc.aipw(data, "y", "z", covariates=["a", "kind"], **known).subgroup_tree()
        return len(tree.to_frame()) > 1

    assert sum(map(has_split, range(40))) <= stats.binom.ppf(0.999, 40, 0.05)

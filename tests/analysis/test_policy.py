import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from reference import QUICK_OPTIONS, simulate_step_effect
from scipy import stats

import bayescate as bc
from bayescate.analysis import policy_search
from bayescate.analysis.policy_search import PolicySearch
from bayescate.data.schema import Schema
from bayescate.results.partition import Partition

DATA = simulate_step_effect(1500)
ROLES = {"outcome": "y", "treatment": "z", "covariates": ["age", "income", "region", "owner"]}
KNOWN = {"propensity": "chance", "outcome_model": "linear"}


@pytest.fixture(scope="module")
def fit():
    return bc.dr_learner(DATA, **ROLES, **KNOWN, effect_model="linear")


def list_splits(frame):
    for _, values in frame.items():
        levels = values.dropna().unique()
        if values.dtype.kind == "f":
            below = [values <= cut for cut in levels]
            yield from [*below, *(mask | values.isna() for mask in below)]
        else:
            for size in range(1, len(levels)):
                yield from map(values.isin, itertools.combinations(levels, size))


def search_exhaustively(splits, rewards, rows, depth, min_leaf):
    if rows.sum() < min_leaf:
        return -np.inf
    best = max(0, rewards[:, rows].sum(axis=1).max())
    for left in splits if depth else []:
        sides = rows & left, rows & ~left
        best = max(
            best, sum(search_exhaustively(splits, rewards, s, depth - 1, min_leaf) for s in sides)
        )
    return best


@pytest.mark.parametrize(
    ("depth", "arms", "min_leaf"), [(0, 1, 1), (1, 2, 5), (2, 1, 1), (2, 1, 9), (2, 3, 4)]
)
def test_the_search_matches_brute_force(depth, arms, min_leaf, monkeypatch):
    for seed in range(5):
        monkeypatch.setattr(policy_search, "_PAIR_BATCH_SIZE", 1 + seed)
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(
            {
                "many": rng.integers(12, size=60) / 3,
                "gaps": rng.choice([1.0, 2.0, 3.0, np.nan], 60),
                "flat": 1.0,
                "kind": rng.choice(list("abcd"), 60),
            }
        )
        rewards = rng.normal(size=(arms, 60))
        schema = Schema.from_table(frame, frame, None, None, 64)
        root = PolicySearch(schema, schema.encode(frame).bins, rewards, min_leaf).find_best_tree(
            depth
        )
        leaf_index = Partition.from_root(frame, schema, root).assign_leaves(frame)
        result = pd.DataFrame(rewards.T).groupby(leaf_index).sum().max(axis=1).clip(lower=0).sum()
        splits = [mask.to_numpy() for mask in list_splits(frame)]
        assert result == pytest.approx(
            search_exhaustively(splits, rewards, np.ones(60, bool), depth, min_leaf)
        )
        assert np.bincount(leaf_index).min() >= min_leaf


def test_a_many_level_category_is_split_by_its_rewards():
    frame = pd.DataFrame({"kind": pd.Categorical(np.arange(400) % 40)})
    rewards = np.where(np.arange(400) % 40 % 3, 1.0, -1.0)
    schema = Schema.from_table(frame, frame, None, None, 64)
    root = PolicySearch(schema, schema.encode(frame).bins, rewards[None], 1).find_best_tree(2)
    np.testing.assert_array_equal(
        Partition.from_root(frame, schema, root).assign_leaves(frame), rewards > 0
    )


@pytest.mark.parametrize("learn_from", ["scores", "cate"])
def test_the_value_is_the_mean_of_held_out_scores(fit, learn_from):
    test = simulate_step_effect(1500, seed=1)
    tree = bc.policy_tree(fit, 1, 1.0, data=test, learn_from=learn_from, outcome_model="linear")
    net, treats = bc.aipw(test, **ROLES, **KNOWN).scores() - 1, tree.action(test)
    gains = pd.DataFrame({"no one": treats * net, "everyone": (treats - 1) * net})
    np.testing.assert_allclose(
        [tree.value().estimate, tree.value().std_error], [gains.mean(), gains.sem()]
    )
    np.testing.assert_allclose(tree.to_frame()["net_effect"], net.groupby(treats).mean())
    assert tree.rules().startswith("age <= ") and tree.rules().endswith(": treat")
    assert "do not treat" in tree.plot().texts[-2].get_text()
    plt.close("all")


def test_a_search_among_noise_has_no_held_out_gain():
    def compute_gain_z_score(seed):
        fit = bc.aipw(
            simulate_step_effect(400, seed, step=0),
            **ROLES,
            propensity="chance",
            arm_outcomes={0: 0.0, 1: 0.0},
        )
        value = bc.policy_tree(fit, max_bins=16).value()
        return value.estimate.iloc[0] / value.std_error.iloc[0]

    assert stats.kstest([compute_gain_z_score(seed) for seed in range(100)], "norm").pvalue > 0.001


def test_costs_beyond_every_effect_give_the_simple_policies(fit):
    for cost, simple in [(100, "no one"), (-100, "everyone")]:
        tree = bc.policy_tree(fit, cost=cost)
        assert len(tree.to_frame()) == 1 and (tree.action() == (cost < 0)).all()
        assert tree.summary().facts[f"Gain over treating {simple}"] == "none: that is this policy"
    by_owner = bc.policy_tree(fit, cost=200 * DATA["owner"] - 100)
    assert by_owner.rules() == "owner = 0: treat\nowner = 1: do not treat"


@pytest.mark.slow
@pytest.mark.allow_unconverged
@pytest.mark.unoptimized
def test_per_row_costs_apply_to_the_rows_in_a_strip():
    fit = bc.bart_rdd(
        DATA,
        "jumped",
        "score",
        covariates=["owner"],
        bandwidth=0.5,
        sampler="mcmc",
        **QUICK_OPTIONS,
    )
    assert (
        bc.policy_tree(fit, cost=200 * DATA["owner"] - 100).action(DATA).eq(1 - DATA["owner"]).all()
    )


def test_several_arms_are_each_assigned_where_best():
    rng = np.random.default_rng([0, 2])
    data = DATA.assign(z=rng.choice(["none", "call", "visit"], 1500))
    best = np.where(data["owner"], "call", "visit")
    data["y"] = 2.0 * (data["z"] == best) + rng.normal(size=1500)
    fit = bc.aipw(data, **ROLES, control="none", outcome_model="linear", propensity_model="linear")
    assert (bc.policy_tree(fit, 1).action() == best).all()
    costly_tree = bc.policy_tree(fit, 1, cost={"call": 1, "visit": 3})
    assert (costly_tree.action() == np.where(data["owner"], "call", "none")).all()
    assert costly_tree.value().estimate.index[-1] == "giving everyone visit"


def test_fitted_rows_in_the_evaluation_data_warn(fit):
    with pytest.warns(bc.BayescateWarning, match="not held out"):
        bc.policy_tree(fit, data=DATA, outcome_model="linear")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 3}, "depth must be"),
        ({"cost": np.nan}, "finite"),
        ({"cost": "prise"}, "no column 'prise'"),
        ({"cost": {2: 1.0}}, "must map the arms 1"),
        ({"learn_from": "cate"}, "needs data="),
        ({"holdout": 0.5, "data": DATA}, "omit holdout"),
        ({"holdout": 1e-9}, "no rows"),
    ],
)
def test_invalid_options_are_rejected(fit, options, message):
    with pytest.raises(bc.InputError, match=message):
        bc.policy_tree(fit, **options)

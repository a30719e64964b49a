"""Test data, and NumPy reference implementations of the library's compiled functions."""

import numpy as np
import pandas as pd
from scipy import stats

from bayescate.trees import Features

QUICK_OPTIONS = {"chains": 2, "warmup": 10, "draws": 20, "progress": False}


def simulate_survey(n=600, seed=0):
    """Mixed covariates, a treatment z with effect 1 + 2 owner, and a jump of 2 at score 0."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n),
            "income": np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(size=n)),
            "region": rng.choice(["north", "south", "east", "west"], n),
            "owner": rng.integers(0, 2, n),
            "score": rng.uniform(-1, 1, n),
        },
        index=pd.Index(rng.permutation(n) * 3, name="person"),
    )
    frame["z"] = (rng.random(n) < 0.3 + frame["age"] / 200).astype(int)
    frame["y"] = (
        frame["age"] / 20
        + frame["region"].isin(["north", "west"])
        + frame["z"] * (1 + 2 * frame["owner"])
        + 2 * (frame["score"] >= 0)
        + rng.normal(0, 0.5, n)
    )
    return frame


def simulate_step_effect(n, seed=0, step=2.0):
    """An effect that rises by `step` past age 40: of z on y, and of score >= 0 on jumped."""
    rng = np.random.default_rng([seed, 1])
    frame = simulate_survey(n, seed).drop(columns="y").fillna({"income": 1.0})
    frame = frame.assign(chance=0.3 + frame["age"] / 200, effect=step * (frame["age"] > 40))
    untreated = frame["age"] / 20 + frame["region"].isin(["north", "west"]) + rng.normal(size=n)
    frame["y"] = untreated + frame["z"] * frame["effect"]
    frame["jumped"] = untreated + frame["score"] + (frame["score"] >= 0) * frame["effect"]
    return frame


def draw_features(rng, rows, ordered=(30, 2), levels=(5, 40), narrow_width=4):
    """Ordered columns, the first with missing values, then categorical ones."""
    bins = [rng.integers(index > 0, count + 1, rows) for index, count in enumerate(ordered)]
    bins += [rng.integers(0, count, rows) for count in levels]
    return Features(
        np.array(bins, np.min_scalar_type(max(ordered + levels))),
        num_ordered=len(ordered),
        ordered_width=max(ordered, default=0) + 1,
        category_width=max(levels, default=0),
        has_missing=bool(ordered),
        num_narrow=sum(count < narrow_width for count in ordered),
        narrow_width=narrow_width,
    )


def compute_log_evidence(residual, precision, basis, variance):
    """A leaf's marginal likelihood as one multivariate normal density."""
    covariance = np.diag(1 / precision) + basis.T @ np.diag(variance) @ basis
    return stats.multivariate_normal(cov=covariance).logpdf(residual)


def compute_left_mask(features, feature, cut, missing_left, categories):
    bins = np.asarray(features.bins[feature]).astype(int)
    if feature >= features.num_ordered:
        return np.array([int(categories[b // 32]) >> (b % 32) & 1 for b in bins], bool)
    return np.where(bins == 0, missing_left, bins <= cut)


def iterate_stored_leaves(forest, features):
    """Yield (draw, rows, coefficients, path) for each leaf; a path lists (feature, cut, side)."""
    branches, start = forest.branches, 0
    for (draw, tree), count in np.ndenumerate(forest.num_branches):
        position = {
            branches.node[branch_index]: branch_index
            for branch_index in range(start, start + count)
        }
        start += count
        pending = [(0, np.ones(features.num_rows, bool), forest.root_value[draw, tree], ())]
        while pending:
            node, rows, value, path = pending.pop()
            if node not in position:
                yield draw, rows, value, path
                continue
            branch_index, split = position[node], branches.split
            feature, cut = int(split.feature[branch_index]), int(split.cut[branch_index])
            left = compute_left_mask(
                features,
                feature,
                cut,
                split.missing_left[branch_index],
                split.categories[branch_index],
            )
            for side, reached in enumerate([left, ~left]):
                child = branches.left_child[branch_index] + side
                step = (feature, cut, side)
                pending.append(
                    (child, rows & reached, branches.child_value[branch_index, side], (*path, step))
                )


def assert_frequencies(observed, probabilities):
    """A chi-square test of counts against exact probabilities, with rare outcomes pooled."""
    assert set(observed) <= set(probabilities)
    assert np.isclose(sum(probabilities.values()), 1)
    counts = np.array([observed.get(outcome, 0) for outcome in probabilities])
    expected = counts.sum() * np.array(list(probabilities.values()))
    if (rare := expected < 10).any():
        counts, expected = (np.append(a[~rare], a[rare].sum()) for a in (counts, expected))
    assert stats.chisquare(counts, expected, sum_check=False).pvalue > 1e-4, "frequencies differ"


def assert_same_effect(first, second, **tolerance):
    np.testing.assert_allclose(first.to_frame(), second.to_frame(), **{"rtol": 0, **tolerance})

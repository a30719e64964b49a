"""Effects of 401(k) eligibility on net financial assets by income quintile: BCF and doubly robust.

python benchmarks/retirement.py 401k.csv [likelihood ...]

The file is data/401k.csv in the GitHub repository CausalAIBook/MetricsMLNotebooks. The doubly
robust scores use scikit-learn's random forests, cross-fitted in five folds.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold

import bayescate as bc

COVARIATES = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]


def compute_doubly_robust_scores(x, z, y):
    def predict(target, train, test):
        forest = RandomForestRegressor(300, min_samples_leaf=15, max_features=0.5, random_state=0)
        return forest.fit(x[train], target[train]).predict(x[test])

    scores = np.empty(len(y))
    for train, test in KFold(5, shuffle=True, random_state=0).split(x):
        control, treated = (predict(y, train[z[train] == arm], test) for arm in (0, 1))
        propensity = predict(z, train, test).clip(0.02, 0.98)
        weight = (z[test] - propensity) / (propensity * (1 - propensity))
        scores[test] = treated - control + weight * (y[test] - np.where(z[test], treated, control))
    return pd.Series(scores)


households = pd.read_csv(sys.argv[1])
quintile = pd.qcut(households["inc"], 5, labels=range(1, 6))
scores = compute_doubly_robust_scores(
    *(households[c].to_numpy() for c in (COVARIATES, "e401", "net_tfa"))
)
by_quintile = scores.groupby(quintile, observed=True).agg(["mean", "sem"])
print(f"Doubly robust: {scores.mean():.0f} ({scores.sem():.0f})\n{by_quintile.round()}")
for likelihood in sys.argv[2:] or ["auto", "normal"]:
    fit = bc.bcf(households, "net_tfa", "e401", covariates=COVARIATES, likelihood=likelihood)
    print(f"\n{likelihood=}\n{fit.summary()}\n{fit.gate(quintile).to_frame().round()}")

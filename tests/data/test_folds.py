"""Fold assignment for cross-fitting."""

import numpy as np
import pandas as pd

from bayescate.data.sampling import draw_folds


def test_folds_balance_the_arms_and_do_not_split_clusters():
    rng = np.random.default_rng(0)
    arm, cluster = 1 * (rng.random(1000) < 0.02), rng.integers(0, 200, 1000)
    counts = pd.crosstab(draw_folds(rng, 5, arm, None), arm)
    assert (counts.max() - counts.min()).max() <= 1
    fold = pd.Series(draw_folds(rng, 5, arm, cluster))
    assert fold.groupby(cluster).nunique().max() == 1
    assert np.ptp(pd.Series(cluster)[arm == 1].groupby(fold).nunique()) <= 1

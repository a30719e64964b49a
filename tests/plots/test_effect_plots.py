"""Plots of an `Effect`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayescate as bc


@pytest.fixture(params=["bcf", "xbcf"])
def fit(fits, request):
    return fits[request.param]


def test_plots_show_the_estimates(fit):
    assert fit.ate().plot().lines[1].get_xdata()[0] == fit.ate().estimate
    _, ax = plt.subplots()
    assert fit.cate().plot(ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), np.sort(fit.cate().estimate))
    plt.close("all")


@pytest.mark.parametrize("count", [45, 300])
def test_many_groups_are_drawn_beside_their_labels(count):
    labels = pd.Index([f"group {k}" for k in range(count)])
    estimates = pd.Series(np.random.default_rng(0).normal(size=count), labels)
    ax = bc.Effect.from_normal(estimates.to_numpy(), np.eye(count), labels, "Effect", 0.9).plot()
    plt.close()

    drawn, named = ax.lines[0].get_xdata(), [text.get_text() for text in ax.get_yticklabels()]
    assert len(drawn) == count
    assert len(named) == min(count, 120)
    assert {estimates.idxmin(), estimates.idxmax()} <= set(named)
    np.testing.assert_array_equal(drawn[ax.get_yticks().astype(int)], estimates[named])

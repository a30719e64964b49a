"""A fit depends only on its data and seed, and shares no state with the caller."""

import every_estimator as every
import numpy as np
import pandas as pd
import pytest
from reference import assert_same_effect


@pytest.mark.parametrize("name", every.ALL)
def test_the_fit_and_the_users_frame_are_independent(name, frame):
    user_frame = frame.copy()
    fit, default = every.fit_estimator(name, user_frame), every.get_default_fit(name)
    pd.testing.assert_frame_equal(user_frame, frame)
    user_frame.iloc[:, [0, 3, 4, 5, 6]] = 0
    if name in every.WITH_ROW_PREDICTIONS:
        assert_same_effect(every.predict_rows(fit), every.predict_rows(default))
    assert repr(fit) == repr(default)


@pytest.mark.parametrize("name", every.BAYESIAN)
def test_chains_and_draws_are_named_and_all_differ(name, frame):
    draws = every.get_default_fit(name).predict(frame[:1]).draws
    assert draws.sizes == {"chain": 2, "draw": 20, "unit": 1}
    assert len(np.unique(draws)) == 40


@pytest.mark.parametrize("name", every.ALL)
def test_a_refit_and_a_second_summary_are_the_same(name, frame):
    fit = every.get_default_fit(name)
    first, state = repr(fit), np.random.get_state()[1].copy()  # noqa: NPY002
    other = every.fit_estimator(name, frame, seed=1)
    assert repr(every.fit_estimator(name, frame)) == first == repr(fit)
    assert name == "local_polynomial" or not other.summary().table.equals(fit.summary().table)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002

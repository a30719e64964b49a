"""Nuisances that are provided or already fitted are not fitted again."""

import every_estimator as every
import numpy as np
import pytest

import bayescate as bc
from bayescate.data import columns
from bayescate.models.regressions.built_in import LearnerRegressor


def test_provided_nuisances_need_no_bins_but_the_covariates_are_still_checked(frame, monkeypatch):
    monkeypatch.setattr(columns, "choose_edges", None)
    options = {"covariates": every.COVARIATES, "propensity": 0.5, "arm_outcomes": {0: 0.0, 1: 0.0}}
    result = bc.aipw(frame, "y", "z", **options).ate().estimate
    assert result == pytest.approx(np.mean((4 * frame["z"] - 2) * frame["y"]))
    with pytest.raises(bc.InputError, match="'income' is infinite"):
        bc.aipw(frame.fillna(np.inf), "y", "z", **options)


def test_a_t_learner_fits_each_arms_outcome_once(frame, monkeypatch):
    fit_batch, options = LearnerRegressor.fit_batch, []

    def record_options(self, requests):
        options.extend(request.target.option for request in requests)
        return fit_batch(self, requests)

    monkeypatch.setattr(LearnerRegressor, "fit_batch", record_options)
    once = every.fit_estimator("t_learner", frame, outcome_model="linear", effect_model=None)
    assert sorted(options) == ["outcome_model", "outcome_model", "propensity_model"]
    twice = every.fit_estimator(
        "t_learner", frame, outcome_model="linear", effect_model=bc.learners.Unpenalised()
    )
    assert options.count("effect_model") == 2
    np.testing.assert_array_equal(once.cate().estimate, twice.cate().estimate)
    assert once.ate().estimate == twice.ate().estimate

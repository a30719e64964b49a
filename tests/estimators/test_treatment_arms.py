"""Arm labels, overlap and group effects, in every causal estimator."""

import every_estimator as every
import numpy as np
import pytest
from every_estimator import get_treated_mask, ignore_fit_warnings

import bayescate as bc


@pytest.mark.parametrize("name", every.CAUSAL)
@pytest.mark.parametrize("labels", [(False, True), (2, 1), (-1, 1), ("placebo", "drug")])
def test_any_two_labels_can_be_the_arms(name, labels, frame):
    data = frame.assign(z=np.array(labels)[1 * get_treated_mask(name, frame)])
    named = {"treatment": "z"}
    if labels != (False, True):
        with pytest.raises(bc.InputError, match="Say which is the treated one"):
            every.fit_estimator(name, data, **named)
        named["treated"] = labels[1]
    every.assert_all_close(
        every.compute_arrays(name, data, **named), every.get_default_arrays(name), 0
    )


@pytest.mark.parametrize("name", every.WITH_ARMS)
def test_the_summary_states_the_contrast(name, frame):
    fit = every.fit_estimator(name, frame.assign(z=np.where(frame["z"], "a", "b")), treated="a")
    assert fit.summary().facts["Estimand"].replace("against", "minus").count("'a' minus 'b'") == 1


@pytest.mark.parametrize("name", every.WITH_ARMS)
@pytest.mark.parametrize("is_known", [False, True])
def test_no_overlap_is_reported_with_its_share(name, is_known, frame):
    older = frame["age"] > 43
    known = {"propensity": np.where(older, 1 - 1e-8, 1e-8)} if is_known else {}
    if is_known and name == "r_learner":
        with pytest.raises(bc.InputError, match="No overlap"):
            every.fit_estimator(name, frame.assign(z=older), **known)
        return
    with pytest.warns(bc.BayescateWarning) as caught:
        fit = every.fit_estimator(name, frame.assign(z=older), **known)
    assert any("overlap" in (text := str(w.message).lower()) and "%" in text for w in caught)
    assert np.isfinite(fit.ate().to_frame()).all(axis=None)


@pytest.mark.parametrize("name", every.CAUSAL)
def test_a_group_with_one_arm_is_rejected_with_the_counts(name, frame):
    treated_only_group = get_treated_mask(name, frame) & (frame["owner"] == 1)
    with pytest.raises(bc.InputError, match=r"\d+ treated and 0 (control|untreated)"):
        every.get_default_fit(name).gate(treated_only_group)


# A spline fit has one effect for everyone.
@ignore_fit_warnings
@pytest.mark.parametrize("name", [name for name in every.CAUSAL if name != "spline_rdd"])
def test_opposite_group_effects_keep_their_signs(name, frame):
    noise = np.random.default_rng(0).normal(0, 0.3, 600)
    y = get_treated_mask(name, frame) * (4 * frame["owner"] - 2) + noise
    groups = every.fit_estimator(name, frame.assign(y=y)).gate("owner")
    assert groups.upper[0] < 0 < groups.lower[1]

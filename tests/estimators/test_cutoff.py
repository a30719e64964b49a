"""The assignment rule and mass points, in every discontinuity estimator."""

import every_estimator as every
import numpy as np
import pytest

import bayescate as bc


@pytest.mark.parametrize("name", every.WITH_CUTOFF)
def test_one_treated_row_is_rejected_with_the_counts(name, frame):
    with pytest.raises(bc.InputError, match="1 distinct values on the treated side and 599"):
        every.fit_estimator(name, frame, cutoff=frame["score"].max())


@pytest.mark.parametrize("name", every.WITH_CUTOFF)
def test_the_side_and_ties_are_explicit_and_checked(name, frame):
    data = frame.assign(score=np.where(np.arange(600) < 3, 0, frame["score"]))
    for side, sign in (("above", 1), ("below", -1)):
        for ties, z in (("treated", data["score"] >= 0), ("untreated", data["score"] > 0)):
            mirrored, rule = data.assign(score=sign * data["score"]), {"side": side, "ties": ties}
            result = every.compute_arrays(name, mirrored, treatment=z, **rule)
            every.assert_all_close(result, every.compute_arrays(name, data, ties=ties), 0)
    with pytest.raises(bc.InputError, match="disagrees with the rule score >= 0 in 3 of 600"):
        every.fit_estimator(name, data, treatment=data["score"] > 0)
    with pytest.raises(bc.InputError, match="disagrees with the rule score <= 0 in 597 of 600"):
        every.fit_estimator(name, data, treatment=data["score"] >= 0, side="below")


@pytest.mark.parametrize("name", every.WITH_CUTOFF)
def test_a_mass_point_on_the_cutoff_is_reported_and_too_few_values_are_rejected(name, frame):
    heaped = frame["score"].where(np.arange(600) >= 90, 0)
    with pytest.warns(bc.BayescateWarning) as caught:
        every.fit_estimator(name, frame.assign(score=heaped))
    assert any("90 rows lie exactly on the cutoff" in str(w.message) for w in caught)
    with pytest.raises(bc.InputError, match="2 distinct values on the treated side and 2"):
        every.fit_estimator(name, frame.assign(score=np.floor(2 * frame["score"])))

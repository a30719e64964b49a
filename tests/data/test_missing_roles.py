"""A missing role is an error, and `missing="drop"` is the same as deleting those rows."""

import every_estimator as every
import numpy as np
import pandas as pd
import pytest
from every_estimator import KNOWN_NUISANCES, fit_aipw
from reference import assert_same_effect, simulate_survey

import bayescate as bc


@pytest.fixture(scope="module")
def incomplete_frame(frame):
    """`frame`, with five inserted rows that lack the outcome, and in some cases other roles."""
    extra = simulate_survey(5, seed=1).set_axis(pd.Index([1, 4, 7, 10, 13], name="person"))
    extra = extra.assign(y=np.nan, z=[None, 1, 0, 1, 0], score=[None, None, 0.01, 0.02, -0.01])
    extra = extra.assign(region="mars").astype({"z": "Int64"})
    return pd.concat([frame[:3], extra, frame[3:]])


@pytest.mark.parametrize("name", every.ALL)
def test_a_missing_role_is_an_error_or_drops_only_its_row(name, incomplete_frame):
    with pytest.raises(bc.InputError, match=r"'y' is missing in 5 of 605 rows.*missing='drop'"):
        every.compute_arrays(name, incomplete_frame)
    user_frame = incomplete_frame.copy()
    every.assert_all_close(
        every.compute_arrays(name, user_frame, missing="drop"), every.get_default_arrays(name), 0
    )
    pd.testing.assert_frame_equal(user_frame, incomplete_frame)


@pytest.mark.parametrize("name", ["xbcf", "paper", *every.FREQUENTIST])
def test_a_fit_reports_dropped_rows_and_takes_vectors_that_include_them(
    name, incomplete_frame, frame
):
    fit, complete_fit = (
        every.fit_estimator(name, incomplete_frame, missing="drop"),
        every.get_default_fit(name),
    )
    other = "treatment in 1" if name in every.WITH_ARMS else "running variable in 2"
    assert fit.summary().facts == complete_fit.summary().facts | {
        "Dropped": f"5 of 605 rows, for missing values (outcome in 5, {other})"
    }
    if name != "aipw":
        pd.testing.assert_frame_equal(fit.cate().to_frame(), complete_fit.cate().to_frame())
    assert_same_effect(fit.gate(incomplete_frame["owner"].to_numpy()), complete_fit.gate("owner"))
    assert_same_effect(fit.projection(incomplete_frame[["age"]]), complete_fit.projection(["age"]))


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("bart", "random_effects"),
        ("bcf", "propensity"),
        ("bart_rdd", "precision"),
        ("aipw", "weights"),
        ("local_polynomial", "weights"),
    ],
)
def test_a_missing_value_in_any_role_drops_its_row(name, role, frame):
    values = (0.2 + frame["age"] % 7 / 10).where(np.arange(len(frame)) >= 4)
    with pytest.raises(bc.InputError, match="is missing in 4 of 600"):
        every.compute_arrays(name, frame, **{role: values})
    result = every.compute_arrays(name, frame, **{role: values}, missing="drop")
    every.assert_all_close(result, every.compute_arrays(name, frame[4:], **{role: values[4:]}), 0)


@pytest.mark.parametrize("name", ["aipw", "local_polynomial"])
def test_a_row_with_no_weight_may_be_incomplete(name, incomplete_frame):
    weights = 1.0 * incomplete_frame["y"].notna()
    every.assert_all_close(
        every.compute_arrays(name, incomplete_frame, weights=weights),
        every.get_default_arrays(name),
    )


def test_missing_values_do_not_hide_an_outcome_among_the_covariates(frame):
    data = frame.assign(y=frame["y"][5:], income=frame["y"])
    with pytest.raises(bc.InputError, match="'income' is the same as the outcome"):
        every.fit_estimator("aipw", data, missing="drop")


def test_dropping_nearly_every_row_is_rejected(frame):
    with pytest.raises(bc.InputError, match=r"Dropping 597 of 600 rows.* leaves 3"):
        every.compute_arrays("bart", frame.assign(y=frame["y"][:3]), missing="drop")


@pytest.mark.parametrize("name", ["t_learner", "local_polynomial"])
def test_models_are_compared_on_the_complete_rows(name, incomplete_frame, frame):
    fit = every.fit_estimator(name, simulate_survey(seed=2))
    scoring = {
        k: v for k, v in every.get_options("aipw").items() if "model" in k and "learn" in name
    }
    with bc.errors.suppress_fit_warnings():
        actual = bc.compare(
            {"fit": fit, "age": incomplete_frame["age"]},
            incomplete_frame,
            missing="drop",
            **scoring,
        )
        expected = bc.compare({"fit": fit, "age": frame["age"]}, frame, **scoring)
    pd.testing.assert_frame_equal(actual.summary().table, expected.summary().table)


def test_a_policy_takes_costs_for_every_row_that_was_passed(incomplete_frame, frame):
    fit = every.fit_estimator("aipw", incomplete_frame, missing="drop")
    actual = bc.policy_tree(fit, depth=1, cost=incomplete_frame["age"] / 20)
    expected = bc.policy_tree(every.get_default_fit("aipw"), depth=1, cost=frame["age"] / 20)
    pd.testing.assert_frame_equal(actual.summary().table, expected.summary().table)


def test_the_checks_of_a_design_drop_rows_too(incomplete_frame, frame):
    actual = bc.check_rdd(incomplete_frame, **every.get_options("local_polynomial", missing="drop"))
    expected = bc.check_rdd(frame, **every.get_options("local_polynomial"))
    for table in ("density", "balance", "placebos"):
        pd.testing.assert_frame_equal(getattr(actual, table), getattr(expected, table))


@pytest.mark.allow_unconverged
def test_bandwidths_are_elicited_and_varied_on_the_complete_rows(incomplete_frame):
    options = {"covariates": every.COVARIATES, "grid": [0.3], "replications": 1, "progress": False}
    complete = incomplete_frame.dropna(subset="score").assign(
        region=lambda f: f["region"].replace("mars", "east")
    )
    result = bc.elicit_bandwidth(
        complete.reindex(incomplete_frame.index), "score", missing="drop", **options
    )
    pd.testing.assert_frame_equal(
        result.table, bc.elicit_bandwidth(complete, "score", **options).table
    )
    varied = bc.rdd_sensitivity(
        incomplete_frame,
        **every.get_options("bart_rdd", missing="drop"),
        bandwidths=[],
        min_sides=[1],
    )
    assert varied.table["rows"].tolist() == [600, 600]
    assert varied.table["estimate"].iloc[1] == every.get_default_fit("bart_rdd").ate().estimate


@pytest.mark.allow_unconverged
def test_tables_of_refits_and_policies_report_the_dropped_rows(frame):
    # Few enough that the rows pad to the default size.
    with_missing = frame.assign(score=frame["score"].mask(np.arange(len(frame)) < 7))
    options = every.get_options("paper", missing="drop")
    results = [
        bc.rdd_sensitivity(with_missing, bandwidths=[], min_sides=[], strip_shares=[], **options),
        bc.elicit_bandwidth(
            with_missing,
            "score",
            covariates=every.COVARIATES,
            grid=[0.3],
            replications=1,
            missing="drop",
        ),
    ]
    for result in results:
        assert len(result.dropped) == 7
        for text in repr(result), result._repr_html_():
            assert "Dropped 7 of 600 rows, for missing values (running variable in 7)" in text

    other = frame.assign(y=(frame["y"] + 0.1).mask(with_missing["score"].isna()))
    tree = bc.policy_tree(fit_aipw(frame), data=other, missing="drop", **KNOWN_NUISANCES)
    assert tree.summary().facts["Dropped"].startswith("7 of 600 rows")

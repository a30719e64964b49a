"""Group labels and columns of unusual types or byte order."""

import numpy as np
import pandas as pd
import pytest
from every_estimator import KNOWN_NUISANCES, fit_aipw

import bayescate as bc
from bayescate.data.reported import ReportedRows


def test_groups_of_several_columns_are_numbered_as_pandas_numbers_them(frame):
    by = ["region", "age", "owner"]
    groups = ReportedRows(frame, np.ones(len(frame), bool), (), {}).group_rows(by, None)
    np.testing.assert_array_equal(groups.group_index, frame.groupby(by).ngroup())
    assert groups.labels.tolist() == frame.groupby(by).size().index.tolist()


def swap_byte_order(values):
    values = np.asarray(values)
    return values.astype(values.dtype.newbyteorder())


def test_big_endian_columns_vectors_arrays_and_labels_give_the_same_results(frame):
    numeric = ["age", "income", "owner", "z", "y"]
    frame = frame.assign(y=frame["y"].mask(frame["age"] == 30))
    big_endian = frame.assign(**{name: swap_byte_order(frame[name]) for name in numeric})
    big_endian.index = pd.Index(swap_byte_order(frame.index), name="person")
    assert not big_endian["age"].dtype.isnative
    default = fit_aipw(frame, missing="drop")
    expected = default.gate("owner").to_frame()

    actual = fit_aipw(big_endian, missing="drop")
    pd.testing.assert_frame_equal(actual.gate("owner").to_frame(), expected)
    pd.testing.assert_frame_equal(actual.gate(big_endian["owner"]).to_frame(), expected)
    pd.testing.assert_series_equal(actual.scores(), default.scores())
    array = swap_byte_order(frame[numeric[:3]].to_numpy(float))
    vectors = bc.aipw(
        array, big_endian["y"], swap_byte_order(frame["z"]), missing="drop", **KNOWN_NUISANCES
    )
    np.testing.assert_array_equal(vectors.gate(2).to_frame(), expected)


def test_labels_of_types_that_cannot_be_compared_are_still_labels(frame):
    labels = {"north": 1.5, "south": b"\xe9", "east": 2.5, "west": np.nan}
    mixed = frame.assign(region=pd.Series([labels[k] for k in frame["region"]], frame.index))
    actual, expected = fit_aipw(mixed).gate("region"), fit_aipw(frame).gate("region")
    assert actual.estimate.index[:3].tolist() == [1.5, 2.5, b"\xe9"]
    np.testing.assert_array_equal(
        actual.estimate, expected.estimate[["north", "east", "south", "west"]]
    )

    clusters = [age if age % 2 else b"%d" % age for age in frame["age"]]
    assert fit_aipw(frame, cluster=clusters).ate().std_error == pytest.approx(
        fit_aipw(frame, cluster="age").ate().std_error
    )


def test_bytes_among_many_numbers_are_named_as_the_cause(frame):
    scores = frame["score"].astype(object).mask(frame["age"] == 30, b"NA")
    with pytest.raises(bc.InputError, match=r"'score' looks like numbers held as text.*NA"):
        fit_aipw(frame.assign(score=scores), covariates=["age", "score"])

"""Saving and loading. The fits in `saved/` replace new fits where possible."""

import inspect
import json
import pickle
import sys
import typing
import zipfile
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
from saved import cases, make
from saved.checks import (
    SMALL_FIT_PATH,
    TESTS_DIRECTORY,
    assert_deep_equal,
    get_field_names,
    run_in_subprocess,
)

import bayescate as bc
from bayescate.data import dictionary
from bayescate.io import archive, migrations
from bayescate.io.codecs import Codec, CodecRegistry
from bayescate.io.graph import Flattener, rebuild_value
from bayescate.io.registry import CODECS
from bayescate.learners import smoother
from bayescate.models.doubly_robust import inference
from bayescate.results.base import Fit
from bayescate.runtime import stored_classes
from bayescate.trees.deep import ScoreSlopeTarget
from bayescate.trees.table import TabulatedForest

FIXTURES = sorted(TESTS_DIRECTORY.glob("saved/format_*/*.fit"))
parametrize_fixtures = pytest.mark.parametrize(
    "path", FIXTURES, ids=lambda p: f"{p.parent.name}-{p.stem}"
)


def load_fixture(path):
    if path.stem == "arrow_frame":
        pytest.importorskip("pyarrow")
    return bc.load(path)


@parametrize_fixtures
def test_a_fit_of_any_released_format_reproduces_its_recorded_estimates(path):
    actual = cases.compute_estimates(path.stem, load_fixture(path))
    expected = json.loads(path.with_suffix(".json").read_text())
    assert expected
    for method_name, numbers in expected.items():
        np.testing.assert_allclose(
            actual[method_name].ravel(), numbers, 1e-4, 1e-4, err_msg=method_name
        )
    if path.stem in cases.FRAMES:
        frame = archive.read_archive(path.with_suffix(".frame"), pd.DataFrame)
        assert_deep_equal(frame, cases.FRAMES[path.stem]())


def test_the_stored_types_and_fields_are_those_of_the_current_format():
    stored = {}
    for path in TESTS_DIRECTORY.glob(f"saved/format_{migrations.get_format_version()}/*"):
        if path.suffix == ".json":
            continue
        with zipfile.ZipFile(path) as file:
            nodes = json.loads(file.read("objects.json"))["nodes"]
        stored |= {node["type"]: set(node["fields"]) for node in nodes}
    current = {kind.name: set(kind.fields) for kind in CODECS}
    changed = {
        name: (fields, current.get(name))
        for name, fields in stored.items()
        if fields != current.get(name)
    }
    assert not changed, (
        f"Users' files hold these types with other fields (saved, now): {changed}. Add a migration "
        "to bayescate/io/migrations.py, which raises the format's version, and keep "
        "the old fixtures. See docs/saving.md."
    )
    # Only earlier formats hold `ScaledTerms` and `TunedBiasPrior`.
    new = sorted(current.keys() - stored.keys() - {"dictionary_numbers", "propensity_bias_prior"})
    assert not new, f"No fixture of this format holds {new}. Extend and run tests/saved/make.py."


def test_every_class_that_a_fit_can_hold_has_a_name():
    registered = {each.cls for each in stored_classes.STORED_CLASSES.values()}
    reached, pending = set(), [Fit, *registered]
    while pending:
        hint = pending.pop()
        pending += typing.get_args(hint)
        if (
            isinstance(hint, type)
            and hint.__module__.startswith("bayescate.")
            and hint not in reached
        ):
            reached.add(hint)
            pending += [*hint.__subclasses__(), *inspect.get_annotations(hint).values()]
    final = {
        cls for cls in reached if get_field_names(cls) is not None and not cls.__subclasses__()
    }
    # A forest's draws hold its trees packed. Only the fits inside a study hold tables.
    # `ScoreSlopeTarget` only chooses splits.
    assert final - registered == {bc.trees.Tree, TabulatedForest, ScoreSlopeTarget}


def test_a_renamed_attribute_keeps_its_stored_field(monkeypatch):
    monkeypatch.setattr(stored_classes, "STORED_CLASSES", registry := {})

    @stored_classes.store_as("span", max_value="most")
    class Range(typing.NamedTuple):
        low: int
        max_value: int

    kinds = CodecRegistry([Codec.from_stored_class("span", registry["span"])])
    flattener = Flattener(kinds)
    root = flattener.add_value(Range(1, 5))
    assert flattener.nodes == [{"type": "span", "fields": {"low": 1, "most": 5}}]
    assert rebuild_value(root, flattener.nodes, [], kinds).max_value == 5
    with pytest.raises(TypeError, match=r"no attributes .*'high'"):
        stored_classes.store_as("other", high="most")(Range)


@parametrize_fixtures
def test_a_fit_round_trips_through_a_file_and_a_pickle(path, tmp_path):
    fit = load_fixture(path)
    fit.save(tmp_path / "fit")
    assert_deep_equal(bc.load(tmp_path / "fit"), fit)
    repr(fit)  # It fills the caches, which must pickle too.
    assert_deep_equal(pickle.loads(pickle.dumps(fit)), fit)
    fit.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "fit").read_bytes()


@pytest.mark.slow
def test_fresh_fits_give_identical_results_in_a_new_process(tmp_path):
    recipes, expected = make.build_recipes(), {}
    for name in ["bcf_own_propensity", "t_bart_rdd", "causal_forest", "awkward_frame"]:
        with bc.errors.suppress_fit_warnings():
            fit = recipes[name]()
        fit.save(tmp_path / name)
        assert_deep_equal(bc.load(tmp_path / name), fit)
        expected[name] = cases.compute_all_outputs(name, fit)
    code = """
        import pathlib, pickle, sys
        import bayescate as bc
        from saved.cases import compute_all_outputs

        paths = pathlib.Path(sys.argv[1]).iterdir()
        outputs = {p.name: compute_all_outputs(p.name, bc.load(p)) for p in paths}
        pickle.dump(outputs, sys.stdout.buffer)
    """
    child = run_in_subprocess(code, tmp_path)
    assert child.returncode == 0, child.stderr.decode()
    np.testing.assert_equal(pickle.loads(child.stdout), expected)


def test_a_fit_whose_arrays_joblib_has_mapped_saves(tmp_path):
    joblib = pytest.importorskip("joblib")
    fit = bc.load(SMALL_FIT_PATH)
    joblib.dump(fit, tmp_path / "dumped")
    joblib.load(tmp_path / "dumped", mmap_mode="r").save(tmp_path / "fit")
    result = cases.compute_estimates("", bc.load(tmp_path / "fit"))
    np.testing.assert_equal(result, cases.compute_estimates("", fit))


def generate_frames():
    hours = pd.date_range("2021-11-07 04:00", periods=4, freq="h", tz="UTC")
    numbers = pd.DataFrame({"a": [np.inf, -np.inf, np.nan, -0.0], "b": range(4)})
    yield cases.build_mixed_dtype_frame()
    yield numbers[[]]
    yield numbers.set_axis(pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]), axis=1)
    yield numbers.set_axis(pd.RangeIndex(2), axis=1)
    for index in [
        pd.RangeIndex(9, 1, -2, name=("a", 1)),
        pd.Index([1, 1, 2**63 + 1, 1]),
        pd.Index(["a", "a\0b", None, "a"], object),
        pd.Index([1, True, 1.0, ("a", 1)], tupleize_cols=False),
        pd.Index([1, None, 3, 3], "Int8"),
        pd.CategoricalIndex(list("abba"), ordered=True),
        pd.interval_range(0, 4),
        pd.Index(np.array(["1500-01-01", "NaT", "9999-12-31", "2020-02-29"], "datetime64[s]")),
        pd.timedelta_range(0, periods=4, freq="2h"),
        pd.MultiIndex.from_arrays([["a", None, "a", "a"], hours]),
        hours.tz_convert("America/New_York"),
        pd.Index(hours.tz_convert("America/New_York").to_pydatetime(), object),
    ]:
        yield numbers.set_axis(index)


@pytest.mark.parametrize("frame", list(generate_frames()))
def test_frames_round_trip(frame, tmp_path):
    archive.write_archive(frame, tmp_path / "frame")
    result = archive.read_archive(tmp_path / "frame", pd.DataFrame)
    assert_deep_equal(result, frame)
    assert_deep_equal(result.index, frame.index)


@pytest.mark.parametrize("library", [ZoneInfo, dateutil.tz.gettz])
def test_a_time_zone_from_any_library_keeps_its_name_and_local_time(library, tmp_path):
    times = pd.DatetimeIndex(["2021-01-01", "2021-07-01"], tz="UTC")
    archive.write_archive(times.tz_convert(library("Europe/London")), tmp_path / "index")
    result = archive.read_archive(tmp_path / "index", pd.Index)
    assert (str(result.tz), result.hour.tolist()) == ("Europe/London", [0, 1])


def test_arrow_keeps_nan_apart_from_null_across_chunks(tmp_path):
    pa = pytest.importorskip("pyarrow")
    chunks = pa.chunked_array([pa.array([0.0, np.nan, None]).slice(1), [np.inf]])
    archive.write_archive(pd.Series(pd.arrays.ArrowExtensionArray(chunks)), tmp_path / "column")
    result = pa.array(archive.read_archive(tmp_path / "column", pd.Series).array)
    assert repr(result.to_pylist()) == "[nan, None, inf]"


def test_without_pyarrow_an_arrow_column_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(bc.InputError, match="Install pyarrow"):
        bc.load(TESTS_DIRECTORY / "saved/format_1/arrow_frame.fit")


@pytest.mark.parametrize("version", [1, migrations.get_format_version()])
def test_editing_a_constant_does_not_change_a_saved_fit(version, monkeypatch):
    def compute_all_estimates():
        directory = TESTS_DIRECTORY / f"saved/format_{version}"
        names = ["dr_learner", "aipw"]
        return [cases.compute_estimates(k, bc.load(directory / f"{k}.fit")) for k in names]

    expected = compute_all_estimates()
    monkeypatch.setattr(smoother, "_MAX_INPUT", np.float32(0.1))
    monkeypatch.setattr(smoother, "_PREDICTOR_KNOTS", 2 * smoother._PREDICTOR_KNOTS)
    monkeypatch.setattr(dictionary, "_MAX_LEVELS_IN_PRODUCTS", 1)
    monkeypatch.setattr(inference, "_DEFAULT_FLOOR", 0.4)
    monkeypatch.setattr(inference, "_SHARE_DIVISOR", 1)
    np.testing.assert_equal(compute_all_estimates(), expected)

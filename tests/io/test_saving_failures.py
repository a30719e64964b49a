"""Corrupted and unrecognised files, fits that cannot be saved, and interrupted saves."""

import dataclasses
import datetime as dt
import enum
import errno
import io
import json
import os
import pickle
import re
import signal
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from saved import make
from saved.checks import SMALL_FIT_PATH, assert_deep_equal, run_in_subprocess

import bayescate as bc
from bayescate.io import archive, migrations


def copy_with_edits(source, target, **members):
    """Copy the archive `source` to `target`, applying a function to each named member."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content, edit = old.read(name), members.get(name.partition(".")[0])
            new.writestr(name, content if edit is None else edit(content))
    return target


def test_a_truncated_file_is_rejected(tmp_path):
    content, path = SMALL_FIT_PATH.read_bytes(), tmp_path / "fit"
    for length in [*range(44, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(bc.InputError, match="damaged or truncated"):
            bc.load(path)


def test_a_flipped_bit_is_rejected_unless_the_fit_is_unchanged(tmp_path):
    content, path, fit = SMALL_FIT_PATH.read_bytes(), tmp_path / "fit", bc.load(SMALL_FIT_PATH)
    offsets, rejected_count = range(0, len(content), 13), 0
    for offset in offsets:
        corrupted = bytearray(content)
        corrupted[offset] ^= 1 << offset % 8
        path.write_bytes(corrupted)
        try:
            loaded = bc.load(path)
        except bc.InputError:
            rejected_count += 1
        else:
            assert_deep_equal(loaded, fit)
    assert rejected_count > len(offsets) / 2


def test_a_huge_declared_shape_is_rejected_before_allocation(tmp_path):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
    np.lib.format.write_array_header_1_0(header, description)
    copy_with_edits(SMALL_FIT_PATH, tmp_path / "fit", **{"0": lambda _: header.getvalue()})
    with pytest.raises(bc.InputError, match="shorter than its shape"):
        bc.load(tmp_path / "fit")


def test_a_file_of_another_format_is_rejected(tmp_path):
    path, arrays = tmp_path / "fit", io.BytesIO()
    np.savez(arrays, x=np.ones(3))
    for content, cause in [
        (b"", "is empty"),
        (b"age,income\n1,2\n", "is not a saved fit"),
        (arrays.getvalue(), "is not a saved fit"),
        (pickle.dumps(bc.load(SMALL_FIT_PATH)), "is a pickle"),
    ]:
        path.write_bytes(content)
        with pytest.raises(bc.InputError, match=cause):
            bc.load(path)
    archive.write_archive((1, 2), path)
    with pytest.raises(bc.InputError, match="holds a tuple"):
        bc.load(path)
    with pytest.raises(FileNotFoundError):
        bc.load(tmp_path / "absent")


def test_a_newer_format_raises_an_upgrade_error(tmp_path):
    newer_version = migrations.get_format_version() + 1
    path = copy_with_edits(
        SMALL_FIT_PATH, tmp_path / "fit", bayescate=lambda _: json.dumps({"format": newer_version})
    )
    with pytest.raises(bc.InputError, match=f"has format {newer_version}.*Upgrade"):
        bc.load(path)


class DirectoryCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_executes_no_code_from_the_file(tmp_path):
    marker_path, pickled = str(tmp_path / "mark"), io.BytesIO()
    np.save(pickled, np.array([DirectoryCreatingPayload(marker_path)]))
    call = {
        "root": {"node": 0},
        "arrays": 0,
        "nodes": [{"type": "os.mkdir", "fields": {"path": marker_path}}],
    }
    for members, cause in [
        ({"0": lambda _: pickled.getvalue()}, "damaged"),
        ({"objects": lambda _: json.dumps(call)}, r"the type 'os\.mkdir'"),
    ]:
        with pytest.raises(bc.InputError, match=cause):
            bc.load(copy_with_edits(SMALL_FIT_PATH, tmp_path / "fit", **members))
        assert not os.path.exists(marker_path)


def test_a_missing_field_needs_a_migration_and_never_takes_its_default(tmp_path, monkeypatch):
    def remove_kernel(content):
        return content.replace(b'"kernel":"triangular",', b"")

    def add_kernel(name, fields):
        return name, fields | {"kernel": "uniform"} if name == "local_smoother" else fields

    old = copy_with_edits(SMALL_FIT_PATH, tmp_path / "old", objects=remove_kernel)
    with pytest.raises(bc.InputError, match=r"local_smoother differ in \['kernel'\]"):
        bc.load(old)
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, add_kernel])
    fit = bc.load(old)
    assert fit.smoother.kernel == "uniform"
    # A file of the new format is not migrated again.
    smoother = dataclasses.replace(fit.smoother, kernel="epanechnikov")
    dataclasses.replace(fit, smoother=smoother).save(tmp_path / "new")
    assert bc.load(tmp_path / "new").smoother == smoother


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "fit"
    path.write_bytes(SMALL_FIT_PATH.read_bytes())
    return path


def assert_unchanged(existing_path):
    assert existing_path.read_bytes() == SMALL_FIT_PATH.read_bytes()
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_a_custom_estimator_is_rejected_unless_only_its_predictions_are_stored(existing_path):
    model = pytest.importorskip("sklearn.linear_model").LinearRegression()
    roles = make.simulate_data(), "y", "z"
    options = {"covariates": ["age"], "propensity": 0.5, "outcome_model": model}
    message = r"effects\.treated holds your own estimator, a \S*LinearRegression.*effect_model"
    with pytest.raises(bc.InputError, match=message):
        bc.t_learner(*roles, **options).save(existing_path)
    assert_unchanged(existing_path)
    fit = bc.aipw(*roles, **options)
    fit.save(existing_path)
    assert_deep_equal(bc.load(existing_path), fit)


def test_a_custom_predictor_is_named_in_the_error(existing_path):
    fit = dataclasses.replace(
        bc.load(SMALL_FIT_PATH.with_name("x_learner.fit")), effects=(lambda rows: 0,)
    )
    with pytest.raises(bc.InputError, match=r"fit\.effects holds your own code.*built-in model"):
        fit.save(existing_path)
    assert_unchanged(existing_path)


class Tenure(enum.StrEnum):
    RENTS = "rents"
    OWNS = "owns"


class DaylightSavingZone(dt.tzinfo):
    def utcoffset(self, timestamp):
        return None if timestamp is None else dt.timedelta(hours=timestamp.month in (6, 7))


@pytest.mark.parametrize(
    "label, cause",
    [
        (Tenure.OWNS, "test_saving_failures.Tenure"),
        (dt.datetime(2020, 1, 1, tzinfo=DaylightSavingZone()), "time zone"),
    ],
)
def test_an_unserialisable_label_names_its_column(label, cause, existing_path):
    fit = bc.load(SMALL_FIT_PATH)
    covariates = fit.inputs.covariates.copy()
    covariates["region"] = pd.Series([label] * len(covariates), covariates.index, object)
    fit = dataclasses.replace(fit, inputs=dataclasses.replace(fit.inputs, covariates=covariates))
    location = re.escape("fit.inputs.covariates (in 'region')")
    with pytest.raises(bc.InputError, match=f"{location} holds .*{cause}"):
        fit.save(existing_path)
    assert_unchanged(existing_path)


@pytest.mark.skipif(sys.platform != "linux", reason="It needs limits on file sizes.")
def test_a_full_disk_or_a_killed_save_leaves_the_previous_file(existing_path):
    code = """
        import os, resource, signal, sys
        import bayescate as bc

        source, target = sys.argv[1:]
        fit = bc.load(source)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for limit in (os.path.getsize(source) * 9 // 10, 5000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            try:
                fit.save(target)
            except OSError as error:
                print(error.errno, *os.listdir(os.path.dirname(target)), flush=True)
        # Now the write that exceeds the limit kills the process before any cleanup.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        fit.save(target)
    """
    child = run_in_subprocess(code, SMALL_FIT_PATH.with_name("bart_rdd.fit"), existing_path)
    assert child.stdout.decode().splitlines() == [f"{errno.EFBIG} fit"] * 2, child.stderr.decode()
    assert child.returncode == -signal.SIGXFSZ
    (partial_file,) = existing_path.parent.glob(".bayescate-*.part")
    partial_file.unlink()
    assert_unchanged(existing_path)


@pytest.mark.skipif(os.name != "posix", reason="It needs links and permissions.")
def test_saving_again_keeps_a_files_permissions_and_links(existing_path):
    link, fit = existing_path.with_name("latest"), bc.load(SMALL_FIT_PATH.with_name("aipw.fit"))
    link.symlink_to(existing_path)
    existing_path.chmod(0o600)
    fit.save(link)
    assert link.is_symlink()
    assert existing_path.stat().st_mode & 0o777 == 0o600
    assert_deep_equal(bc.load(existing_path), fit)
    assert sorted(existing_path.parent.iterdir()) == [existing_path, link]


def test_an_invalid_output_path_is_rejected(tmp_path):
    fit = bc.load(SMALL_FIT_PATH)
    for path, cause in [
        (tmp_path, "is a directory"),
        (tmp_path / "absent" / "fit", "no directory"),
        (io.BytesIO(), "not a BytesIO"),
    ]:
        with pytest.raises(bc.InputError, match=cause):
            fit.save(path)

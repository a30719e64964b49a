"""The file format: a ZIP archive of a header, the nodes, and NumPy arrays."""

import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bayescate.errors import InputError
from bayescate.io import migrations
from bayescate.io.atomic import write_atomically
from bayescate.io.codecs import UnreadableError, UnsavableError
from bayescate.io.graph import Flattener, rebuild_value
from bayescate.io.registry import CODECS
from bayescate.results.base import Fit
from bayescate.results.dispatch import FilePath, save_result

_HEADER_NAME = "bayescate.json"
_OBJECTS_NAME = "objects.json"
_FIRST_NAME_OFFSET = 30  # In any ZIP archive, so even a truncated one can be recognised.
_PROBE_BYTES = 2048
_MAX_COMPRESSION_RATIO = 0.7


def load(path: FilePath) -> Fit:
    """Open a fit that `save` wrote, in this version or an earlier one.

    Nothing that the file names is imported or run.

    Raises
    ------
    InputError
        If the file is damaged, is not a saved fit, or has a newer format.
    """
    return read_archive(path, Fit)


@save_result.register(Fit)
def write_archive(value: object, path: FilePath) -> None:
    target, flattener = _to_path(path), Flattener(CODECS)
    try:
        root = flattener.add_value(value)
    except UnsavableError as error:
        column = "" if error.column is None else f" (in {error.column!r})"
        raise InputError(
            f"This fit cannot be saved: {'.'.join(['fit', *error.path[::-1]])}{column} holds "
            f"{error}. {error.remedy}; or use pickle, whose files only the same library versions "
            "can be relied on to open. Nothing was written."
        ) from None
    objects = {"root": root, "arrays": len(flattener.arrays), "nodes": flattener.nodes}
    with write_atomically(target) as file, zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        header = {"format": migrations.get_format_version()}
        for name, content in (_HEADER_NAME, header), (_OBJECTS_NAME, objects):
            text = json.dumps(content, separators=(",", ":"), allow_nan=False)
            # A ZipInfo's date is fixed, so that the same fit gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED, 3)
        for index, array in enumerate(flattener.arrays):
            _write_array(archive, f"{index}.npy", array)


def _write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    if not array.flags.forc:
        array = array.copy("K")  # The order of the axes in memory decides how sums round.
    archive.compression = zipfile.ZIP_DEFLATED if _is_compressible(array) else zipfile.ZIP_STORED
    with archive.open(name, "w", force_zip64=array.nbytes > 2**30) as member:
        np.lib.format.write_array(member, array, allow_pickle=False)


def _is_compressible(array: np.ndarray) -> bool:
    """Test compression on a sample: padding and bin indices compress well, but floats do not."""
    if array.nbytes < _PROBE_BYTES:
        return False
    probe = array.ravel("K")[:: 1 + array.nbytes // _PROBE_BYTES].tobytes()
    return len(zlib.compress(probe, 1)) < _MAX_COMPRESSION_RATIO * len(probe)


def read_archive(path: FilePath, expected_type: type) -> Any:
    with _to_path(path).open("rb") as file:
        try:
            if not isinstance(value := _read_objects(file), expected_type):
                raise TypeError(f"it holds a {type(value).__name__}")
        except UnreadableError as error:
            raise InputError(f"{os.fspath(path)!r} {error}") from None
        except MemoryError:
            raise
        # Corruption can raise almost any exception of zipfile, zlib, json, NumPy or pandas.
        except Exception as error:
            raise InputError(
                f"{os.fspath(path)!r} is damaged or truncated ({type(error).__name__}: {error}). "
                "Copy it again, or refit and save."
            ) from error
    return value


def _read_objects(file: BinaryIO) -> Any:
    prefix = file.read(_FIRST_NAME_OFFSET + len(_HEADER_NAME))
    if prefix[_FIRST_NAME_OFFSET:] != _HEADER_NAME.encode() and not _has_header(file):
        description = {b"": "empty", b"\x80": "a pickle"}.get(prefix[:1], "not a saved fit")
        raise UnreadableError(f"is {description}. load() opens only what save() wrote.")
    with zipfile.ZipFile(file) as archive:
        version = json.loads(archive.read(_HEADER_NAME))["format"]
        migration_steps = migrations.get_migrations_since(version)
        objects = json.loads(archive.read(_OBJECTS_NAME))
        arrays = [_read_array(archive, f"{index}.npy") for index in range(objects["arrays"])]
    return rebuild_value(objects["root"], objects["nodes"], arrays, CODECS, migration_steps)


def _has_header(file: BinaryIO) -> bool:
    try:
        return _HEADER_NAME in zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile:
        return False


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        # A damaged shape would otherwise be allocated, and raise MemoryError.
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0
            if is_first_version
            else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read_header(member)
        if math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is shorter than its shape")
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
        # The checksum is compared only at the member's end.
        if member.read(1):
            raise ValueError(f"{name} is longer than its shape")
    return array


def _to_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a file's name or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()

"""Atomic file writes: the path holds either the old contents or the complete new ones."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bayescate.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path`, keeping its permissions, if the block succeeds."""
    target = Path(os.path.realpath(path))  # Write through a symbolic link.
    if not target.parent.is_dir():
        raise InputError(f"There is no directory {str(target.parent)!r}. Create it first.")
    if target.exists() and not target.is_file():
        raise InputError(f"{str(path)!r} is a directory or a device. Name a file.")
    # Unlike `tempfile`'s files, this one gets the default permissions of a new file.
    temporary_path = target.with_name(f".bayescate-{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            with suppress(OSError):  # The target may be new, or its file system lack permissions.
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)

"""Hidden folders for work in progress, which a later run deletes if their writer was killed.

A writer holds a lock on a file beside its folder. The system releases the lock when the process ends, so a folder
whose lock is free has been abandoned. Where there are no file locks, a writer deletes only its own folder.
"""

import contextlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def scratch_folder(
    parent: Path, prefix: str = ".moe-backends-", is_needed: Callable[[str], bool] = lambda name: False
) -> Iterator[Path]:
    """Yield a new folder in `parent`, and delete it afterwards. Abandoned folders with this prefix are deleted too.

    A folder is kept for as long as `is_needed` returns true for its name.
    """
    _delete_abandoned(parent, prefix, is_needed)
    while True:
        folder = parent / f"{prefix}{uuid.uuid4().hex}"
        try:
            with _lock_path(folder).open("xb") as lock:
                _acquire(lock, wait=True)
                if not _lock_path(folder).exists():  # another run deleted the file before it was locked
                    continue
                folder.mkdir()
                yield folder
                break
        finally:
            _delete(folder, is_needed)
    _delete_abandoned(parent, prefix, is_needed)  # the work may have made one unnecessary


def _delete_abandoned(parent: Path, prefix: str, is_needed: Callable[[str], bool]) -> None:
    pattern, names = re.compile(rf"({re.escape(prefix)}[0-9a-f]{{32}})(\.lock)?"), []
    with contextlib.suppress(OSError):
        names = os.listdir(parent)
    for folder in {parent / match[1] for match in map(pattern.fullmatch, names) if match}:
        try:
            with _lock_path(folder).open("r+b") as lock:
                if _acquire(lock, wait=False):
                    _delete(folder, is_needed)
        except FileNotFoundError:  # a running writer always has a lock file
            _delete(folder, is_needed)
        except OSError:  # it belongs to another user
            pass


def _delete(folder: Path, is_needed: Callable[[str], bool]) -> None:
    with contextlib.suppress(OSError):
        if not is_needed(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
        _lock_path(folder).unlink()


def _lock_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _acquire(file: BinaryIO, wait: bool) -> bool:
    """Lock the file until it is closed. Return False if another writer has the lock, or if there are no locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True

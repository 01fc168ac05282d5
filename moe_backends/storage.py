"""Writing the files that users keep."""

import os
import uuid
from pathlib import Path

CACHE_VARIABLE = "MOE_BACKENDS_CACHE"


def cache_folder() -> Path:
    """Where compiled kernels and tuning tables are. It may not exist yet."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe_backends")


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, whatever fails and however many ranks write at once."""
    check_writable(path)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)

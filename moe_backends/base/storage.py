"""Reading and writing the files that users keep."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

CACHE_VARIABLE = "MOE_BACKENDS_CACHE"


def cache_folder() -> Path:
    """Return the folder for compiled kernels and tuning tables. It may not exist yet."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe_backends")


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see either the old or the new one, despite failures and concurrent writers."""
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


def read_json(path: Path, max_mib: int = 16) -> dict[str, Any]:
    content = read_any_json(path, max_mib)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_any_json(path: Path, max_mib: int) -> object:
    with path.open("rb") as file:
        data = file.read(max_mib * 2**20 + 1)
    if len(data) > max_mib * 2**20:
        raise ValueError(f"{path} is over {max_mib} MiB, too large for a file of its kind")
    try:
        return json.loads(data, object_pairs_hook=_reject_conflicting_keys)  # json detects a BOM or UTF-16 in bytes
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) is not value and content[key] != value:
            raise ValueError(f"it gives {key} twice, as {content[key]!r} and as {value!r}")
    return content

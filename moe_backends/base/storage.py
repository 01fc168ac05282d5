"""Reading and writing the files that users keep."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_backends.base.limits import MAX_CONFIG_MIB, MAX_LISTING_MIB
from moe_backends.base.scratch import scratch_folder

CACHE_VARIABLE = "MOE_BACKENDS_CACHE"


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a path from an argument, an option or a variable, with `~` expanded. A shell does not always do that."""
    return Path(os.path.expanduser(path))


def has_trailing_slash(path: str | os.PathLike[str]) -> bool:
    """Return whether the path is written as a folder. A `Path` has already lost that information."""
    return os.fspath(path).endswith(("/", os.sep))


def output_file(path: str | os.PathLike[str]) -> Path:
    """Return the `user_path` of a file to write, or raise if no file can be there."""
    if has_trailing_slash(path):
        raise IsADirectoryError(f"cannot write {path}: it ends with a slash, so it is a folder; name a file")
    check_writable(file := user_path(path))
    return file


def cache_folder() -> Path:
    """Return the folder for compiled kernels and tuning tables. It may not exist yet."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return user_path(chosen)
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "moe_backends"


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see either the old or the new one, despite failures and concurrent writers."""
    check_writable(path)
    write_files(path.parent, {path.name: data})


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write each file atomically. None is replaced until all are on disk, so a full disk changes nothing."""
    with scratch_folder(folder) as scratch:
        for name, data in contents.items():
            with (scratch / name).open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for name in contents:
            (scratch / name).replace(folder / name)


@contextlib.contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Create the folder and its parents. If the block raises, delete those that are new and still empty."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for each in created:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


def read_utf8(path: Path) -> bytes:
    """Return a text file as UTF-8 with no byte-order mark, which is the only encoding that transformers reads."""
    data = _read_bytes(path, MAX_LISTING_MIB)
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError as error:
        raise ValueError(f"{path} is not Unicode text; save it as UTF-8: {error}") from error


@contextlib.contextmanager
def as_utf8(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield a folder with the same files, in which those in `names` are as `read_utf8` returns them."""
    changed = {name: text for name in names if (text := read_utf8(folder / name)) != (folder / name).read_bytes()}
    if not changed:
        yield folder
        return
    with scratch_folder(Path(tempfile.gettempdir())) as view:
        for path in folder.iterdir():
            if path.name in changed:
                (view / path.name).write_bytes(changed[path.name])
            else:
                (view / path.name).symlink_to(path.absolute())
        yield view


def starts_with_json_object(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{")


def read_json(path: Path, max_mib: int = MAX_CONFIG_MIB) -> dict[str, Any]:
    content = read_any_json(path, max_mib)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_any_json(path: Path, max_mib: int = MAX_CONFIG_MIB, advice: str = "") -> object:
    """Return the file's content. `advice` ends the message if it is not JSON."""
    data = _read_bytes(path, max_mib)
    try:
        return json.loads(data, object_pairs_hook=_reject_conflicting_keys)  # json detects a BOM or UTF-16 in bytes
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}{advice}") from error


def _read_bytes(path: Path, max_mib: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(max_mib * 2**20 + 1)
    if len(data) > max_mib * 2**20:
        raise ValueError(f"{path} is over {max_mib} MiB, too large for a file of its kind")
    return data


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) is not value and content[key] != value:
            raise ValueError(f"it gives {key} twice, as {content[key]!r} and as {value!r}")
    return content

"""Finding a model's files, in a folder or on the Hugging Face hub."""

import os
import re
from pathlib import Path

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_file(model: str | os.PathLike[str], name: str) -> Path:
    """Return the local path of the model's file `name`, downloading it if `model` is a hub id.

    `model` may also be a folder, or a file, which is then used as the config.json of its folder.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a folder or a hub id, got {type(model).__name__}")
    path = Path(model).expanduser()
    if path.is_file():
        if name == "config.json":
            return path
        path = path.parent
    if path.is_dir():
        if not (path / name).is_file():
            raise FileNotFoundError(f"the folder {path} has no {name}")
        return path / name
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise FileNotFoundError(f"there is no folder {model}, and that is not a hub id such as owner/name")

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # huggingface_hub's errors have no common base class, and vary between releases
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise FileNotFoundError(f"there is no folder {model}, and the hub gave no {name} for it: {cause}") from error


def find_optional_file(model: str | os.PathLike[str], name: str) -> Path | None:
    """Like `find_file`, but return None if there is no such file, or if the hub is offline and it is not cached."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return find_file(model, name)
    except FileNotFoundError as error:
        if error.__cause__ is None or isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise

"""Finding a model's files, in a folder or on the Hugging Face hub."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from moe_backends.checkpoints.hub import AbsentError, HubModel, HubOptions, NotCachedError

Location = str | os.PathLike[str] | HubModel
"""A folder, a file that is used as the config.json of its folder, or a hub id."""


def locate(model: Location, options: HubOptions | None = None) -> Location:
    """Return a `HubModel` for a hub id, and anything else unchanged. Use one result for all of a model's files."""
    is_id = HubModel.is_id(model) and not os.path.exists(str(model)) and not _is_gguf(str(model))
    return HubModel(str(model), options or HubOptions()) if is_id else model


def find_file(model: Location, name: str) -> Path:
    """Return the local path of the model's file `name`, downloading it if the model is on the hub."""
    model = locate(model)
    try:
        return model.find(name) if isinstance(model, HubModel) else _find_local(model, name)
    except AbsentError:
        if name == "config.json":
            check_not_gguf(model)
        raise


def find_optional_file(model: Location, *names: str) -> Path | None:
    """Return the first of these files that the model has, or None if it is known to have none of them.

    Raises:
        NotCachedError: None of them is in the cache, and only the hub could tell whether one exists.
    """
    unknown = None
    for name in names:
        try:
            return find_file(model, name)
        except AbsentError:
            pass
        except NotCachedError as error:
            unknown = unknown or error
    if unknown:
        raise unknown
    return None


def list_files(model: Location) -> list[str]:
    """Return the paths of the model's files within its folder, without hidden ones."""
    model = locate(model)
    names = model.listed_files() if isinstance(model, HubModel) else None
    if names is None:
        if isinstance(model, HubModel):
            warnings.warn(f"the hub did not list the files of {model}, so only cached ones are used", stacklevel=1)
        names = list(_walk(find_file(model, "config.json").parent))
    return sorted(name for name in names if not any(part.startswith(".") for part in name.split("/")))


def check_not_gguf(model: Location) -> None:
    """Raise if the model has GGUF files. Call it once the model is known to lack a config or safetensors files."""
    model = locate(model)
    if isinstance(model, HubModel):
        names = model.listed_files() or []
    else:
        path = Path(model).expanduser()
        folder = path.parent if path.is_file() else path
        names = [each.name for pattern in ("*.gguf", "*/*.gguf") for each in folder.glob(pattern)]
    if any(map(_is_gguf, names)):
        _refuse_gguf(model)


def _find_local(model: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a folder or a hub id, got {type(model).__name__}")
    path = Path(model).expanduser()
    if _is_gguf(path.name) and not path.is_dir():
        _refuse_gguf(model)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":  # some programs store these files under their hashes
                _refuse_gguf(model)
        if name == "config.json":
            return path
        path = path.parent
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {model}, and that is not a hub id such as owner/name")
    if not (path / name).is_file():
        raise AbsentError(f"the folder {path} has no {name}")
    return path / name


def _walk(folder: Path) -> Iterable[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _refuse_gguf(model: Location) -> NoReturn:
    raise ValueError(
        f"{model} is in the GGUF format, which is not supported. Use the safetensors checkpoint that it was made from "
        "(its model card calls that the base model), and make it smaller with `moe-backends quantize` or "
        'quantization="w4a16"; or run the GGUF file with llama.cpp'
    )

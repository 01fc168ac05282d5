"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from moe_backends.base.storage import starts_with_json_object, user_path
from moe_backends.checkpoints.hub import AbsentError, HubModel, HubOptions, NotCachedError

Location = str | os.PathLike[str] | HubModel
"""A folder, a file that is used as the config.json of its folder, or a hub id."""

TEXT_FILES = re.compile(
    r"(config|generation_config|tokenizer(_config|\.[\d.]+)?|special_tokens_map|added_tokens|vocab|chat_template"
    r"|(\w+_pre|pre)?processor_config|adapter_config)\.json|(merges|vocab)\.txt|chat_template\.jinja"
)
"""The names of the text files that transformers reads from a model's folder."""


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
            if has_adapter(model):
                raise AbsentError(
                    f"{model} has no config.json, because it is an adapter; open its base model, and pass the "
                    "adapter to load_adapter (--adapter)"
                ) from None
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


def has_adapter(model: Location) -> bool:
    with contextlib.suppress(NotCachedError):
        return find_optional_file(model, "adapter_config.json") is not None
    return False


def warn_of_adapter(model: Location) -> None:
    """Warn if the model's folder also holds an adapter, which transformers would apply."""
    if has_adapter(model):
        warnings.warn(
            f"{model} also holds an adapter (adapter_config.json), which transformers would apply. It is not "
            "applied here; pass the same folder to load_adapter (--adapter), or merge it with PEFT",
            stacklevel=4,
        )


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
        path = user_path(model)
        folder = path.parent if path.is_file() else path
        names = [each.name for pattern in ("*.gguf", "*/*.gguf") for each in folder.glob(pattern)]
    if any(map(_is_gguf, names)):
        _refuse_gguf(model)


def _find_local(model: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a folder or a hub id, got {type(model).__name__}")
    path = user_path(model)
    if _is_gguf(path.name) and not path.is_dir():
        _refuse_gguf(model)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":  # some programs store these files under their hashes
                _refuse_gguf(model)
        if name == "config.json":
            if not _may_be_config(path):
                raise ValueError(f"{model} is a file, and not a model's config.json; name its folder, {path.parent}")
            return path
        path = path.parent
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {model}, and that is not a hub id such as owner/name")
    if not (path / name).is_file():
        raise AbsentError(f"the folder {path} has no {name}")
    return path / name


def _may_be_config(path: Path) -> bool:
    """Return whether the file starts as a JSON object does, and is not named like another of a model's files."""
    if path.name.startswith("config."):
        return True
    if TEXT_FILES.fullmatch(path.name) or ".index." in path.name or path.suffix == ".safetensors":
        return False
    return path.suffix == ".json" or starts_with_json_object(path)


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

"""Replacing the checkpoint in a folder so that the folder holds a whole one, old or new, at every moment.

The new files are written to a hidden subfolder. A checkpoint is several files, so no one rename can replace it. But
config.json can name the weights under `WEIGHTS_KEY`, and replacing that file is atomic:

1. config.json is replaced by the new one, with that key pointing into the subfolder. This is the commit point.
2. The old weights are deleted, and the new ones are hard-linked into place.
3. config.json is replaced again, without the key, and the subfolder is deleted.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_backends.base.scratch import scratch_folder
from moe_backends.base.storage import output_folder, read_json, write_atomically
from moe_backends.checkpoints.schemes import SIDE_FILES
from moe_backends.checkpoints.shards import index_json, tensor_shapes
from moe_backends.checkpoints.tensors import WEIGHTS_KEY

QUANTIZATION_FILES = frozenset({*SIDE_FILES, "quantize_config.json", "quant_config.json", "quantization_config.json"})
"""The files in which some libraries describe a checkpoint's quantization, in addition to config.json or instead."""

_PREFIX = ".saving-"
_BASE = r"(?:model|quant_model_weight\w*)"
_SHARD = re.compile(rf"{_BASE}(?:\.safetensors|\.(?P<variant>.+?))?(?:-\d+-of-\d+)?\.safetensors")
_INDEX = re.compile(rf"{_BASE}\.safetensors\.index(?:\.(?P<variant>.+))?\.json")


@contextlib.contextmanager
def staged(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """Yield an empty folder. Once the block has written a checkpoint there, it replaces the one in `folder`."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot save to {folder}: it is a file, not a folder")

    def is_committed(name: str) -> bool:
        return str(_config(folder).get(WEIGHTS_KEY)).startswith(name)

    with output_folder(folder), scratch_folder(folder, _PREFIX, is_committed) as stage:
        stage.chmod(folder.stat().st_mode)  # other users of the folder may have to read from it
        yield stage
        _commit(stage, folder, variant)


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_atomically(folder / "config.json", json.dumps(config, indent=2, sort_keys=True).encode() + b"\n")


def set_quantization(config: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Put a `quantization_config` in the content of a config.json, and remove what described the earlier weights."""
    for section in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "expert_dtype", WEIGHTS_KEY):
            section.pop(key, None)
    config["quantization_config"] = settings


def _commit(stage: Path, folder: Path, variant: str | None) -> None:
    config, old_config = read_json(stage / "config.json"), _config(folder)
    old = _weight_files(folder)
    if old_config.get("quantization_config") != config.get("quantization_config") and old_config:
        for name in (names[0] for other, names in old.items() if other != variant):
            raise ValueError(
                f"{folder / name} is another variant that shares config.json, but is not quantized in the same way; "
                "save to another folder"
            )
    files = [path.relative_to(stage) for path in sorted(stage.rglob("*")) if path.is_file()]
    for file in files:
        _sync(stage / file)
    weights = _weight_files(stage).get(variant, [])
    for weight in weights:  # safetensors may create files that only their owner can read
        shutil.copymode(stage / "config.json", stage / weight)
    if (folder / "config.json").exists():
        write_config(folder, config | {WEIGHTS_KEY: _write_pointer(stage, weights)})

    # vLLM does not know that key. An index outlasts its old shards and precedes its new ones, so that such a reader
    # finds a file missing and does not load part of a model.
    stale = [] if old.keys() - {variant} else sorted(QUANTIZATION_FILES)
    for name in (*reversed(old.get(variant, [])), *stale):
        (folder / name).unlink(missing_ok=True)
    for weight in weights:
        try:
            os.link(stage / weight, folder / weight)
        except OSError:  # some file systems have no hard links
            shutil.copyfile(stage / weight, stage / "copy")
            _sync(stage / "copy")
            (stage / "copy").replace(folder / weight)
    for file in files:
        if str(file) not in (*weights, "config.json"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (stage / file).replace(folder / file)
    (stage / "config.json").replace(folder / "config.json")


def _write_pointer(stage: Path, weights: list[str]) -> str:
    """Write an index of the staged shards, and return its name. Its paths, like that name, start in the parent."""
    shards, pointer = [name for name in weights if _SHARD.fullmatch(name)], stage / "staged.safetensors.index.json"
    weight_map = {tensor: f"{stage.name}/{name}" for name in shards for tensor in tensor_shapes(stage / name)}
    write_atomically(pointer, index_json(weight_map, sum((stage / name).stat().st_size for name in shards)))
    return f"{stage.name}/{pointer.name}"


def _weight_files(folder: Path) -> dict[str | None, list[str]]:
    """Return the names of each variant's files, the index first."""
    names, found = sorted(os.listdir(folder)), dict[str | None, list[str]]()
    for pattern in (_INDEX, _SHARD):
        for match in filter(None, map(pattern.fullmatch, names)):
            found.setdefault(match["variant"], []).append(match[0])
    return found


def _config(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's config.json, which is empty if that is missing or damaged."""
    try:
        return read_json(folder / "config.json")
    except (FileNotFoundError, ValueError):
        return {}


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

"""Telling whether the trained adapter in a checkpoint's subfolder was saved together with the checkpoint's weights.

A later save to the same folder leaves the subfolder behind if it has no trainable adapter. So the subfolder records a
hash of each weights file. Only contents are hashed, so the folder can be copied.
"""

import hashlib
import json
from pathlib import Path

from moe_backends.base.storage import read_json, write_atomically

TRAINED_FOLDER = "trainable/experts"
"""Where `save_pretrained` puts the trainable adapter. Trainer would take one in a direct subfolder for PEFT's."""

_RECORD = f"{TRAINED_FOLDER}/saved_with.json"
_BLOCK_BYTES, _BLOCKS = 4096, 1024


def clear(folder: Path) -> None:
    """Make the subfolder match any weights, until `record` is called. An empty record replaces an earlier one."""
    write_atomically(folder / _RECORD, b"{}\n")


def record(folder: Path) -> None:
    """Tie the subfolder to the weights that the folder has now."""
    if (folder / TRAINED_FOLDER).is_dir():
        files = [*folder.glob("model*.safetensors"), *peft_files(folder)]
        hashes = {file.relative_to(folder).as_posix(): _hash(file) for file in sorted(files)}
        write_atomically(folder / _RECORD, json.dumps(hashes, indent=2).encode() + b"\n")


def peft_files(folder: Path) -> list[Path]:
    """Return the weights files of PEFT's adapters. One that is not named "default" is in a subfolder."""
    return [file for pattern in ("", "*/") for file in folder.glob(f"{pattern}adapter_model.*") if file.is_file()]


def why_stale(folder: Path) -> str | None:
    """Return a sentence that says so if the subfolder is left from an earlier save. Deleted weights do not count."""
    if not ((folder / _RECORD).is_file() and (hashes := read_json(folder / _RECORD))):
        return None
    for file in sorted([*folder.glob("model*.safetensors"), *peft_files(folder)]):
        name = file.relative_to(folder).as_posix()
        if (name in hashes or file.parent == folder) and hashes.get(name) != _hash(file):
            return f"{folder / TRAINED_FOLDER} is left from an earlier save, because {name} was written after it"
    return None


def has_trained(folder: Path) -> bool:
    """Return whether the folder has a trained adapter that belongs to its weights."""
    return (folder / TRAINED_FOLDER).is_dir() and not why_stale(folder)


def _hash(path: Path) -> str:
    """Hash all of an adapter. A model's shard is large, so only its size and evenly spaced blocks are hashed."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if path.name.startswith("adapter_model"):
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()

"""Writing a checkpoint's tensors as safetensors shards of bounded size, with their index."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def parse_size(name: str, size: int | str) -> int:
    """Return a size such as "500MB" in bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", str(size).strip().upper())
    if not match or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] < 1:
        raise ValueError(f"{name} must be a positive number of bytes, or a size such as 500MB or 2GB; got {size!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def weights_name(variant: str | None, shard: str = "") -> str:
    return f"model{f'.{variant}' if variant else ''}{shard}.safetensors"


def index_name(variant: str | None) -> str:
    return f"model.safetensors.index{f'.{variant}' if variant else ''}.json"


def index_json(weight_map: Mapping[str, str], total_size: int) -> bytes:
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    with safe_open(path, "pt", "cpu") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118  (it is not a dict)


class ShardWriter:
    """Holds at most one shard in memory. A tensor that is larger than `max_size` gets a shard of its own.

    The shards that are in `folder` already become the first ones of the checkpoint.
    """

    def __init__(self, folder: Path, max_size: int, variant: str | None = None) -> None:
        self._folder, self._max_size, self._variant = folder, max_size, variant
        self._files = sorted(folder.glob("*.safetensors"))
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_size = 0

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copy the tensors, which may be views of one another, of a layer's weights or of a mapped file."""
        for name, tensor in tensors.items():
            if self._pending_size + tensor.nbytes > self._max_size:
                self._flush()
            self._pending[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._pending_size += tensor.nbytes

    def finish(self) -> dict[str, list[int]]:
        """Give the shards their final names and write the index. Return the shape of each tensor."""
        self._flush()
        count, total_size = len(self._files), 0
        weight_map: dict[str, str] = {}
        shapes: dict[str, list[int]] = {}
        for number, path in enumerate(self._files, 1):
            name = weights_name(self._variant, f"-{number:05}-of-{count:05}" if count > 1 else "")
            own = tensor_shapes(path)
            if repeated := own.keys() & shapes.keys():
                raise ValueError(f"the checkpoint would hold {min(repeated)} twice")
            shapes |= own
            weight_map |= dict.fromkeys(own, name)
            total_size += _data_size(path)
            path.replace(self._folder / name)
        if count > 1:
            (self._folder / index_name(self._variant)).write_bytes(index_json(weight_map, total_size))
        return shapes

    def _flush(self) -> None:
        if self._pending:
            path = self._folder / f"shard-{len(self._files)}.safetensors"
            try:
                save_file(self._pending, path, {"format": "pt"})
            except SafetensorError as error:  # such as a full disk
                raise OSError(f"{path} could not be written: {error}") from error
            self._files.append(path)
            self._pending, self._pending_size = {}, 0


def _data_size(path: Path) -> int:
    """Return the bytes of a shard's tensors. The file starts with the length of its header."""
    with path.open("rb") as file:
        return path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")

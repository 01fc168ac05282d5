"""A checkpoint's safetensors files. Every error names the file and the tensor."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moe_backends.base.limits import MAX_LISTING_MIB
from moe_backends.base.storage import read_json
from moe_backends.checkpoints.files import Location, check_not_gguf, find_file, find_optional_file, locate

WEIGHTS_KEY = "transformers_weights"
"""A key of config.json that names the index or the only shard. transformers then ignores the usual names."""

_BASE_NAMES = ("model", "quant_model_weights", "quant_model_weight_w8a8_dynamic")
_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip


class TensorFiles:
    """Reads tensors by name. A shard is downloaded and opened only when one of its tensors is needed.

    Attributes:
        listing: The file that lists the tensors: the index, or the only shard.
        shards: Each tensor's file name.
    """

    def __init__(self, model: Location) -> None:
        self._model = model = locate(model)
        self._open: dict[str, tuple[Path, Any]] = {}
        # As in transformers, a single file wins over an index, which an earlier save in shards may have left behind.
        names = [f"{base}.safetensors{end}" for base in _BASE_NAMES for end in ("", ".index.json")]
        named = _named_in_config(model)
        listing = find_optional_file(model, *named or names)
        if listing is None:
            check_not_gguf(model)
            if named:
                raise FileNotFoundError(f"{model} has no {named[0]}, which its config.json gives as {WEIGHTS_KEY}")
            raise FileNotFoundError(f"{model} has no {names[0]} or {names[1]}; only safetensors files are read")
        self.listing, name = listing, named[0] if named else listing.name
        if listing.suffix == ".json":
            self.shards = _read_index(listing)
        else:
            self.shards = dict.fromkeys(self._shard(name, "its tensors")[1].keys(), name)

    def close(self) -> None:
        """Unmap the open shards, whose pages count as this process's memory. A later read opens its shard again.

        A tensor that was read may be a view of its shard, and then keeps it mapped.
        """
        self._open.clear()

    def where(self, name: str) -> str:
        """Return the tensor's file and name, to start an error message."""
        return f"{self.listing.parent / self.shards.get(name, self.listing.name)}: {name}"

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def dtype(self, name: str) -> torch.dtype:
        code = self._slice(name).get_dtype()
        if code not in _DTYPES:
            raise ValueError(f"{self.where(name)} has dtype {code}, which is not supported")
        return _DTYPES[code]

    def read(
        self,
        name: str,
        shapes: Sequence[tuple[int, ...]],
        dtypes: Sequence[torch.dtype],
        index: tuple[int | slice, ...] = (),
    ) -> torch.Tensor:
        """Return the tensor, or only `index` of it. It must have one of `shapes` and one of `dtypes`."""
        if self.dtype(name) not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ValueError(f"{self.where(name)} has dtype {self.dtype(name)}; it must be {wanted}")
        if self.shape(name) not in shapes:
            raise ValueError(
                f"{self.where(name)} has shape {list(self.shape(name))}; the config implies {list(shapes[0])}"
            )
        return self._slice(name)[index] if index else self.whole(name)

    def whole(self, name: str) -> torch.Tensor:
        self._slice(name)
        return self._shard(self.shards[name], name)[1].get_tensor(name)

    def _slice(self, name: str) -> Any:
        if name not in self.shards:
            raise ValueError(f"{self.where(name)} is missing")
        try:
            return self._shard(self.shards[name], name)[1].get_slice(name)
        except SafetensorError as error:
            raise ValueError(f"{self.where(name)} is missing, though {self.listing.name} puts it there") from error

    def _shard(self, file: str, wanted: str) -> tuple[Path, Any]:
        if file not in self._open:
            try:
                path = find_file(self._model, file)
                self._open[file] = path, safe_open(path, "pt", "cpu")
            except FileNotFoundError as error:
                raise FileNotFoundError(f"{error}, which holds {wanted}") from error
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged, so {wanted} cannot be read: {error}") from error
        return self._open[file]


class TensorsInMemory(TensorFiles):
    """The same interface for tensors that are already in memory. Reads return views."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self.listing, self.shards = tensors, Path("the model"), dict.fromkeys(tensors, "")

    def where(self, name: str) -> str:
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.whole(name).shape)

    def dtype(self, name: str) -> torch.dtype:
        return self.whole(name).dtype

    def whole(self, name: str) -> torch.Tensor:
        return self._slice(name)

    def _slice(self, name: str) -> Any:
        if name not in self._tensors:
            raise ValueError(f"{name} is missing")
        return self._tensors[name]


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path, MAX_LISTING_MIB).get("weight_map")  # a large quantized model names 200,000 tensors
    if not isinstance(shards, dict):
        raise ValueError(f"{path} has no weight_map")
    checked = set()
    for name, file in shards.items():
        if not isinstance(file, str):
            raise ValueError(f"{path}: {name} is in {file!r}, which is not a file name")
        if file not in checked:
            if _is_outside(file):
                raise ValueError(f"{path}: {name} is in {file!r}, which is outside the checkpoint's folder")
            checked.add(file)
    return shards


def _named_in_config(model: Location) -> list[str]:
    """Return the file that config.json gives under `WEIGHTS_KEY`, as a list of one name or of none."""
    path = find_optional_file(model, "config.json")
    name = path and read_json(path).get(WEIGHTS_KEY)
    if name is None:
        return []
    if not isinstance(name, str) or _is_outside(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(f"{path}: {WEIGHTS_KEY} is {name!r}; it must be a safetensors file or index in that folder")
    return [name]


def _is_outside(file: str) -> bool:
    """Check the name and not the resolved path, because the hub's cache links each file to another folder."""
    parts = PureWindowsPath(file)  # this class accepts both kinds of slash
    return bool(parts.anchor) or ".." in parts.parts

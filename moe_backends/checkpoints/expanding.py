"""The tensors of a checkpoint that are not experts, with those that are quantized expanded."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch

from moe_backends.base.checks import FLOATS, INTEGERS
from moe_backends.checkpoints.formats import Formats
from moe_backends.checkpoints.names import Module
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.stored import Stored
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.quantization.elements import ELEMENTS


def dense_tensors(
    files: TensorFiles, scheme: Scheme | None, names: Iterable[str], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """A quantized module becomes its `weight` in `dtype`. All else is as it is stored."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, key = name.rpartition(".")
        modules[module][key] = name
    tensors: dict[str, torch.Tensor] = {}
    formats = Formats(scheme)
    for module, members in modules.items():
        is_packed = (
            "weight" in members and len(files.shape(members["weight"])) == 2 and _is_narrow(files, members["weight"])
        )
        if not (is_packed or members.keys() & {"qweight", "weight_packed"}):
            tensors |= {name: files.whole(name) for name in members.values()}
            continue
        if unused := [members.pop(key) for key in ("k_scale", "v_scale") if key in members]:
            warnings.warn(f"the cache is not quantized, so each {unused[0].rpartition('.')[2]} is unused", stacklevel=1)
        stored = Stored(files, Module(module, tensors=members), 0, 0)
        reading = formats.reading(stored)
        assert reading is not None
        stored.rows, stored.depth = _sizes(stored, ELEMENTS[reading.quantization.format.weights.element].bits)
        tensors[f"{module}.weight"] = formats.expand(stored).to(dtype)
        if "bias" in stored:
            tensors[f"{module}.bias"] = stored.read("bias", FLOATS, (stored.rows,))
        stored.finish()
    return tensors


def _is_narrow(files: TensorFiles, name: str) -> bool:
    return files.dtype(name).itemsize == 1


def _sizes(stored: Stored, bits: int) -> tuple[int, int]:
    """Rows and depth, from how each library lays out its values."""
    if "weight_shape" in stored:
        rows, depth = stored.read("weight_shape", INTEGERS, (2,)).tolist()
        return rows, depth
    if "qweight" in stored:  # GPTQ packs along the depth and AWQ along the rows
        (first, second), rows = stored.shape("qweight"), stored.shape("scales")[1]
        return rows, first * (32 // bits if second == rows else 1)
    key = stored.spelling("weight_packed") or "weight"
    rows, entries = stored.shape(key)
    return rows, entries * 8 * stored.dtype(key).itemsize // bits

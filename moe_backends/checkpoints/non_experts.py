"""Reading the tensors outside the MoE layers, such as attention, and dequantizing those that are quantized."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch

from moe_backends.base.checks import FLOATS, INTEGERS
from moe_backends.checkpoints.formats import FormatResolver
from moe_backends.checkpoints.names import Module
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.quantization.elements import ELEMENTS


def dense_tensors(
    files: TensorFiles, scheme: Scheme | None, names: Iterable[str], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Return the named tensors. A quantized module is dequantized to one `weight` in `dtype`; others are unchanged."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, key = name.rpartition(".")
        modules[module][key] = name
    tensors: dict[str, torch.Tensor] = {}
    formats = FormatResolver(scheme)
    for module, members in modules.items():
        is_packed = (
            "weight" in members and len(files.shape(members["weight"])) == 2 and _is_one_byte(files, members["weight"])
        )
        if not (is_packed or members.keys() & {"qweight", "weight_packed"}):
            tensors |= {name: files.whole(name) for name in members.values()}
            continue
        if kv_scales := [members.pop(key) for key in ("k_scale", "v_scale") if key in members]:
            unused = kv_scales[0].rpartition(".")[2]
            warnings.warn(f"the KV cache is not quantized, so each {unused} is unused", stacklevel=1)
        stored = StoredMatrix(files, Module(module, tensors=members), 0, 0)
        module_format = formats.format_of(stored)
        assert module_format is not None
        stored.rows, stored.depth = _sizes(stored, ELEMENTS[module_format.quantization.format.weights.element].bits)
        tensors[f"{module}.weight"] = formats.read_dense(stored).to(dtype)
        if "bias" in stored:
            tensors[f"{module}.bias"] = stored.read("bias", FLOATS, (stored.rows,))
        stored.check_all_read()
    return tensors


def _is_one_byte(files: TensorFiles, name: str) -> bool:
    return files.dtype(name).itemsize == 1


def _sizes(stored: StoredMatrix, bits: int) -> tuple[int, int]:
    """Return the matrix's rows and columns, inferred from the shapes of its packed tensors."""
    if "weight_shape" in stored:
        rows, depth = stored.read("weight_shape", INTEGERS, (2,)).tolist()
        return rows, depth
    if "qweight" in stored:  # GPTQ packs along the columns, and AWQ along the rows
        (first, second), rows = stored.shape("qweight"), stored.shape("scales")[1]
        return rows, first * (32 // bits if second == rows else 1)
    key = stored.first_present("weight_packed") or "weight"
    rows, entries = stored.shape(key)
    return rows, entries * 8 * stored.dtype(key).itemsize // bits

"""Reading the tensors outside the MoE layers, such as attention, and dequantizing those that are quantized."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.formats import FormatResolver
from moe_backends.checkpoints.names import Module, is_selection_bias, split_name
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.checkpoints.tensors import TensorFiles

_CACHE_SCALES = ("k_scale", "v_scale", "output_scale")  # the last is Quark's


def dense_tensors(
    files: TensorFiles, scheme: Scheme | None, names: Iterable[str], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Return the named tensors. A quantized module is dequantized to one `weight` in `dtype`; others are unchanged."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, key = split_name(name)
        modules[module][key] = name
    tensors: dict[str, torch.Tensor] = {}
    formats = FormatResolver(scheme)
    for module, members in modules.items():
        if not _is_quantized(files, members):
            own = module.removesuffix(".linear") if module.endswith(".router.linear") else module  # Unsloth's gpt-oss
            tensors |= {name.replace(module, own, 1): files.whole(name) for name in members.values()}
            continue
        for key in list(filter(is_selection_bias, members)):  # of a quantized router
            tensors[f"{module}.{key}"] = files.whole(members.pop(key))
        if kv_scales := [members.pop(key) for key in _CACHE_SCALES if key in members]:
            unused = kv_scales[0].rpartition(".")[2]
            warnings.warn(f"the KV cache is not quantized, so each {unused} is unused", stacklevel=1)
        stored = StoredMatrix(files, Module(module, tensors=members), 0, 0)
        module_format = formats.format_of(stored)
        assert module_format is not None
        stored.rows, stored.depth = module_format.sizes(stored)
        tensors[f"{module}.weight"] = formats.read_dense(stored).to(dtype)
        if "bias" in stored:
            tensors[f"{module}.bias"] = stored.read("bias", FLOATS, (stored.rows,))
        stored.check_all_read()
    return tensors


def _is_quantized(files: TensorFiles, members: dict[str, str]) -> bool:
    if any(key in ("qweight", "weight_packed") or key.startswith("weight.") for key in members):
        return True
    if (weight := members.get("weight")) is None:
        return False
    if len(files.shape(weight)) != 2:
        if any(key.startswith("weight_scale") for key in members) and files.dtype(weight) not in FLOATS:
            raise ValueError(f"{files.where(weight)} is quantized but is not a matrix, so it cannot be dequantized")
        return False
    dtype = files.dtype(weight)
    return dtype.itemsize == 1 or (dtype == torch.int32 and "weight_scale" in members)

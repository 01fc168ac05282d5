"""Intel's auto-round. Its tensors are those of GPTQ, AWQ or compressed-tensors, as `packing_format` says."""

import re
from collections.abc import Mapping
from typing import Any

from moe_backends.base.checks import check_choice
from moe_backends.checkpoints import decoders, integer_formats
from moe_backends.checkpoints.module_format import Expanded, ModuleFormat, Settings, expanding
from moe_backends.checkpoints.names import portable_name
from moe_backends.quantization.formats import Quantization

ROTATION_TENSOR = "spinquant_R2_head"
"""The only sign of SpinQuant or QuaRot in an export as `gptq`, whose config leaves the rotations out."""


def format_of(settings: Settings, module: str) -> ModuleFormat | Expanded | None:
    own = {**settings, **{key: value for key, value in _overrides(settings, module).items() if value is not None}}
    check_no_rotation(own)
    if own["bits"] >= 16:
        return None
    kind = own.get("data_type", "int")
    return _integers(own) if kind == "int" else _floats(own, kind, own["bits"])


def check_no_rotation(settings: Mapping[str, Any]) -> None:
    for key in ("rotation_config", "spinquant_config"):
        if settings.get(key):
            raise ValueError(f"{key} asks for rotations, which are not supported")


def _overrides(settings: Settings, module: str) -> Mapping[str, Any]:
    """Return the module's entry in `extra_config`, whose keys are names or else regular expressions."""
    entries = settings.get("extra_config") or {}
    by_name = settings.memo("names", lambda: {portable_name(key): entry for key, entry in entries.items()})
    if (name := portable_name(module)) in by_name:
        return by_name[name]
    # A config may name every expert, which is too many to search. A projection's whole name matches only itself.
    is_whole = re.compile(r"[\w.]*layers\.\d+\.[\w.]*(?:_proj|\.w\d|\.gate)").fullmatch
    patterns = settings.memo("patterns", lambda: [key for key in entries if not is_whole(key)])
    return next((entries[key] for key in patterns if re.search(key, module)), {})


def _integers(own: Mapping[str, Any]) -> ModuleFormat:
    packing, arguments = own["packing_format"], (own["bits"], own["group_size"], not own["sym"])
    if "awq" in packing:
        return integer_formats.awq(*arguments)
    check_choice("packing_format", packing, ["auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel"])
    return integer_formats.gptq(*arguments, "word" if packing == "auto_round:auto_gptq" else None)


def _floats(own: Mapping[str, Any], kind: str, bits: int) -> ModuleFormat | Expanded:
    input_bits, size = own.get("act_bits") or 16, own["group_size"]
    if kind.startswith("nv_fp") and (bits, size) == (4, 16):
        return ModuleFormat(Quantization("nvfp4"), decoders.nvfp4)
    if kind.startswith("mx_fp") and (bits, size) == (4, 32):
        return ModuleFormat(Quantization("w4a4-mxfp4" if input_bits == 4 else "mxfp4"), decoders.microscaled)
    if kind.startswith("mx_fp") and (bits, size) == (8, 32):
        found = ModuleFormat(Quantization("mxfp8"), decoders.microscaled)
    elif kind in ("fp", "fp8") and bits == 8 and size == [128, 128]:
        found = ModuleFormat(Quantization("fp8-block"), decoders.float_scaled)
    elif kind in ("fp", "fp8") and bits == 8 and size in (0, -1):  # a scale for the matrix, or for each row
        is_static = input_bits == 8 and own.get("act_dynamic") is False
        found = ModuleFormat(Quantization("w8a8-fp8", static_activations=is_static), decoders.float_scaled)
    else:
        raise ValueError(f"no format has data_type {kind!r} with {bits} bits and a group_size of {size}")
    return found if input_bits <= 8 else expanding("weight-only FP8", found)

"""AMD's Quark. An entry of its config has a spec for the weights and one for the inputs, or a list of stages."""

import fnmatch
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from moe_backends.base.checks import check_choice
from moe_backends.checkpoints import decoders
from moe_backends.checkpoints.module_format import Decoded, Decoder, Expanded, ModuleFormat, Settings, expanding
from moe_backends.checkpoints.names import portable_name
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.repack import unpack_awq_words, unpack_words

_Spec = Mapping[str, Any]


def format_of(settings: Settings, module: str) -> ModuleFormat | Expanded | None:
    export, entry = settings.get("export") or {}, _entry(settings, module)
    check_choice("weight_format", export.get("weight_format", "real_quantized"), ["real_quantized"])
    for algorithm in _stages(settings.get("algo_config")):
        if any(algorithm.get(key) for key in ("r3", "r4", "online_r1_rotation")):
            raise ValueError("algo_config asks for rotations at run time, which are not supported")
    if entry.get("bias") or (entry.get("output_tensors") and not module.endswith(("q_proj", "k_proj", "v_proj"))):
        raise ValueError("a quantized bias or output is not supported")
    if not (weights := _stages(entry.get("weight"))):
        return None
    inputs: _Spec = next(iter(_stages(entry.get("input_tensors"))), {})
    found, input_type = [_summarize(stage) for stage in weights], inputs.get("dtype")
    match found:
        case [("fp8_e4m3", _, _)]:
            fp8 = _fp8(found[0], inputs)
            return fp8 if input_type == "fp8_e4m3" else expanding("weight-only FP8", fp8)
        case [("fp4", "per_group", "32 e8m0")]:
            name = "w4a4-mxfp4" if input_type == "fp4" else "mxfp4"
            return ModuleFormat(Quantization(name), _dynamic(decoders.microscaled))
        case [("fp4", "per_group", 16), ("fp8_e4m3", "per_tensor", _)]:
            return ModuleFormat(Quantization("nvfp4"), decoders.nvfp4)
        case [("int8", "per_tensor" | "per_channel", _)] if weights[0].get("symmetric", True):
            is_dynamic = input_type == "int8"
            quantization = Quantization("w8a8-int8") if is_dynamic else Quantization("w8a16", group_size="channel")
            return ModuleFormat(quantization, _dynamic(decoders.float_scaled))
        case [("int4" | "uint4", "per_channel" | "per_group", _)] | [
            ("fp8_e4m3", "per_tensor", _),
            ("int4", "per_channel", _),
        ]:
            check_choice("pack_method", method := export.get("pack_method", "reorder"), ["reorder", "order"])
            return _int4(weights[-1], "w4a8" if input_type == "int8" else "w4a16", method, len(weights) == 2)
    raise ValueError(f"no format has weights {' then '.join(map(str, found))}")


def _entry(settings: Settings, module: str) -> _Spec:
    """Return the module's entry. A name or a glob pattern wins, then the module's class, then the global entry."""
    entries = settings.get("layer_quant_config") or {}
    by_name = settings.memo("names", lambda: {portable_name(key): entry for key, entry in entries.items()})
    patterns = settings.memo("patterns", lambda: [key for key in entries if set(key) & set("*?[")])
    matches = (entries[key] for key in patterns if fnmatch.fnmatchcase(module, key))
    by_class = settings.get("layer_type_quant_config") or {}
    own = by_name.get(portable_name(module)) or next(matches, None) or by_class.get("Linear")
    return own or settings["global_quant_config"]


def _stages(specs: Any) -> list[_Spec]:
    return specs if isinstance(specs, list) else [specs] if specs else []


def _summarize(spec: _Spec) -> tuple[str, str, Any]:
    """Return the element type, the scaling strategy, and the group or block size, with "e8m0" for MX scales."""
    scheme, size = spec["qscheme"], spec.get("block_size") or spec.get("group_size")
    if scheme in ("per_channel", "per_group"):  # scales along the other axis would fit a square matrix
        check_choice("ch_axis", spec["ch_axis"], [0, -2] if scheme == "per_channel" else [1, -1])
    return spec["dtype"], scheme, f"{size} e8m0" if spec.get("scale_format") == "e8m0" else size


def _fp8(weights: tuple[str, str, Any], inputs: _Spec) -> ModuleFormat:
    match weights[1:]:
        case "per_tensor" | "per_channel", _:
            is_static = inputs.get("dtype") == "fp8_e4m3" and not inputs["is_dynamic"]
            return ModuleFormat(Quantization("w8a8-fp8", static_activations=is_static), decoders.float_scaled)
        case "per_block", [128, 128]:
            return ModuleFormat(Quantization("fp8-block"), decoders.float_scaled)
        case "per_group", "32 e8m0":
            return ModuleFormat(Quantization("mxfp8"), decoders.microscaled)
    raise ValueError(f"no format has weights {weights}")


def _dynamic(decode: Decoder) -> Decoder:
    """Wrap the decoder of a format that has no use for calibrated input scales."""

    def decode_weights(stored: StoredMatrix, quantization: Quantization) -> Decoded:
        decoders.skip_input_scales(stored, quantization)
        return decode(stored, quantization)

    return decode_weights


def _int4(spec: _Spec, name: str, pack_method: str, has_two_scales: bool) -> ModuleFormat:
    is_grouped, is_signed = spec["qscheme"] == "per_group", spec["dtype"] == "int4"
    quantization = Quantization(
        name,
        group_size=spec["group_size"] if is_grouped else "channel",
        zero_points=not (is_signed and spec.get("symmetric", True)),
    )
    unpack = unpack_awq_words if pack_method == "reorder" else functools.partial(unpack_words, bits=4)
    flip = 8 * is_signed  # flipping the sign bit of a two's-complement nibble adds 8

    def decode(stored: StoredMatrix, quantization: Quantization) -> Decoded:
        """Grouped weights are stored transposed, so their words run along the rows. So do all zero points."""
        rows, groups = decoders.scale_shape(stored, quantization)
        row_words = math.ceil(rows / 8)
        if is_grouped:
            words = stored.values("weight", [torch.int32], (stored.depth, row_words), (8, 1), columns_first=True)
            codes, scale = unpack(words)[:, :rows].T, stored.scales("weight_scale", (groups, rows)).T
        else:
            codes = unpack(stored.values("weight", [torch.int32], (rows, math.ceil(stored.depth / 8)), (1, 8)))
            scale = stored.scales("weight_scale_2" if has_two_scales else "weight_scale", (rows,))[:, None]
        if has_two_scales:
            scale = scale.float() * stored.scalar("weight_scale")
        zeros, key = None, "weight_zero_point_2" if has_two_scales else "weight_zero_point"
        if quantization.zero_points or key in stored:
            words = stored.read(key, [torch.int32], (groups, row_words) if is_grouped else (row_words,))
            zeros = unpack(words.view(groups, -1))[:, :rows].T ^ flip
        return decoders.integers(stored, quantization, codes ^ flip, zeros, scale, key)

    def sizes(stored: StoredMatrix) -> tuple[int, int]:
        first, words = stored.shape("weight")
        return (stored.shape("weight_scale")[-1], first) if is_grouped else (first, 8 * words)

    return ModuleFormat(quantization, _dynamic(decode), sizes)

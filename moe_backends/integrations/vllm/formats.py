"""Reads a layer's weight format from vLLM's quantization method. To support another method, add it to `_READERS`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from moe_backends.integrations.engine import StoredFormat, Unsupported, repacking
from moe_backends.integrations.engine.formats import awq_format, check_block_shape, gptq_format, integer_format
from moe_backends.quantization.formats import Quantization

_SCALED, _PACKED = {"": "weight", "_scale": "weight_scale"}, {"": "weight_packed", "_scale": "weight_scale"}
_E4M3 = {"": repacking.e4m3}
_DEQUANTIZING_MXFP4_KERNELS = ("MARLIN", "BATCHED_MARLIN", "HUMMING", "TRITON", "TRITON_UNFUSED", "CPU", "EMULATION")
_FP4_ACTIVATIONS = "vLLM's kernel for this GPU multiplies FP4 activations, and ours would not quantize them"


def format_of(method: Any) -> StoredFormat:
    """Return the format in which `method` stores weights, or raise `Unsupported`.

    Only vLLM's exact classes are accepted, because a subclass may store or compute something else.
    """
    kind = type(method)
    if kind.__name__ not in _READERS or not kind.__module__.startswith("vllm.model_executor.layers."):
        raise Unsupported(f"its method is {kind.__name__}, whose format the plugin does not read")
    return _READERS[kind.__name__](method)


def _dense(method: Any) -> StoredFormat:
    return StoredFormat(None, {"": "weight"})


def _fp8(method: Any) -> StoredFormat:
    if method.weight_block_size is None:
        return _scaled_fp8(method, True, method.quant_config.activation_scheme == "static", "if declared")
    check_block_shape(method.moe_block_shape)
    check_block_shape(method.weight_block_size)
    return StoredFormat(Quantization("fp8-block"), {"": "weight", "_scale": "weight_scale_inv"}, _E4M3)


def _compressed_fp8(method: Any) -> StoredFormat:
    if method.weight_block_size is None:
        return _scaled_fp8(method, method.weight_quant.strategy == "tensor", method.static_input_scales, "never")
    check_block_shape(method.weight_block_size)
    if method.static_input_scales or method.input_quant.group_size != 128:
        raise Unsupported("its FP8 activations are not scaled dynamically per token and per 128 columns")
    return StoredFormat(Quantization("fp8-block"), _SCALED, _E4M3, "never")


def _scaled_fp8(method: Any, per_tensor: bool, is_static: bool, biases: Any) -> StoredFormat:
    if is_static and method.moe.moe_parallel_config.enable_eplb:
        raise Unsupported("it has an input scale for each expert, which EPLB does not move")
    quantization = Quantization("w8a8-fp8", static_activations=is_static)
    return StoredFormat(quantization, _SCALED | {"_input_scale": "input_scale"}, _E4M3, biases, per_tensor)


def _compressed_integers(method: Any) -> StoredFormat:
    if method.weight_quant.type != "int":
        raise Unsupported(f"its packed weights are of type {method.weight_quant.type}, not int")
    bits, group_size = method.num_bits, None if method.strategy == "channel" else method.group_size
    quantization = integer_format(bits, group_size, not method.symmetric, method.moe.in_dtype)
    repack: dict[str, repacking.Repack] = {"_zero": functools.partial(repacking.packed_zeros, bits=bits)}
    if bits == 8:  # viewed as bytes, words of 4-bit values are canonical already
        repack[""] = functools.partial(repacking.packed_values, bits=bits)
    return StoredFormat(quantization, _PACKED | {"_zero": "weight_zero_point"}, repack)


def _compressed_w4a8(method: Any) -> StoredFormat:
    if not method.input_quant.symmetric:
        raise Unsupported("its int8 activations have zero points")
    group_size = method.weight_quant.group_size
    weights = integer_format(4, group_size, False, torch.float32 if group_size is None else torch.bfloat16)
    return StoredFormat(dataclasses.replace(weights, name="w4a8"), _SCALED, {"": repacking.int4_values})


def _gptq(method: Any) -> StoredFormat:
    config = method.quant_config
    return gptq_format(config, config.quant_type.size_bits, method.moe.in_dtype, "if loaded")


def _gpt_oss_mxfp4(method: Any) -> StoredFormat:
    if method.moe.activation.value != "swigluoai" or method.moe.in_dtype != torch.bfloat16:
        raise Unsupported("its MXFP4 weights are in the layout of gpt-oss, but it lacks that activation or bfloat16")
    return StoredFormat(Quantization("mxfp4"), _SCALED, deinterleaves=True, pads_to=32)


def _mxfp4(method: Any) -> StoredFormat:
    """Read the MXFP4 of DeepSeek-V4, whose gate and up rows are not interleaved."""
    kernel = getattr(method, "mxfp4_backend", None)  # it is missing if vLLM found no kernel
    if kernel is not None and kernel.name not in _DEQUANTIZING_MXFP4_KERNELS:
        raise Unsupported(f"vLLM runs its MXFP4 weights on {kernel.name}, which is specialized for this device")
    return StoredFormat(Quantization("mxfp4"), _SCALED, biases="never")


def _compressed_mxfp4(method: Any) -> StoredFormat:
    if method.use_cutlass_mxfp4:
        raise Unsupported(_FP4_ACTIVATIONS)
    return StoredFormat(Quantization("mxfp4"), _PACKED, biases="never")


def _nvfp4(method: Any, parameters: dict[str, str], repack: dict[str, repacking.Repack]) -> StoredFormat:
    kernel = getattr(method, "nvfp4_backend", None)  # it is missing if vLLM found no kernel
    if not (method.use_a16 or kernel is None or kernel.name == "MARLIN"):
        raise Unsupported(_FP4_ACTIVATIONS)
    if (group_size := getattr(method, "quant_config", method).group_size) != 16:
        raise Unsupported(f"its NVFP4 group size is {group_size}, not 16")
    vars(method).setdefault("use_global_sf", False)
    return StoredFormat(Quantization("nvfp4"), parameters, {"_scale": repacking.e4m3} | repack, "never")


def _mxfp8(method: Any) -> StoredFormat:
    return StoredFormat(Quantization("mxfp8"), _SCALED, _E4M3, "never")


_READERS: Mapping[str, Callable[[Any], StoredFormat]] = {
    "UnquantizedFusedMoEMethod": _dense,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "CompressedTensorsW8A8Int8MoEMethod": lambda method: StoredFormat(Quantization("w8a8-int8"), _SCALED),
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsW4A8Int8MoEMethod": _compressed_w4a8,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _compressed_mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: _nvfp4(
        method, _PACKED | {"_global": "weight_global_scale"}, {"_global": repacking.reciprocal}
    ),
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": lambda method: awq_format(method.quant_config, method.moe.in_dtype),
    "Mxfp4MoEMethod": _mxfp4,
    "GptOssMxfp4MoEMethod": _gpt_oss_mxfp4,
    "ModelOptFp8MoEMethod": lambda method: _scaled_fp8(method, True, True, "never"),
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "ModelOptNvFp4FusedMoE": lambda method: _nvfp4(method, _SCALED | {"_global": "weight_scale_2"}, {}),
}

"""Reads a layer's weight format from vLLM's quantization method. To support another method, add it to `_READERS`."""

from collections.abc import Callable, Mapping
from typing import Any

from moe_backends.integrations.engine import StoredFormat, Unsupported
from moe_backends.integrations.vllm import repacking
from moe_backends.quantization.formats import Quantization


def format_of(method: Any) -> StoredFormat:
    """Return the format in which `method` stores weights, or raise `Unsupported`.

    Only vLLM's exact classes are accepted, because a subclass may store or compute something else.
    """
    kind = type(method)
    if kind.__name__ not in _READERS or not kind.__module__.startswith("vllm.model_executor.layers."):
        raise Unsupported(f"its method is {kind.__name__}, which is not one of vLLM's for dense, block FP8 or W4A16")
    return _READERS[kind.__name__](method)


def _dense(method: Any) -> StoredFormat:
    return StoredFormat(None, {"": "weight"})


def _fp8(method: Any) -> StoredFormat:
    _check_block_shape(method.moe_block_shape)
    _check_block_shape(method.weight_block_size)
    return StoredFormat(Quantization("fp8-block"), {"": "weight", "_scale": "weight_scale_inv"}, {"": repacking.e4m3})


def _compressed_fp8(method: Any) -> StoredFormat:
    _check_block_shape(method.weight_block_size)
    if method.static_input_scales or method.input_quant.group_size != 128:
        raise Unsupported("its FP8 activations are not scaled dynamically per token and per 128 columns")
    parameters = {"": "weight", "_scale": "weight_scale"}
    return StoredFormat(Quantization("fp8-block"), parameters, {"": repacking.e4m3}, "never")


def _compressed_integers(method: Any) -> StoredFormat:
    """The values need no repacking: viewed as bytes, these int32 words are already in the canonical layout."""
    if method.weight_quant.type != "int":
        raise Unsupported(f"its packed weights are of type {method.weight_quant.type}, not int")
    quantization = _w4a16(method, method.num_bits, method.group_size, not method.symmetric)
    parameters = {"": "weight_packed", "_scale": "weight_scale"}
    if method.symmetric:
        return StoredFormat(quantization, parameters)
    return StoredFormat(quantization, parameters | {"_zero": "weight_zero_point"}, {"_zero": repacking.packed_zeros})


def _gptq(method: Any) -> StoredFormat:
    config = method.quant_config
    if config.desc_act or not config.is_sym:
        raise Unsupported("its GPTQ weights are asymmetric or use activation ordering (desc_act)")
    quantization = _w4a16(method, config.quant_type.size_bits, config.group_size, False)
    repack = {"": repacking.gptq_values, "_scale": repacking.transposed}
    return StoredFormat(quantization, {"": "qweight", "_scale": "scales"}, repack, "if loaded")


def _awq(method: Any) -> StoredFormat:
    config = method.quant_config
    if not config.zero_point:
        raise Unsupported("its AWQ weights have no zero points")
    quantization = _w4a16(method, config.weight_bits, config.group_size, True)
    repack = {"": repacking.awq_values, "_scale": repacking.transposed, "_zero": repacking.awq_zeros}
    return StoredFormat(quantization, {"": "qweight", "_scale": "scales", "_zero": "qzeros"}, repack, "never")


def _check_block_shape(shape: list[int] | None) -> None:
    if shape is None:
        raise Unsupported("its FP8 scales are per tensor or per channel, not per 128 x 128 block")
    if list(shape) != [128, 128]:
        raise Unsupported(f"its FP8 blocks on this rank are {shape[0]} x {shape[1]}, not 128 x 128")


def _w4a16(method: Any, bits: int, group_size: int, zero_points: bool) -> Quantization:
    if bits != 4:
        raise Unsupported(f"its weights have {bits} bits, not 4")
    if group_size <= 0:
        raise Unsupported("its W4A16 scales are per channel, not per group")
    if group_size % 32:
        raise Unsupported(f"its group size is {group_size}, not a multiple of 32")
    return Quantization("w4a16", group_size=group_size, zero_points=zero_points, scale_dtype=method.moe.in_dtype)


_READERS: Mapping[str, Callable[[Any], StoredFormat]] = {
    "UnquantizedFusedMoEMethod": _dense,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
}

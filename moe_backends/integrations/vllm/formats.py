"""Which of vLLM's methods hold a format of ours, and under what names. A new one is one entry in `_READERS`."""

from collections.abc import Callable, Mapping
from typing import Any

from moe_backends.integrations.engine import StoredFormat, Unsupported
from moe_backends.integrations.vllm import repacking
from moe_backends.quantization.formats import Quantization


def format_of(method: Any) -> StoredFormat:
    """Only vLLM's own classes count: a subclass may store or compute anything."""
    kind = type(method)
    if kind.__name__ not in _READERS or not kind.__module__.startswith("vllm.model_executor.layers."):
        raise Unsupported(f"its method is {kind.__name__}, which is none of dense, block FP8 and W4A16")
    return _READERS[kind.__name__](method)


def _dense(method: Any) -> StoredFormat:
    return StoredFormat(None, {"": "weight"})


def _fp8(method: Any) -> StoredFormat:
    _check_blocks(method.moe_block_shape)
    _check_blocks(method.weight_block_size)
    return StoredFormat(Quantization("fp8-block"), {"": "weight", "_scale": "weight_scale_inv"}, {"": repacking.e4m3})


def _compressed_fp8(method: Any) -> StoredFormat:
    _check_blocks(method.weight_block_size)
    if method.static_input_scales or method.input_quant.group_size != 128:
        raise Unsupported("its FP8 inputs are not scaled for each token and 128 columns")
    parameters = {"": "weight", "_scale": "weight_scale"}
    return StoredFormat(Quantization("fp8-block"), parameters, {"": repacking.e4m3}, "never")


def _compressed_integers(method: Any) -> StoredFormat:
    """Its words are already our pairs of nibbles."""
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
        raise Unsupported("its GPTQ weights have zero points or an activation order")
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


def _check_blocks(shape: list[int] | None) -> None:
    if shape is None:
        raise Unsupported("its FP8 scales are for whole tensors or channels, not for 128 x 128 blocks")
    if list(shape) != [128, 128]:
        raise Unsupported(f"its FP8 blocks on this rank are {shape[0]} x {shape[1]}, not 128 x 128")


def _w4a16(method: Any, bits: int, group_size: int, zero_points: bool) -> Quantization:
    if bits != 4:
        raise Unsupported(f"its weights have {bits} bits, not 4")
    if group_size <= 0 or group_size % 32:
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

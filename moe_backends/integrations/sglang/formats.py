"""Reads a layer's weight format from SGLang's quantization method. To support another one, add it to `_READERS`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from moe_backends.integrations.engine import StoredFormat, Unsupported, repacking
from moe_backends.integrations.engine.formats import awq_format, check_block_shape, gptq_format, integer_format
from moe_backends.quantization.formats import Quantization

_E4M3 = {"": repacking.e4m3}


def format_of(layer: Any) -> StoredFormat:
    """Return the format in which a `FusedMoE` stores weights, or raise `Unsupported`.

    Only SGLang's exact classes are accepted, because a subclass or a wrapper may store or compute something else.
    """
    scheme = getattr(layer, "scheme", None)
    kinds = [type(owner) for owner in (layer.quant_method, scheme) if owner is not None]
    name = " with ".join(kind.__name__ for kind in kinds)
    if name not in _READERS or not all(kind.__module__.startswith("sglang.srt.layers.") for kind in kinds):
        raise Unsupported(f"its method is {name}, whose format the plugin does not read")
    stored = _READERS[name](scheme or layer.quant_method, layer.moe_runner_config.params_dtype)
    loader = next(layer.parameters()).weight_loader
    if stored.repack and stored.repack != _E4M3 and loader.__name__ == "weight_loader_fused":
        raise Unsupported("its quantized experts are loaded all at once")
    return dataclasses.replace(stored, biases="never")  # SGLang keeps them in float32, under other names


def _fp8(method: Any, dtype: torch.dtype) -> StoredFormat:
    config = method.quant_config
    if method.use_mxfp8 or method.is_fp4_expert or not (method.block_quant and config.is_checkpoint_fp8_serialized):
        raise Unsupported("its weights are not an FP8 checkpoint with a scale for each 128 x 128 block")
    check_block_shape(config.weight_block_size)
    return StoredFormat(Quantization("fp8-block"), {"": "weight", "_scale": "weight_scale_inv"}, _E4M3)


def _compressed_fp8(scheme: Any, dtype: torch.dtype) -> StoredFormat:
    if scheme.static_input_scales or scheme.weight_quant.strategy == "tensor":
        raise Unsupported("its FP8 scales are per tensor")
    if scheme.block_quant:
        check_block_shape(scheme.weight_block_size)
    quantization = Quantization("fp8-block" if scheme.block_quant else "w8a8-fp8")
    return StoredFormat(quantization, {"": "weight", "_scale": "weight_scale"}, _E4M3)


def _compressed_integers(scheme: Any, dtype: torch.dtype) -> StoredFormat:
    """SGLang's loader transposes these tensors, which makes them GPTQ's."""
    if not scheme.sym or scheme.actorder not in (None, "static", "weight") or scheme.strategy != "group":
        raise Unsupported("its packed integers are asymmetric, scaled by channel, or use activation ordering")
    repack = {"": functools.partial(repacking.gptq_values, bits=scheme.num_bits), "_scale": repacking.transposed}
    quantization = integer_format(scheme.num_bits, scheme.group_size, False, dtype)
    return StoredFormat(quantization, {"": "weight_packed", "_scale": "weight_scale"}, repack)  # type: ignore[arg-type]


def _gptq(scheme: Any, dtype: torch.dtype) -> StoredFormat:
    return gptq_format(scheme.quant_config, scheme.quant_config.weight_bits, dtype, "never")


def _awq(scheme: Any, dtype: torch.dtype) -> StoredFormat:
    return awq_format(scheme.quant_config, dtype)


_READERS: Mapping[str, Callable[[Any, torch.dtype], StoredFormat]] = {
    "UnquantizedFusedMoEMethod": lambda method, dtype: StoredFormat(None, {"": "weight"}),
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsFusedMoEMethod with CompressedTensorsW8A8Fp8MoE": _compressed_fp8,
    "CompressedTensorsFusedMoEMethod with CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsFusedMoEMethod with CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "GPTQMarlinMoEMethod with GPTQMarlinMoEScheme": _gptq,
    "GPTQMoEMethod with GPTQIntelAMXMoEScheme": _gptq,  # SGLang chooses it on every CPU, with or without AMX
    "AWQMoEMethod with AWQMoEScheme": _awq,
    "AWQMoEMethod with AWQIntelAMXMoEScheme": _awq,
}

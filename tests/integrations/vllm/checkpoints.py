"""Random expert checkpoints, packed by each format's own library or by vLLM, with their dequantized weights."""

import functools
from typing import NamedTuple

import torch
from compressed_tensors.compressors import pack_to_int32
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack


class Checkpoint(NamedTuple):
    quant_config: object
    tensors: dict
    weights: dict  # dequantized, for `reference.forward`


def dense(rows, depth, dtype):
    weight = (torch.randn(rows, depth) / depth**0.5).to(dtype)
    return {"weight": weight}, weight.float()


def fp8(rows, depth, dtype, key="weight_scale_inv"):
    values = (torch.randn(rows, depth) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    values.view(torch.uint8)[:, ::17] = 0x80
    scale = (torch.rand(rows // 128, depth // 128) + 0.5) / 64 / depth**0.5
    return {"weight": values, key: scale}, values.float() * torch.kron(scale, torch.ones(128, 128))


def _integers(rows, depth, dtype, group, has_zeros):
    codes = torch.randint(16, (rows, depth))
    zeros = torch.randint(16, (rows, depth // group)) if has_zeros else torch.full((rows, depth // group), 8)
    scale = ((torch.rand(zeros.shape) + 0.5) / 6 / depth**0.5).to(dtype)
    return codes, zeros, scale, (codes - zeros.repeat_interleave(group, 1)) * scale.float().repeat_interleave(group, 1)


def packed(rows, depth, dtype, group=128, has_zeros=False):
    codes, zeros, scale, weight = _integers(rows, depth, dtype, group, has_zeros)
    words = pack_to_int32((codes - 8).to(torch.int8), 4)
    tensors = {"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor([rows, depth])}
    if has_zeros:
        tensors["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
    return tensors, weight


def gptq(rows, depth, dtype):
    codes, _, scale, weight = _integers(rows, depth, dtype, 64, False)
    sevens = torch.full((depth // 64, rows // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": gptq_pack(codes.T, 4, depth, rows), "qzeros": sevens, "scales": scale.T}, weight


def awq(rows, depth, dtype):
    codes, zeros, scale, weight = _integers(rows, depth, dtype, 128, True)
    words = {"qweight": awq_pack(codes.T, 4, depth, rows), "qzeros": awq_pack(zeros.T, 4, depth // 128, rows)}
    return words | {"scales": scale.T}, weight


def compressed(inputs=None, ignore=(), **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if inputs else "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": list(ignore),
    }


def quant_config(entry):
    """Return vLLM's config object for the `quantization_config` entry of a config.json."""
    return entry and get_quantization_config(entry["quant_method"]).from_config(dict(entry))


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "auto_gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
_FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
_FP8_BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "group_size": None, "block_structure": [128, 128]}

# For each format: the function that writes one matrix, the `quantization_config`, and our name for the format.
FORMATS = {
    "dense": (dense, None, None),
    "fp8": (fp8, FP8, "fp8-block"),
    "compressed-fp8": (functools.partial(fp8, key="weight_scale"), compressed(_FP8_INPUTS, **_FP8_BLOCKS), "fp8-block"),
    "compressed-int4": (packed, compressed(), "w4a16"),
    "compressed-int4-zeros": (
        functools.partial(packed, group=32, has_zeros=True),
        compressed(group_size=32, symmetric=False),
        "w4a16",
    ),
    "gptq": (gptq, GPTQ, "w4a16"),
    "awq": (awq, {"quant_method": "auto_awq", "bits": 4, "group_size": 128, "zero_point": True}, "w4a16"),
}


def checkpoint(config, name="dense"):
    write, entry, _ = FORMATS[name]
    hidden, inner = config.hidden_size, config.intermediate_size
    shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    tensors, dequantized = {}, {}
    for expert in range(config.num_logical_experts):
        for projection, shape in shapes.items():
            stored, weight = write(*shape, config.dtype)
            dequantized.setdefault(projection, []).append(weight)
            if config.expert_bias:
                stored["bias"] = torch.randn(shape[0]).to(config.dtype)
                dequantized.setdefault(f"{projection}_bias", []).append(stored["bias"])
            tensors |= {f"{expert}.{projection}.{key}": tensor for key, tensor in stored.items()}
    weights = {}
    for suffix in ("", "_bias") if config.expert_bias else ("",):
        gate, up, down = (torch.stack(dequantized[projection + suffix]) for projection in shapes)
        weights |= {f"gate_up{suffix}": torch.cat([gate, up], 1), f"down{suffix}": down}
    return Checkpoint(quant_config(entry), tensors, weights)

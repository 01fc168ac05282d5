"""What the tests of the engines' plugins share: above all, random checkpoints with their dequantized weights."""

import functools
from typing import NamedTuple

import torch
import torch.multiprocessing
from compressed_tensors.compressors import pack_to_int32

import moe_backends as mb

INPUT_SCALE = 1 / 32


class Checkpoint(NamedTuple):
    quant_config: object  # the `quantization_config` of a config.json, or an engine's object for it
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


def scaled(rows, depth, dtype, element=torch.float8_e4m3fn, per_tensor=False, is_static=False):
    values = (torch.randn(rows, depth) * 32).clamp(-127, 127).to(element)
    scale = (torch.rand(() if per_tensor else (rows, 1)) + 0.5) / 32 / depth**0.5
    inputs = {"input_scale": torch.tensor(INPUT_SCALE)} if is_static else {}
    return {"weight": values, "weight_scale": scale, **inputs}, values.float() * scale


def mxfp8(rows, depth, dtype):
    values, exponents = torch.randn(rows, depth).to(torch.float8_e4m3fn), torch.randint(-5, -2, (rows, depth // 32))
    weight = values.float() * 2.0 ** exponents.repeat_interleave(32, 1)
    return {"weight": values, "weight_scale": (exponents + 127).byte()}, weight


def _fp4(rows, depth):
    codes, magnitudes = torch.randint(16, (rows, depth)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), torch.cat([magnitudes, -magnitudes])[codes]


def mxfp4(rows, depth, dtype, key="weight_packed"):
    (codes, values), exponents = _fp4(rows, depth), torch.randint(-7, -4, (rows, depth // 32))
    weight = values * 2.0 ** exponents.repeat_interleave(32, 1)
    return {key: codes, "weight_scale": (exponents + 127).byte()}, weight


def nvfp4(rows, depth, dtype, is_modelopt=False):
    (codes, values), factor = _fp4(rows, depth), (torch.rand(()) + 0.5) / 3 / depth**0.5
    scale = (torch.rand(rows, depth // 16) + 0.5).to(torch.float8_e4m3fn)
    tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor}
    if is_modelopt:
        tensors = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    return tensors | {"weight_scale": scale}, values * scale.float().repeat_interleave(16, 1) * factor


def _integers(rows, depth, dtype, group, has_zeros, bits=4):
    codes, shape = torch.randint(2**bits, (rows, depth)), (rows, depth // group)
    zeros = torch.randint(2**bits, shape) if has_zeros else torch.full(shape, 2 ** (bits - 1))
    scale = ((torch.rand(shape) + 0.5) * 2.7 / 2**bits / depth**0.5).to(dtype)
    return codes, zeros, scale, (codes - zeros.repeat_interleave(group, 1)) * scale.float().repeat_interleave(group, 1)


def packed(rows, depth, dtype, group=128, has_zeros=False, bits=4):
    codes, zeros, scale, weight = _integers(rows, depth, dtype, group or depth, has_zeros, bits)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scale, "weight_shape": torch.tensor([rows, depth])}
    if has_zeros:
        tensors["weight_zero_point"] = pack_to_int32((zeros - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=0)
    return tensors, weight


def unpacked_int4(rows, depth, dtype, group=128):
    codes, _, scale, weight = _integers(rows, depth, torch.bfloat16, group or depth, False)
    return {"weight": (codes - 8).to(torch.int8), "weight_scale": scale}, weight


def _words(codes, bits):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def _awq_words(codes):
    return _words(codes.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)


def gptq(rows, depth, dtype, bits=4):
    codes, _, scale, weight = _integers(rows, depth, dtype, 64, False, bits)
    zeros = torch.full((depth // 64, rows * bits // 32), 0x77777777 if bits == 4 else 0x7F7F7F7F, dtype=torch.int32)
    return {"qweight": _words(codes, bits).T, "qzeros": zeros, "scales": scale.T}, weight


def awq(rows, depth, dtype):
    codes, zeros, scale, weight = _integers(rows, depth, dtype, 128, True)
    words = {"qweight": _awq_words(codes.T), "qzeros": _awq_words(zeros.T)}
    return words | {"scales": scale.T}, weight


def compressed(inputs=None, ignore=(), layout=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": layout or ("float-quantized" if inputs else "pack-quantized"),
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": list(ignore),
    }


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "auto_gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
_FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
_FP8_BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "group_size": None, "block_structure": [128, 128]}

_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_BY_CHANNEL = {"num_bits": 8, "strategy": "channel", "group_size": None}
_FP8_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor", "group_size": None}
_MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
_STATIC, _static = (
    mb.Quantization("w8a8-fp8", static_activations=True),
    functools.partial(scaled, per_tensor=True, is_static=True),
)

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
    "gptq-int8": (functools.partial(gptq, bits=8), GPTQ | {"bits": 8}, "w8a16"),
    "compressed-int8-zeros": (
        functools.partial(packed, has_zeros=True, bits=8),
        compressed(num_bits=8, symmetric=False),
        "w8a16",
    ),
    "compressed-int8-channel": (functools.partial(packed, group=None, bits=8), compressed(**_BY_CHANNEL), "w8a16"),
    "compressed-w8a8-int8": (
        functools.partial(scaled, element=torch.int8),
        compressed(_BY_TOKEN, layout="int-quantized", **_BY_CHANNEL),
        "w8a8-int8",
    ),
    "compressed-w4a8": (unpacked_int4, compressed(_BY_TOKEN, layout="int-quantized"), "w4a8"),
    "compressed-w4a8-channel": (
        functools.partial(unpacked_int4, group=None),
        compressed(_BY_TOKEN, layout="int-quantized", strategy="channel", group_size=None),
        "w4a8",
    ),
    "compressed-fp8-channel": (
        scaled,
        compressed(_BY_TOKEN | {"type": "float"}, type="float", **_BY_CHANNEL),
        "w8a8-fp8",
    ),
    "compressed-fp8-static": (_static, compressed(_FP8_TENSOR, **_FP8_TENSOR), _STATIC),
    "fp8-tensor": (functools.partial(scaled, per_tensor=True), FP8 | {"weight_block_size": None}, "w8a8-fp8"),
    "fp8-static": (_static, FP8 | {"weight_block_size": None, "activation_scheme": "static"}, _STATIC),
    "compressed-mxfp8": (mxfp8, compressed(layout="mxfp8-quantized", num_bits=8, **_MX), "mxfp8"),
    "compressed-mxfp4": (mxfp4, compressed(layout="mxfp4-pack-quantized", **_MX), "mxfp4"),
    "mxfp4": (functools.partial(mxfp4, key="weight"), FP8 | {"store_dtype": "mxfp4"}, "mxfp4"),
    "compressed-nvfp4": (
        nvfp4,
        compressed(layout="nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
        "nvfp4",
    ),
    "modelopt-fp8": (_static, {"quant_method": "modelopt", "quant_algo": "FP8"}, _STATIC),
    "modelopt-mxfp8": (mxfp8, {"quant_method": "modelopt_mxfp8", "quant_algo": "MXFP8"}, "mxfp8"),
    "modelopt-nvfp4": (
        functools.partial(nvfp4, is_modelopt=True),
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
        "nvfp4",
    ),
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
    if FORMATS[name][2] == _STATIC:
        weights = dict.fromkeys(["gate_up_input_scale", "down_input_scale"], torch.full([expert + 1], INPUT_SCALE))
    for suffix in ("", "_bias") if config.expert_bias else ("",):
        gate, up, down = (torch.stack(dequantized[projection + suffix]) for projection in shapes)
        weights |= {f"gate_up{suffix}": torch.cat([gate, up], 1), f"down{suffix}": down}
    return Checkpoint(entry, tensors, weights)


SHAPE = {"hidden_size": 256, "intermediate_size": 128, "num_logical_experts": 8, "top_k": 2}


def config_of(**changes):
    return mb.MoEConfig(**{**SHAPE, "dtype": torch.float32, **changes})


def inputs(config, tokens=19):
    return torch.randn(tokens, config.hidden_size).to(config.dtype), torch.randn(tokens, config.num_logical_experts)


def assert_close(config, got, want):
    assert got.dtype == config.dtype
    assert mb.reference.relative_error(got, want) < mb.reference.tolerance(config)


def on_two_ranks(run, *arguments):
    """Call `run(rank, ...)` in two processes. They are forked, because importing an engine is slow."""
    ranks = torch.multiprocessing.start_processes(run, arguments, 2, join=False, start_method="fork")
    try:
        assert ranks.join(120) or ranks.join(120)
    finally:
        for process in ranks.processes:
            process.kill()

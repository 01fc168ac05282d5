"""Compiling the CUDA backend for an architecture, and what each kernel then uses."""

import dataclasses
import functools
import re

import torch
from triton.backends.compiler import GPUTarget

import moe_backends as mb
from moe_backends.cli.shapes import SHAPES
from moe_backends.quantization.formats import FORMATS
from moe_backends_cuda.gpu_info import GpuInfo
from moe_backends_cuda.platform import CudaPlatform
from tests.support.cases import EVERY_OPTION
from tests.support.machine_code import (
    converted_constants,
    overwritten_operands,
    scattered_reductions,
    shared_bytes_stored,
    stack_bytes,
    wgmma_loops,
)
from tests.support.offline import TILED, Share, compile_cases, kind_of, training_kind_of

CASES = [
    (SHAPES["qwen3-30b"], (1, 16, 256, 640, 1024, 8192)),
    (mb.MoEConfig(7168, 2048, 1, 1), (8, 16, 128)),
    (SHAPES["deepseek-v3-tp8"], (1, 128, 1024, 8192)),
    (SHAPES["mixtral-8x7b"], (1, 128, 8192)),
    (mb.MoEConfig(2880, 2880, 32, 4, activation="swiglu_oai", expert_bias=True, dtype=torch.float16), (1, 8192)),
    (dataclasses.replace(SHAPES["granite-1b"], activation="gelu", dtype=torch.float32), (1, 16, 8192)),
    (dataclasses.replace(EVERY_OPTION, hidden_size=41, dtype=torch.bfloat16), (3,)),
    (
        mb.MoEConfig(64, 64, 6, 2, activation="relu2", router=mb.RouterConfig("sqrt_softplus", weight_on_input=True)),
        (1, 9),
    ),
]
SAMPLE_CASES = [
    (config, counts)
    for (config, _), counts in zip(CASES, [(1, 16, 8192), (16,), (), (), (8192,), (16,), (3,), (1, 9)], strict=True)
]
FORMAT_CASES = [
    (dataclasses.replace(SHAPES["qwen3-30b"], quantization=name), counts)
    for names, counts in [(("fp8-block", "w4a16"), (1, 16, 8192)), (("w8a8-int8", "w4a8", "mxfp8", "nvfp4"), (8192,))]
    for name in names
] + [
    (mb.MoEConfig(256, 256, 1, 1, quantization="fp8-block"), (1,)),
    (mb.MoEConfig(4096, 1024, 8, 2, quantization="fp8-block"), (8192,)),
    (mb.MoEConfig(256, 128, 8, 2, quantization="w4a4-nvfp4"), (3,)),  # its scale groups span threads that lie apart
]
STATIC_NVFP4 = mb.Quantization("w4a4-nvfp4", static_activations=True)
STATIC_NVFP4_CASE = dataclasses.replace(SHAPES["qwen3-30b"], quantization=STATIC_NVFP4), (8192,)
FORMAT_CASES.append(STATIC_NVFP4_CASE)
DECODE_CASES = [(dataclasses.replace(SHAPES["qwen3-30b"], quantization=q), (1,)) for q in (None, "fp8-block", "w4a16")]
ADAPTER_CASES = [
    (dataclasses.replace(SHAPES["qwen3-30b"], quantization=name), (tokens,), 64)
    for name, tokens in [(None, 8192), ("fp8-block", 8192), ("w4a16", 1)]
]
EVERY_ADAPTER_CASE = [
    *(
        (dataclasses.replace(SHAPES["qwen3-30b"], quantization=name), (1, 16, 300, 600, 8192), 64)
        for name in (None, *FORMATS)
    ),
    (SHAPES["deepseek-v3-tp8"], (8192,), 32),
    (SHAPES["mixtral-8x7b"], (1, 128), 512),
    *((config, {1, counts[-1]}, 96) for config, counts in CASES[4:]),
]
TRAINING_CASES = [
    (SHAPES["qwen3-30b"], (8192,)),
    (dataclasses.replace(SHAPES["qwen3-30b"], quantization="w4a16"), (8192,), 32),
]
EVERY_TRAINING_CASE = [
    *TRAINING_CASES,
    (SHAPES["qwen3-30b"], (16, 512)),
    (SHAPES["mixtral-8x7b"], (8192,)),
    *((config, counts[-1:]) for config, counts in CASES[4:]),
    *((dataclasses.replace(SHAPES["qwen3-30b"], quantization=name), (8192,)) for name in FORMATS),
]
NVFP4_CASES = [
    (dataclasses.replace(SHAPES["qwen3-30b"], quantization=quantization), counts, *rank)
    for quantization in ("w4a4-nvfp4", STATIC_NVFP4)
    for counts, *rank in [((1, 16, 256, 8192),), ((8192,), 16)]
]
EVERY_FORMAT_CASE = [
    *FORMAT_CASES,
    *ADAPTER_CASES,
    *((dataclasses.replace(SHAPES["qwen3-30b"], quantization=name), (1, 16, 8192)) for name in FORMATS),
    *NVFP4_CASES,
]
# Outside an exhaustive run, the formats whose GEMM each architecture compiles. They cover its kinds of instruction.
SAMPLED_FORMATS = {
    80: {"fp8-block", "w8a8-int8", "w4a16"},
    90: {config.quantizations[0].name for config, _ in FORMAT_CASES},
    100: {"fp8-block", "w8a8-int8", "w4a16", "w4a4-nvfp4"},
    120: {"fp8-block", "w4a8", "mxfp8", "w4a4-nvfp4"},
}
# For each scope: the cases that the architectures share out, and those that each compiles in an exhaustive run.
SCOPES = {
    "dense": (SAMPLE_CASES, CASES),
    "formats": (FORMAT_CASES + ADAPTER_CASES, EVERY_FORMAT_CASE),
    "decode": (DECODE_CASES, DECODE_CASES),
    "adapters": (ADAPTER_CASES, EVERY_ADAPTER_CASE),
    "training": (TRAINING_CASES, EVERY_TRAINING_CASE),
}
INSTRUCTIONS = r"mma\.sync|wgmma|tcgen05\.mma|cp\.async\.bulk|griddepcontrol\.wait"
INSTRUCTIONS += r"|\.tf32|\.e4m3\.e4m3|\.s8\.s8|mxf4nvf4"


def format_kind_of(architecture, facts):
    """The known bugs of compilers are in Hopper's quantized GEMMs and depend on the tile, so it compiles them all."""
    if architecture == 90 and facts["kernel"] in TILED:
        return tuple(facts.values())
    is_quantized = facts["kernel"] in (*TILED, "_act_quant", "_route_quant", "_shrink", "_lora_activate")
    return kind_of(facts, SAMPLED_FORMATS[architecture]) if is_quantized else None


def report(architecture, scope, sharing=()):
    """Return what each kernel uses. `sharing` are the architectures that share out the cases, if any do."""
    kinds = {"formats": functools.partial(format_kind_of, architecture), "training": training_kind_of}
    dealt = None if scope == "dense" else ()
    share = Share(architecture, sharing, kinds.get(scope, kind_of), dealt) if sharing else None
    return list(_compiled(architecture, SCOPES[scope][not sharing], scope == "training", share))


def _compiled(architecture, cases, trains, share):
    platform = CudaPlatform(GpuInfo.of("offline", divmod(architecture, 10)))
    for kernel, facts in compile_cases(platform, GPUTarget("cuda", architecture, 32), cases, trains, share):
        loops = wgmma_loops(kernel) if "wgmma" in kernel.asm["ptx"] else []
        yield facts | {
            "shared": kernel.metadata.shared,
            "stack": stack_bytes(kernel),
            "overwritten": [write for loop in loops for write in overwritten_operands(loop)],
            "scattered": scattered_reductions(kernel.asm["ttgir"]),
            "converted_constants": converted_constants(kernel),
            "stored_in_loop": max(map(shared_bytes_stored, loops), default=0),
            "instructions": sorted(set(re.findall(INSTRUCTIONS, kernel.asm["ptx"]))),
        }

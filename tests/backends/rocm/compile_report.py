"""Compiling the ROCm backend for a target, and what each kernel then uses."""

import dataclasses
import itertools
import re

import torch
from triton.backends.compiler import GPUTarget

import moe_backends as mb
from moe_backends.cli.shapes import SHAPES
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.tiles import Problem
from moe_backends.specs import experts_specs
from moe_backends_rocm.gpu_info import GPUS
from moe_backends_rocm.platform import RocmPlatform
from tests.support.cases import QUANTIZATIONS
from tests.support.compile_report import ADAPTER_CASES, CASES, EVERY_ADAPTER_CASE, SCOPES, STATIC_NVFP4_CASE
from tests.support.machine_code import scattered_reductions
from tests.support.offline import TILED, Share, compile_cases, kind_of, training_kind_of

# One target for each instruction set. The others differ from one of these only in the size of the chip.
FAMILIES = "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"
TOKENS = 8192, 1024, 256, 64, 16, 2, 1
UNUSUAL = {(37, 131, 4, 2): torch.bfloat16, (2880, 2880, 4, 4): torch.float16, (256, 128, 2, 1): torch.float32}
SPILLS = r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s+(\d+)"


def problem_for(platform, config, tokens):
    spec = experts_specs(config)[0]
    return Problem(spec, tokens, True, QuantStrategy.for_gemm(spec, True, platform.instructions))


def shipped(platform, exhaustive):
    """Yield calls of real models that together use every format and every tile, or every pairing if `exhaustive`."""
    seen = set()
    for shape, tokens, quantization in itertools.product(SHAPES.values(), TOKENS, [None, *QUANTIZATIONS]):
        config = dataclasses.replace(shape, quantization=quantization, shared_intermediate_size=0)
        tiles = platform.tiles(problem_for(platform, config, tokens))
        if exhaustive:
            uses = {(quantization, name, tile) for name, tile in vars(tiles).items()}
        else:
            uses = {quantization and quantization.name, tiles.gate_up, tiles.down}
        if not uses <= seen:
            seen |= uses
            yield config, [tokens]


def inference_cases(platform, exhaustive):
    cases = [*shipped(platform, exhaustive), *ADAPTER_CASES, *((config, counts[-1:]) for config, counts in CASES[4:7])]
    cases.append(STATIC_NVFP4_CASE)
    if exhaustive:
        cases += CASES + EVERY_ADAPTER_CASE
        for (sizes, dtype), quantization in itertools.product(UNUSUAL.items(), QUANTIZATIONS):
            cases.append((mb.MoEConfig(*sizes, dtype=dtype, quantization=quantization), (1, 600)))
    return cases


def sampled_formats(gpu):
    """Return a format for each kind of matrix instruction that the GPU has, and one that is unpacked."""
    return {None, "w4a16", "w8a8-int8", *["fp8-block"] * bool(gpu.fp8), *["mxfp8", "w4a4-mxfp4"] * gpu.has_mx}


def report(target, trains, exhaustive):
    """Return what each kernel uses. Unless `exhaustive`, the targets share out the cases."""
    gpu = GPUS[target]
    platform, share = RocmPlatform(gpu), None
    cases = SCOPES["training"][exhaustive] if trains else inference_cases(platform, exhaustive)
    if not exhaustive and trains:
        share = Share(target, FAMILIES, training_kind_of)
    elif not exhaustive:
        formats = sampled_formats(gpu)
        share = Share(target, [*GPUS], lambda facts: kind_of(facts, formats) if target in FAMILIES else None, TILED)
    kernels = compile_cases(platform, GPUTarget("hip", target, gpu.warp_size), cases, trains, share)
    return [facts | described(kernel, gpu) for kernel, facts in kernels]


def report_alternatives(target, quantization, tokens):
    """Return what the GEMMs use with each tile that the tuner may try in place of the default."""
    gpu, config = GPUS[target], dataclasses.replace(SHAPES["qwen3-30b"], quantization=quantization)
    platform, found = RocmPlatform(gpu), []
    for tiles in list(platform.alternatives(problem_for(platform, config, tokens))):
        platform.tiles = lambda problem, tiles=tiles: tiles
        kernels = compile_cases(
            platform, GPUTarget("hip", target, gpu.warp_size), [(config, [tokens])],
            share=lambda _, facts: facts["kernel"] in TILED,
        )  # fmt: skip
        found += [facts | described(kernel, gpu) for kernel, facts in kernels]
    return found


def described(kernel, gpu):
    code = kernel.asm["amdgcn"]
    return {
        "lds": kernel.metadata.shared,
        "threads": gpu.warp_size * kernel.metadata.num_warps,
        "spills": [int(count) for count in re.findall(SPILLS, code)],
        "scattered": scattered_reductions(kernel.asm["ttgir"]),
        "mmas": sorted(set(re.findall(r"\bv_((?:mfma|wmma)_\w+)", code))),
        "element_codes": sorted(set(re.findall(r"\b(?:cbsz:\d|blgp:\d|matrix_[ab]_fmt:\w+)", code))),
    }

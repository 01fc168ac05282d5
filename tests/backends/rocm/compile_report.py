"""Compile the ROCm backend for a target and print what each kernel uses, as JSON. It needs a process of its own."""

import dataclasses
import itertools
import json
import re
import sys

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
from tests.support.compile_report import ADAPTER_CASES, CASES, EVERY_ADAPTER_CASE, SCOPES
from tests.support.machine_code import scattered_reductions
from tests.support.offline import compile_cases

TOKENS = 8192, 1024, 256, 64, 16, 2, 1
UNUSUAL = {(37, 131, 4, 2): torch.bfloat16, (2880, 2880, 4, 4): torch.float16, (256, 128, 2, 1): torch.float32}
SPILLS = r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s+(\d+)"


def shipped(platform, exhaustive):
    """Yield calls of real models that together use every format and every tile, or every pairing if `exhaustive`."""
    seen = set()
    for shape, tokens, quantization in itertools.product(SHAPES.values(), TOKENS, [None, *QUANTIZATIONS]):
        config = dataclasses.replace(shape, quantization=quantization, shared_intermediate_size=0)
        (spec,) = experts_specs(config)
        tiles = platform.tiles(Problem(spec, tokens, True, QuantStrategy.for_gemm(spec, True, platform.instructions)))
        if exhaustive:
            uses = {(quantization, name, tile) for name, tile in vars(tiles).items()}
        else:
            uses = {quantization and quantization.name, tiles.gate_up, tiles.down}
        if not uses <= seen:
            seen |= uses
            yield config, [tokens]


def inference_cases(platform, exhaustive):
    cases = [*shipped(platform, exhaustive), *ADAPTER_CASES, *((config, counts[-1:]) for config, counts in CASES[4:7])]
    if exhaustive:
        cases += CASES + EVERY_ADAPTER_CASE
        for (sizes, dtype), quantization in itertools.product(UNUSUAL.items(), QUANTIZATIONS):
            cases.append((mb.MoEConfig(*sizes, dtype=dtype, quantization=quantization), (1, 600)))
    return cases


def report(target, scope):
    platform, trains = RocmPlatform(GPUS[target]), "training" in scope
    cases = SCOPES[scope] if trains else inference_cases(platform, scope == "exhaustive")
    for kernel, facts in compile_cases(platform, GPUTarget("hip", target, 64), cases, trains):
        code = kernel.asm["amdgcn"]
        yield facts | {
            "lds": kernel.metadata.shared,
            "threads": 64 * kernel.metadata.num_warps,
            "spills": [int(count) for count in re.findall(SPILLS, code)],
            "scattered": scattered_reductions(kernel.asm["ttgir"]),
            "mfmas": sorted(set(re.findall(r"v_mfma_\w+", code))),
            "element_codes": sorted(set(re.findall(r"\b(?:cbsz|blgp):\d", code))),
        }


if __name__ == "__main__":
    print(json.dumps(list(report(*sys.argv[1:]))))

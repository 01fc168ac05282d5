"""Small odd-shaped layers that together take every branch of the native kernels, and the plans that they compile."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends.specs import experts_specs
from moe_backends.testing import checks, gradients
from moe_backends.testing.adapters import mixed_adapters
from moe_backends.testing.subject import Subject
from moe_backends_cuda.backend import CudaBackend
from tests.support.cases import Target, with_platform

pytest.importorskip("triton")
from moe_backends.kernels.launch.strategy import Instructions, QuantStrategy
from moe_backends.kernels.launch.tiles import DecodeConfig, Problem
from moe_backends.kernels.projection import projections
from moe_backends_cuda.hopper.gemv_plan import HopperGemvConfig
from moe_backends_cuda.hopper.plan import Plan
from moe_backends_cuda.hopper.tiles import offered_backward_tiles, offered_tiles
from moe_backends_cuda.hopper.wgrad import HopperWgrad, WgradPlan

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available()
    or "and the native kernels" not in CudaBackend().probe(torch.device("cuda", 0)).summary,
    reason="needs a Hopper GPU and the hopper extra",
)


def problem_of(config, tokens=1, **changes):
    spec = dataclasses.replace(experts_specs(config)[0], **changes)
    return Problem(spec, tokens, True, QuantStrategy.for_gemm(spec, True, Instructions(torch.float8_e4m3fn)))


def strides_of(spec):
    return [(rows * size_k, size_k, 1) for (rows, size_k), _ in (spec.tensors["gate_up"], spec.tensors["down"])]


def plans(problem, tiles):
    gate_up, down = projections(problem.spec, strides_of(problem.spec), problem.strategy)
    return Plan(gate_up, tiles.gate_up, down.input_prep), Plan(down, tiles.down, None)


@dataclasses.dataclass(frozen=True)
class Case:
    config: mb.MoEConfig
    adapted: bool = False
    interleaved: bool = False

    @property
    def problem(self):
        experts = self.config.num_physical_experts + self.adapted
        return problem_of(
            self.config, num_local_experts=experts, adapter_rank=64 * self.adapted, interleaved=self.interleaved
        )

    @property
    def tiles(self):
        return offered_tiles(self.problem)

    def subject(self, index):
        """Return a subject that uses `self.tiles[index]` at any number of tokens."""
        tiles, gpu = self.tiles[index], Target(CudaBackend(), torch.device("cuda", 0))
        rules = gpu.backend.platform(gpu.device)
        forward_rules, backward_rules = rules.tiles, rules.backward_tiles

        def backward_tiles(problem):
            offered = offered_backward_tiles(problem, backward_rules(problem))
            return offered[min(index, 1)] if offered else backward_rules(problem)

        target = with_platform(
            gpu,
            tiles=lambda problem: tiles if problem.aligned else forward_rules(problem),
            backward_tiles=backward_tiles,
            native_wgrad=lambda shape: HopperWgrad(plan) if (plan := WgradPlan(shape)).is_supported else None,
        )
        return Subject(target.backend, target.device)

    def decoding_subject(self, num_warps=3, num_stages=2):
        """Return a subject that uses the native GEMV at any number of tokens."""
        tile, gpu = HopperGemvConfig.of(num_warps, num_stages), Target(CudaBackend(), torch.device("cuda", 0))
        rules = gpu.backend.platform(gpu.device).tiles
        target = with_platform(
            gpu, tiles=lambda problem: DecodeConfig(tile, tile) if problem.aligned else rules(problem)
        )
        return Subject(target.backend, target.device)

    def check(self, index, counts):
        """An `index` of None stands for the GEMV."""
        subject = self.decoding_subject() if index is None else self.subject(index)
        if self.adapted:
            mixed_adapters(subject, self.config, counts)
        elif self.interleaved:
            checks.borrowed(subject, self.config, interleaved=True)
        else:
            subject.compare(*subject.layer(self.config), *counts)

    def check_gradients(self, index, counts):
        subject = self.subject(index)
        if self.adapted:
            gradients.adapter_gradients(subject, self.config, counts)
        elif self.interleaved:
            gradients.borrowed_gradients(subject, self.config, True, counts[-1])
        else:
            gradients.gradients(subject, self.config, counts)


def _case(hidden, inner, quantization=None, adapted=False, interleaved=False, **options):
    return Case(mb.MoEConfig(hidden, inner, 3, 2, quantization=quantization, **options), adapted, interleaved)


_HALF, _ON_INPUT = torch.float16, mb.RouterConfig(weight_on_input=True)
CASES = {
    "bf16": _case(544, 96, activation="swiglu_oai", expert_bias=True, router=_ON_INPUT),
    "fp16, one step": _case(32, 32, activation="relu2", dtype=_HALF),
    "interleaved": _case(160, 96, interleaved=True),
    "fp8-block": _case(416, 160, "fp8-block", activation="gelu", expert_bias=True, router=_ON_INPUT),
    "fp8-block, ungated": _case(128, 384, "fp8-block", activation="relu2", dtype=_HALF),
    "w8a8-int8": _case(288, 96, "w8a8-int8", activation=mb.Activation("swiglu_clamp_output", 0.5), expert_bias=True),
    "w8a8-int8, fp16": _case(160, 288, "w8a8-int8", activation="gelu_tanh", dtype=_HALF),
    "w4a16": _case(352, 160, mb.Quantization("w4a16", group_size=32), expert_bias=True),
    "w4a16, fp16": _case(
        320, 192, mb.Quantization("w4a16", group_size=64, zero_points=True, scale_dtype=_HALF),
        activation=mb.Activation("swiglu_clamp_input", 0.5), dtype=_HALF,
    ),
    "w4a16, wide groups": _case(
        768, 288, mb.Quantization("w4a16", group_size=256, zero_points=True), activation="relu2"
    ),
    "mxfp4": _case(96, 160, "mxfp4", activation="swiglu_oai", expert_bias=True),
    "mxfp4, whole steps": _case(512, 256, "mxfp4"),
    "nvfp4": _case(320, 192, "nvfp4", expert_bias=True),
    "nvfp4, whole steps": _case(512, 256, "nvfp4", activation="relu2"),
    "w8a16": _case(352, 160, "w8a16", expert_bias=True),
    "w8a16, narrow groups": _case(256, 96, mb.Quantization("w8a16", group_size=32), activation="relu2"),
    "w4a16, whole steps": _case(512, 256, mb.Quantization("w4a16", group_size=32, zero_points=True)),
    "w4a4-mxfp4": _case(288, 96, "w4a4-mxfp4"),
    "w8a8-fp8": _case(416, 160, "w8a8-fp8", expert_bias=True),
    "w8a8-fp8, one scale": _case(
        96, 288, mb.Quantization("w8a8-fp8", group_size="tensor"), activation="relu2", dtype=_HALF
    ),
    "mxfp8": _case(352, 160, "mxfp8", expert_bias=True),
    "mxfp8, whole steps": _case(512, 256, "mxfp8", activation="relu2"),
    "w4a8, symmetric": _case(352, 160, "w4a8", expert_bias=True),
    "w4a8, narrow groups": _case(
        288, 96, mb.Quantization("w4a8", group_size=32, zero_points=True, scale_dtype=_HALF), dtype=_HALF
    ),
    "w4a8, wide groups": _case(1056, 512, mb.Quantization("w4a8", group_size=512), activation="relu2", dtype=_HALF),
    "w4a8, one scale": _case(544, 96, mb.Quantization("w4a8", group_size="channel")),
    "w4a8, float32 scales": _case(512, 160, mb.Quantization("w4a8", group_size=64, scale_dtype=torch.float32)),
    "w4a16, a short row": _case(544, 96, mb.Quantization("w4a16", zero_points=True)),
    "w8a16, one scale": _case(544, 96, mb.Quantization("w8a16", group_size="channel", scale_dtype=torch.bfloat16)),
    "w8a16, one float32 scale": _case(544, 96, mb.Quantization("w8a16", group_size="channel")),
    "w8a16, zero points": _case(352, 160, mb.Quantization("w8a16", group_size=32, zero_points=True)),
    "w8a16, fp16": _case(352, 160, mb.Quantization("w8a16", scale_dtype=_HALF), dtype=_HALF),
    "w8a16, fp16 with float32 scales": _case(
        320, 192, mb.Quantization("w8a16", group_size=64, zero_points=True, scale_dtype=torch.float32), dtype=_HALF
    ),
    "w4a16, float16 scales": _case(352, 160, mb.Quantization("w4a16", scale_dtype=_HALF)),
    "w4a16, fp16 with bfloat16 scales": _case(352, 160, "w4a16", dtype=_HALF),
    "w4a16, the largest tables": _case(
        544, 96, mb.Quantization("w4a16", group_size=32, zero_points=True, scale_dtype=torch.float32)
    ),
    **{
        f"{name or 'bf16'}, adapted": _case(288, 160, name, True)
        for name in (None, "fp8-block", "w8a8-fp8", "w8a8-int8", "w4a16", "w8a16", "mxfp8", "w4a8")
    },
}  # fmt: skip
GEMV_CASES = CASES | {
    "w4a8": _case(1056, 288, mb.Quantization("w4a8", group_size=64, zero_points=True), dtype=_HALF),
    "nvfp4, an odd number of 32 columns": _case(416, 160, "nvfp4"),
    "w4a16, one scale": _case(544, 96, mb.Quantization("w4a16", group_size="channel", scale_dtype=torch.float32)),
    "w8a16, wide groups": _case(1312, 288, mb.Quantization("w8a16", group_size=512, scale_dtype=_HALF)),
    "adapted, weight on the input": _case(288, 96, None, True, activation="relu2", expert_bias=True, router=_ON_INPUT),
}
TRAINING_CASES = {
    "a bias, and the weight on the input": _case(544, 96, activation="gelu", expert_bias=True, router=_ON_INPUT),
    "swiglu_oai": _case(288, 288, activation="swiglu_oai", expert_bias=True),
    "swiglu_clamp_input": _case(256, 512, activation=mb.Activation("swiglu_clamp_input", 0.5)),
    "swiglu_clamp_output": _case(160, 96, activation=mb.Activation("swiglu_clamp_output", 0.5), dtype=_HALF),
    "gelu_tanh": _case(96, 160, activation="gelu_tanh"),
    **{
        name: CASES[name]
        for name in (
            "fp16, one step",
            "interleaved",
            "fp8-block, ungated",
            "w4a16",
            "bf16, adapted",
            "w4a16, adapted",
            "w8a8-fp8",
            "mxfp8",
            "w4a8, symmetric",
        )
    },
}
SANITIZED = [
    (CASES[name], index)
    for name, index in [
        ("bf16", 1), ("fp16, one step", 0), ("fp8-block", 1), ("fp8-block, ungated", 2), ("w8a8-int8", 0), ("w4a16", 0),
        ("w4a16, fp16", 5), ("mxfp4", 1), ("w4a16, adapted", 4), ("fp8-block, adapted", 1), ("nvfp4", 5),
        ("nvfp4, whole steps", 2), ("w8a16", 3), ("w8a8-fp8", 1), ("mxfp8", 4), ("w4a8, symmetric", 3),
        ("w4a8, narrow groups", 0), ("w4a8, one scale", 1), ("w4a16, a short row", 2),
        ("w4a16, the largest tables", 0), ("w8a16, fp16 with float32 scales", 4), ("w8a16, one float32 scale", 5),
    ]
]  # fmt: skip

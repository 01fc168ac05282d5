"""The benchmark grid: its shapes and inputs, its roofline floor, and how one cell of it is timed."""

import dataclasses
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from moe_backends.cli.shapes import SHAPES as BUILT_IN
from moe_backends.config import MoEConfig
from moe_backends.quantization.formats import FORMATS, Quantization
from moe_backends.specs import experts_specs

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (hidden, router logits) -> output
Batches = list[tuple[torch.Tensor, torch.Tensor]]
Timer = Callable[[Layer, Batches], float]

SHAPES = {name: BUILT_IN[name] for name in ("mixtral-8x7b", "olmoe", "qwen3-30b", "deepseek-v3-tp8", "qwen3-next")}
TOKENS = (1, 16, 128, 1024, 8192)

WITH_PEERS = ("bf16", "fp8-block", "w8a8-int8", "w4a16")
CASES = (
    {
        (name, label): dataclasses.replace(shape, quantization=None if label == "bf16" else label)
        for name, shape in SHAPES.items()
        for label in (("bf16", *FORMATS) if name == "qwen3-30b" else (*WITH_PEERS, "mxfp8"))
    }
    | {
        ("mixtral-8x7b", label): dataclasses.replace(SHAPES["mixtral-8x7b"], quantization=label)
        for label in ("w8a8-fp8", "w8a16", "mxfp4", "nvfp4")
    }
    | {
        ("gpt-oss-20b", "w4a16-g32"): MoEConfig(2880, 2880, 32, 4, quantization=Quantization("w4a16", group_size=32)),
        ("gpt-oss-20b", "mxfp4"): MoEConfig(2880, 2880, 32, 4, quantization="mxfp4"),
    }
)

# These shapes are outside the main grid. `RECORDED` uses router logits recorded from the real model.
RECORDED, OTHER_TOKENS = "granite-1b", (3, 48, 300, 3000)
OTHER_SHAPES = {
    RECORDED: BUILT_IN[RECORDED],
    "deepseek-v2-lite": MoEConfig(2048, 1408, 64, 6),
    "phi-3.5-moe": MoEConfig(4096, 6400, 16, 2),
}
# These shapes test the tile rules, so no rule may be fitted to them, and they run only when they are asked for.
HELD_OUT_SHAPES = {
    "glm-4.7-flash": MoEConfig(2048, 1536, 64, 4),
    "granite-4-small": MoEConfig(4096, 768, 72, 10),
    "jamba-mini": MoEConfig(4096, 14336, 16, 2),
    "kimi-linear-48b": MoEConfig(2304, 1024, 256, 8),
    "solar-open-100b": MoEConfig(4096, 1280, 128, 8),
    "trinity-mini": MoEConfig(2048, 1024, 128, 8),
}
OFF_GRID_SHAPES = OTHER_SHAPES | HELD_OUT_SHAPES
OTHER_CASES = {
    (name, label): dataclasses.replace(shape, quantization=None if label == "bf16" else label)
    for name, shape in OFF_GRID_SHAPES.items()
    for label in WITH_PEERS
}


def case(name: str, label: str) -> tuple[MoEConfig, tuple[int, ...]]:
    """Return a case's layer config and token counts."""
    return (OTHER_CASES[name, label], OTHER_TOKENS) if name in OFF_GRID_SHAPES else (CASES[name, label], TOKENS)


def weights(shape: MoEConfig) -> dict[str, torch.Tensor]:
    """Return random bf16 gate_up [E, 2I, H] (gate rows first) and down [E, H, I]."""
    e, h, i = shape.num_logical_experts, shape.hidden_size, shape.intermediate_size
    return {"gate_up": random(e, 2 * i, h).mul_(h**-0.5), "down": random(e, h, i).mul_(i**-0.5)}


def router(shape: MoEConfig) -> torch.Tensor:
    """Return a random router [E, H] in bf16, as checkpoints have it."""
    return random(shape.num_logical_experts, shape.hidden_size) / 64


def inputs(shape: MoEConfig, tokens: int, recorded: torch.Tensor | None = None) -> Batches:
    """Return several batches that route differently, so that the weights are not served from L2.

    The logits are random, or consecutive rows of `recorded` if that is given.
    """

    def logits() -> torch.Tensor:
        if recorded is None:
            return random(tokens, shape.num_logical_experts).float()
        return recorded.roll(int(torch.randint(len(recorded), ())), 0)[:tokens].cuda()

    return [(random(tokens, shape.hidden_size), logits()) for _ in range(16 if tokens <= 16 else 4)]


@functools.cache
def ceilings() -> tuple[float, float]:
    """Measure this GPU's bytes per second (a 2 GiB copy) and bf16 FLOP per second (an 8192^3 GEMM)."""
    source, square = random(2**30), random(8192, 8192)
    target = torch.empty_like(source)
    copy_us, gemm_us = median_us(lambda: target.copy_(source)), median_us(lambda: square @ square)
    return 2 * source.nbytes / copy_us * 1e6, 2 * 8192**3 / gemm_us * 1e6


def floor_us(shape: MoEConfig, tokens: int) -> float:
    """Return the roofline time: the larger of the time to read the active experts and the time for the FLOPs."""
    experts, per_expert = shape.num_logical_experts, 3 * shape.hidden_size * shape.intermediate_size
    hit = experts * (1 - (1 - shape.top_k / experts) ** tokens)
    (spec,) = experts_specs(shape)
    moved = (
        hit * sum(math.prod(size) * dtype.itemsize for size, dtype in spec.tensors.values())
        + 4 * tokens * shape.hidden_size
    )
    bytes_per_s, flops_per_s = ceilings()
    if shape.quantization in ("fp8-block", "w8a8-fp8", "w8a8-int8", "w4a8"):
        flops_per_s *= 2
    return 1e6 * max(moved / bytes_per_s, 2 * tokens * shape.top_k * per_expert / flops_per_s)


def graph_us(layer: Layer, batches: Batches) -> float:
    """Return the median microseconds per call, replaying a CUDA graph with one call per batch."""
    for batch in batches[:2]:
        layer(*batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in batches:
            layer(*batch)
    return median_us(graph.replay) / len(batches)


def eager_us(layer: Layer, batches: Batches) -> float:
    """Return the median microseconds per call without a graph, which includes launch overhead."""
    return median_us(lambda: [layer(*batch) for batch in batches]) / len(batches)


def rounds(timer: Timer, layers: Mapping[str, Layer], batches: Batches, count: int) -> dict[str, list[float]]:
    """Return each layer's time in each round. A GPU slows as it heats up, so the order is reversed every round."""
    times = defaultdict(list)
    for turn in range(count):
        for contender in reversed(list(layers)) if turn % 2 else layers:
            times[contender].append(timer(layers[contender], batches))
    return times


def in_turns(timer: Timer, layers: Mapping[str, Layer], batches: Batches) -> dict[str, float]:
    """Return each layer's median time over three rounds."""
    return {contender: statistics.median(times) for contender, times in rounds(timer, layers, batches, 3).items()}


def scratch_bytes(layer: Layer, hidden: torch.Tensor, logits: torch.Tensor) -> int:
    """Return the peak memory of a call, not counting its output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = layer(hidden, logits)
    return torch.cuda.max_memory_allocated() - before - output.nbytes


def median_us(run: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times[2:])


def random(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16)

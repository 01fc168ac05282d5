"""An estimate of a call's time on a Hopper GPU, by which its tiles are chosen.

A kernel takes about the longer of two times: that of reading the experts, and that of its busiest SM. The constants are
a least-squares fit to timings on an H200, which docs/cuda.md describes. Those of an SM are in clock cycles, so they
hold for any Hopper GPU.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch

from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.tiles import GemmConfig, GroupedConfig, Problem
from moe_backends_cuda.hopper.plan import HopperGemmConfig

_READ_EFFICIENCY = 0.92  # of the nominal bandwidth
_SLOWDOWN_PER_ROW = 3.5e-4  # of reading, since a taller tile leaves room for fewer stages
_OVERLAP = 3.5  # the order of the norm that stands for the longer of two times
_DECODE_US, _GROUPED_US = 5.3, 12.8  # launching, routing, sorting and the first loads

_GEMV_CYCLES = 0.036  # for each weight
_ROUTING_CYCLES = 0.18  # for each router column and each column of a route's activations
_STEP_CYCLES = 310  # for each step along K
_DEQUANTIZE_CYCLES = 0.0123  # for each weight
_MMA_CYCLES = {"dense": 8e-4, "8-bit": 3.6e-4, "dequantized": 4.45e-4}  # for each weight and row


@dataclass(frozen=True)
class Card:
    """The figures of a GPU that the model needs. The defaults are those of an H100 SXM."""

    multiprocessors: int = 132
    cycles_per_us: float = 1980
    bytes_per_us: float = 3.35e6

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties: Any = torch.cuda.get_device_properties(device)
        transfers_per_us = 2 * properties.memory_clock_rate / 1000
        return cls(
            properties.multi_processor_count,
            properties.clock_rate / 1000,
            transfers_per_us * properties.memory_bus_width / 8,
        )


def decode_us(problem: Problem, card: Card) -> float:
    """Return the time of the native GEMV, which reads an expert once for each route.

    Every block routes its token, even if the route then turns out to be another rank's.
    """
    spec = problem.spec
    weights = sum(matrix.parts * matrix.width * matrix.depth for matrix in spec.matrices.values())
    columns = spec.num_local_experts / spec.local_route_fraction
    cycles = problem.num_local_routes * weights * _GEMV_CYCLES
    cycles += problem.tokens * spec.top_k * spec.intermediate_size * columns * _ROUTING_CYCLES
    return _DECODE_US + _longer(problem.num_local_routes * spec.expert_bytes, cycles / card.multiprocessors, card)


def grouped_us(problem: Problem, tiles: GroupedConfig, card: Card) -> float:
    """Return the time of the grouped pipeline, without the combine, which does not depend on the tiles."""
    spec, total = problem.spec, _GROUPED_US
    sizes = [(matrix.parts * matrix.width, matrix.depth) for matrix in spec.matrices.values()]
    bytes_per_weight = _expected_blocks(problem, problem.tokens) * spec.expert_bytes / sum(map(math.prod, sizes))
    for (size_n, size_k), tile in zip(sizes, (tiles.gate_up, tiles.down), strict=True):
        count = _expected_blocks(problem, tile.block_m)
        jobs = count * ceil_div(size_n, tile.block_n)
        cycles = max(1, jobs / card.multiprocessors + 0.5) * _job_cycles(problem, tile, count, size_k)
        slowness = 1 + _SLOWDOWN_PER_ROW * tile.block_m
        total += _longer(slowness * bytes_per_weight * size_n * size_k, cycles, card)
    return total


def _job_cycles(problem: Problem, tile: GemmConfig, count: float, size_k: int) -> float:
    """Return the cycles for which one job keeps an SM busy, given the number of tiles along M."""
    if isinstance(tile, HopperGemmConfig):
        granularity, steps = tile.m_granularity, float(ceil_div(size_k, tile.block_k))
    else:  # several of Triton's programs share an SM, so their steps cost in proportion to their size
        granularity, steps = tile.block_m, size_k * tile.block_n / 2**14
    rows = _expected_blocks(problem, granularity) * granularity / count
    if problem.strategy.unpack_threads:
        per_weight = _DEQUANTIZE_CYCLES + rows * _MMA_CYCLES["dequantized"]
    else:
        per_weight = rows * _MMA_CYCLES["8-bit" if problem.spec.quantization else "dense"]
    return size_k * tile.block_n * per_weight + steps * _STEP_CYCLES


def _expected_blocks(problem: Problem, rows: int) -> float:
    """Return the expected number of blocks of `rows` that cover all experts' routes, if routing is uniform."""
    experts, mean = problem.spec.num_local_experts, max(problem.rows_per_expert, 1e-9)
    chance = min(mean / problem.tokens, 1)
    if mean > 8 * rows:
        return experts * (mean / rows + 0.5)
    load = NormalDist(mean, math.sqrt(mean * (1 - chance)) + 1e-9)
    further = sum(
        1 - load.cdf(start + 0.5) for start in range(rows, min(problem.tokens, int(2 * mean) + 2 * rows), rows)
    )
    return experts * (1 - (1 - chance) ** problem.tokens + further)


def _longer(size: float, cycles: float, card: Card) -> float:
    """Return the microseconds to read `size` bytes during `cycles` of work. Two similar times overlap worst."""
    memory, work = size / (_READ_EFFICIENCY * card.bytes_per_us), cycles / card.cycles_per_us
    return (memory**_OVERLAP + work**_OVERLAP) ** (1 / _OVERLAP)

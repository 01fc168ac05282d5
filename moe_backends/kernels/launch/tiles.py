"""The kernels' tile configs, and the description of a call from which a platform chooses them."""

import math
from dataclasses import dataclass, field

from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.specs import ExpertsSpec


def router_suits_gemv(tokens: int, weights: int) -> bool:
    """Return whether the router's logits come from a GEMV. It takes any dtype, and reads the weight per token."""
    return tokens <= 16 and tokens * weights <= 2**21


@dataclass(frozen=True)
class GemmConfig:
    """The tile that one program of a grouped GEMM computes, and how it is loaded.

    Attributes:
        block_m: The routes in a tile. All go to one expert.
        block_n: The weight rows in a tile, counting gate and up together.
        block_k: The step along the reduction dimension.
        halve_m: Use `block_m / 2` rows when an expert's last tile is at most half full.
        use_tma: Load the weights through a tensor descriptor.
        use_tma_a: Load the activations through one too. Only the down projection can, as its rows are already sorted.
        swap_ab: Make the weights the MMA's left operand. Unpacked weights can then stay in registers, and a small
            `block_m` can use instructions whose M dimension is large.
        paired_n: Compute two adjacent blocks of `block_n`, with an accumulator for each.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    halve_m: bool = False
    use_tma: bool = False
    use_tma_a: bool = False
    swap_ab: bool = False
    paired_n: bool = False
    warp_size: int = 32

    @property
    def total_n(self) -> int:
        """Return the number of weight rows that one program covers."""
        return self.block_n * (2 if self.paired_n else 1)


@dataclass(frozen=True)
class GemvConfig:
    """The tile that one program of a GEMV computes.

    Attributes:
        block_n: The outputs in a tile.
        block_k: The step along the reduction dimension.
        block_routes: The routes that are computed at once. With quantized weights, `block_routes * block_k` should give
            every thread 16 bytes to load.
        unroll: The unroll factor of the K loop.
        evict_first: Load the weights with the evict-first cache policy.
    """

    block_n: int
    block_k: int
    num_warps: int
    block_routes: int = 1
    unroll: int = 1
    evict_first: bool = False


@dataclass(frozen=True)
class GroupedConfig:
    """The tiles of the grouped pipeline. Both have the same `block_m`, because they share one `Schedule`."""

    gate_up: GemmConfig
    down: GemmConfig


@dataclass(frozen=True)
class DecodeConfig:
    """The tiles of the decode pipeline.

    The gate_up kernel ends by prefetching the first `prefetch_bytes` of each route's down weights into the cache.
    """

    gate_up: GemvConfig
    down: GemvConfig
    prefetch_bytes: int = 0


PipelineConfig = GroupedConfig | DecodeConfig


@dataclass(frozen=True)
class BackwardConfig:
    """The tiles of the backward pass.

    Attributes:
        down, gate_up: The tiles of the GEMMs that multiply by those matrices' transposes, with the same `block_m`.
        wgrad: The tile of a weight's gradient. `block_m` and `block_n` span the weight, and `block_k` counts routes.
    """

    down: GemmConfig
    gate_up: GemmConfig
    wgrad: GemmConfig


@dataclass(frozen=True)
class Problem:
    """A call for which tiles are chosen.

    Attributes:
        aligned: Every weight row is contiguous and 16-byte aligned, and every scale tensor is 16-byte aligned. For
            the backward pass, contiguous columns will do too.
        strategy: The strategy of a GEMM. With 8-bit operands `block_k` must divide the format's group size, and with
            `unpack_threads` it must be at least 32.
    """

    spec: ExpertsSpec
    tokens: int
    aligned: bool
    strategy: QuantStrategy = field(default_factory=QuantStrategy)

    @property
    def num_local_routes(self) -> int:
        """Return the expected number of routes to this rank's experts."""
        return math.ceil(self.tokens * self.spec.top_k * self.spec.local_route_fraction)

    @property
    def rows_per_expert(self) -> float:
        return self.num_local_routes / self.spec.num_local_experts

    @property
    def suits_gemv(self) -> bool:
        """Return whether to use GEMVs. They read an expert once per route, so they win only if few routes share one."""
        spec = self.spec
        is_few = self.tokens == 1 or (self.tokens <= 4 and 2 * self.num_local_routes <= spec.num_local_experts)
        return is_few and self.aligned and not (spec.quantization and spec.quantization.group_index)

    def num_programs(self, block_m: int, grid_n: int) -> int:
        """Return the expected number of programs with work to do, in a GEMM with tiles of `block_m` rows."""
        routes = self.num_local_routes
        return max(min(routes, self.spec.num_local_experts), -(-routes // block_m)) * grid_n

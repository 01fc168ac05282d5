"""What the kernels need from a vendor: tile sizes, launch options and a few device features."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
import triton
import triton.language as tl  # noqa: F401  (the interpreter looks for it in the globals of every kernel)

from moe_backends.kernels.launch.strategy import Instructions, Method
from moe_backends.specs import ExpertsSpec

if TYPE_CHECKING:
    from moe_backends.kernels.grouped.gemm import Gemm
    from moe_backends.kernels.projection import Projection
    from moe_backends.kernels.quant.activations import Staging


@dataclass(frozen=True)
class MatrixTile:
    """One program's share of a grouped GEMM.

    Attributes:
        rows: Routes, all to one expert.
        columns: Rows of the weight matrix, gate and up counted together.
        depth: The step along the summed dimension.
        halve: Use half the rows where an expert's last tile is at most half full.
        described: Read the weights through a tensor descriptor.
        described_source: Read the rows through one too. Only for the down projection, whose rows are in order.
        swapped: The weights are the product's left operand. Unpacked ones can then stay in registers, and a few
            rows can use instructions whose left side is tall.
        paired: Take two neighbouring runs of `columns`, with a product for each.
        lanes: The threads in a warp.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    halve: bool = False
    described: bool = False
    described_source: bool = False
    swapped: bool = False
    paired: bool = False
    lanes: int = 32

    @property
    def span(self) -> int:
        """All the rows of the weight matrix that a program takes."""
        return self.columns * (2 if self.paired else 1)


@dataclass(frozen=True)
class VectorTile:
    """One program's share of a matrix-vector product: `columns` outputs, for `routes` routes at a time.

    It takes `unroll` steps of `depth` at once along the summed dimension. With packed weights, `routes` times `depth`
    should give every thread 16 bytes of them. If it `streams`, weights are the first to leave the cache.
    """

    columns: int
    depth: int
    warps: int
    routes: int = 1
    unroll: int = 1
    streams: bool = False


@dataclass(frozen=True)
class GroupedTiles:
    """Tiles for sorted routes. Both have the same `rows`, since they share one schedule."""

    gate_up: MatrixTile
    down: MatrixTile


@dataclass(frozen=True)
class FewTokenTiles:
    """The first launch ends by asking for the first `prefetched` bytes of each route's weights for the second."""

    gate_up: VectorTile
    down: VectorTile
    prefetched: int = 0


Tiles = GroupedTiles | FewTokenTiles


@dataclass(frozen=True)
class Problem:
    """A call to choose tiles for.

    Attributes:
        packed: Each weight row is contiguous and starts on 16 bytes, as each table of scales does.
        method: That of a GEMM. With 8-bit operands a tile's depth must divide the format's groups, and by words it
            must be at least 32.
    """

    spec: ExpertsSpec
    tokens: int
    packed: bool
    method: Method = field(default_factory=Method)

    @property
    def live_routes(self) -> int:
        """About how many are to this rank's experts."""
        return math.ceil(self.tokens * self.spec.top_k * self.spec.local_route_fraction)

    @property
    def rows_per_expert(self) -> float:
        return self.live_routes / self.spec.num_local_experts

    @property
    def suits_vectors(self) -> bool:
        """Matrix-vector programs read an expert once for each route, so they win while few routes share one."""
        spec = self.spec
        is_few = self.tokens == 1 or (self.tokens <= 4 and 2 * self.live_routes <= spec.num_local_experts)
        return (
            is_few and self.packed and not (spec.adapter_rank or (spec.quantization and spec.quantization.group_index))
        )

    def programs(self, rows: int, column_tiles: int) -> int:
        """About how many would have work, in a GEMM with tiles of `rows`."""
        routes = self.live_routes
        return max(min(routes, self.spec.num_local_experts), -(-routes // rows)) * column_tiles


class TileWithdrawnError(Exception):
    """A platform could not build its own kernel for a tile, and now gives other tiles."""


class Platform(Protocol):
    """One device.

    Attributes:
        name: The card's. Tuning tables are kept by it.
        options: Keywords for every launch.
        fence: A `triton.jit` function that each program calls before it touches memory. It waits for the
            previous kernel if `options` let launches overlap, and is otherwise `no_fence`.
        prefetch: A `triton.jit` function that starts to bring a pointer's bytes into the cache, or None.
        has_short_offsets: Triton compiles other code, with 32-bit offsets, for a tensor whose storage is under 2 GiB.
        branched_tokens: Up to so many, a captured call runs the shared expert on a branch of its own.
    """

    name: str
    options: Mapping[str, Any]
    fence: Any
    prefetch: Any
    instructions: Instructions
    has_short_offsets: bool
    branched_tokens: int

    def tiles(self, problem: Problem) -> Tiles: ...

    def alternatives(self, problem: Problem) -> Iterable[Tiles]:
        """Others that are as right for its experts as those of `tiles`, and might be quicker."""

    def own_gemm(self, projection: "Projection", tile: MatrixTile, staging: "Staging | None") -> "Gemm | None":
        """The vendor's kernel for one of its tiles, in place of `GroupedGemm`. May raise `TileWithdrawnError`."""

    def describe(self, tensor: torch.Tensor, block: Sequence[int]) -> Any:
        """A descriptor that loads `block` at a time. Called only for tiles that ask for one."""


@triton.jit
def no_fence() -> None:
    pass

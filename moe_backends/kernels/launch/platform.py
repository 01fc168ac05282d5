"""What the kernels need from a vendor: tile configs, launch options and a few device features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
import triton
import triton.language as tl  # noqa: F401  (the interpreter looks for it in the globals of every kernel)

from moe_backends.kernels.launch.strategy import Instructions
from moe_backends.kernels.launch.tiles import BackwardConfig, PipelineConfig, Problem

DISCARDED_LINE = 128  # the size and alignment, in bytes, of what `Platform.discard` drops


class TileUnavailableError(Exception):
    """A platform failed to build its native kernel for a tile. It no longer offers that tile, so choose again."""


class Platform(Protocol):
    """One device. A platform that has a GEMM kernel of its own also implements `grouped.gemm.GemmProvider`,
    and may implement `backward.pipeline.BackwardProvider`.

    Attributes:
        name: The GPU's name, under which its tuning tables are stored.
        options: Keyword arguments for every launch.
        pdl_wait: A `triton.jit` function that each program calls before it touches memory. If `options` enable
            programmatic dependent launch (PDL), it waits for the previous kernel. Otherwise it is `no_pdl_wait`.
        prefetch: A `triton.jit` function that starts to fetch a range of bytes into the cache, or None.
        discard: A `triton.jit` function of pointers and a mask, or None. It drops the line at each pointer from the
            cache without writing it back, and so leaves its contents undefined.
        max_cached_bytes: A larger buffer has mostly left the cache when the next kernel reads it. It is not worth
            keeping there, or discarding.
        shared_memory: The bytes of shared memory that one program may use.
        spills_early: Without a `register_limit`, the compiler spills a few registers to fit more programs on an SM.
        has_32bit_offsets: Triton compiles a variant with 32-bit offsets for a tensor whose storage is under 2 GiB.
        max_overlap_tokens: A captured call with at most this many tokens runs the shared expert on an auxiliary stream.
    """

    name: str
    options: Mapping[str, Any]
    pdl_wait: Any
    prefetch: Any
    discard: Any
    max_cached_bytes: int
    instructions: Instructions
    shared_memory: int
    spills_early: bool
    has_32bit_offsets: bool
    max_overlap_tokens: int

    def tiles(self, problem: Problem) -> PipelineConfig:
        """Return the tiles that the platform's heuristics choose."""

    def backward_tiles(self, problem: Problem) -> BackwardConfig:
        """Return the tiles of the backward pass."""

    def alternatives(self, problem: Problem) -> Iterable[PipelineConfig]:
        """Return other tiles that are valid for these experts and might be faster, for the tuner to try."""

    def register_limit(self, count: int) -> Mapping[str, int]:
        """Return launch options that let a thread use up to `count` registers, where the compiler would aim lower."""

    def make_tensor_descriptor(self, tensor: torch.Tensor, block: Sequence[int]) -> Any:
        """Return a descriptor that loads one `block` at a time. It is called only for tiles that use TMA."""


@triton.jit
def no_pdl_wait() -> None:
    pass

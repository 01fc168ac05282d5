"""The inputs on which `run` and `bench` check and time a layer, and the memory that they need."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import torch

from moe_backends import reference
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.config import MoEConfig

CHECKED_TOKENS = 64
Batch = tuple[torch.Tensor, torch.Tensor]  # hidden states and router logits


def random_batches(config: MoEConfig, counts: Sequence[int], device: torch.device) -> Iterator[list[Batch]]:
    """Yield the batches for each token count. The same arguments give the same values.

    Timing cycles through batches that route differently, so that the weights are not served from a cache.
    """
    draw = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(1))
    for tokens in counts:
        yield [
            (draw(tokens, config.hidden_size, dtype=config.dtype), draw(tokens, config.counts.num_router_columns))
            for _ in range(16 if tokens <= 16 else 1 if device.type == "cpu" else 4)
        ]


def reference_output(config: MoEConfig, weights: Mapping[str, torch.Tensor], batch: Batch) -> torch.Tensor:
    """Return the reference's output for the first `CHECKED_TOKENS` tokens."""
    x, logits = (tensor[:CHECKED_TOKENS] for tensor in batch)
    return reference.forward(config, weights, x, router_logits=logits, dtype=torch.float32)


def host_memory() -> float:
    """Return the machine's memory in bytes, or infinity if the system does not report it."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def check_memory(config: MoEConfig, tokens: int, device: torch.device) -> None:
    """Raise if a CPU run would not fit in memory. A full GPU raises by itself, but a full host kills the process."""
    if device.type != "cpu":
        return
    weights = sum(math.prod(expected.shape) for expected in expected_tensors(config).values())
    # An expert's intermediate values exist for its own tokens only, and the shared expert's for all of them.
    inner = max(config.intermediate_size * config.top_k // config.num_logical_experts, config.shared_intermediate_size)
    needed = (2 * weights + 3 * tokens * (config.hidden_size + inner)) * config.dtype.itemsize
    needed += 16 * tokens * config.counts.num_router_columns  # float32 logits, and their sorted values and int64 ids
    needed += 6 * weights if config.quantization else 0  # for dequantizing the reference's float32 copy
    present = host_memory()
    if needed > present:
        raise MemoryError(
            f"this needs about {needed / 2**30:.0f} GiB and the machine has {present / 2**30:.0f}; "
            "choose a smaller shape or fewer tokens"
        )

"""Print a model of the bytes that each dispatcher moves, for DeepSeek-V3's layer. Nothing here is measured.

python -m benchmarks.traffic
"""

import math

import torch

import moe_backends as mb
from moe_backends.parallel.message import Message
from moe_backends.routes import PhysicalRoutes

CONFIG = mb.MoEConfig(7168, 2048, 256, 8, quantization="fp8-block")


def token_bytes(config: mb.MoEConfig, quantized: bool) -> int:
    """Return the bytes that dispatch sends for one token with its routes."""
    quantization, picks = config.quantizations[0], torch.zeros(1, config.top_k)
    inputs = quantization.format.inputs if quantization and quantized else None
    return Message(
        torch.zeros(1, config.hidden_size, dtype=config.dtype), PhysicalRoutes(picks, picks), inputs
    ).rows.nbytes


def main() -> None:
    experts, top_k, output = CONFIG.num_logical_experts, CONFIG.top_k, CONFIG.hidden_size * CONFIG.dtype.itemsize
    plain, quantized = (token_bytes(CONFIG, flag) + output for flag in (False, True))
    print("| Ranks | Other ranks that a token needs | `replicated` | `all-gather` | `all-to-all` | At fixed capacity |")
    print("| ---: " * 6 + "|")
    for ranks in (8, 16, 32, 64, 128, 256):
        needed = (ranks - 1) * (1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k))
        summed = 2 * (output if ranks <= 8 else 4 * CONFIG.hidden_size)
        sizes = (ranks - 1) * summed, (ranks - 1) * plain, needed * quantized, (ranks - 1) * quantized
        print(f"| {ranks} | {needed:.1f} | {' | '.join(f'{size / 1024:.0f}' for size in sizes)} |")


if __name__ == "__main__":
    main()

"""Time forward and backward of a layer on the CPU beside stock transformers' experts, in one run.

python -m benchmarks.training_cpu [--shape granite-1b] [--tokens 64 512]
"""

import argparse
import dataclasses
import statistics
import time

import torch

from benchmarks.trainers import Trainable, grouped_mm, moe_backends
from moe_backends.cli.shapes import SHAPES
from moe_backends.testing.weights import random_tensors


def seconds(trainable: Trainable, x: torch.Tensor) -> float:
    (layer, parameters), start = trainable, time.perf_counter()
    torch.autograd.grad(layer(x), [x, *parameters], x.detach())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="granite-1b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for dtype in (torch.float32, torch.bfloat16):
        shape = dataclasses.replace(SHAPES[arguments.shape], dtype=dtype)
        weights = random_tensors(shape, torch.device("cpu"))
        tensors = [weights[name].requires_grad_() for name in ("gate_up", "down", "router")]
        layers = [build(shape, *tensors) for build in (grouped_mm, moe_backends)]
        for tokens in arguments.tokens:
            x = torch.randn(tokens, shape.hidden_size, dtype=dtype, requires_grad=True)
            rounds = [[seconds(layer, x) for layer in layers] for _ in range(1 + arguments.rounds)][1:]
            stock, ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
            print(
                f"{dtype}, {tokens} tokens: stock {stock:.0f} ms, ours {ours:.0f} ms, {stock / ours:.2f}x", flush=True
            )


if __name__ == "__main__":
    main()

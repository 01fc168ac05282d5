"""Time a whole bf16 layer beside the peers for training, forward alone and then forward and backward. Print CSV.

    python -m benchmarks.training [SHAPE ...] [--tokens 2048 8192] [--only NAME ...] > results-training.csv

Gradients go to the input, the router and both expert matrices. Nothing is captured in a graph. It needs an NVIDIA GPU,
transformers, liger-kernel and sonic-moe.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks import grid
from benchmarks.trainers import TRAINERS, Trainable


class Figures(NamedTuple):
    """`kept_mib` stays allocated from forward to backward. `peak_mib` is a step's most, less its gradients."""

    forward_ms: float
    train_ms: float
    kept_mib: float
    peak_mib: float


def milliseconds(run: Callable[[], object], calls: int = 4) -> float:
    def repeat() -> None:
        for _ in range(calls):
            run()

    run()
    return grid.median_us(repeat) / calls / 1e3


def measure(trainable: Trainable, x: torch.Tensor, grad: torch.Tensor) -> tuple[Figures, torch.Tensor]:
    """Return the figures and the input's gradient."""
    layer, parameters = trainable

    @torch.no_grad()
    def infer() -> torch.Tensor:
        return layer(x)

    def train() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(layer(x), [x, *parameters], grad)

    infer(), train()
    base, y = torch.cuda.memory_allocated(), layer(x)
    kept = torch.cuda.memory_allocated() - base - y.nbytes
    del y
    torch.cuda.reset_peak_memory_stats()
    gradients = train()
    peak = torch.cuda.max_memory_allocated() - base - sum(gradient.nbytes for gradient in gradients)
    return Figures(milliseconds(infer), milliseconds(train), kept / 2**20, peak / 2**20), gradients[0]


def cells(name: str, counts: Sequence[int], contenders: Sequence[str]) -> Iterator[dict[str, Figures]]:
    """Print one shape's rows, and yield the figures of each token count."""
    shape = grid.SHAPES[name]
    router = grid.random(shape.num_logical_experts, shape.hidden_size) / 45
    gate_up, down, router = (tensor.requires_grad_() for tensor in (*grid.weights(shape).values(), router))
    for tokens in counts:
        x, grad = grid.random(tokens, shape.hidden_size).requires_grad_(), grid.random(tokens, shape.hidden_size)
        found, first, floor = {}, None, 3 * grid.floor_us(shape, tokens) / 1e3
        for contender in contenders:
            found[contender], dx = measure(TRAINERS[contender](shape, gate_up, down, router), x, grad)
            first = dx if first is None else first
            apart = ((dx - first).float().norm(dim=1) / first.float().norm(dim=1)).median().item()
            print(
                name,
                tokens,
                contender,
                *(f"{each:.5g}" for each in (*found[contender], floor, apart)),
                sep=",",
                flush=True,
            )
        yield found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(grid.SHAPES)}; all by default")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - grid.SHAPES.keys():
        parser.error(f"unknown shape {unknown.pop()}; the shapes are {', '.join(grid.SHAPES)}")
    torch.manual_seed(0)
    print(f"# {torch.cuda.get_device_name()}: {grid.ceilings()[1] / 1e12:.0f} TFLOP/s; torch {torch.__version__}")
    print("shape,tokens,layer", *Figures._fields, "train_floor_ms,dx_from_first", sep=",")
    ratios = []
    for name in arguments.shapes or grid.SHAPES:
        for found in cells(name, arguments.tokens, arguments.only):
            if (ours := found.pop("moe_backends", None)) and found:
                ratios.append(min(figures.train_ms for figures in found.values()) / ours.train_ms)
    if ratios:
        print(
            f"over the fastest peer: {statistics.geometric_mean(ratios):.2f}x, at worst {min(ratios):.2f}x",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()

"""Time this layer beside its peers over the grid, in one run, and print a CSV row for each.

    python -m benchmarks.gpu [SHAPE or FORMAT or SHAPE:FORMAT ...] > results.csv
    python -m benchmarks.report results.csv

Needs an NVIDIA GPU, vllm and humming-kernels. Kernels are first compiled by parallel processes.
"""

import argparse
import csv
import dataclasses
import importlib.metadata
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import grid
from benchmarks.layers import PEERS, Contender, moe_backends
from moe_backends import MoELayer, reference

_KEYS = "shape", "format", "tokens", "layer"
_FIGURES = "graph_us", "eager_us", "floor_us", "error", "scratch_mib", "own_router_us"
_LONG_BATCH = 10 * grid.TOKENS[-1]  # measured for memory only
_WARMING_AT_ONCE = 12  # each holds up to 5 GiB on the card


def contenders(label: str) -> tuple[Contender, ...]:
    return *PEERS.get(label, ()), moe_backends


@torch.inference_mode()
def warm_up(name: str, label: str, contender: int) -> None:
    shape = grid.CASES[name, label]
    layer = contenders(label)[contender](shape, grid.weights(shape))
    for tokens in grid.TOKENS:
        layer(*grid.inputs(shape, tokens)[0])


@torch.inference_mode()
def measure(name: str, label: str) -> Iterator[dict[str, object]]:
    """Our error is from the reference on our quantized weights. A peer rounds its own, so its is from the dense."""
    shape = grid.CASES[name, label]
    dense, weights = dataclasses.replace(shape, quantization=None), grid.weights(shape)
    layers = {build.__name__: build(shape, weights) for build in contenders(label)}
    ours = layers["moe_backends"]
    assert isinstance(ours, MoELayer)
    rounded, checked = (ours.read_weights(), 8) if shape.quantization else (weights, 64)
    for tokens in grid.TOKENS:
        batches = grid.inputs(shape, tokens)
        x, logits = batches[0]
        graph = grid.in_turns(grid.graph_us, layers, batches)
        eager = grid.in_turns(grid.eager_us, layers, batches) if tokens == 1 else {}
        for contender, layer in layers.items():
            config, tensors = (shape, rounded) if layer is ours else (dense, weights)
            want = reference.forward(config, tensors, x[:checked], router_logits=logits[:checked], dtype=torch.float32)
            row = {
                "graph_us": graph[contender],
                "eager_us": eager.get(contender),
                "floor_us": grid.floor_us(shape, tokens),
                "error": reference.relative_error(layer(x, logits)[:checked], want),
                "scratch_mib": grid.scratch_bytes(layer, x, logits) / 2**20,
            }
            if layer is ours and shape == dense:
                row["own_router_us"] = grid.graph_us(lambda x, logits: ours(x), batches)
            figures = {column: f"{value:.5g}" for column, value in row.items() if value is not None}
            yield {"tokens": tokens, "layer": contender, **figures}
    for contender, layer in layers.items() if shape == dense else ():
        scratch = grid.scratch_bytes(layer, *grid.inputs(shape, _LONG_BATCH)[0]) / 2**20
        yield {"tokens": _LONG_BATCH, "layer": contender, "scratch_mib": f"{scratch:.5g}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", metavar="CASE", help="all by default")
    parser.add_argument("--warm-up", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    cases = [] if arguments.wanted else list(grid.CASES)
    for wanted in arguments.wanted:
        if not (found := [case for case in grid.CASES if wanted in (*case, ":".join(case))]):
            parser.error(f"unknown case {wanted}; the cases are {', '.join(map(':'.join, grid.CASES))}")
        cases += [case for case in found if case not in cases]
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    if arguments.warm_up is not None:
        warm_up(*cases[0], arguments.warm_up)
        return

    jobs = [[":".join(case), f"--warm-up={n}"] for case in cases for n in range(len(contenders(case[1])))]
    with ThreadPoolExecutor(_WARMING_AT_ONCE) as pool:
        list(pool.map(lambda job: subprocess.run([sys.executable, "-m", "benchmarks.gpu", *job], check=False), jobs))
    torch.manual_seed(0)
    bytes_per_s, flops = grid.ceilings()
    packages = "torch", "triton", "vllm", "humming-kernels"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"# {torch.cuda.get_device_name()}: {bytes_per_s / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s; {versions}")
    writer = csv.DictWriter(sys.stdout, _KEYS + _FIGURES, lineterminator="\n")
    writer.writeheader()
    for name, label in cases:
        writer.writerows({"shape": name, "format": label, **row} for row in measure(name, label))
        sys.stdout.flush()


if __name__ == "__main__":
    main()

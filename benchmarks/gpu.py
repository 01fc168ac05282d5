"""Time this layer beside vLLM's over the grid, in one run, and print a CSV row for each.

    python -m benchmarks.gpu [SHAPE ...] > results.csv
    python -m benchmarks.report results.csv

Needs an NVIDIA GPU and vllm. Kernels are first compiled by parallel processes.
"""

import argparse
import importlib.metadata
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import grid
from benchmarks.layers import LAYERS
from moe_backends import reference

_LONG_BATCH = 10 * grid.TOKENS[-1]  # measured for memory only


@torch.inference_mode()
def warm_up(name: str, contender: int) -> None:
    shape = grid.SHAPES[name]
    layer = LAYERS[contender](shape, grid.weights(shape))
    for tokens in grid.TOKENS:
        layer(*grid.inputs(shape, tokens)[0])


@torch.inference_mode()
def measure(name: str) -> None:
    shape = grid.SHAPES[name]
    weights = grid.weights(shape)
    inputs = {tokens: grid.inputs(shape, tokens) for tokens in grid.TOKENS}
    # Each contender goes through all its cells in turn, so that each finds the card equally warm in a cell.
    for build in LAYERS:
        layer = build(shape, weights)
        for tokens, batches in inputs.items():
            x, logits = batches[0]
            want = reference.forward(shape, weights, x[:64], router_logits=logits[:64], dtype=torch.float32)
            error = reference.relative_error(layer(x, logits)[:64], want)
            times = grid.graph_us(layer, batches), grid.eager_us(layer, batches), grid.floor_us(shape, tokens)
            figures = ",".join(f"{us:.1f}" for us in times)
            scratch = grid.scratch_bytes(layer, x, logits) / 2**20
            print(f"{name},{tokens},{build.__name__},{figures},{error:.4f},{scratch:.1f}", flush=True)
        scratch = grid.scratch_bytes(layer, *grid.inputs(shape, _LONG_BATCH)[0]) / 2**20
        print(f"{name},{_LONG_BATCH},{build.__name__},,,,,{scratch:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(grid.SHAPES)}; all by default")
    parser.add_argument("--warm-up", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.shapes or list(grid.SHAPES)
    if unknown := set(names) - grid.SHAPES.keys():
        parser.error(f"unknown shape {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    if arguments.warm_up is not None:
        warm_up(names[0], arguments.warm_up)
        return

    jobs = [[name, f"--warm-up={contender}"] for name in names for contender in range(len(LAYERS))]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: subprocess.run([sys.executable, "-m", "benchmarks.gpu", *job], check=True), jobs))
    bytes_per_s, flops = grid.ceilings()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "vllm"))
    print(f"# {torch.cuda.get_device_name()}: {bytes_per_s / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s; {versions}")
    print("shape,tokens,layer,graph_us,eager_us,floor_us,error,scratch_mib")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()

"""Time this layer beside vLLM's over the grid, in one run, and print a CSV row for each.

    python -m benchmarks.gpu [SHAPE ...] > results.csv
    python -m benchmarks.report results.csv

Needs an NVIDIA GPU and vllm. Kernels are first compiled by parallel processes.
"""

import argparse
import importlib.metadata
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import grid
from benchmarks.layers import LAYERS
from moe_backends import MoELayer, reference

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
    layers = {build.__name__: build(shape, weights) for build in LAYERS}
    for tokens in grid.TOKENS:
        batches = grid.inputs(shape, tokens)
        x, logits = batches[0]
        want = reference.forward(shape, weights, x[:64], router_logits=logits[:64], dtype=torch.float32)
        graph, eager = (_in_turns(timer, layers, batches) for timer in (grid.graph_us, grid.eager_us))
        for contender, layer in layers.items():
            error = reference.relative_error(layer(x, logits)[:64], want)
            times = f"{graph[contender]:.1f},{eager[contender]:.1f},{grid.floor_us(shape, tokens):.1f}"
            scratch = grid.scratch_bytes(layer, x, logits) / 2**20
            own = f"{grid.graph_us(_by_own_router(layer), batches):.1f}" if isinstance(layer, MoELayer) else ""
            print(f"{name},{tokens},{contender},{times},{error:.4f},{scratch:.1f},{own}", flush=True)
    for contender, layer in layers.items():
        scratch = grid.scratch_bytes(layer, *grid.inputs(shape, _LONG_BATCH)[0]) / 2**20
        print(f"{name},{_LONG_BATCH},{contender},,,,,{scratch:.1f},", flush=True)


def _in_turns(
    timer: Callable[[grid.Layer, grid.Batches], float], layers: Mapping[str, grid.Layer], batches: grid.Batches
) -> dict[str, float]:
    """Medians of three rounds. A card slows as it heats, so no contender always follows the other."""
    times = defaultdict(list)
    for contender in [*layers, *reversed(list(layers)), *layers]:
        times[contender].append(timer(layers[contender], batches))
    return {contender: statistics.median(values) for contender, values in times.items()}


def _by_own_router(layer: MoELayer) -> grid.Layer:
    return lambda x, logits: layer(x)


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
    torch.manual_seed(0)
    bytes_per_s, flops = grid.ceilings()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "vllm"))
    print(f"# {torch.cuda.get_device_name()}: {bytes_per_s / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s; {versions}")
    print("shape,tokens,layer,graph_us,eager_us,floor_us,error,scratch_mib,own_router_us")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()

"""Time this layer and its peers (vLLM's kernels) over the grid in one run, and print a CSV row for each.

    python -m benchmarks.gpu [SHAPE or FORMAT or SHAPE:FORMAT ...] [--logits FILE] [--held-out] > results.csv
    python -m benchmarks.report results.csv

Needs an NVIDIA GPU, the hopper extra, vllm and humming-kernels. Kernels are first compiled by parallel processes.
The granite-1b cases run only with the logits file from `python -m benchmarks.granite route`. The shapes that no
tile rule was fitted to run only with `--held-out`.
"""

import argparse
import csv
import dataclasses
import importlib.metadata
import multiprocessing
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks import grid
from benchmarks.layers import PEERS, Contender, moe_backends
from moe_backends import MoELayer, reference
from moe_backends_cuda.hopper.toolchain import find_toolchain

_KEYS = "shape", "format", "tokens", "layer"
_FIGURES = "graph_us", "floor_us", "error", "scratch_mib", "own_router_us"
_LONG_BATCH = 10 * grid.TOKENS[-1]  # measured for memory only
_WARM_UP_PROCESSES = 14, 9, 5  # each uses up to 10 GiB of GPU memory


def contenders(name: str, label: str) -> tuple[Contender, ...]:
    return *(() if name == "gpt-oss-20b" else PEERS.get(label, ())), moe_backends


@torch.inference_mode()
def warm_up(name: str, label: str, contender: int) -> None:
    shape, counts = grid.case(name, label)
    layer = contenders(name, label)[contender](shape, grid.weights(shape))
    for tokens in counts:
        for each in (layer, with_own_router(layer, grid.router(shape))):
            each(*grid.inputs(shape, tokens)[0])


def warm_up_and_release(name: str, label: str, contender: int) -> None:
    try:
        warm_up(name, label, contender)
    finally:
        torch.cuda.empty_cache()


def warm_up_all(cases: list[tuple[str, str]]) -> None:
    """Compile the kernels in parallel processes.

    Jobs that fail, as for lack of GPU memory, are tried again in fewer processes, and after that compile on first use.
    """
    jobs = [(*case, n) for case in cases for n in range(len(contenders(*case)))]
    random.Random(0).shuffle(jobs)  # so that the largest shapes do not run at once
    for processes in _WARM_UP_PROCESSES:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
            futures = {job: pool.submit(warm_up_and_release, *job) for job in jobs}
        jobs = [job for job, future in futures.items() if future.exception()]
        print(f"Compiled in {processes} processes; {len(jobs)} jobs failed.", file=sys.stderr, flush=True)
        if not jobs:
            return


def with_own_router(layer: grid.Layer, router: torch.Tensor) -> grid.Layer:
    """Return a layer that ignores the given logits. A peer computes its own with a bf16 matmul, as vLLM's models do."""
    if isinstance(layer, MoELayer):
        return lambda x, logits: layer(x)
    return lambda x, logits: layer(x, torch.nn.functional.linear(x, router))


@torch.inference_mode()
def measure(name: str, label: str, recorded: torch.Tensor | None) -> Iterator[dict[str, object]]:
    """Yield the CSV rows for one case.

    Our error is measured against the reference on our quantized weights. A peer quantizes the weights itself, so its
    error is measured against the reference on the dense weights.
    """
    shape, counts = grid.case(name, label)
    dense, weights = dataclasses.replace(shape, quantization=None), grid.weights(shape)
    layers = {build.__name__: build(shape, weights) for build in contenders(name, label)}
    ours = layers["moe_backends"]
    assert isinstance(ours, MoELayer)
    is_dense = shape == dense
    router = ours.router.weights["router"].bfloat16()
    routed = {contender: with_own_router(layer, router) for contender, layer in layers.items()}
    dequantized, checked = (ours.read_weights(), 8) if shape.quantization else (weights, 64)
    for tokens in counts:
        batches = grid.inputs(shape, tokens, recorded if name == grid.RECORDED else None)
        x, logits = batches[0]
        graph = grid.in_turns(grid.graph_us, layers, batches)
        from_hidden = grid.in_turns(grid.graph_us, routed, batches) if is_dense else {}
        for contender, layer in layers.items():
            config, tensors = (shape, dequantized) if layer is ours else (dense, weights)
            want = reference.forward(config, tensors, x[:checked], router_logits=logits[:checked], dtype=torch.float32)
            row = {
                "graph_us": graph[contender],
                "floor_us": grid.floor_us(shape, tokens),
                "error": reference.relative_error(layer(x, logits)[:checked], want),
                "scratch_mib": grid.scratch_bytes(layer, x, logits) / 2**20,
            }
            if is_dense:
                row["own_router_us"] = from_hidden[contender]
            figures = {column: f"{value:.5g}" for column, value in row.items()}
            yield {"tokens": tokens, "layer": contender, **figures}
    for contender, layer in layers.items() if is_dense and name in grid.SHAPES else ():
        scratch = grid.scratch_bytes(layer, *grid.inputs(shape, _LONG_BATCH)[0]) / 2**20
        yield {"tokens": _LONG_BATCH, "layer": contender, "scratch_mib": f"{scratch:.5g}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", metavar="CASE", help="all by default")
    parser.add_argument("--logits", type=Path, help="router logits recorded from granite-1b")
    parser.add_argument("--held-out", action="store_true", help="add the shapes that no tile rule was fitted to")
    arguments = parser.parse_args()
    recorded = arguments.logits and load_file(arguments.logits)["logits"]
    known = [case for case in (*grid.CASES, *grid.OTHER_CASES) if arguments.logits or case[0] != grid.RECORDED]
    known = [case for case in known if arguments.held_out or case[0] not in grid.HELD_OUT_SHAPES]
    cases = [] if arguments.wanted else known
    for wanted in arguments.wanted:
        if not (found := [case for case in known if wanted in (*case, ":".join(case))]):
            parser.error(f"unknown case {wanted}; the cases are {', '.join(map(':'.join, known))}")
        cases += [case for case in found if case not in cases]
    if not torch.cuda.device_count():  # unlike `is_available`, this leaves the process able to fork
        parser.error("this benchmark needs an NVIDIA GPU")

    toolchain = find_toolchain()
    warm_up_all(cases)
    torch.manual_seed(0)
    bytes_per_s, flops = grid.ceilings()
    packages = "torch", "triton", "vllm", "humming-kernels"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    versions += f", {toolchain}"
    print(f"# {torch.cuda.get_device_name()}: {bytes_per_s / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s; {versions}")
    writer = csv.DictWriter(sys.stdout, _KEYS + _FIGURES, lineterminator="\n")
    writer.writeheader()
    for name, label in cases:
        writer.writerows({"shape": name, "format": label, **row} for row in measure(name, label, recorded))
        sys.stdout.flush()


if __name__ == "__main__":
    main()

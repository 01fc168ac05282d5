"""Time this layer on an AMD GPU, beside AITER if that is installed, and print a CSV row for each.

    python -m benchmarks.amd [SHAPE ...] [--formats bf16,fp8-block,w8a8-fp8] > results.csv

Both layers start from the router's logits. Our error is measured against the reference on our quantized weights.
AITER's is measured against the reference on the dense weights, so it includes the error of quantizing them.
"""

import argparse
import csv
import dataclasses
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import moe_backends as mb
from benchmarks import grid
from moe_backends import reference
from moe_backends.quantization.formats import FORMATS

_QUANT_TYPES = {None: "No", "fp8-block": "per_128x128", "w8a8-fp8": "per_Token"}
_CHECKED_TOKENS = 8


def find_aiter() -> Any:
    """Return AMD's package, or None. The package of that name on PyPI is unrelated, and has no `fused_moe`."""
    try:
        importlib.import_module("aiter.fused_moe")
        importlib.import_module("aiter.ops.shuffle")
    except ImportError:
        return None
    return sys.modules["aiter"]


def aiter_layer(aiter: Any, shape: mb.MoEConfig, weights: Mapping[str, torch.Tensor]) -> grid.Layer:
    quantization, matrices = shape.quantizations[0], []
    options = {"quant_type": getattr(aiter.QuantType, _QUANT_TYPES[quantization.name if quantization else None])}
    for key, name in (("w1_scale", "gate_up"), ("w2_scale", "down")):
        matrix = weights[name]
        if quantization:
            block = (128, 128) if quantization.name == "fp8-block" else (1, matrix.shape[2])
            values, scales = zip(*(_to_fp8(expert, block, aiter.dtypes.fp8) for expert in matrix), strict=True)
            matrix, options[key] = torch.stack(values), torch.stack(scales)
        matrices.append(aiter.ops.shuffle.shuffle_weight(matrix, layout=(16, 16)))
    moe = sys.modules["aiter.fused_moe"]
    return lambda x, logits: moe.fused_moe(x, *matrices, *moe.fused_topk(x, logits, shape.top_k, True), **options)


def _to_fp8(weight: torch.Tensor, block: tuple[int, int], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize to the GPU's own e4m3 type, which is FNUZ on gfx942."""
    blocks, limit = weight.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])), torch.finfo(dtype).max
    scale = blocks.abs().amax((1, 3), keepdim=True) / limit
    return (blocks / scale).clamp(-limit, limit).to(dtype).view(weight.shape), scale[:, 0, :, 0]


@torch.inference_mode()
def measure(shape: mb.MoEConfig, aiter: Any) -> Iterator[tuple[object, ...]]:
    weights, ours = grid.weights(shape), mb.MoELayer(shape, "cuda", "rocm")
    ours.load_weights(**weights, router=grid.router(shape))
    layers: dict[str, grid.Layer] = {"moe_backends": ours}
    references = {"moe_backends": (shape, ours.read_weights() if shape.quantization else weights)}
    if aiter and shape.quantization in _QUANT_TYPES:
        layers["aiter"] = aiter_layer(aiter, shape, weights)
        references["aiter"] = dataclasses.replace(shape, quantization=None), weights
    for tokens in grid.TOKENS:
        batches = grid.inputs(shape, tokens)
        x, logits = (tensor[:_CHECKED_TOKENS] for tensor in batches[0])
        for name, time in grid.in_turns(grid.graph_us, layers, batches).items():
            want = reference.forward(*references[name], x, router_logits=logits, dtype=torch.float32)
            error = reference.relative_error(layers[name](*batches[0])[:_CHECKED_TOKENS], want)
            yield tokens, name, f"{time:.5g}", f"{error:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(grid.SHAPES)}; all by default")
    parser.add_argument("--formats", default="bf16,fp8-block,w8a8-fp8", help="others are timed without AITER")
    arguments = parser.parse_args()
    labels = arguments.formats.split(",")
    if unknown := {*arguments.shapes} - grid.SHAPES.keys() | {*labels} - {"bf16", *FORMATS}:
        parser.error(f"unknown shape or format: {', '.join(sorted(unknown))}")
    if torch.version.hip is None or not torch.cuda.is_available():
        parser.error("this benchmark needs an AMD GPU and a ROCm build of torch")

    aiter = find_aiter()
    torch.manual_seed(0)
    print(f"# {torch.cuda.get_device_name()}; torch {torch.__version__}; AITER is{'' if aiter else ' not'} installed")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["shape", "format", "tokens", "layer", "graph_us", "error"])
    for name in arguments.shapes or grid.SHAPES:
        for label in labels:
            shape = dataclasses.replace(grid.SHAPES[name], quantization=None if label == "bf16" else label)
            writer.writerows((name, label, *row) for row in measure(shape, aiter))
            sys.stdout.flush()


if __name__ == "__main__":
    main()

"""Time integer formats with the dtypes and zero points that checkpoints have, with and without the native kernels.

python -m benchmarks.scales [--shape qwen3-30b]

Needs a Hopper GPU and the hopper extra. Kernels are first compiled by parallel processes.
"""

import argparse
import dataclasses
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

import moe_backends as mb
from benchmarks import grid
from moe_backends import reference
from moe_backends_cuda.backend import CudaBackend
from moe_backends_cuda.gpu_info import find_gpu
from moe_backends_cuda.platform import CudaPlatform

_CHECKED = 8  # tokens of each batch
_AWQ = mb.Quantization("w4a16", zero_points=True, scale_dtype=torch.float16)
VARIANTS = {
    "`w4a16`, bfloat16 scales (the default)": (mb.Quantization("w4a16"), torch.bfloat16),
    "`w4a16`, float16 scales": (mb.Quantization("w4a16", scale_dtype=torch.float16), torch.bfloat16),
    "`w4a16`, float16 scales and zero points": (_AWQ, torch.bfloat16),
    "The same, in a float16 layer": (_AWQ, torch.float16),
    "`w8a16`, bfloat16 scales (the default)": (mb.Quantization("w8a16"), torch.bfloat16),
    "`w8a16`, one float32 scale for each row": (mb.Quantization("w8a16", group_size="channel"), torch.bfloat16),
    "`w8a16`, float16 scales, in a float16 layer": (mb.Quantization("w8a16", scale_dtype=torch.float16), torch.float16),
    "`w8a8-int8`, in a float16 layer": (mb.Quantization("w8a8-int8"), torch.float16),
}


class _TritonOnly(CudaBackend):
    """The backend as it is without the hopper extra."""

    def platform(self, device: torch.device) -> CudaPlatform:
        return CudaPlatform(find_gpu(device))


_BACKENDS = {"native": CudaBackend(), "triton": _TritonOnly()}


def _layer(config: mb.MoEConfig, backend: str, weights: dict[str, torch.Tensor]) -> mb.MoELayer:
    layer = mb.MoELayer(config, "cuda", _BACKENDS[backend])
    layer.load_weights(**weights, router=grid.router(config))
    return layer


def _inputs(config: mb.MoEConfig, tokens: int) -> grid.Batches:
    return [(x.to(config.dtype), logits) for x, logits in grid.inputs(config, tokens)]


@torch.inference_mode()
def _warm_up(config: mb.MoEConfig, backend: str) -> None:
    layer = _layer(config, backend, grid.weights(config))
    for tokens in grid.TOKENS:
        layer(*_inputs(config, tokens)[0])


@torch.inference_mode()
def _cells(config: mb.MoEConfig) -> list[str]:
    weights, cells = grid.weights(config), []
    layers = {backend: _layer(config, backend, weights) for backend in _BACKENDS}
    stored = layers["native"].read_weights()
    for tokens in grid.TOKENS:
        batches = _inputs(config, tokens)
        us, (x, logits) = grid.in_turns(grid.graph_us, layers, batches), batches[0]
        want = reference.forward(config, stored, x[:_CHECKED], router_logits=logits[:_CHECKED], dtype=torch.float32)
        for name, layer in layers.items():
            if not (error := reference.relative_error(layer(x, logits)[:_CHECKED], want)) < reference.tolerance(config):
                raise ValueError(f"{name} is off by {error:.1e} at {tokens} tokens, so its time means nothing")
        cells.append(f"{us['native']:.1f} ({us['triton'] / us['native']:.2f}x)")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=grid.SHAPES, default="qwen3-30b")
    shape = grid.SHAPES[parser.parse_args().shape]
    if not torch.cuda.device_count():  # unlike `is_available`, this leaves the process able to fork
        parser.error("this benchmark needs an NVIDIA GPU")
    if "and the native kernels" not in (kernels := CudaBackend().probe(torch.device("cuda", 0)).summary):
        parser.error(f"this benchmark needs the native kernels, and found {kernels}")
    warnings.filterwarnings("error", "using the Triton kernels")
    configs = {
        title: dataclasses.replace(shape, quantization=quantization, dtype=dtype)
        for title, (quantization, dtype) in VARIANTS.items()
    }
    with ProcessPoolExecutor(len(configs), multiprocessing.get_context("fork")) as pool:
        for job in [pool.submit(_warm_up, config, backend) for backend in _BACKENDS for config in configs.values()]:
            job.result()
    torch.manual_seed(0)
    print(f"{kernels}, torch {torch.__version__}")
    print("Each column is a token count. A cell has the time in us, and the speed-up over Triton's kernels.\n")
    print(f"| Format | {' | '.join(map(str, grid.TOKENS))} |")
    print("| --- |" + " ---: |" * len(grid.TOKENS))
    for title, config in configs.items():
        print(f"| {title} | {' | '.join(_cells(config))} |", flush=True)


if __name__ == "__main__":
    main()

"""Time one bfloat16 token without a CUDA graph, against vLLM. This measures the host overhead of a call.

python -m benchmarks.eager

Needs an NVIDIA GPU and vllm. A host's speed drifts, so the speed-up is computed in each round. The table shows the
median and the quartiles of those.
"""

import argparse
import statistics

import torch

from benchmarks import grid
from benchmarks.layers import moe_backends, vllm_triton

_ROUNDS = 41


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Shape | Ours | vLLM | Speed-up |\n| --- | ---: | ---: | ---: |")
    for name, shape in grid.SHAPES.items():
        weights, batches = grid.weights(shape), grid.inputs(shape, 1)
        layers = {"ours": moe_backends(shape, weights), "vllm": vllm_triton(shape, weights)}
        ours, theirs = grid.rounds(grid.eager_us, layers, batches, _ROUNDS).values()
        low, middle, high = statistics.quantiles(b / a for a, b in zip(ours, theirs, strict=True))
        times = f"{statistics.median(ours):.0f} | {statistics.median(theirs):.0f}"
        print(f"| {name} | {times} | {middle:.2f}x ({low:.2f} to {high:.2f}) |", flush=True)


if __name__ == "__main__":
    main()

"""The cost of LoRA: a layer's time with several adapters mixed in each batch, relative to its time with none.

python -m benchmarks.lora [--shape qwen3-30b] [--quantization FORMAT] [--adapters 4] [--rank 16]

Needs an NVIDIA GPU. Each token takes one of the adapters at random, and every expert has factors of its own.
Commands that run at once are timed in turn.
"""

import argparse
import dataclasses
import functools
from statistics import geometric_mean

import torch

import moe_backends as mb
from benchmarks import grid
from benchmarks.layers import moe_backends
from benchmarks.turns import taking_turns
from moe_backends import reference
from moe_backends.testing.adapters import mixed_reference, random_adapter

TOKENS = (1, 16, 48, 128, 300, 1024, 3000, 8192)
_CHECKED = 16  # tokens of each batch


def _with_one_a(adapter: mb.lora.LayerAdapter) -> mb.lora.LayerAdapter:
    """Make gate and up share their A, as they do when PEFT trains fused experts."""
    assert adapter.gate is not None
    assert adapter.up is not None
    return dataclasses.replace(adapter, gate=dataclasses.replace(adapter.gate, a=adapter.up.a))


def _print_times(base: grid.Layer, layer: mb.MoELayer, adapters: int) -> list[list[torch.Tensor]]:
    """Return the first tokens, logits, adapter ids and outputs of each size."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Tokens | Base, us | Mixed, us | Ratio | Loaded and not used |\n| ---: | ---: | ---: | ---: | ---: |")
    samples, costs = [], []
    for tokens in TOKENS:
        batches, ids = grid.inputs(layer.config, tokens), torch.randint(adapters, [tokens], device="cuda").int()
        mixed = functools.partial(layer, adapter_ids=ids)
        us = grid.in_turns(grid.graph_us, {"base": base, "mixed": mixed, "unused": layer}, batches)
        costs.append(us["mixed"] / us["base"])
        ratios = f"{costs[-1]:.2f}x | {us['unused'] / us['base']:.2f}x"
        print(f"| {tokens} | {us['base']:.0f} | {us['mixed']:.0f} | {ratios} |", flush=True)
        samples.append([tensor[:_CHECKED].cpu() for tensor in (*batches[0], ids, mixed(*batches[0]))])
    print(f"\nAbove one token, the ratio has a geometric mean of {geometric_mean(costs[1:]):.2f}x.", flush=True)
    return samples


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=grid.SHAPES, default="qwen3-30b")
    parser.add_argument("--quantization")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--one-a", action="store_true", help="gate and up share their A, as in PEFT's fused layout")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    with taking_turns(600) as wait_for_turn:
        torch.manual_seed(0)
        shape = dataclasses.replace(grid.SHAPES[arguments.shape], quantization=arguments.quantization)
        weights = grid.weights(shape)
        base, layer = moe_backends(shape, weights), moe_backends(shape, weights)
        assert isinstance(layer, mb.MoELayer)
        drawn = [random_adapter(shape, arguments.rank, seed=seed) for seed in range(arguments.adapters)]
        adapters = {layer.add_adapter(each): each for each in (map(_with_one_a, drawn) if arguments.one_a else drawn)}
        for tokens in TOKENS:
            x, logits = grid.inputs(shape, tokens)[0]
            base(x, logits), layer(x, logits, adapter_ids=x.new_zeros(tokens, dtype=torch.int32))
        wait_for_turn()
        samples = _print_times(base, layer, len(adapters))
        stored = {name: tensor.cpu() for name, tensor in layer.read_weights().items()}

    x, logits, ids, y = map(torch.cat, zip(*samples, strict=True))
    error = reference.relative_error(y, mixed_reference(shape, stored, adapters, x, logits, ids))
    print(f"The first {_CHECKED} tokens of each size are off the reference by {error:.1e}.")


if __name__ == "__main__":
    main()

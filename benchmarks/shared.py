"""The cost of a shared expert: a layer's time with it, without it, and with a plain torch MLP in its place.

python -m benchmarks.shared

Needs an NVIDIA GPU.
"""

import argparse
import dataclasses

import torch
import torch.nn.functional as F

from benchmarks import grid
from benchmarks.layers import Dense, moe_backends
from moe_backends import MoEConfig, reference
from moe_backends.testing.weights import random_tensors

SHAPES = {
    "deepseek-v3-tp8": dataclasses.replace(grid.SHAPES["deepseek-v3-tp8"], shared_intermediate_size=256),
    "qwen3-next": dataclasses.replace(grid.SHAPES["qwen3-next"], shared_intermediate_size=512, shared_expert_gate=True),
    "deepseek-v2-lite": dataclasses.replace(grid.OTHER_SHAPES["deepseek-v2-lite"], shared_intermediate_size=2816),
}


def _with_mlp(routed: grid.Layer, weights: Dense) -> grid.Layer:
    """Add the shared expert as a model's own code would, in bfloat16."""

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        gate, up = F.linear(x, weights["shared_gate_up"]).chunk(2, 1)
        shared = F.linear(F.silu(gate) * up, weights["shared_down"])
        if "shared_expert_gate" in weights:
            shared = shared * F.linear(x, weights["shared_expert_gate"]).sigmoid()
        return routed(x, logits) + shared

    return layer


def _cells(shape: MoEConfig) -> list[str]:
    weights = random_tensors(shape, torch.device("cuda"))
    del weights["router"]
    routed = dataclasses.replace(shape, shared_intermediate_size=0, shared_expert_gate=False)
    alone = moe_backends(routed, {name: weights[name] for name in ("gate_up", "down")})
    layers, cells = {"ours": moe_backends(shape, weights), "alone": alone, "mlp": _with_mlp(alone, weights)}, []
    for tokens in grid.TOKENS:
        batches = grid.inputs(shape, tokens)
        us, (x, logits) = grid.in_turns(grid.graph_us, layers, batches), batches[0]
        want = reference.forward(shape, weights, x[:8], router_logits=logits[:8], dtype=torch.float32)
        for name in ("ours", "mlp"):
            if not (error := reference.relative_error(layers[name](x, logits)[:8], want)) < reference.tolerance(shape):
                raise ValueError(f"{name} is off by {error:.1e} at {tokens} tokens, so its time means nothing")
        cells.append(f"{us['ours']:.0f} ({us['alone']:.0f}, {us['mlp']:.0f})")
    return cells


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| Shape | Shared width | {' | '.join(map(str, grid.TOKENS))} |")
    print("| --- |" + " ---: |" * (1 + len(grid.TOKENS)))
    for name, shape in SHAPES.items():
        print(f"| {name} | {shape.shared_intermediate_size} | {' | '.join(_cells(shape))} |", flush=True)


if __name__ == "__main__":
    main()

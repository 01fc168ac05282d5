"""Real Granite: one layer with the activations that real text gives it, and the whole model on a CPU.

    python -m benchmarks.granite capture TEXT_FILE layer.safetensors [--experts 16]
    python -m benchmarks.granite route TEXT_FILE logits.safetensors      # its router's logits, for benchmarks.gpu
    python -m benchmarks.granite check layer.safetensors      # error against the reference, on the best device
    python -m benchmarks.granite cpu layer.safetensors        # time against transformers' grouped_mm
    python -m benchmarks.granite generate                     # tokens a second on a CPU, against stock transformers

`check` and `cpu` do not download the model. They need only the file, which can be copied to a host with no network.
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import moe_backends as mb
from moe_backends import reference
from moe_backends.cli.shapes import SHAPES

MODEL, LAYER, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 2048
NEW_TOKENS = 32


def _run(text: Path, tokens: int) -> tuple[Any, torch.Tensor]:
    """Return the MoE block, and its input for the first `tokens` tokens of the text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL)(text.read_text(), return_tensors="pt").input_ids[:, :tokens]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
    model.layers = model.layers[: LAYER + 1]
    block, inputs = model.layers[LAYER].block_sparse_moe, []
    block.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0][0]))
    model(ids)
    return block, inputs[0]


def capture(text: Path, file: Path, experts: int) -> None:
    block, x = _run(text, TOKENS)
    (router,) = block.router.parameters()
    tensors = {"router": router, "gate_up": block.experts.gate_up_proj, "down": block.experts.down_proj}
    tensors = {name: tensor[:experts] for name, tensor in tensors.items()} | {"x": x}
    save_file({name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}, file)


def route(text: Path, file: Path) -> None:
    block, x = _run(text, 2 * TOKENS)
    (router,) = block.router.parameters()
    logits = x @ router.T
    load = logits.topk(SHAPES["granite-1b"].top_k).indices.flatten().bincount(minlength=len(router)).float()
    print(
        f"{len(x)} tokens; an expert has {load.min() / load.mean():.2f} to {load.max() / load.mean():.2f} of the mean"
    )
    save_file({"logits": logits}, file)


def _load(file: Path, device: str | None) -> tuple[mb.MoELayer, dict[str, torch.Tensor], torch.Tensor]:
    weights = load_file(file)
    x = weights.pop("x")
    layer = mb.MoELayer(dataclasses.replace(SHAPES["granite-1b"], num_logical_experts=len(weights["down"])), device)
    layer.load_weights(**weights)
    return layer, weights, x.to(layer.device)


def check(file: Path) -> None:
    layer, weights, x = _load(file, None)
    print(f"{layer.config.num_logical_experts} experts, backend {layer.backend.name} on {layer.device}")
    for tokens in (1, 2, 16, 64, 128, 512, len(x)):
        rows = x[-tokens:]
        error = reference.relative_error(layer(rows), reference.forward(layer.config, weights, rows))
        print(f"{tokens:5} tokens: relative error {error:.2e}")


def cpu(file: Path) -> None:
    from transformers import GraniteMoeConfig
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

    layer, weights, x = _load(file, "cpu")
    sizes = layer.config
    config = GraniteMoeConfig(
        hidden_size=sizes.hidden_size,
        intermediate_size=sizes.intermediate_size,
        num_local_experts=sizes.num_logical_experts,
        num_experts_per_tok=sizes.top_k,
        experts_implementation="grouped_mm",
    )
    block: Any = GraniteMoeMoE(config).bfloat16()
    block.experts.load_state_dict({"gate_up_proj": weights["gate_up"], "down_proj": weights["down"]})
    next(block.router.parameters()).copy_(weights["router"])
    print(f"{torch.get_num_threads()} threads, {layer.backend.probe(layer.device).summary}")
    for tokens in (1, 16, 128, 512):
        batches = x[-max(tokens, 32) :].view(-1, 1, tokens, sizes.hidden_size)
        # Alternate in short rounds, so that both see the same noise from other work on the machine.
        rounds = [[_call_ms(module, batches) for module in (layer, block)] for _ in range(101 if tokens == 1 else 21)]
        ours, theirs = torch.tensor(rounds).median(0).values.tolist()
        print(f"{tokens:4} tokens: ours {ours:.2f} ms, grouped_mm {theirs:.2f} ms, {theirs / ours:.2f}x")


def _call_ms(module: torch.nn.Module, batches: torch.Tensor) -> float:
    start = time.perf_counter()
    for batch in batches:
        module(batch)
    return 1e3 * (time.perf_counter() - start) / len(batches)


def generate() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    models = {"stock": AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)}
    models |= {name or "bf16": mb.load_model(MODEL, "cpu", quantization=name) for name in (None, "w4a16")}
    prompt = AutoTokenizer.from_pretrained(MODEL)("The history of the bicycle begins", return_tensors="pt")

    def seconds(model: Any) -> float:
        start = time.perf_counter()
        model.generate(**prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
        return time.perf_counter() - start

    medians = torch.tensor([[seconds(model) for model in models.values()] for _ in range(7)]).median(0).values.tolist()
    print(f"{torch.get_num_threads()} threads")
    for name, median in zip(models, medians, strict=True):
        print(f"{name}: {NEW_TOKENS / median:.1f} tokens a second, {medians[0] / median:.2f}x")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function in (capture, route, check, cpu, generate):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        if function in (capture, route):
            command.add_argument("text", type=Path)
        if function is capture:
            command.add_argument("--experts", type=int, default=32, help="keep only the first N experts")
        if function is not generate:
            command.add_argument("file", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()

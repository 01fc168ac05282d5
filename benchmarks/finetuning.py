"""Time whole training steps of a model with Qwen3-30B-A3B's dimensions and random weights, in one run.

    python -m benchmarks.finetuning [--layers 4] [--tokens 2048 8192]

A step is forward, backward and a fused AdamW update, on sequences of 2048 tokens. Full training is compared with stock
transformers. LoRA of rank 16 on the experts is compared with PEFT's, which needs them in bf16. Memory is the most that
a step has allocated, with the weights and the optimizer's state.
"""

import argparse
import gc
from collections.abc import Callable, Mapping
from typing import Any

import peft
import torch
import transformers

import moe_backends as mb
from benchmarks.model import SIZES
from benchmarks.training import milliseconds

SEQUENCE, RANK = 2048, 16


def ours_in_full(model: Any) -> Any:
    mb.accelerate(model)
    return model


def peft_lora(model: Any) -> Any:
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=RANK, lora_alpha=32, target_modules=[], target_parameters=targets)
    )


def our_lora(model: Any, quantization: str | None) -> Any:
    mb.accelerate(model.requires_grad_(False), quantization)
    mb.lora.add_trainable(model, rank=RANK, alpha=32)
    return model


WAYS: Mapping[str, Callable[[Any], Any]] = {
    "full, stock": lambda model: model,
    "full, ours": ours_in_full,
    "LoRA, PEFT over bf16": peft_lora,
    "LoRA, ours over bf16": lambda model: our_lora(model, None),
    "LoRA, ours over w4a16": lambda model: our_lora(model, "w4a16"),
}


def build(layers: int) -> Any:
    """Return the decoder without its head. At this depth, the head's logits would outweigh all the layers."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.Qwen3MoeConfig(**SIZES | {"vocab_size": 4096}, num_hidden_layers=layers, use_cache=False)
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # as in `benchmarks.model`
    return model.train()


def measure(model: Any, tokens: int) -> tuple[float, float]:
    """Return a step's milliseconds and GiB."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    ids = torch.randint(4096, (max(1, tokens // SEQUENCE), min(tokens, SEQUENCE)), device="cuda")
    direction = torch.randn(*ids.shape, SIZES["hidden_size"], device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        model(input_ids=ids).last_hidden_state.backward(direction)
        optimizer.step()
        optimizer.zero_grad()

    step()
    torch.cuda.reset_peak_memory_stats()
    return milliseconds(step, 1), torch.cuda.max_memory_allocated() / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192])
    arguments = parser.parse_args()
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft))
    print(f"{torch.cuda.get_device_name()}, {versions}")
    for name, prepare in WAYS.items():
        model = prepare(build(arguments.layers))
        for tokens in arguments.tokens:
            print("{}, {} tokens: {:.1f} ms, {:.2f} GiB".format(name, tokens, *measure(model, tokens)), flush=True)
        del model
        gc.collect()


if __name__ == "__main__":
    main()

"""Granite's perplexity on a text, and the memory of its experts, with every MoE block in each format.

python -m benchmarks.perplexity TEXT_FILE [FORMAT ...] [--beside-stock]
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

import moe_backends as mb
from benchmarks.granite import MODEL
from moe_backends.quantization.formats import FORMATS

WINDOW, WINDOWS = 1024, 4


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(sum(float(model(window, labels=window).loss) for window in windows) / len(windows))


def stock_model() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def layers(model: Any) -> list[mb.MoELayer]:
    return [decoder.block_sparse_moe.layer for decoder in model.model.layers]


def take_weights(model: Any, accelerated: Any) -> Any:
    """Load the dequantized experts of `accelerated` into the stock `model`."""
    for decoder, layer in zip(model.model.layers, layers(accelerated), strict=True):
        weights = layer.read_weights()
        decoder.block_sparse_moe.experts.load_state_dict(
            {"gate_up_proj": weights["gate_up"], "down_proj": weights["down"]}
        )
    return model


@torch.no_grad()
def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("formats", nargs="*", default=list(FORMATS), metavar="FORMAT")
    parser.add_argument("--beside-stock", action="store_true", help="compare with transformers on the same weights")
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(MODEL)(arguments.text.read_text(), return_tensors="pt").input_ids[0]
    if len(ids) < WINDOW * WINDOWS:
        parser.error(f"the text has {len(ids)} tokens; it needs {WINDOW * WINDOWS}")
    windows = ids[: WINDOW * WINDOWS].view(WINDOWS, 1, WINDOW)

    print("| Format | Perplexity | Change | Experts, MiB |\n| --- | ---: | ---: | ---: |")
    for name in (None, *arguments.formats):
        model = stock_model()
        mb.accelerate(model, name)
        size = sum(tensor.nbytes for layer in layers(model) for tensor in layer.experts.weights.values())
        found = perplexity(model, windows)
        if name is None:
            dense, size = found, size // 2  # the model runs in float32, but the checkpoint is bfloat16
        change = f"{found / dense - 1:+.1%}" if name else ""
        print(f"| {f'`{name}`' if name else 'bfloat16'} | {found:.4f} | {change} | {size / 2**20:.0f} |", flush=True)
        if arguments.beside_stock:
            stock = perplexity(take_weights(stock_model(), model) if name else stock_model(), windows)
            print(f"| the same in transformers | {stock:.4f} | {stock / found - 1:+.1e} | |", flush=True)


if __name__ == "__main__":
    main()

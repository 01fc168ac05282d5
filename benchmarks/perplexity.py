"""Granite's perplexity on a text, and the memory of its experts, with every MoE block in each format.

python -m benchmarks.perplexity TEXT_FILE [FORMAT ...]
"""

import argparse
import math
from pathlib import Path

import torch

import moe_backends as mb
from benchmarks.granite import MODEL
from moe_backends.quantization.formats import FORMATS

WINDOW, WINDOWS = 1024, 4


@torch.no_grad()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("formats", nargs="*", default=list(FORMATS), metavar="FORMAT")
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(MODEL)(arguments.text.read_text(), return_tensors="pt").input_ids[0]
    if len(ids) < WINDOW * WINDOWS:
        parser.error(f"the text has {len(ids)} tokens; it needs {WINDOW * WINDOWS}")
    windows = ids[: WINDOW * WINDOWS].view(WINDOWS, 1, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    print("| Format | Perplexity | Change | Experts, MiB |\n| --- | ---: | ---: | ---: |")
    for name in (None, *arguments.formats):
        held = 0
        for index, decoder in enumerate(model.model.layers):
            layer = mb.MoELayer.from_pretrained(MODEL, index, "cpu", dtype=torch.float32, quantization=name)
            decoder.block_sparse_moe = layer
            held += sum(tensor.nbytes for tensor in layer.experts.weights.values())
        perplexity = math.exp(sum(float(model(window, labels=window).loss) for window in windows) / WINDOWS)
        if name is None:
            dense, held = perplexity, held // 2  # its values are bfloat16
        change = f"{perplexity / dense - 1:+.1%}" if name else ""
        print(
            f"| {f'`{name}`' if name else 'bfloat16'} | {perplexity:.3f} | {change} | {held / 2**20:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()

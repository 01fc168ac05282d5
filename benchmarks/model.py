"""Time a model with Qwen3-30B-A3B's dimensions and random weights against stock transformers, in one run.

python -m benchmarks.model [--layers 8]
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

import moe_backends as mb
from moe_backends import reference
from moe_backends.integrations.transformers import NAME

SIZES = {
    "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
}  # fmt: skip
PREFILL, PROMPT, GENERATED = 8192, 32, 64


def build(layers: int) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=layers)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # With the default init, attention swamps the token embeddings, and nearly all tokens then choose the same experts.
    stock.get_input_embeddings().weight.normal_()
    models = {"stock": stock, "hook": copy.deepcopy(stock), "accelerate": copy.deepcopy(stock)}
    mb.accelerate(models.setdefault("without graphs", copy.deepcopy(stock)), graphs=False)
    models["hook"].set_experts_implementation(NAME)
    print(mb.accelerate(models["accelerate"]))
    return models


def compare(title: str, calls: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Time the calls in alternation, so that all see the same clock speeds. Two warm-up rounds are left out.

    The speed-up is computed in each round, and its median and quartiles are printed.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(2 + rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    print(title)
    for name, found in times.items():
        ratios = [stock / own for stock, own in zip(times["stock"][2:], found[2:], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"  {name}: {statistics.median(found[2:]):.1f} ms, {middle:.2f}x ({low:.2f} to {high:.2f})", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    models, tokens = build(arguments.layers), torch.randint(SIZES["vocab_size"], (1, PREFILL), device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"stock uses {models['stock'].config._experts_implementation}")

    got, want = (models[name](tokens, logits_to_keep=256).logits for name in ("accelerate", "stock"))
    loads = [decoder.mlp.layer.expert_load().float() for decoder in models["accelerate"].model.layers]
    print(f"the logits differ by {reference.relative_error(got, want):.1e}")
    print(f"the busiest expert has {statistics.mean(float(x.max() / x.mean()) for x in loads):.1f} times the mean load")
    prefills = {name: functools.partial(model, tokens, logits_to_keep=1) for name, model in models.items()}
    compare(f"prefill of {PREFILL} tokens", prefills, 21)

    options = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED, "do_sample": False}
    runs = {name: functools.partial(model.generate, tokens[:, :PROMPT], **options) for name, model in models.items()}
    compare(f"generating {GENERATED} tokens", runs, 21)
    if arguments.compile:
        static = {
            name: functools.partial(runs[name], cache_implementation="static") for name in ("stock", "accelerate")
        }
        compare("the same, compiled with a static cache", static, 7)
        same = (static["accelerate"]() == runs["accelerate"]())[0, PROMPT:]
        print(f"compiled and not, ours agree on the first {int(same.cumprod(0).sum())} tokens")


if __name__ == "__main__":
    main()

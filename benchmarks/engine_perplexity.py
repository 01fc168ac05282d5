"""Granite's perplexity on a text through the whole vLLM engine, stock beside the plugin.

python -m benchmarks.engine_perplexity TEXT_FILE [--windows 4]
"""

import argparse
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.engine import add_engine_options, both_sides, import_vllm, report

MODEL, WINDOW = "ibm-granite/granite-3.1-1b-a400m-instruct", 512


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    vllm, options = import_vllm(arguments)
    from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM

    vllm.ModelRegistry.register_model("GraniteMoeForCausalLM", GraniteMoeForCausalLM)  # so no subprocess inspects it
    sizes = {"max_model_len": WINDOW + 1, "max_num_batched_tokens": WINDOW + 1, "kv_cache_memory_bytes": 2**28}
    engine = vllm.LLM(MODEL, enforce_eager=True, max_num_seqs=1, gpu_memory_utilization=0.1, **sizes, **options)
    ids = engine.get_tokenizer().encode(arguments.text.read_text())
    if len(ids) < arguments.windows * WINDOW:
        raise SystemExit(f"{arguments.text} has {len(ids)} tokens, and {arguments.windows * WINDOW} are needed")
    windows = [{"prompt_token_ids": ids[index * WINDOW :][:WINDOW]} for index in range(arguments.windows)]
    replies = engine.generate(windows, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        found[token].logprob
        for reply in replies
        for token, found in zip(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True)
    ]
    return {"perplexity": math.exp(-fmean(logprobs))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"the number of pieces of {WINDOW} tokens")
    add_engine_options(parser)
    arguments = parser.parse_args()
    if arguments.side:
        report(measure(arguments))
    elif not (results := both_sides("benchmarks.engine_perplexity", ["Granite"])):
        raise SystemExit(1)
    else:
        stock, ours = (side["perplexity"] for side in results["Granite"])
        print(f"stock {stock:.4f}, plugin {ours:.4f}, difference {ours / stock - 1:+.3%}")


if __name__ == "__main__":
    main()

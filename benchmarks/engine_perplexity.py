"""Granite's perplexity on a text through the whole vLLM engine, stock beside the plugin.

python -m benchmarks.engine_perplexity TEXT_FILE [--windows 4]
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

from benchmarks.engine_sides import add_engine_options, both_sides, import_vllm

MODEL, WINDOW = "ibm-granite/granite-3.1-1b-a400m-instruct", 512


class Engine:
    """One side's vLLM."""

    def __init__(self, arguments: argparse.Namespace, case: str) -> None:
        self._vllm, options = import_vllm(arguments)
        from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM

        # Registering the class keeps vLLM from inspecting it in a subprocess.
        self._vllm.ModelRegistry.register_model("GraniteMoeForCausalLM", GraniteMoeForCausalLM)
        options |= {"max_model_len": WINDOW + 1, "max_num_batched_tokens": WINDOW + 1, "kv_cache_memory_bytes": 2**28}
        self._llm = self._vllm.LLM(MODEL, enforce_eager=True, max_num_seqs=1, gpu_memory_utilization=0.1, **options)

    def perplexity(self, text: str, count: int) -> float:
        ids = self._llm.get_tokenizer().encode(text)
        if len(ids) < count * WINDOW:
            raise ValueError(f"the text has {len(ids)} tokens, and {count * WINDOW} are needed")
        windows = [{"prompt_token_ids": ids[index * WINDOW :][:WINDOW]} for index in range(count)]
        sampling = self._vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
        logprobs = [
            found[token].logprob
            for reply in self._llm.generate(windows, sampling, use_tqdm=False)
            for token, found in zip(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True)
        ]
        return math.exp(-fmean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"the number of pieces of {WINDOW} tokens")
    add_engine_options(parser)
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    with both_sides(Engine, ["Granite"], arguments) as cases:
        if not cases:
            raise SystemExit(1)
        stock, ours = (side.call("perplexity", text, arguments.windows) for side in cases["Granite"])
    print(f"stock {stock:.4f}, plugin {ours:.4f}, difference {ours / stock - 1:+.3%}")


if __name__ == "__main__":
    main()

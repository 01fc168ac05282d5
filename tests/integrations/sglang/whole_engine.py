"""Prints the greedy replies of SGLang's whole engine, as JSON: `whole_engine MODEL NEWER_MODEL PROMPTS`.

The engine spawns processes, which import this module first and so get the stand-ins too.
"""

import json
import sys

from tests.integrations.sglang import stand_ins  # noqa: F401

if __name__ == "__main__":
    import sglang

    model, newer, prompts = sys.argv[1:]
    engine = sglang.Engine(
        model_path=model, device="cpu", dtype="float32", skip_tokenizer_init=True, attention_backend="torch_native",
        max_total_tokens=256, context_length=64, disable_overlap_schedule=True, disable_radix_cache=True,
        grammar_backend="none", log_level="info", host="127.0.0.1",
    )  # fmt: skip

    def replies():
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        return [
            reply["output_ids"] for reply in engine.generate(input_ids=json.loads(prompts), sampling_params=sampling)
        ]

    try:
        before = replies()
        assert engine.update_weights_from_disk(newer)[0]
        print(json.dumps([before, replies()]), flush=True)
    finally:
        engine.shutdown()

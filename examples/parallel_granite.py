"""Generate text with Granite under expert parallelism, rebalancing the experts as it runs.

    torchrun --standalone --nproc-per-node 2 examples/parallel_granite.py "Why is the sky blue?"

Every rank runs the rest of the model on the same tokens. In float32 the text is that of a single process.
"""

import argparse
import json
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_backends as mb

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BALANCE_EVERY = 8


@torch.no_grad()
def generate(prompt: str, new_tokens: int, device: torch.device) -> dict[str, object]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    parallel, layers = mb.Parallel(expert_group=dist.group.WORLD), []
    for index, block in enumerate(model.model.layers):
        block.block_sparse_moe = mb.MoELayer.from_pretrained(
            MODEL, index, device, parallel=parallel, dtype=torch.float32, num_redundant_experts=2
        )
        layers.append(block.block_sparse_moe)
    model.to(device, torch.float32)

    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"].to(device)
    cache, tokens, rebalances = None, [], 0
    for step in range(new_tokens):
        output = model(ids, past_key_values=cache, logits_to_keep=1)
        cache, ids = output.past_key_values, output.logits.argmax(-1)
        tokens.append(ids.item())
        if tokens[-1] == tokenizer.eos_token_id:
            break
        for layer in layers if step % BALANCE_EVERY == 0 else ():
            placement = mb.balance(layer.expert_load(reset=True), previous=layer.placement)
            rebalances += placement != layer.placement
            layer.rebalance(placement)
    slots = len(layers[0].state_dict()["experts.down"])
    return {"text": tokenizer.decode(tokens), "token_ids": tokens, "slots_here": slots, "rebalances": rebalances}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Explain why the sky is blue.")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    has_a_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_a_gpu_each else "cpu")
    if has_a_gpu_each:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_a_gpu_each else "gloo")
    result = generate(arguments.prompt, arguments.max_new_tokens, device)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

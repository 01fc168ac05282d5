"""Decode and prefill in the whole vLLM engine, stock beside the plugin, at Qwen3-30B-A3B's sizes with random weights.

python -m benchmarks.engine [--formats bf16 fp8-block w4a16] [--layers 20] [--compile] [--no-deep-gemm] [--profile]

Each side of each format runs in a process of its own, on the same weights and prompts. They all start at once, so the
GPU must hold them all. The two sides take turns in every row, since a small batch's time follows the host's speed.
The vocabulary shrinks with the layers, so that the output head has the share of a step that it has with all 48.
vLLM's host time does not shrink, so with few layers it bounds the smallest batches on both sides.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
import traceback
import zlib
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.engine_sides import Side, add_engine_options, both_sides, import_vllm

MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16", "hidden_act": "silu",
    "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
    "num_hidden_layers": 48,
}  # fmt: skip
TOY = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 16, "num_attention_heads": 4, "vocab_size": 512}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
FORMATS: dict[str, Any] = {
    "bf16": None,
    "fp8-block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{index}.mlp.gate" for index in range(48)],
    },
    "w4a16": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"linear": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    },
}
GRAPH_SIZES = (1, 2, 4, 16, 64, 256)
BATCHES = (1, 2, 4, 10, 16, 64, 256)  # 10 is padded to 16
_PROFILED_BATCHES = 1, 64
_LAYER_GB = {"bf16": 1.25, "fp8-block": 0.63, "w4a16": 0.32}
_KV_BYTES_PER_LAYER = 48 * 2**20
_PROCESS_GB = 2.5  # a low estimate of a CUDA context, the embeddings, the graphs and the activations
_SHORT, _LONG = 8, 56  # new tokens


@torch.no_grad()
def load_random_weights(loader: object, model: torch.nn.Module, config: object) -> None:
    """Fill the parameters before vLLM or the plugin repacks them, so that both sides get the same values.

    The embeddings are much larger than what the layers add, so the tokens differ and spread over the experts.
    """
    for name, tensor in model.named_parameters():
        generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        if "norm" in name or "scale" in name:
            tensor.fill_(1.0 if "weight_scale" not in name else 0.01 if tensor.dtype == torch.float32 else 0.002)
        elif tensor.dtype == torch.int32:
            tensor.view(torch.uint8).random_(generator=generator)
        elif "shape" not in name:
            values = torch.empty_like(tensor, dtype=torch.bfloat16)
            tensor.copy_(values.normal_(0, 1 if "embed" in name or tensor.itemsize == 1 else 0.01, generator=generator))


def sizes_of(arguments: argparse.Namespace) -> tuple[tuple[int, ...], int]:
    """Return the batch sizes of decode, and the length of each of the four prompts of prefill."""
    return (BATCHES[:2], 32) if arguments.toy else (BATCHES, 2048)


class Engine:
    """One side's vLLM, which has met every size that is timed. Times are in milliseconds."""

    def __init__(self, arguments: argparse.Namespace, name: str) -> None:
        os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", VLLM_USE_DEEP_GEMM_E8M0="0", HF_HUB_OFFLINE="1")
        os.environ.update({"VLLM_USE_DEEP_GEMM": "0"} if arguments.no_deep_gemm else {})
        self._vllm, options = import_vllm(arguments)
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

        DummyModelLoader.load_weights = load_random_weights
        # Registering the class keeps vLLM from inspecting it in a subprocess.
        self._vllm.ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
        config: dict[str, Any] = MODEL | {"num_hidden_layers": arguments.layers}
        config |= TOY if arguments.toy else {"vocab_size": config["vocab_size"] * arguments.layers // 48 // 128 * 128}
        config |= {"quantization_config": FORMATS[name]} if FORMATS[name] else {}
        self._vocabulary, (batches, length) = config["vocab_size"], sizes_of(arguments)
        graphs = {"cudagraph_capture_sizes": list(GRAPH_SIZES)}
        uncompiled = {} if arguments.compile else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        options |= {"enforce_eager": True} if arguments.toy else {"compilation_config": graphs | uncompiled}
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config))
            self._llm = self._vllm.LLM(
                folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=length + 64,
                max_num_seqs=batches[-1], max_num_batched_tokens=4 * length, gpu_memory_utilization=0.05,
                kv_cache_memory_bytes=arguments.layers * _KV_BYTES_PER_LAYER, **options,
            )  # fmt: skip
            for shape in [*((batch, 16, 2) for batch in batches), (4, length, 1)]:  # stock compiles as sizes are met
                self._generate(*shape)

    def greedy_replies(self) -> list[list[int]]:
        return [reply for batch in (1, 8) for reply in self._generate(batch, 32, 4)[1]]

    def decode(self, batch: int) -> float:
        """Return the time of a step. The difference between two lengths leaves out the prefill."""
        short, long = (self._generate(batch, 16, new)[0] for new in (_SHORT, _LONG))
        return (long - short) / (_LONG - _SHORT)

    def prefill(self, length: int) -> float:
        return self._generate(4, length, 1)[0]

    def graph_times(self, batch: int) -> tuple[float, float]:
        """Return the time that a decode step's CUDA graph takes on the GPU, and that its launch takes on the host."""
        replay, spans, launches = torch.cuda.CUDAGraph.replay, [], []

        def timed(graph: torch.cuda.CUDAGraph) -> None:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            start = time.perf_counter()
            replay(graph)
            launches.append(1e3 * (time.perf_counter() - start))
            after.record()
            spans.append((before, after))

        with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
            self._generate(batch, 1, _LONG)
        torch.cuda.synchronize()
        late = slice(-_LONG // 2, None)  # a prefill may have replayed graphs of its own
        return median(before.elapsed_time(after) for before, after in spans[late]), median(launches[late])

    def kernels(self, batch: int) -> list[str]:
        """Return a line for each GPU kernel that runs in nearly all decode steps, slowest first."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._generate(batch, 1, _LONG)
        return [
            f"{kernel.device_time_total / _LONG:8.1f} us a step: {kernel.count / _LONG:.0f} x {kernel.key[:90]}"
            for kernel in sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
            if kernel.device_time_total and kernel.count >= _LONG - 1
        ]

    def _generate(self, batch: int, length: int, new: int) -> tuple[float, list[list[int]]]:
        rows = torch.randint(self._vocabulary, (batch, length), generator=torch.Generator().manual_seed(0))
        prompts = [{"prompt_token_ids": row} for row in rows.tolist()]
        sampling = self._vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        replies = self._llm.generate(prompts, sampling, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start), [list(reply.outputs[0].token_ids) for reply in replies]


def compare(name: str, sides: list[Side], arguments: argparse.Namespace) -> None:
    """Print each row as soon as it is measured: the medians, and the range of the rounds' speed-ups."""
    same = [stock == ours for stock, ours in zip(*(side.call("greedy_replies") for side in sides), strict=True)]
    print(f"\n{name}: {sum(same)} of {len(same)} greedy replies are the same.")
    print(f"| {name} | Stock, ms | Plugin, ms | Speed-up | Range |\n|---|---|---|---|---|", flush=True)
    batches, length = sizes_of(arguments)
    rows = {f"decode, batch {batch}": ("decode", batch) for batch in batches}
    for row, call in (rows | {f"prefill, 4 x {length}": ("prefill", length)}).items():
        rounds = [[side.call(*call) for side in sides] for _ in range(arguments.rounds)]
        (stock, ours), ratios = map(median, zip(*rounds, strict=True)), [theirs / own for theirs, own in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {row} | {stock:.3f} | {ours:.3f} | {stock / ours:.2f}x | {spread} |", flush=True)


def print_graph_times(name: str, sides: list[Side], arguments: argparse.Namespace) -> None:
    """Print the times of the decode graphs alone. A step that takes much longer than its graph is host-bound."""
    print(f"\n| {name}, graph of batch | Stock, ms | Plugin, ms | Speed-up | Stock's launch | Plugin's launch |")
    print("|---|---|---|---|---|---|")
    for batch in GRAPH_SIZES:
        (stock, theirs), (ours, own) = (side.call("graph_times", batch) for side in sides)
        print(f"| {batch} | {stock:.3f} | {ours:.3f} | {stock / ours:.2f}x | {theirs:.3f} | {own:.3f} |", flush=True)


def print_kernels(name: str, sides: list[Side], arguments: argparse.Namespace) -> None:
    for batch, side in itertools.product(_PROFILED_BATCHES, sides):
        print(f"\nThe kernels of {side.name} at batch {batch}:", *side.call("kernels", batch), sep="\n", flush=True)


def check_memory(arguments: argparse.Namespace) -> None:
    """Exit at once if the engines cannot fit, rather than after they have spent minutes starting."""
    layers = [arguments.layers * (_LAYER_GB[name] + _KV_BYTES_PER_LAYER / 1e9) for name in arguments.formats]
    needed, total = 2 * sum(each + _PROCESS_GB for each in layers), torch.cuda.get_device_properties(0).total_memory
    if needed > total / 1e9:
        raise SystemExit(f"the engines need {needed:.0f} GB of {total / 1e9:.0f}; use fewer --layers or --formats")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16"])
    parser.add_argument("--layers", type=int, choices=range(1, 49), default=20, metavar="1..48")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N", help="turns in each row")
    parser.add_argument("--compile", action="store_true", help="use vLLM's torch.compile, and not only its CUDA graphs")
    parser.add_argument("--no-deep-gemm", action="store_true", help="start FP8 sooner, on vLLM's other kernels")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a decode step at two batch sizes")
    parser.add_argument("--toy", action="store_true", help="use a tiny model, to try this script on a CPU")
    add_engine_options(parser)
    arguments = parser.parse_args()
    steps = [compare]
    if not arguments.toy:
        check_memory(arguments)
        steps += [print_graph_times, print_kernels] if arguments.profile else [print_graph_times]
    print(f"{arguments.layers} layers, torch.compile {arguments.compile}, DeepGEMM {not arguments.no_deep_gemm}")
    with both_sides(Engine, arguments.formats, arguments) as cases:
        failed = len(cases) < len(set(arguments.formats))
        for step in steps:  # the profiler comes last, because it slows a process from then on
            for name, sides in cases.items():
                try:
                    step(name, sides, arguments)
                except Exception:
                    traceback.print_exc()
                    failed = True
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()

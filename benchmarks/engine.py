"""Decode and prefill in the whole vLLM engine, stock beside the plugin, at Qwen3-30B-A3B's sizes with random weights.

python -m benchmarks.engine [--formats bf16 fp8-block w4a16] [--layers 20] [--compile] [--no-deep-gemm] [--profile]

Each side of each format runs in a process of its own, on the same weights and prompts. They all start at once, so the
GPU must hold them all, and are timed in turn. Both sides of a layer take 2.5 GB in bf16, 1.3 in FP8 and 0.7 in w4a16.
The vocabulary shrinks with the layers, so that the output head has the share of a step that it has with all 48.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from benchmarks.turns import taking_turns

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
_RESULT, _KERNEL = "result: ", " us a step: "


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--any-release", action="store_true", help="let the plugin run in a vLLM that it does not know")
    parser.add_argument("--triton-attention", action="store_true", help="for a vLLM installed without FlashAttention")
    parser.add_argument("--side", help=argparse.SUPPRESS)


def both_sides(module: str, cases: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """Run `module` with this command's arguments and `--side CASE`, stock and with the plugin, all at once.

    Returns the two reports of each case in which neither side failed.
    """

    def run(case: str, enabled: str) -> dict[str, Any]:
        command = [sys.executable, "-m", module, *sys.argv[1:], "--side", case]
        done = subprocess.run(command, env=os.environ | {"MOE_BACKENDS_VLLM": enabled}, text=True, capture_output=True)
        lines, side = (done.stdout + done.stderr).splitlines(), f"{case} with MOE_BACKENDS_VLLM={enabled}"
        reports = [line.removeprefix(_RESULT) for line in lines if line.startswith(_RESULT)]
        notes = [line for line in lines if any(mark in line for mark in ("moe_backends ", "MoE backend", _KERNEL))]
        print("\n".join([f"{side}:", *notes] if reports else [f"{side} failed:", *lines[-60:]]), flush=True)
        return json.loads(reports[0]) if reports else {}

    with ThreadPoolExecutor(2 * len(cases)) as pool:
        runs = {case: [pool.submit(run, case, enabled) for enabled in "01"] for case in cases}
    results = {case: [side.result() for side in sides] for case, sides in runs.items()}
    return {case: sides for case, sides in results.items() if all(sides)}


def report(result: dict[str, Any]) -> None:
    print(_RESULT + json.dumps(result), flush=True)


def import_vllm(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Return the vllm module, set up to run in this process, and the options of `LLM` that `arguments` ask for."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_USE_FLASHINFER_SAMPLER="0")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    options: dict[str, Any] = {"enable_prefix_caching": False, "distributed_executor_backend": "uni"}
    if arguments.triton_attention:
        for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
            sys.modules[name] = MagicMock()
        options["attention_config"] = {"backend": "TRITON_ATTN"}
    import vllm

    if arguments.any_release:
        from moe_backends.integrations import vllm as plugin

        plugin.RELEASE = ".".join(vllm.__version__.split(".")[:2])
    return vllm, options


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


def print_kernels(work: Callable[[], object], steps: int) -> None:
    """Print the GPU kernels that `work` launches in nearly all of its steps, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    for kernel in sorted(profile.key_averages(), key=lambda event: -event.device_time_total):
        if kernel.device_time_total and kernel.count >= steps - 1:
            print(f"{kernel.device_time_total / steps:8.1f}{_KERNEL}{kernel.count / steps:.0f} x {kernel.key[:90]}")


def measure(arguments: argparse.Namespace, folder: Path, wait_for_turn: Callable[[], None]) -> None:
    os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", VLLM_USE_DEEP_GEMM_E8M0="0", HF_HUB_OFFLINE="1")
    os.environ.update({"VLLM_USE_DEEP_GEMM": "0"} if arguments.no_deep_gemm else {})
    vllm, options = import_vllm(arguments)
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    DummyModelLoader.load_weights = load_random_weights
    vllm.ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)  # so no subprocess inspects it
    config: dict[str, Any] = MODEL | {"num_hidden_layers": arguments.layers}
    config |= TOY if arguments.toy else {"vocab_size": config["vocab_size"] * arguments.layers // 48 // 128 * 128}
    quantization = {"quantization_config": FORMATS[arguments.side]} if FORMATS[arguments.side] else {}
    (folder / "config.json").write_text(json.dumps(config | quantization))
    batches, length = (BATCHES[:2], 32) if arguments.toy else (BATCHES, 2048)
    graphs = {"cudagraph_capture_sizes": list(GRAPH_SIZES)}
    uncompiled = {} if arguments.compile else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    options |= {"enforce_eager": True} if arguments.toy else {"compilation_config": graphs | uncompiled}
    started = time.perf_counter()
    engine = vllm.LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=length + 64, max_num_seqs=batches[-1],
        max_num_batched_tokens=4 * length, kv_cache_memory_bytes=arguments.layers * 48 * 2**20,
        gpu_memory_utilization=0.05, **options,
    )  # fmt: skip
    start_up = time.perf_counter() - started

    def generate(batch: int, length: int, new: int) -> tuple[float, list[list[int]]]:
        prompts = torch.randint(config["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(0))
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        replies = engine.generate([{"prompt_token_ids": row} for row in prompts.tolist()], sampling, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start), [list(reply.outputs[0].token_ids) for reply in replies]

    tokens = [reply for batch in (1, 8) for reply in generate(batch, 32, 4)[1]]
    for shape in [*((batch, 16, 2) for batch in batches), (4, length, 1)]:  # stock vLLM compiles as sizes are met
        generate(*shape)
    wait_for_turn()
    times = {}
    for batch in batches:  # the difference between two lengths leaves out the prefill
        short, long = (min(generate(batch, 16, new)[0] for _ in range(3)) for new in (8, 56))
        times[f"decode, batch {batch}"] = (long - short) / 48
    times[f"prefill, 4 x {length}"] = min(generate(4, length, 1)[0] for _ in range(4))
    report({"start_up": start_up, "times": times, "tokens": tokens})
    if arguments.profile:
        print_kernels(lambda: generate(1, 1, 56), 56)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16"])
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="use vLLM's torch.compile, and not only its CUDA graphs")
    parser.add_argument("--no-deep-gemm", action="store_true", help="start FP8 sooner, on vLLM's other kernels")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a decode step at batch 1")
    parser.add_argument("--start-limit", type=float, default=1800, help="the seconds that an engine has to start")
    parser.add_argument("--toy", action="store_true", help="use a tiny model, to try this script on a CPU")
    add_engine_options(parser)
    arguments = parser.parse_args()
    if arguments.side:
        with taking_turns(arguments.start_limit) as wait_for_turn, tempfile.TemporaryDirectory() as folder:
            return measure(arguments, Path(folder), wait_for_turn)
    results = both_sides("benchmarks.engine", arguments.formats)
    print(f"{arguments.layers} layers, torch.compile {arguments.compile}, DeepGEMM {not arguments.no_deep_gemm}")
    for name, (stock, ours) in results.items():
        print(f"| {name} | Stock, ms | Plugin, ms | Speedup |\n|---|---|---|---|")
        for step, before in stock["times"].items():
            print(f"| {step} | {before:.3f} | {ours['times'][step]:.3f} | {before / ours['times'][step]:.2f}x |")
        same = [theirs == own for theirs, own in zip(stock["tokens"], ours["tokens"], strict=True)]
        print(f"{sum(same)} of {len(same)} greedy replies are the same.")
        print(f"Stock started in {stock['start_up']:.0f} s, and the plugin in {ours['start_up']:.0f} s.\n", flush=True)
    raise SystemExit(len(results) < len(arguments.formats))


if __name__ == "__main__":
    main()

"""SGLang's own MoE layer, stock beside the plugin, at Qwen3-30B-A3B's sizes with a routed scale of 2.5.

python -m benchmarks.engine_sglang [--formats bf16 fp8-block]

Both layers get the same weights and routes. On a GPU they are timed in CUDA graphs.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.engine import FORMATS, load_random_weights
from benchmarks.turns import taking_turns
from moe_backends import reference
from moe_backends.cli.timing import eager_us, graph_us

TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
_BATCHES = 8  # they go to different experts, so that the weights do not stay in the cache


def start_sglang(store: Path, rank: int = 0, backend: str = "gloo", **settings: Any) -> None:
    """Set up what a `FusedMoE` needs of SGLang's scheduler process. `settings` are fields of `ServerArgs`."""
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path="dummy", **settings)
    ranks = {"ranks": runtime_context.SpawnRanks(world_rank=rank)} if hasattr(runtime_context, "SpawnRanks") else {}
    runtime_context.publish(arguments, role="test", **ranks)  # 0.5.17 takes no ranks
    parallel_state.init_distributed_environment(arguments.tp_size, rank, f"file://{store}", rank, backend)
    parallel_state.initialize_model_parallel(backend=backend)


def loaded_layer(name: str, sizes: tuple[int, int, int], device: torch.device) -> Any:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization import get_quantization_config

    entry = FORMATS[name]
    config = entry and get_quantization_config(entry["quant_method"]).from_config(dict(entry))
    options = {"params_dtype": torch.bfloat16, "routed_scaling_factor": 2.5, "inplace": False}
    with device:
        layer = FusedMoE(*sizes, layer_id=0, top_k=8, quant_config=config, prefix="experts", **options)
    load_random_weights(None, layer, None)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def routed_batch(tokens: int, experts: int, hidden: int, device: torch.device) -> tuple[torch.Tensor, Any]:
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    logits = torch.randn(tokens, experts, device=device)
    top = logits.topk(8)
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    return x, StandardTopKOutput(top.values.softmax(1), top.indices.int(), logits)


@torch.inference_mode()
def differences(layers: list[Any], counts: tuple[int, ...], device: torch.device) -> dict[int, float]:
    """Return the relative difference between the two layers at each token count. This compiles SGLang's kernels."""
    batches = {tokens: routed_batch(tokens, layers[0].num_experts, layers[0].hidden_size, device) for tokens in counts}
    return {tokens: reference.relative_error(layers[1](*batch), layers[0](*batch)) for tokens, batch in batches.items()}


@torch.inference_mode()
def compare(name: str, layers: list[Any], errors: dict[int, float], device: torch.device) -> None:
    print(f"| {name}, tokens | Stock, us | Plugin, us | Speedup | Relative difference |\n|---|---|---|---|---|")
    speedups = []
    for tokens, error in errors.items():
        batches = [routed_batch(tokens, layers[0].num_experts, layers[0].hidden_size, device) for _ in range(_BATCHES)]
        calls = [[functools.partial(layer, *batch) for batch in batches] for layer in layers]
        stock, ours = (graph_us(each, device) or eager_us(each, device) for each in calls)
        speedups.append(stock / ours)
        print(f"| {tokens} | {stock:.1f} | {ours:.1f} | {stock / ours:.2f}x | {error:.1e} |", flush=True)
    print(f"The geometric mean is {geometric_mean(speedups):.2f}x.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "fp8-block"])
    parser.add_argument("--start-limit", type=float, default=1800, help="the seconds that SGLang has to start")
    parser.add_argument("--toy", action="store_true", help="use a tiny layer, to try this script on a CPU")
    arguments = parser.parse_args()
    os.environ.update(
        MOE_BACKENDS_SGLANG="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", SGLANG_HOST_IP="127.0.0.1"
    )
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    sizes, counts = ((16, 256, 128), TOKENS[:3]) if arguments.toy else ((128, 2048, 768), TOKENS)
    torch.manual_seed(0)
    with taking_turns(arguments.start_limit) as wait_for_turn, tempfile.TemporaryDirectory() as folder:
        from sglang.srt.plugins import load_plugins

        backend = "nccl" if device.type == "cuda" else "gloo"
        start_sglang(Path(folder) / "store", backend=backend, chunked_prefill_size=counts[-1])
        stock = {name: loaded_layer(name, sizes, device) for name in arguments.formats}
        load_plugins()
        cases = []
        for name in arguments.formats:
            ours = loaded_layer(name, sizes, device)
            verdict = getattr(ours, "moe_backends_verdict", None)
            if not (verdict and verdict.taken):
                raise SystemExit(f"the plugin did not take the {name} layer: {verdict or 'SGLang did not load it'}")
            cases.append((name, [stock[name], ours], differences([stock[name], ours], counts, device)))
        wait_for_turn()
        for case in cases:
            compare(*case, device)


if __name__ == "__main__":
    main()

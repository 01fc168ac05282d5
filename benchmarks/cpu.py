"""Time one layer on a CPU, from routes to output, beside ggml. The two take turns, on cold weights. Print CSV.

    python -m benchmarks.cpu GGML_FOLDER [--threads 16 --rotate-mb 2000]

The folder holds libggml-base.so and one or more libggml-cpu*.so, of which the best for this processor is used. A cell
is the least time of all calls: CPU time on one thread, and the clock's time on more. docs/cpu.md has ggml's build.
"""

import argparse
import copy
import ctypes
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import moe_backends as mb
from benchmarks.ggml import Ggml

SHAPES = {"granite": (1024, 512, 32, 8), "qwen3-30b": (2048, 768, 128, 8)}  # H, I, E, K
PEERS = {"w4a16": "q4_0", "w8a16": "q8_0", "w8a8-int8": "q8_0", "mxfp4": "mxfp4", "bf16": "bf16"}


def as_experts(pool: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` matrices, of which number e starts at row e of `pool`. So all differ, though few rows are made."""
    return pool.unfold(0, len(pool) - count + 1, 1).mT


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start, result = clock(), function(*arguments, **keywords)
    return clock() - start, result


def error(y: torch.Tensor, pools: Sequence[torch.Tensor], count: int, x: torch.Tensor, routes: Any) -> float:
    """Return the relative error of a sample of tokens against float32."""
    (gate, up, down), sample = (as_experts(pool, count) for pool in pools), slice(None, None, max(1, len(x) // 8))
    want = [
        factors @ torch.stack([down[e] @ (F.silu(gate[e] @ row) * (up[e] @ row)) for e in ids])
        for row, ids, factors in zip(
            x[sample].float(), routes.ids[sample].tolist(), routes.weights[sample], strict=True
        )
    ]
    return mb.reference.relative_error(y[sample], torch.stack(want))


def cells(
    ggml: Ggml, shape: str, name: str, options: argparse.Namespace
) -> Iterator[tuple[int, float, float, int, int]]:
    """Yield the tokens, ggml's seconds, ours, and the bytes of weights that ggml and we have to read."""
    (hidden, width, count, top_k), kind = SHAPES[shape], PEERS[name]
    sizes = (2 * width, hidden), (hidden, width)
    first, down = ((torch.randn(rows + count - 1, depth) / depth**0.5).bfloat16().float() for rows, depth in sizes)
    pools = [first[: width + count - 1], first[width:], down]
    packed, rounded = zip(*(ggml.quantize(kind, pool) for pool in pools), strict=True)
    their_bytes = sum(as_experts(each, count)[0].numel() for each in packed)
    layer = mb.MoELayer(mb.MoEConfig(*SHAPES[shape], quantization=None if name == "bf16" else name), "cpu")
    layer.load_weights(gate_up=as_experts(first.bfloat16(), count), down=as_experts(down.bfloat16(), count))
    our_bytes = sum(tensor[0].nbytes for tensor in layer.experts.weights.values())
    layers = [layer, *(copy.deepcopy(layer) for _ in range(options.rotate_mb * 10**6 // (count * their_bytes)))]
    matrices = list(zip(packed, (hidden, hidden, width), strict=True))
    held = [[ggml.upload(kind, as_experts(each, count), depth) for each, depth in matrices] for _ in layers]
    for tokens in options.tokens:
        x, factors = torch.randn(tokens, hidden).bfloat16(), torch.randn(tokens, top_k).softmax(1)
        picks, deadline = torch.rand(tokens, count).topk(top_k).indices, time.monotonic() + options.seconds
        picks[0] = torch.arange(top_k)
        times: list[tuple[float, float]] = []
        while len(times) < options.repeats or time.monotonic() < deadline:
            lap, turn = divmod(len(times), len(layers))  # each lap over the copies moves on to other experts
            routes = mb.LogicalRoutes(((picks + top_k * lap) % count).int(), factors)
            (theirs, y), (ours, z) = ggml.run(held[turn], x, routes, timed), timed(layers[turn], x, routes=routes)
            times.append((theirs, ours))
        assert error(y, rounded, count, x, routes) < 0.03, "ggml differs from float32 on its own rounded weights"
        assert error(z, pools, count, x, routes) < 0.3, "our layer differs from float32 on the unrounded weights"
        active = len(picks.unique())
        yield tokens, min(t[0] for t in times), min(t[1] for t in times), active * their_bytes, active * our_bytes
    for weight in (weight for weights in held for weight in weights):
        ggml.backend_buffer_free(weight.buffer)


def read_bandwidth() -> float:
    """Return the bytes a second at which torch reads a gigabyte, by its sum or its GEMV."""
    block = torch.ones(2**16, 2**12)
    reads: list[Callable[[], torch.Tensor]] = [block.sum, lambda: block.mv(block[0])]
    return block.nbytes / min(timed(read)[0] for read in reads * 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variant", default="", help="the end of the name of one libggml-cpu*.so")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=4, help="the fewest calls for a cell")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time for a cell")
    parser.add_argument("--rotate-mb", type=int, default=600, help="the size of the copies that the calls go round")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=[*PEERS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 512])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    ggml, bandwidth = Ggml(options.folder.resolve(), options.variant, options.threads), read_bandwidth()
    summary = mb.current_backend("cpu").probe(torch.device("cpu")).summary
    print(f"# {summary}; {Path(ggml.library._name).name}; {options.threads} threads read {bandwidth / 1e9:.1f} GB/s")
    print("threads,shape,format,tokens,ggml_ms,ours_ms,ggml_floor_ms,our_floor_ms")
    ratios: dict[int, list[float]] = {tokens: [] for tokens in options.tokens}
    for shape, name in ((shape, name) for shape in options.shapes for name in options.formats):
        for tokens, theirs, ours, *sizes in cells(ggml, shape, name, options):
            figures = (f"{1e3 * seconds:.4g}" for seconds in (theirs, ours, *(size / bandwidth for size in sizes)))
            print(options.threads, shape, name, tokens, *figures, sep=",", flush=True)
            ratios[tokens].append(theirs / ours)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
    for tokens, found in ratios.items():
        print(f"{tokens} tokens: {statistics.geometric_mean(found):.2f}x, at worst {min(found):.2f}x", file=sys.stderr)


if __name__ == "__main__":
    main()

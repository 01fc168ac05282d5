"""`run` and `bench`: layers with random weights, checked against the reference and timed."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moe_backends import reference
from moe_backends.base.checks import check_int
from moe_backends.base.limits import MAX_TOKENS
from moe_backends.cli.output import complain, duration, note, print_json, print_table, progress
from moe_backends.cli.setup import Setup, dtype_name, parse_counts
from moe_backends.cli.shapes import find_shape
from moe_backends.cli.stock_block import why_unavailable
from moe_backends.cli.stock_timing import Fastest, Timing, time_stock
from moe_backends.cli.timing import eager_us, graph_us
from moe_backends.cli.workload import CHECKED_TOKENS, check_memory, random_batches, reference_output
from moe_backends.config import MoEConfig
from moe_backends.layer import MoELayer
from moe_backends.specs import experts_specs
from moe_backends.testing.weights import random_tensors


@dataclass(frozen=True)
class Result:
    shape: str
    tokens: int
    dtype: str
    quantization: str | None
    device: str
    backend: str
    error: float
    tolerance: float
    passed: bool
    eager_us: float
    graph_us: float | None
    tflops: float

    @property
    def precision(self) -> str:
        return f"{self.quantization} with {self.dtype}" if self.quantization else self.dtype


def run(shape: str, tokens: int, setup: Setup, as_json: bool) -> bool:
    """Check and time one layer. Return whether its output matches the reference."""
    check_int("--tokens", tokens, 1, MAX_TOKENS)
    config = find_shape(shape, setup.dtype, setup.quantization)
    (result,), _ = _measure(shape, config, [tokens], setup)
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        sizes = f"hidden {config.hidden_size}, width {config.intermediate_size}"
        facts = [
            ("layer", f"top {config.top_k} of {config.num_logical_experts} experts, {sizes}, {result.precision}"),
            ("backend", f"{result.backend} on {result.device}"),
            ("error", f"{result.error:.1e} relative to the reference (limit {result.tolerance:.1e})"),
            ("time", f"{duration(result.eager_us)} per call"),
            *([("in a graph", f"{duration(result.graph_us)} per call")] if result.graph_us else []),
        ]
        print_table(f"{shape}, {tokens} token{'s' * (tokens > 1)}, random weights", [], facts)
    return _all_passed([result])


def bench(shapes: Sequence[str], tokens: str | None, with_stock: bool, setup: Setup, as_json: bool) -> bool:
    """Check and time each shape at each token count. Return whether every output of ours matches the reference."""
    counts = parse_counts(tokens or "1,16,128,1024" + ",8192" * (setup.device.type != "cpu"))
    configs = {shape: find_shape(shape, setup.dtype, setup.quantization) for shape in shapes}
    results: list[Result] = []
    stock: list[Fastest] = []
    for shape, config in configs.items():
        measured, weights = _measure(shape, config, counts, setup)
        results += measured
        reason = why_unavailable(config) if with_stock else "--no-stock was given"
        stock += [Fastest(left_out=reason)] * len(counts) if reason else _measure_stock(shape, config, counts, weights)
        del weights  # before the next shape's are allocated
    pairs = list(zip(results, stock, strict=True))
    if as_json:
        print_json([dataclasses.asdict(ours) | _stock_keys(ours, theirs) for ours, theirs in pairs])
    else:
        _print_results(results)
        _print_comparison("Beside transformers' stock block", [(r, r.eager_us, each.eager) for r, each in pairs])
        _print_comparison("The same in a CUDA graph", [(r, r.graph_us, each.graph) for r, each in pairs])
    if with_stock:
        for shape, reason in dict.fromkeys((ours.shape, theirs.left_out) for ours, theirs in pairs if theirs.left_out):
            note(f"the stock block was left out for {shape}: {reason}")
    return _all_passed(results)


def _print_results(results: Sequence[Result]) -> None:
    headers = ["shape", "backend", "tokens", "eager", *["graph"] * bool(results[0].graph_us), "TFLOP/s", "error"]
    rows = [
        [r.shape, r.backend, str(r.tokens), *map(duration, filter(None, (r.eager_us, r.graph_us))),
         f"{r.tflops:.3g}", f"{r.error:.1e}"]
        for r in results
    ]  # fmt: skip
    dtypes = ", ".join(dict.fromkeys(result.precision for result in results))
    print_table(f"Time per call on {results[0].device}, {dtypes}", headers, rows, numbers_from=2)


def _print_comparison(title: str, timings: Sequence[tuple[Result, float | None, Timing | None]]) -> None:
    rows = [
        [result.shape, str(result.tokens), duration(us), duration(stock.us), stock.implementation,
         f"{stock.us / us:.2f}x"]
        for result, us, stock in timings
        if us and stock
    ]  # fmt: skip
    if rows:
        is_quantized = any(result.quantization for result, _, _ in timings)
        title += " (stock weights are dequantized)" * is_quantized
        print()
        print_table(title, ["shape", "tokens", "ours", "stock", "stock experts", "speedup"], rows, numbers_from=1)


def _stock_keys(ours: Result, stock: Fastest) -> dict[str, Any]:
    timings = {"stock_eager": (ours.eager_us, stock.eager), "stock_graph": (ours.graph_us, stock.graph)}
    return {
        key: dataclasses.asdict(timing) | {"speedup": timing.us / us} if timing and us else None
        for key, (us, timing) in timings.items()
    } | {"stock_left_out": stock.left_out}


def _measure_stock(
    shape: str, config: MoEConfig, counts: Sequence[int], weights: dict[str, torch.Tensor]
) -> list[Fastest]:
    """Time the stock block. Our layer is freed by now, so the two never compete for memory."""
    found: list[Fastest] = []
    try:
        for name in weights:
            if name.endswith(("gate_up", "down", "shared_expert_gate")):  # dequantized weights are float32
                weights[name] = weights[name].to(config.dtype)
        for tokens, batches in zip(counts, random_batches(config, counts, weights["down"].device), strict=True):
            with progress(f"{shape}: checking and timing the stock block on {tokens} token{'s' * (tokens > 1)}"):
                found.append(time_stock(config, weights, batches))
    except torch.OutOfMemoryError:
        found += [Fastest(left_out="it ran out of memory")] * (len(counts) - len(found))
    return found


def _measure(
    shape: str, config: MoEConfig, counts: Sequence[int], setup: Setup
) -> tuple[list[Result], dict[str, torch.Tensor]]:
    """Return our layer's result at each token count, and its weights. Quantized ones are dequantized."""
    device, tolerance = setup.device, reference.tolerance(config)
    check_memory(config, max(counts), device)
    layer = MoELayer(config, device, setup.backend)
    with progress(f"{shape}: generating random weights"):
        weights = random_tensors(config, device)
        layer.load_weights(**weights)
        if quantization := config.quantizations[0]:
            weights.clear()
            weights = layer.read_weights()
    matrices = [(spec.top_k, each) for spec in experts_specs(config) for each in spec.matrices.values()]
    projections = 2 * config.hidden_size * (config.latent_size or 0)
    flops_per_token = 2 * (sum(routes * math.prod(matrix) for routes, matrix in matrices) + projections)

    results = []
    for tokens, batches in zip(counts, random_batches(config, counts, device), strict=True):
        with progress(f"{shape}: checking and timing {tokens} token{'s' * (tokens > 1)}"):
            want = reference_output(config, weights, batches[0])
            error = reference.relative_error(layer(*batches[0])[:CHECKED_TOKENS], want)
            calls = [functools.partial(layer, *batch) for batch in batches]
            eager, graph = eager_us(calls, device), graph_us(calls, device)
        result = Result(
            shape, tokens, dtype_name(config.dtype), quantization.name if quantization else None, str(device),
            layer.backend.name, error, tolerance, error <= tolerance, eager, graph,
            tokens * flops_per_token / (graph or eager) / 1e6,
        )  # fmt: skip
        results.append(result)
    return results, weights


def _all_passed(results: Sequence[Result]) -> bool:
    for result in results:
        if not result.passed:
            where = f"{result.shape} at {result.tokens} tokens"
            complain("error", f"backend {result.backend} differs by {result.error:.1e} from the reference on {where}")
    return all(result.passed for result in results)

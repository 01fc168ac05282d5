"""`run` and `bench`: layers with random weights, checked against the reference and timed."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from moe_backends import reference
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.cli.output import complain, duration, print_json, print_table, progress
from moe_backends.cli.setup import Setup, dtype_name, parse_counts
from moe_backends.cli.shapes import find_shape
from moe_backends.cli.timing import eager_us, graph_us
from moe_backends.config import Activation, MoEConfig
from moe_backends.layer import MoELayer
from moe_backends.testing.weights import random_tensors

_CHECKED_TOKENS = 64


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
    config = find_shape(shape, setup.dtype, setup.quantization)
    (result,) = _measure(shape, config, [tokens], setup)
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


def bench(shapes: Sequence[str], tokens: str | None, setup: Setup, as_json: bool) -> bool:
    """Check and time each shape at each token count. Return whether every output matches the reference."""
    counts = parse_counts(tokens or "1,16,128,1024" + ",8192" * (setup.device.type != "cpu"))
    configs = {shape: find_shape(shape, setup.dtype, setup.quantization) for shape in shapes}
    results = [result for shape, config in configs.items() for result in _measure(shape, config, counts, setup)]
    if as_json:
        print_json([dataclasses.asdict(result) for result in results])
    else:
        headers = ["shape", "backend", "tokens", "eager", *["graph"] * bool(results[0].graph_us), "TFLOP/s", "error"]
        rows = [
            [r.shape, r.backend, str(r.tokens), *map(duration, filter(None, (r.eager_us, r.graph_us))),
             f"{r.tflops:.3g}", f"{r.error:.1e}"]
            for r in results
        ]  # fmt: skip
        dtypes = ", ".join(dict.fromkeys(result.precision for result in results))
        print_table(f"Time per call on {setup.device}, {dtypes}", headers, rows, numbers_from=2)
    return _all_passed(results)


def _measure(shape: str, config: MoEConfig, counts: Sequence[int], setup: Setup) -> Iterator[Result]:
    device, tolerance = setup.device, reference.tolerance(config)
    _check_memory(config, max(counts), device)
    layer = MoELayer(config, device, setup.backend)
    with progress(f"{shape}: generating random weights"):
        weights = random_tensors(config, device)
        layer.load_weights(**weights)
        if quantization := config.quantizations[0]:
            weights.clear()
            weights = layer.read_weights()
    generator = torch.Generator(device).manual_seed(1)
    draw = functools.partial(torch.randn, device=device, generator=generator)
    widths = config.top_k * config.intermediate_size + config.shared_intermediate_size
    flops_per_token = 2 * (Activation.of(config.activation).parts + 1) * config.hidden_size * widths

    for tokens in counts:
        with progress(f"{shape}: checking and timing {tokens} token{'s' * (tokens > 1)}"):
            # Cycle through batches that route differently, so that the weights are not served from a cache.
            batches = [
                (draw(tokens, config.hidden_size, dtype=config.dtype), draw(tokens, config.counts.num_router_columns))
                for _ in range(16 if tokens <= 16 else 1 if device.type == "cpu" else 4)
            ]
            x, logits = (tensor[:_CHECKED_TOKENS] for tensor in batches[0])
            want = reference.forward(config, weights, x, router_logits=logits, dtype=torch.float32)
            error = reference.relative_error(layer(*batches[0])[:_CHECKED_TOKENS], want)
            calls = [functools.partial(layer, *batch) for batch in batches]
            eager, graph = eager_us(calls, device), graph_us(calls, device)
        yield Result(
            shape, tokens, dtype_name(config.dtype), quantization.name if quantization else None, str(device),
            layer.backend.name, error, tolerance, error <= tolerance, eager, graph,
            tokens * flops_per_token / (graph or eager) / 1e6,
        )  # fmt: skip


def _all_passed(results: Sequence[Result]) -> bool:
    for result in results:
        if not result.passed:
            where = f"{result.shape} at {result.tokens} tokens"
            complain("error", f"backend {result.backend} differs by {result.error:.1e} from the reference on {where}")
    return all(result.passed for result in results)


def _check_memory(config: MoEConfig, tokens: int, device: torch.device) -> None:
    """Raise if a CPU run would not fit in memory. A full GPU raises by itself, but a full host kills the process."""
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    weights = sum(math.prod(expected.shape) for expected in expected_tensors(config).values())
    needed = (2 * weights + 3 * tokens * config.hidden_size) * config.dtype.itemsize
    needed += 6 * weights if config.quantization else 0  # for dequantizing the reference's float32 copy
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise MemoryError(
            f"this needs about {needed / 2**30:.0f} GiB and the machine has {present / 2**30:.0f}; "
            "choose a smaller shape or fewer tokens"
        )

"""Finding the fastest of transformers' experts implementations for one shape and token count."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from moe_backends import reference
from moe_backends.cli.output import complain
from moe_backends.cli.stock_block import IMPLEMENTATIONS, StockBlock
from moe_backends.cli.timing import eager_us, graph_us, syncs_with_host
from moe_backends.cli.workload import CHECKED_TOKENS, Batch, host_memory, reference_output
from moe_backends.config import MoEConfig

# batched_mm copies an expert's weights for each token that picks it. Beyond these sizes it is not tried, because
# the copies alone take longer than the other implementations do.
_MAX_COPIED_BYTES_ON_CPU, _MAX_COPIED_BYTES = 2**26, 2**32


@dataclass(frozen=True)
class Timing:
    """One implementation's microseconds per call, and its error against the reference."""

    implementation: str
    us: float
    error: float


@dataclass(frozen=True)
class Fastest:
    """The fastest implementation without a CUDA graph and in one. If none ran, `left_out` says why."""

    eager: Timing | None = None
    graph: Timing | None = None
    left_out: str | None = None


def time_stock(config: MoEConfig, weights: Mapping[str, torch.Tensor], batches: Sequence[Batch]) -> Fastest:
    """Time every implementation that runs and matches the reference. `weights` are dense, in the layer's dtype."""
    config = dataclasses.replace(config, quantization=None, shared_quantization="same")
    tokens, device = len(batches[0][0]), batches[0][0].device
    if device.type == "cpu" and not _fits_on_host(config, weights, tokens):
        return Fastest(left_out="its activations may not fit in memory")
    copied_bytes = tokens * config.top_k * (weights["gate_up"][0].nbytes + weights["down"][0].nbytes)
    max_copied_bytes = _MAX_COPIED_BYTES_ON_CPU if device.type == "cpu" else _MAX_COPIED_BYTES
    want = reference_output(config, weights, batches[0])
    tolerance = 2 * reference.tolerance(config)  # transformers rounds to the layer's dtype after every step
    eager, graph, failures = [], [], []
    for name in IMPLEMENTATIONS:
        if name == "batched_mm" and copied_bytes > max_copied_bytes:
            continue
        block = StockBlock(config, weights, name)
        calls = [functools.partial(block, *batch) for batch in batches]
        try:
            error = reference.relative_error(calls[0]()[:CHECKED_TOKENS], want)
            if not error <= tolerance:
                failures.append(f"{name} differs by {error:.1e} from the reference")
                complain("warning", f"transformers' {failures[-1]}, so it was not timed")
                continue
            eager.append(Timing(name, eager_us(calls, device), error))
            if device.type == "cuda" and not syncs_with_host(calls[0]) and (us := graph_us(calls, device)):
                graph.append(Timing(name, us, error))
        except RuntimeError as failure:  # it ran out of memory, or has no kernel for this device, dtype or alignment
            first_line = str(failure).partition("\n")[0]
            failures.append(f"{name} failed: {first_line}")
    if not eager:
        return Fastest(left_out="; ".join(failures))
    by_time = operator.attrgetter("us")
    return Fastest(min(eager, key=by_time), min(graph, key=by_time, default=None))


def _fits_on_host(config: MoEConfig, weights: Mapping[str, torch.Tensor], tokens: int) -> bool:
    """Return whether an upper bound on the block's temporary tensors is within half of the memory left."""
    per_pick = 16 * (config.hidden_size + config.intermediate_size) + 8 * config.num_logical_experts
    needed = tokens * (config.top_k * per_pick + 16 * config.shared_intermediate_size)
    return 2 * needed <= host_memory() - sum(tensor.nbytes for tensor in weights.values())

"""Compiling a runner's kernels ahead of its first real call.

The Triton backends choose tiles, sorts and router kernels by the number of tokens, and a tuning table can add choices.
So every count is tried, and no list of sizes has to follow those rules. All the routes are skipped, which makes the
GEMMs exit at once: a trial costs little more than its launches.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.chunks import MAX_TOKENS
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.runtime.runner import Runner

_WARMED: weakref.WeakKeyDictionary[Runner, dict[Hashable, int]] = weakref.WeakKeyDictionary()
_MAX_CACHE_GROWTH = 2**30

Dtypes = Iterable[torch.dtype | None]


def warm_up_experts(runner: Runner, weights: Weights, max_tokens: int, addends: Dtypes = (None,)) -> None:
    """Compile `Runner.run`, for each dtype of `Batch.addend`."""

    def prepare(most: int, addend: torch.dtype | None) -> Callable[[int], object]:
        batch, shape = _zero_batch(runner, most, addend), (most, runner.spec.top_k)
        slots = batch.x.new_full(shape, SKIP if _compiles_by_size(runner) else 0, dtype=torch.int32)
        factors = torch.zeros_like(slots, dtype=torch.float32)
        return lambda n: runner.run(weights, batch.rows(slice(n)), LocalRoutes(slots[:n], factors[:n]))

    for addend in addends:
        _try_sizes(runner, ("run", _layout(weights)), max_tokens, prepare, addend)


def warm_up_fused(
    runner: Runner,
    weights: Weights,
    max_tokens: int,
    bias: torch.Tensor | None,
    logits: Iterable[torch.dtype],
    addends: Dtypes = (None,),
) -> None:
    """Compile `Runner.route_and_run`, for each dtype of the logits and of `Batch.addend`. It counts no load."""
    assert runner.router_spec is not None
    columns = runner.router_spec.num_columns

    def prepare(most: int, dtype: torch.dtype, addend: torch.dtype | None) -> Callable[[int], object]:
        batch = _zero_batch(runner, most, addend)
        rows, slots = (
            batch.x.new_zeros((most, columns), dtype=dtype),
            batch.x.new_full([columns + 2], SKIP, dtype=torch.int32),
        )
        load = torch.zeros_like(slots, dtype=torch.int64)
        return lambda n: runner.route_and_run(weights, batch.rows(slice(n)), Routing(rows[:n], bias, slots, load), None)

    for dtypes in itertools.product(logits, addends):
        _try_sizes(runner, ("fused", _layout(weights)), max_tokens, prepare, *dtypes)


def warm_up_top_k(runner: Runner, max_tokens: int, bias: torch.Tensor | None, logits: Iterable[torch.dtype]) -> None:
    """Compile `Runner.route`, for each dtype of the logits."""
    assert runner.router_spec is not None
    columns = runner.router_spec.num_columns

    def prepare(most: int, dtype: torch.dtype) -> Callable[[int], object]:
        rows = torch.zeros(most, columns, dtype=dtype, device=runner.device)
        return lambda n: runner.route(rows[:n], bias)

    for dtype in logits:
        _try_sizes(runner, "route", max_tokens, prepare, dtype)


def warm_up_logits(runner: Runner, max_tokens: int, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    """Compile `Runner.logits`."""

    def prepare(most: int) -> Callable[[int], object]:
        x = torch.zeros(most, weight.shape[1], dtype=runner.spec.dtype, device=runner.device)
        return lambda n: runner.logits(x[:n], weight, bias)

    tensors = {"router": weight} if bias is None else {"router": weight, "router_bias": bias}
    _try_sizes(runner, ("logits", _layout(tensors)), max_tokens, prepare)


@torch.no_grad()
def _try_sizes(
    runner: Runner,
    kind: Hashable,
    max_tokens: int,
    prepare: Callable[..., Callable[[int], object]],
    *dtypes: torch.dtype | None,
) -> None:
    """Call what `prepare` returns with each token count that no earlier layer of the same shape has tried."""
    warmed = _WARMED.setdefault(runner, {})
    # A batch beyond twice the longest chunk is split into chunks of sizes that shorter batches have too.
    most = min(max_tokens, 2 * MAX_TOKENS) if _compiles_by_size(runner) else 1
    counts: Sequence[int] = range(most, warmed.get((kind, dtypes), 0), -1)  # downwards, so that memory is reused
    if counts:
        call, limit = prepare(most, *dtypes), None
        for tokens in counts:
            call(tokens)
            if tokens % 16 == 0 and runner.device.type == "cuda":
                limit = _bound_cache(runner.device, limit)
        warmed[kind, dtypes] = most


def _bound_cache(device: torch.device, limit: int | None) -> int:
    """Empty the allocator's cache if it is over `limit`, which the first call sets. Return the limit.

    vLLM forbids the allocator to split large blocks while a model loads, so a smaller trial cannot reuse them.
    """
    reserved = torch.accelerator.memory_reserved(device)
    if limit is not None and reserved > limit:
        torch.accelerator.empty_cache()
    return reserved + _MAX_CACHE_GROWTH if limit is None else limit


def _compiles_by_size(runner: Runner) -> bool:
    return runner.backend.device_type == "cuda"  # which includes ROCm


def _zero_batch(runner: Runner, tokens: int, addend: torch.dtype | None) -> Batch:
    x = torch.zeros(tokens, runner.spec.hidden_size, dtype=runner.spec.dtype, device=runner.device)
    adapters = x.new_full([tokens], -1, dtype=torch.int32) if runner.spec.adapter_rank else None
    return Batch(x, None if addend is None else torch.zeros_like(x, dtype=addend), adapters)


def _layout(weights: Weights) -> Hashable:
    """Return what a compiled kernel may depend on, beyond the spec."""
    return tuple((name, w.dtype, w.stride(), w.data_ptr() % 16) for name, w in weights.items())

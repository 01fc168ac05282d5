"""The experts as a loop with one matmul per active expert. It reads the counts on the host, which is free on a CPU."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from moe_backends.backend import Weights
from moe_backends.base.modes import needs_gradients
from moe_backends.portable.activations import activate
from moe_backends.portable.adapters import lora_delta
from moe_backends.portable.dense_linear import DenseLinear, select_gemv
from moe_backends.portable.quantized_linear import quantized_linear
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec

# Consecutive experts are grouped until they have this many rows, and a group runs its elementwise steps together. That
# makes few torch calls, on data that stays in cache.
_GROUP_ROWS = 64


class _ExpertGroup(NamedTuple):
    """Consecutive experts in the sorted routes, and the number of rows that each has."""

    span: slice
    slots: list[int]
    sizes: list[int]


def per_expert_sum(
    spec: ExpertsSpec,
    weights: Weights,
    x: torch.Tensor,
    routes: LocalRoutes,
    adapters: torch.Tensor | None,
    saved: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the float32 weighted sum of each token's experts, added in a fixed order.

    `saved`, if given, receives the pre-activation of each route, in the order of a stable sort by id.
    """
    is_plain = not (
        spec.weight_on_input or spec.quantization or spec.adapter_rank or needs_gradients(*weights.values())
    )
    if x.shape[0] == 1 and x.is_cpu and is_plain and saved is None:
        (picks,) = routes.ids.tolist()
        if all(0 <= slot < spec.num_local_experts for slot in picks):
            return routes.weights @ _one_token(spec, weights, x, picks)
    ids, order = routes.ids.flatten().sort(stable=True)
    tokens, factors = order // spec.top_k, routes.weights.reshape(-1, 1).index_select(0, order)
    slots, sizes = (values.tolist() for values in ids.unique_consecutive(return_counts=True))
    # With indexing instead of unbind(), autograd would build a gradient of the whole weight for every expert.
    experts = {name: w.unbind() if w.requires_grad and torch.is_grad_enabled() else w for name, w in weights.items()}
    linear = DenseLinear()

    def project(rows: torch.Tensor, name: str, group: _ExpertGroup, factor: torch.Tensor | None) -> torch.Tensor:
        product = multiply(rows, name, group, factor)
        if adapters is None:
            return product
        runs, adapter_ids = (each.split_with_sizes(group.sizes) for each in (rows, adapters[tokens[group.span]]))
        updates = torch.cat(
            [lora_delta(weights, name, *call) for call in zip(group.slots, runs, adapter_ids, strict=True)]
        )
        return product + (updates if factor is None else updates * factor)

    def multiply(rows: torch.Tensor, name: str, group: _ExpertGroup, factor: torch.Tensor | None) -> torch.Tensor:
        if spec.quantization:
            factors = [None] * len(group.slots) if factor is None else factor.split_with_sizes(group.sizes)
            calls = zip(group.slots, rows.split_with_sizes(group.sizes), factors, strict=True)
            return torch.cat([quantized_linear(spec, weights, name, *call) for call in calls])
        matrices, biases = experts[name], experts.get(f"{name}_bias")
        rows = (rows if factor is None else rows * factor).to(x.dtype)
        runs = zip(rows.split_with_sizes(group.sizes), group.slots, strict=True)
        products = [linear(run, matrices[slot], None if biases is None else biases[slot]) for run, slot in runs]
        return (products[0] if len(products) == 1 else torch.cat(products)).float()

    total = x.new_zeros(x.shape, dtype=torch.float32)
    for group in _expert_groups(slots, sizes, spec.num_local_experts):
        token_ids, factor = tokens[group.span], factors[group.span]
        rows = project(x.index_select(0, token_ids), "gate_up", group, factor if spec.weight_on_input else None)
        if saved is not None:
            saved[group.span] = rows
        rows = project(activate(spec.activation, rows, spec.interleaved), "down", group, None)
        rows = rows if spec.weight_on_input else rows * factor
        if x.is_cpu:
            total.index_add_(0, token_ids, rows)
        else:  # on an accelerator index_add_ uses atomics, which are not deterministic
            total.index_put_((token_ids,), rows, accumulate=True)
    if slots[0] < SKIP or slots[-1] >= spec.num_local_experts:
        total.index_fill_(0, tokens[(ids < SKIP) | (ids >= spec.num_local_experts)], math.nan)
    return total


def _one_token(spec: ExpertsSpec, weights: Weights, x: torch.Tensor, slots: Sequence[int]) -> torch.Tensor:
    """Return the outputs of one token's experts, as float32 [K, H]. It skips the sort, a tenth of the decode time."""
    multiply = select_gemv(x.dtype)

    def project(vectors: Sequence[torch.Tensor], name: str) -> torch.Tensor:
        # Each GEMV evicts the caches, so the small steps are faster when done together.
        matrices, biases = [weights[name][slot] for slot in slots], weights.get(f"{name}_bias")
        products = torch.stack(list(map(multiply, matrices, vectors))).float()
        return products if biases is None else products + biases[slots]

    activated = activate(spec.activation, project([x[0]] * len(slots), "gate_up"), spec.interleaved)
    return project(activated.to(x.dtype).unbind(), "down")


def _expert_groups(slots: Sequence[int], sizes: Sequence[int], local_experts: int) -> Iterator[_ExpertGroup]:
    active = [(slot, size) for slot, size in zip(slots, sizes, strict=True) if 0 <= slot < local_experts]
    start = end = sum(size for slot, size in zip(slots, sizes, strict=True) if slot < 0)
    members: list[tuple[int, int]] = []
    for member in active or [(0, 0)]:  # an empty matmul keeps the weights in the autograd graph, with zero gradients
        members.append(member)
        end += member[1]
        if end - start >= _GROUP_ROWS or not active or member == active[-1]:
            yield _ExpertGroup(slice(start, end), *map(list, zip(*members, strict=True)))
            start, members = end, []

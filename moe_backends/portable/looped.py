"""One matrix product per busy expert. It reads the counts on the host, which on a CPU is free."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from moe_backends.backend import Weights
from moe_backends.base.modes import needs_gradients
from moe_backends.portable.activations import activate
from moe_backends.portable.adapters import update
from moe_backends.portable.packed import packed_linear
from moe_backends.portable.products import Products, matrix_vector
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec

# Experts share their elementwise steps until they have this many rows: few calls, and data that stays in cache.
_STRETCH_ROWS = 64


class _Stretch(NamedTuple):
    """Neighbouring experts in the sorted routes, and how many rows each has."""

    span: slice
    slots: list[int]
    sizes: list[int]


def looped_sum(
    spec: ExpertsSpec, weights: Weights, x: torch.Tensor, routes: LocalRoutes, adapters: torch.Tensor | None
) -> torch.Tensor:
    """The float32 sum over each token's experts, in a fixed order."""
    is_plain = not (
        spec.weight_on_input or spec.quantization or spec.adapter_rank or needs_gradients(*weights.values())
    )
    if x.shape[0] == 1 and x.is_cpu and is_plain:
        (picks,) = routes.ids.tolist()
        if all(0 <= slot < spec.num_local_experts for slot in picks):
            return routes.weights @ _one_token(spec, weights, x, picks)
    ids, order = routes.ids.flatten().sort(stable=True)
    tokens, factors = order // spec.top_k, routes.weights.reshape(-1, 1).index_select(0, order)
    slots, sizes = (values.tolist() for values in ids.unique_consecutive(return_counts=True))
    # Indexing would make autograd build a gradient of the whole weight for every expert.
    experts = {name: w.unbind() if w.requires_grad and torch.is_grad_enabled() else w for name, w in weights.items()}
    linear = Products()

    def project(rows: torch.Tensor, name: str, stretch: _Stretch, factor: torch.Tensor | None) -> torch.Tensor:
        product = multiply(rows, name, stretch, factor)
        if adapters is None:
            return product
        runs, owners = (each.split_with_sizes(stretch.sizes) for each in (rows, adapters[tokens[stretch.span]]))
        updates = torch.cat([update(weights, name, *call) for call in zip(stretch.slots, runs, owners, strict=True)])
        return product + (updates if factor is None else updates * factor)

    def multiply(rows: torch.Tensor, name: str, stretch: _Stretch, factor: torch.Tensor | None) -> torch.Tensor:
        if spec.quantization:
            factors = [None] * len(stretch.slots) if factor is None else factor.split_with_sizes(stretch.sizes)
            calls = zip(stretch.slots, rows.split_with_sizes(stretch.sizes), factors, strict=True)
            return torch.cat([packed_linear(spec, weights, name, *call) for call in calls])
        matrices, biases = experts[name], experts.get(f"{name}_bias")
        rows = (rows if factor is None else rows * factor).to(x.dtype)
        runs = zip(rows.split_with_sizes(stretch.sizes), stretch.slots, strict=True)
        products = [linear(run, matrices[slot], None if biases is None else biases[slot]) for run, slot in runs]
        return (products[0] if len(products) == 1 else torch.cat(products)).float()

    total = x.new_zeros(x.shape, dtype=torch.float32)
    for stretch in _stretches(slots, sizes, spec.num_local_experts):
        owners, factor = tokens[stretch.span], factors[stretch.span]
        rows = project(x.index_select(0, owners), "gate_up", stretch, factor if spec.weight_on_input else None)
        rows = project(activate(spec.activation, rows, spec.interleaved), "down", stretch, None)
        rows = rows if spec.weight_on_input else rows * factor
        if x.is_cpu:
            total.index_add_(0, owners, rows)
        else:  # where index_add_ uses atomics
            total.index_put_((owners,), rows, accumulate=True)
    if slots[0] < SKIP or slots[-1] >= spec.num_local_experts:
        total.index_fill_(0, tokens[(ids < SKIP) | (ids >= spec.num_local_experts)], math.nan)
    return total


def _one_token(spec: ExpertsSpec, weights: Weights, x: torch.Tensor, slots: Sequence[int]) -> torch.Tensor:
    """float32 [K, H] from the token's experts. In decoding, sorting would take a tenth of the time."""
    multiply = matrix_vector(x.dtype)

    def project(vectors: Sequence[torch.Tensor], name: str) -> torch.Tensor:
        # Each product empties the caches, so the small steps are quicker done together.
        matrices, biases = [weights[name][slot] for slot in slots], weights.get(f"{name}_bias")
        products = torch.stack(list(map(multiply, matrices, vectors))).float()
        return products if biases is None else products + biases[slots]

    activated = activate(spec.activation, project([x[0]] * len(slots), "gate_up"), spec.interleaved)
    return project(activated.to(x.dtype).unbind(), "down")


def _stretches(slots: Sequence[int], sizes: Sequence[int], local_experts: int) -> Iterator[_Stretch]:
    busy = [(slot, size) for slot, size in zip(slots, sizes, strict=True) if 0 <= slot < local_experts]
    start = end = sum(size for slot, size in zip(slots, sizes, strict=True) if slot < 0)
    members: list[tuple[int, int]] = []
    for member in busy or [(0, 0)]:  # an empty product keeps the weights in the graph, with a gradient of zero
        members.append(member)
        end += member[1]
        if end - start >= _STRETCH_ROWS or not busy or member == busy[-1]:
            yield _Stretch(slice(start, end), *map(list, zip(*members, strict=True)))
            start, members = end, []

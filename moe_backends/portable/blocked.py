"""Batched products over equal blocks of rows. Shapes do not depend on the routing, so nothing waits for a device.

A block holds the mean rows per expert, which at most doubles the arithmetic. Each gets a copy of its weights.
"""

import math

import torch

from moe_backends.backend import Weights
from moe_backends.portable.activations import activate
from moe_backends.portable.adapters import update
from moe_backends.portable.packed import packed_linear
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec

_MAX_GATHERED_BYTES = 2**28


def blocked_sum(
    spec: ExpertsSpec, weights: Weights, x: torch.Tensor, routes: LocalRoutes, adapters: torch.Tensor | None
) -> torch.Tensor:
    """The float32 sum over each token's experts, in the order of its picks."""
    ids, slots = routes.ids.long(), spec.num_local_experts
    live = (ids >= 0) & (ids < slots)
    factors = routes.weights.where(live, 0).masked_fill(~live & (ids != SKIP), math.nan)
    places, sources, owners = _lay_out(ids.where(live, slots).flatten(), slots)

    def multiply(name: str, slot: torch.Tensor, blocks: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
        if spec.quantization:
            return packed_linear(spec, weights, name, slot, blocks, factor)
        matrices, biases = weights[name][slot].mT, weights.get(f"{name}_bias")
        blocks = (blocks if factor is None else blocks * factor).to(x.dtype)
        return blocks @ matrices if biases is None else biases[slot, None].baddbmm(blocks, matrices)

    def project(blocks: torch.Tensor, name: str, factor: torch.Tensor | None) -> torch.Tensor:
        itemsize = 8 if spec.quantization else spec.dtype.itemsize  # unpacking holds an index beside each float
        step = max(1, _MAX_GATHERED_BYTES // (math.prod(spec.matrices[name]) * itemsize))
        spans = [slice(start, start + step) for start in range(0, len(owners), step)]
        parts = [multiply(name, owners[s], blocks[s], None if factor is None else factor[s]) for s in spans]
        if adapters is None:
            return torch.cat(parts).flatten(0, 1)
        ids = adapters[sources // spec.top_k]
        updates = torch.cat([update(weights, name, owners[s], blocks[s], ids[s]) for s in spans])
        return (torch.cat(parts) + (updates if factor is None else updates * factor)).flatten(0, 1)

    on_input = None
    if spec.weight_on_input:
        on_input, factors = factors.flatten()[sources, None], factors.masked_fill(live, 1)
    rows = project(x[sources // spec.top_k], "gate_up", on_input)
    rows = activate(spec.activation, rows.float(), spec.interleaved)
    rows = project(rows.unflatten(0, sources.shape), "down", None)
    return (rows[places.view(ids.shape)].where(live[:, :, None], 0) * factors[:, :, None]).sum(1)


def _lay_out(keys: torch.Tensor, slots: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each route's row, the route in each row [blocks, size], and each block's slot.

    `keys` has each route's slot, or `slots` for none. Rows that pad a block repeat route 0.
    """
    routes, busy = len(keys), min(len(keys), slots + 1)
    size = -(-routes // slots)
    blocks = busy + (routes - busy) // size
    counts = keys.new_zeros(slots + 1).scatter_add_(0, keys, torch.ones_like(keys))
    needed = (counts + size - 1) // size
    block_ends = needed.cumsum(0)
    shift = (block_ends - needed) * size - (counts.cumsum(0) - counts)
    places = keys.argsort(stable=True).argsort() + shift[keys]
    sources = keys.new_zeros(blocks * size).scatter_(0, places, torch.arange(routes, device=keys.device))
    owners = torch.searchsorted(block_ends, torch.arange(blocks, device=keys.device), right=True)
    return places, sources.view(blocks, size), owners.clamp(max=slots - 1)

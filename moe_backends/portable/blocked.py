"""Batched products over equal blocks of rows. Shapes do not depend on the routing, so nothing waits for a device.

A block holds the mean rows per expert, which at most doubles the arithmetic. Each gets a copy of its weights.
"""

import math

import torch

from moe_backends.backend import Weights
from moe_backends.portable.activations import activate
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec

_MAX_GATHERED_BYTES = 2**28


def blocked_sum(spec: ExpertsSpec, weights: Weights, x: torch.Tensor, routes: LocalRoutes) -> torch.Tensor:
    """The float32 sum over each token's experts, in the order of its picks."""
    ids, slots = routes.ids.long(), spec.num_local_experts
    live = (ids >= 0) & (ids < slots)
    factors = routes.weights.where(live, 0).masked_fill(~live & (ids != SKIP), math.nan)
    places, sources, owners = _lay_out(ids.where(live, slots).flatten(), slots)

    def project(blocks: torch.Tensor, name: str) -> torch.Tensor:
        matrices, biases = weights[name], weights.get(f"{name}_bias")
        step = max(1, _MAX_GATHERED_BYTES // matrices[0].nbytes)
        products = [
            part @ matrices[slot].mT if biases is None else biases[slot, None].baddbmm(part, matrices[slot].mT)
            for part, slot in zip(blocks.split(step), owners.split(step), strict=True)
        ]
        return torch.cat(products).flatten(0, 1)

    rows = x[sources // spec.top_k]
    if spec.weight_on_input:
        rows = (rows * factors.flatten()[sources, None]).to(x.dtype)
        factors = factors.masked_fill(live, 1)
    rows = activate(spec.activation, project(rows, "gate_up").float(), spec.interleaved)
    rows = project(rows.to(x.dtype).unflatten(0, sources.shape), "down")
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

"""The experts as batched matmuls over equal blocks of rows. Shapes are static, so there is no host sync.

The block size is the mean number of rows per expert, so padding at most doubles the FLOPs. Each block gets a gathered
copy of its expert's weights.
"""

import math

import torch

from moe_backends.backend import Weights
from moe_backends.portable.activations import activate
from moe_backends.portable.adapters import lora_delta
from moe_backends.portable.quantized_linear import quantized_linear
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec

_MAX_GATHERED_BYTES = 2**28


def batched_sum(
    spec: ExpertsSpec, weights: Weights, x: torch.Tensor, routes: LocalRoutes, adapters: torch.Tensor | None
) -> torch.Tensor:
    """Return the float32 weighted sum of each token's experts, added in the order of its routes."""
    ids, slots = routes.ids.long(), spec.num_local_experts
    is_local = (ids >= 0) & (ids < slots)
    factors = routes.weights.where(is_local, 0).masked_fill(~is_local & (ids != SKIP), math.nan)
    row_of_route, route_of_row, block_slots = _assign_blocks(ids.where(is_local, slots).flatten(), slots)

    def multiply(name: str, slot: torch.Tensor, blocks: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
        if spec.quantization:
            return quantized_linear(spec, weights, name, slot, blocks, factor)
        matrices, biases = weights[name][slot].mT, weights.get(f"{name}_bias")
        blocks = (blocks if factor is None else blocks * factor).to(x.dtype)
        return blocks @ matrices if biases is None else biases[slot, None].baddbmm(blocks, matrices)

    def project(blocks: torch.Tensor, name: str, factor: torch.Tensor | None) -> torch.Tensor:
        itemsize = 8 if spec.quantization else spec.dtype.itemsize  # dequantizing needs an index for each float
        step = max(1, _MAX_GATHERED_BYTES // (math.prod(spec.matrices[name]) * itemsize))
        spans = [slice(start, start + step) for start in range(0, len(block_slots), step)]
        parts = [multiply(name, block_slots[s], blocks[s], None if factor is None else factor[s]) for s in spans]
        if adapters is None:
            return torch.cat(parts).flatten(0, 1)
        ids = adapters[route_of_row // spec.top_k]
        updates = torch.cat([lora_delta(weights, name, block_slots[s], blocks[s], ids[s]) for s in spans])
        return (torch.cat(parts) + (updates if factor is None else updates * factor)).flatten(0, 1)

    on_input = None
    if spec.weight_on_input:
        on_input, factors = factors.flatten()[route_of_row, None], factors.masked_fill(is_local, 1)
    rows = project(x[route_of_row // spec.top_k], "gate_up", on_input)
    rows = activate(spec.activation, rows.float(), spec.interleaved)
    rows = project(rows.unflatten(0, route_of_row.shape), "down", None)
    return (rows[row_of_route.view(ids.shape)].where(is_local[:, :, None], 0) * factors[:, :, None]).sum(1)


def _assign_blocks(keys: torch.Tensor, slots: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sort the routes into blocks. Return each route's row, each row's route as [blocks, size], and each block's slot.

    `keys` has each route's slot, or `slots` for a route that has none. Padding rows repeat route 0.
    """
    routes, max_active = len(keys), min(len(keys), slots + 1)
    size = -(-routes // slots)
    blocks = max_active + (routes - max_active) // size
    counts = keys.new_zeros(slots + 1).scatter_add_(0, keys, torch.ones_like(keys))
    needed = (counts + size - 1) // size
    block_ends = needed.cumsum(0)
    shift = (block_ends - needed) * size - (counts.cumsum(0) - counts)
    row_of_route = keys.argsort(stable=True).argsort() + shift[keys]
    route_of_row = keys.new_zeros(blocks * size).scatter_(0, row_of_route, torch.arange(routes, device=keys.device))
    block_slots = torch.searchsorted(block_ends, torch.arange(blocks, device=keys.device), right=True)
    return row_of_route, route_of_row.view(blocks, size), block_slots.clamp(max=slots - 1)

"""Clipping gradients by a global norm that counts each of the model's values once."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from moe_backends.base.checks import check_positive, check_type
from moe_backends.layer.parts import Parts, layers_in
from moe_backends.layer.spread import Spread, spreads
from moe_backends.parallel import recovery
from moe_backends.parallel.dtensors import gathered, is_dtensor, local
from moe_backends.parallel.group import Group


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> torch.Tensor:
    """Scale the gradients of `model` so that their L2 norm is at most `max_norm`. Return the norm that they had.

    The norm is that of the same model on one rank: it covers all ranks' experts, and counts each once, whatever its
    replicas. Every rank must call this. Parameters may be sharded by FSDP2. There is no host sync.
    """
    check_type("model", model, nn.Module)
    if max_norm != math.inf:
        check_positive("max_norm", max_norm)
    squares: dict[tuple[Any, ...], list[torch.Tensor]] = defaultdict(list)  # by the groups over which they add up
    counted = set()
    for _, layer in layers_in(model):
        recovery.begin_call(layer.parts.ranks.groups, "clip_grad_norm_")
        for spread in spreads(layer.parts).values():
            counted.add(id(spread.tensor))
            if spread.tensor.requires_grad or spread.tensor.grad is not None:
                squares[tuple(group.process_group for group in spread.groups)].append(_square(layer.parts, spread))

    parameters = [each for each in model.parameters() if each.grad is not None]
    by_mesh = defaultdict(list)
    for each in parameters:
        if id(each) not in counted:
            grad: Any = each.grad
            by_mesh[(grad.device_mesh, grad.placements) if is_dtensor(grad) else grad.device].append(grad)
    for grads in by_mesh.values():
        norms = torch.stack([torch.linalg.vector_norm(grad, dtype=_at_least_float32(grad)) for grad in grads])
        squares[()].append(gathered(torch.linalg.vector_norm(norms)).float().square())

    device = next((terms[0].device for terms in squares.values()), None)
    total = torch.zeros((), dtype=torch.float32, device=device)
    for groups, terms in squares.items():
        term = torch.stack([each.to(device) for each in terms]).sum()
        for group in groups:
            term = Group(group).all_reduce(term)
        total += term
    factor = (max_norm / (total.sqrt() + 1e-6)).clamp(max=1)
    for each in parameters if max_norm != math.inf else ():
        grad = each.grad
        local(grad).mul_(factor.to(grad.device))
    return total.sqrt()


def _square(parts: Parts, spread: Spread) -> torch.Tensor:
    """Return this rank's term of the squared norm of one gradient. Only an expert's first slot counts."""
    grad = spread.tensor.grad
    if grad is None:
        return torch.zeros((), dtype=torch.float32, device=parts.device)
    norms = gathered(torch.linalg.vector_norm(grad, dim=tuple(range(1, grad.dim())), dtype=torch.float32))
    norms = norms.to(parts.device)  # FSDP may keep gradients on the CPU
    if spread.has_slots and parts.config.num_redundant_experts:
        norms = norms.where(parts.expert_map.is_first.bool(), 0)
    return norms.square().sum()


def _at_least_float32(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)

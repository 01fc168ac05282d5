"""Converting weights between a backend's own layout and the canonical one."""

from collections.abc import Callable, Mapping, Set

import torch

from moe_backends.backend import BackendError, Batch, CanonicalExperts, Experts, ReadableExperts, Weights
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec

Reader = Callable[[int], Mapping[str, torch.Tensor]]
"""A function from a local slot to its tensors in the canonical layout."""


def as_repacked(experts: Experts) -> ReadableExperts | None:
    """Return `experts` if they have a layout of their own that they can read back."""
    return None if isinstance(experts, CanonicalExperts) or not isinstance(experts, ReadableExperts) else experts


def slots_of(tensors: Weights) -> Reader:
    return lambda slot: {name: tensor[slot] for name, tensor in tensors.items()}


@torch.no_grad()
def write_slots(experts: Experts, spec: ExpertsSpec, weights: Weights, read: Reader) -> Weights:
    """Fill every slot of `weights`, and return them. As in any load, a tensor may come from another device."""
    layouts = spec.tensors
    for slot in range(spec.num_local_experts):
        experts.load(weights, slot, {name: tensor.to(layouts[name].dtype) for name, tensor in read(slot).items()})
    return weights


class PortableOnRepacked:
    """The portable experts on weights in a backend's own layout. Each call makes a canonical copy of them."""

    def __init__(self, experts: ReadableExperts, spec: ExpertsSpec, device: torch.device) -> None:
        self._experts, self._spec, self._portable = experts, spec, PortableExperts(spec, device)

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        return self._portable.run(self._canonical(weights), batch, routes)

    def backward(
        self,
        weights: Weights,
        batch: Batch,
        routes: LocalRoutes,
        grad_y: torch.Tensor,
        wanted: Set[str],
        saved: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """Return the gradients in `wanted`. Those of the weights get the weights' layout by passing through `load`."""
        canonical = self._canonical(weights)
        if unknown := sorted(wanted & weights.keys() - canonical.keys()):
            raise BackendError(f"{unknown[0]} is no canonical tensor, so its backend's backward must give its gradient")
        found = self._portable.backward(canonical, batch, routes, grad_y, wanted, saved)
        if own := {name: found[name] for name in wanted & self._spec.tensors.keys()}:
            zeros = {name: torch.zeros_like(weights[name]) for name in own}
            found |= write_slots(self._experts, self._spec, zeros, slots_of(own))
        return found

    def _canonical(self, weights: Weights) -> Weights:
        slots = [self._experts.read(weights, slot) for slot in range(self._spec.num_local_experts)]
        adapters = {name: tensor for name, tensor in weights.items() if "_lora_" in name}
        return {name: torch.stack([slot[name] for slot in slots]) for name in slots[0]} | adapters

"""A call of the experts as flat tensors, which is the form that autograd and custom operators take."""

from collections.abc import Sequence

import torch

from moe_backends.backend import Batch, Weights


def flatten(weights: Weights, batch: Batch) -> tuple[str, list[torch.Tensor], torch.Tensor, torch.Tensor | None]:
    """Return the tensors' names joined by spaces, the tensors, x and the addend."""
    named = weights if batch.adapters is None else {**weights, "adapters": batch.adapters}
    return " ".join(named), list(named.values()), batch.x, batch.addend


def unflatten(
    names: str, tensors: Sequence[torch.Tensor], x: torch.Tensor, addend: torch.Tensor | None
) -> tuple[Weights, Batch]:
    weights = dict(zip(names.split(), tensors, strict=True))
    return weights, Batch(x, addend, weights.pop("adapters", None))


def input_names(names: str) -> list[str]:
    """Return the names under which a backend gives the gradients of x, the routing weights and the tensors."""
    return ["x", "route_weights", *names.split()]

"""Weights that a layer uses but does not own.

In a transformers model the tensors stay where the model keeps them, under their own names. The layer asks for them on
each call, so it follows an optimizer, a cast or an offload, and there is only one copy of each.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import nn

from moe_backends.backend import Weights


class Lender(Protocol):
    """Gives one part of a layer access to tensors that belong to other modules."""

    def tensors(self) -> Weights:
        """Return the tensors as they are now, under the part's names and in its shapes, with any strides."""

    def write(self, name: str, slot: int | None, value: torch.Tensor) -> None:
        """Copy `value` into one slot of a tensor, or with None into all of it."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the owners' parameters, in the owners' shapes."""

    def converted(self) -> None:
        """Called after `.to()` and the like."""


class Borrowed(NamedTuple):
    """The lender of each part, or None where the layer owns the tensors.

    Attributes:
        interleaved: As in `ExpertsSpec`, for the borrowed routed experts.
    """

    router: Lender | None = None
    experts: Lender | None = None
    shared: Lender | None = None
    interleaved: bool = False

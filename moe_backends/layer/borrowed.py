"""Weights that a layer uses but does not own.

In a transformers model the tensors stay where the model keeps them, under their own names. The layer asks for them on
each call, so it follows an optimizer, a cast or an offload, and there is only one copy of each.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import nn

from moe_backends.backend import Weights


class Lender(Protocol):
    """Gives one part of a layer access to tensors that belong to other modules."""

    def tensors(self) -> Weights:
        """Return the tensors as they are now, under the part's names and in its shapes, with any strides."""

    def tensor(self, name: str) -> torch.Tensor | None:
        """Return one of the router's `tensors`, or None if there is no such tensor."""

    def write(self, name: str, slot: int | None, value: torch.Tensor) -> None:
        """Copy `value` into one slot of a tensor, or with None into all of it."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the owners' parameters, in the owners' shapes."""

    def owners(self) -> list[nn.Module]:
        """Return the modules that have the tensors."""

    def convert(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Apply a conversion of the layer, such as that of `.to()`, to the owners' tensors."""


class Borrowed(NamedTuple):
    """The lender of each part, or None where the layer owns the tensors.

    Attributes:
        interleaved: As in `ExpertsSpec`, for the borrowed routed experts.
    """

    router: Lender | None = None
    experts: Lender | None = None
    shared: Lender | None = None
    interleaved: bool = False


def check_borrowed(
    tensors: Weights, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless borrowed experts still suit the layer. Their owner can change them, and kernels trust them."""
    for name, tensor in tensors.items():
        if tensor.dtype != dtype or tensor.device != device or tensor.shape != shapes[name]:
            raise ValueError(
                f"the model's {name} is now {list(tensor.shape)} in {tensor.dtype} on {tensor.device}, but this layer "
                f"needs {list(shapes[name])} in {dtype} on {device}; call the block instead of its layer"
            )

"""Which of a layer's tensors have no values yet.

The layer keeps a list of their names, so that a call can refuse to run. Each such tensor also carries a mark, which
travels with it into a state dict: every slot starts with NaN, or with 255 in an 8-bit scale.
"""

from collections.abc import Collection, Iterable

import torch

from moe_backends.parallel.dtensors import gathered, local


class Unloaded:
    """The tensors that still have to be loaded, by their keywords in `MoELayer.load_weights`."""

    def __init__(self, expected: Iterable[str]) -> None:
        self.expected = self.names = tuple(expected)

    def add(self, names: Collection[str]) -> None:
        self.names = tuple(name for name in self.expected if name in self.names or name in names)

    def remove(self, names: Collection[str]) -> None:
        self.names = tuple(name for name in self.names if name not in names)

    def require(self, names: Collection[str], alternative: str = "") -> None:
        """Raise unless all of `names` are loaded. `alternative` ends the message with another remedy."""
        if self.names and (missing := [name for name in self.names if name in names]):
            keywords = ", ".join(f"{name}=..." for name in missing)
            raise RuntimeError(f"{', '.join(missing)} not loaded: call layer.load_weights({keywords}){alternative}")


def mark_unloaded(tensor: torch.Tensor) -> None:
    tensor = local(tensor)
    if tensor.is_floating_point() or tensor.dtype == torch.uint8:
        _first_values(tensor).fill_(torch.nan if tensor.is_floating_point() else 255)
    elif tensor.dtype == torch.int16:  # a group index, which must never point outside its scales
        tensor.zero_()


def is_loaded(tensor: torch.Tensor) -> bool:
    """Whether a tensor of floats or of scales has values, rather than the mark."""
    first = gathered(_first_values(tensor))
    return not (tensor.is_meta or (first == 255 if first.dtype == torch.uint8 else first.isnan()).all())


def _first_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 1 else _first_values(tensor[:, 0])

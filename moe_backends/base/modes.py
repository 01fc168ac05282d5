"""What torch's ambient modes mean for a call: autograd, autocast, casts and `torch.compile`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_free_to_read(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the values without waiting for a device or breaking a compiled graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Autocast would narrow what must stay float32."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def constants(*values: Any) -> tuple[Any, ...]:
    """The values, with sizes and floats that the compiler had made dynamic fixed again and guarded."""
    if not torch.compiler.is_compiling():
        return values
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import; only the compiler needs it

    return tuple([guard_scalar(value) if isinstance(value, (int, float)) else value for value in values])


def keeping_dtype(convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A module conversion, less any change of dtype."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move

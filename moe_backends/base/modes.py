"""Adapting a call to torch's modes: autograd, autocast, module casts and `torch.compile`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_transformed() -> bool:
    """Return whether `torch.func`, forward-mode AD, `jit.trace` or `make_fx` is active. They need torch's operators."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    if torch._C._is_tracing():
        return True
    return bool(torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_PROXY_MODE))


def is_free_to_read(tensor: torch.Tensor) -> bool:
    """Return whether Python can read the values without a host sync or a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return a context that disables autocast, which would downcast operations that must stay in float32."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def constants(*values: Any) -> tuple[Any, ...]:
    """Return the values. Under `torch.compile`, symbolic sizes and floats are specialized to guarded constants."""
    if not torch.compiler.is_compiling():
        return values
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import; only the compiler needs it

    return tuple([guard_scalar(value) if isinstance(value, (int, float)) else value for value in values])


def keeping_dtype(convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Wrap a function for `nn.Module._apply` so that it can change a tensor's device but not its dtype."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move


def keeping_on_host(convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Wrap a function for `nn.Module._apply` so that it can change a tensor's dtype but not its device."""
    return lambda tensor: tensor.to(convert(tensor.new_empty(0)).dtype)

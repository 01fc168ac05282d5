"""Seeing through what other libraries wrap around a model's modules, and replacing a module's `forward`."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

_FORWARD = ("forward", "_old_forward", "_hf_hook")  # Accelerate keeps the real forward in `_old_forward`


class Ref:
    """A weak reference to a module that survives `deepcopy` and pickling.

    A module's `forward` refers to our objects. If they referred back, `del model` would not free the model's memory.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self.get: Callable[[], Any] = type(None) if module is None else weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.get(),)


def unwrap(module: Any) -> Any:
    """Return the module inside any wrappers by PEFT."""
    while inner := next((name for name in ("base_layer", "original_module") if name in module._modules), None):
        module = module._modules[inner]
    return module


def submodule(root: nn.Module, path: str) -> Any:
    """Return the module at `path`, which is written as if nothing were wrapped."""
    for name in filter(None, path.split(".")):
        root = unwrap(root._modules[name])
    return root


def stock_copy(module: nn.Module) -> Any:
    """Return a copy of a module tree without wrappers, hooks or replaced forwards. It shares the tree's tensors."""
    module = unwrap(module)
    state = {name: value for name, value in vars(module).items() if name not in _FORWARD}
    state |= {name: OrderedDict() for name, value in state.items() if "hooks" in name and isinstance(value, dict)}
    state["_modules"] = {name: child if child is None else stock_copy(child) for name, child in module._modules.items()}
    copy = object.__new__(type(module))
    vars(copy).update(state)
    return copy


def instance_forward(module: Any) -> Any:
    """Return the `forward` that was set on this instance, not counting Accelerate's, or None if there is none."""
    state = module.__dict__
    if "forward" not in state:
        return None
    forward = state["_old_forward"] if "_old_forward" in state and _only_moves_tensors(module) else state["forward"]
    is_stock = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module
    return None if is_stock else forward


def set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Replace a module's `forward`, inside any wrapper by Accelerate. None puts back the class's own."""
    state = vars(module)
    if "_old_forward" in state:
        state["_old_forward"] = forward or type(module).forward.__get__(module)
    elif forward is None:
        state.pop("forward", None)
    else:
        state["forward"] = forward


def accelerate_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that the Accelerate library has put on this module."""
    hooks = [module.__dict__["_hf_hook"]] if "_hf_hook" in module.__dict__ else []
    while any(hasattr(hook, "hooks") for hook in hooks):
        hooks = [inner for hook in hooks for inner in getattr(hook, "hooks", [hook])]
    return hooks


def _only_moves_tensors(module: Any) -> bool:
    is_accelerates = getattr(module.forward, "func", None) is not None  # it is a `functools.partial`
    return is_accelerates and all(type(hook).__name__ == "AlignDevicesHook" for hook in accelerate_hooks(module))

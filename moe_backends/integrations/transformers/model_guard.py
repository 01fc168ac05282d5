"""Making a change to a whole model all or nothing, as a layer's `Guard` does for one layer."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_backends.base.guard import Guard
from moe_backends.integrations.transformers.accelerated import accelerated_blocks
from moe_backends.integrations.transformers.stock import Ref

_ATTRIBUTE = "_moe_backends_guard"


class ModelGuard:
    """The guard of a transformers model, which its forward hooks enter and leave.

    After Ctrl-C torch runs no forward hook, so that call never leaves. Each call is therefore identified by its Python
    frame, which knows whether it has ended.

    Attributes:
        interrupted: If a change stopped half way and cannot be undone, the message with which calls are refused.
    """

    def __init__(self) -> None:
        self.guard = Guard()
        self.interrupted: str | None = None

    def before_call(self, model: nn.Module, arguments: object) -> None:
        if not torch.compiler.is_compiling() and (call := _current_call()):
            self.guard.leave_ended(_is_running)  # this call would seem nested in one that Ctrl-C ended
            self.guard.enter(call)
        if self.interrupted:
            raise RuntimeError(self.interrupted)

    def after_call(self, model: nn.Module, arguments: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            self.guard.leave(_current_call())


def outermost_models(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def guards_of(module: nn.Module) -> list[ModelGuard]:
    return [vars(each)[_ATTRIBUTE] for each in module.modules() if _ATTRIBUTE in vars(each)]


def add_guard(model: nn.Module, load_state_dict: Callable[..., Any]) -> None:
    """Guard the calls and the conversions of `model`, and replace its `load_state_dict` with the given function."""
    if _ATTRIBUTE not in vars(model):
        guard = vars(model)[_ATTRIBUTE] = ModelGuard()
        for each in _models_in(model):  # users also call `model.model`, for its hidden states
            each.register_forward_pre_hook(guard.before_call, prepend=True)
            each.register_forward_hook(guard.after_call, always_call=True)
        for name, function in (("load_state_dict", load_state_dict), ("_apply", _convert)):
            vars(model)[name] = functools.partial(_change, function, Ref(model))


def remove_guard(model: nn.Module) -> None:
    if guard := vars(model).pop(_ATTRIBUTE, None):
        del vars(model)["load_state_dict"], vars(model)["_apply"]
        for each in _models_in(model):
            for hooks in (each._forward_pre_hooks, each._forward_hooks):
                for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", None) is guard]:
                    del hooks[key]
                    each._forward_hooks_always_called.pop(key, None)


def _models_in(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel)]


@contextlib.contextmanager
def _changing(guards: list[ModelGuard], devices: set[torch.device]) -> Iterator[None]:
    """Hold every guard. Ctrl-C in an `ExitStack` could leave one held until the next garbage collection."""
    if not guards:
        yield
        return
    with guards[0].guard.changing(devices, _is_running), _changing(guards[1:], devices):
        yield


def _current_call() -> FrameType | None:
    """Return the frame in which torch runs the hooks and the forward of this thread's innermost module."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame


def _is_running(call: FrameType) -> bool:
    """Whether a frame of any thread is still executing. If it is not, its local variables are released.

    Looking for it on the other thread's stack is unsafe: Python 3.11 may free a frame while another thread reads it.
    """
    try:
        call.clear()
    except RuntimeError:
        return True
    return False


def changes_of(model: nn.Module) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a function that gives a context in which no other thread is calling `model`."""
    devices = {block.layer.device for _, block in accelerated_blocks(model)}
    return functools.partial(_changing, guards_of(model), devices)


def _change(function: Callable[..., Any], ref: Ref, *arguments: Any, **keywords: Any) -> Any:
    with changes_of(model := ref.get())():
        return function(model, *arguments, **keywords)


def _convert(model: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
    """Follow `.to()` and the like. If a layer refuses the conversion, it does so before any module has changed."""
    for _, block in accelerated_blocks(model) if recurse else ():
        block.layer._plan_conversion(fn)
    return type(model)._apply(model, fn, recurse)

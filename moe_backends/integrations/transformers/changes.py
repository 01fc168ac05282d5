"""Noticing that a user has changed, wrapped or hooked a module, so that our code can no longer stand in for it.

The checks run on every call. `torch.compile` traces them, and so compiles again after such a change.
"""

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from moe_backends.integrations.transformers.stock import Ref, instance_forward, unwrap

_IRRELEVANT = ("training", "forward", "__init__", "extra_repr", "reset_parameters")


class Snapshot:
    """A module tree as it is now, without any wrappers, and less the children named in `without`."""

    def __init__(self, module: nn.Module, without: Collection[str] = ()) -> None:
        self.module, self._kind = Ref(module), type(module)
        public = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in _IRRELEVANT}
        plain = (bool, int, float, str, type(None))
        self._values = [(name, v) for name, v in public.items() if isinstance(v, plain) or inspect.isroutine(v)]
        self._forward = self._kind.forward
        self._methods = [
            (name, method)
            for name, method in inspect.getmembers_static(self._kind, inspect.isfunction)
            if not hasattr(nn.Module, name) and name not in _IRRELEVANT
        ]
        children = {name: child for name, child in module._modules.items() if name not in without and child is not None}
        self._children = [(name, Snapshot(unwrap(child))) for name, child in children.items()]

    def is_untouched(self, module: Any, forward: Any = None) -> bool:
        """Whether calling `module` would only compute what it did. `forward` is our own replacement, if it has one."""
        if module is not self.module.get() or type(module) is not self._kind:
            return False
        if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return False
        if module._forward_hooks and not all(map(is_recorder, module._forward_hooks.values())):
            return False
        if "forward" in module.__dict__ and getattr(own := instance_forward(module), "__func__", own) is not forward:
            return False
        return self.has_same_inside(module)

    def has_same_inside(self, module: Any) -> bool:
        """Whether its attributes, methods and children are unchanged. Hooks on `module` itself do not count."""
        if self._kind.forward is not self._forward:
            return False
        for name, value in self._values:
            if getattr(module, name, self) != value:
                return False
        for name, method in self._methods:
            if name in module.__dict__ or getattr(self._kind, name) is not method:
                return False
        for name, child in self._children:  # noqa: SIM110  (a loop is faster than `all`)
            if not child.is_untouched(module._modules.get(name)):
                return False
        return True


def is_recorder(hook: Any) -> bool:
    """Whether transformers installed this hook, to collect an output such as `router_logits`."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"

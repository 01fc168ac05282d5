"""Noticing that a user has changed, wrapped or hooked a module, so that our code can no longer replace it.

A `Snapshot` says whether a module is still as `accelerate` found it. `torch.compile` traces its checks, and so compiles
again after a change. In eager mode those checks would cost several percent of a decode step, so they are repeated only
when a `Fingerprint`, which is much faster to compare, no longer matches.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from moe_backends.integrations.transformers.stock import Ref, instance_forward, unwrap

_IRRELEVANT = ("training", "forward", "__init__", "extra_repr", "reset_parameters")
_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Snapshot:
    """A record of a module tree as it is now. It leaves out PEFT's wrappers and the children named in `without`."""

    def __init__(self, module: nn.Module, without: Collection[str] = ()) -> None:
        self.module, self._kind = Ref(module), type(module)
        public = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in _IRRELEVANT}
        self._values = [(name, v) for name, v in public.items() if isinstance(v, _PLAIN) or inspect.isroutine(v)]
        self._absent = [name for name, parameter in module._parameters.items() if parameter is None]  # such as a bias
        self._forward = self._kind.forward
        self._methods = [
            (name, method)
            for name, method in inspect.getmembers_static(self._kind, inspect.isfunction)
            if not hasattr(nn.Module, name) and name not in _IRRELEVANT
        ]
        children = {name: child for name, child in module._modules.items() if name not in without and child is not None}
        self._children = [(name, Snapshot(unwrap(child))) for name, child in children.items()]

    def lookups(self) -> Iterator[tuple[Any, str]]:
        """Yield each object and attribute name that the checks read, apart from the modules' own dictionaries."""
        yield from ((self._kind, name) for name in ("forward", *dict(self._methods)))
        for _, child in self._children:
            yield from child.lookups()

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
        kind = type(module)
        if module is None or kind.forward is not self._forward:
            return False
        for name in self._absent:
            if getattr(module, name, None) is not None:
                return False
        for name, value in self._values:
            if getattr(module, name, self) != value:
                return False
        for name, method in self._methods:
            if name in module.__dict__ or getattr(kind, name, None) is not method:
                return False
        for name, child in self._children:  # noqa: SIM110  (a loop is faster than `all`)
            if not child.is_untouched(module._modules.get(name)):
                return False
        return True


class Fingerprint:
    """Everything that the checks read in a module tree, as flat lists that are fast to compare.

    The tree's root keeps it, so a reference to the root would be a cycle. Copying or pickling it gives None, because a
    copied tree has other addresses.

    Args:
        opaque: Modules in the tree of which only the tensors' addresses matter.
        lookups: More objects and attribute names to watch.
    """

    def __init__(self, root: nn.Module, opaque: Collection[nn.Module], lookups: Iterable[tuple[Any, str]]) -> None:
        modules = [module for module in root.modules() if module is not root and module not in opaque]
        self._kind, self._size = type(root), len(vars(root))
        self._root_items = {key: vars(root)[key] for key in _watched(root)}.items()

        # A dictionary's comparison with its own copy is one call, and skips the values that are the same object.
        hooks = [vars(module)[name] for module in modules for name in _HOOKS]
        self._dicts = [*map(vars, modules), *(module._modules for module in (root, *modules)), *filter(None, hooks)]
        self._copies = [dict(each) for each in self._dicts]
        self._empty = [each for each in (*hooks, *(module._parameters for module in (root, *modules))) if not each]
        self._lookups = [(owner, name, getattr(owner, name)) for owner, name in dict.fromkeys(lookups)]
        self._classes = [(module, type(module)) for module in modules]

        self._addresses, self._layouts, self._absent = [], [], []
        for module in root.modules():
            for members in (module._parameters, module._buffers):
                for key, tensor in members.items():
                    if module in opaque:
                        self._addresses += [] if tensor is None else [(members, key, tensor.data_ptr())]
                    elif tensor is None:  # such as a bias
                        self._absent.append((members, key))
                    else:
                        self._layouts.append((members, key, tensor.data_ptr(), tensor.shape, tensor.stride()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def matches(self, root: nn.Module) -> bool:
        state = root.__dict__
        try:
            if type(root) is not self._kind or len(state) != self._size:
                return False
            if self._dicts != self._copies or any(self._empty):
                return False
            for members, key in self._absent:
                if members[key] is not None:
                    return False
            for owner, name, value in self._lookups:
                if getattr(owner, name) is not value:
                    return False
            for module, kind in self._classes:
                if type(module) is not kind:
                    return False
            for members, key, address in self._addresses:
                if members[key].data_ptr() != address:  # type: ignore[union-attr]
                    return False
            for members, key, address, shape, strides in self._layouts:
                tensor: Any = members[key]
                if tensor.data_ptr() != address or tensor.shape != shape or tensor.stride() != strides:
                    return False
            return self._root_items <= state.items()
        except (AttributeError, KeyError, RuntimeError):  # a value is gone, or is now a tensor that cannot be compared
            return False


def _watched(module: nn.Module) -> list[str]:
    state = vars(module)
    public = [key for key, value in state.items() if key[0] != "_" and (isinstance(value, _PLAIN) or callable(value))]
    return [*public, *state.keys() & {"_hf_hook", "_old_forward"}]


def is_recorder(hook: Any) -> bool:
    """Whether transformers installed this hook, to collect an output such as `router_logits`."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"

"""Noticing that a user has changed, wrapped or hooked a module, so that our code can no longer stand in for it.

A `Snapshot` says whether a module is still as `accelerate` found it. `torch.compile` traces its checks, and so compiles
again after a change. They would cost several percent of an eager decode step, so a `Fingerprint` remembers that they
passed.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from moe_backends.integrations.transformers.stock import Ref, instance_forward, unwrap

_IRRELEVANT = ("training", "forward", "__init__", "extra_repr", "reset_parameters")
_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Snapshot:
    """A module tree as it is now, without any wrappers, and less the children named in `without`."""

    def __init__(self, module: nn.Module, without: Collection[str] = ()) -> None:
        self.module, self._kind = Ref(module), type(module)
        public = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in _IRRELEVANT}
        self._values = [(name, v) for name, v in public.items() if isinstance(v, _PLAIN) or inspect.isroutine(v)]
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


class Fingerprint:
    """Everything that the checks read in a module tree, flattened so that comparing it takes a few loops in C.

    The tree's root keeps it, so it must not refer to the root. A copy of it matches nothing.

    Args:
        opaque: Modules in the tree of which only the tensors' addresses matter.
        lookups: More objects and attribute names to watch.
    """

    def __init__(self, root: nn.Module, opaque: Collection[nn.Module], lookups: Iterable[tuple[Any, str]]) -> None:
        modules = [module for module in root.modules() if module is not root and module not in opaque]
        self._size, self._root_keys = len(vars(root)), _watched_attributes(root, ())
        self._root_values = list(map(vars(root).get, self._root_keys))

        items = [(vars(module), key) for module in modules for key in _watched_attributes(module, _HOOKS)]
        items += [(module._modules, key) for module in (root, *modules) for key in module._modules]
        self._dicts, self._keys = _unzip(items)
        self._values = [dict(holder[key]) if key in _HOOKS else holder[key] for holder, key in items]
        self._objects, self._names = _unzip([*((module, "__class__") for module in modules), *lookups])
        self._attributes = list(map(getattr, self._objects, self._names))

        members = [own for module in root.modules() for own in (module._parameters, module._buffers)]
        self._members, self._member_keys = _unzip(
            [(own, key) for own in members for key in own if own[key] is not None]
        )
        tensors = list(map(dict.get, self._members, self._member_keys))
        self._layouts = _layouts(tensors)
        self._sized = [*map(vars, modules), *(module._parameters for module in (root, *modules))]
        self._sizes = list(map(len, self._sized))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def matches(self, root: nn.Module) -> bool:
        state = root.__dict__
        try:
            return (
                len(state) == self._size
                and list(map(state.get, self._root_keys)) == self._root_values
                and list(map(len, self._sized)) == self._sizes
                and list(map(dict.get, self._dicts, self._keys)) == self._values
                and list(map(getattr, self._objects, self._names)) == self._attributes
                and _layouts(list(map(dict.get, self._members, self._member_keys))) == self._layouts
            )
        except (
            AttributeError,
            RuntimeError,
            TypeError,
        ):  # a value is gone, or is now of a kind that cannot be compared
            return False


def _watched_attributes(module: nn.Module, private: Collection[str]) -> list[str]:
    state = vars(module)
    public = [key for key, value in state.items() if key[0] != "_" and (isinstance(value, _PLAIN) or callable(value))]
    return [*public, *private, *state.keys() & {"_hf_hook", "_old_forward"}]


def _layouts(tensors: list[Any]) -> tuple[list[Any], ...]:
    return (
        list(map(torch.Tensor.data_ptr, tensors)),
        list(map(torch.Tensor.size, tensors)),
        list(map(torch.Tensor.stride, tensors)),
    )


def _unzip(pairs: list[tuple[Any, str]]) -> tuple[list[Any], list[str]]:
    return [first for first, _ in pairs], [second for _, second in pairs]


def is_recorder(hook: Any) -> bool:
    """Whether transformers installed this hook, to collect an output such as `router_logits`."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"

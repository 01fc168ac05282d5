"""Noticing that a user has changed, wrapped or hooked a module, so that our code can no longer replace it.

A `Snapshot` says whether a module is still as `accelerate` found it. `torch.compile` traces its checks, and so compiles
again after a change. In eager mode those checks would cost several percent of a decode step, so they are repeated only
when a `Fingerprint`, which is much faster to compare, no longer matches.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from moe_backends.integrations.transformers.constant import Constant
from moe_backends.integrations.transformers.stock import Ref, instance_forward, unwrap

_IRRELEVANT = ("training", "forward", "__init__", "extra_repr", "reset_parameters")
_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_Record = tuple[Any, ...]
"""A module's class and `forward`, and by name its absent parameters, values, functions, methods and children."""


class Recorded(NamedTuple):
    """One module of a `Snapshot`. `functions` are attributes of the instance, and `methods` of its class."""

    path: tuple[str, ...]
    kind: type
    absent: tuple[str, ...]
    values: tuple[tuple[str, Any], ...]
    functions: dict[str, Any]
    methods: dict[str, Any]


class Snapshot:
    """A record of a module tree as it is now. It leaves out PEFT's wrappers and the children named in `without`."""

    def __init__(self, module: nn.Module, without: Collection[str] = ()) -> None:
        self.module = Ref(module)
        self._objects: list[Any] = []  # what is not plain data; the records have indices into this list
        self._lookups: list[tuple[Any, str]] = []
        self._root = Constant(self._record(module, without))

    def _record(self, module: nn.Module, without: Collection[str] = ()) -> _Record:
        kind = type(module)
        public = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in _IRRELEVANT}
        members = dict(inspect.getmembers_static(kind, inspect.isfunction))
        methods = [name for name in members if not hasattr(nn.Module, name) and name not in _IRRELEVANT]
        children = {
            name: unwrap(child) for name, child in module._modules.items() if name not in without and child is not None
        }
        self._lookups += [(kind, name) for name in ("forward", *methods)]
        return (
            self._keep(kind),
            self._keep(kind.forward),
            tuple(name for name, parameter in module._parameters.items() if parameter is None),  # such as a bias
            tuple((name, value) for name, value in public.items() if isinstance(value, _PLAIN)),
            tuple((name, self._keep(value)) for name, value in public.items() if inspect.isroutine(value)),
            tuple((name, self._keep(members[name])) for name in methods),
            tuple((name, self._keep(Ref(child)), self._record(child)) for name, child in children.items()),
        )

    def _keep(self, value: Any) -> int:
        self._objects.append(value)
        return len(self._objects) - 1

    def lookups(self) -> list[tuple[Any, str]]:
        """Return each object and attribute name that the checks read, apart from the modules' own dictionaries."""
        return self._lookups

    def modules(self, path: tuple[str, ...]) -> list["Recorded"]:
        """Return the record of each module in the tree, whose root is at `path` in a block."""

        def walk(path: tuple[str, ...], record: _Record) -> Iterator[Recorded]:
            kind, forward, absent, values, functions, methods, children = record
            on_instance, on_class = (
                {name: self._objects[index] for name, index in each}
                for each in (functions, (("forward", forward), *methods))
            )
            yield Recorded(path, self._objects[kind], absent, values, on_instance, on_class)
            for name, _, inside in children:
                yield from walk((*path, name), inside)

        return list(walk(path, self._root.get()))

    def is_untouched(self, module: Any, forward: Any = None) -> bool:
        """Whether calling `module` would only compute what it did. `forward` is our own replacement, if it has one."""
        return module is self.module.get() and _is_untouched(module, self._root.get(), self._objects, forward)

    def has_same_inside(self, module: Any) -> bool:
        """Whether its attributes, methods and children are unchanged. Hooks on `module` itself do not count."""
        return module is not None and _has_same_inside(module, self._root.get(), self._objects)


def _is_untouched(module: Any, record: _Record, objects: list[Any], forward: Any = None) -> bool:
    if type(module) is not objects[record[0]]:
        return False
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    if module._forward_hooks and not all(map(is_recorder, module._forward_hooks.values())):
        return False
    is_replaced = is_overridden(module, "forward")
    if is_replaced and getattr(own := instance_forward(module), "__func__", own) is not forward:
        return False
    return _has_same_inside(module, record, objects)


def _has_same_inside(module: Any, record: _Record, objects: list[Any]) -> bool:
    _, forward, absent, values, functions, methods, children = record
    if type(module).forward is not objects[forward]:
        return False
    for name in absent:
        if getattr(module, name, None) is not None:
            return False
    for name, value in values:
        if getattr(module, name, ...) != value:
            return False
    for name, index in functions:
        if getattr(module, name, None) != objects[index]:
            return False
    for name, index in methods:
        if is_overridden(module, name) or getattr(type(module), name, None) is not objects[index]:
            return False
    for name, index, inside in children:
        child = module._modules.get(name)
        if child is not objects[index].get() or not _is_untouched(child, inside, objects):
            return False
    return True


def is_overridden(module: Any, name: str) -> bool:
    """Whether the instance has its own method. Without the lookup, `torch.compile` would put no guard on that."""
    return getattr(module, name, None) is None or name in module.__dict__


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

"""Measuring the memory that a piece of code takes from torch, on any device, without touching the allocator's stats."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_GRANULE = 512  # torch's device allocators round each request up to this


class PeakMemory(TorchDispatchMode):
    """While it is active, `peak` follows the most bytes that newly allocated tensors on `device` held at once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.peak, self._device = 0, device
        self._live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **(kwargs or {})), self._storages((args, kwargs))
        for storage in self._storages(result) - given:  # a view or an in-place result has an argument's storage
            self._live[storage] = -(-storage.nbytes() // _GRANULE) * _GRANULE
        self.peak = max(self.peak, sum(self._live.values()))
        return result

    def _storages(self, values: Any) -> set[torch.UntypedStorage]:
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        return {tensor.untyped_storage() for tensor in tensors if tensor.device == self._device}

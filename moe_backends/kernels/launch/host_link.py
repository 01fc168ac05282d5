"""Pinned memory and host callbacks, through the GPU runtime that torch has loaded. This module needs no Triton."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch

from moe_backends.backend import BackendError, HostCall

_PORTABLE_AND_MAPPED = 3  # the flags that pin memory for every device, and let kernels address it
_RELAXED = 2  # the capture mode that allows any call


class _Pages(mmap.mmap):
    """Memory that is unpinned before it is unmapped."""

    unpin: Callable[[], object] = int

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.unpin()


class RuntimeLink:
    """Implements `backend.HostLink`. CUDA and HIP have the same functions, each under its own `prefix`."""

    def __init__(self, prefix: str, device: torch.device) -> None:
        self._prefix, self._device = prefix, device
        self._library = ctypes.CDLL(torch._C.__file__)  # a lookup also searches the libraries that it depends on

    def pinned(self, size: int) -> torch.Tensor:
        """torch's own allocator would round the size up to a power of two, and never give the memory back."""
        pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        tensor = torch.frombuffer(pages, dtype=torch.uint8)
        address = ctypes.c_void_p(tensor.data_ptr())
        with self._relaxed():
            if status := self._call("HostRegister", address, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED):
                self._call("GetLastError")  # or torch would report it after its next launch
                raise MemoryError(f"{size / 2**20:.0f} MiB of host memory cannot be pinned (error {status})")
        pages.unpin = lambda: self._unpin(address)
        return tensor

    def mapped(self, pinned: torch.Tensor) -> torch.Tensor:
        address = ctypes.c_void_p()
        with self._relaxed():
            if status := self._call(
                "HostGetDevicePointer", ctypes.byref(address), ctypes.c_void_p(pinned.data_ptr()), 0
            ):
                raise BackendError(f"{self._prefix}HostGetDevicePointer failed with error {status}")
            array = {"shape": (len(pinned),), "typestr": "|u1", "data": (address.value, False), "version": 2}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array, pinned=pinned))

    def is_capturing(self) -> bool:
        if torch.cuda.current_device() == self._device.index:
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()

    def enqueue(self, call: HostCall) -> None:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        if status := self._call("LaunchHostFunc", *map(ctypes.c_void_p, (stream, call.function, call.argument))):
            raise BackendError(f"{self._prefix}LaunchHostFunc failed with error {status}")

    def synchronize(self) -> None:
        if not self.is_capturing():
            torch.cuda.synchronize(self._device)

    def _unpin(self, address: ctypes.c_void_p) -> None:
        with self._relaxed():
            self._call("HostUnregister", address)

    @contextlib.contextmanager
    def _relaxed(self) -> Iterator[None]:
        mode = ctypes.c_int(_RELAXED)
        self._call("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            with torch.cuda.device(self._device):
                yield
        finally:
            self._call("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    def _call(self, name: str, *arguments: object) -> int:
        return int(getattr(self._library, self._prefix + name)(*arguments))

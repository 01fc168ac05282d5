"""Launching a kernel with little work on the host."""

from typing import Any

import torch

from moe_backends.kernels.platform import Platform


class Launcher:
    """A kernel on one device with its compile-time arguments bound. The platform's fence is passed last.

    `kernel[grid](...)` spends tens of microseconds finding the compiled code again on each call. Here sizes and
    strides are compile-time arguments, and kernels mark their integers `do_not_specialize`, so the only things
    left that select the code are each tensor's dtype and whether it starts on 16 bytes.
    """

    def __init__(self, kernel: Any, platform: Platform, *constants: object, **options: int) -> None:
        self._kernel = kernel
        self._constants = (*constants, platform.fence)
        self._options = {**platform.options, **options}
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, *arguments: object) -> None:
        variant = tuple(
            [(a.dtype, a.data_ptr() % 16 == 0) if isinstance(a, torch.Tensor) else a is None for a in arguments]
        )
        compiled = self._compiled.get(variant)
        if compiled is None:  # always so in Triton's interpreter, which compiles nothing
            self._compiled[variant] = self._kernel[(programs,)](*arguments, *self._constants, **self._options)
        else:
            compiled[programs, 1, 1](*arguments, *self._constants)


def ceil_div(total: int, step: int) -> int:
    """As `triton.cdiv`, which takes microseconds on the host."""
    return -(-total // step)


def padded(size: int) -> int:
    """The next power of two, as block shapes must be."""
    return 1 << (size - 1).bit_length()

"""Launching a kernel with little work on the host."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from moe_backends.kernels.launch.platform import Platform


class Launcher:
    """A kernel on one device with its compile-time arguments bound. The platform's fence is passed last.

    `kernel[grid](...)` spends tens of microseconds finding the compiled code again on each call. Here sizes and
    strides are compile-time arguments, and kernels mark their integers `do_not_specialize`, so the only things
    left that select the code are each tensor's dtype and whether it starts on 16 bytes, and on some platforms
    whether it is small.
    """

    def __init__(self, kernel: Any, platform: Platform, *constants: object, **options: int) -> None:
        self._kernel = kernel
        self._constants = (*constants, platform.fence)
        self._options = {**platform.options, **options}
        self._has_short_offsets = platform.has_short_offsets
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, *arguments: object) -> None:
        values: list[object] = []
        variant: list[object] = []
        for argument in arguments:
            if argument is not None and isinstance(argument, torch.Tensor):
                # Given a tensor, Triton would ask the driver about it. One off the device still gets that check.
                values.append(address := argument.data_ptr())
                variant.append((argument.dtype, argument.is_cuda, address % 16 == 0))
            else:
                values.append(argument)
                variant.append(argument is None)
        if self._has_short_offsets:
            variant += [a.untyped_storage().nbytes() < 2**31 for a in arguments if isinstance(a, torch.Tensor)]
        compiled = self._compiled.get(key := tuple(variant))
        if compiled is None or _is_profiled():  # always so in Triton's interpreter, which compiles nothing
            kernel = self._kernel[(programs,)](*arguments, *self._constants, **self._options)
            self._compiled[key] = kernel and _bind(kernel, self._constants)
        else:
            compiled(programs, values)


def _bind(kernel: Any, constants: tuple[object, ...]) -> Callable[[int, list[object]], None]:
    """A launch on the current device's current stream, as Triton makes it less the hooks for its profilers."""
    driver, run = triton.runtime.driver.active, kernel.run
    device, current_stream = driver.get_current_device(), driver.get_current_stream
    fixed = kernel.function, kernel.packed_metadata, None, None, None
    return lambda programs, arguments: run(programs, 1, 1, current_stream(device), *fixed, *arguments, *constants)


def _is_profiled() -> bool:
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def ceil_div(total: int, step: int) -> int:
    """As `triton.cdiv`, which takes microseconds on the host."""
    return -(-total // step)


def padded(size: int) -> int:
    """The next power of two, as block shapes must be."""
    return 1 << (size - 1).bit_length()

"""Launching a Triton kernel with low host overhead."""

from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

from moe_backends.kernels.launch.platform import Platform


class Launcher:
    """A kernel on one device with its compile-time arguments bound. The platform's `pdl_wait` is passed last.

    `kernel[grid](...)` spends tens of microseconds on every call looking up the compiled code. Here sizes and strides
    are compile-time arguments, and kernels mark their integers `do_not_specialize`. The cache key is therefore only
    each tensor's dtype, its 16-byte alignment and, on some platforms, whether its storage is under 2 GiB.
    """

    def __init__(self, kernel: Any, platform: Platform, *constants: object, **options: int) -> None:
        self._kernel = kernel
        self._constants = (*constants, platform.pdl_wait)
        self._options = {**platform.options, **options}
        self._has_32bit_offsets = platform.has_32bit_offsets
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, *arguments: object) -> None:
        values: list[object] = []
        variant: list[object] = []
        for argument in arguments:
            if argument is None:
                values.append(None)
                variant.append(None)
            elif isinstance(argument, Tensor):
                # Passing the address saves Triton a driver query. A CPU tensor has its own key, so Triton checks it.
                values.append(address := argument.data_ptr())
                is_usual = argument.is_cuda and not address & 15
                variant.append(argument.dtype if is_usual else (argument.dtype, argument.is_cuda, not address & 15))
            else:
                values.append(argument)
                variant.append(True)
        if self._has_32bit_offsets:
            variant += [a.untyped_storage().nbytes() < 2**31 for a in arguments if isinstance(a, Tensor)]
        compiled = self._compiled.get(key := tuple(variant))
        if compiled is None or _is_profiled():  # Triton's interpreter compiles nothing, so it always takes this branch
            kernel = self._kernel[(programs,)](*arguments, *self._constants, **self._options)
            self._compiled[key] = kernel and _bind(kernel, self._constants)
        else:
            compiled(programs, values)


def _bind(kernel: Any, constants: tuple[object, ...]) -> Callable[[int, list[object]], None]:
    """Return a function that launches on this device's current stream as Triton does, but without profiler hooks."""
    driver, run = triton.runtime.driver.active, kernel.run
    device, current_stream = driver.get_current_device(), driver.get_current_stream
    fixed = kernel.function, kernel.packed_metadata, None, None, None
    return lambda programs, arguments: run(programs, 1, 1, current_stream(device), *fixed, *arguments, *constants)


def _is_profiled() -> bool:
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def ceil_div(total: int, step: int) -> int:
    """Return `triton.cdiv(total, step)` without its microseconds of host overhead."""
    return -(-total // step)


def next_power_of_2(size: int) -> int:
    """Return the smallest power of two that is at least `size`, as Triton's block shapes must be."""
    return 1 << (size - 1).bit_length()

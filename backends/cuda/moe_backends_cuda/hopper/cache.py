"""Compiled kernels, from the on-disk cache if it has them."""

from moe_backends.base.kernel_cache import cached_binary
from moe_backends_cuda.hopper.toolchain import Toolchain


def cubin(toolchain: Toolchain, header: str) -> bytes:
    """Return the cubin for this `plan.h`."""
    return cached_binary(toolchain.key(header), lambda: toolchain.compile(header))

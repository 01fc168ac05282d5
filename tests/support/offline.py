"""The CUDA backend compiling for a card that is not there.

A stand-in driver names the target, and each launch only compiles. Tensors live on the meta device, so real
model shapes cost no memory, and Triton specialises each kernel just as it would for a real call.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from moe_backends.backend import Capabilities
from moe_backends.kernels.launch import Launcher
from moe_backends_cuda.backend import FEATURES, CudaBackend
from moe_backends_cuda.platform import CudaPlatform


class OfflineBackend(CudaBackend):
    name = "offline"
    device_type = "meta"

    def __init__(self, card):
        self.card = card

    def probe(self, device):
        return Capabilities(FEATURES, "compiles only")

    def platform(self, device):
        return CudaPlatform(self.card)


@contextlib.contextmanager
def compiling_for(card):
    """Yields a list that receives the compiled kernel of every launch."""
    architecture, compiled = 10 * card.capability[0] + card.capability[1], []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,  # Triton keeps one cache per device
        get_current_stream=lambda device: 0,
    )

    def compile_only(self, programs, *arguments):
        compiled.append(self._kernel.warmup(*arguments, *self._constants, grid=(programs,), **self._options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(Launcher, "__call__", compile_only),
    ):
        yield compiled

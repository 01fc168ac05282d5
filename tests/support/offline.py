"""Compiling the Triton backends for a GPU that is not present.

A mock driver names the target, and each launch only compiles. Tensors are on the meta device, so real model shapes cost
no memory, and Triton specializes each kernel just as it would for a real call.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton

import moe_backends as mb
from moe_backends.backend import Capabilities
from moe_backends.kernels.backend import FEATURES, TritonBackend
from moe_backends.kernels.launch.launcher import Launcher

SAME_IN_TRAINING = "_split_weight", "_logits_gemm", "_logits_gemv", "_route", "_act_quant", "_combine"


class OfflineBackend(TritonBackend):
    name = "offline"
    device_type = "meta"

    def __init__(self, platform):
        self.platform = lambda device: platform

    def probe(self, device):
        return Capabilities(FEATURES, "compiles only")


@contextlib.contextmanager
def compiling_for(target, skipped=()):
    """Yield a list that receives the compiled kernel of every launch, except for the kernels named in `skipped`."""
    compiled = []
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,  # Triton keeps one cache per device
        get_current_stream=lambda device: 0,
    )

    def compile_only(self, programs, *arguments):
        if self._kernel.__name__ not in skipped:
            compiled.append(self._kernel.warmup(*arguments, *self._constants, grid=(programs,), **self._options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(Launcher, "__call__", compile_only),
    ):
        yield compiled


def compile_cases(platform, target, cases, trains=False):
    """Yield each compiled kernel and a dict describing it. A case is (config, token counts[, adapter rank])."""
    backend = OfflineBackend(platform)
    for config, counts, *adapter_rank in cases:
        layer = mb.MoELayer(config, "meta", backend)
        layer.unloaded.remove(layer.unloaded.names)
        for rank in adapter_rank:
            layer.reserve_adapters(rank)
        layer.requires_grad_(trains)
        for factor in layer.adapters.movable().values() if adapter_rank else ():
            factor.requires_grad_(trains)
        for tokens in counts:
            ids = torch.empty(tokens, dtype=torch.int32, device="meta") if adapter_rank else None
            with compiling_for(target, SAME_IN_TRAINING if trains else ()) as kernels:
                x = torch.empty(tokens, config.hidden_size, dtype=config.dtype, device="meta", requires_grad=trains)
                y = layer(x, adapter_ids=ids)
                if trains:
                    y.backward(torch.empty_like(y))
            quantization = config.quantizations[0]
            facts = {"hidden": config.hidden_size, "dtype": str(config.dtype), "tokens": tokens}
            facts["adapters"] = bool(adapter_rank)
            for kernel in kernels:
                yield kernel, {"kernel": kernel.name, "format": quantization and quantization.name, **facts}

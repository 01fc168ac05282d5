"""Compiling the Triton backends for a GPU that is not present.

A mock driver names the target, and each launch only compiles. Tensors are on the meta device, so real model shapes cost
no memory, and Triton specializes each kernel just as it would for a real call.
"""

import functools
from types import SimpleNamespace
from unittest import mock

import torch
import triton

import moe_backends as mb
from moe_backends.backend import Capabilities
from moe_backends.kernels.backend import FEATURES, TritonBackend
from moe_backends.kernels.launch.launcher import Launcher

TILED = "_grouped_gemm", "_gate_up", "_down"
_LOGITS = "_round_weight", "_logits_gemm", "_sum_splits", "_logits_gemv"
SAME_IN_TRAINING = *_LOGITS, "_route", "_combine", "_act_quant", "_route_quant"


class OfflineBackend(TritonBackend):
    name = "offline"
    device_type = "meta"

    def __init__(self, platform):
        self.platform = lambda device: platform

    def probe(self, device):
        return Capabilities(FEATURES, "compiles only")


class Share:
    """One target's share of a list of cases, since compiling each case for each target takes too long.

    A target compiles the first launch of each `kind` other than None. The cases are also dealt out to `targets` in
    turn, and a target compiles the kernels of its own cases that are in `dealt`, or all of them if that is None.
    """

    def __init__(self, target, targets, kind, dealt=()):
        self._turn, self._turns, self._kind, self._dealt = targets.index(target), len(targets), kind, dealt
        self._seen = {None}

    def __call__(self, number, facts):
        is_first = (kind := self._kind(facts)) not in self._seen
        self._seen.add(kind)
        is_dealt = self._dealt is None or facts["kernel"] in self._dealt
        return is_first or (is_dealt and number % self._turns == self._turn)


def kind_of(facts, formats=(None,)):
    """Make each kernel a kind, and the grouped GEMM one for each of `formats`."""
    if facts["kernel"] != "_grouped_gemm":
        return facts["kernel"]
    return (facts["kernel"], facts["format"]) if facts["format"] in formats else None


def training_kind_of(facts):
    """Return the kinds of the backward pass, and one for the dense GEMM that saves its pre-activation."""
    if facts["is_backward"]:
        return kind_of(facts, [facts["format"]])
    return "saving" if facts["kernel"] == "_grouped_gemm" else None


def compile_cases(platform, target, cases, trains=False, share=None):
    """Yield each compiled kernel and a dict describing it. A case is (config, token counts[, adapter rank])."""
    backend = OfflineBackend(platform)
    calls = [(config, tokens, *rank) for config, counts, *rank in cases for tokens in sorted(counts, reverse=True)]
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,  # Triton keeps one cache per device
        get_current_stream=lambda device: 0,
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        for number, call in enumerate(calls):
            for compile_kernel, facts in _launches(backend, trains, *call):
                if not (trains and facts["kernel"] in SAME_IN_TRAINING) and (share is None or share(number, facts)):
                    yield compile_kernel(), facts


def _launches(backend, trains, config, tokens, adapter_rank=0):
    """Return, for each launch of one call, a function that compiles its kernel and a dict describing it."""
    layer = mb.MoELayer(config, "meta", backend)
    layer.unloaded.remove(layer.unloaded.names)
    if adapter_rank:
        layer.reserve_adapters(adapter_rank)
    layer.requires_grad_(trains)
    for factor in layer.adapters.movable().values() if adapter_rank else ():
        factor.requires_grad_(trains)
    quantization, launches = config.quantizations[0], []
    facts = {"hidden": config.hidden_size, "dtype": str(config.dtype), "tokens": tokens, "is_backward": False}
    facts |= {"adapters": bool(adapter_rank), "format": quantization and quantization.name}

    def record(self, programs, *arguments):
        warmup = functools.partial(self._kernel.warmup, *arguments, *self._constants, grid=(programs,), **self._options)
        launches.append((warmup, {"kernel": self._kernel.__name__, **facts}))

    with mock.patch.object(Launcher, "__call__", record):
        x = torch.empty(tokens, config.hidden_size, dtype=config.dtype, device="meta", requires_grad=trains)
        y = layer(x, adapter_ids=torch.empty(tokens, dtype=torch.int32, device="meta") if adapter_rank else None)
        if trains:
            facts["is_backward"] = True
            y.backward(torch.empty_like(y))
    return launches

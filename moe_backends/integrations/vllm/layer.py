"""The replacement for vLLM's `RoutedExperts`. It differs only in the method that it picks."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import fused_moe

from moe_backends.integrations.engine import Unsupported, Verdict, runner_for_layer
from moe_backends.integrations.vllm.formats import format_of
from moe_backends.integrations.vllm.method import BackendMethod
from moe_backends.integrations.vllm.report import announce
from moe_backends.integrations.vllm.support import check_deployment, engine_layer

# Where the methods of `formats` look for a kernel of vLLM's own, under `vllm.model_executor.layers`.
_KERNEL_CHOOSERS = {
    "fused_moe.unquantized_fused_moe_method": "select_unquantized_moe_backend",
    "quantization.fp8": "select_fp8_moe_backend",
    "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8": "select_fp8_moe_backend",
    "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16": "select_wna16_moe_backend",
    "quantization.auto_gptq": "select_wna16_moe_backend",
    "quantization.auto_awq": "select_wna16_moe_backend",
}


class RoutedExperts(fused_moe.RoutedExperts):
    """It keeps vLLM's name, which compressed-tensors matches against a checkpoint's targets."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        """vLLM reads the checkpoint's config, with its skipped layers and overrides, and its method is the answer."""
        ask = functools.partial(super()._get_quant_method, prefix, quant_config, moe_config)
        stock = method = None
        try:
            check_deployment(self, get_current_vllm_config())
            with contextlib.suppress(NotImplementedError):  # vLLM has no kernel for it on this device, and we may
                stock = ask()
            loader = stock or _without_a_kernel(ask)
            stored = format_of(loader)
            runner = runner_for_layer(engine_layer(moe_config, self.params_dtype), stored)
            method = BackendMethod(loader, stored, runner)
            verdict = Verdict(True, f"backend {runner.backend.name}, {stored.describe(runner.spec.dtype)}")
        except Unsupported as reason:
            verdict = Verdict(False, str(reason))
        self.moe_backends_verdict = verdict
        announce(prefix, verdict)
        return method or stock or ask()


def _without_a_kernel(ask: Callable[[], Any]) -> Any:
    """vLLM's method, built without its search for a kernel. It is fit only to create the weights."""
    with contextlib.ExitStack() as stack:
        for path, chooser in _KERNEL_CHOOSERS.items():
            module = importlib.import_module(f"vllm.model_executor.layers.{path}")
            stack.enter_context(mock.patch.object(module, chooser, return_value=(None, None)))
        try:
            return ask()
        except (NotImplementedError, AssertionError) as error:
            raise Unsupported("its format is none of dense, block FP8 and W4A16 in groups") from error

"""The plugin's replacement for vLLM's `RoutedExperts`. It changes only which quantization method the layer gets."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import fused_moe

from moe_backends.integrations.engine import Unsupported, Verdict, runner_for_layer
from moe_backends.integrations.vllm.formats import format_of
from moe_backends.integrations.vllm.method import BackendMethod
from moe_backends.integrations.vllm.missing_kernel import method_without_kernel
from moe_backends.integrations.vllm.report import log_if_new
from moe_backends.integrations.vllm.support import check_deployment, engine_layer


class RoutedExperts(fused_moe.RoutedExperts):
    """The class keeps vLLM's name, because compressed-tensors matches class names against a checkpoint's targets."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        """Return a `BackendMethod` if the plugin supports this layer, and otherwise vLLM's own method.

        The format is read from the method that vLLM chooses, so a checkpoint's skipped layers and overrides apply.
        """
        method = None
        try:
            check_deployment(self, get_current_vllm_config())
            try:
                method = stock = super()._get_quant_method(prefix, quant_config, moe_config)
            except NotImplementedError as error:
                stock = method_without_kernel(self, error)
            stored = format_of(stock)
            runner = runner_for_layer(engine_layer(moe_config, self.params_dtype), stored)
            method = BackendMethod(stock, stored, runner)
            verdict = Verdict(True, f"backend {runner.backend.name}, {stored.describe(runner.spec.dtype)}")
        except Unsupported as reason:
            verdict = Verdict(False, str(reason))
        self.moe_backends_verdict = verdict
        log_if_new(prefix, verdict)
        # If vLLM has no kernel either, this raises the error that vLLM raises without the plugin.
        return method or super()._get_quant_method(prefix, quant_config, moe_config)

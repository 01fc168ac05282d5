"""Everything that the plugin changes in vLLM."""

import functools
import os
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import utils as loading

from moe_backends.base.patching import Method, wrap_method
from moe_backends.integrations.vllm import ENABLE_VARIABLE, logger, report
from moe_backends.integrations.vllm.layer import apply_quant_method, get_quant_method, verdict_on
from moe_backends.runtime.discovery import VARIABLE


def install() -> None:
    """Wrap three of vLLM's functions, unless they are wrapped already or another plugin has replaced the experts.

    vLLM's registry of out-of-tree layers would not do: it goes by exact class names, and so misses gpt-oss's experts.
    """
    if ENABLE_VARIABLE in envs.environment_variables:
        return
    if (other := op_registry_oot.get(RoutedExperts.__name__)) is not None:
        logger.warning("moe_backends takes no layer: %s has already replaced vLLM's RoutedExperts", other.__module__)
        return

    # vLLM includes the variables in this table in its compile cache key, and passes them to Ray's workers.
    for variable in (ENABLE_VARIABLE, VARIABLE):
        envs.environment_variables[variable] = functools.partial(os.getenv, variable)
    wrap_method(RoutedExperts, "_get_quant_method", get_quant_method)
    wrap_method(MoERunner, "_apply_quant_method", apply_quant_method)
    wrap_method(loading, "record_metadata_for_reloading", _record_and_log)


def _record_and_log(record: Method, model: nn.Module) -> None:
    """vLLM has no hook for a newly built model, but every loader passes each one to `record`."""
    record(model)
    layers: list[Any] = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    report.log_summary(model, [(layer.layer_name, verdict_on(layer)) for layer in layers])

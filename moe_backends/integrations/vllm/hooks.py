"""Everything that the plugin changes in vLLM."""

import functools
import os

from torch import nn
from vllm import envs
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.model_loader import utils as loading

from moe_backends.integrations.vllm import SWITCH, logger
from moe_backends.integrations.vllm.layer import RoutedExperts
from moe_backends.integrations.vllm.report import report
from moe_backends.runtime.discovery import VARIABLE


def install() -> None:
    name = RoutedExperts.__name__
    if (holder := op_registry_oot.get(name)) is not None:
        if holder is not RoutedExperts:
            logger.warning("moe_backends takes no layer: %s has already replaced vLLM's %s", holder.__module__, name)
        return
    PluggableLayer.register_oot(RoutedExperts, name=name)

    # vLLM keys its cache of compiled graphs by the variables in this table, and hands them to Ray's workers.
    for variable in (SWITCH, VARIABLE):
        envs.environment_variables[variable] = functools.partial(os.getenv, variable)

    # No hook fires for a model without routed experts, but every loader passes each new model to this function.
    record = loading.record_metadata_for_reloading

    @functools.wraps(record)
    def record_and_report(model: nn.Module) -> None:
        record(model)
        report(model)

    loading.record_metadata_for_reloading = record_and_report

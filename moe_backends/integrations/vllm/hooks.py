"""Everything that the plugin changes in vLLM."""

import functools
import os

from torch import nn
from vllm import envs
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.model_loader import utils as loading

from moe_backends.integrations.vllm import ENABLE_VARIABLE, logger
from moe_backends.integrations.vllm.layer import RoutedExperts
from moe_backends.integrations.vllm.report import log_summary
from moe_backends.runtime.discovery import VARIABLE


def install() -> None:
    """Replace vLLM's `RoutedExperts` with ours, unless this or another plugin has already replaced it."""
    name = RoutedExperts.__name__
    if (registered := op_registry_oot.get(name)) is not None:
        if registered is not RoutedExperts:
            logger.warning(
                "moe_backends takes no layer: %s has already replaced vLLM's %s", registered.__module__, name
            )
        return
    PluggableLayer.register_oot(RoutedExperts, name=name)

    # vLLM includes the variables in this table in its compile cache key, and passes them to Ray's workers.
    for variable in (ENABLE_VARIABLE, VARIABLE):
        envs.environment_variables[variable] = functools.partial(os.getenv, variable)

    # vLLM has no hook for a newly built model, and a model without routed experts never reaches our class. Every
    # loader passes each new model to this function, so the summary is logged from there.
    record = loading.record_metadata_for_reloading

    @functools.wraps(record)
    def record_and_log(model: nn.Module) -> None:
        record(model)
        log_summary(model)

    loading.record_metadata_for_reloading = record_and_log

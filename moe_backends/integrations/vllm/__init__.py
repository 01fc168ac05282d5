"""The vLLM plugin. vLLM calls `register` in each of its processes, and it imports vLLM only if it is enabled."""

import logging

from moe_backends.integrations.engine import is_switched_on
from moe_backends.integrations.engine.report import Report

ENABLE_VARIABLE = "MOE_BACKENDS_VLLM"
RELEASE = "0.33"

logger = logging.getLogger("vllm.moe_backends")  # vLLM prints only the loggers below "vllm"
report = Report("vLLM", ENABLE_VARIABLE, logger)


def register() -> None:
    """Install the plugin if `MOE_BACKENDS_VLLM` is 1. vLLM may call this entry point any number of times."""
    if not is_switched_on(ENABLE_VARIABLE, logger):
        return

    import vllm

    if vllm.__version__.split(".")[:2] != RELEASE.split("."):
        logger.warning("moe_backends takes no layer: its plugin needs vLLM %s, not %s", RELEASE, vllm.__version__)
        return

    from moe_backends.integrations.vllm.hooks import install

    install()

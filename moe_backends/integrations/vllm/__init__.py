"""The vLLM plugin. vLLM calls `register` in each of its processes; nothing of vLLM is imported until it is on."""

import logging
import os

SWITCH = "MOE_BACKENDS_VLLM"
RELEASE = "0.33"

logger = logging.getLogger("vllm.moe_backends")  # vLLM shows only the loggers under its own


def register() -> None:
    """The entry point. It may be called any number of times."""
    setting = os.environ.get(SWITCH, "").strip()
    if setting in ("", "0"):
        return
    if setting != "1":
        logger.warning("moe_backends is off: %s is %r, and only 1 switches it on", SWITCH, setting)
        return

    import vllm

    if vllm.__version__.split(".")[:2] != RELEASE.split("."):
        logger.warning("moe_backends takes no layer: its plugin needs vLLM %s, not %s", RELEASE, vllm.__version__)
        return

    from moe_backends.integrations.vllm.hooks import install

    install()

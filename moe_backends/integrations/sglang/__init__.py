"""The SGLang plugin. SGLang calls `register` in each of its processes, and it imports SGLang only if it is enabled."""

import logging

from moe_backends.integrations.engine import is_switched_on
from moe_backends.integrations.engine.report import Report

ENABLE_VARIABLE = "MOE_BACKENDS_SGLANG"
RELEASES = ("1.0", "0.5.17")  # 0.5.17 is the last release for torch 2.11

logger = logging.getLogger("sglang.moe_backends")
report = Report("SGLang", ENABLE_VARIABLE, logger)


def register() -> None:
    """Register the plugin's two hooks if `MOE_BACKENDS_SGLANG` is 1. SGLang calls this once, and then applies them."""
    if not is_switched_on(ENABLE_VARIABLE, logger):
        return

    import sglang

    if not f"{sglang.__version__}.".startswith(tuple(f"{release}." for release in RELEASES)):
        needed = " or ".join(RELEASES)
        logger.warning("moe_backends takes no layer: its plugin needs SGLang %s, not %s", needed, sglang.__version__)
        return

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from moe_backends.integrations.sglang import layer

    hooks = {
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__": layer.build_and_watch,
        "sglang.srt.model_loader.loader._initialize_model": layer.initialize_and_log,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)

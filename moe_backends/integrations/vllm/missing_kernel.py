"""Finds the method that vLLM chose for a layer, on a device where vLLM has no kernel for that method.

Only vLLM knows which method a layer gets: each of its many quantization configs has its own rules for skipped layers
and overrides. But it cannot be asked without building the method, whose constructor first records the format and then
selects a kernel, raising an error if there is none. W4A16 on a CPU without AMX is one such case.

Our backend may still run that layer, and everything that the plugin needs from the method was set before the error.
So the plugin takes the method from the error's traceback. This depends on the order of the statements in the
constructors that `formats` reads: check them again before changing `RELEASE`.
"""

import re
import traceback
from typing import Any

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from moe_backends.integrations.engine import Unsupported


def method_without_kernel(layer: Any, error: Exception) -> FusedMoEMethodBase:
    """Return the method that vLLM was building for `layer`. It can describe and create the weights, but not run them.

    Raises `Unsupported` unless that method would have been vLLM's final answer, had it found a kernel.

    Args:
        error: What `_get_quant_method` raised, as caught by its direct caller.
    """
    _check_not_requantized(layer)
    _, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(re.fullmatch(r"select_\w+_moe_backend", frame.f_code.co_name) for frame in frames):
        for frame in frames:
            if isinstance(method := frame.f_locals.get("self"), FusedMoEMethodBase):
                return method
            if not (module := frame.f_globals["__name__"]).startswith("vllm."):
                raise Unsupported(f"vLLM has no kernel for it, and {module} may wrap or change its method")
    raise Unsupported(f"vLLM cannot build a method for it: {error}")


def _check_not_requantized(layer: Any) -> None:
    """Raise `Unsupported` if vLLM would replace the checkpoint's method with one that quantizes while loading."""
    if (online := getattr(layer.quant_config, "online_quantization_config", None)) is None:
        return
    online.packed_modules_mapping = layer.quant_config.packed_modules_mapping  # vLLM sets this before it asks, too
    if online.resolve_quant_method_cls(type(layer), layer.layer_name) is not None:
        raise Unsupported("vLLM's online quantization applies to it")

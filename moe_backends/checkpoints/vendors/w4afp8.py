"""SGLang's `w4afp8`: routed experts in int4 with static FP8 activations, and every other matrix in block FP8."""

import math

import torch

from moe_backends.checkpoints import decoders
from moe_backends.checkpoints.module_format import Decoded, ModuleFormat, Settings
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.formats import Quantization


def format_of(settings: Settings, module: str) -> ModuleFormat:
    if ".experts." not in module:
        return ModuleFormat(Quantization("fp8-block"), decoders.float_scaled)
    return ModuleFormat(Quantization("w4a16", group_size=settings.get("group_size")), _decode)


def _decode(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    """Decode pairs of two's-complement nibbles. Flipping the sign bit adds the canonical offset of 8."""
    pairs = stored.values("weight", [torch.int8], (stored.rows, math.ceil(stored.depth / 2)), (1, 2))
    scale = stored.scales("weight_scale_inv", decoders.scale_shape(stored, quantization))
    decoders.skip_input_scales(stored, quantization)
    return {"": pairs.view(torch.uint8) ^ 0x88, "_scale": scale}

"""The dtype in which a call runs the experts, under autocast and under FSDP's mixed precision."""

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.config import DTYPES
from moe_backends.layer.parts import Parts


def accepted_dtype(parts: Parts, x: torch.Tensor, is_under_fsdp: bool) -> torch.dtype:
    """Return the dtype that a call's x must have, which is its own where any will do."""
    is_free = is_under_fsdp or _autocast_dtype(parts.device) is not None
    return x.dtype if is_free and isinstance(x, torch.Tensor) and x.dtype in FLOATS else parts.config.dtype


def compute_dtype(parts: Parts, x: torch.Tensor, is_trained: bool, is_under_fsdp: bool) -> torch.dtype:
    """Return the dtype to which a call casts x, and with it the dense weights.

    `is_trained` says whether the call needs gradients or the layer is in training mode and has trainable
    experts, as in the first pass of reentrant activation checkpointing.
    """
    own = parts.config.dtype
    weights = [each for module in (parts.experts, parts.shared) if module for each in module._parameters.values()]
    if is_under_fsdp:
        # For the time of a call, FSDP replaces the parameters that it manages with copies in its `param_dtype`.
        for weight in weights:
            if weight is not None and weight.dtype != own:
                return weight.dtype
        if x.dtype != own and x.dtype in DTYPES and x.dtype.itemsize < own.itemsize:
            return x.dtype
    autocast = _autocast_dtype(parts.device)
    if autocast is None or own != torch.float32:
        return own
    # A layer that only serves would have to cast all its weights for each call, which is slower than using them.
    return autocast if is_trained else own


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else None

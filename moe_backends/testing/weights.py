"""Random weights for a layer."""

import torch

from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.config import MoEConfig


def random_tensors(config: MoEConfig, device: torch.device, seed: int = 0) -> dict[str, torch.Tensor]:
    """Return random `expected_tensors` in the layer's dtype, scaled so that unit inputs give unit outputs."""
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, (shape, _) in expected_tensors(config).items():
        tensors[name] = torch.empty(shape, dtype=config.dtype, device=device)
        if name.endswith("_input_scale"):
            tensors[name].uniform_(0.01, 0.03, generator=generator)
        else:
            tensors[name].normal_(std=0.25 if name.endswith("bias") else shape[-1] ** -0.5, generator=generator)
    return tensors

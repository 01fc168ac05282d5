"""The routed experts' sizes in real models, for runs that need no download. All use a renormalized softmax router."""

import dataclasses
from typing import Any

import torch

from moe_backends.base.storage import user_path
from moe_backends.config import MoEConfig

SHAPES = {
    "granite-1b": MoEConfig(1024, 512, 32, 8),
    "olmoe": MoEConfig(2048, 1024, 64, 8),
    "qwen3-30b": MoEConfig(2048, 768, 128, 8),
    "qwen3-next": MoEConfig(2048, 512, 512, 10),
    "deepseek-v3-tp8": MoEConfig(7168, 256, 256, 8),
    "mixtral-8x7b": MoEConfig(4096, 14336, 8, 2),
}


def find_shape(name: str, dtype: torch.dtype | None, quantization: str | None) -> MoEConfig:
    if name in SHAPES:
        config = SHAPES[name]
    elif "/" in name or user_path(name).exists():
        overrides: dict[str, Any] = {"quantization": None} if quantization else {}
        overrides |= {"dtype": dtype} if dtype else {}
        config = MoEConfig.from_pretrained(name, **overrides)
    else:
        raise ValueError(f"unknown shape {name!r}; give one of {', '.join(SHAPES)}, a model folder or a hub id")
    chosen = None if quantization == "none" else quantization or config.quantization
    return dataclasses.replace(config, dtype=dtype or config.dtype, quantization=chosen)

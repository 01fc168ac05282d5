"""LoRA adapters for routed experts, and conversion between the layouts in which trainers and engines store them."""

from moe_backends.lora.adapter import Adapter
from moe_backends.lora.export import export_adapter_weights
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.lora.layouts import Layout
from moe_backends.lora.loading import load
from moe_backends.lora.training import add_trainable, from_model

__all__ = [
    "Adapter",
    "Factors",
    "LayerAdapter",
    "Layout",
    "add_trainable",
    "export_adapter_weights",
    "from_model",
    "load",
]

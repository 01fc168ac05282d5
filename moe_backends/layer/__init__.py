"""`MoELayer` and its parts."""

from moe_backends.layer.moe_layer import MoELayer

__all__ = ["MoELayer"]

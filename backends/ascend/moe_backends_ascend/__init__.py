"""The moe_backends backend for Ascend NPUs, on the public operators of torch_npu."""

from moe_backends_ascend.exchange import FusedExchange

__all__ = ["FusedExchange"]

"""The parameters of a layer's trainable LoRA adapter."""

from typing import Any

import torch
from torch import nn

from moe_backends.backend import Weights
from moe_backends.lora.factors import LayerAdapter, named_factors

SHARDED_DIMS = {"gate_lora_b": 1, "up_lora_b": 1, "down_lora_a": 2}
"""The dimension along which tensor parallelism shards a factor. Each rank of the group has the others whole."""


class TrainableAdapter(nn.Module):
    """Holds this rank's slots and shard of each factor, as float32 parameters that are named by `named_factors`.

    Attributes:
        outline: The whole adapter without its values: a `LayerAdapter` whose tensors are on the meta device. It gives
            the shapes, scales and name, which this rank's parameters alone do not.
        slot: Its value in `adapter_ids`.
        padded_rank: The rank that it takes in a call, a multiple of `ADAPTER_RANK_STEP`.
        shared: The names of the factors that all experts share. Every rank has the one row of these, whereas the
            other factors have a row for each local slot.
        suspended_ids: While PEFT has its adapters disabled, the `adapter_ids` to select again when it enables them.
    """

    def __init__(
        self, outline: LayerAdapter, factors: Weights, slot: int, padded_rank: int, device: torch.device
    ) -> None:
        super().__init__()
        self.outline, self.slot, self.padded_rank = outline, slot, padded_rank
        self.suspended_ids: torch.Tensor | None = None
        self.shared = frozenset(name for name, factor in named_factors(outline).items() if len(factor) == 1)
        for name, factor in factors.items():
            value = torch.empty(factor.shape, dtype=torch.float32, device=device).copy_(factor)
            self.register_parameter(name, nn.Parameter(value))

    @property
    def factors(self) -> Weights:
        tensors: Any = self._parameters
        return tensors

    def values(self) -> Weights:
        """Return the factors as plain tensors. If FSDP2 has sharded them, all of its ranks must call this."""
        tensors: dict[str, Any] = {name: factor.detach() for name, factor in self.factors.items()}
        return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in tensors.items()}

    def movable(self) -> Weights:
        """Return the factors that must move with an expert in a rebalance, and their gradients."""
        own = {name: factor for name, factor in self.factors.items() if name not in self.shared}
        return own | {f"{name}.grad": factor.grad for name, factor in own.items() if factor.grad is not None}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(factor.shape)}" for name, factor in self.factors.items())

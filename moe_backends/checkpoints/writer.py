"""Turning quantized experts into a checkpoint's named tensors, one expert at a time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from moe_backends.checkpoints.methods import QuantizedPart, choose_method, encoder_for, quantization_config
from moe_backends.checkpoints.schemes import OWN_METHOD
from moe_backends.quantization.packing import Packed

PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
"""The usual names of an expert's matrices, by role."""


class ExpertEncoder:
    """Encodes all the quantized experts of one checkpoint.

    Every routed expert gets modules of its own, even in a family whose dense checkpoints stack them, because that is
    what readers of quantized checkpoints expect. gpt-oss's MXFP4 is the exception.

    Args:
        projections: The family's names for a routed expert's matrices, like `PROJECTIONS`.
        dense_experts: The names of the `experts` modules that are not quantized.

    Attributes:
        method, reason: As `choose_method` returns them.
    """

    def __init__(
        self, parts: Sequence[QuantizedPart], projections: Mapping[str, str], dense_experts: Sequence[str]
    ) -> None:
        self._parts, self._projections, self._dense_experts = parts, projections, dense_experts
        self.method, self.reason = choose_method(parts, bool(dense_experts))
        self._stacks: dict[str, torch.Tensor] = {}

    def encode(self, part: QuantizedPart, logical_id: int | None, expert: Packed) -> dict[str, torch.Tensor]:
        """Return the named tensors of one whole expert, which is in the canonical layout.

        Call it for a part's experts in order. Stacked tensors are returned with the last of them.
        """
        if self.method == "mxfp4":
            return self._encode_stacked(part, logical_id or 0, expert)
        tensors = {}
        for role, module in self._modules(part, logical_id).items():
            for key, tensor in self._encode_matrix(part, role, expert).items():
                tensors[f"{module}.{key}"] = tensor
        return tensors

    def config(self, dense_modules: Iterable[str]) -> dict[str, Any]:
        """Return the `quantization_config`, given the names of the other modules that have matrices."""
        dense = {re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", name) for name in (*dense_modules, *self._dense_experts)}
        return quantization_config(self.method, self._parts, sorted(dense))

    def _modules(self, part: QuantizedPart, logical_id: int | None) -> dict[str, str]:
        """Return the expert's module names by role."""
        roles = ["gate", "up", "down"][2 - part.spec.activation.parts :]
        if not part.is_shared:
            return {role: f"{part.names.prefix}experts.{logical_id}.{self._projections[role]}" for role in roles}
        modules = {role: module.name for role, module in part.names.shared.items()}
        if self.method == OWN_METHOD and "gate_up" in modules:  # one module cannot hold all that gate and up each have
            return {role: f"{modules['gate_up'].rpartition('.')[0]}.{PROJECTIONS[role]}" for role in roles}
        return modules

    def _encode_matrix(self, part: QuantizedPart, role: str, expert: Packed) -> dict[str, torch.Tensor]:
        name = "down" if role == "down" else "gate_up"
        matrix = part.spec.matrices[name]
        packed = {key.removeprefix(name): tensor for key, tensor in expert.items() if key.startswith(name)}
        if role in ("gate", "up") and matrix.parts == 2:  # they share the input scale, which is a scalar
            packed = {key: t.chunk(2)[role == "up"] if t.dim() else t for key, t in packed.items()}
        encoded = encoder_for(self.method, part.quantization)(packed, part.quantization, matrix.depth)
        return encoded | ({"bias": packed["_bias"]} if part.spec.bias else {})

    def _encode_stacked(self, part: QuantizedPart, logical_id: int, expert: Packed) -> dict[str, torch.Tensor]:
        count = part.spec.num_local_experts
        for role in ("gate_up", "down"):
            for key, tensor in self._encode_matrix(part, role, expert).items():
                name = f"{part.names.prefix}experts.{role}_proj_{key}"
                if not logical_id:
                    self._stacks[name] = torch.empty(count, *tensor.shape, dtype=tensor.dtype, device="cpu")
                interleaved = torch.stack(tensor.chunk(2), 1).flatten(0, 1) if role == "gate_up" else tensor
                self._stacks[name][logical_id] = interleaved
        if logical_id < count - 1:
            return {}
        stacks, self._stacks = self._stacks, {}
        return stacks

"""int4.py: w4a16 for a device that wants [inputs, outputs] matrices of two's-complement nibbles."""

from collections.abc import Mapping

import torch

from moe_backends.backend import Batch, Weights
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_example.dense import weighted_sum


class Int4Experts:
    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device

    def allocate(self) -> Weights:
        return {
            name: torch.empty(self.spec.num_local_experts, *shape[::-1], dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.spec.tensors.items()
        }

    def load(self, weights: Weights, slot: int, expert: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in expert.items():
            weights[name][slot].copy_(_convert(name, tensor))

    def read(self, weights: Weights, slot: int) -> dict[str, torch.Tensor]:
        return {name: _convert(name, weights[name][slot]) for name in self.spec.tensors}

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        def matrix(name: str, slot: int) -> torch.Tensor:
            assert self.spec.quantization is not None
            pairs, depth = weights[name][slot].view(torch.int8), self.spec.matrices[name].depth
            values = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten(0, 1)[:depth]
            scales = weights[f"{name}_scale"][slot].repeat_interleave(self.spec.quantization.group_width(depth), 0)
            return values * scales[:depth].float()

        return weighted_sum(self.spec, matrix, batch, routes)


def _convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Convert in either direction. Flipping a nibble's top bit turns an offset of 8 into two's complement."""
    return tensor.T if name.endswith("_scale") else tensor.T ^ 0x88

"""A linear layer on quantized weights. An expert is dequantized to float32 only for the duration of its matmul."""

import torch

from moe_backends.backend import Weights
from moe_backends.quantization.packing import dequantize, layouts
from moe_backends.quantization.quantizer import fake_quantize_inputs
from moe_backends.specs import ExpertsSpec


def quantized_linear(
    spec: ExpertsSpec,
    weights: Weights,
    name: str,
    slot: int | torch.Tensor,
    rows: torch.Tensor,
    factors: torch.Tensor | None,
) -> torch.Tensor:
    """Return the projection `name` in float32: of rows [n, depth] for one slot, or [b, n, depth] for b slots.

    `factors` multiply the rows after activation quantization.
    """
    rows = quantized_inputs(spec, weights, name, slot, rows).float()
    rows = rows if factors is None else rows * factors
    product = (dequantized_matrix(spec, weights, name, slot) @ rows.mT).mT
    return product + weights[f"{name}_bias"][slot].unsqueeze(-2) if spec.bias else product


def quantized_inputs(
    spec: ExpertsSpec, weights: Weights, name: str, slot: int | torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    """Return `rows` as the projection `name` sees them: unchanged, unless the format quantizes activations."""
    quantization = spec.quantization
    if quantization is None or not (grid := quantization.format.inputs):
        return rows
    static = weights[f"{name}_input_scale"][slot][..., None, None] if quantization.static_activations else None
    return fake_quantize_inputs(grid, rows.to(spec.dtype), static)


def dequantized_matrix(spec: ExpertsSpec, weights: Weights, name: str, slot: int | torch.Tensor) -> torch.Tensor:
    quantization, matrix = spec.quantization, spec.matrices[name]
    assert quantization is not None
    packed = {suffix: weights[name + suffix][slot] for suffix in layouts(quantization, matrix)}
    return dequantize(quantization, matrix, packed)

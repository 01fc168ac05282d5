"""An engine's parameters as a runner's weights. They stay the only copy, so the engine can move and update them."""

import functools

import torch
from torch import nn

from moe_backends.backend import Weights
from moe_backends.integrations.engine import StoredFormat, repacking
from moe_backends.specs import ExpertsSpec

PREFIXES = {"gate_up": "w13", "down": "w2"}  # vLLM and SGLang both name their parameters so
_BYTES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int32)


class EngineWeights:
    """Finds the tensors of `spec` among a layer's parameters, and converts them to the canonical layout.

    Attributes:
        names: The engine's name for each tensor of the spec.
    """

    def __init__(self, stored: StoredFormat, spec: ExpertsSpec) -> None:
        self._stored, self._spec = stored, spec
        self.names = {
            matrix + suffix: f"{prefix}_{name}"
            for matrix, prefix in PREFIXES.items()
            for suffix, name in {**stored.parameters, "_bias": "bias"}.items()
            if matrix + suffix in spec.tensors
        }

    def read(self, layer: nn.Module) -> Weights:
        """Return the layer's current parameters, with FP8 and words of 4-bit values viewed as bytes."""
        tensors = {ours: getattr(layer, theirs) for ours, theirs in self.names.items()}
        if self._spec.quantization is None:
            return tensors
        return {name: w.view(torch.uint8) if w.dtype in _BYTES else w for name, w in tensors.items()}

    def convert(self, name: str, tensor: torch.Tensor, layer_name: str) -> torch.Tensor:
        """Return the canonical form of a tensor as the engine loads it, [E, ...]. This may overwrite `tensor`."""
        try:
            return functools.reduce(lambda result, step: step(result), self._steps(name), tensor)
        except ValueError as error:
            raise ValueError(f"{layer_name}.{self.names[name]} {error}") from error

    def changes_layout(self, name: str) -> bool:
        """Return whether `convert` must be applied only once, after which the engine's loader cannot write to it."""
        return any(step is not repacking.e4m3 for step in self._steps(name))

    def _steps(self, name: str) -> list[repacking.Repack]:
        stored, matrix = self._stored, "down" if name.startswith("down") else "gate_up"
        (parts, width, _), suffix = self._spec.matrices[matrix], name.removeprefix(matrix)
        steps = [stored.repack[suffix]] if suffix in stored.repack else []
        if suffix == "_global":
            steps.append(lambda scales: scales.view(-1, parts))
        if suffix == "_scale" and stored.per_tensor:
            steps.append(lambda scales: scales.view(-1, parts, 1).repeat_interleave(width, 1))
        if matrix == "gate_up" and stored.deinterleaves:
            steps.append(repacking.deinterleaved)
        return steps

    def check(self, layer: nn.Module, variable: str) -> None:
        """Raise if a tensor's shape or dtype differs from the spec. `variable` is the one that enables the plugin.

        The kernels do not check, and a model's own loader may have reshaped a parameter.
        """
        spec = self._spec
        for name, tensor in self.read(layer).items():
            shape, dtype = (spec.num_local_experts, *spec.tensors[name].shape), spec.tensors[name].dtype
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise ValueError(
                    f"moe_backends expects {name} to be {dtype} {list(shape)}, but the model has changed it to "
                    f"{tensor.dtype} {list(tensor.shape)}; run this model without {variable}=1"
                )

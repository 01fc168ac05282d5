"""The weights of a set of experts, in a backend's layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Addend, BackendError, Batch, CanonicalExperts, Routing, Weights
from moe_backends.base.modes import keeping_dtype
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.unloaded import is_loaded
from moe_backends.parallel.sharding import Shard
from moe_backends.quantization.packing import Matrix, dequantize, layouts
from moe_backends.quantization.quantizer import quantize
from moe_backends.quantization.repack import E4M3_NEGATIVE_ZERO, has_e4m3_nan
from moe_backends.routes import LocalRoutes
from moe_backends.runtime.runner import Runner


class GroupedExperts(nn.Module):
    """Holds the tensors that the backend allocates, each with the local slot as its first dimension.

    Every write is in place. Dense weights and biases are parameters. Quantized tensors are buffers: they have no
    gradient, and a cast does not change them.
    """

    def __init__(self, runner: Runner, shard: Shard) -> None:
        super().__init__()
        self.runner, self.shard = runner, shard
        for name, tensor in runner.experts.allocate().items():
            if runner.spec.quantization is None or name.endswith("_bias"):
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor)

    @property
    def weights(self) -> Weights:
        tensors: Any = {**self._buffers, **self._parameters} if self._buffers else self._parameters
        return tensors

    def run(self, batch: Batch, routes: LocalRoutes, adapters: AdapterPool | None = None) -> torch.Tensor:
        """Return the weighted sum over each token's local experts, [T, H]."""
        if batch.adapters is None or adapters is None:
            return self.runner.run(self.weights, batch, routes)
        return adapters.runner.run({**self.weights, **adapters.weights}, batch, routes)

    def route_and_run(
        self, batch: Batch, routing: Routing, addend: Addend | None, adapters: AdapterPool | None
    ) -> torch.Tensor:
        """Route and run in one backend call, as `Runner.route_and_run` does."""
        if batch.adapters is None or adapters is None:
            return self.runner.route_and_run(self.weights, batch, routing, addend)
        return adapters.runner.route_and_run({**self.weights, **adapters.weights}, batch, routing, addend)

    @property
    def _e4m3(self) -> tuple[str, ...]:
        """The names of the tensors that are kept as canonical e4m3 bytes."""
        spec = self.runner.spec
        is_e4m3 = spec.quantization is not None and spec.quantization.format.weights.element == "e4m3"
        return tuple(spec.matrices) if is_e4m3 and isinstance(self.runner.experts, CanonicalExperts) else ()

    def load(self, expert: Mapping[str, torch.Tensor], slots: Sequence[int]) -> None:
        """Write this shard of one expert's tensors to its slots.

        A matrix that comes without scales is quantized first, so that every parallel layout has the same weights.
        """
        spec, expert = self.runner.spec, dict(expert)
        for name, matrix in spec.matrices.items():
            if spec.quantization and name in expert and f"{name}_scale" not in expert:
                (rows, depth), dense = expert[name].shape, expert[name].to(self.runner.device)
                packed = quantize(spec.quantization, Matrix(matrix.parts, rows // matrix.parts, depth), dense)
                expert |= {name + suffix: tensor for suffix, tensor in packed.items()}
        expert = {name: self.shard.take(spec, name, tensor) for name, tensor in expert.items()}
        for name in expert.keys() & self._e4m3:
            expert[name] = expert[name].masked_fill(expert[name] == E4M3_NEGATIVE_ZERO, 0)
        for slot in slots:
            self.runner.experts.load(self.weights, slot, expert)

    def read(self, slots: Sequence[int]) -> dict[str, torch.Tensor]:
        """Return copies of the tensors in `slots`, with quantized matrices dequantized to float32."""
        if not isinstance(self.runner.experts, CanonicalExperts):
            raise BackendError(f"backend {self.runner.backend.name} keeps weights in a layout that cannot be read back")
        spec, tensors = self.runner.spec, {name: tensor.detach()[list(slots)] for name, tensor in self.weights.items()}
        if spec.quantization:
            for name, matrix in spec.matrices.items():
                packed = {suffix: tensors.pop(name + suffix) for suffix in layouts(spec.quantization, matrix)}
                tensors[name] = dequantize(spec.quantization, matrix, packed)
        return tensors

    def check_state(self, state: Mapping[str, torch.Tensor], prefix: str) -> None:
        """Raise unless each quantized matrix in `state` is complete and safe for the kernels, which trust it."""
        spec = self.runner.spec
        for name, matrix in spec.matrices.items() if spec.quantization else ():
            keys = [prefix + key for key in self._buffers if key.startswith(name)]
            if (absent := [key for key in keys if key not in state]) and absent != keys:
                raise ValueError(f"{absent[0]} is missing; a quantized matrix loads whole or not at all")
            is_loaded_e4m3 = name in self._e4m3 and not absent and is_loaded(state[f"{prefix}{name}_scale"])
            if is_loaded_e4m3 and any(map(has_e4m3_nan, state[prefix + name])):
                raise ValueError(f"{prefix}{name} holds NaN")
            if (index := state.get(f"{prefix}{name}_group_index")) is not None:
                assert spec.quantization is not None
                groups = layouts(spec.quantization, matrix)["_scale"].shape[1]
                if index.min() < 0 or index.max() >= groups:
                    raise ValueError(f"{prefix}{name}_group_index names a group outside 0 to {groups - 1}")

    def movable(self) -> dict[str, torch.Tensor]:
        """Return the tensors that must move with an expert in a rebalance: its weights and their gradients."""
        gradients = {f"{name}.grad": tensor.grad for name, tensor in self.weights.items() if tensor.grad is not None}
        return {**self.weights, **gradients}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self.weights.items())

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        for name in self._e4m3:
            for codes in () if self.weights[name].is_meta else self.weights[name]:
                if (is_negative_zero := codes == E4M3_NEGATIVE_ZERO).any():
                    codes.masked_fill_(is_negative_zero, 0)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        packed, move = {id(tensor) for tensor in self.buffers()}, keeping_dtype(fn)
        return super()._apply(lambda tensor: move(tensor) if id(tensor) in packed else fn(tensor), recurse)

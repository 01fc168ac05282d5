"""The experts' backward pass, as a loop over the active experts. It reads the counts on the host."""

import itertools
import math
from collections.abc import Set

import torch

from moe_backends.backend import Batch, Weights
from moe_backends.portable.activations import activate, activate_backward
from moe_backends.portable.dense_linear import cpu_has_native_gemm
from moe_backends.portable.quantized_linear import dequantized_matrix, quantized_inputs
from moe_backends.routes import SKIP, LocalRoutes
from moe_backends.specs import ExpertsSpec


def per_expert_backward(
    spec: ExpertsSpec,
    weights: Weights,
    batch: Batch,
    routes: LocalRoutes,
    grad_y: torch.Tensor,
    wanted: Set[str],
    saved: torch.Tensor,
) -> dict[str, torch.Tensor]:
    """Return the gradients in `wanted`. `saved` is from `per_expert_sum`."""
    x, (ids, order) = batch.x, routes.ids.flatten().sort(stable=True)
    tokens, factors = order // spec.top_k, routes.weights.reshape(-1, 1).index_select(0, order)
    slots, sizes = (values.tolist() for values in ids.unique_consecutive(return_counts=True))
    projections = _Projections(spec, weights, wanted, set(slots), x.is_cpu)
    grad_x = torch.zeros_like(x, dtype=torch.float32) if "x" in wanted else None
    grad_factors = factors.new_zeros(len(factors))
    for slot, size, end in zip(slots, sizes, itertools.accumulate(sizes), strict=True):
        span = slice(end - size, end)
        own, factor = tokens[span], factors[span]
        if not 0 <= slot < spec.num_local_experts:
            if slot != SKIP and grad_x is not None:
                grad_x.index_fill_(0, own, math.nan)
            continue
        adapters = None if batch.adapters is None else batch.adapters[own]
        before, after = (factor, None) if spec.weight_on_input else (None, factor)
        projected = saved[span].float()
        rows = activate(spec.activation, projected, spec.interleaved)
        grad = projections.backward(
            "down", slot, rows, grad_y.index_select(0, own), after, grad_factors[span], adapters
        )
        assert grad is not None
        grad = activate_backward(spec.activation, projected, spec.interleaved, grad)
        grad = projections.backward("gate_up", slot, x.index_select(0, own), grad, before, grad_factors[span], adapters)
        if grad is not None and grad_x is not None:
            if x.is_cpu:
                grad_x.index_add_(0, own, grad)
            else:  # on an accelerator index_add_ uses atomics, which are not deterministic
                grad_x.index_put_((own,), grad, accumulate=True)
    found = projections.gradients
    if grad_x is not None:
        found["x"] = grad_x.to(x.dtype)
    if "route_weights" in wanted:
        found["route_weights"] = (
            torch.empty_like(grad_factors).index_copy_(0, order, grad_factors).view(routes.ids.shape)
        )
    return found


class _Projections:
    """The backward of gate_up and down, for one expert at a time.

    Attributes:
        gradients: Those of the wanted weights. Each active slot is written by a call of `backward`.
    """

    def __init__(self, spec: ExpertsSpec, weights: Weights, wanted: Set[str], active: Set[int], is_cpu: bool) -> None:
        self._spec, self._weights, self._wanted = spec, weights, wanted
        is_emulated = is_cpu and spec.dtype != torch.float32 and not cpu_has_native_gemm(spec.dtype)
        self._dtype = torch.float32 if is_emulated or spec.quantization else spec.dtype
        self._scratch: dict[str, torch.Tensor] = {}
        self.gradients = {name: torch.empty_like(weights[name]) for name in wanted & weights.keys()}
        for gradient, slot in itertools.product(self.gradients.values(), range(spec.num_local_experts)):
            if slot not in active:
                gradient[slot].zero_()

    def backward(
        self,
        name: str,
        slot: int,
        rows: torch.Tensor,
        grad: torch.Tensor,
        factor: torch.Tensor | None,
        grad_factor: torch.Tensor,
        adapters: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """Return the float32 gradient of the input `rows` if it is needed, from that of the output.

        If there is a `factor`, which is the routes' weights [n, 1], its gradient is added to `grad_factor` [n].
        """
        weights, has_dot = self._weights, factor is not None and "route_weights" in self._wanted
        grad, weighted = grad.to(self._dtype), rows if factor is None else rows * factor
        self._write(name, slot, grad.T, weighted)
        bias_factor = factor if name == "down" else None  # gate_up's bias is added after the weight on the input
        if (gradient := self.gradients.get(f"{name}_bias")) is not None:
            gradient[slot] = (grad if bias_factor is None else grad * bias_factor).sum(0, dtype=torch.float32)
        if has_dot and bias_factor is not None and self._spec.bias:
            grad_factor += grad.float() @ weights["down_bias"][slot].float()
        result = None if adapters is None else self._adapters_backward(name, slot, weighted, grad, adapters)
        if name != "down" and not has_dot and "x" not in self._wanted:
            return None
        base = (grad @ self._matrix(name, slot)).float()
        if has_dot:
            grad_factor += (base * quantized_inputs(self._spec, weights, name, slot, rows)).sum(1)
            grad_factor += 0 if result is None else (result * rows).sum(1)
        result = base if result is None else base + result
        return result if factor is None else result * factor

    def _adapters_backward(
        self, name: str, slot: int, rows: torch.Tensor, grad: torch.Tensor, adapters: torch.Tensor
    ) -> torch.Tensor:
        """The backward of `lora_delta`."""
        a, b, owners, scales = (self._weights[f"{name}_lora_{suffix}"] for suffix in ("a", "b", "owners", "scales"))
        a, b, owned = a[slot].float(), b[slot].float(), adapters[:, None] == owners
        grad_shrunk = (grad.float() @ b * scales).where(owned, 0)
        self._write(f"{name}_lora_a", slot, grad_shrunk.T, rows)
        if f"{name}_lora_b" in self.gradients:
            self._write(f"{name}_lora_b", slot, grad.T, (rows.float() @ a.T * scales).where(owned, 0))
        return grad_shrunk @ a

    def _matrix(self, name: str, slot: int) -> torch.Tensor:
        if self._spec.quantization:
            return dequantized_matrix(self._spec, self._weights, name, slot)
        matrix = self._weights[name][slot]
        return matrix if matrix.dtype == self._dtype else self._buffer_like(name).copy_(matrix)

    def _write(self, name: str, slot: int, left: torch.Tensor, right: torch.Tensor) -> None:
        """Write `left @ right` to one slot of a gradient, if it is wanted."""
        if (gradient := self.gradients.get(name)) is not None:
            out = gradient[slot] if gradient.dtype == self._dtype else self._buffer_like(name)
            torch.mm(left.to(self._dtype), right.to(self._dtype), out=out)
            if out.dtype != gradient.dtype:
                gradient[slot] = out

    def _buffer_like(self, name: str) -> torch.Tensor:
        """Return reused float32 memory for one slot. Allocating it for each expert would cost many page faults."""
        if name not in self._scratch:
            self._scratch[name] = torch.empty_like(self._weights[name][0], dtype=self._dtype)
        return self._scratch[name]

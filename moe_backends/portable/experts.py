"""Experts in plain PyTorch."""

import contextlib
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_backends.backend import Batch, DenseExperts, Weights
from moe_backends.chunks import token_chunks
from moe_backends.config import Activation
from moe_backends.portable.grouping import Blocks, Grouping, Runs
from moe_backends.routes import SKIP, LocalRoutes


class PortableExperts(DenseExperts):
    """Implements `backend.Experts`. Autograd can follow all of it."""

    def run(self, weights: Weights, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        x, addend = batch
        training = needs_gradients(x, routes.weights, *weights.values())
        grouping = Runs if x.is_cpu or training else Blocks
        spec = self.spec
        bytes_per_token = 4 * spec.top_k * (3 * spec.hidden_size + 4 * spec.intermediate_size)
        outputs = []
        with without_autocast(x.device):
            for chunk in token_chunks(len(x), bytes_per_token):
                total = self._sum(weights, x[chunk], LocalRoutes(routes.ids[chunk], routes.weights[chunk]), grouping)
                outputs.append((total if addend is None else total + addend[chunk]).to(x.dtype))
        return torch.cat(outputs)

    def _sum(
        self, weights: Weights, x: torch.Tensor, routes: LocalRoutes, group: Callable[[torch.Tensor, int], Grouping]
    ) -> torch.Tensor:
        spec, ids = self.spec, routes.ids.long()
        live = (ids >= 0) & (ids < spec.num_local_experts)
        factors = routes.weights.where(live, 0).masked_fill(~live & (ids != SKIP), math.nan)
        grouping = group(ids.where(live, spec.num_local_experts).flatten(), spec.num_local_experts)

        rows = x[grouping.sources // spec.top_k]
        if spec.weight_on_input:
            rows = (rows * factors.flatten()[grouping.sources, None]).to(x.dtype)
            factors = factors.masked_fill(live, 1)
        rows = grouping.linear(rows, weights["gate_up"], weights.get("gate_up_bias"))
        rows = activate(spec.activation, rows.float(), spec.interleaved).to(x.dtype)
        rows = grouping.linear(rows, weights["down"], weights.get("down_bias"))
        rows = rows[grouping.rows].unflatten(0, ids.shape).where(live[:, :, None], 0)
        return (rows * factors[:, :, None]).sum(1)


def activate(activation: Activation, projected: torch.Tensor, interleaved: bool) -> torch.Tensor:
    name, limit = activation.name, activation.limit
    if name == "relu2":
        return projected.relu().square()
    gate, up = (projected[:, 0::2], projected[:, 1::2]) if interleaved else projected.chunk(2, 1)
    if limit is None:
        return _PLAIN_GATES[name](gate) * up
    up = up.clamp(-limit, limit)
    if name == "swiglu_clamp_output":
        return F.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    return F.silu(gate) * up if name == "swiglu_clamp_input" else (up + 1) * gate * (gate * activation.alpha).sigmoid()


_PLAIN_GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
}


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Autocast would narrow what must stay float32."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()

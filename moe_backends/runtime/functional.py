"""`fused_experts`: the experts as a stateless function of the caller's own weights."""

import functools
import os
from typing import Any

import torch

from moe_backends.backend import Backend, Batch
from moe_backends.base.checks import INTEGERS, check_int, check_shape, check_tensor, check_tokens, check_type
from moe_backends.base.modes import constants
from moe_backends.config import DTYPES, MAX_EXPERTS, MAX_TOP_K, Activation
from moe_backends.routes import LocalRoutes, check_id_range, checked_routes
from moe_backends.runtime.discovery import VARIABLE, select
from moe_backends.runtime.operators import run_by_key
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ExpertsSpec


def fused_experts(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    activation: str | Activation = "silu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    interleaved: bool = False,
    weight_on_input: bool = False,
    backend: str | Backend | None = None,
) -> torch.Tensor:
    """Return the weighted sum of each token's experts. The weights are neither kept nor copied.

    Args:
        x: [..., H], in the dtype of `gate_up`.
        gate_up: [E, 2I, H] with the gate rows first, or [E, I, H] if the activation has no gate. It may have any
            strides, so weights stored as [E, H, 2I] can be passed as `gate_up.mT`.
        down: [E, H, I].
        ids: [T, K] integers from 0 to E-1, or -1 to add nothing.
        weights: [T, K].
        gate_up_bias, down_bias: [E, 2I] and [E, H]; both or neither.
        interleaved: `gate_up` and its bias have the gate in their even rows and up in their odd rows.
        weight_on_input: `weights` multiply the experts' input rather than their output.
    """
    check_tensor("gate_up", gate_up, DTYPES)
    dtype, device = gate_up.dtype, gate_up.device
    tensors = {"gate_up": gate_up, "down": down}
    if gate_up_bias is not None and down_bias is not None:
        tensors |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    elif gate_up_bias is not None or down_bias is not None:
        raise ValueError("pass both gate_up_bias and down_bias, or neither")
    for name, tensor in tensors.items():
        check_tensor(name, tensor, (dtype,), device)
    check_tensor("ids", ids, INTEGERS)
    if down.dim() != 3 or not ids.dim():
        name, tensor, shape = ("down", down, "[E, H, I]") if down.dim() != 3 else ("ids", ids, "[tokens, top_k]")
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {shape}")

    experts, hidden, inner, top_k = constants(*down.shape, ids.shape[-1])
    activation_args: tuple[Any, ...] = (activation,)
    if isinstance(activation, Activation):
        activation_args = constants(activation.name, activation.limit, activation.alpha)
    static: tuple[Any, ...] = (
        hidden,
        inner,
        experts,
        top_k,
        dtype,
        activation_args,
        len(tensors) > 2,
        weight_on_input,
        interleaved,
        device,
        backend,
    )
    runner = None if torch.compiler.is_compiling() else _runner(*static, os.environ.get(VARIABLE))
    key, parts = _key_and_parts(*static) if runner is None else (runner.key, runner.spec.activation.parts)

    twice = "2 * " if parts == 2 else ""
    meaning = f"[experts, {twice}intermediate, hidden] to match down {[experts, hidden, inner]}"
    check_shape("gate_up", gate_up, (experts, parts * inner, hidden), meaning)
    if gate_up_bias is not None and down_bias is not None:
        check_shape("gate_up_bias", gate_up_bias, (experts, parts * inner), f"[experts, {twice}intermediate]")
        check_shape("down_bias", down_bias, (experts, hidden), "[experts, hidden]")
    check_tokens(x, hidden, dtype, device)
    routes = LocalRoutes(*checked_routes(ids, weights, x, top_k))
    check_id_range(routes.ids, experts)
    batch = Batch(x.reshape(-1, hidden))
    y = run_by_key(key, tensors, batch, routes) if runner is None else runner.run(tensors, batch, routes)
    return y.view(x.shape)


@torch.compiler.assume_constant_result
def _key_and_parts(*static: Any) -> tuple[str, int]:
    """Return the runner's key and `Activation.parts`. It runs at trace time, so selection stays out of the graph."""
    runner = _runner(*static, os.environ.get(VARIABLE))
    return runner.key, runner.spec.activation.parts


@functools.cache
def _runner(
    hidden: int,
    inner: int,
    experts: int,
    top_k: int,
    dtype: torch.dtype,
    activation_args: tuple[Any, ...],
    bias: bool,
    weight_on_input: bool,
    interleaved: bool,
    device: torch.device,
    backend: str | Backend | None,
    variable: str | None,  # the value of MOE_BACKEND, which `select` reads, so that it is part of the cache key
) -> Runner:
    check_int("the number of experts, down.shape[0],", experts, 1, MAX_EXPERTS)
    check_int("hidden_size, down.shape[1],", hidden, 1)
    check_int("intermediate_size, down.shape[2],", inner, 1)
    check_int("top_k, ids.shape[-1],", top_k, 1, MAX_TOP_K)
    check_type("weight_on_input", weight_on_input, bool)
    check_type("interleaved", interleaved, bool)
    activation = Activation(*activation_args)
    if interleaved and activation.parts == 1:
        raise ValueError(f"interleaved=True needs a gated activation, and {activation.name!r} has no gate")
    spec = ExpertsSpec(hidden, inner, experts, top_k, dtype, activation, bias, weight_on_input, True, interleaved)
    return runner_for(select([spec], device, backend), spec, None, device)

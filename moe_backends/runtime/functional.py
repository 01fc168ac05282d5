"""`fused_experts`: the experts as a stateless function of the caller's own weights."""

import dataclasses
import functools
import os
from typing import Any

import torch

from moe_backends.backend import Backend, Batch
from moe_backends.base.checks import INTEGERS, check_int, check_out, check_shape, check_tensor, check_tokens, check_type
from moe_backends.base.modes import constants, is_free_to_read, needs_gradients
from moe_backends.config import DTYPES, MAX_EXPERTS, MAX_TOP_K, Activation
from moe_backends.quantization.formats import Quantization
from moe_backends.routes import LocalRoutes, check_id_range, checked_routes
from moe_backends.runtime.discovery import VARIABLE, select
from moe_backends.runtime.operators import run_by_key
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ExpertsSpec

_PACKED = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_FP8_VIEWS = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}
_FORMAT_FIELDS = tuple(field.name for field in dataclasses.fields(Quantization))
_Packing = tuple[tuple[str, tuple[int, ...], tuple[torch.dtype, ...]], ...]  # a name, a shape and the accepted dtypes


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
    quantization: str | Quantization | None = None,
    out: torch.Tensor | None = None,
    **qparams: torch.Tensor,
) -> torch.Tensor:
    """Return the weighted sum of each token's experts. The weights are neither kept nor copied.

    Args:
        x: [..., H], in the dtype of `gate_up`, unless that is quantized.
        gate_up: [E, 2I, H] with the gate rows first, or [E, I, H] if the activation has no gate. It may have any
            strides, so weights stored as [E, H, 2I] can be passed as `gate_up.mT`.
        down: [E, H, I].
        ids: [T, K] integers from 0 to E-1, or -1 to add nothing.
        weights: [T, K].
        gate_up_bias, down_bias: [E, 2I] and [E, H]; both or neither.
        interleaved: `gate_up` and its bias have the gate in their even rows and up in their odd rows.
        weight_on_input: `weights` multiply the experts' input rather than their output.
        quantization: The format of `gate_up` and `down`, which are then packed as in a layer's state dict.
        out: A contiguous tensor like `x`, or `x` itself, to which the result is copied. It is returned.
        qparams: The format's other tensors, such as `gate_up_scale` and `down_scale`, each with E first.
    """
    is_dense = quantization is None
    if is_dense and qparams:
        raise TypeError(
            f"fused_experts takes no {min(qparams)} for dense weights; check its name against the arguments, "
            "or pass quantization= if it is a format's tensor"
        )
    check_tensor("gate_up", gate_up, DTYPES if is_dense else _PACKED)
    device = gate_up.device
    check_tensor("down", down, (gate_up.dtype,), device)
    if not is_dense:
        check_tensor("x", x, DTYPES, device)
    dtype = gate_up.dtype if is_dense else x.dtype
    tensors: dict[str, torch.Tensor] = {}
    if gate_up_bias is not None and down_bias is not None:
        tensors |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    elif gate_up_bias is not None or down_bias is not None:
        raise ValueError("pass both gate_up_bias and down_bias, or neither")
    for name, tensor in tensors.items():
        check_tensor(name, tensor, (dtype,), device)
    check_tensor("ids", ids, INTEGERS)
    for name, tensor, is_right, shape in (
        ("down", down, down.dim() == 3, "[E, H, I]"),
        ("gate_up", gate_up, is_dense or gate_up.dim() == 3, "[E, 2I, H]"),
        ("ids", ids, ids.dim() > 0, "[tokens, top_k]"),
    ):
        if not is_right:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {shape}")

    # Packed 4-bit columns do not give the width exactly, so `_runner` derives it from the rows of gate_up.
    experts, hidden, width, top_k = constants(
        *down.shape[:2], down.shape[2] if is_dense else gate_up.shape[1], ids.shape[-1]
    )
    format_args: tuple[Any, ...] = () if is_dense else (quantization,)
    if isinstance(quantization, Quantization):
        format_args = constants(*[getattr(quantization, field) for field in _FORMAT_FIELDS])
    elif not (is_dense or isinstance(quantization, str)):
        raise TypeError(f"quantization must be a format's name or a Quantization, not {type(quantization).__name__}")
    activation_args: tuple[Any, ...] = (activation,)
    if isinstance(activation, Activation):
        activation_args = constants(activation.name, activation.limit, activation.alpha)
    static: tuple[Any, ...] = (
        hidden,
        width,
        experts,
        top_k,
        dtype,
        activation_args,
        format_args,
        len(tensors) > 0,
        weight_on_input,
        interleaved,
        device,
        backend,
    )
    runner = None if torch.compiler.is_compiling() else _runner(*static, os.environ.get(VARIABLE))
    key, parts, packing = _described(*static) if runner is None else _describe(runner)

    inner = width if is_dense else width // parts
    twice = "2 * " if parts == 2 else ""
    if is_dense:
        meaning = f"[experts, {twice}intermediate, hidden] to match down {[experts, hidden, inner]}"
        check_shape("gate_up", gate_up, (experts, parts * inner, hidden), meaning)
        tensors = {"gate_up": gate_up, "down": down, **tensors}
    else:
        tensors = _checked_packing({"gate_up": gate_up, "down": down, **qparams}, packing, experts) | tensors
    if gate_up_bias is not None and down_bias is not None:
        check_shape("gate_up_bias", gate_up_bias, (experts, parts * inner), f"[experts, {twice}intermediate]")
        check_shape("down_bias", down_bias, (experts, hidden), "[experts, hidden]")
    check_tokens(x, hidden, dtype, device)
    routes = LocalRoutes(*checked_routes(ids, weights, x, top_k))
    check_id_range(routes.ids, experts)
    if out is not None:
        check_out(out, x, needs_gradients(x, weights, *tensors.values()))
    batch = Batch(x.reshape(-1, hidden))
    y = run_by_key(key, tensors, batch, routes) if runner is None else runner.run(tensors, batch, routes)
    return y.view(x.shape) if out is None else out.copy_(y.view(x.shape))


def _checked_packing(given: dict[str, torch.Tensor], packing: _Packing, experts: int) -> dict[str, torch.Tensor]:
    """Return the tensors of quantized experts, with FP8 values and scales viewed as their bytes."""
    names, tensors = [name for name, _, _ in packing], {}
    if odd := [name for name in (*names, *given) if (name in names) != (name in given)]:
        fact = "needs" if odd[0] in names else "takes no"
        raise TypeError(f"this quantization {fact} {odd[0]}; its tensors are {', '.join(names)}")
    for name, shape, dtypes in packing:
        check_tensor(name, given[name], dtypes, given["gate_up"].device)
        check_shape(name, given[name], (experts, *shape), "[experts, ...] in the format's packed layout")
        tensors[name] = given[name] if given[name].dtype == dtypes[0] else given[name].view(dtypes[0])
    for name in ("gate_up", "down"):
        if (index := tensors.get(f"{name}_group_index")) is not None and is_free_to_read(index):
            groups = tensors[f"{name}_scale"].shape[2]
            if index.min() < 0 or index.max() >= groups:
                raise ValueError(f"{name}_group_index names a group outside 0 to {groups - 1}")
    return tensors


@functools.cache
def _describe(runner: Runner) -> tuple[str, int, _Packing]:
    """Return the runner's key, `Activation.parts`, and the layout of each tensor of a quantized format."""
    spec, packing = runner.spec, []
    for name, (shape, dtype) in spec.tensors.items() if spec.quantization else ():
        assert spec.quantization is not None
        args = spec.quantization.format.weights
        view = _FP8_VIEWS.get(args.element if name in spec.matrices else args.scale) if dtype == torch.uint8 else None
        if not name.endswith("_bias"):
            packing.append((name, shape, (dtype, view) if view else (dtype,)))
    return runner.key, spec.activation.parts, tuple(packing)


@torch.compiler.assume_constant_result
def _described(*static: Any) -> tuple[str, int, _Packing]:
    """This runs at trace time, so selection stays out of the graph."""
    return _describe(_runner(*static, os.environ.get(VARIABLE)))


@functools.cache
def _runner(
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    dtype: torch.dtype,
    activation_args: tuple[Any, ...],
    format_args: tuple[Any, ...],
    bias: bool,
    weight_on_input: bool,
    interleaved: bool,
    device: torch.device,
    backend: str | Backend | None,
    variable: str | None,  # the value of MOE_BACKEND, which `select` reads, so that it is part of the cache key
) -> Runner:
    check_int("the number of experts, down.shape[0],", experts, 1, MAX_EXPERTS)
    check_int("hidden_size, down.shape[1],", hidden, 1)
    check_int("top_k, ids.shape[-1],", top_k, 1, MAX_TOP_K)
    check_type("weight_on_input", weight_on_input, bool)
    check_type("interleaved", interleaved, bool)
    activation = Activation(*activation_args)
    if interleaved and activation.parts == 1:
        raise ValueError(f"interleaved=True needs a gated activation, and {activation.name!r} has no gate")
    quantization = Quantization(**dict(zip(_FORMAT_FIELDS, format_args, strict=False))) if format_args else None
    if interleaved and quantization:
        raise ValueError("quantized weights cannot be interleaved; put the gate's rows first")
    inner = width // activation.parts if quantization else width
    check_int("intermediate_size" if quantization else "intermediate_size, down.shape[2],", inner, 1)
    spec = ExpertsSpec(
        hidden, inner, experts, top_k, dtype, activation, bias, weight_on_input, True, interleaved, quantization
    )
    return runner_for(select([spec], device, backend), spec, None, device)

"""The specification: what a layer computes, written for reading. It shares no code with any backend.

T tokens, H hidden size, I expert width, E logical experts, K top-k. `weights` are named and shaped as the
keywords of `MoELayer.load_weights`. They are used as given, so for a quantized layer pass `layer.read_weights()`.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from moe_backends.config import Activation, MoEConfig
from moe_backends.quantization.formats import QuantArgs
from moe_backends.routes import LogicalRoutes

# For each element type: its max value, the bits after its leading one, and the smallest gap between two values.
_ELEMENTS = {"int8": (127, 7, 1), "e4m3": (448, 3, 2**-9), "e2m1": (6, 1, 0.5)}


def forward(
    config: MoEConfig,
    weights: Mapping[str, torch.Tensor],
    x: torch.Tensor,
    *,
    router_logits: torch.Tensor | None = None,
    routes: LogicalRoutes | None = None,
    updates: Mapping[str, torch.Tensor] | None = None,
    dtype: torch.dtype = torch.float64,
) -> torch.Tensor:
    """Return the layer's output for x [T, H], computed in `dtype`. Activations are quantized if the format does so.

    `updates` are a LoRA adapter's weight deltas, shaped as `gate_up` and `down`. They multiply the unquantized inputs.
    """

    def get(name: str, expert: int | slice = slice(None)) -> torch.Tensor:
        return weights[name][expert].to(x.device, dtype)

    def quantized(rows: torch.Tensor, name: str, expert: int | slice = slice(None)) -> torch.Tensor:
        quantization = config.quantizations[name.startswith("shared")]
        if quantization is None or quantization.format.inputs is None:
            return rows
        static_scale = get(f"{name}_input_scale", expert) if quantization.static_activations else None
        exact = fake_quantize_inputs(quantization.format.inputs, rows.detach().to(config.dtype), static_scale)
        return exact.to(dtype) + (rows - rows.detach())  # a straight-through estimator

    def linear(rows: torch.Tensor, name: str, expert: int | slice = slice(None)) -> torch.Tensor:
        bias = get(f"{name}_bias", expert) if f"{name}_bias" in weights else None
        return F.linear(rows, get(name, expert), bias)

    def routed(rows: torch.Tensor, name: str, expert: int, factor: torch.Tensor | int) -> torch.Tensor:
        product = linear(quantized(rows, name, expert) * factor, name, expert)
        return product + F.linear(rows * factor, updates[name][expert].to(rows)) if updates else product

    x, (activation, shared_activation) = x.to(dtype), config.activations
    if routes is None:
        logits = linear(x, "router") if router_logits is None else router_logits.to(dtype)
        routes = route(config, logits, get("selection_bias") if config.router.selection_bias else None)

    inputs = linear(x, "latent_in") if config.latent_size else x
    y = torch.zeros_like(inputs)
    for expert in routes.ids[routes.ids >= 0].unique().tolist():
        tokens, picks = torch.where(routes.ids == expert)
        weight = routes.weights[tokens, picks, None].to(dtype)
        before, after = (weight, 1) if config.router.weight_on_input else (1, weight)
        if expert < config.num_logical_experts:
            rows = routed(activate(activation, routed(inputs[tokens], "gate_up", expert, before)), "down", expert, 1)
        else:  # a zero expert
            rows = x[tokens] * before
        y = y.index_add(0, tokens, rows * after)

    if config.latent_norm_eps:
        y = y / (y.square().mean(1, True) + config.latent_norm_eps).sqrt() * get("latent_norm")
    if config.latent_size:
        y = linear(y, "latent_out")
    if config.shared_intermediate_size:
        shared = activate(shared_activation, linear(quantized(x, "shared_gate_up"), "shared_gate_up"))
        shared = linear(quantized(shared, "shared_down"), "shared_down")
        if config.shared_expert_gate:
            shared = shared * linear(x, "shared_expert_gate").sigmoid()
        y = y + shared
    return y


def route(config: MoEConfig, logits: torch.Tensor, selection_bias: torch.Tensor | None = None) -> LogicalRoutes:
    """Return each token's K experts, best first, with ties going to the lowest id.

    A logit of -inf scores 0. A row is invalid if it has a NaN, a +inf or nothing but -inf. Such a row gets the ids that
    a row of zeros would, and NaN weights.
    """
    rule = config.router
    is_invalid = (logits.isnan() | logits.isposinf()).any(1, True) | logits.isneginf().all(1, True)
    logits = torch.where(is_invalid, 0, logits)

    def score(values: torch.Tensor) -> torch.Tensor:
        if rule.scoring == "softmax":
            return values.softmax(1)
        return values.sigmoid() if rule.scoring == "sigmoid" else F.softplus(values).sqrt()

    ranking = logits if rule.chooses_on_logits else score(logits)
    if selection_bias is not None:
        ranking = ranking + selection_bias
    chosen = [_choose(config, token, row) for token, row in enumerate(ranking.tolist())]
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).reshape(-1, config.top_k)

    weights = score(logits.gather(1, ids)) if rule.score_after_top_k else score(logits).gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, True) + 1e-20)
    return LogicalRoutes(ids, torch.where(is_invalid, math.nan, weights * rule.scale))


def _choose(config: MoEConfig, token: int, ranking: list[float]) -> list[int]:
    rule, top_k = config.router, config.top_k
    if rule.force_balanced:
        return [(token * top_k + pick) % config.num_logical_experts for pick in range(top_k)]
    size, counted = len(ranking) // rule.num_groups, 2 if rule.group_score == "top2" else 1
    groups = [range(start, start + size) for start in range(0, len(ranking), size)]
    groups.sort(key=lambda group: -sum(sorted(ranking[expert] for expert in group)[-counted:]))
    eligible = [expert for group in groups[: rule.top_groups] for expert in group]
    return sorted(eligible, key=lambda expert: (-ranking[expert], expert))[:top_k]


def activate(activation: Activation, projected: torch.Tensor) -> torch.Tensor:
    """Return the activation [rows, I] of `projected`, which is [rows, 2I] with the gate first, or [rows, I] ungated."""
    if activation.name == "relu2":
        return projected.relu().square()
    gate, up = projected.chunk(2, -1)
    limit, alpha = activation.limit or math.inf, activation.alpha or 1
    if activation.name == "situ":  # both caps are smooth
        return alpha * (gate / alpha).tanh() * gate.sigmoid() * limit * (up / limit).tanh()
    up = up.clamp(-limit, limit)
    match activation.name:
        case "silu" | "swiglu_clamp_input":
            return F.silu(gate.clamp(max=limit)) * up
        case "swiglu_clamp_output":
            return F.silu(gate).clamp(max=limit) * up
        case "swiglu_oai":
            gate = gate.clamp(max=limit)
            return gate * (gate * alpha).sigmoid() * (up + 1)
        case "gelu":
            return F.gelu(gate) * up
        case "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
    raise NotImplementedError(activation.name)


def fake_quantize_inputs(args: QuantArgs, rows: torch.Tensor, static_scale: torch.Tensor | None = None) -> torch.Tensor:
    """Quantize and dequantize a projection's input [rows, depth] group by group, rounding ties to even.

    The scales and the result are float32.
    """
    max_value, groups = _ELEMENTS[args.element][0], []
    for group in rows.float().cpu().split(args.group_size if isinstance(args.group_size, int) else rows.shape[1], 1):
        amax = group.abs().amax(1, True)
        if args.scale == "e4m3":  # `static_scale` is then the global scale
            outer = amax.new_ones(()) if static_scale is None else static_scale.float().cpu()
            scale = _nearest("e4m3", (amax / (max_value * outer)).clamp(min=2**-9)).float() * outer
            scale = scale.where(amax.isfinite(), math.nan)
        elif static_scale is not None:
            scale = static_scale.float().cpu()
        elif args.scale == "e8m0":
            scale = (2 ** (amax.double().log2().floor() - math.floor(math.log2(max_value)))).float().clamp(min=2**-126)
        else:
            scale = (amax / max_value).clamp(min=2**-126)
        groups.append(_nearest(args.element, group / scale) * scale)
    return torch.cat(groups, 1).float().to(rows.device)


def _nearest(element: str, values: torch.Tensor) -> torch.Tensor:
    """Return the nearest values of an element type, in float64."""
    max_value, bits, min_gap = _ELEMENTS[element]
    values = values.clamp(-max_value, max_value).double()
    gap = (2 ** (values.abs().log2().floor() - bits)).clamp(min=min_gap)
    return (values / gap).round() * gap


def tolerance(config: MoEConfig) -> float:
    """Return the max relative L2 error of a backend. docs/quantization.md derives it for quantized activations."""
    arithmetic = 1e-5 if config.dtype == torch.float32 else 1e-2
    used = config.quantizations[: 2 if config.shared_intermediate_size else 1]
    inputs = [quantization.format.inputs for quantization in used if quantization and quantization.format.inputs]
    gap = max((1 / 2 if args.element == "e2m1" else 1 / 8 for args in inputs), default=0)
    return math.sqrt(arithmetic * (arithmetic + gap)) if gap else arithmetic


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """Return |got - want| / |want| in the L2 norm. Unlike an absolute tolerance, this fails an all-zero output."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    if got.shape != want.shape:
        raise ValueError(f"cannot compare shape {list(got.shape)} with {list(want.shape)}")
    return float((got - want).norm() / want.norm().clamp(min=1e-300))

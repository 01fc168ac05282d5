"""The conformance kit's checks of gradients, against autograd on the float64 reference."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from moe_backends import reference
from moe_backends.backend import BackendError
from moe_backends.config import MoEConfig
from moe_backends.layer import MoELayer
from moe_backends.layer.parts import keyword_for
from moe_backends.lora.factors import named_factors
from moe_backends.routes import LogicalRoutes
from moe_backends.runtime.functional import fused_experts
from moe_backends.specs import experts_specs
from moe_backends.testing.adapters import mixed_reference, random_adapter
from moe_backends.testing.checks import MODEL_SIZE
from moe_backends.testing.subject import NotApplicableError, Subject, Tensors, expect, measured_error


@torch.enable_grad()
def gradients(subject: Subject, config: MoEConfig, counts: Sequence[int] = (1, 19)) -> None:
    """Check the gradient of the input and of every parameter, through the layer's own router."""
    if config.activations[0].limit is not None:  # halfway between two values that `_trainable_layer` can produce
        activation = config.activations[0]
        config = dataclasses.replace(config, activation=dataclasses.replace(activation, limit=0.53125))
    layer, weights = _trainable_layer(subject, config)
    for tokens in counts:
        x = subject.inputs(config, tokens)[0]
        x = (x.round().clamp(-1, 1) if config.activations[0].limit else x).requires_grad_()
        exact = _exact({"x": x, **weights})
        want = reference.forward(config, exact, exact["x"])
        _compare(config, partial(layer, x), {"x": x, **_parameters(layer)}, want, exact, f"with {tokens} tokens")


@torch.enable_grad()
def odd_gradients(subject: Subject, config: MoEConfig) -> None:
    """Check idle experts, skipped routes with NaN weights and tokens, an expert that is listed twice, and no tokens."""
    layer, weights = _trainable_layer(subject, config)
    for rows in ([], [[-1, -1]], [[3, 3]], [[2, 2], [-1, -1], [0, -1]] * 7):
        ids, x = torch.tensor(rows, dtype=torch.int64).view(-1, 2), subject.inputs(config, len(rows))[0]
        x[(ids < 0).all(1).to(x.device)] = math.nan
        factors = torch.linspace(0, 1.5, ids.numel()).flip(0).view(ids.shape).masked_fill(ids < 0, math.nan)
        own = {"x": x.requires_grad_(), "routing weights": factors.to(x.device).requires_grad_()}
        exact, routes = _exact({**own, **weights}), LogicalRoutes(ids.to(x.device), own["routing weights"])
        want = reference.forward(config, exact, exact["x"], routes=LogicalRoutes(ids, exact["routing weights"]))
        tensors = own | {name: tensor for name, tensor in _parameters(layer).items() if name != "router"}
        _compare(config, partial(layer, x, routes=routes), tensors, want, exact, f"for ids {rows[-3:]}")


@torch.enable_grad()
def adapter_gradients(subject: Subject, config: MoEConfig, counts: Sequence[int] = (19,)) -> None:
    """Check a trainable adapter over frozen experts, in a batch with a frozen adapter and with none."""
    layer, weights = _trainable_layer(subject, config)
    layer.requires_grad_(False)
    frozen, trained = random_adapter(config, 5, seed=1), random_adapter(config, 12)
    adapters = {layer.add_adapter(frozen): frozen, layer.add_adapter(trained, trainable=True): trained}
    assert layer.adapters is not None
    assert layer.adapters.trainable is not None
    factors = {name: factor.requires_grad_() for name, factor in named_factors(trained).items()}
    for tokens in counts:
        (x, logits), ids = subject.inputs(config, tokens), ((torch.arange(tokens) + 2) % 3 - 1).to(subject.device)
        own = {"x": x.requires_grad_(), "logits": logits.requires_grad_()}
        exact = _exact(own)
        want = mixed_reference(config, weights, adapters, exact["x"], exact["logits"], ids)
        _compare(
            config, partial(layer, x, logits, adapter_ids=ids),
            {**own, **layer.adapters.trainable.factors}, want, exact | factors, f"with adapters and {tokens} tokens",
        )  # fmt: skip


@torch.enable_grad()
def borrowed_gradients(subject: Subject, config: MoEConfig, interleaved: bool = False, tokens: int = 19) -> None:
    """Check `fused_experts` on the caller's own tensors, both contiguous and transposed."""
    subject.skip_if_refused(dataclasses.replace(experts_specs(config)[0], borrowed=True, interleaved=interleaved))
    (given, _), (x, logits) = subject.weights(config), subject.inputs(config, tokens)
    routes, own = reference.route(config, logits), {"x": x, "gate_up": given["gate_up"], "down": given["down"]}
    own = {name: tensor.requires_grad_() for name, tensor in own.items()}
    for what, arrange in {"contiguous": torch.clone, "transposed": lambda w: w.mT.contiguous().mT}.items():

        def run(arrange: Callable[[torch.Tensor], torch.Tensor] = arrange) -> torch.Tensor:
            gate_up = torch.stack(own["gate_up"].chunk(2, 1), 2).flatten(1, 2) if interleaved else own["gate_up"]
            return fused_experts(
                x, arrange(gate_up), arrange(own["down"]), routes.ids, routes.weights,
                activation=config.activation, interleaved=interleaved, backend=subject.backend,
            )  # fmt: skip

        exact = _exact(own)
        want = reference.forward(config, exact, exact["x"], router_logits=logits.cpu())
        _compare(config, run, own, want, exact, f"for {what} weights")


def model_size_gradients(subject: Subject, config: MoEConfig) -> None:
    """Check sizes that get the tiles of real models."""
    if subject.device.type == "cpu":
        raise NotApplicableError("too slow on a CPU")
    gradients(subject, dataclasses.replace(config, **{**MODEL_SIZE, "num_logical_experts": 32}), (40, 600))


def _trainable_layer(subject: Subject, config: MoEConfig) -> tuple[MoELayer, Tensors]:
    """Return a layer and the reference's weights.

    A clamp's derivative jumps at its limit, so the rounding of a pre-activation could change a whole gradient. With a
    clamp, gate_up therefore has multiples of 1/16, which give exact pre-activations for inputs of -1, 0 and 1.
    """
    layer, weights = subject.layer(config)
    if config.activations[0].limit is not None:
        rounded = {name: (16 * tensor).round() / 16 for name, tensor in weights.items() if name.startswith("gate_up")}
        layer.load_weights(**rounded)
        weights = {**weights, **rounded}
    return layer.requires_grad_(), weights


def _parameters(layer: MoELayer) -> dict[str, torch.Tensor]:
    return {keyword_for(name): parameter for name, parameter in layer.named_parameters()}


def _exact(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().cpu().double().requires_grad_() for name, tensor in tensors.items()}


def _compare(
    config: MoEConfig, run: Callable[[], torch.Tensor], tensors: Tensors, want: torch.Tensor, exact: Tensors, what: str
) -> None:
    """Compare the output of `run` with `want`, and the gradients of `tensors` with those of their `exact` copies."""
    try:
        y = run()
    except BackendError as refusal:
        raise NotApplicableError(str(refusal)) from refusal
    limit, error = reference.tolerance(config), measured_error(y, want)
    expect(error <= limit, f"{what}, the output of a call that needs gradients is off by {error:.2g}")
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    got, again = (torch.autograd.grad(each, list(tensors.values()), direction) for each in (y, run()))
    sources = [exact[name] for name in tensors]
    if want.requires_grad:
        expected = torch.autograd.grad(want, sources, direction.cpu().double(), materialize_grads=True)
    else:
        expected = tuple(map(torch.zeros_like, sources))
    for name, gradient, repeated, wanted in zip(tensors, got, again, expected, strict=True):
        wanted = wanted.view(gradient.shape)
        error = measured_error(gradient, wanted)
        # With few tokens, the router's gradient is a difference of two sums that may nearly cancel.
        own_limit = limit * (10 if len(y) < 8 and name not in ("gate_up", "down") else 2)
        expect(
            error <= own_limit, f"{what}, the gradient of {name} is off by {error:.2g}; the limit is {own_limit:.2g}"
        )
        is_idle = ~wanted.flatten(1).any(1) if wanted.dim() > 1 and wanted.numel() else slice(0)
        expect(not gradient.cpu()[is_idle].any(), f"{what}, an unused row of {name} has a gradient")
        expect(torch.equal(gradient, repeated), f"{what}, a second gradient of {name} was not bit-identical")

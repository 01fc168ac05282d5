"""A backend under test, and the comparison of its layers with the reference."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

import torch

from moe_backends import reference
from moe_backends.backend import Backend
from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.config import MoEConfig
from moe_backends.layer import MoELayer
from moe_backends.portable.backend import PortableBackend
from moe_backends.runtime.discovery import select, wanted_device
from moe_backends.specs import ExpertsSpec, experts_specs
from moe_backends.testing.weights import random_tensors

Tensors = Mapping[str, torch.Tensor]
_PORTABLE = PortableBackend()
ERRORS: ContextVar[list[float]] = ContextVar("ERRORS")
"""If it is set, this list receives each result of `measured_error`."""


class NotApplicableError(Exception):
    """A case is skipped, not failed: the backend refuses its sizes, or the device lacks something that it needs."""


@dataclass(frozen=True)
class Subject:
    backend: Backend
    device: torch.device

    @classmethod
    def find(cls, backend: str | Backend | None = None, device: DeviceLike = None) -> Self:
        """Select a backend and a device. By default, a backend that runs only on CPUs is tested there."""
        resolved = wanted_device(backend) if device is None else resolve_device(device)
        return cls(select((), resolved, backend), resolved)

    @property
    def features(self) -> frozenset[str]:
        return self.backend.probe(self.device).features

    def skip_if_refused(self, *specs: ExpertsSpec) -> None:
        if reasons := [reason for spec in specs for reason in self.backend.refusals(spec, self.device)]:
            raise NotApplicableError(f"refused: {'; '.join(dict.fromkeys(reasons))}")

    def layer(self, config: MoEConfig) -> tuple[MoELayer, Tensors]:
        """Return a layer with random weights, and those weights in the form that the reference takes."""
        self.skip_if_refused(*experts_specs(config))
        layer, (given, stored) = MoELayer(config, self.device, self.backend), self.weights(config)
        layer.load_weights(**given)
        return layer, stored

    def weights(self, config: MoEConfig, seed: int = 0) -> tuple[Tensors, Tensors]:
        """Return random weights, and the same weights after quantization and dequantization.

        Each expert has a different magnitude, so that using another expert's scale fails.
        """
        given = random_tensors(config, self.device, seed)
        sizes = torch.linspace(0.6, 1.5, config.num_logical_experts).to(self.device, config.dtype)
        given["gate_up"] *= sizes[:, None, None]
        given["down"] /= sizes[:, None, None]
        stored = as_stored(config, given, self.device)
        if any(config.quantizations) and self.device.type != "cpu":  # only the rounding of ties may differ
            for name, tensor in as_stored(config, given, torch.device("cpu")).items():
                expect(reference.relative_error(stored[name], tensor) <= 0.02, f"this device quantizes {name} wrongly")
        return given, stored

    def inputs(self, config: MoEConfig, tokens: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """Return random x and router logits."""
        generator = torch.Generator().manual_seed(1000 * seed + tokens)
        x, logits = (
            torch.randn(tokens, width, generator=generator)
            for width in (config.hidden_size, config.counts.num_router_columns)
        )
        return x.to(self.device, config.dtype), logits.to(self.device)

    def compare(self, layer: MoELayer, weights: Tensors, *counts: int) -> None:
        """Compare with the reference at each token count: from logits, which a backend may fuse, and from routes."""
        for tokens in counts:
            x, logits = self.inputs(layer.config, tokens)
            want, before = reference.forward(layer.config, weights, x.cpu(), router_logits=logits.cpu()), x.clone()
            y = layer(x, logits)
            expect_close(layer.config, y, want, f"the output for {tokens} tokens")
            from_routes = layer(x, routes=layer.route(logits))
            expect_close(layer.config, from_routes, want, f"the output for {tokens} tokens with given routes")
            expect(torch.equal(x, before), "a call wrote to its input")
            expect(torch.equal(layer(x, logits), y), f"a second call with {tokens} tokens was not bit-identical")


def as_stored(config: MoEConfig, given: Tensors, device: torch.device) -> Tensors:
    """Return `given` after quantization on `device` and dequantization, on the CPU."""
    layer = MoELayer(config, device, _PORTABLE)
    layer.load_weights(**given)
    return layer.cpu().read_weights()


def expect(condition: object, message: str) -> None:
    """Raise `AssertionError` unless `condition` is true. Unlike `assert`, this also works under `python -O`."""
    if not condition:
        raise AssertionError(message)


def measured_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """Return the relative L2 error, and note it for the report."""
    ERRORS.get([]).append(error := reference.relative_error(got, want))
    return error


def expect_close(config: MoEConfig, got: torch.Tensor, want: torch.Tensor, what: str) -> None:
    """Check the error over all rows and then row by row, so that one wrong tile is not hidden by many right ones."""
    expect(got.dtype == config.dtype, f"{what} has dtype {got.dtype}, not {config.dtype}")
    limit, error = reference.tolerance(config), measured_error(got, want)
    expect(error <= limit, f"{what} differs from the reference by {error:.2g} in relative L2; the limit is {limit:.2g}")
    if len(want):
        sizes = want.norm(dim=1)
        errors = (got.cpu() - want).norm(dim=1) / sizes.maximum(sizes.mean()).clamp(min=1e-300)
        expect(errors.max() <= 3 * limit, f"row {int(errors.argmax())} of {what} is off by {errors.max():.2g}")

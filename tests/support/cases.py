"""Layers with known weights, and the comparison with the reference."""

import copy
import dataclasses

import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.checkpoints.schema import expected_tensors
from moe_backends.quantization.formats import FORMATS
from moe_backends.testing.weights import random_tensors

ACTIVATIONS = [
    "silu",
    "gelu",
    "gelu_tanh",
    "relu2",
    # Limits that unit-scale values reach, so that ignoring the clamp fails.
    mb.Activation("swiglu_clamp_input", limit=0.5),
    mb.Activation("swiglu_clamp_output", limit=0.5),
    mb.Activation("swiglu_oai", limit=0.75, alpha=1.3),
]

QUANTIZATIONS = [
    *map(mb.Quantization, FORMATS),
    mb.Quantization("w4a4-nvfp4", static_activations=True),
    mb.Quantization("w8a8-fp8", group_size="tensor", static_activations=True),
    mb.Quantization("w4a16", group_size=32, zero_points=True, scale_dtype=torch.float16),
    mb.Quantization("w4a16", group_size=64, zero_points=True, group_index=True),
    mb.Quantization("w8a16", group_size="channel", zero_points=True),
    mb.Quantization("w4a8", group_size="channel"),
]

EVERY_OPTION = mb.MoEConfig(
    40, 24, 6, 3,
    num_redundant_experts=2, shared_intermediate_size=20, shared_expert_gate=True, expert_bias=True,
    router=mb.RouterConfig("sigmoid", scale=2.5, num_groups=3, top_groups=2, selection_bias=True, logit_bias=True),
    dtype=torch.float32,
)  # fmt: skip


def tolerance(dtype):
    return 1e-5 if dtype == torch.float32 else 1e-2


def assert_close(got, want, limit=None):
    error = reference.relative_error(got, want)
    assert error <= (limit or tolerance(got.dtype)), f"relative error {error:.2e}"


@dataclasses.dataclass(frozen=True)
class Target:
    """A backend on a device."""

    backend: object
    device: torch.device

    def layer(self, config, weights=None):
        """Return a loaded layer and its weights, which are random unless given."""
        weights = random_tensors(config, self.device) if weights is None else weights
        layer = mb.MoELayer(config, self.device, self.backend)
        layer.load_weights(**weights)
        return layer, weights

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(*shape).to(self.device, dtype)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def routes(self, ids, weights):
        return mb.LogicalRoutes(self.tensor(ids), self.tensor(weights))

    def check(self, config, tokens):
        """Compare a random layer with the reference."""
        layer, weights = self.layer(config)
        x = self.randn(tokens, config.hidden_size, dtype=config.dtype)
        logits = self.randn(tokens, config.counts.num_router_columns)
        y = layer(x, router_logits=logits)
        assert y.dtype == config.dtype
        weights = layer.read_weights() if config.quantization else weights
        assert_close(y, reference.forward(config, weights, x, router_logits=logits), reference.tolerance(config))
        return layer, weights, x

    def probe(self, tokens=1, **options):
        """Return a layer whose output is easy to predict, with its weights and its input.

        For that input, expert e writes e + 1 to column 0, and the shared expert writes 10.
        """
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_logical_experts": 4, "top_k": 2}
        config = mb.MoEConfig(**{**sizes, "dtype": torch.float32, **options})
        weights = {name: torch.zeros(shape) for name, (shape, _) in expected_tensors(config).items()}
        weights["gate_up"][:, 0, 0], weights["gate_up"][:, config.intermediate_size, 0] = 32, 1 / 32
        weights["down"][:, 0, 0] = torch.arange(config.num_logical_experts) + 1
        if config.shared_intermediate_size:
            weights["shared_gate_up"][0, 0], weights["shared_gate_up"][config.shared_intermediate_size, 0] = (
                32,
                1 / 32,
            )
            weights["shared_down"][0, 0] = 10
        x = torch.zeros(tokens, config.hidden_size, dtype=config.dtype, device=self.device)
        x[:, 0] = 1
        return *self.layer(config, weights), x


def with_platform(kernels, **members):
    """Return the Triton backend's target with some members of its platform replaced."""
    backend, platform = copy.copy(kernels.backend), kernels.backend.platform(kernels.device)
    vars(platform).update(members)
    backend.platform = lambda device: platform
    return Target(backend, kernels.device)


def column(y):
    """Return column 0 of the output of a `Target.probe` layer, and check that the other columns are zero."""
    assert not y[:, 1:].any()
    return y[:, 0].tolist()

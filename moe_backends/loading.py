"""The logical tensors that a layer loads, and the checks that they pass before anything is written."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from moe_backends.checks import FLOATS, check_shape, check_tensor
from moe_backends.config import Activation, MoEConfig


class Expected(NamedTuple):
    shape: tuple[int, ...]
    meaning: str


_SWITCHES = {
    "gate_up_bias": "expert_bias=True",
    "down_bias": "expert_bias=True",
    "router_bias": "RouterConfig(logit_bias=True)",
    "selection_bias": "RouterConfig(selection_bias=True)",
    "shared_gate_up": "shared_intermediate_size",
    "shared_down": "shared_intermediate_size",
    "shared_expert_gate": "shared_expert_gate=True",
}


def expected_tensors(config: MoEConfig) -> dict[str, Expected]:
    """Every tensor that `config` has a place for, by its keyword in `MoELayer.load_weights`."""
    experts, hidden, inner = config.num_logical_experts, config.hidden_size, config.intermediate_size
    columns, shared = config.counts.num_router_columns, config.shared_intermediate_size
    parts = Activation.of(config.activation).parts
    twice = "2 * " if parts == 2 else ""
    tensors = {
        "gate_up": Expected((experts, parts * inner, hidden), f"[logical experts, {twice}intermediate, hidden]"),
        "down": Expected((experts, hidden, inner), "[logical experts, hidden, intermediate]"),
        "router": Expected((columns, hidden), "[logical + zero experts, hidden]"),
    }
    if config.expert_bias:
        tensors["gate_up_bias"] = Expected((experts, parts * inner), f"[logical experts, {twice}intermediate]")
        tensors["down_bias"] = Expected((experts, hidden), "[logical experts, hidden]")
    if config.router.logit_bias:
        tensors["router_bias"] = Expected((columns,), "[logical + zero experts]")
    if config.router.selection_bias:
        tensors["selection_bias"] = Expected((columns,), "[logical + zero experts]")
    if shared:
        tensors["shared_gate_up"] = Expected((parts * shared, hidden), f"[{twice}shared intermediate, hidden]")
        tensors["shared_down"] = Expected((hidden, shared), "[hidden, shared intermediate]")
    if config.shared_expert_gate:
        tensors["shared_expert_gate"] = Expected((1, hidden), "[1, hidden]")
    return tensors


def check_tensors(config: MoEConfig, tensors: Mapping[str, torch.Tensor]) -> None:
    expected = expected_tensors(config)
    for name, tensor in tensors.items():
        if name not in expected:
            raise ValueError(f"{name} was given but this config has no place for it; set {_SWITCHES[name]}")
        check_tensor(name, tensor, FLOATS)
        check_shape(name, tensor, *expected[name])
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device and has no values")
        if name == "selection_bias" and not tensor.isfinite().all():
            raise ValueError("selection_bias holds NaN or infinity, which would leave the experts unranked")


def mark_empty(tensor: torch.Tensor) -> None:
    """Start each row of the first dimension with NaN. The mark goes wherever the tensor does, into a file too."""
    if tensor.is_floating_point():
        _marks(tensor).fill_(torch.nan)


def holds_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or (tensor.is_floating_point() and _marks(tensor).isnan().all()))


def _marks(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 1 else _marks(tensor[:, 0])


def random_tensors(config: MoEConfig, device: torch.device, seed: int = 0) -> dict[str, torch.Tensor]:
    """Values for `expected_tensors` in the layer's dtype, scaled so that unit inputs give unit outputs."""
    generator = torch.Generator(device).manual_seed(seed)
    return {
        name: torch.empty(shape, dtype=config.dtype, device=device).normal_(
            std=0.25 if name.endswith("bias") else shape[-1] ** -0.5, generator=generator
        )
        for name, (shape, _) in expected_tensors(config).items()
    }

"""A layer's parts, as the functions that load, save and change it take them."""

from typing import NamedTuple

import torch

from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.expert_map import ExpertMap
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import Unloaded
from moe_backends.parallel.rank_layout import RankLayout
from moe_backends.parallel.ranks import Ranks


class Parts(NamedTuple):
    """A function may write to these parts in place. Only `MoELayer` replaces one."""

    config: MoEConfig
    device: torch.device
    ranks: Ranks
    layout: RankLayout
    router: Router
    expert_map: ExpertMap
    experts: GroupedExperts
    shared: GroupedExperts | None
    adapters: AdapterPool | None
    unloaded: Unloaded

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the layer's own tensors, not copies, by their keys in its state dict."""
        modules = {"gates": self.router, "slot_map": self.expert_map, "experts": self.experts, "shared": self.shared}
        states = {name: module.state_dict() for name, module in modules.items() if module is not None}
        return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}

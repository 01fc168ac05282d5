"""A layer's parts, as the functions that load, save and change it take them."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from moe_backends.backend import Weights
from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.expert_map import ExpertMap
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.latent import Latent
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import Unloaded, mark_unloaded
from moe_backends.parallel.rank_layout import RankLayout
from moe_backends.parallel.ranks import Ranks
from moe_backends.parallel.token_dispatcher import TokenDispatcher


class Parts(NamedTuple):
    """A function may write to these parts in place. Only `MoELayer` replaces one."""

    config: MoEConfig
    device: torch.device
    ranks: Ranks
    dispatcher: TokenDispatcher
    router: Router
    expert_map: ExpertMap
    experts: GroupedExperts
    shared: GroupedExperts | None
    adapters: AdapterPool | None
    unloaded: Unloaded
    latent: Latent | None

    @property
    def layout(self) -> RankLayout:
        return self.dispatcher.layout

    @property
    def modules(self) -> dict[str, Router | GroupedExperts | Latent]:
        """The modules that have weights, by their names in the state dict."""
        shared = {} if self.shared is None else {"shared": self.shared}
        latent = {} if self.latent is None else {"latent": self.latent}
        return {"gates": self.router, "experts": self.experts, **shared, **latent}

    @contextlib.contextmanager
    def writing(self, names: Collection[str]) -> Iterator[None]:
        """Wrap writes to the tensors `names` that could be undone only from a second copy of them.

        If the writes do not finish, those tensors count as not loaded, so the layer refuses calls. Otherwise what was
        loaded before still is.
        """
        loaded = set(names) - set(self.unloaded.names)
        try:
            self.unloaded.add(names)
            yield
        except BaseException as error:
            self.mark_unloaded(names)
            error.add_note(f"The layer was left with half-written tensors. Load these again: {', '.join(names)}.")
            raise
        self.unloaded.remove(loaded)

    def mark_unloaded(self, names: Collection[str]) -> None:
        """Make calls refuse to run without these tensors. A captured graph checks nothing, so it must give NaN."""
        self.unloaded.add(names)
        for key, tensor in self.tensors().items() if names else ():
            # The GPU kernels read NVFP4's marked block scale as a number, so its global scale is marked too.
            if any(keyword_for(key).removesuffix(suffix) in names for suffix in ("", "_scale", "_global")):
                mark_unloaded(tensor)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that the layer owns, not copies, by their keys in its state dict."""
        return self._by_key(lambda experts: {name: tensor.detach() for name, tensor in experts.weights.items()})

    def stored(self) -> dict[str, torch.Tensor]:
        """As `tensors`, but repacked experts have meta tensors with the keys and shapes of the state dict."""
        return self._by_key(lambda experts: experts.stored)

    def state(self) -> dict[str, torch.Tensor]:
        """As `tensors`, but repacked experts have the copies that the state dict has."""
        return self._by_key(GroupedExperts.state_dict)

    def _by_key(self, of_repacked: Callable[[GroupedExperts], Weights]) -> dict[str, torch.Tensor]:
        states = {
            name: of_repacked(each) if isinstance(each, GroupedExperts) and each.is_repacked else each.state_dict()
            for name, each in {**self.modules, "slot_map": self.expert_map}.items()
        }
        return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    def adapter_tensors(self) -> dict[str, torch.Tensor]:
        """Return the factors of the trainable adapter, by their keys in the layer's state dict."""
        return {} if self.adapters is None else dict(self.adapters.named_parameters("adapters"))

    def borrowed_tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that the layer borrows, by the keys that they would have if it owned them."""
        borrowed = {name: module.weights for name, module in self.modules.items() if module.lender}
        return {f"{name}.{key}": tensor for name, tensors in borrowed.items() for key, tensor in tensors.items()}


def layers_in(model: nn.Module) -> list[tuple[str, Any]]:
    """Return each `MoELayer` in `model` with its name, for code that may not import that class."""
    return [(name, m) for name, m in model.named_modules() if isinstance(m._modules.get("slot_map"), ExpertMap)]


def keyword_for(key: str) -> str:
    """Return the keyword of `load_weights` for a key of the state dict."""
    return key.removeprefix("experts.").removeprefix("gates.").removeprefix("latent.").replace("shared.", "shared_")

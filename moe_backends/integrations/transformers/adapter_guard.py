"""What is checked before each call of a decoder layer that has adapters from `load_adapter`."""

from typing import Any

import torch
from torch import nn

from moe_backends.integrations.transformers.accelerated import AcceleratedBlock
from moe_backends.integrations.transformers.stock import Ref, unwrap
from moe_backends.lora import LayerAdapter


class AdapterGuard:
    """A forward pre-hook. It is on the decoder layer because a block may get its tokens as one flat list."""

    def __init__(self, block: AcceleratedBlock, host: str, model: nn.Module) -> None:
        path = host if block.stock.block else host.rpartition(".experts")[0]
        self._block, self._parent = block, Ref(model.get_submodule(path))
        self._compared: object = None

    def __call__(self, decoder: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        ids, batch = self._block.adapter_ids, len(arguments[0] if arguments else keywords["hidden_states"])
        if ids is not None and len(ids) not in (1, batch):
            raise ValueError(
                f"adapters were selected for {len(ids)} sequences, and the batch has {batch}; each beam counts as one"
            )
        if "base_layer" in self._parent.get()._modules["experts"]._modules:
            self._apply_once()

    @torch.compiler.disable
    @torch.no_grad()
    def _apply_once(self) -> None:
        """Remove PEFT's wrapper from the experts if it has the same adapters as the layer, so that none counts twice.

        Users load one folder both ways: with PEFT for attention, and here for the experts.
        """
        block, parent = self._block, self._parent.get()
        wrappers = [each for each in parent.experts.modules() if hasattr(each, "parameter_name")]
        adapters = [(wrapper, name) for wrapper in wrappers for name in getattr(wrapper, "lora_A", ())]
        state = [(id(wrapper), name) for wrapper, name in adapters], list(block.adapter_samples)
        if state == self._compared:
            return
        is_ours = [self._is_ours(wrapper, name) for wrapper, name in adapters]
        if any(is_ours) and not all(is_ours):
            raise RuntimeError(
                "PEFT has several adapters for these experts, and only some were given to load_adapter too, which "
                "would apply those twice; load all of them with load_adapter, or none"
            )
        if any(is_ours):
            parent.experts = unwrap(parent.experts)
        self._compared = state

    def _is_ours(self, wrapper: Any, name: str) -> bool:
        lender = self._block.weights.lenders["experts"]
        role = lender.stock[f"experts.{wrapper.parameter_name}"].role
        theirs = _sample(lender.view(role, wrapper.get_delta_weight(name))[0])
        ours = [samples[role.keyword] for samples in self._block.adapter_samples.values() if role.keyword in samples]
        return any(each.shape == theirs.shape and (each - theirs).norm() < 0.02 * each.norm() for each in ours)


def samples_of(adapter: LayerAdapter) -> dict[str, torch.Tensor]:
    """Return a few values that identify the adapter's update to each of the first expert's matrices."""
    updates = {name: f.scale * f.b[0].float() @ f.a[0].float() for name, f in adapter.projections.items()}
    groups = {"down": [updates.pop("down")] if "down" in updates else [], "gate_up": list(updates.values())}
    return {name: _sample(torch.cat(group)) for name, group in groups.items() if group}


def _sample(update: torch.Tensor) -> torch.Tensor:
    """The sums are sorted, so that it makes no difference whether gate and up are interleaved."""
    return update.detach().float().sum(1).sort().values.cpu()

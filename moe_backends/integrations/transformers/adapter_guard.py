"""What is checked before each call of a decoder layer that has adapters from `load_adapter`."""

import warnings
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
        self.remove_duplicate()

    def remove_duplicate(self) -> None:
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
        elif block.layer.adapters and block.layer.adapters.trainable:
            warnings.warn(
                "PEFT has an adapter for the experts too, so both apply, and lora.from_model cannot save them "
                "together; leave the experts out of PEFT's target_parameters and target_modules",
                stacklevel=1,
            )
        self._compared = state

    def _is_ours(self, wrapper: Any, name: str) -> bool:
        lender = self._block.weights.lenders["experts"]
        role = lender.stock[f"experts.{wrapper.parameter_name}"].role
        theirs = _sample(lender.view(role, wrapper.get_delta_weight(name)).sum(2, dtype=torch.float32).sum(0))
        ours = [samples[role.keyword] for samples in self._block.adapter_samples.values() if role.keyword in samples]
        return any(each.shape == theirs.shape and (each - theirs).norm() < 0.02 * each.norm() for each in ours)


def remove_duplicates(model: nn.Module) -> None:
    """Do now what the next call would, so that an optimizer or DDP never sees PEFT's copy of the experts' adapter."""
    for hook in [hook for module in model.modules() for hook in module._forward_pre_hooks.values()]:
        if isinstance(hook, AdapterGuard):
            hook.remove_duplicate()


@torch.no_grad()
def samples_of(adapter: LayerAdapter) -> dict[str, torch.Tensor]:
    """Return a few values that identify the adapter's update to each matrix: the sum of each row, over all experts.

    One expert would not do, since an expert that got no tokens in training has no update.
    """
    updates = {
        name: (f.scale * f.b.float() @ f.a.float().sum(2, True)).expand(adapter.num_logical_experts, -1, -1).sum((0, 2))
        for name, f in adapter.projections.items()
    }
    groups = {"down": [updates.pop("down")] if "down" in updates else [], "gate_up": list(updates.values())}
    return {name: _sample(torch.cat(group)) for name, group in groups.items() if group}


def _sample(sums: torch.Tensor) -> torch.Tensor:
    """The sums are sorted, so that it makes no difference whether gate and up are interleaved."""
    return sums.sort().values.cpu()

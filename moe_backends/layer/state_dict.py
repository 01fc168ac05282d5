"""A layer's state dict: what it records beside the tensors, and the checks before one is loaded."""

from typing import Any

import torch

from moe_backends.base.checks import FLOATS, INTEGERS, check_shape, check_tensor
from moe_backends.checkpoints.schema import check_tensors, expected_tensors
from moe_backends.layer.experts import ExpertBank
from moe_backends.layer.lifecycle import LayerState
from moe_backends.layer.marks import holds_values
from moe_backends.parallel.placement import Placement, default_placement

_PACKING_VERSION = 1
_SHARE_VERSION = 1
_RECORDS = {"packing": "version and group sizes", "share": "version, slots and spans of the width"}


class LayerStateDicts(LayerState):
    """The part of `MoELayer` that saves and restores. Each rank of a parallel layer has a state dict of its own."""

    def _records(self) -> dict[str, list[int]]:
        """What the tensors' shapes leave open: how they are packed, and which rank's they are."""
        sizes = [quantization and quantization.group_size for quantization in self.config.quantizations]
        slots = self._share.holders[self._share.holder]
        spans = [edge for shard in self._share.shards for edge in (shard.start, shard.end)]
        return {
            "packing": [_PACKING_VERSION, *(size if isinstance(size, int) else 0 for size in sizes)],
            "share": [_SHARE_VERSION, slots.start, slots.stop, *spans],
        }

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        is_needed = {"packing": any(self.config.quantizations), "share": not self._ranks.is_alone}
        for name, values in self._records().items():
            if is_needed[name]:
                destination[prefix + name] = torch.tensor(values, device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        """Runs before the tensors are copied. It takes the saved placement, which gives their order."""
        with self._ranks.together("loading a state dict", self.device):
            keys = [key for key in self.state_dict() if key not in _RECORDS]
            state = {key: state_dict[prefix + key] for key in keys if prefix + key in state_dict}
            placement = self._checked_placement(state, prefix)
            for name, values in self._records().items():
                if (saved := state_dict.pop(prefix + name, None)) is not None and saved.tolist() != values:
                    raise ValueError(
                        f"{prefix}{name} has the {_RECORDS[name]} {saved.tolist()}; this layer has {values}"
                    )

        if metadata.get("assign_to_params_buffers"):  # the tensors will bring their own dtype and device
            for weight in [tensor for key, tensor in state.items() if key.startswith("experts.")][:1]:
                self.to(self.config.dtype if self.config.quantization else weight.dtype)
                (self.to_empty if self.device.type == "meta" else self.to)(device=weight.device)
            own = self.state_dict()
            state_dict |= {prefix + key: tensor.to(own[key]) for key, tensor in state.items()}
        self.rebalance(placement)
        holds = {_keyword(key): holds_values(state.get(f"{key}_scale", tensor)) for key, tensor in state.items()}
        names = expected_tensors(self.config)
        self._unloaded = tuple(name for name in names if not holds.get(name, name not in self._unloaded))
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    def _checked_placement(self, state: dict[str, torch.Tensor], prefix: str) -> Placement:
        own, ranks = self.state_dict(), self.placement.num_ranks
        packed = {key for key, _ in self.named_buffers() if key.startswith(("experts.", "shared."))}
        for key, tensor in state.items():
            dtypes = (own[key].dtype,) if key in packed else FLOATS if own[key].is_floating_point() else INTEGERS
            check_tensor(prefix + key, tensor, dtypes)
            check_shape(prefix + key, tensor, own[key].shape, "as in this layer")
        for name, bank in self.named_children():
            if isinstance(bank, ExpertBank):
                bank.check_state(state, f"{name}.")
        ids = state.get("slot_map.logical_ids")
        placement = self.placement if ids is None else Placement(ids.long(), ranks)
        self.slot_map.check(placement)
        has_experts = any(key.startswith("experts.") for key in state)
        if has_experts and ids is None and placement != default_placement(self.config.counts, ranks):
            raise ValueError(f"the layer was rebalanced, so the experts' order needs {prefix}slot_map.logical_ids")
        if (bias := state.get("gates.selection_bias")) is not None and holds_values(bias):
            check_tensors(self.config, {"selection_bias": bias})
        return placement


def _keyword(key: str) -> str:
    """The keyword of `load_weights` for a key of the state dict."""
    return key.removeprefix("experts.").removeprefix("gates.").replace("shared.", "shared_")

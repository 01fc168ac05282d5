"""Weights into and out of a layer, as logical tensors or from a checkpoint."""

import os
from typing import Any, Self

import torch

from moe_backends.backend import Backend
from moe_backends.devices import DeviceLike, resolve_device
from moe_backends.gates import Gates
from moe_backends.loading import check_tensors
from moe_backends.state import LayerState

_ROUTED = ("gate_up", "down", "gate_up_bias", "down_bias", "gate_up_input_scale", "down_input_scale")
_SHARED = {f"shared_{name}": name for name in _ROUTED}
EXPERT_TENSORS = (*_ROUTED, *_SHARED, "shared_expert_gate")


class LayerWeights(LayerState):
    """The part of `MoELayer` that loads."""

    @torch.no_grad()
    def load_weights(
        self,
        *,
        gate_up: torch.Tensor | None = None,
        down: torch.Tensor | None = None,
        router: torch.Tensor | None = None,
        selection_bias: torch.Tensor | None = None,
        router_bias: torch.Tensor | None = None,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        shared_gate_up: torch.Tensor | None = None,
        shared_down: torch.Tensor | None = None,
        shared_expert_gate: torch.Tensor | None = None,
        **input_scales: torch.Tensor,
    ) -> None:
        """Copy in whole logical tensors, from any device and float dtype. Those left out keep their values.

        `gate_up` is [E, 2I, H] with the gate rows first, or [E, I, H] if the activation has no gate, and `down`
        is [E, H, I]. Writes are in place, so captured graphs see them, and start only once all have been checked.
        A quantized layer rounds them one expert at a time. With static activations it also needs
        `gate_up_input_scale` and `down_input_scale`, each [E], and the same with `shared_` in front, each [1].
        """
        keywords = {**locals(), **input_scales, "self": None, "input_scales": None}
        given = {name: tensor for name, tensor in keywords.items() if tensor is not None}
        check_tensors(self.config, given)
        if self.device.type == "meta":
            raise ValueError("the layer is on the meta device; call layer.to_empty(device=...) before loading")
        own = {tensor.untyped_storage().data_ptr() for tensor in self.state_dict().values()}
        given = {name: t.clone() if t.untyped_storage().data_ptr() in own else t for name, t in given.items()}
        for logical_id, slots in enumerate(self.slot_map.slots_of_each):
            self.experts.load({name: given[name][logical_id] for name in _ROUTED if name in given}, slots)
        if self.shared is not None:
            shared = {part: given[name] for name, part in _SHARED.items() if name in given}
            self.shared.load({part: t[0] if part.endswith("_scale") else t for part, t in shared.items()}, [0])
        for name in given.keys() & Gates.NAMES:
            getattr(self.gates, name).copy_(given[name])
        self._unloaded = tuple(name for name in self._unloaded if name not in given)

    def read_weights(self) -> dict[str, torch.Tensor]:
        """Copies of the loaded tensors, named as in `load_weights`. Quantized ones are expanded to float32.

        Loading those again would round them again; a state dict keeps a quantized layer exactly.
        """
        tensors = self.experts.read(self.slot_map.serving_slots)
        if self.shared is not None:
            shared = self.shared.read([0])
            tensors |= {f"shared_{name}": t if name.endswith("_scale") else t[0] for name, t in shared.items()}
        tensors |= {name: tensor.clone() for name, tensor in self.gates.state_dict().items()}
        return {name: tensor for name, tensor in tensors.items() if name not in self._unloaded}

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        layer: int = 0,
        device: DeviceLike = None,
        *,
        backend: str | Backend | None = None,
        parallel: None = None,
        **overrides: Any,
    ) -> Self:
        """The MoE block of decoder layer number `layer`, from a folder or a hub id, read one expert at a time.

        `overrides` replace fields of its config. By default `dtype` and `quantization` are the checkpoint's. A
        `quantization` is applied to dense weights; those already quantized stay as they are, or are refused.
        """
        from moe_backends.checkpoints.reader import LayerReader

        if resolve_device(device).type == "meta":
            raise ValueError("the meta device holds no values; name a real one, or use MoEConfig.from_pretrained")
        reader = LayerReader(model, layer, overrides)
        self = cls(reader.config, device, backend, parallel)
        self.load_weights(**reader.gates())
        with torch.no_grad():
            for logical_id, slots in enumerate(self.slot_map.slots_of_each):
                self.experts.load(reader.expert(logical_id), slots)
            if self.shared is not None:
                self.shared.load(reader.shared_expert(), [0])
        self._unloaded = tuple(name for name in self._unloaded if name in Gates.NAMES)
        return self

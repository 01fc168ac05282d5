"""Weights into and out of a layer, as logical tensors or from a checkpoint."""

import os
import zlib
from typing import TYPE_CHECKING, Any, Self

import torch

from moe_backends.backend import Backend
from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.checkpoints.schema import ROUTED, check_tensors
from moe_backends.layer.router import Gates
from moe_backends.layer.state_dict import LayerStateDicts
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.ranks import Ranks

if TYPE_CHECKING:
    from moe_backends.checkpoints.reader import LayerReader

_SHARED = {f"shared_{name}": name for name in ROUTED}
EXPERT_TENSORS = (*ROUTED, *_SHARED, "shared_expert_gate")


class LayerWeights(LayerStateDicts):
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
        Each rank of a parallel layer is given the whole tensors, and keeps its part.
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
        for logical_id, slots in self.slot_map.slots_of_each.items():
            self.experts.load({name: given[name][logical_id] for name in ROUTED if name in given}, slots)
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
        if self._ranks.expert.size * self._ranks.tensor.size > 1:
            raise RuntimeError("no rank of a parallel layer has whole tensors to read; state_dict() gives its part")
        tensors = self.experts.read([slots[0] for _, slots in sorted(self.slot_map.slots_of_each.items())])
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
        parallel: Parallel | None = None,
        **overrides: Any,
    ) -> Self:
        """The MoE block of decoder layer number `layer`, from a folder or a hub id, read one expert at a time.

        `overrides` replace fields of its config. By default `dtype` and `quantization` are the checkpoint's. A
        `quantization` is applied to dense weights; those already quantized stay as they are, or are refused.
        Each rank of a parallel layer reads its own part.
        """
        from moe_backends.checkpoints.reader import LayerReader

        device, ranks = resolve_device(device), Ranks(parallel)
        if device.type == "meta":
            raise ValueError("the meta device holds no values; name a real one, or use MoEConfig.from_pretrained")
        with ranks.together("opening a checkpoint", device) as facts:
            reader = LayerReader.open(model, layer, overrides, ranks.expert.size, ranks.expert.rank)
            facts["layer"] = layer
        if len(set(ranks.gather(str(reader.config.quantizations), device))) > 1:  # such as a group index in only some
            with ranks.together("opening a checkpoint", device):
                reader = LayerReader.open(model, layer, overrides)
        return cls(reader.config, device, backend, parallel)._read(reader)

    def _read(self, reader: "LayerReader") -> Self:
        with self._ranks.together("reading a checkpoint", self.device) as facts, torch.no_grad():
            self.load_weights(**(gates := reader.gates()))
            if gates and not self._ranks.is_alone:
                facts["the checkpoint, by its router's checksum"] = zlib.crc32(
                    gates["router"].float().numpy().tobytes()
                )
            for logical_id, slots in self.slot_map.slots_of_each.items():
                self.experts.load(reader.expert(logical_id, self.experts.shard), slots)
            if self.shared is not None:
                self.shared.load(reader.shared_expert(self.shared.shard), [0])
        self._unloaded = tuple(name for name in self._unloaded if name in Gates.NAMES)
        return self

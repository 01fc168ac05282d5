"""Adapters into and out of a layer."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from moe_backends.base.checks import INTEGERS, check_int, check_tensor, check_type
from moe_backends.base.modes import is_free_to_read
from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool, columns_of, needed
from moe_backends.layer.loading import LayerWeights
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.runtime.discovery import select
from moe_backends.runtime.runner import runner_for
from moe_backends.specs import ADAPTER_RANK_STEP, MAX_ADAPTER_RANK


class LayerAdapters(LayerWeights):
    """The part of `MoELayer` that holds adapters. Every rank of a parallel layer must make the same calls."""

    @torch.no_grad()
    def reserve_adapters(self, rank: int) -> None:
        """Make room for adapters whose ranks add up to `rank`. Do so before capturing a call with `adapter_ids`."""
        with self._ranks.together("reserving adapters", self.device) as facts:
            facts["the rank"] = rank
            pool = self._with_room(rank)
        self.adapters = pool

    @torch.no_grad()
    def add_adapter(self, adapter: LayerAdapter) -> int:
        """Copy it in, in the layer's dtype. Returns its slot for `adapter_ids`, which is the lowest that is free."""
        parts = self.config.activations[0].parts
        with self._ranks.together("adding an adapter", self.device) as facts:
            columns = columns_of(_fitted(adapter, self.config), parts)
            facts["the adapter's ranks"] = counts = needed(columns)
            totals = {
                name: count + (self.adapters.in_use(name) if self.adapters else 0) for name, count in counts.items()
            }
            pool = self._with_room(max(-(-totals["gate_up"] // parts), totals["down"]))
        own = self._share.holders[self._share.holder]
        slot = pool.add(columns, self.placement.logical_ids[own.start : own.stop], self.experts.shard)
        self.adapters = pool
        return slot

    @torch.no_grad()
    def remove_adapter(self, slot: int) -> None:
        """Its slot and its room go to later ones."""
        with self._ranks.together("removing an adapter", self.device) as facts:
            facts["the slot"] = slot
            check_int("slot", slot, 0)
            self._check_slots({slot})
        assert self.adapters is not None
        self.adapters.remove(slot)

    def _with_room(self, rank: int) -> AdapterPool:
        check_int("the summed rank of a layer's adapters", rank, 1, MAX_ADAPTER_RANK)
        old, base = self.adapters, self.experts.runner
        if old is not None and rank <= old.runner.spec.adapter_rank:
            return old
        if old is not None and old.is_captured:
            raise RuntimeError(
                f"the adapters need a summed rank of {rank}, and a graph was captured with room for "
                f"{old.runner.spec.adapter_rank}; remove one, or call reserve_adapters before capturing"
            )
        spec = dataclasses.replace(base.spec, adapter_rank=-(-rank // ADAPTER_RANK_STEP) * ADAPTER_RANK_STEP)
        select([spec], self.device, base.backend)
        with torch.inference_mode(False):
            return AdapterPool(runner_for(base.backend, spec, base.router_spec, self.device), old)

    def _checked_adapter_ids(self, ids: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor | None:
        """int32 [T]. Ranks that exchange tokens all send ids, whichever of them has any."""
        if ids is None:
            is_expected = self._share.exchanges and self.adapters is not None
            return x.new_full([x.shape[:-1].numel()], -1, dtype=torch.int32) if is_expected else None
        check_tensor("adapter_ids", ids, INTEGERS, self.device)
        if ids.shape != x.shape[:-1] and ids.shape != (x.shape[:-1].numel(),):
            raise ValueError(
                f"adapter_ids has shape {list(ids.shape)}; it needs one for each token, {list(x.shape[:-1])}"
            )
        if is_free_to_read(ids):
            self._check_slots(set(ids.unique().tolist()) - {-1})
        elif ids.is_cuda and self.adapters and not torch.compiler.is_compiling():
            self.adapters.is_captured |= torch.cuda.is_current_stream_capturing()
        return ids.flatten() if ids.dtype == torch.int32 else ids.flatten().long().clamp(-2, 2**30).int()

    def _check_slots(self, slots: set[int]) -> None:
        known = self.adapters.slots if self.adapters else set()
        if empty := slots - known:
            raise ValueError(f"slot {min(empty)} holds no adapter; those in use are {sorted(known)}")


def _fitted(adapter: LayerAdapter, config: MoEConfig) -> LayerAdapter:
    """Checked against the layer, and with zeros for the experts after a partial one's last."""
    check_type("adapter, such as lora.load(folder).layers[0],", adapter, LayerAdapter)
    activation, experts, count = config.activations[0], config.num_logical_experts, adapter.num_logical_experts
    if count > experts or (count < experts and not adapter.is_partial):
        raise ValueError(f"the adapter for {adapter.name} has {count} experts, and this layer {experts}")
    if adapter.gate and activation.parts == 1:
        raise ValueError(f"the adapter for {adapter.name} has a gate, and experts with {activation.name} have none")
    if adapter.order_is_guessed and activation.name == "swiglu_oai":
        raise ValueError(
            f"nothing says whether gate and up take turns in the adapter for {adapter.name}, as they do in gpt-oss; "
            "load it with interleaved=True or False"
        )
    for name, factors in adapter.projections.items():
        found, sizes = [factors.b.shape[1], factors.a.shape[2]], [config.intermediate_size, config.hidden_size]
        if found != (wanted := sizes[::-1] if name == "down" else sizes):
            raise ValueError(f"the adapter for {adapter.name} makes {name} {found}, and in this layer it is {wanted}")
        if not (
            math.isfinite(factors.scale) and all(t.to(config.dtype).isfinite().all() for t in (factors.a, factors.b))
        ):
            raise ValueError(
                f"the adapter for {adapter.name} has a value in {name} that is not finite in {config.dtype}"
            )
    if count == experts:
        return adapter

    def padded(factor: torch.Tensor) -> torch.Tensor:
        return F.pad(factor.expand(count, -1, -1), (0, 0, 0, 0, 0, experts - count))

    given = adapter.gate, adapter.up, adapter.down
    gate, up, down = (each and Factors(padded(each.a), padded(each.b), each.scale) for each in given)
    return LayerAdapter(experts, gate, up, down)

"""Adding LoRA adapters to a layer and removing them."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from moe_backends.base.checks import check_int, check_type
from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool, check_slots, column_counts, columns_of
from moe_backends.layer.parts import Parts
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.runtime.discovery import select
from moe_backends.runtime.runner import runner_for
from moe_backends.specs import ADAPTER_RANK_STEP, MAX_ADAPTER_RANK

# Growing by a factor keeps the total time of copying linear. It is small, since calls pay for what is reserved.
_GROWTH = 1.125


@torch.no_grad()
def reserve(parts: Parts, rank: int) -> AdapterPool:
    """Return a pool that can hold adapters whose ranks add up to `rank`."""
    with parts.ranks.together("reserving adapters", parts.device) as facts:
        facts["the rank"] = rank
        return _pool_for_rank(parts, rank)


@torch.no_grad()
def add(parts: Parts, adapter: LayerAdapter, trainable: bool = False) -> tuple[AdapterPool, int]:
    """Return the pool that now holds `adapter`, which is a new one if the old one was too small, and its slot."""
    if trainable:
        raise NotImplementedError("adapters cannot be trained yet")
    projections = parts.config.activations[0].parts
    with parts.ranks.together("adding an adapter", parts.device) as facts:
        columns = columns_of(_checked(adapter, parts.config), projections)
        facts["the adapter's ranks"] = counts = column_counts(columns)
        totals = {name: n + (parts.adapters.in_use(name) if parts.adapters else 0) for name, n in counts.items()}
        pool = _pool_for_rank(parts, max(-(-totals["gate_up"] // projections), totals["down"]), _GROWTH)
    slots = parts.layout.slots
    return pool, pool.add(columns, parts.expert_map.order[slots.start : slots.stop], parts.experts.shard)


def read(parts: Parts, slot: int) -> LayerAdapter:
    """Return a copy of the adapter in `slot`, whole and in logical order. Every rank must call this."""
    raise NotImplementedError("adapters cannot be read back yet")


@torch.no_grad()
def remove(parts: Parts, slot: int) -> None:
    with parts.ranks.together("removing an adapter", parts.device) as facts:
        facts["the slot"] = slot
        check_int("slot", slot, 0)
        check_slots(parts.adapters, {slot})
    assert parts.adapters is not None
    parts.adapters.remove(slot)


def _pool_for_rank(parts: Parts, rank: int, growth: float = 1) -> AdapterPool:
    """Return the layer's pool if it is large enough, and otherwise a copy that is at least `growth` times as large."""
    check_int("the summed rank of a layer's adapters", rank, 1, MAX_ADAPTER_RANK)
    old, base = parts.adapters, parts.experts.runner
    if old is not None and rank <= old.runner.spec.adapter_rank:
        return old
    if old is not None and old.is_captured:
        raise RuntimeError(
            f"the adapters need a summed rank of {rank}, but a graph was captured when only "
            f"{old.runner.spec.adapter_rank} was reserved; remove one, or call reserve_adapters before capturing"
        )
    if old is not None:
        rank = min(max(rank, int(growth * old.runner.spec.adapter_rank)), MAX_ADAPTER_RANK)
    spec = dataclasses.replace(base.spec, adapter_rank=-(-rank // ADAPTER_RANK_STEP) * ADAPTER_RANK_STEP)
    select([spec], parts.device, base.backend)
    with torch.inference_mode(False):
        return AdapterPool(runner_for(base.backend, spec, base.router_spec, parts.device), old)


def _checked(adapter: LayerAdapter, config: MoEConfig) -> LayerAdapter:
    """Check that `adapter` fits the layer. Return it, padded with zeros if it stops before the last expert."""
    check_type("adapter, such as lora.load(folder).layers[0],", adapter, LayerAdapter)
    activation, experts, count = config.activations[0], config.num_logical_experts, adapter.num_logical_experts
    if count > experts or (count < experts and not adapter.is_partial):
        raise ValueError(f"the adapter for {adapter.name} has {count} experts, and this layer {experts}")
    if adapter.gate and activation.parts == 1:
        raise ValueError(f"the adapter for {adapter.name} has a gate, and experts with {activation.name} have none")
    if adapter.order_is_guessed and activation.name == "swiglu_oai":
        raise ValueError(
            f"the adapter for {adapter.name} does not say whether gate and up are interleaved, as they are in gpt-oss; "
            "load it with interleaved=True or False"
        )
    for name, factors in adapter.projections.items():
        found, sizes = [factors.b.shape[1], factors.a.shape[2]], [config.intermediate_size, config.hidden_size]
        if found != (wanted := sizes[::-1] if name == "down" else sizes):
            raise ValueError(f"the adapter for {adapter.name} has shape {found} for {name}; this layer needs {wanted}")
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

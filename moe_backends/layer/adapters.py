"""Adding LoRA adapters to a layer, reading them back and removing them."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from moe_backends.base.checks import check_int, check_type
from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool, check_slots, column_counts, columns_of
from moe_backends.layer.parts import Parts
from moe_backends.layer.trainable import SHARDED_DIMS, TrainableAdapter
from moe_backends.lora.factors import LayerAdapter, named_factors, outline_of, with_factors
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
    """Return the pool that now holds `adapter`, which may be a new one, and its slot."""
    projections, old = parts.config.activations[0].parts, parts.adapters
    with parts.ranks.together("adding an adapter", parts.device) as facts:
        check_type("trainable", trainable, bool)
        adapter = _checked(adapter, parts.config)
        facts["the adapter's ranks"] = counts = column_counts(columns_of(adapter, projections))
        facts["trainable"] = trainable and {name: each.shape for name, each in named_factors(adapter).items()}
        totals = {name: n + (old.in_use(name) if old and not trainable else 0) for name, n in counts.items()}
        rank = max(-(-totals["gate_up"] // projections), totals["down"])
        pool = _pool_with_trainable(parts, adapter, rank) if trainable else _pool_for_rank(parts, rank, _GROWTH)
    if trainable:
        assert pool.trainable is not None
        return pool, pool.trainable.slot
    return pool, pool.add(outline_of(adapter), local_factors(parts, adapter))


@torch.no_grad()
def read(parts: Parts, slot: int) -> LayerAdapter:
    """Return a copy of the adapter in `slot`, whole and in logical order. Every rank must call this."""
    with parts.ranks.together("reading an adapter", parts.device) as facts:
        facts["the slot"] = slot
        pool = _pool_with(parts, slot)
    outline, own = pool.read(slot)
    shapes = {name: tensor.shape for name, tensor in named_factors(outline).items()}
    return with_factors(outline, {name: _gathered(parts, name, own[name], shape) for name, shape in shapes.items()})


@torch.no_grad()
def remove(parts: Parts, slot: int) -> None:
    with parts.ranks.together("removing an adapter", parts.device) as facts:
        facts["the slot"] = slot
        pool = _pool_with(parts, slot)
        if pool.is_captured and pool.trainable is not None and pool.trainable.slot == slot:
            raise RuntimeError("a captured graph reads the trainable adapter's parameters, so it cannot be removed")
    pool.remove(slot)


def local_factors(parts: Parts, adapter: LayerAdapter) -> dict[str, torch.Tensor]:
    """Return this rank's slots and shard of the `named_factors` of a whole adapter. They may be views."""
    slots = parts.layout.slots
    logical_ids = list(parts.expert_map.order[slots.start : slots.stop])
    shards = {name: _shard_of(parts, name, factor.detach()) for name, factor in named_factors(adapter).items()}
    return {name: shard if len(shard) == 1 else shard[logical_ids] for name, shard in shards.items()}


def _shard_of(parts: Parts, name: str, factor: torch.Tensor) -> torch.Tensor:
    shard, dim = parts.experts.shard, SHARDED_DIMS.get(name)
    return factor if dim is None else factor.narrow(dim, shard.start, shard.end - shard.start)


def _gathered(parts: Parts, name: str, own: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Undo `local_factors` for one factor. Exactly one rank writes each byte, so a sum of the bytes joins them."""
    whole, slots = own.new_zeros(shape), parts.layout.slots
    firsts = [0] if len(whole) == 1 else map(parts.expert_map.order.index, range(len(whole)))
    rows = {row: first - slots.start for row, first in enumerate(firsts) if first in slots}
    if rows and (name in SHARDED_DIMS or not parts.experts.shard.start):
        _shard_of(parts, name, whole)[list(rows)] = own[list(rows.values())]
    for group in (parts.ranks.expert, parts.ranks.tensor):
        if group.size > 1:
            group.all_reduce(whole.view(-1).view(torch.uint8))
    return whole


def _pool_with(parts: Parts, slot: int) -> AdapterPool:
    check_int("slot", slot, 0)
    check_slots(parts.adapters, {slot})
    assert parts.adapters is not None
    return parts.adapters


def _pool_for_rank(parts: Parts, rank: int, growth: float = 1) -> AdapterPool:
    """Return the layer's pool if it is large enough, and otherwise a copy that is at least `growth` times as large."""
    old = parts.adapters
    trainable = None if old is None else old.trainable
    limit = MAX_ADAPTER_RANK - (0 if trainable is None else trainable.padded_rank)
    check_int("the summed rank of a layer's adapters", rank, 1, limit)
    if old is not None and rank <= old.reserved_rank:
        return old
    if old is not None and old.is_captured:
        raise RuntimeError(
            f"the adapters need a summed rank of {rank}, but a graph was captured when only "
            f"{old.reserved_rank} was reserved; remove one, or call reserve_adapters before capturing"
        )
    if old is not None:
        rank = min(max(rank, int(growth * old.reserved_rank)), limit)
    return _new_pool(parts, _padded(rank), trainable)


def _pool_with_trainable(parts: Parts, adapter: LayerAdapter, rank: int) -> AdapterPool:
    """Return a copy of the layer's pool that also has `adapter`, which needs `rank`, as parameters."""
    old = parts.adapters
    if parts.experts.offloaded:
        raise ValueError("offloaded experts can serve adapters but not train one; train without offload=")
    if old is not None and old.trainable is not None:
        raise ValueError(f"the layer has a trainable adapter already, in slot {old.trainable.slot}; remove that first")
    if old is not None and old.is_captured:
        raise RuntimeError("a graph was captured with this layer's adapters; add the trainable one before capturing")
    if parts.device.type == "meta":
        raise ValueError("the layer is on the meta device; call layer.to_empty(device=...) before adding an adapter")
    reserved = 0 if old is None else old.reserved_rank
    check_int("the summed rank of a layer's adapters", reserved + rank, 1, MAX_ADAPTER_RANK)
    with torch.inference_mode(False):
        slot, factors = 0 if old is None else old.free_slot, local_factors(parts, adapter)
        trainable = TrainableAdapter(outline_of(adapter), factors, slot, _padded(rank), parts.device)
    return _new_pool(parts, reserved, trainable)


def _new_pool(parts: Parts, reserved_rank: int, trainable: TrainableAdapter | None) -> AdapterPool:
    base, rank = parts.experts.runner, reserved_rank + (0 if trainable is None else trainable.padded_rank)
    spec = dataclasses.replace(base.spec, adapter_rank=rank)
    select([spec], parts.device, base.backend)
    runner = runner_for(base.backend, spec, base.router_spec, parts.device)
    with torch.inference_mode(False):
        return AdapterPool(runner, reserved_rank, parts.adapters, trainable, parts.experts.offloaded is not None)


def _padded(rank: int) -> int:
    return -(-rank // ADAPTER_RANK_STEP) * ADAPTER_RANK_STEP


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
        found, sizes = [factors.b.shape[1], factors.a.shape[2]], [config.intermediate_size, config.expert_hidden_size]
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

    tensors = {name: padded(factor) for name, factor in named_factors(adapter).items()}
    return with_factors(adapter, tensors, num_logical_experts=experts, is_partial=False)

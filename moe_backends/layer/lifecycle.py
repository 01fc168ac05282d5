"""What building, preparing to serve and rebalancing do to a layer's parts."""

import dataclasses
import math
from collections.abc import Callable, Collection

import torch

from moe_backends.backend import Backend, CanonicalExperts
from moe_backends.base.checks import check_int
from moe_backends.checkpoints.schema import EXPERT_TENSORS, ROUTED
from moe_backends.chunks import full_chunks
from moe_backends.config import MoEConfig
from moe_backends.layer import ddp, fsdp
from moe_backends.layer.borrowed import Borrowed
from moe_backends.layer.optimizers import movable_state
from moe_backends.layer.parts import Parts, keyword_for
from moe_backends.layer.unloaded import mark_unloaded
from moe_backends.parallel.migration import Migration
from moe_backends.parallel.placement import Placement
from moe_backends.parallel.rank_layout import RankLayout
from moe_backends.runtime import warmup
from moe_backends.runtime.discovery import select
from moe_backends.runtime.memory import PeakMemory
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import router_spec


def select_runners(
    config: MoEConfig, layout: RankLayout, device: torch.device, requested: str | Backend | None, borrowed: Borrowed
) -> list[Runner]:
    """Return a runner for the routed experts, and one for the shared expert if there is one, on the same backend."""
    routed, *shared = layout.specs(config)
    if borrowed.experts:
        routed = dataclasses.replace(routed, borrowed=True, interleaved=borrowed.interleaved)
    shared = [dataclasses.replace(spec, borrowed=borrowed.shared is not None) for spec in shared]
    backend = select([routed, *shared], device, requested)
    return [
        runner_for(backend, routed, router_spec(config), device),
        *(runner_for(backend, spec, None, device) for spec in shared),
    ]


def discard_weights(parts: Parts) -> None:
    """Mark every tensor that the layer owns as not loaded, and reset the load counts."""
    parts.unloaded.add(parts.unloaded.expected)
    parts.unloaded.remove([keyword_for(key) for key in parts.borrowed_tensors()])
    parts.expert_map.load.zero_()
    for tensor in parts.tensors().values():
        mark_unloaded(tensor)


@torch.no_grad()
def check_peers(parts: Parts, placement: Placement) -> None:
    """Raise unless the ranks with which DDP or FSDP shares the layer's slots are given the same placement."""
    is_same = True
    for group in (*ddp.peers(parts), *fsdp.peers(parts)):
        answers = group.all_gather_json([str(placement), is_same], parts.device)
        is_same = all(each == [str(placement), True] for each in answers)
    if not is_same:
        raise ValueError(
            "DDP or FSDP combines this layer's gradients slot by slot, so all its ranks need the same placement; "
            "all-reduce expert_load() over them before calling balance"
        )


@torch.no_grad()
def rebalance(
    parts: Parts,
    placement: Placement,
    layer_id: str,
    optimizers: list[torch.optim.Optimizer] | None = None,
    in_order: Collection[str] = (),
) -> None:
    """Move every tensor that belongs to an expert to that expert's new slots, then switch to `placement`.

    `in_order` names the experts' tensors that have been overwritten in the new order already.
    """
    experts, expert_map, ranks = parts.experts, parts.expert_map, parts.ranks
    with ranks.together("rebalancing", parts.device) as facts:
        expert_map.check(placement)
        loaded = [name for name in parts.unloaded.expected if name in ROUTED and name not in parts.unloaded.names]
        tensors = {**(experts.movable() if loaded else {}), **(parts.adapters.movable() if parts.adapters else {})}
        tensors |= movable_state(parts, optimizers)
        layout = "canonical" if isinstance(experts.runner.experts, CanonicalExperts) else experts.runner.backend.name
        facts |= {"which layer this is": layer_id, "the placement": placement, "what is loaded": loaded}
        facts["the weights' layout"] = layout, {name: tensor.dtype for name, tensor in tensors.items()}
        if expert_map.is_fixed or placement == expert_map.placement:
            tensors = {}  # nothing moves, so an interruption loses nothing
        migration = Migration(expert_map.placement, placement, parts.layout.slots_by_rank, ranks, parts.device)
    try:
        with parts.writing([name for name in parts.unloaded.expected if name in ROUTED and tensors]):
            migration.run(tensor for name, tensor in tensors.items() if name not in in_order)
            expert_map.assign(placement)
            with ranks.together("finishing a rebalance", parts.device):
                pass
    except BaseException as error:
        for slot in parts.adapters.slots if parts.adapters and tensors else ():
            parts.adapters.remove(slot)  # type: ignore[union-attr]
        expert_map.assign(placement)  # All ranks end with the same placement, whichever of them saw an error.
        if parts.adapters and tensors:
            error.add_note("Its adapters were removed too.")
        raise


def warm_up(parts: Parts, max_tokens: int) -> None:
    """Compile every kernel that an inference call can launch on this rank. No rank waits for another."""
    check_int("max_tokens", max_tokens, 1)
    parts.unloaded.require(EXPERT_TENSORS)
    config, router, experts, dispatcher = parts.config, parts.router, parts.experts, parts.dispatcher
    runner, bias = experts.runner, router.in_float32("selection_bias")
    logits = dict.fromkeys([torch.float32, config.dtype])
    if (weight := router.tensor("router")) is not None:
        warmup.warm_up_logits(runner, max_tokens, weight, router.tensor("router_bias"))
    warmup.warm_up_top_k(runner, max_tokens, bias, logits)

    received = max_tokens * math.prod(group.size for group in dispatcher.dp_groups)
    addends: dict[torch.dtype | None, None] = {None: None}
    if parts.shared is not None:
        warmup.warm_up_experts(parts.shared.runner, parts.shared.weights, received)
        addends[torch.float32 if config.shared_expert_gate else config.dtype] = None
    if config.num_zero_experts:
        addends[torch.float32] = None
    is_local = not (dispatcher.moves_tokens or parts.expert_map.has_remote_replicas or config.num_zero_experts)
    variants = [(runner, experts.weights)]
    if parts.adapters is not None:
        variants.append((parts.adapters.runner, {**experts.weights, **parts.adapters.weights}))
    for each, weights in experts.offloaded.variants() if experts.offloaded else variants:
        warmup.warm_up_experts(each, weights, received, addends)
        if is_local and each.can_fuse:
            warmup.warm_up_fused(each, weights, max_tokens, bias, logits, addends)


@torch.no_grad()
def workspace_bytes(parts: Parts, forward: Callable[..., torch.Tensor], tokens: int) -> int:
    """Return the peak memory of a trial call of `forward`, on the rank that needs the most.

    The tokens are all alike, so they go to the same experts and ranks, which is the worst routing for memory.
    """
    check_int("tokens", tokens, 0)
    config, device, load = parts.config, parts.device, parts.expert_map.load
    x = torch.zeros(tokens, config.hidden_size, dtype=config.dtype, device=device)
    options = {"token_mask": x.new_ones(tokens, dtype=torch.bool)}
    if {"router", "router_bias"} & set(parts.unloaded.names):
        options["router_logits"] = x.new_zeros((tokens, parts.expert_map.columns), dtype=torch.float32)
    if parts.adapters is not None:
        options["adapter_ids"] = x.new_full([tokens], -1, dtype=torch.int32)
    counted = load.clone()
    try:
        with full_chunks(), PeakMemory(device) as memory:
            forward(x, **options)
    finally:
        load.copy_(counted)
    return max(parts.ranks.gather(memory.peak, device))

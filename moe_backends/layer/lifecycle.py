"""What building, preparing to serve, rebalancing and `.to()` do to a layer's parts."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch import nn

from moe_backends.backend import Backend, BackendError, CanonicalExperts, ReadableExperts
from moe_backends.base.checks import check_int
from moe_backends.checkpoints.schema import EXPERT_TENSORS, ROUTED
from moe_backends.config import MoEConfig
from moe_backends.layer import ddp, fsdp
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.borrowed import Borrowed
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.optimizers import movable_state
from moe_backends.layer.parts import Parts, keyword_for
from moe_backends.layer.router import Router
from moe_backends.layer.unloaded import mark_unloaded
from moe_backends.parallel.dtensors import is_dtensor
from moe_backends.parallel.migration import Migration
from moe_backends.parallel.placement import Placement
from moe_backends.parallel.rank_layout import RankLayout
from moe_backends.runtime import warmup
from moe_backends.runtime.discovery import select
from moe_backends.runtime.memory import PeakMemory
from moe_backends.runtime.repacking import as_repacked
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


def runners_after_conversion(
    parts: Parts, config: MoEConfig, device: torch.device, requested: str | Backend | None, borrowed: Borrowed
) -> dict[GroupedExperts | AdapterPool | Router, Runner]:
    """Return the runner that each module needs once the layer has the dtype of `config` and is on `device`."""
    modules = [module for module in (parts.experts, parts.shared) if module is not None]
    runners = [module.runner for module in modules]
    if (config, device) != (parts.config, parts.device):
        runners = select_runners(config, parts.layout, device, requested, borrowed)
        owning = [runner for runner in (parts.experts.runner, *runners) if not runner.spec.borrowed]
        if not all(isinstance(runner.experts, CanonicalExperts | ReadableExperts) for runner in owning):
            raise BackendError(
                f"the layer cannot be converted to {config.dtype} on {device}, because a backend keeps "
                "weights in a layout of its own; build a new layer there and load it"
            )
    converted: dict[GroupedExperts | AdapterPool | Router, Runner] = dict(zip(modules, runners, strict=True))
    converted[parts.router] = runners[0]
    if parts.adapters is not None:
        routed = runners[0]
        spec = dataclasses.replace(routed.spec, adapter_rank=parts.adapters.runner.spec.adapter_rank)
        converted[parts.adapters] = runner_for(select([spec], device, routed.backend), spec, routed.router_spec, device)
    return converted


def repack(runners: dict[GroupedExperts | AdapterPool | Router, Runner]) -> None:
    """Convert the experts whose old or new backend has a layout of its own, which a cast or a copy would not do."""
    for module, runner in runners.items():
        if not isinstance(module, GroupedExperts) or module.lender or runner is module.runner:
            continue
        if (module.is_repacked or as_repacked(runner.experts)) and not module.offloaded:
            if any(tensor.grad is not None or is_dtensor(tensor) for tensor in module.parameters()):
                raise BackendError(
                    "a backend keeps these experts in a layout of its own, so they cannot be converted with gradients "
                    "or under FSDP; call zero_grad() first, and convert the layer before sharding it"
                )
            module.repack(runner)


def is_to_empty(convert: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether a conversion is that of `to_empty`. A parent passes down only the function, so this checks its name."""
    return "to_empty" in getattr(convert, "__qualname__", "")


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


@contextlib.contextmanager
def undoing_conversion(layer: nn.Module, parts: Parts) -> Iterator[None]:
    """If the block raises, give every module of `layer`, and every lender, its old tensors and attributes back."""
    modules = [
        *layer.modules(),
        *(owner for part in parts.modules.values() if part.lender for owner in part.lender.owners()),
    ]
    before = [(module, dict(vars(module)), dict(module._parameters), dict(module._buffers)) for module in modules]
    parameters = [each for _, _, own, _ in before for each in own.values() if each is not None]
    values = [(each, each.data, each.grad, None if each.grad is None else each.grad.data) for each in parameters]
    try:
        yield
    except BaseException:
        for module, attributes, own_parameters, buffers in before:
            vars(module).update(attributes)
            if isinstance(module, GroupedExperts):  # whose tensors may have other names in another layout
                module._parameters.clear()
                module._buffers.clear()
            module._parameters.update(own_parameters)
            module._buffers.update(buffers)
        for parameter, data, grad, grad_data in values:
            parameter.data = data
            if grad is not None and grad_data is not None:
                grad.data = grad_data
        parts.expert_map.assign(parts.expert_map.placement)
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
        with PeakMemory(device) as memory:
            forward(x, **options)
    finally:
        load.copy_(counted)
    return max(parts.ranks.gather(memory.peak, device))

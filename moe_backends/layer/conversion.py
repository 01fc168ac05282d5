"""What `.to()`, `.half()` and `to_empty()` do to a layer's parts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from moe_backends.backend import Backend, BackendError, CanonicalExperts, ReadableExperts
from moe_backends.config import DTYPES, MoEConfig
from moe_backends.layer import host_experts
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.borrowed import Borrowed
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.lifecycle import select_runners
from moe_backends.layer.parts import Parts
from moe_backends.layer.router import Router
from moe_backends.parallel.dtensors import is_dtensor
from moe_backends.runtime.discovery import select
from moe_backends.runtime.repacking import as_repacked
from moe_backends.runtime.runner import Runner, runner_for

Runners = dict[GroupedExperts | AdapterPool | Router, Runner]


class Conversion(NamedTuple):
    """A layer's config, its device and its modules' runners after `.to()` or the like."""

    config: MoEConfig
    device: torch.device
    runners: Runners


def probe_for(parts: Parts, fn: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return an empty tensor with the dtype and the device that `fn` gives the layer."""
    return fn(torch.empty(0, dtype=parts.config.dtype, device=parts.device))


def plan(
    parts: Parts, fn: Callable[[torch.Tensor], torch.Tensor], requested: str | Backend | None, borrowed: Borrowed
) -> Conversion:
    """Return what `fn` would make of the layer. Every refusal is raised here, before anything has changed."""
    probe = probe_for(parts, fn)
    # A model may be cast to a dtype that no layer has, such as float64. Its stock code then runs the borrowed experts.
    is_foreign = borrowed.experts is not None and probe.dtype not in DTYPES
    config = parts.config if is_foreign else dataclasses.replace(parts.config, dtype=probe.dtype)
    if parts.experts.offloaded is not None:
        host_experts.check_offload(parts.experts.offloaded.options, config, probe.device, None)
    runners = _runners(parts, config, probe.device, requested, borrowed)
    if any(each.grad is not None or is_dtensor(each) for module in _to_repack(runners) for each in module.parameters()):
        raise BackendError(
            "a backend keeps these experts in a layout of its own, so they cannot be converted with gradients "
            "or under FSDP; call zero_grad() first, and convert the layer before sharding it"
        )
    return Conversion(config, probe.device, runners)


def _runners(
    parts: Parts, config: MoEConfig, device: torch.device, requested: str | Backend | None, borrowed: Borrowed
) -> Runners:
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
    converted: Runners = dict(zip(modules, runners, strict=True))
    converted[parts.router] = runners[0]
    if parts.adapters is not None:
        routed = runners[0]
        spec = dataclasses.replace(routed.spec, adapter_rank=parts.adapters.runner.spec.adapter_rank)
        converted[parts.adapters] = runner_for(select([spec], device, routed.backend), spec, routed.router_spec, device)
    return converted


def repack(runners: Runners) -> None:
    for experts in _to_repack(runners):
        experts.repack(runners[experts])


def _to_repack(runners: Runners) -> list[GroupedExperts]:
    """Return the experts whose old or new backend has a layout of its own, which a cast or a copy would not convert."""
    return [
        module
        for module, runner in runners.items()
        if isinstance(module, GroupedExperts)
        and not (module.lender or module.offloaded or runner is module.runner)
        and (module.is_repacked or as_repacked(runner.experts))
    ]


def is_to_empty(convert: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether a conversion is that of `to_empty`. A parent passes down only the function, so this checks its name."""
    return "to_empty" in getattr(convert, "__qualname__", "")


@contextlib.contextmanager
def undoing_on_error(layer: nn.Module, parts: Parts) -> Iterator[None]:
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

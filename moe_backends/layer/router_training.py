"""The auxiliary losses of a router, and the bias update of loss-free balancing.

Each is that of one rank with all ranks' tokens. They work on router columns, so the placement has no effect on them.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moe_backends.base.checks import FLOATS, check_positive, check_tensor
from moe_backends.layer.parts import Parts
from moe_backends.parallel import recovery
from moe_backends.parallel.gradients import sum_gradient, sum_terms_of_ranks
from moe_backends.parallel.group import Group
from moe_backends.parallel.options import process_group
from moe_backends.portable.router import _score

OuterGroup = dist.ProcessGroup | DeviceMesh | None


class _Tokens(NamedTuple):
    """Float32 `logits` [T, columns], which are zero where `mask` [T] is false."""

    logits: torch.Tensor
    mask: torch.Tensor


def balancing_loss(parts: Parts, logits: torch.Tensor, mask: torch.Tensor | None, group: OuterGroup) -> torch.Tensor:
    tokens, columns = _checked(parts, logits, mask), parts.expert_map.columns
    scores = _score(parts.config.router.scoring, tokens.logits)
    shares = (scores / (scores.sum(1, keepdim=True) + 1e-20)).where(tokens.mask[:, None], 0)
    totals = _summed(parts, torch.stack([shares.sum(0), _counts(parts, tokens).float()]), group)
    routes = totals[1].detach().sum().clamp(min=1)
    return (totals[0] / routes * totals[1].detach() / routes).sum() * (columns * parts.config.top_k)


def z_loss(parts: Parts, logits: torch.Tensor, mask: torch.Tensor | None, group: OuterGroup) -> torch.Tensor:
    tokens = _checked(parts, logits, mask)
    squares = tokens.logits.logsumexp(1).square().where(tokens.mask, 0)
    totals = _summed(parts, torch.stack([squares.sum(), tokens.mask.sum().float()]), group)
    return totals[0] / totals[1].detach().clamp(min=1)


@torch.no_grad()
def update_selection_bias(
    parts: Parts,
    rate: float,
    logits: torch.Tensor | None,
    mask: torch.Tensor | None,
    group: OuterGroup,
    wrapper: list[Group],
) -> torch.Tensor:
    """`wrapper` has the groups of a DDP or FSDP around the layer. They are used if there is no `group`."""
    check_positive("rate", rate)
    bias, experts = parts.router.tensor("selection_bias"), parts.config.num_logical_experts
    if bias is None:
        raise ValueError("this layer has no selection bias; build it with RouterConfig(selection_bias=True)")
    if bias.dtype.itemsize < 4:
        raise ValueError(f"the selection bias is in {bias.dtype}, which would round the steps away; make it float32")
    if logits is None and mask is not None:
        raise ValueError("the layer's own counts include padding, so a mask needs logits= too")
    parts.unloaded.require(("selection_bias",))
    groups = [*parts.dispatcher.data_groups, *_outer(parts, group)]
    tokens = None if logits is None else _checked(parts, logits, mask)
    recovery.begin_call(parts.ranks.groups, "update_selection_bias")
    if tokens is None:
        load = parts.expert_map.total_load(groups, reset=True)
    else:
        load = _counts(parts, tokens)[:experts]
        for each in groups:
            load = each.all_reduce(load)
    if group is None and any(each.size > 1 and not each.members <= parts.ranks.members for each in wrapper):
        load = _sum_over_layers(parts, load, wrapper)
    bias[:experts] += rate * (load.sum() - load * experts).sign()
    return load


def _sum_over_layers(parts: Parts, load: torch.Tensor, groups: list[Group]) -> torch.Tensor:
    """Return the sum of `load` over the copies of the layer that the ranks of `groups` belong to, each counted once."""
    for each in groups:
        load = each.all_reduce(load)
    return load // math.prod(max(1, len(each.members & parts.ranks.members)) for each in groups)


def _checked(parts: Parts, logits: torch.Tensor, mask: torch.Tensor | None) -> _Tokens:
    columns = parts.expert_map.columns
    check_tensor("logits", logits, FLOATS, parts.device)
    if logits.shape[-1:] != (columns,):
        raise ValueError(
            f"logits has shape {list(logits.shape)}; its last dimension must be logical + zero experts = {columns}"
        )
    rows = logits.reshape(-1, columns).float()
    if mask is None:
        return _Tokens(rows, rows.new_ones(rows.shape[0], dtype=torch.bool))
    check_tensor("mask", mask, (torch.bool, torch.int32, torch.int64), parts.device)
    if mask.numel() != rows.shape[0]:
        raise ValueError(f"mask has shape {list(mask.shape)}; it needs one entry for each of {rows.shape[0]} tokens")
    mask = mask.flatten().bool()
    return _Tokens(rows.where(mask[:, None], 0), mask)


def _counts(parts: Parts, tokens: _Tokens) -> torch.Tensor:
    """Return this rank's number of routes to each column."""
    if parts.config.router.selection_bias:
        parts.unloaded.require(("selection_bias",))
    routes = parts.experts.runner.route(tokens.logits.detach(), parts.router.in_float32("selection_bias"))
    is_counted = tokens.mask[:, None] & ~routes.weights.isnan()
    counts = routes.ids.new_zeros(parts.expert_map.columns)
    return counts.scatter_add(0, routes.ids.flatten(), is_counted.long().flatten())


def _summed(parts: Parts, terms: torch.Tensor, group: OuterGroup) -> torch.Tensor:
    """Return the sum over ranks. Gradients that will be averaged over some ranks are multiplied by their number."""
    outer, sums = _outer(parts, group), parts.experts.sums
    factor = math.prod([1 if sums is None else sums.divisor, *[each.size for each in outer]])
    return sum_terms_of_ranks(sum_gradient(terms, (), factor), [*parts.dispatcher.data_groups, *outer])


def _outer(parts: Parts, group: OuterGroup) -> list[Group]:
    outer = Group(process_group("group", group))
    if outer.size == 1:
        return []
    if not torch.compiler.is_compiling() and any(axis.overlaps(outer.members) for axis in parts.ranks.axes):
        raise ValueError("group has ranks of the layer's own groups, which it sums over anyway; leave those out")
    return [outer]

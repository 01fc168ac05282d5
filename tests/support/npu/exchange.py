"""MC2's dispatch and combine, over a gloo group with one process for each rank."""

import dataclasses
import itertools
import weakref

import torch
import torch.distributed as dist

from tests.support.npu.exchange_limits import Settings, algorithm, check_group, check_rank, needs_scales
from tests.support.npu.rules import Forbidden, expect, padded, require, undefined

_groups = weakref.WeakValueDictionary()
_awaiting_combine = {}  # keyed by the ticket number that fills assist_info_for_combine
_tickets = itertools.count(1 << 20)


@dataclasses.dataclass(frozen=True)
class _Dispatch:
    group_ep: str
    settings: Settings
    capacity: int
    origins: torch.Tensor  # the rank, token and choice of each row received
    active: torch.Tensor
    handed_back: dict  # the tensors that combine must get back, keyed by its argument names


def communicator(process_group):
    """Return the name to pass as `group_ep`. This stands in for HCCL's `get_hccl_comm_name`."""
    name = f"group_name_{process_group.group_name}"
    _groups[name] = process_group
    return name


def dispatch(
    chip, x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, x_active_mask, expert_scales, global_bs,
    expert_token_nums_type, comm_alg,
):  # fmt: skip
    comm_alg = algorithm(chip, comm_alg)

    def contribution():
        _check_place(group_ep, ep_world_size, ep_rank_id)
        call = x, expert_ids, x_active_mask, expert_scales, ep_world_size, moe_expert_num, global_bs, comm_alg
        return *check_rank(chip, *call), x.detach().clone(), expert_ids.clone()

    settings, actives, inputs, ids = zip(*_gather(group_ep, contribution), strict=True)
    check_group(chip, settings, actives)
    local, top_k = moe_expert_num // ep_world_size, expert_ids.shape[1]
    origins, rows, experts = [], [], []
    for rank, active in enumerate(actives):
        token, choice = (active & (ids[rank] // local == ep_rank_id)).nonzero().T
        origins.append(torch.stack([torch.full_like(token, rank), token, choice], 1))
        rows.append(inputs[rank][token])
        experts.append(ids[rank][token, choice] % local)
    order = torch.cat(experts).argsort(stable=True)
    counts = torch.bincount(torch.cat(experts), minlength=local)

    batch = global_bs or len(x) * ep_world_size
    capacity, ticket, scaled = batch * min(local, top_k), next(_tickets), expert_scales is not None
    between_servers = 2 * batch * top_k * (ep_world_size // 8) if scaled and chip != "A5" else 0
    # Their contents differ between chips and releases, so these hold nothing that a caller could use.
    opaque = {
        "assist_info_for_combine": torch.full((capacity * 128,), ticket, dtype=torch.int32),
        "ep_send_counts": torch.full((moe_expert_num + between_servers,), -ticket, dtype=torch.int32),
        "tp_send_counts": torch.empty(0, dtype=torch.int32),
        "expand_scales": torch.full((capacity * scaled,), float(ticket)),
    }
    kept = opaque | {"expert_ids": expert_ids, "x_active_mask": x_active_mask, "expert_scales": expert_scales}
    kept = {name: tensor if tensor is None else tensor.clone() for name, tensor in kept.items()}
    origins = torch.cat(origins)[order]
    _awaiting_combine[ticket] = _Dispatch(group_ep, settings[0], capacity, origins, actives[ep_rank_id], kept)
    assist_info, *others = opaque.values()
    counts = counts if expert_token_nums_type else counts.cumsum(0)
    return padded(torch.cat(rows)[order], capacity), undefined((capacity,), torch.float32), assist_info, counts, *others


def combine(
    chip, expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, group_ep, ep_world_size,
    ep_rank_id, moe_expert_num, tp_send_counts, x_active_mask, expand_scales, global_bs, comm_alg,
):  # fmt: skip
    ticket = assist_info_for_combine.flatten()[:1].sum().item()
    sent, comm_alg = _awaiting_combine.get(ticket), algorithm(chip, comm_alg)

    def contribution():
        _check_place(group_ep, ep_world_size, ep_rank_id)
        require(sent and sent.group_ep == group_ep, "assist_info_for_combine must come from a dispatch, and only once")
        settings = sent.settings
        require((moe_expert_num, global_bs) == (settings.experts, settings.global_bs), f"dispatch had {settings}")
        # Combine's own page lists no variants of the full mesh.
        default = settings.comm_alg.startswith("fullmesh_v") and not comm_alg
        require(comm_alg == settings.comm_alg or default, f"comm_alg must be dispatch's, {settings.comm_alg!r}")
        expect("expand_x", expand_x, settings.dtype, (sent.capacity, settings.hidden))
        expect("expert_scales", expert_scales, torch.float32, tuple(sent.active.shape))
        _untouched(sent, assist_info_for_combine=assist_info_for_combine, ep_send_counts=ep_send_counts)
        _untouched(sent, expert_ids=expert_ids, x_active_mask=x_active_mask)
        if tp_send_counts is not None:
            _untouched(sent, tp_send_counts=tp_send_counts)
        if expand_scales is not None or needs_scales(chip, comm_alg):
            _untouched(sent, expand_scales=expand_scales)
        if comm_alg == "hierarchy":  # it sums within a server, by the weights that dispatch carried there
            _untouched(sent, expert_scales=expert_scales)
        return sent.origins, expand_x[: len(sent.origins)].detach().clone()

    origins, rows = map(torch.cat, zip(*_gather(group_ep, contribution), strict=True))
    del _awaiting_combine[ticket]
    mine = origins[:, 0] == ep_rank_id
    _, token, choice = origins[mine].T
    weighted = rows[mine].float() * expert_scales[token, choice, None]
    total = torch.zeros(len(expert_ids), rows.shape[1]).index_add(0, token, weighted)
    # The output is undefined for a token with no active route.
    return total.masked_fill(~sent.active.any(1, keepdim=True), torch.nan).to(expand_x.dtype)


def _check_place(group_ep, world, rank):
    actual = _groups[group_ep].size(), _groups[group_ep].rank()
    require((world, rank) == actual, f"ep_world_size and ep_rank_id must be the communicator's, {actual}")


def _untouched(sent, **tensors):
    for name, tensor in tensors.items():
        kept = sent.handed_back[name]
        same = tensor is kept
        if tensor is not None and kept is not None:
            same = tensor.dtype == kept.dtype and torch.equal(tensor.nan_to_num(), kept.nan_to_num())
        require(same, f"{name} must be just as it was in dispatch")


def _gather(group_ep, contribution):
    """Return every rank's contribution. A rule broken on one rank raises on all, where a real device would hang."""
    require(group_ep in _groups, f"no communicator is named {group_ep!r}")
    group = _groups[group_ep]
    try:
        own = contribution()
    except Forbidden as error:
        own = f"rank {group.rank()}: {error}"
    gathered = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    broken = [each for each in gathered if isinstance(each, str)]
    require(not broken, "; ".join(broken))
    return gathered

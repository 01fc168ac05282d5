"""Choosing experts, and sorting rows by expert."""

import torch

from tests.support.npu.elements import microscaled, per_token
from tests.support.npu.rules import HALVES, absent, covered, expect, floats_of, padded, require, undefined, within


def gating_top_k(
    chip, x, k, bias, k_group, group_count, group_select_mode, renorm, norm_type, out_flag, routed_scaling_factor, eps
):
    expect("x", x, floats_of(chip), (None, None))
    experts = x.shape[1]
    require(experts <= 2048, "at most 2048 experts")
    require(group_count > 0 and experts % group_count == 0, "group_count must divide the experts")
    size = experts // group_count
    require(size > 2, "a group must have more than 2 experts")
    require(-(-size // 32) * 32 * group_count <= 2048, "the groups, each padded to 32, must fit in 2048")
    require(1 <= k_group <= group_count, "k_group must lie in [1, group_count]")
    require(1 <= k <= k_group * size, "k must not exceed the experts of the chosen groups")
    # Later CANN releases add renorm 1 and norm_type 2, but op-plugin's page promises neither.
    require(renorm == 0, "renorm must be 0")
    require(norm_type in (0, 1) and group_select_mode in (0, 1), "norm_type and group_select_mode must be 0 or 1")
    scores = choice = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    if bias is not None:
        expect("bias", bias, x.dtype, (experts,))
        choice = scores + bias.float()
    groups = choice.unflatten(1, (group_count, size))
    chosen = _best(groups.topk(1 + group_select_mode).values.sum(-1), k_group)
    lost = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, chosen, False)
    ids = _best(groups.masked_fill(lost[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    # The result for NaN is undefined. A sort that pads its input may return the padding's index, repeatedly.
    broken = choice.isnan().any(-1, keepdim=True)
    weights, ids = (weights * routed_scaling_factor).masked_fill(broken, torch.nan), ids.masked_fill(broken, experts)
    return weights.to(x.dtype), ids.int(), scores if out_flag else undefined(x.shape, torch.float32)


def _best(scores, count):
    return scores.sort(descending=True, stable=True).indices[:, :count]


def init_routing(
    chip, x, expert_idx, scale, offset, active_num, expert_num, expert_capacity, expert_tokens_num_type,
    expert_tokens_num_flag, quant_mode, active_expert_range, row_idx_type,
):  # fmt: skip
    _check_quantization(chip, x, quant_mode)
    expect("expert_idx", expert_idx, torch.int32, (len(x), None))
    absent(offset=offset)
    covered(scale is None, "scale")
    covered(expert_tokens_num_type != 2, "pairs of expert and count")
    require(1 <= expert_num <= 10240, "expert_num must lie in [1, 10240]")
    # CANN's page allows -1, but see `is_kept` below. The 310P runs an older kernel, for which -1 is not documented.
    within("expert_idx", expert_idx, 0 if chip == "310P" else -1, expert_num)
    first, end = active_expert_range or (0, expert_num)
    require(end <= expert_num, "active_expert_range must end within expert_num")
    rows = expert_idx.numel()
    require(active_num >= -1, "active_num must be -1 or more")
    require(chip != "A5" or active_num in (-1, 0, rows), "active_num must be -1, 0 or the number of rows")
    covered(not 0 < active_num < rows, "dropping rows by active_num")

    ids = expert_idx.flatten().long()
    local = (ids >= first) & (ids < end)
    # CANN's moe_init_routing_v3 filters ids only if the range leaves out an expert (`ep_`, set in the tiling's
    # `IsFullLoad`). Otherwise moe_v3_sort_one_core.h sorts -1 ahead of expert 0, and the rows do not match the counts.
    is_kept = local | ((first, end) == (0, expert_num))
    order = ids.masked_fill(~is_kept, end).argsort(stable=True)[: is_kept.sum()]
    counts = torch.bincount(ids[local] - first, minlength=end - first)
    if row_idx_type:
        index = padded(order.int(), rows)
    else:
        index = torch.full((rows,), -1).scatter(0, order, torch.arange(len(order))).int()
    values, scales = _quantized(x[order // expert_idx.shape[1]], quant_mode)
    if chip == "310P":
        # The page's own section for this chip: always cumulative counts, and the counts in the scales' place.
        # Those are the outputs of aclnnMoeInitRoutingV2, which op-plugin calls with no range and no row_idx_type,
        # and whose totals are int32 in some releases.
        require((first, end) == (0, expert_num) and not row_idx_type, "neither a partial range nor row_idx_type 1")
        return values, index, counts.cumsum(0).int(), undefined((expert_num,), torch.int32)
    require(expert_tokens_num_flag, "expert_tokens_num_flag must be True")
    return padded(values, rows), index, counts if expert_tokens_num_type else counts.cumsum(0), padded(scales, rows)


def _check_quantization(chip, x, mode):
    modes = {"310P": (-1,), "A2": (-1, 0, 1), "A3": (-1, 0, 1)}
    require(chip == "A5" or mode in modes[chip], f"this chip lacks quant_mode {mode}")
    floats = floats_of(chip)
    dtypes = {-1: floats if chip == "310P" else (*floats, torch.int8), 1: floats, 3: HALVES, 9: HALVES}
    covered(mode in dtypes, f"quant_mode {mode}")
    expect("x", x, dtypes[mode], (None, None))
    require(mode != 9 or x.shape[1] % 2 == 0, "FP4 needs an even width")


def _quantized(rows, mode):
    if mode == -1:
        return rows, undefined((len(rows),), torch.float32)
    if mode == 1:
        return per_token(rows)
    values, scales = microscaled(rows, torch.float8_e4m3fn if mode == 3 else torch.float4_e2m1fn_x2)
    return values, (scales.flatten(1) if mode == 3 else scales).view(torch.float8_e8m0fnu)

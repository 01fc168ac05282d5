"""The grouped matmul of one [R, K] input with one [E, K, N] weight, grouped by rows."""

import torch

from tests.support.npu import matmul_formats
from tests.support.npu.rules import DTYPES, FLOAT8S, absent, covered, expect, is_whole_nz, require, undefined


def grouped_matmul(
    chip, x, weight, bias, scale, antiquant_scale, antiquant_offset, per_token_scale, group_list, split_item,
    group_type, group_list_type, output_dtype, x_dtype, weight_dtype, scale_dtype, per_token_scale_dtype,
):  # fmt: skip
    covered(group_type == 0, f"group_type {group_type}")
    require(split_item in (2, 3), "split_item must be 2 or 3")
    x, weight = _only(x), _only(weight)
    require(x.dim() == 2 and weight.dim() == 3, "x must have 2 dimensions and weight 3")
    require(x.is_contiguous() or not matmul_formats.is_transposed(x), "x cannot be transposed")
    require(x.shape[1] > 0, "K cannot be 0")
    lists = {
        "bias": bias, "scale": scale, "antiquant_scale": antiquant_scale, "antiquant_offset": antiquant_offset,
        "per_token_scale": per_token_scale,
    }  # fmt: skip
    codes = {
        "x_dtype": x_dtype, "weight_dtype": weight_dtype, "scale_dtype": scale_dtype,
        "per_token_scale_dtype": per_token_scale_dtype,
    }  # fmt: skip
    if chip != "A5":
        absent(**codes)
    require(chip != "310P" or x.dtype == weight.dtype == torch.float16, "x and weight must be torch.float16")
    output = x.dtype if output_dtype is None else DTYPES[output_dtype]
    given = {name: _only(value) for name, value in lists.items() if value}
    given |= {name: DTYPES.get(code, code) for name, code in codes.items() if code is not None}

    product = _format(x, weight, given)
    require(
        product is not matmul_formats.w4a8 or group_list_type == 1, "W4A8 takes counts only: group_list_type must be 1"
    )
    covered(not is_whole_nz("weight", weight) or product is matmul_formats.w8a8, "NZ weights other than W8A8's")
    width, multiply = product(chip, x, weight, output, **given)
    inner = x.shape[1] if matmul_formats.is_transposed(weight) else max(x.shape[1], width)
    require(chip not in ("A2", "A3") or inner < 65536, "the last stored dimension of x and weight must be below 65536")
    require(chip != "310P" or width % 16 == 0, "N must be a multiple of 16")
    result, start = undefined((len(x), width), output), 0
    for expert, end in enumerate(group_ends(chip, group_list, group_list_type, len(weight), len(x))):
        if end > start:
            result[start:end] = multiply(expert, slice(start, end))
        start = end
    return [result]


def _only(tensors):
    covered(len(tensors) == 1, "lists of several tensors")
    return tensors[0]


def _format(x, weight, given):
    if x.dtype in FLOAT8S or "x_dtype" in given or "scale_dtype" in given:
        return matmul_formats.microscaled
    if x.dtype == torch.int8:
        return matmul_formats.w4a8 if weight.dtype == torch.int32 else matmul_formats.w8a8
    covered(x.dtype != torch.int32, "integer W4A4")
    covered(weight.dtype not in FLOAT8S, "FP8 weights under float activations")
    if weight.dtype == torch.int8:
        return matmul_formats.w8a16
    return matmul_formats.w4a16 if weight.dtype == torch.int32 else matmul_formats.dense


def group_ends(chip, group_list, kind, experts, rows):
    """Return the row at which each expert's group ends."""
    covered(kind in (0, 1), f"group_list_type {kind}")
    expect("group_list", group_list, torch.int64, (experts,))
    # The wheel's own page says so, though op-plugin's current one forbids only length 0.
    require(experts > 1 or not kind, "counts cannot have length 1")
    require(1 <= experts <= 1024, "there must be 1 to 1024 groups")
    ends = group_list.cumsum(0) if kind else group_list
    require(ends[0] >= 0 and (ends.diff() >= 0).all(), "no group may have a negative size")
    # For the A2 and A3 op-plugin's page requires every row in a group, but CANN's leaves the rest unwritten, and
    # vllm-ascend relies on that. Nothing relaxes the rule for the 310P.
    require(ends[-1] <= rows, f"the groups hold {ends[-1]} rows, but x has {rows}")
    require(chip != "310P" or ends[-1] == rows, "the groups must hold every row")
    return ends.tolist()

"""SwiGLU, alone, between two quantized matmuls, and fused with the first."""

import itertools

import torch
import torch.nn.functional as F

from tests.support.npu.elements import per_token
from tests.support.npu.matmul import group_ends
from tests.support.npu.rules import HALVES, absent, covered, expect, floats_of, is_whole_nz, padded, require


def swiglu(chip, x, dim):
    expect("x", x, floats_of(chip))
    require(1 <= x.dim() <= 8, "x must have 1 to 8 dimensions")
    require(x.shape[dim] % 2 == 0, "the dimension to halve must be even")
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


def grouped_matmul_swiglu_quant(chip, x, weight, weight_scale, x_scale, group_list, group_list_type):
    """From op-plugin's page for `npu_grouped_matmul_swiglu_quant_v2` (05cd891), and the wheel's own page.

    The limits on N and K are in CANN's `aclnnGroupedMatmulSwigluQuantWeightNZ_en.md` (038f166).
    """
    covered(chip != "A5" and x.dtype == torch.int8, "any case but int8 on the A2 and A3")
    require(len(weight) == len(weight_scale) == 1, "weight and weight_scale must be lists of one tensor")
    expect("x", x, torch.int8, (None, None))
    (weight,), (weight_scale,), (rows, depth) = weight, weight_scale, x.shape
    expect("weight", weight, torch.int8, (None, depth, None))
    require(is_whole_nz("weight", weight) and weight.is_contiguous(), "weight must be NZ, and not transposed")
    experts, _, width = weight.shape
    require(width <= 10240 and depth < 65536, "N must not exceed 10240, and K must be below 65536")
    expect("weight_scale", weight_scale, torch.float32, (experts, width))
    expect("x_scale", x_scale, torch.float32, (rows,))
    ends = group_ends(chip, group_list, group_list_type, experts, rows)
    products = [
        (x[start:end].double() @ weight[expert].double()).float() * x_scale[start:end, None] * weight_scale[expert]
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends]))
    ]
    left, right = torch.cat(products).chunk(2, -1)
    values, scale = per_token(F.silu(left) * right)
    return padded(values, rows), padded(scale, rows)


def dequant_swiglu_quant(chip, x, weight_scale, activation_scale, bias, group_index, activate_left, quant_mode):
    require(quant_mode == 1, "quant_mode must be 1 without a quant_scale: the default, 0, is static")
    expect("x", x, (torch.int32, *(HALVES if chip == "A5" else [torch.bfloat16])), (None, None))
    rows, width = x.shape
    require(width > 0 and width % 2 == 0, "the last dimension must be even")
    # Stated by CANN's page only.
    tensors = x, weight_scale, activation_scale, group_index
    require(all(tensor is None or tensor.is_contiguous() for tensor in tensors), "tensors must be contiguous")
    counts = torch.tensor([rows])
    if group_index is not None:
        expect("group_index", group_index, torch.int64, (None,))
        absent(bias=bias)
        require(width // 2 <= 10496 and width % 128 == 0, "with groups, a half must be a multiple of 64 up to 10496")
        counts = group_index
        require(len(counts) and counts.min() >= 0 and counts.sum() <= rows, "group_index must be counts of x's rows")
    covered(bias is None, "bias")
    values = x[: counts.sum()].float()
    if x.dtype == torch.int32 or weight_scale is not None:
        expect("weight_scale", weight_scale, torch.float32, (len(counts), width))
        values = values * weight_scale.repeat_interleave(counts, 0)
    if x.dtype == torch.int32:
        # op-plugin's page gives the first shape and CANN's the second.
        expect("activation_scale", activation_scale, torch.float32, (rows, 1), (rows,))
        values = values * activation_scale.view(rows, 1)[: len(values)]
    else:
        absent(activation_scale=activation_scale)
    left, right = values.chunk(2, -1)
    values, scale = per_token(F.silu(left) * right if activate_left else F.silu(right) * left)
    return padded(values, rows), padded(scale, rows)

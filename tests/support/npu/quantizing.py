"""The operators that quantize activations and pack weights."""

import torch

from tests.support.npu.elements import microscaled, pack_int4, per_token
from tests.support.npu.rules import DTYPES, FLOAT8S, FLOATS, HALVES, covered, expect, require, within


def dynamic_quant(chip, x, dst_type):
    expect("input", x, HALVES)
    require(x.dim() >= 2, "input must have two dimensions or more")
    dtype = torch.int8 if dst_type is None else DTYPES.get(dst_type)
    covered(dtype not in (None, torch.quint4x2), f"dst_type {dst_type}")
    require(dtype == torch.int8 or (chip == "A5" and dtype in FLOAT8S), f"dst_type cannot be {dtype}")
    return per_token(x, dtype)


def dynamic_mx_quant(chip, x, axis, dst_type, scale_alg):
    expect("input", x, FLOATS)
    require(1 <= x.dim() <= 7, "input must have 1 to 7 dimensions")
    covered(axis in (-1, x.dim() - 1), "an axis other than the last")
    require(x.dtype != torch.float32 or x.shape[-1] >= 32, "a float32 input must be at least 32 wide")
    dtype = DTYPES.get(dst_type)
    covered(dtype is not None, f"dst_type {dst_type}")
    require(dtype in (*FLOAT8S, torch.float4_e2m1fn_x2), f"dst_type cannot be {dtype}")
    require(scale_alg in (0, 1 if dtype in FLOAT8S else 2), f"scale_alg {scale_alg} does not go with {dtype}")
    covered(scale_alg != 2, "scale_alg 2")
    return microscaled(x, dtype, round_scale_up=scale_alg == 1)


def convert_weight_to_int4pack(chip, weight):
    covered(chip != "A5" or weight.dtype != torch.float32, "packing FP4 weights")
    expect("weight", weight, torch.int32, (None, None), *[(None, None, None)] * (chip == "A5"))
    require(weight.is_contiguous(), "weight must be contiguous")
    require(weight.shape[-1] % 8 == 0, "the last dimension must be a multiple of 8")
    within("weight", weight, -8, 8)
    return pack_int4(weight)

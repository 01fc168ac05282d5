"""The grouped matmul for each number format.

Each function checks its operands. It returns N, and a function that multiplies a slice of rows by one expert.
"""

import torch

from tests.support.npu.elements import scaled_by_block, unpack_fp4, unpack_int4
from tests.support.npu.rules import FLOAT8S, FLOATS, HALVES, absent, covered, expect, require

_BYTES = torch.uint8, torch.int8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def is_transposed(tensor):
    """Return whether the strides are transposed. If so, the operator assumes that values are packed along K."""
    return tensor.stride()[-2:] == (1, tensor.shape[-2])


def dense(chip, x, weight, output, bias=None, **others):
    absent(**others)
    expect("x", x, FLOATS)
    expect("weight", weight, x.dtype, (None, x.shape[1], None))
    require(output == x.dtype, "output_dtype must be that of x")
    experts, _, width = weight.shape
    dtypes = (x.dtype, torch.float32) if chip == "A5" else _bias_dtype(x)
    bias = _bias(bias, dtypes, experts, width)
    return width, lambda expert, rows: x[rows].float() @ weight[expert].float() + bias[expert]


def w8a8(chip, x, weight, output, bias=None, scale=None, per_token_scale=None, **others):
    absent(**others)
    expect("weight", weight, torch.int8, (None, x.shape[1], None))
    experts, _, width = weight.shape
    covered(output != torch.int8, "requantizing to int8, which is what no output_dtype means")
    require(output in (*HALVES, torch.int32), f"output_dtype cannot be {output}")
    floats = (output, torch.float32) if chip == "A5" and output in HALVES else ()
    late = bias is not None and bias.is_floating_point()
    bias = _bias(bias, (torch.int32, *floats), experts, width, torch.float64)

    def sums(expert, rows):
        return x[rows].double() @ weight[expert].double() + (0 if late else bias[expert])

    if output == torch.int32:
        absent(scale=scale, per_token_scale=per_token_scale)
        return width, sums
    dtypes = (torch.bfloat16, *[torch.float32] * (chip == "A5")) if output == torch.bfloat16 else torch.float32
    expect(f"scale for {output} output", scale, dtypes, (experts, width))
    per_row = _per_row(torch.ones(len(x)) if per_token_scale is None else per_token_scale, x)

    def multiply(expert, rows):
        return sums(expert, rows).float() * scale[expert].float() * per_row[rows] + (bias[expert] if late else 0)

    return width, multiply


def w8a16(chip, x, weight, output, antiquant_scale=None, antiquant_offset=None, **others):
    """From the A16W8 section of CANN's `aclnnGroupedMatmulV5.md` (0dd10d2). No chip has groups for int8."""
    covered("bias" not in others, "a bias with W8A16")
    absent(**others)
    expect("x", x, HALVES)
    require(output == x.dtype, "output_dtype must be that of x")
    expect("weight", weight, torch.int8, (None, x.shape[1], None))
    (experts, _, width), scale, offset = weight.shape, antiquant_scale, antiquant_offset
    expect("antiquant_scale", scale, x.dtype, (experts, width))
    if offset is None and chip == "A5":
        offset = torch.zeros_like(scale)
    expect("antiquant_offset", offset, x.dtype, (experts, width))

    def multiply(expert, rows):
        matrix = ((weight[expert] + offset[expert].float()) * scale[expert].float()).to(x.dtype)
        return x[rows].float() @ matrix.float()

    return width, multiply


def w4a16(chip, x, weight, output, bias=None, antiquant_scale=None, antiquant_offset=None, **others):
    absent(**others)
    expect("x", x, HALVES)
    require(output == x.dtype, "output_dtype must be that of x")
    depth, scale, offset = x.shape[1], antiquant_scale, antiquant_offset
    experts, width, values = _packed(weight, depth, 8, unpack_int4)
    expect("antiquant_scale", scale, x.dtype, (experts, width), (experts, None, width))
    if offset is None and chip == "A5":
        offset = torch.zeros_like(scale)
    expect("antiquant_offset", offset, x.dtype, tuple(scale.shape))
    size = depth
    if scale.dim() == 3:
        require(scale.shape[1] and depth % scale.shape[1] == 0, "the number of groups must divide K")
        size = depth // scale.shape[1]
        require(size % 2 == 0 or not is_transposed(weight), "a transposed weight needs groups of an even size")
        if chip == "A5":
            require(size in (32, 64, 128, 256), "the group size must be 32, 64, 128 or 256")
            require(scale.is_contiguous() and offset.is_contiguous(), "group scales and offsets cannot be transposed")
        else:
            require(not offset.any(), "groups must be symmetric: antiquant_offset must be zeros")
    bias = _bias(bias, (x.dtype, _bias_dtype(x)) if chip == "A5" else _bias_dtype(x), experts, width)

    def multiply(expert, rows):
        shifted = values(expert).unflatten(0, (-1, size)) + offset[expert].float().unsqueeze(-2)
        # The cube (matrix) unit multiplies 16-bit floats, so the dequantized weight is first rounded to x's dtype.
        matrix = (shifted * scale[expert].float().unsqueeze(-2)).flatten(0, 1).to(x.dtype)
        return x[rows].float() @ matrix.float() + bias[expert]

    return width, multiply


def w4a8(chip, x, weight, output, bias=None, scale=None, per_token_scale=None, **others):
    absent(**others)
    require(output in HALVES, "output_dtype must be float16 or bfloat16")
    # CANN's `aclnnGroupedMatmulV5.md` lists it for the 950 at 0dd10d2, but no release is known to have it.
    require(chip != "A5", "this chip may lack W4A8")
    require(not is_transposed(weight), "a W4A8 weight cannot be transposed")
    depth = x.shape[1]
    experts, width, values = _packed(weight, depth, 8, unpack_int4)
    require(depth <= 18432, "K must not exceed 18432")
    expect("scale", scale, torch.int64, (experts, None, width))
    groups = scale.shape[1]
    # CANN's page has one scale per channel only beside an offset. vllm-ascend uses it without, on the A2 and A3.
    require(groups * 256 == depth or groups == 1, "the group size must be 256")
    require(not (scale >> 32).any(), "scale must hold the bits of a float32, with zeros above")
    factors = scale.int().view(torch.float32)
    require(not ((scale > 0) & (scale < 1 << 23)).any(), "scale must hold the bits of a float32, not a numeric cast")
    expect("bias", bias, torch.float32, (experts, width))
    per_row = _per_row(per_token_scale, x)

    def multiply(expert, rows):
        # The kernel splits x into two signed nibbles, which shifts it by 8. Only the right bias undoes that.
        shifted = (x[rows].double() - 8).unflatten(1, (groups, -1)).transpose(0, 1)
        sums = (shifted @ values(expert).double().unflatten(0, (groups, -1))).float()
        return ((sums * factors[expert, :, None]).sum(0) + bias[expert]) * per_row[rows]

    return width, multiply


def microscaled(
    chip, x, weight, output, bias=None, scale=None, per_token_scale=None, x_dtype=None, weight_dtype=None,
    scale_dtype=None, per_token_scale_dtype=None, **others,
):  # fmt: skip
    require(chip == "A5", "this chip lacks FP8 and FP4")
    covered(scale is None or scale.dtype.itemsize == 1, "FP8 with float scales")
    absent(**others)
    require(scale_dtype == per_token_scale_dtype == torch.float8_e8m0fnu, "both scale dtypes must be named as E8M0")
    require(output in FLOATS, "output_dtype must be float16, bfloat16 or float32")
    if x_dtype is None and weight_dtype is None:
        expect("x", x, FLOAT8S)
        expect("weight", weight, FLOAT8S)
        absent(bias=bias)
        packing, unpack = 1, torch.Tensor.float
    else:
        require(x_dtype == weight_dtype == torch.float4_e2m1fn_x2, "x_dtype and weight_dtype must both be E2M1")
        expect("x", x, _BYTES)
        expect("weight", weight, _BYTES)
        require(x.shape[1] > 1, "K cannot be 2")
        packing, unpack = 2, unpack_fp4
    depth = x.shape[1] * packing
    experts, width, values = _packed(weight, depth, packing, unpack)
    pairs = -(-depth // 64)
    expect("scale", scale, _BYTES, (experts, pairs, width, 2))
    stored = scale.transpose(1, 2) if is_transposed(weight) else scale
    require(stored.is_contiguous(), "scale must be transposed if, and only if, weight is")
    expect("per_token_scale", per_token_scale, _BYTES, (len(x), pairs, 2))
    require(per_token_scale.is_contiguous(), "per_token_scale cannot be transposed")
    bias = _bias(bias, torch.float32, experts, width)

    def multiply(expert, rows):
        matrix = scaled_by_block(values(expert).T, scale[expert].transpose(0, 1)).T
        return scaled_by_block(unpack(x[rows]), per_token_scale[rows]) @ matrix + bias[expert]

    return width, multiply


def _packed(weight, depth, packing, unpack):
    """Return E, N and a function that unpacks one expert to [K, N]. Values are packed along the last stored axis."""
    transposed = is_transposed(weight)
    held = weight.shape[1] * (packing if transposed else 1)
    require(held == depth, f"x has K = {depth}, but weight of shape {tuple(weight.shape)} has K = {held}")
    if transposed:
        return len(weight), weight.shape[2], lambda expert: unpack(weight[expert].T).T
    return len(weight), weight.shape[2] * packing, lambda expert: unpack(weight[expert])


def _bias_dtype(x):
    return torch.float16 if x.dtype == torch.float16 else torch.float32


def _bias(bias, dtypes, experts, width, accumulator=torch.float32):
    if bias is None:
        return torch.zeros(experts, 1, dtype=accumulator)
    expect("bias", bias, dtypes, (experts, width))
    return bias.to(accumulator)


def _per_row(per_token_scale, x):
    expect("per_token_scale", per_token_scale, torch.float32, (len(x),))
    return per_token_scale[:, None]

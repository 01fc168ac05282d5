"""The CPU model of torch_npu, against values worked out from the formulas and the calls that the vendor forbids."""

import sys

import pytest
import torch
import torch.distributed as dist

from tests.support.npu import Forbidden, modelled
from tests.support.ranks import run_ranks

FP16, BF16, FP8, NAN = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.nan
MX = {"scale_dtype": 293, "per_token_scale_dtype": 293, "output_dtype": torch.float32}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def ones(*shape, dtype=FP16):
    return torch.ones(shape).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual.float(), torch.tensor(expected).float(), equal_nan=True)


def gate(chip="A2", x=None, k=2, **options):
    return modelled(chip).npu_moe_gating_top_k(ones(2, 8) if x is None else x, k, **options)


def route(chip="A2", x=None, ids=None, **options):
    x = torch.tensor([[1, -4], [0, 0]], dtype=FP16) if x is None else x
    options = {"expert_num": 3, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True} | options
    return modelled(chip).npu_moe_init_routing_v2(x, ints([[2, 0], [1, 2]]) if ids is None else ids, **options)


def multiply(chip="A2", x=None, weight=None, groups=(1, 1), **options):
    x, weight = ones(2, 4) if x is None else x, ones(2, 4, 16) if weight is None else weight
    options = {name: [value] if torch.is_tensor(value) else value for name, value in options.items()}
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1} | options
    return modelled(chip).npu_grouped_matmul([x], [weight], group_list=torch.as_tensor(groups), **options)[0]


def w8a8(chip="A2", **options):
    return multiply(chip, 2 * ones(2, 4, dtype=torch.int8), -3 * ones(2, 4, 16, dtype=torch.int8), **options)


def w8a16(**options):
    tables = {"antiquant_scale": ones(2, 16) / 2, "antiquant_offset": ones(2, 16)}
    return multiply("A2", ones(2, 4), -3 * ones(2, 4, 16, dtype=torch.int8), **tables | options)


def on_nz(change=lambda weight: weight):
    """Every gate is 20, at which SiLU changes nothing, and up is 40 for the first 31 outputs and -20 for the last."""
    ops, weight = modelled("A2"), torch.tensor([5] * 32 + [10] * 31 + [-5], dtype=torch.int8).repeat(2, 4, 1)
    ops.npu.config.allow_internal_format = True
    return ops.npu_grouped_matmul_swiglu_quant_v2(
        ones(2, 4, dtype=torch.int8), [change(ops.npu_format_cast(weight, 29))], [torch.ones(2, 64) / 2],
        2 * torch.ones(2), torch.tensor([0, 1]),
    )  # fmt: skip


def int4(depth):
    """Return packed weights for two experts, in which every row is -4 to 3."""
    return ints(0x3210FEDC).repeat(2, depth, 1)


def w4a16(chip="A2", size=32, **options):
    scale = ones(2, 64 // size, 8) / 2
    return multiply(chip, ones(2, 64), int4(64), **{"antiquant_scale": scale, "antiquant_offset": 0 * scale} | options)


def w4a8(chip="A2", size=256, **options):
    scale = torch.full((2, 512 // size, 8), 0.5).view(torch.int32).long()
    bias = 8 * 512 * 0.5 * torch.arange(-4, 4).repeat(2, 1)
    options = {"scale": scale, "bias": bias, "per_token_scale": torch.ones(2) / 256, "output_dtype": FP16} | options
    return multiply(chip, ones(2, 512, dtype=torch.int8), int4(512), **options)


def mx(chip="A5", dtype=FP8, **options):
    """Multiply rows of 96 threes by columns of 96 sixes."""
    quantize = modelled("A5").npu_dynamic_mx_quant
    (x, x_scale), (weight, scale) = (quantize(t, dst_type=dtype) for t in (3 * ones(2, 96), 6 * ones(2, 4, 96)))
    options = MX | {"scale": scale.transpose(1, 2), "per_token_scale": x_scale} | options
    return multiply(chip, x, weight.transpose(1, 2), **options)


def unpermute(chip="A2", index=(1, 0), probs=(0.5, 2)):
    rows = torch.tensor([[1], [10]], dtype=FP16)
    return modelled(chip).npu_moe_token_unpermute(rows, ints(index), torch.tensor([probs]))


def finalize(chip="A2", index=(0, 1, 2, 3), mode=2, dtype=BF16):
    rows = torch.tensor([1, 2, 4, 8], dtype=dtype).view((2, 2, 1) if mode % 2 else (4, 1))
    return modelled(chip).npu_moe_finalize_routing(rows, None, None, None, torch.ones(2, 2), ints(index), None, mode)


def fused(width=128, **options):
    x = torch.cat([torch.full((2, width // 2), 40), torch.full((2, width // 2), -2)], 1).int()
    scales = {"weight_scale": torch.ones(1, width), "activation_scale": torch.full((2, 1), 0.5)}
    options = scales | {"group_index": torch.tensor([1]), "activate_left": True, "quant_mode": 1} | options
    return modelled("A2").npu_dequant_swiglu_quant(x, **options)


def test_the_stand_in_module():
    old, new = modelled("310P"), modelled("A5")
    assert (old.npu.get_soc_version(), new.npu.get_soc_version(), new.float8_e8m0fnu) == (202, 260, 293)
    same(new.npu_swiglu(torch.tensor([0.0, 20, 5, 3])), [0, 60])
    assert (old.calls, new.calls) == ([], ["npu_swiglu"])
    assert not hasattr(new, "npu_fusion_attention")
    with pytest.raises(NotImplementedError, match="act_type"):
        multiply(act_type=1)


def test_the_schemas_and_meta_functions_are_the_vendors():
    with pytest.raises(RuntimeError, match="Unknown keyword argument 'k_groups'"):
        gate(k_groups=1)
    with pytest.raises(RuntimeError, match="group_type only supports"):
        multiply(group_type=None)
    with pytest.raises(RuntimeError, match="scale_dtype"):
        mx(scale_dtype=torch.float8_e8m0fnu)


def test_loading_leaves_the_process_clean():
    modelled("A2")
    assert not [name for name in sys.modules if name.startswith("torch_npu")]
    for name in ("aten::_convolution", "aten::matmul_backward"):
        assert "torch_npu" not in torch._C._dispatch_dump(name)


def test_gating():
    x = torch.tensor([[3, 0.1, 0.1, 2, 2, 1], [NAN] * 6]).log()
    weights, ids, _ = gate(x=x, routed_scaling_factor=8.2)
    same(weights, [[3, 2], [NAN, NAN]])
    same(ids, [[0, 3], [6, 6]])
    bias = torch.tensor([0, 0, 0, 0, 0, 0.25])
    weights, ids, _ = gate(x=x[:1], bias=bias, norm_type=1, group_count=2, group_select_mode=1)
    same(weights, [[3 / 7, 4 / 7]])
    same(ids, [[5, 3]])


def test_sorting_rows():
    rows, index, counts, _ = route(active_expert_range=[1, 3])
    same(rows, [[0, 0], [1, -4], [0, 0], [NAN, NAN]])
    assert (index.tolist(), counts.tolist()) == ([1, -1, 0, 2], [1, 2])
    rows, _, _, scale = route(quant_mode=1, active_expert_range=[0, 2])
    same(rows[:2], [[32, -127], [0, 0]])
    same(scale, [4 / 127, 0, NAN, NAN])
    same(route("310P")[2], [1, 2, 4])
    rows, _, _, scale = route("A5", quant_mode=3, active_expert_range=[0, 1])
    same(rows[:2], [[64, -256], [NAN, NAN]])
    same(scale[:2].view(torch.uint8), [[121, 0], [255, 255]])
    same(route("A5", quant_mode=9)[0][0], [0xE2])


def test_an_id_of_minus_one_is_left_out_only_under_a_partial_range():
    ids = ints([[2, 0], [-1, 2]])
    _, index, counts, _ = route(ids=ids, active_expert_range=[0, 3])
    assert (index.tolist(), counts.tolist()) == ([2, 1, 0, 3], [1, 0, 2])
    _, index, counts, _ = route(ids=ids, expert_num=4, active_expert_range=[0, 3])
    assert (index.tolist(), counts.tolist()) == ([1, 0, -1, 2], [1, 0, 2])


def test_quantizing():
    npu, x = modelled("A5"), torch.tensor([[0.25, 0.75, 2.5, -7], [0] * 4, [1, NAN, 1, 1]], dtype=FP16)
    same(npu.npu_dynamic_quant(x)[1], [7 / 127, 0, NAN])
    values, scale = npu.npu_dynamic_mx_quant(x)
    same(values[:2], [[0x20, 0xF4], [0, 0]])
    same(scale, [[[127, 0]], [[0, 0]], [[255, 0]]])
    for scale_alg, expected in enumerate([448, 256]):
        same(npu.npu_dynamic_mx_quant(500 * ones(1), dst_type=FP8, scale_alg=scale_alg)[0], [expected])
    assert npu.npu_convert_weight_to_int4pack(ints([range(-4, 4)])).tolist() == [[0x3210FEDC]]
    values, scale = fused()
    same(values[0], [-127] * 64)
    same(scale, [20 / 127, NAN])


def test_grouped_matmuls():
    weight = ones(2, 4, 16) * torch.tensor([1, 2], dtype=FP16).view(2, 1, 1)
    same(multiply(weight=weight, groups=[0, 1], bias=ones(2, 16))[:, 0], [9, NAN])
    same(multiply(weight=weight, groups=[1, 2], group_list_type=0)[:, 0], [4, 8])
    same(multiply(weight=weight[:1], groups=[2], group_list_type=0)[:, 0], [4, 4])
    same(w8a8(output_dtype=torch.int32)[:, 0], [-24, -24])
    same(w8a8(scale=torch.ones(2, 16) / 2, per_token_scale=torch.tensor([1.0, 2]), output_dtype=FP16)[:, 0], [-12, -24])
    same(w4a16()[0] / 32, range(-4, 4))
    same(w4a16("A5", antiquant_offset=ones(2, 2, 8))[0] / 32, range(-3, 5))
    along_k = {"weight": int4(3).transpose(1, 2), "antiquant_scale": ones(2, 3)}
    same(multiply("A5", torch.eye(8, dtype=FP16), groups=[8, 0], **along_k)[:, 0], range(-4, 4))
    same(w8a16()[:, 0], [-4, -4])
    same(on_nz()[0][0, -2:], [127, -64])
    same(on_nz()[1], [800 / 127, NAN])
    same(w4a8()[0], range(-4, 4))
    same(w4a8(bias=torch.zeros(2, 8))[0] / -7, range(-4, 4))
    same(mx(), [[1728] * 4] * 2)
    same(mx(dtype=296, x_dtype=296, weight_dtype=296), [[1728] * 4] * 2)


def test_combining():
    same(unpermute(), [[7]])
    same(unpermute("A5", (1, -1), (0.5, 0)), [[5]])
    same(finalize(), [[3], [12]])
    same(finalize(mode=0), [[5], [10]])
    same(finalize(index=(0, -1, -1, -1), mode=3), [[1], [0]])


FORBIDDEN = {
    "k must not exceed": lambda: gate(k=9),
    "2048 experts": lambda: gate(x=ones(1, 4096)),
    "renorm": lambda: gate(renorm=1),
    "more than 2": lambda: gate(group_count=4),
    "padded to 32": lambda: gate(x=ones(1, 260), group_count=65),
    "bias must be torch.float16,": lambda: gate(bias=torch.ones(8)),
    "top_k on 310P: this chip lacks": lambda: gate("310P"),
    "expert_idx must be torch.int32": lambda: route(ids=torch.zeros(2, 2).long()),
    "expert_idx must lie": lambda: route(expert_num=2),
    "lacks quant_mode 3": lambda: route(quant_mode=3),
    "lacks quant_mode 1": lambda: route("310P", quant_mode=1),
    "not torch.bfloat16": lambda: route("310P", ones(2, 2, dtype=BF16)),
    "not torch.float32": lambda: route("A5", torch.ones(2, 2), quant_mode=3),
    "flag must be True": lambda: route(expert_tokens_num_flag=False),
    "weight must have shape": lambda: multiply(weight=ones(2, 16, 4)),
    "weight must be torch.bfloat16": lambda: multiply(x=ones(2, 4, dtype=BF16)),
    "x cannot be transposed": lambda: multiply(x=ones(4, 2).T),
    "group_list must be torch.int64": lambda: multiply(groups=ints([1, 1])),
    "group_list must have shape": lambda: multiply(groups=[1, 1, 0]),
    "negative size": lambda: multiply(groups=[2, 1], group_list_type=0),
    "groups hold 3": lambda: multiply(groups=[2, 1]),
    "1024 groups": lambda: multiply(weight=ones(1025, 4, 1), groups=[0] * 1025),
    "below 65536": lambda: multiply(weight=ones(2, 4, 65536)),
    "every row": lambda: multiply("310P", groups=[1, 0]),
    "multiple of 16": lambda: multiply("310P", weight=ones(2, 4, 8)),
    "output must be torch.bfloat16": lambda: w8a8(scale=torch.ones(2, 16), output_dtype=BF16),
    "output must have shape": lambda: w8a8(scale=torch.ones(16), output_dtype=FP16),
    "antiquant_offset is required": lambda: w4a16(antiquant_offset=None),
    "symmetric": lambda: w4a16(antiquant_offset=ones(2, 2, 8)),
    "32, 64, 128 or 256": lambda: w4a16("A5", size=16),
    "size must be 256": lambda: w4a8(size=128),
    "may lack W4A8": lambda: w4a8("A5"),
    "antiquant_scale must have shape": lambda: w8a16(antiquant_scale=ones(2, 2, 16)),
    "antiquant_offset must be torch.float16": lambda: w8a16(antiquant_offset=torch.ones(2, 16)),
    "weight must be NZ": lambda: on_nz(lambda weight: weight.clone()),
    "a slice of an NZ tensor": lambda: on_nz(lambda weight: weight[:1]),
    "needs torch.npu.config": lambda: modelled("A2").npu_format_cast(ones(2, 2), 29),
    "numeric cast": lambda: w4a8(scale=torch.ones(2, 2, 8).long()),
    "bias is required": lambda: w4a8(bias=None),
    "counts only": lambda: w4a8(group_list_type=0),
    "scale_dtype must be left out": lambda: mx("A3"),
    "named as E8M0": lambda: mx(scale_dtype=None),
    "only if, weight is": lambda: mx(scale=ones(2, 2, 4, 2, dtype=torch.uint8)),
    "per_token_scale must have shape": lambda: mx(per_token_scale=ones(2, 4, dtype=torch.uint8)),
    "bias must be left out": lambda: mx(bias=torch.ones(2, 4)),
    "input must be torch.float16": lambda: modelled("A2").npu_dynamic_quant(torch.ones(2, 2)),
    "dst_type cannot": lambda: modelled("A3").npu_dynamic_quant(ones(2, 2), dst_type=FP8),
    "mx_quant on A3": lambda: modelled("A3").npu_dynamic_mx_quant(ones(2, 32)),
    "weight must lie": lambda: modelled("A2").npu_convert_weight_to_int4pack(ints([range(1, 9)])),
    "must be even": lambda: modelled("A2").npu_swiglu(ones(2, 3)),
    "multiple of 64": lambda: fused(64),
    "is static": lambda: fused(quant_mode=0),
    "sorted_indices must lie": lambda: unpermute(index=(1, -1), probs=(1.0, 0)),
    "repeated index": lambda: unpermute(index=(1, 1)),
    "index of -1": lambda: unpermute("A5", (1, -1)),
    "multiple of 128": lambda: unpermute("310P"),
    "dst_row must lie": lambda: finalize(index=(0, 1, 2, -1)),
    "scales must be torch.float16": lambda: finalize(dtype=FP16),
}


@pytest.mark.parametrize("rule", FORBIDDEN)
def test_what_is_forbidden(rule):
    with pytest.raises(Forbidden, match=rule):
        FORBIDDEN[rule]()


def test_the_fused_exchange():
    run_ranks(2, _exchange_on_a_rank)


def _exchange(chip="A2", tokens=2, hidden=1024, ids=(0, 3), corrupt=None, **options):
    """Expert e multiplies by e + 1, so with the weights 1 and 10 the experts 0 and 3 multiply by 41."""
    npu, rank = modelled(chip), dist.get_rank()
    place = npu.communicator(dist.group.WORLD), 2, rank, 4
    x = ones(tokens, hidden) * (rank + 1)
    ids, weights = ints(ids).repeat(tokens, 1), torch.tensor([1.0, 10]).repeat(tokens, 1)
    sent = npu.npu_moe_distribute_dispatch_v2(x, ids, *place, expert_scales=weights, **options)
    rows, _, assist, counts, ep_counts, _, scales = sent
    assert rows[counts.sum() :].isnan().all()
    rows[: counts.sum()] *= (torch.tensor([1, 2]) + 2 * rank).repeat_interleave(counts)[:, None]
    if corrupt:
        sent[corrupt][-1] += 1
    y = npu.npu_moe_distribute_combine_v2(
        rows, ids, assist, ep_counts, weights, *place, expand_scales=scales, **options
    )
    return y[:, 0] / (rank + 1)


def _exchange_on_a_rank():
    rank, first = dist.get_rank(), torch.tensor([True, False])
    for chip in ("A2", "A3", "A5"):
        same(_exchange(chip), [41, 41])
        same(_exchange(chip, x_active_mask=first), [41, NAN])
        same(_exchange(chip, x_active_mask=torch.stack([~first, first])), [40, 1])
        same(_exchange(chip, 1 + rank, global_bs=4), [41] * (1 + rank))
    forbidden = [
        ("1 to 256 tokens", {"tokens": rank}),
        ("1 to 256 tokens", {"tokens": 257}),
        ("hidden size", {"chip": "A3", "hidden": 512}),
        ("distinct", {"ids": (1, 1)}),
        ("expert_ids must lie", {"ids": (-1, 1)}),
        ("global_bs", {"tokens": 1 + rank}),
        ("global_bs", {"global_bs": 8}),
        ("must come first", {"x_active_mask": ~first}),
        ("uneven", {"tokens": 1 + rank, "global_bs": 4, "x_active_mask": first[: 1 + rank]}),
        ("no 1-D", {"chip": "A3", "comm_alg": "fullmesh_v2", "x_active_mask": first}),
        ("ep_world_size", {"comm_alg": "hierarchy"}),
        *(("just as it was", {"corrupt": output}) for output in (2, 4, 6)),
    ]
    for rule, options in forbidden:
        with pytest.raises(Forbidden, match=rule):
            _exchange(**options)

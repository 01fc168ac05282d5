"""The backend's real code on the CPU model of each chip. Every call is checked against the vendor's schemas."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import chunks, reference
from moe_backends.backend import Batch
from moe_backends.routes import LocalRoutes
from moe_backends.testing import report
from moe_backends.testing.adapters import random_adapter
from moe_backends.testing.cases import cases_for
from moe_backends.testing.subject import Subject
from moe_backends_ascend.chips import CHIPS
from tests.backends.ascend.modelled import on_model
from tests.support.cases import EVERY_OPTION, Target, assert_close, column
from tests.testing.test_conformance import NEED_A_DEVICE

FORMATS = [None, "w8a8-int8", "w8a16", "w4a16", "w4a8", "mxfp8", "w4a4-mxfp4"]
CPU = Target("portable", torch.device("cpu"))


def layer_and_weights(target, config):
    """Return a loaded layer, and its weights after quantization and dequantization."""
    portable, weights = CPU.layer(config)
    return target.layer(config, weights)[0], portable.read_weights()


def check(target, config, tokens=19):
    """Compare a layer with the reference. Return the names of the operators that it called."""
    (layer, weights), x = layer_and_weights(target, config), torch.randn(tokens, config.hidden_size).to(config.dtype)
    target.backend.ops.calls.clear()
    assert_close(layer(x), reference.forward(config, weights, x), reference.tolerance(config))
    return [name.removeprefix("npu_") for name in target.backend.ops.calls]


@pytest.mark.parametrize("chip", CHIPS)
def test_the_kit_passes(ascend, chip):
    results = [report.run_case(case, Subject(**vars(ascend(chip)))) for case in cases_for(CHIPS[chip].features)]
    others = {
        f"{r.feature}: {r.title}": r.reason for r in results if r.status != "passed" and r.title not in NEED_A_DEVICE
    }
    odd_widths = ["lora: odd widths", "dense: odd widths", "dense: gradients with odd widths"]
    zero_points = ["zero_points: w4a16", "zero_points: w4a8", "zero_points: gradients"]
    assert list(others) == {"310P": odd_widths, "A5": []}.get(chip, zero_points), others
    assert report.conforms(results)
    formats = {feature for feature in CHIPS[chip].features if feature.startswith("quantization")}
    assert {result.feature for result in results if result.title == "expert range"} == {"dense", *formats}


@pytest.mark.parametrize(
    ("quantization", "between"),
    [
        (None, ["swiglu"]),
        ("w8a8-int8", ["dequant_swiglu_quant"]),
        ("w4a8", ["swiglu", "dynamic_quant"]),
        ("mxfp8", ["swiglu", "dynamic_mx_quant"]),
    ],
)
def test_the_vendors_operators_do_the_work(ascend, quantization, between):
    first, last = (
        ["moe_gating_top_k", "moe_init_routing_v2", "grouped_matmul"],
        ["grouped_matmul", "moe_finalize_routing"],
    )
    assert check(ascend("A5"), mb.MoEConfig(128, 64, 8, 2, quantization=quantization)) == [*first, *between, *last]


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.parametrize(
    "options",
    [{"num_zero_experts": 2}, {"router": mb.RouterConfig(force_balanced=True)}, {"shared_intermediate_size": 96}],
    ids=["zero experts", "forced balance", "shared"],
)
def test_logical_and_physical_counts_are_not_confused_in_any_format(ascend, quantization, options):
    check(ascend("A5"), mb.MoEConfig(64, 64, 5, 2, num_redundant_experts=3, quantization=quantization, **options))


@pytest.mark.parametrize("chip", ["A2", "A5"])
@pytest.mark.parametrize(
    ("size", "sizes", "native"),
    [(256, (512, 256), 2), (512, (768, 192), 1), ("channel", (512, 256), 2), (128, (512, 256), 0), (96, (288, 96), 0)],
)
def test_w4a8_multiplies_integers_where_its_groups_allow(ascend, chip, size, sizes, native):
    config = mb.MoEConfig(*sizes, 3, 2, quantization=mb.Quantization("w4a8", group_size=size))
    check(ascend(chip), config)
    assert sum(name.endswith("_correction") for name in ascend(chip).layer(config)[0].experts.weights) == native * (
        chip == "A2"
    )


@pytest.mark.parametrize("chip", ["A2", "A5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quantization", [None, "w8a8-int8"])
def test_every_option_at_once(ascend, chip, dtype, quantization):
    check(ascend(chip), dataclasses.replace(EVERY_OPTION, dtype=dtype, quantization=quantization, activation="gelu"))


@pytest.mark.parametrize(
    ("experts", "rule", "gated"),
    [
        (16, mb.RouterConfig("sigmoid", scale=2.5, num_groups=4, top_groups=2, selection_bias=True), True),
        (16, mb.RouterConfig("sigmoid", renormalize=False, selection_bias=True), False),
        (16, mb.RouterConfig("sigmoid"), False),
        (16, mb.RouterConfig("sqrt_softplus"), False),
        (8, mb.RouterConfig(num_groups=4, top_groups=2), False),
        (260, mb.RouterConfig(num_groups=65, top_groups=2), False),
        (2, mb.RouterConfig(), False),
    ],
)
def test_a_rule_that_gating_cannot_express_gets_the_portable_router(ascend, experts, rule, gated):
    assert ("moe_gating_top_k" in check(ascend("A2"), mb.MoEConfig(32, 32, experts, 2, router=rule))) == gated


def test_large_logits_do_not_tie(ascend):
    layer = mb.MoELayer(mb.MoEConfig(32, 32, 4, 2, router=mb.RouterConfig("sigmoid")), "cpu", ascend("A2").backend)
    assert layer.route(torch.tensor([[20.0, 30, 50, 40]])).ids.tolist() == [[2, 3]]


@pytest.mark.parametrize(("chip", "dtype"), [("310P", torch.float16), ("A2", torch.float16), ("A2", torch.bfloat16)])
def test_weights_and_the_shared_expert_join_a_float32_sum(ascend, chip, dtype):
    """The routed term cancels the shared expert's output to within about one part in 2^14."""
    layer, _, x = ascend(chip).probe(dtype=dtype, shared_intermediate_size=32)
    assert column(layer(x, routes=CPU.routes([[1, -1]], [[-5 + 2**-12, 3.0]]))) == [2**-11]


@pytest.mark.parametrize(
    ("chip", "experts", "quantization"),
    [("310P", 4, None), ("A2", 4, None), ("A2", 1024, None), ("A3", 4, "w8a8-int8"), ("A5", 4, "mxfp8")],
)
def test_a_skipped_route_does_not_spoil_other_tokens(ascend, chip, experts, quantization):
    config = mb.MoEConfig(32, 32, experts, 2, dtype=torch.float16, quantization=quantization)
    (layer, weights), x = layer_and_weights(ascend(chip), config), torch.randn(5, 32).half()
    routes = CPU.routes([[0, 1], [2, 3], [1, -1], [experts - 1, 0], [-1, -1]], [[0.5, 0.25]] * 5)
    want = reference.forward(config, weights, x, routes=routes)
    assert_close(layer(x, routes=routes), want, reference.tolerance(config))


def test_a_long_batch_is_split_into_chunks(ascend, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_TOKENS", 8)
    config = mb.MoEConfig(64, 64, 4, 2, num_zero_experts=1, quantization="w8a8-int8")
    assert check(ascend("A3"), config).count("moe_init_routing_v2") == 3


@pytest.mark.parametrize(
    ("chip", "options", "reason"),
    [
        ("A3", {"quantization": "mxfp8"}, "does not support quantization=mxfp8"),
        ("310P", {}, "does not support dtype=bfloat16"),
        ("A5", {"quantization": mb.Quantization("w4a16", group_index=True)}, "does not support group_index"),
        ("A2", {"quantization": mb.Quantization("w4a16", zero_points=True)}, "zero points only with"),
        ("A2", {"num_redundant_experts": 1021}, "may have at most 1024 experts, not 1025"),
    ],
)
def test_what_a_chip_lacks_is_refused_by_name(ascend, chip, options, reason):
    with pytest.raises(mb.BackendError, match=reason):
        mb.MoELayer(mb.MoEConfig(64, 64, 4, 2, **options), "cpu", ascend(chip).backend)


@pytest.mark.parametrize(("width", "fused"), [(64, True), (5120, True), (5184, False)])
def test_w8a8_has_nz_weights_and_fuses_swiglu_up_to_the_operators_limit(ascend, width, fused):
    between = ["grouped_matmul_swiglu_quant_v2"] if fused else ["grouped_matmul", "dequant_swiglu_quant"]
    config = mb.MoEConfig(64, width, 3, 2, quantization="w8a8-int8")
    assert check(ascend("A2"), config)[2:-2] == between
    weights, format_of = ascend("A2").layer(config)[0].experts.weights, ascend("A2").backend.ops.get_npu_format
    assert [name for name, tensor in weights.items() if format_of(tensor) == 29] == ["gate_up", "down"]


def lacking(*arguments, **keywords):
    raise RuntimeError("aclnnSomething not in libopapi.so")


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_release_without_the_fused_operator_gets_plain_weights(fault):
    target = on_model("A3")
    ops = target.backend.ops
    fused = ops.npu_grouped_matmul_swiglu_quant_v2
    wrong = lambda x, *others, **keywords: fused(x.flip(1), *others, **keywords)  # noqa: E731
    ops.npu_grouped_matmul_swiglu_quant_v2 = lacking if fault == "missing" else wrong
    with pytest.warns(RuntimeWarning, match=r"CANN 9\.1\.0 fails on NZ weights \((aclnnSomething|the output is off)"):
        assert "dequant_swiglu_quant" in check(target, mb.MoEConfig(64, 64, 3, 2, quantization="w8a8-int8"))


def test_a_format_that_the_release_lacks_is_refused_with_its_number():
    target = on_model("A5")
    target.backend.ops.npu_convert_weight_to_int4pack = lacking
    with pytest.raises(mb.BackendError, match=r"CANN 9\.1\.0 cannot run w4a16 on the A5 \(aclnnSomething"):
        mb.MoELayer(mb.MoEConfig(64, 64, 4, 2, quantization="w4a16"), "cpu", target.backend)


def test_an_unknown_adapter_gives_nan_in_its_own_row(ascend):
    layer, _ = ascend("A2").layer(config := mb.MoEConfig(64, 64, 4, 2, quantization="w4a16"))
    layer.add_adapter(random_adapter(config, 4))
    batch = Batch(torch.randn(3, 64).bfloat16(), None, torch.tensor([0, 7, -1], dtype=torch.int32))
    y = layer.experts.run_term(batch, LocalRoutes(torch.tensor([[0, 1]] * 3), torch.ones(3, 2)), layer.adapters)
    assert y.isnan().any(1).tolist() == [False, True, False]


def test_dense_experts_compile_and_give_gradients(ascend):
    config, x = mb.MoEConfig(64, 64, 4, 2), torch.randn(5, 64).bfloat16().requires_grad_()
    layer, weights = ascend("A2").layer(config)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    (got,), (want,) = (torch.autograd.grad(y.sum(), x) for y in (layer(x), reference.forward(config, weights, x)))
    assert_close(got, want, 2e-2)

"""The backend's real code on the CPU model of each chip. Every call is checked against the vendor's schemas."""

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import chunks, reference
from moe_backends.testing import report
from moe_backends.testing.cases import cases_for
from moe_backends.testing.subject import Subject
from moe_backends_ascend.chips import CHIPS
from tests.support.cases import EVERY_OPTION, Target, assert_close, column
from tests.testing.test_conformance import NEED_A_DEVICE

FORMATS = [None, "w8a8-int8", "w4a16", "w4a8", "mxfp8", "w4a4-mxfp4"]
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
    # Quantized weights are in the vendor's layout, which the portable backward pass cannot read.
    no_gradients = {name for name, reason in others.items() if "cannot give gradients" in reason}
    assert all("gradients" in name and not name.startswith("dense") for name in no_gradients)
    odd_widths, zero_points = ["dense: odd widths", "dense: gradients with odd widths"], "zero_points: w4a"
    refused = {"310P": odd_widths, "A5": []}.get(
        chip, [f"{zero_points}16", f"{zero_points}8", "zero_points: gradients"]
    )
    assert [name for name in others if name not in no_gradients] == refused, others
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
    assert sum(name.endswith("_correction") for name in ascend(chip).layer(config)[0].state_dict()) == native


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


@pytest.mark.parametrize("quantization", [*FORMATS[1:], mb.Quantization("w4a8", group_size=256)], ids=str)
def test_a_state_dict_restores_its_own_layout_and_no_other(ascend, quantization):
    """With these sizes a transposed matrix has the same shape."""
    config = mb.MoEConfig(256, 256, 2, 1, activation="relu2", quantization=quantization)
    (layer, _), x = ascend("A5").layer(config), torch.randn(3, 256).bfloat16()
    other = mb.MoELayer(config, "cpu", layer.backend)
    other.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="gate_up, down not loaded"):
        other(x)
    with pytest.raises((TypeError, ValueError), match=r"experts\.gate_up"):
        other.load_state_dict(CPU.layer(config)[0].state_dict())
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


def test_dense_experts_compile_and_give_gradients(ascend):
    config, x = mb.MoEConfig(64, 64, 4, 2), torch.randn(5, 64).bfloat16().requires_grad_()
    layer, weights = ascend("A2").layer(config)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    (got,), (want,) = (torch.autograd.grad(y.sum(), x) for y in (layer(x), reference.forward(config, weights, x)))
    assert_close(got, want, 2e-2)

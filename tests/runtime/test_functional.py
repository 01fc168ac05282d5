import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from moe_backends.testing.weights import random_tensors
from tests.support.cases import QUANTIZATIONS, Target, assert_close


def interleave(tensor):
    return tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


LAYOUTS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "sliced": lambda tensor: torch.cat([tensor, tensor], -1)[..., tensor.shape[-1] :],
    "unaligned": lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape),
}


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("interleaved", [False, True])
def test_weights_of_any_strides_are_read_in_place(target, interleaved, tokens):
    config = mb.MoEConfig(48, 24, 8, 2, activation="swiglu_oai", expert_bias=True)
    weights, x = random_tensors(config, target.device), target.randn(tokens, 48, dtype=config.dtype)
    routes = reference.route(config, target.randn(tokens, 8))
    want = reference.forward(config, weights, x, routes=routes)
    for layout in LAYOUTS.values():
        tensors = {
            name: layout(interleave(tensor) if interleaved and "gate_up" in name else tensor)
            for name, tensor in weights.items()
            if name != "router"
        }
        options = {"activation": "swiglu_oai", "interleaved": interleaved, "backend": target.backend}
        assert_close(mb.fused_experts(x, ids=routes.ids, weights=routes.weights, **tensors, **options), want)


def test_nothing_is_kept_between_calls(target):
    config = mb.MoEConfig(48, 24, 5, 2, router=mb.RouterConfig(weight_on_input=True), dtype=torch.float32)
    weights, x = random_tensors(config, target.device), target.randn(2, 9, 48)
    routes = reference.route(config, target.randn(18, 5))
    for _ in range(2):
        weights["down"].normal_()
        arguments = x, weights["gate_up"], weights["down"], routes.ids.view(2, 9, 2), routes.weights
        y = mb.fused_experts(*arguments, weight_on_input=True, backend=target.backend)
        assert_close(y, reference.forward(config, weights, x.view(18, 48), routes=routes).view(2, 9, 48))


def quantized_call(target, quantization):
    """Return the arguments of `fused_experts` for a quantized layer's tensors, and the reference's output."""
    config = mb.MoEConfig(128, 64, 3, 2, expert_bias=True, quantization=quantization)
    layer, x = target.layer(config)[0], target.randn(5, 128, dtype=config.dtype)
    routes = reference.route(config, target.randn(5, 3))
    arguments = {"x": x, "ids": routes.ids, "weights": routes.weights, **layer.experts.weights}
    want = reference.forward(config, layer.read_weights(), x, routes=routes)
    return arguments | {"quantization": quantization, "backend": target.backend}, want, reference.tolerance(config)


@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=str)
def test_quantized_tensors_give_the_layers_output(quantization):
    arguments, want, limit = quantized_call(Target("portable", torch.device("cpu")), quantization)
    assert_close(mb.fused_experts(**arguments), want, limit)


def test_fp8_tensors_may_have_their_own_dtypes_and_the_call_compiles(target):
    arguments, want, limit = quantized_call(target, mb.Quantization("mxfp8"))
    for name in ("gate_up", "down"):
        arguments[name] = arguments[name].view(torch.float8_e4m3fn)
        arguments[f"{name}_scale"] = arguments[f"{name}_scale"].view(torch.float8_e8m0fnu)
    out = torch.empty_like(arguments["x"])
    assert torch.compile(mb.fused_experts, fullgraph=True, backend="eager")(**arguments, out=out) is out
    assert_close(out, want, limit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: given.pop("down_scale"), "needs down_scale"),
        (lambda given: given.update(down_zero=given["down"]), "takes no down_zero"),
        (lambda given: given.update(quantization=None), "pass quantization="),
        (lambda given: given.update(quantization="w5"), "quantization must be one of"),
        (lambda given: given.update(interleaved=True), "cannot be interleaved"),
        (lambda given: given.update(down=given["down"][..., 1:]), "down has shape"),
        (lambda given: given.update(down_scale=given["down_scale"].float()), "down_scale has dtype"),
        (lambda given: given["down_group_index"].add_(1), "outside 0 to 1"),
    ],
)
def test_a_bad_quantized_tensor_is_named(change, message):
    quantization = mb.Quantization("w4a16", group_size=32, group_index=True)
    arguments = quantized_call(Target("portable", torch.device("cpu")), quantization)[0]
    change(arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        mb.fused_experts(**arguments)


def test_a_format_for_each_layer_is_refused_by_name():
    arguments = quantized_call(Target("portable", torch.device("cpu")), mb.Quantization("w4a16", group_size=32))[0]
    with pytest.raises(TypeError, match="quantization must be a format's name or a Quantization, not dict"):
        mb.fused_experts(**arguments | {"quantization": {0: "w4a16"}})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(3, 8)}, "x has shape"),
        ({"x": torch.ones(3, 16).half()}, "x has dtype"),
        ({"gate_up": torch.ones(4, 16, 12)}, "gate_up has shape"),
        ({"down": torch.ones(16, 6)}, "down has shape"),
        ({"down": torch.ones(4, 16, 6).half()}, "down has dtype"),
        ({"down": torch.ones(4, 16, 6, device="meta")}, "down is on device"),
        ({"down": torch.ones(4097, 16, 6)}, "at most 4096"),
        ({"ids": torch.full((3, 2), 4)}, "ids contains 4"),
        ({"ids": torch.zeros(3, 65).long()}, "top_k.*at most 64"),
        ({"ids": torch.zeros(2, 2).long()}, "ids has shape"),
        ({"weights": torch.ones(3)}, "weights has shape"),
        ({"down_bias": torch.ones(4, 16)}, "both gate_up_bias and down_bias"),
        ({"down_bias": torch.ones(4, 6), "gate_up_bias": torch.ones(4, 12)}, "down_bias has shape"),
        ({"activation": "relu2"}, r"gate_up has shape.*\[4, 6, 16\]"),
        ({"activation": torch.nn.SiLU()}, "activation must be one of"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    good = {"x": torch.ones(3, 16), "gate_up": torch.ones(4, 12, 16), "down": torch.ones(4, 16, 6)}
    with pytest.raises((TypeError, ValueError), match=message):
        mb.fused_experts(**{**good, "ids": torch.zeros(3, 2).long(), "weights": torch.ones(3, 2), **arguments})

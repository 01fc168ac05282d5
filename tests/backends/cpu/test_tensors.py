"""The kernels are given only memory that they can read. Any other tensor gets what the portable backend gives."""

import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import moe_backends as mb
from moe_backends import chunks
from moe_backends.backend import Batch
from moe_backends_cpu.backend import CpuBackend
from tests.support.cases import Target, assert_close

CONFIG = mb.MoEConfig(64, 32, 4, 2, dtype=torch.float32, num_redundant_experts=1, expert_bias=True)
QUANTIZED = mb.MoEConfig(64, 64, 4, 2, dtype=torch.float32, quantization=mb.Quantization("w4a16", group_size=32))


class Subclass(torch.Tensor):
    pass


def layers(config):
    return [Target(name, torch.device("cpu")).layer(config)[0] for name in ("cpu", "portable")]


LAYOUTS = {
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "padded rows": lambda tensor: torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]],
    "every other column": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda tensor: torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape),
    "a subclass": lambda tensor: tensor.as_subclass(Subclass),
}


@pytest.mark.parametrize("config", [CONFIG, QUANTIZED], ids=["dense", "quantized"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_replaced_tensor_is_followed(config, layout):
    (layer, portable), x = layers(config), torch.randn(9, 64)
    want, routes = portable(x), portable.route(portable.router_logits(x))
    for module in (layer.experts, layer.router):
        for name, tensor in dict(module.weights).items():
            held = module._parameters if name in module._parameters else module._buffers
            held[name] = LAYOUTS[layout](tensor.detach())
            layer.expert_load(reset=True)
            assert_close(layer(x), want)
            assert_close(layer(LAYOUTS[layout](x), routes=routes), want)
            assert torch.equal(layer.expert_load(), 2 * portable.expert_load())
            held[name] = tensor


@pytest.mark.parametrize(
    "change",
    [lambda tensor: tensor[:2], lambda tensor: tensor[:, :, :16].contiguous(), lambda tensor: tensor.half()],
    ids=["fewer experts", "fewer columns", "another dtype"],
)
def test_a_wrong_tensor_is_an_error_and_not_a_crash(change):
    (layer, _), x = layers(CONFIG), torch.randn(9, 64)
    layer(x)
    layer.experts.down.data = change(layer.experts.down)
    with pytest.raises((IndexError, RuntimeError)):
        layer(x[:1], routes=mb.LogicalRoutes(torch.tensor([[2, 3]]), torch.ones(1, 2)))


@pytest.mark.parametrize("most_tokens", [4, 100], ids=["in chunks", "whole"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_given_routes_are_mapped_and_counted(monkeypatch, most_tokens, dtype):
    monkeypatch.setattr(chunks, "MAX_TOKENS", most_tokens)
    (layer, portable), x = (
        (Target(each, torch.device("cpu")).layer(CONFIG)[0] for each in (CpuBackend(), "portable")),
        torch.randn(6, 64),
    )
    layer.rebalance(mb.Placement([3, 1, 2, 3, 0]))
    ids, weights = torch.tensor([[0, -1], [3, 3], [1, 2], [2, 0], [1, 4], [-2, 0]], dtype=dtype), torch.rand(6, 2)
    weights[3, 0] = math.nan
    step, tables = layer.experts.runner.mapping_step, layer.expert_map
    y = step.run_routes(layer.experts.weights, Batch(x), mb.LogicalRoutes(ids, weights), tables.slots, tables.load)
    assert_close(y[:3], portable(x[:3], routes=mb.LogicalRoutes(ids[:3], weights[:3])))
    assert y[3:].isnan().all()
    assert layer.expert_load().tolist() == [3, 2, 1, 2]


def test_forward_mode_derivatives_are_not_dropped():
    x, direction = torch.randn(2, 5, 64)
    with forward_ad.dual_level():
        got, want = (forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))) for layer in layers(CONFIG))
    assert_close(got.tangent, want.tangent)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tracer_sees_torchs_operators_since_it_could_not_see_the_kernels():
    layer, _, x = Target("cpu", torch.device("cpu")).check(mb.MoEConfig(16, 8, 4, 2, dtype=torch.float32), 3)
    assert_close(torch.jit.trace(lambda rows: layer(rows), x, check_trace=False)(x), layer(x))
    with pytest.raises(RuntimeError, match=r"value out of a tracing tensor|tolist"):
        make_fx(layer)(x)

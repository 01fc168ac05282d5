"""A wrong call names its cause and changes nothing."""

import math

import pytest
import torch

import moe_backends as mb
from moe_backends.backend import Batch
from moe_backends.routes import LocalRoutes, PhysicalRoutes
from tests.support.cases import Target, column

CPU = Target("portable", torch.device("cpu"))
CONFIG = mb.MoEConfig(16, 8, 4, 2, num_redundant_experts=2, dtype=torch.float32)
X, IDS, WEIGHTS = torch.ones(3, 16), torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(3, 15)}, r"x has shape \[3, 15\].*hidden_size = 16"),
        ({"x": torch.tensor(1.0)}, "x has shape"),
        ({"x": X.half()}, "x has dtype torch.float16"),
        ({"x": X.to("meta")}, "x is on device meta"),
        ({"x": [[1.0] * 16]}, "x must be a Tensor"),
        ({"router_logits": torch.ones(2, 4)}, r"router_logits has shape \[2, 4\]"),
        ({"router_logits": torch.ones(3, 4).long()}, "router_logits has dtype"),
        ({"router_logits": torch.ones(3, 4, device="meta")}, "router_logits is on device"),
        ({"routes": (IDS, WEIGHTS)}, "routes must be a LogicalRoutes"),
        ({"routes": PhysicalRoutes(IDS, WEIGHTS)}, "must be a LogicalRoutes, got PhysicalRoutes"),
        ({"routes": mb.LogicalRoutes(WEIGHTS, IDS)}, "ids has dtype"),
        ({"routes": mb.LogicalRoutes(IDS, WEIGHTS[:, :1])}, r"weights has shape \[3, 1\]"),
        ({"routes": mb.LogicalRoutes(IDS + 4, WEIGHTS)}, "ids contains 4.*0 to 3"),
        ({"routes": mb.LogicalRoutes(IDS - 2, WEIGHTS)}, "ids contains -2"),
        ({"routes": mb.LogicalRoutes(IDS, WEIGHTS), "router_logits": torch.ones(3, 4)}, "not both"),
    ],
)
def test_a_bad_call(arguments, message):
    layer, _ = CPU.layer(CONFIG)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(**{"x": X, **arguments})
    assert not layer.expert_load().any()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"down": torch.ones(6, 16, 8)}, r"down has shape \[6, 16, 8\].*logical experts"),
        ({"down": torch.ones(4, 16, 8).to(torch.int8)}, "down has dtype torch.int8"),
        ({"down": torch.ones(4, 16, 8, device="meta")}, "down is on the meta device"),
        ({"router": torch.ones(6, 16)}, "router has shape"),
        ({"down_bias": torch.ones(4, 16)}, "down_bias.*expert_bias=True"),
        ({"shared_down": torch.ones(16, 8)}, "shared_down.*shared_intermediate_size"),
        ({"selection_bias": torch.ones(4)}, "selection_bias=True"),
    ],
)
def test_a_bad_load_leaves_the_layer_as_it_was(tensors, message):
    layer, _ = CPU.layer(CONFIG)
    before = layer(X)
    with pytest.raises((TypeError, ValueError), match=message):
        layer.load_weights(gate_up=torch.zeros(4, 16, 16), **tensors)
    assert torch.equal(layer(X), before)


def test_whatever_is_not_loaded_is_named():
    router = mb.RouterConfig(selection_bias=True)
    layer = mb.MoELayer(mb.MoEConfig(16, 8, 4, 2, router=router, dtype=torch.float32), "cpu")
    layer.load_weights(gate_up=torch.ones(4, 16, 16))
    with pytest.raises(RuntimeError, match="down not loaded"):
        layer(X)
    layer.load_weights(down=torch.ones(4, 16, 8))
    with pytest.raises(RuntimeError, match=r"router not loaded.*router_logits="):
        layer(X)
    with pytest.raises(RuntimeError, match="selection_bias not loaded"):
        layer(X, router_logits=torch.ones(3, 4))
    with pytest.raises(ValueError, match="selection_bias holds NaN"):
        layer.load_weights(selection_bias=torch.full((4,), math.nan))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {"top_k": 2}}, "config must be a MoEConfig"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "cuda:99 is not present"),
        ({"backend": "fast"}, "unknown backend 'fast'.*portable"),
        ({"backend": 3}, "not a backend"),
        ({"parallel": "ep"}, "parallel"),
    ],
)
def test_a_bad_construction(arguments, message):
    with pytest.raises((TypeError, ValueError, mb.BackendError), match=message):
        mb.MoELayer(**{"config": CONFIG, **arguments})


@pytest.mark.parametrize(
    ("logical_ids", "ranks", "message"),
    [
        ([0, 1, 2, 3], 1, "has 4 slots"),
        ([0, 1, 2, 3, 4, 5], 1, "for 6 logical"),
        ([0, 1, 3, 3, 0, 0], 1, "expert 2 no slot"),
        ([0, 1, 2, 3, 0, -1], 1, "at least 0"),
        ([0, 1, 2, 3, 0, 0], 2, "2 rank"),
    ],
)
def test_a_bad_placement(logical_ids, ranks, message):
    layer, _ = CPU.layer(CONFIG)
    with pytest.raises(ValueError, match=message):
        layer.rebalance(mb.Placement(logical_ids, ranks))


@pytest.mark.parametrize("invalid", [4, 5, 2**32, -2, -7])
@pytest.mark.parametrize("tokens", [1, 20])
def test_an_invalid_id_that_cannot_raise_makes_only_its_own_token_nan(target, tokens, invalid):
    layer, _, x = target.probe(tokens, hidden_size=16, intermediate_size=16)
    routes = target.routes([[0, invalid]] + [[0, 3]] * (tokens - 1), [[0.5, 0.5]] * tokens)
    direct = LocalRoutes(routes.ids, routes.weights)
    for local in (direct, layer.expert_map.to_local(layer.expert_map.to_physical(layer.expert_map.normalize(routes)))):
        y = layer.experts.runner.run(layer.experts.weights, Batch(x), local)
        assert y[0].isnan().all()
        assert column(y[1:]) == pytest.approx([2.5] * (tokens - 1))

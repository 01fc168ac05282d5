"""Plugins written against release 0.1.0 still serve layers.

Every check runs in a new process, because a process looks for entry points only once.
"""

import dataclasses
import importlib
import os
import sys

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from tests.release.stored import ROOT, assert_close
from tests.support.ranks import run_ranks

CONFIG = mb.MoEConfig(
    32, 16, 4, 2,
    shared_intermediate_size=16, expert_bias=True, router=mb.RouterConfig(selection_bias=True), dtype=torch.float32,
)  # fmt: skip
SHAPES = {
    "gate_up": (4, 32, 32), "down": (4, 32, 16), "gate_up_bias": (4, 32), "down_bias": (4, 32),
    "shared_gate_up": (32, 32), "shared_down": (32, 16), "router": (4, 32), "selection_bias": (4,),
}  # fmt: skip


def install(module):
    """Puts the plugins' distribution on the path, and returns one of its modules."""
    sys.path.insert(0, str(ROOT / "v0_1_0/plugins"))
    return importlib.import_module(module)


def make_layer(config=CONFIG, backend=None, parallel=None):
    """Returns a loaded layer and the weights for the reference. Both are the same on all ranks."""
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) / 5 for name, shape in SHAPES.items()}
    layer, whole = mb.MoELayer(config, "cpu", backend, parallel), mb.MoELayer(config, "cpu", "portable")
    layer.load_weights(**weights)
    whole.load_weights(**weights)
    return layer, whole.read_weights()


def check(layer, weights, x):
    assert_close(layer(x), mb.reference.forward(layer.config, weights, x), mb.reference.tolerance(layer.config))


def check_adapter(layer, weights, x):
    a, b = torch.randn(4, 2, 16), torch.randn(4, 32, 2)
    slot = layer.add_adapter(mb.lora.LayerAdapter(4, down=mb.lora.Factors(a, b, 0.5)))
    want = mb.reference.forward(CONFIG, weights | {"down": weights["down"] + 0.5 * b @ a}, x)
    assert_close(layer(x, adapter_ids=torch.full((len(x),), slot)), want, mb.reference.tolerance(CONFIG))


def backend_is_discovered():
    install("outside_backend")
    assert mb.current_backend("cpu").name == "outside"
    verdicts = {each.name: each for each in mb.explain(CONFIG, "cpu").verdicts}
    assert verdicts["outside"].status == "chosen"
    assert "install the outside driver" in verdicts["absent"].reason
    with pytest.raises(mb.BackendError, match="hidden_size must be even"):
        mb.MoELayer(dataclasses.replace(CONFIG, hidden_size=31), "cpu", "outside")
    with pytest.raises(mb.BackendError, match="activation=gelu"):
        mb.MoELayer(dataclasses.replace(CONFIG, activation="gelu"), "cpu", "outside")
    os.environ["MOE_BACKEND"] = "portable"
    assert mb.current_backend("cpu").name == "portable"


def backend_runs_every_hook():
    calls = install("outside_backend").CALLS
    layer, weights = make_layer()
    x = torch.randn(9, 32)
    check(layer, weights, x)
    assert (calls["fused"], calls["run_beside"]) == (1, 0)
    check(layer, weights, x[:3])
    assert calls["run_beside"] == 1
    assert layer.expert_load().sum() == 12 * CONFIG.top_k

    calls.clear()
    routes = layer.route(x @ weights["router"].T)
    assert_close(layer(x, routes=routes), mb.reference.forward(CONFIG, weights, x), mb.reference.tolerance(CONFIG))
    assert calls == {"route": 1, "run": 2}  # The second run is the shared expert's.

    layer.rebalance(mb.Placement([3, 1, 0, 2]))
    check(layer, weights, x)
    check_adapter(layer, weights, x)
    check(*make_layer(dataclasses.replace(CONFIG, quantization="w8a16"), "outside"), x)


def dispatcher_leaves_the_all_reduce_to_the_layer():
    plugin, dispatchers = install("outside_backend"), install("outside_dispatchers")
    parallel = mb.Parallel(dist.group.WORLD, dispatch=dispatchers.LocalDispatcher)
    layer, weights = make_layer(parallel=parallel)
    assert 0.5 in plugin.LIVE_SHARES
    x = torch.randn(9, 32)
    check(layer, weights, x)
    term, groups = layer.partial(x).take()
    assert groups == (dist.group.WORLD,)
    dist.all_reduce(term)
    assert_close(term, layer.partial(x).finish(), 1e-6)


def dispatcher_exchanges_tokens():
    dispatchers, built = install("outside_dispatchers"), []

    def build(spec):
        built.append(dispatchers.GatheringDispatcher(spec))
        return built[-1]

    x = torch.randn(9, 32).split([3, 6])[dist.get_rank()]
    for capacity in (None, 8):
        layer, weights = make_layer(parallel=mb.Parallel(dist.group.WORLD, dispatch=build, capacity=capacity))
        check(layer, weights, x)
        assert layer.partial(x).take()[1] == ()
        check_adapter(layer, weights, x)
    assert built[-1].input_format is None

    config = dataclasses.replace(CONFIG, quantization="w8a8-int8")
    check(*make_layer(config, "portable", mb.Parallel(dist.group.WORLD, dispatch=build)), x)
    assert built[-1].input_format == ("int8", "channel", "float", 1)


@pytest.mark.parametrize("function", [backend_is_discovered, backend_runs_every_hook])
def test_a_backend(function):
    run_ranks(1, function)


@pytest.mark.parametrize("function", [dispatcher_leaves_the_all_reduce_to_the_layer, dispatcher_exchanges_tokens])
def test_a_dispatcher(function):
    run_ranks(2, function)

"""When a block may replay a graph, on a stand-in for CUDA graphs. test_gpu.py has real ones."""

import copy
import types

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import parametrize

import moe_backends as mb
from moe_backends.integrations.transformers import accelerated, graphs, verdicts
from tests.support.cases import assert_close
from tests.support.fusing import FUSING
from tests.support.models import small_model


@pytest.fixture
def replays(monkeypatch):
    """Like a real graph, the stand-in keeps reading the memory that it was captured with, whatever happens later."""
    calls = []

    def capture(layer, add_shared, given):
        config, inputs = layer.config, [each.clone() for each in given]
        output, weights = graphs.call(layer, add_shared, *inputs), {**layer.experts.weights, **layer.router.weights}
        if add_shared:
            weights |= {f"shared_{name}": tensor[0] for name, tensor in layer.shared.weights.items()}
        weights = {name: tensor.detach() for name, tensor in weights.items()}
        if not add_shared:
            config = mb.MoEConfig(**vars(config) | {"shared_intermediate_size": 0, "shared_expert_gate": False})

        def replay():
            x, *choice = inputs
            routing = {"routes": mb.LogicalRoutes(*choice)} if len(choice) == 2 else {}
            output.copy_(mb.reference.forward(config, weights, x.view(-1, 32), **routing).view(x.shape))
            calls.append(None)

        return output.clone(), graphs._Captured(types.SimpleNamespace(replay=replay), inputs, output)

    monkeypatch.setattr(graphs, "_capture", capture)
    monkeypatch.setattr(graphs, "_can_capture", lambda layer, x: True)
    monkeypatch.setattr(graphs, "_is_ordinary_call", lambda x: True)
    monkeypatch.setattr(accelerated, "avoids_cublas", lambda layer, x: True)
    return calls


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


def router(block):
    return block._modules.get("gate") or block.router


def negate(module, inputs, output):
    return -output


def negated_copy(gate):
    gate = copy.deepcopy(gate)
    gate.weight.neg_()
    return gate


def negated_forward(block, x):
    return -type(block).__base__.forward(block, x)


CHANGES = {
    "in place": lambda block: block.experts.down_proj.neg_(),
    "data": lambda block: setattr(block.experts.down_proj, "data", -block.experts.down_proj),
    "router's data": lambda block: setattr(router(block).weight, "data", -router(block).weight),
    "parameter": lambda block: setattr(block.experts, "down_proj", nn.Parameter(-block.experts.down_proj)),
    "attribute": lambda block: setattr(router(block), "top_k", 1),
    "activation": lambda block: setattr(block.experts, "act_fn", nn.Tanh()),
    "method": lambda block: setattr(block.experts, "_apply_gate", lambda rows: rows.chunk(2, -1)[0]),
    "router's forward": lambda block: setattr(gate := router(block), "forward", lambda x, own=gate.forward: own(-x)),
    "experts' forward": lambda block: setattr(block.experts, "forward", lambda x, *routes: x),
    "router": lambda block: setattr(block, "gate", negated_copy(block.gate)),
    "hook": lambda block: block.experts.register_forward_hook(negate),
    "parametrization": lambda block: parametrize.register_parametrization(block.experts, "down_proj", Negated()),
    "shared hook": lambda block: block.shared_expert.up_proj.register_forward_hook(negate),
    "shared forward": lambda block: setattr(block.shared_expert, "forward", torch.neg),
    "shared module": lambda block: setattr(block, "shared_expert", nn.Identity()),
    "shared class": lambda block: setattr(block.shared_expert.act_fn, "__class__", nn.Tanh),
    "shared bias": lambda block: setattr(block.shared_expert.down_proj, "bias", nn.Parameter(torch.ones(32))),
    "class": lambda block: setattr(block, "__class__", type("Negating", (type(block),), {"forward": negated_forward})),
    "shared data": lambda block: setattr(
        block.shared_expert.up_proj.weight, "data", -block.shared_expert.up_proj.weight
    ),
}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("qwen2_moe", name) for name in CHANGES),
        *(("phimoe", name) for name in ("data", "activation", "parametrization")),
    ],
)
@torch.no_grad()
def test_no_graph_hides_a_change(replays, family, name):
    stock = small_model(family, num_hidden_layers=1)
    mb.accelerate(model := copy.deepcopy(stock))
    blocks, x = [each.model.layers[0].mlp for each in (model, stock)], torch.randn(1, 2, 32)
    before = [blocks[0](x) for _ in range(5)][-1]
    assert len(replays) == 2
    assert_close(before, blocks[1](x), 1e-4)
    for block in blocks:
        CHANGES[name](block)
    assert not torch.allclose(blocks[1](x), before)
    for _ in range(5):
        assert_close(blocks[0](x), blocks[1](x), 1e-4)


# A compiled stock model misses a new hook too, and on torch 2.11 also the new class of an activation.
@pytest.mark.parametrize("name", [name for name in CHANGES if "hook" not in name and name != "shared class"])
@pytest.mark.parametrize("backend", ["portable", FUSING], ids=["traced", "planned"])
@torch.no_grad()
def test_no_compiled_call_hides_a_change(name, backend):
    stock = small_model("qwen2_moe", num_hidden_layers=1)
    stock.set_experts_implementation("batched_mm")
    mb.accelerate(model := copy.deepcopy(stock), backend=backend)
    blocks, x = [each.model.layers[0].mlp for each in (model, stock)], torch.randn(1, 2, 32)
    torch.compiler.reset()
    compiled = torch.compile(lambda rows: blocks[0](rows), backend="eager")
    before = compiled(x)
    for block in blocks:
        CHANGES[name](block)
    assert not torch.allclose(blocks[1](x), before)
    assert_close(compiled(x), blocks[1](x), 1e-4)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [*((name, None) for name in ("deepseek_v3", "gpt_oss", "qwen2_moe", "mixtral")), ("qwen3_moe", "w8a16")],
)
@torch.no_grad()
def test_a_planned_call_follows_its_layer(family, quantization, monkeypatch):
    mb.accelerate(model := small_model(family), quantization, backend=FUSING)
    block, x = model.model.layers[-1].mlp, torch.randn(1, 2, 32)
    torch.compiler.reset()
    compiled, want = torch.compile(lambda rows: block(rows)[0], backend="eager", fullgraph=True), block(x)[0]
    with monkeypatch.context() as patch:
        patch.setattr(mb.MoELayer, "forward", None)  # a planned call does not trace the layer
        assert_close(compiled(x), want, 1e-5)
    assert block.layer.expert_load().sum() == 2 * 2 * block.layer.config.top_k
    with mb.record_routes(block) as routes:
        compiled(x)
    assert len(routes["layer"]) == 1
    model.bfloat16()
    assert_close(compiled(x.bfloat16()), block(x.bfloat16())[0])


@pytest.mark.parametrize("quantization", [None, "w8a16"])
@torch.no_grad()
def test_a_block_follows_experts_from_another_block(quantization):
    mb.accelerate(model := small_model("qwen3_moe"), quantization, backend=FUSING)
    (block, other), x = (decoder.mlp for decoder in model.model.layers), torch.randn(1, 2, 32)
    torch.compiler.reset()
    compiled, own = torch.compile(lambda rows: block(rows), backend="eager"), block.experts
    before = compiled(x)
    block.experts = other.experts
    want = block(x)
    assert not torch.allclose(want, before)
    assert_close(compiled(x), want, 1e-5)
    block.experts, own.forward = own, other.experts.forward
    assert_close(block(x), want, 1e-5)


@pytest.mark.parametrize("backend", ["portable", FUSING], ids=["traced", "planned"])
@torch.no_grad()
def test_blocks_share_a_compiled_graph_only_if_they_are_alike(backend):
    models = [small_model("qwen2_moe", num_experts_per_tok=top_k, num_hidden_layers=4) for top_k in (2, 3)]
    torch.compiler.reset()
    counter, x = CompileCounter(), torch.randn(1, 2, 32)
    compiled = torch.compile(lambda block: block(x), backend=counter, fullgraph=True)
    for model in models:
        mb.accelerate(model, backend=backend)
        for decoder in model.model.layers:
            y = compiled(decoder.mlp)
            assert decoder.mlp.layer.expert_load().sum() == 2 * model.config.num_experts_per_tok  # so the layer ran
            assert_close(y, decoder.mlp(x), 1e-5)
    # A model's first block may get a graph of its own, since only its config is the object that the shared runner has.
    assert 2 <= counter.frame_count <= 4


@torch.no_grad()
def test_an_unchanged_block_is_not_checked_again(replays, monkeypatch):
    mb.accelerate(model := small_model("qwen2_moe"))
    block, x = model.model.layers[0].mlp, torch.randn(1, 2, 32)
    model(torch.tensor([[5]]), output_router_logits=True)  # which leaves hooks of transformers behind
    block(x)
    monkeypatch.setattr(verdicts.Verdicts, "check_block", None)
    assert torch.equal(block(x), block(x))


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoehybrid"])
@torch.no_grad()
def test_a_forward_outlives_its_model(family):
    mb.accelerate(model := small_model(family))
    decoder = model.model.layers[0]
    forward, x = (decoder.mlp if family == "qwen2_moe" else decoder.block_sparse_moe).forward, torch.randn(1, 2, 32)
    want = forward(x)
    del model, decoder
    assert torch.equal(forward(x), want)

import dataclasses

import pytest
import torch

import moe_backends as mb
from moe_backends import reference
from tests.support.cases import EVERY_OPTION, Target, assert_close, column

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda", "portable"])
def gpu(request):
    return Target(request.param, torch.device("cuda", 0))


def capture(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call()

    def replay():
        output.fill_(torch.nan)
        graph.replay()
        return output

    return replay


@pytest.mark.parametrize("tokens", [1, 50, 1500])
@pytest.mark.parametrize(
    "config",
    [
        EVERY_OPTION,
        dataclasses.replace(EVERY_OPTION, num_zero_experts=2, router=mb.RouterConfig(), dtype=torch.bfloat16),
    ],
)
def test_a_replay_follows_new_input(gpu, config, tokens):
    layer, weights, x = gpu.check(config, tokens)
    replay = capture(lambda: layer(x))
    for _ in range(3):
        assert_close(replay(), reference.forward(config, weights, x))
        x.normal_()


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_replay_follows_a_rebalance_and_a_reload(gpu, tokens):
    layer, weights, x = gpu.probe(tokens)
    logits = gpu.tensor([[9.0, 0, 0, 9]] * tokens)
    replay = capture(lambda: layer(x, router_logits=logits))
    for logical_ids in ([3, 2, 1, 0], [1, 0, 3, 2]):
        layer.rebalance(mb.Placement(logical_ids))
        assert column(replay()) == pytest.approx([2.5] * tokens)
    layer.load_weights(down=2 * weights["down"])
    assert column(replay()) == pytest.approx([5] * tokens)


def test_a_long_prompt_frees_nothing_that_a_graph_uses(gpu):
    layer, _, x = gpu.probe(4096)
    logits = gpu.tensor([[9.0, 0, 0, 9]] * 4096)
    replay = capture(lambda: layer(x[:4], router_logits=logits[:4]))
    assert column(layer(x, router_logits=logits)) == pytest.approx([2.5] * 4096)
    canaries = [torch.full((2**power,), 7.0, device="cuda") for power in range(4, 22) for _ in range(4)]
    assert column(replay()) == pytest.approx([2.5] * 4)
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("tokens", [1, 3, 50, 600])
@pytest.mark.parametrize("shared", [64, 16384], ids=["the aux stream ends first", "the aux stream ends last"])
def test_a_shared_expert_on_the_aux_stream_gives_the_bits_of_an_eager_call(shared, tokens, monkeypatch):
    """The calls are chained, so that each reuses the memory of the previous one and reads its output."""
    config = mb.MoEConfig(512, 256, 64, 8, shared_intermediate_size=shared, shared_expert_gate=True)
    layer, _, x = Target("cuda", torch.device("cuda", 0)).check(config, tokens)
    logits, streams, run_shared = torch.randn(tokens, 64, device="cuda"), [], layer.shared.runner.experts.run

    def watched(weights, batch, routes):
        streams.append(torch.cuda.current_stream())
        return run_shared(weights, batch, routes)

    def chain():
        streams[:] = [torch.cuda.current_stream()]
        return layer(layer(layer(x, logits), logits), logits)

    monkeypatch.setattr(layer.shared.runner.experts, "run", watched)
    replay = capture(chain)
    assert len(streams) == 4
    assert streams[0] not in streams[1:]
    for _ in range(200):
        x.normal_()
        assert torch.equal(replay(), chain())


@pytest.mark.parametrize("part", ["experts", "shared"])
def test_a_capture_can_end_after_an_error_on_either_stream(part):
    layer, _, x = Target("cuda", torch.device("cuda", 0)).check(EVERY_OPTION, 9)
    want, weights = layer(x), getattr(layer, part).weights
    down, weights["down"] = weights["down"], torch.nn.Parameter(weights["down"].cpu(), requires_grad=False)
    with pytest.raises(ValueError, match="cpu tensor"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x)
    weights["down"] = down
    assert torch.equal(capture(lambda: layer(x))(), want)


def test_compiled_with_cuda_graphs(gpu):
    torch.compiler.reset()
    layer, weights = gpu.layer(EVERY_OPTION)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True, dynamic=True)
    for tokens in (5, 5, 5, 40, 40, 40, 5):
        x = gpu.randn(tokens, 40)
        assert_close(compiled(x), reference.forward(EVERY_OPTION, weights, x))
    assert layer.expert_load().sum() == 3 * 140


def test_moving_a_layer_changes_its_backend():
    layer, _, x = Target(None, torch.device("cpu")).check(EVERY_OPTION, 9)
    want = layer(x)
    assert (layer.backend.name, layer.cuda().backend.name) == ("cpu", "cuda")
    assert_close(layer(x.cuda()), want)
    assert torch.equal(layer.cpu()(x), want)

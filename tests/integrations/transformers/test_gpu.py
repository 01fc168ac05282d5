"""Whole transformers models on a GPU."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from torch._dynamo.utils import counters

import moe_backends as mb
from moe_backends.integrations.transformers import graphs
from tests.support.cases import assert_close
from tests.support.models import FAMILIES, logits, small_model

pytestmark = pytest.mark.gpu
_THREE_LAYERS = {"granitemoehybrid": {"layer_types": ["attention"] * 3}}


@pytest.mark.parametrize("family", [family for family in FAMILIES if "vl" not in family])
def test_the_logits_stay_the_same(family):
    model = small_model(family)
    model.set_experts_implementation("eager")
    want = logits(model.cuda())
    assert {entry.backend for entry in mb.accelerate(model).entries} == {"cuda"}
    assert_close(logits(model), want, 1e-4)


def test_a_model_loads_quantized_onto_the_gpu(tmp_path):
    small_model("deepseek_v3").save_pretrained(tmp_path)
    on_cpu, on_gpu = (mb.load_model(tmp_path, device, quantization="w4a16") for device in ("cpu", "cuda"))
    assert_close(logits(on_gpu), logits(on_cpu), 1e-4)
    assert_close(logits(on_cpu.cuda()), logits(on_gpu), 1e-4)


def test_generate_compiles_whole_and_captures_with_a_static_cache():
    model, prompt = small_model("qwen2_moe").cuda(), torch.tensor([[5, 6, 7]], device="cuda")
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    mb.accelerate(model)
    want = model.generate(prompt, **options)
    counters.clear()
    assert torch.equal(model.generate(prompt, **options, cache_implementation="static"), want)
    assert counters["stats"]["unique_graphs"]
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(None) or replay(graph))
    return calls


def with_and_without_graphs(family, quantization=None):
    models = [model := small_model(family).cuda(), copy.deepcopy(model)]
    for model, enabled in zip(models, (True, False), strict=True):
        mb.accelerate(model, quantization, graphs=enabled)
    return models


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("qwen2_moe", None), ("llama4_text", None), ("phimoe", None), ("longcat_flash", "w8a16")],
)
def test_decoding_from_graphs_gives_the_same_bits_and_load(replays, family, quantization):
    prompts = torch.tensor([[5, 6, 7], [8, 9, 10], [11, 12, 13]], device="cuda")
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    results = []
    for model in with_and_without_graphs(family, quantization):
        with torch.inference_mode():
            steps = [*model.generate(prompts[:1], **options).logits]
        steps += [step for count in (3, 1) for step in model.generate(prompts[:count], **options).logits]
        results.append([*steps, *(each.expert_load() for each in model.modules() if isinstance(each, mb.MoELayer))])
    assert replays
    torch.testing.assert_close(*results, rtol=0, atol=0)


@torch.no_grad()
def test_a_graph_follows_every_change_to_its_layer(replays):
    blocks = [model.model.layers[0].mlp for model in with_and_without_graphs("qwen2_moe")]
    for change in (
        lambda layer: None,
        lambda layer: layer.load_weights(down=2 * layer.read_weights()["down"]),
        lambda layer: layer.rebalance(mb.Placement(range(15, -1, -1))),
        lambda layer: layer.load_state_dict(
            {k: -t if "down" in k else t for k, t in layer.state_dict().items()}, assign=True
        ),
        lambda layer: setattr(layer.router.router, "data", -layer.router.router),
        lambda layer: layer.bfloat16(),
        lambda layer: layer.half(),
    ):
        for block in blocks:
            change(block.layer)
        replays.clear()
        inputs = torch.randn(5, 1, 1, 32, device="cuda", dtype=blocks[0].layer.config.dtype)
        assert torch.equal(*(torch.stack([block(x) for x in inputs]) for block in blocks))
        assert len(replays) >= 2
    assert torch.equal(copy.deepcopy(blocks[0])(inputs[0]), blocks[1](inputs[0]))


def test_no_graph_hides_a_call_from_what_watches_it(replays):
    block, x = with_and_without_graphs("qwen3_moe")[0].model.layers[0].mlp, torch.randn(1, 1, 32, device="cuda")
    with torch.no_grad():
        want = [block(x) for _ in range(4)][-1]
        with mb.record_routes(block) as routes:
            block(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = block(x)
    assert (len(replays), len(routes["layer"]), block(x).requires_grad) == (1, 1, True)
    graph.replay()
    assert torch.equal(captured, want)


def test_threads_that_share_a_graph_get_their_own_answers(replays):
    blocks = [torch.no_grad()(model.model.layers[0].mlp.forward) for model in with_and_without_graphs("qwen3_moe")]
    inputs = torch.randn(300, 1, 1, 32, device="cuda")
    for x in inputs[:3]:
        blocks[0](x)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(blocks[0], inputs))), torch.stack(list(map(blocks[1], inputs))))
    assert len(replays) == 300


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("thin", [False, True])
@torch.no_grad()
def test_a_graph_holds_no_product_by_cublas(replays, monkeypatch, family, thin):
    """Its workspace belongs to a stream, and `torch.compile` frees it while the graph lives on."""
    monkeypatch.setattr(graphs, "router_suits_gemv", lambda tokens, weights: thin)
    monkeypatch.setattr("moe_backends.kernels.logits.router_suits_gemv", lambda tokens, weights: thin)
    block, x = with_and_without_graphs(family)[0].model.layers[0].mlp, torch.randn(1, 1, 32, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(4):
            block(x)
    products = [event for event in profile.events() if re.fullmatch(r"aten::(add|b|badd?b)?m[mv]", event.name)]
    assert (len(products), len(replays)) == (0 if thin else 4, 1)  # once a call, and not again for the capture


@torch.no_grad()
def test_a_failed_capture_leaves_the_layer_running(replays, monkeypatch):
    blocks = [model.model.layers[0].mlp for model in with_and_without_graphs("qwen3_moe")]
    x, forward = torch.randn(1, 1, 32, device="cuda"), blocks[0].layer.forward

    def failing(*arguments, **keywords):
        y = forward(*arguments, **keywords)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("planted")
        return y

    monkeypatch.setattr(blocks[0].layer, "forward", failing)
    with pytest.warns(RuntimeWarning, match="capturing failed: planted"):
        assert all(torch.equal(blocks[0](x), blocks[1](x)) for _ in range(5))
    assert not replays


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("quantization", [None, "w4a16"])
@torch.no_grad()
def test_a_captured_graph_follows_update_weights(family, quantization):
    model, new = small_model(family).cuda(), small_model(family)
    mb.accelerate(model, quantization)
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 32, device="cuda")
    block(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = block(x)[0]
    mb.update_weights(model, new.state_dict().items())
    graph.replay()
    mb.accelerate(new.cuda(), quantization)
    assert torch.equal(captured, new.model.layers[0].mlp(x)[0])


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoehybrid", "phimoe"])
@pytest.mark.parametrize("quantization", [None, "w4a16"])
@pytest.mark.parametrize("way", ["load_model", "accelerate first", "dispatch first"])
def test_layers_are_offloaded_from_the_gpu(family, quantization, way, tmp_path):
    model = small_model(family, num_hidden_layers=3, **_THREE_LAYERS.get(family, {}))
    model.save_pretrained(tmp_path)
    want = mb.load_model(tmp_path, "cuda", quantization=quantization)
    device_map = {"lm_head": 0} | {f"model.{name}": 0 for name, _ in model.model.named_children() if name != "layers"}
    device_map |= {"model.layers.0": 0, "model.layers.1": "cpu", "model.layers.2": "disk"}
    if way == "load_model":
        model = mb.load_model(tmp_path, quantization=quantization, device_map=device_map, offload_folder=tmp_path / "o")
    else:
        steps = [
            lambda: mb.accelerate(model, quantization),
            lambda: accelerate.dispatch_model(model, device_map, offload_dir=tmp_path / "o", offload_buffers=True),
        ]
        for step in steps if way == "accelerate first" else reversed(steps):
            step()
    assert_close(logits(model), logits(want), 1e-4)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    prompt = torch.tensor([[5, 6]], device="cuda")
    assert_close(*(torch.stack(each.generate(prompt, **options).logits) for each in (model, want)), 1e-4)
    layers = [each for each in model.modules() if isinstance(each, mb.MoELayer)]
    assert [(each.backend.name, each.experts.down.is_meta) for each in layers] == [("cuda", n > 0) for n in range(3)]


@pytest.mark.parametrize("family", ["qwen2_moe", "phimoe"])
def test_data_parallel_gives_the_stock_gradients(family):
    stock, tokens = small_model(family).cuda(), torch.randint(3, 64, (4, 9), device="cuda")
    stock.set_experts_implementation("eager")
    mb.accelerate(model := copy.deepcopy(stock))
    for each in (stock, model):
        torch.nn.DataParallel(each, [0, 0])(tokens, use_cache=False).logits.square().sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-4)

"""Offloaded experts in a graph: on a GPU, and on a CPU that poses as an accelerator."""

import ctypes
import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import moe_backends as mb
from moe_backends.offload import host
from moe_backends.portable.backend import PortableBackend
from moe_backends.testing.adapters import random_adapter
from moe_backends_cpu.backend import CpuBackend
from tests.offload.layers import CONFIG, check, expected, favour, offloaded, tokens_for
from tests.support.cases import assert_close

WIDE = mb.MoEConfig(256, 128, 16, 4, quantization="w4a16")  # with enough work for several threads


class Posing(CpuBackend):
    """A backend that is its own `HostLink`. It makes a host call at once, and keeps it for `replay`."""

    name = "posing"

    def __init__(self):
        super().__init__()
        self.capturing, self.memory = False, []

    def host_link(self, device):
        return self

    def pinned(self, size):
        self.memory.append(torch.zeros(size, dtype=torch.uint8))
        return self.memory[-1]

    def mapped(self, pinned):
        return pinned

    def is_capturing(self):
        return self.capturing

    def enqueue(self, call):
        function, output = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(call.function), self.memory[-1]
        self.replay = lambda: function(call.argument) or output.clone()
        self.replay()

    def synchronize(self):
        pass


def posed_capture(layer, x, **options):
    """Return the layer's output, and a function that makes the host's call again and returns the host's output."""
    with mock.patch.object(layer.backend, "capturing", True):
        y, replay = layer(x, **options), layer.backend.replay
    return y, lambda: replay().view(x.dtype).view(x.shape)


def capture(layer, x, **options):
    """Return a function that replays the call."""
    layer(x, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x, **options)
    return lambda: graph.replay() or y.clone()


@pytest.mark.parametrize("count", [1, 70])
def test_a_host_call_gives_the_bits_of_an_eager_one(count):
    layer = offloaded("cpu", WIDE, stream_tokens=1000, backend=Posing())
    x, ids = tokens_for(layer, count), torch.full([count], layer.add_adapter(random_adapter(WIDE, 2)))
    for options in ({}, {"adapter_ids": ids}):
        assert torch.equal(posed_capture(layer, x, **options)[0], layer(x, **options))


def test_host_calls_from_several_threads_repeat_on_their_own_pool():
    layer = offloaded("cpu", WIDE, 0, backend=Posing())
    with mock.patch("os.sched_getaffinity", return_value=range(9)), mock.patch("torch.get_num_threads", return_value=4):
        captured = [posed_capture(layer, tokens_for(layer, count)) for count in (1, 2, 40)]
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda each: all(torch.equal(each[1](), each[0]) for _ in range(100)), captured))


def test_a_host_call_on_replaced_weights_gives_nan_and_makes_the_next_call_raise():
    layer = offloaded("cpu", residents=0, backend=Posing())
    y, replay = posed_capture(layer, x := tokens_for(layer, 3))
    layer.load_weights(down=2 * layer.read_weights()["down"])
    assert_close(replay(), 2 * y)
    layer.bfloat16()
    assert replay().isnan().all()
    with pytest.raises(RuntimeError, match=r"gave NaN.*weights were replaced"):
        layer(x.bfloat16())
    check(layer)


def test_what_a_graph_could_not_follow_is_refused(monkeypatch):
    layer = offloaded("cpu", backend=Posing())
    x = tokens_for(layer, 3)
    with pytest.raises(RuntimeError, match="a training call"):
        posed_capture(layer, x.clone().requires_grad_())
    layer.experts.down.mul_(2)
    with pytest.raises(RuntimeError, match="call it once before capturing"):
        posed_capture(layer, x)
    monkeypatch.setattr(host, "select_for_host", lambda spec: PortableBackend())
    check(layer := offloaded("cpu", dataclasses.replace(CONFIG, top_k=4), backend=Posing()))
    with pytest.raises(RuntimeError, match="portable backend cannot be captured"):
        posed_capture(layer, x)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [0, 8])
def test_a_thousand_replays_repeat_and_follow_swaps_and_reloads(count):
    layer = offloaded("cuda", dataclasses.replace(WIDE, shared_intermediate_size=128), count)
    replay = capture(layer, x := tokens_for(layer, 2))
    assert torch.stack([replay() for _ in range(1000)]).eq(layer(x)).all()
    favour(layer, list(range(8, 16)))
    for change in (lambda: mb.update_residents(layer), lambda: layer.load_weights(down=torch.randn(16, 256, 128))):
        change()
        x.normal_()
        assert_close(y := replay(), expected(layer, x))
        assert torch.equal(y, layer(x))


@pytest.mark.gpu
def test_a_replay_with_adapters_and_one_on_replaced_weights():
    layer = offloaded("cuda", WIDE)
    x, ids = tokens_for(layer, 2), torch.tensor([-1, layer.add_adapter(random_adapter(WIDE, 2))], device="cuda")
    replay = capture(layer, x, adapter_ids=ids)
    assert torch.equal(replay(), layer(x, adapter_ids=ids))
    layer.experts.down = layer.experts.down.clone()
    layer(x)
    assert replay().isnan().all()
    with pytest.raises(RuntimeError, match="weights were replaced"):
        layer(x)


@pytest.mark.gpu
def test_a_layer_may_be_deleted_while_its_replays_are_queued():
    layer = offloaded("cuda", WIDE)
    replay, want = capture(layer, x := tokens_for(layer, 2)), layer(x)
    outputs = [replay() for _ in range(200)]
    del layer
    gc.collect()
    assert torch.stack(outputs).eq(want).all()


@pytest.mark.gpu
def test_the_compilers_graphs_capture_it():
    layer = offloaded("cuda", WIDE)
    compiled, counters = torch.compile(layer, mode="reduce-overhead", fullgraph=True), torch._dynamo.utils.counters
    skips = counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        for _ in range(4):
            assert_close(compiled(x := tokens_for(layer, 1)), expected(layer, x))
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert layer.experts.offloaded._host._captured
    torch.compiler.reset()

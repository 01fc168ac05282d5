"""The kernels run on torch's threads, and their results do not depend on those."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_backends as mb
from tests.support.cases import Target

CPU = Target("cpu", torch.device("cpu"))


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("quantization", [None, "w4a16", "w8a8-int8"])
def test_the_bits_do_not_depend_on_the_number_of_threads(quantization):
    config = mb.MoEConfig(328, 200, 9, 4, quantization=quantization, shared_intermediate_size=72)
    layer, _ = CPU.layer(config)
    for tokens in (1, 7, 300):
        x, outputs = CPU.randn(tokens, 328, dtype=config.dtype), []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            outputs.append((layer.router_logits(x), layer(x)))
        assert all(all(map(torch.equal, each, outputs[0])) for each in outputs)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_no_threads_are_started_beside_those_of_torch():
    layer, _ = CPU.layer(mb.MoEConfig(256, 128, 4, 2))
    x = CPU.randn(64, 256, dtype=torch.bfloat16)
    torch.set_num_threads(3)
    torch.ones(2**20).sum()
    before = set(os.listdir("/proc/self/task"))
    layer(x)
    assert set(os.listdir("/proc/self/task")) <= before


def test_calls_from_several_threads_neither_mix_nor_lose_counts():
    layer, _ = CPU.layer(mb.MoEConfig(256, 128, 4, 2))
    inputs = [CPU.randn(1 + index % 9, 256, dtype=torch.bfloat16) for index in range(200)]
    want, load = [layer(x) for x in inputs], layer.expert_load(reset=True)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(layer, inputs), want))
    assert torch.equal(layer.expert_load(), load)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_runs_after_its_parent_has_used_threads():
    torch.set_num_threads(2)
    layer, _ = CPU.layer(mb.MoEConfig(256, 128, 4, 2))
    x = CPU.randn(32, 256, dtype=torch.bfloat16)
    want = layer(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not torch.equal(layer(x), want)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0

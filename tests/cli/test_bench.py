"""The stock transformers block in `bench`."""

import json
import sys

import pytest
import torch

import moe_backends as mb
from moe_backends.cli import shapes, stock_timing
from moe_backends.cli.stock_block import IMPLEMENTATIONS, StockBlock
from moe_backends.cli.workload import random_batches, reference_output
from moe_backends.testing.weights import random_tensors

CPU = torch.device("cpu")
ARGUMENTS = "bench", "tiny", "--tokens", "20", "--device", "cpu"


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", mb.MoEConfig(128, 128, 4, 2))


@pytest.fixture
def bench(command):
    return lambda *options: json.loads(command(*ARGUMENTS, "--json", *options).out)[0]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"router": mb.RouterConfig(renormalize=False), "shared_intermediate_size": 16, "shared_expert_gate": True},
        {"router": mb.RouterConfig("sigmoid", True, 2.5, 4, 2, True), "shared_intermediate_size": 16},
        {"router": mb.RouterConfig(num_groups=4, top_groups=2, group_score="max"), "activation": "gelu"},
        {"router": mb.RouterConfig(renormalize=False, score_after_top_k=True), "activation": "gelu_tanh"},
    ],
)
def test_the_stock_block_matches_the_reference(options, implementation):
    config = mb.MoEConfig(32, 16, 16, 3, dtype=torch.float32, **options)
    weights, ((batch,),) = random_tensors(config, CPU), random_batches(config, [40], CPU)
    block = StockBlock(config, weights, implementation)
    assert mb.reference.relative_error(block(*batch), reference_output(config, weights, batch)) < 1e-5
    assert block._experts.config._experts_implementation == implementation
    assert block._experts.down_proj.data_ptr() == weights["down"].data_ptr()


@pytest.mark.parametrize("quantization", ["none", "w4a16", "w4a4-mxfp4"])
def test_the_json_has_the_stock_time_and_the_speedup(bench, quantization):
    result = bench("--quantization", quantization)
    stock = result["stock_eager"]
    assert stock["speedup"] == stock["us"] / result["eager_us"]
    assert 0 < stock["error"] < 1e-2
    assert (result["stock_graph"], result["stock_left_out"]) == (None, None)


def test_the_table_names_the_fastest_implementation(command, monkeypatch):
    times = iter([3000.0, 1000.0, 2000.0])
    monkeypatch.setattr(stock_timing, "eager_us", lambda calls, device: next(times))
    assert command(*ARGUMENTS).out.split()[-4:-1] == ["1.00", "ms", IMPLEMENTATIONS[1]]


def test_a_stock_block_with_a_wrong_output_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(StockBlock, "__call__", lambda self, x, logits: torch.zeros_like(x))
    result = bench()
    assert (result["passed"], result["stock_eager"]) == (True, None)
    assert "eager differs by 1.0e+00 from the reference" in result["stock_left_out"]


def test_a_stock_block_that_runs_out_of_memory_is_left_out(bench, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(StockBlock, "__call__", run_out)
    assert "eager failed: out of memory" in bench()["stock_left_out"]
    monkeypatch.setattr(stock_timing, "reference_output", run_out)
    assert bench()["stock_left_out"] == "it ran out of memory"
    monkeypatch.setattr(stock_timing, "host_memory", lambda: 2**19)
    assert "may not fit in memory" in bench()["stock_left_out"]


def test_without_transformers_ours_is_still_timed(command, monkeypatch):
    for name in {"transformers", *(name for name in sys.modules if name.startswith("transformers."))}:
        monkeypatch.setitem(sys.modules, name, None)
    output = command(*ARGUMENTS)
    assert ("TFLOP/s" in output.out, "stock" in output.out) == (True, False)
    assert "the stock block was left out for tiny: it needs transformers" in output.err


def test_other_reasons_to_leave_the_stock_block_out(bench, monkeypatch):
    assert bench("--no-stock")["stock_left_out"] == "--no-stock was given"
    monkeypatch.setitem(shapes.SHAPES, "tiny", mb.MoEConfig(32, 16, 4, 2, expert_bias=True))
    assert bench()["stock_left_out"] == "bench builds no stock block with expert biases"

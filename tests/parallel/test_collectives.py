"""The collectives that a call makes: their number, order and size."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from benchmarks.traffic import token_bytes
from moe_backends.backend import Batch
from moe_backends.parallel.message import Message
from moe_backends.quantization.formats import FORMATS
from moe_backends.quantization.quantizer import fake_quantize_inputs
from moe_backends.routes import PhysicalRoutes
from tests.support.cases import EVERY_OPTION, Target, assert_close, column
from tests.support.ranks import Layout, parallel_layer, recording, run_ranks

CPU = Target("portable", torch.device("cpu"))
SIZES, TOKENS, OUTPUTS = "all_gather", "all_to_all", "all_to_all"  # an all-gather of uneven token counts
EXPECTED = {
    ("replicated", False, None): ["all_reduce", "all_reduce"],
    ("replicated", False, 4): ["all_reduce", "all_reduce"],
    ("all-gather", False, None): [SIZES, TOKENS, OUTPUTS, "all_reduce"],
    ("all-to-all", False, None): ["all_to_all", TOKENS, OUTPUTS, "all_reduce"],
    ("all-gather", True, None): [SIZES, TOKENS, SIZES, TOKENS, OUTPUTS, OUTPUTS],
    ("all-to-all", True, None): [SIZES, TOKENS, "all_to_all", TOKENS, OUTPUTS, OUTPUTS],
    ("all-gather", False, 4): ["all_gather", OUTPUTS, "all_reduce"],
    ("all-to-all", False, 4): ["all_gather", OUTPUTS, "all_reduce"],
    ("all-gather", True, 4): ["all_gather", "all_gather", OUTPUTS, OUTPUTS],
    ("all-to-all", True, 4): ["all_gather", "all_gather", OUTPUTS, OUTPUTS],
}


def count_collectives(target):
    layout = Layout(2, 2)
    single, weights = target.layer(EVERY_OPTION)
    for parallel in layout.every_way():
        own, total = layout.own_rows(parallel, (3, 0, 4, 1))
        x = target.randn(total, 40)
        for capacity in (None, 4):
            layer = parallel_layer(target, EVERY_OPTION, weights, dataclasses.replace(parallel, capacity=capacity))
            expected = EXPECTED[parallel.dispatch, parallel.sequence_parallel, capacity]
            with recording() as calls:
                layer(x[own])
            assert [name for name, _ in calls] == expected, (parallel, capacity, calls)

            with recording() as calls:
                term, groups = layer.partial(x[own]).take()
            assert [name for name, _ in calls] + ["all_reduce"] * len(groups) == expected
            for group in groups:
                dist.all_reduce(term, group=group)
            assert_close(term, single(x)[own])


def test_each_reduction_is_done_once_by_the_layer_or_by_the_caller(target):
    run_ranks(4, count_collectives, target)


@pytest.mark.parametrize("first", ["finish", "take"])
@pytest.mark.parametrize("second", ["finish", "take"])
def test_a_partial_is_not_a_tensor_and_is_used_once(first, second):
    layer, _, x = CPU.probe()
    partial = layer.partial(x, routes=CPU.routes([[0, 3]], [[0.5, 0.5]]))
    with pytest.raises(TypeError):
        x + partial
    y, groups = partial.take() if first == "take" else (partial.finish(), ())
    assert (column(y), groups) == ([2.5], ())
    with pytest.raises(RuntimeError, match="already used"):
        getattr(partial, second)()


def sent_once(quantization):
    single, weights, x = CPU.probe(4, quantization=quantization, dtype=torch.bfloat16)
    layer = parallel_layer(CPU, single.config, weights, mb.Parallel(dist.group.WORLD, dispatch="all-to-all"))
    routes = CPU.routes([[0, 1], [1, 0], [1, 2], [-1, -1]], [[0.5, 0.5]] * 4)
    with recording() as calls:
        assert_close(layer(x, routes=routes), single(x, routes=routes))
    row = {None: 256, "fp8-block": 128 + 4, "w4a4-mxfp4": 64 + 4, "w4a16": 256}[quantization] + 2 * 8
    assert calls[1][1][3] == [3 * row, row]
    assert token_bytes(single.config, quantized=True) == row


@pytest.mark.parametrize("quantization", [None, "fp8-block", "w4a4-mxfp4", "w4a16"])
def test_a_token_is_sent_quantized_and_once_to_each_rank_that_needs_it(quantization):
    run_ranks(2, sent_once, quantization)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(  # with e4m3 scales, tokens travel unquantized
    "args", dict.fromkeys(f.inputs for f in FORMATS.values() if f.inputs and f.inputs.scale != "e4m3"), ids=str
)
def test_quantizing_a_token_before_dispatch_changes_nothing(target, args, dtype):
    x = (torch.randn(200, 201) * torch.logspace(-3, 3, 200)[:, None]).to(target.device, dtype)
    x[0], x[1, :150], x[2, 7], x[3, 9] = 0, 0, torch.nan, torch.inf
    message = Message(x, PhysicalRoutes(x[:, :3].int(), x[:, :3].float()), args)
    got, want = fake_quantize_inputs(args, message.read(message.rows)[0]), fake_quantize_inputs(args, x)
    good = got.isfinite().all(1)
    assert (~good).nonzero().flatten().tolist() == [2, 3]
    torch.testing.assert_close(got[good], want[good], rtol=3e-7 * (dtype == torch.float32), atol=0)


def overlapped():
    _, weights = CPU.layer(EVERY_OPTION)
    for parallel in Layout(2).every_way(capacity=3)[1:]:
        layer, real_wait = parallel_layer(CPU, EVERY_OPTION, weights, parallel), dist.Work.wait
        with (
            recording() as calls,
            mock.patch.object(layer.shared.runner, "run", lambda _, b, r: calls.append(("shared", ())) or b.x),
            mock.patch.object(dist.Work, "wait", lambda work, wait=real_wait: calls.append(("wait", ())) or wait(work)),
        ):
            layer(torch.randn(3, 40))
        assert [name for name, _ in calls][:3] == ["all_gather", "shared", "wait"]


def test_the_shared_expert_runs_while_the_tokens_travel():
    run_ranks(2, overlapped)


def spread():
    single, weights, x = CPU.probe(12, top_k=1, num_redundant_experts=2)
    routes = CPU.routes([[0]] * 12, [[1.0]] * 12)
    layer = parallel_layer(CPU, single.config, weights, mb.Parallel(dist.group.WORLD))
    layer.rebalance(mb.Placement([0, 1, 2, 3, 0, 0], 2))
    term, _ = layer.partial(x, routes=routes).take()
    assert column(term) == [[1, 0, 0], [0, 1, 1]][dist.get_rank()] * 4

    layer = parallel_layer(CPU, single.config, weights, mb.Parallel(dist.group.WORLD, dispatch="all-to-all"))
    with recording() as calls:
        layer(x[:1], routes=CPU.routes([[0]], [[1.0]]))
    assert calls[0][1][0].view(torch.int64).sum() == 1  # so ranks with one token each do not all pick one replica

    single, weights, x = CPU.probe(num_redundant_experts=1)
    layer = parallel_layer(CPU, single.config, weights, mb.Parallel(dist.group.WORLD))
    alone = (layer.partial(x, routes=CPU.routes([[0, other]], [[1.0, 0]])).take()[0] for other in (1, 2))
    assert sum(column(term)[0] for term in alone) == 1


def test_tokens_go_to_replicas_in_round_robin():
    run_ranks(2, spread)


class BroadcastDispatcher:
    """A vendor's dispatcher, for ranks with equal numbers of tokens."""

    reduce_groups = ()

    def __init__(self, spec):
        self.group = spec.group

    def dispatch(self, x, routes, even):
        def gathered(rows):
            parts = [rows.clone() for _ in range(self.group.size())]
            for rank, part in enumerate(parts):
                dist.broadcast(part, group=self.group, group_src=rank)
            return torch.cat(parts)

        self.arrived = Batch(gathered(x)), PhysicalRoutes(gathered(routes.ids), gathered(routes.weights))
        return self

    def receive(self, addend):
        self.addend = 0 if addend is None else addend
        return self.arrived

    def combine(self, rows):
        dist.all_reduce(rows, group=self.group)
        return rows.chunk(self.group.size())[self.group.rank()] + self.addend


def through_a_vendor():
    layout = Layout(2, 2)
    single, weights = CPU.layer(EVERY_OPTION)
    parallel = mb.Parallel(*layout.groups(), BroadcastDispatcher, capacity=5)
    own, total = layout.own_rows(parallel, (5, 2))
    layer, x = parallel_layer(CPU, EVERY_OPTION, weights, parallel), torch.randn(total, 40)
    assert_close(layer(x[own]), single(x)[own])
    assert torch.equal(layer.expert_load(), single.expert_load())


def test_a_third_party_dispatcher():
    run_ranks(4, through_a_vendor)

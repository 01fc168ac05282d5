"""Inputs on which other MoE layers have failed across ranks. `Target.probe` describes the weights."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from tests.support.cases import assert_close, column
from tests.support.ranks import Layout, parallel_layer, recording, run_ranks


def probe(target, parallel, tokens=1, ids=(0, 3), **options):
    single, weights, x = target.probe(tokens, **options)
    ids = target.tensor([ids]).expand(tokens, -1)
    return parallel_layer(target, single.config, weights, parallel), x, mb.LogicalRoutes(ids, torch.ones_like(ids) / 2)


def assert_column(y, values):
    assert column(y) == pytest.approx(values), (column(y), values)


def shared_expert(target, layout):
    for width in (128, 1):  # sharded across the ranks, and then replicated on each
        layer, x, routes = probe(target, mb.Parallel(*layout.groups()), 5, shared_intermediate_size=width)
        assert_column(layer(x, routes=routes), [12.5] * 5)
        term, (group,) = layer.partial(x, routes=routes).take()
        dist.all_reduce(term, group=group)
        assert_column(term, [12.5] * 5)


@pytest.mark.parametrize("layout", [Layout(1, 2), Layout(4)], ids=str)
def test_the_shared_expert_is_added_once(target, layout):
    run_ranks(layout.size, shared_expert, target, layout)


def own_rows_and_empty_ranks(target):
    for parallel in Layout(2).every_way()[1:]:
        for counts, ids, want in [
            ((3, 1), (0, 3), 2.5),
            ((3, 0), (0, 3), 2.5),
            ((0, 0), (0, 3), 0),
            ((3, 0), (0, 1), 1.5),
        ]:
            tokens = counts[dist.get_rank()]
            layer, x, routes = probe(target, parallel, tokens, ids)
            with recording() as calls:
                y = layer(x, routes=routes)
            assert (y.shape, len(calls)) == ((tokens, 128), 3)
            assert_column(y, [want] * tokens)


def test_each_rank_gets_its_own_rows_summed_once_even_if_it_has_none(target):
    run_ranks(2, own_rows_and_empty_ranks, target)


def remote_experts(target):
    for parallel in Layout(2).every_way():
        layer, x, routes = probe(target, parallel, ids=(0, -1))
        assert_column(layer(x, routes=routes), [0.5])
        for tokens in (1, 20, 20):
            layer, x, routes = probe(target, parallel, tokens)
            del [torch.full((size,), torch.nan, device=target.device) for size in (128, 2**12, 2**16)][:]
            assert_column(layer(x, routes=routes), [2.5] * tokens)
    layer, x, routes = probe(target, mb.Parallel(dist.group.WORLD))
    assert_column(layer.partial(x, routes=routes).take()[0], [(0.5, 2.0)[dist.get_rank()]])


def test_skipped_and_remote_routes_add_nothing(target):
    run_ranks(2, remote_experts, target)


def invalid_id(target):
    for parallel in Layout(2).every_way():
        layer, x, _ = probe(target, parallel, 2, num_zero_experts=1)
        with mock.patch("moe_backends.layer.call.check_id_range"):  # as on an accelerator
            y = layer(x, routes=target.routes([[3, 5], [0, 3]], [[0.5, 0.5]] * 2))
        assert y[0].isnan().all()
        assert_column(y[1:], [2.5])


def test_an_invalid_id_makes_only_its_own_token_nan(target):
    run_ranks(2, invalid_id, target)


def partial_group(target):
    config = mb.MoEConfig(128, 192, 4, 2, quantization="w4a16")
    single, weights = target.layer(config)
    layer = parallel_layer(target, config, weights, mb.Parallel(None, dist.group.WORLD))
    assert (layer.experts.down.shape[2], layer.experts.down_scale.shape[2]) == ((64, 32)[dist.get_rank()], 1)
    x = target.randn(7, 128, dtype=config.dtype)
    assert_close(layer(x), mb.reference.forward(config, single.read_weights(), x))


def test_the_last_shard_ends_in_a_partial_group(target):
    run_ranks(2, partial_group, target)


def replicas(target):
    for parallel in Layout(2).every_way():
        layer, x, _ = probe(target, parallel, 12, top_k=1, num_redundant_experts=2)
        assert layer.placement == mb.Placement([0, 1, 2, 3, 0, 1], 2)
        layer.rebalance(mb.Placement([0, 1, 2, 3, 0, 0], 2))
        assert layer.experts.down[:, 0, 0].tolist() == [[1, 2, 3], [4, 1, 1]][dist.get_rank()]
        assert_column(layer(x, torch.eye(4, device=target.device).repeat(3, 1)), [1, 2, 3, 4] * 3)
        with pytest.raises(ValueError, match="router_logits"):
            layer(x, x[:, :6])


def test_replicas_do_not_widen_the_logits(target):
    run_ranks(2, replicas, target)


def over_capacity(target, layout):
    for parallel in layout.every_way(capacity=4)[1:]:
        own, _ = layout.own_rows(parallel, (5, 1, 1, 1))
        layer, x, routes = probe(target, parallel, own.stop - own.start)
        with pytest.raises(ValueError, match="capacity=4"):
            layer(x, routes=routes)
        assert not layer.expert_load().any()
        assert_column(layer(x, routes=routes, capacity=5), [2.5] * len(x))


@pytest.mark.parametrize("layout", [Layout(2), Layout(2, 2)], ids=str)
def test_a_batch_over_capacity_drops_nothing_and_hangs_no_rank(target, layout):
    run_ranks(layout.size, over_capacity, target, layout)

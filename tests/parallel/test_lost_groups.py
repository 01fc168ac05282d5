"""Once a rank has died or the ranks were found out of step, every call raises without waiting for anything."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from moe_backends.parallel import recovery
from moe_backends.parallel.replicated import Replicated
from tests.parallel.test_failures import MOVED, built
from tests.support.ranks import recording, run_ranks


class OwnCollective(Replicated):
    """A user's dispatcher, which calls torch.distributed directly."""

    def dispatch(self, x, routes, even):
        dist.all_reduce(torch.ones(1), group=self.reduce_groups[0])
        return super().dispatch(x, routes, even)


def assert_every_call_raises_at_once(layer, other, x):
    calls = (
        lambda: layer(x),
        lambda: other.partial(x),
        layer.expert_load,
        lambda: layer.rebalance(MOVED),
        lambda: layer.reserve_adapters(8),
        lambda: mb.MoELayer(layer.config, "cpu", parallel=layer.parts.ranks.options),
    )
    no_store = mock.patch.object(dist.ProcessGroup, "get_group_store", side_effect=AssertionError("used the store"))
    with no_store, recording() as collectives:
        for call in calls:
            with pytest.raises(RuntimeError, match="out of step"):
                call()
    assert not collectives


def after_a_death():
    cases = [
        ("all-gather", lambda layer, x: layer(x)),
        ("all-to-all", lambda layer, x: layer(x)),
        (OwnCollective, lambda layer, x: layer(x)),
        ("replicated", lambda layer, x: layer.partial(x).finish()),
        ("all-gather", lambda layer, x: layer.expert_load()),
        ("replicated", lambda layer, x: layer.rebalance(MOVED)),
    ]
    parallels = [mb.Parallel(dist.new_group(timeout=datetime.timedelta(seconds=20)), None, way) for way, _ in cases]
    pairs = [(built(parallel), built(parallel)) for parallel in parallels]
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    for (_, first_call), ((layer, _, x, _), (other, *_)) in zip(cases, pairs, strict=True):
        with pytest.raises(RuntimeError, match=r"peer|Timed out|Broken pipe"):
            first_call(layer, x)
        assert_every_call_raises_at_once(layer, other, x)


def test_after_a_rank_has_died_every_call_raises_at_once():
    run_ranks(2, after_a_death)


def after_raising_alone(where):
    parallel = mb.Parallel(dist.new_group(timeout=datetime.timedelta(seconds=20)))
    (layer, _, x, _), (other, *_) = built(parallel), built(parallel)
    if dist.get_rank() == 0:
        unfinished = other.partial(x)
        owner, name, call = {
            "forward": (layer.experts.runner, "route", lambda: layer(x)),
            "all-reduce": (dist, "all_reduce", lambda: layer(x)),
            "rebalance": (layer.expert_map, "check", lambda: layer.rebalance(MOVED)),
        }[where]
        with mock.patch.object(owner, name, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            call()
        with mock.patch.object(recovery, "TIMEOUT", recovery.TIMEOUT / 300), recording() as collectives:
            with pytest.raises(RuntimeError, match="out of step"):
                layer.expert_load()
            with pytest.raises(RuntimeError, match="out of step"):
                unfinished.finish()
        assert not collectives
        assert_every_call_raises_at_once(layer, other, x)
    dist.barrier()


@pytest.mark.parametrize("where", ["forward", "all-reduce", "rebalance"])
def test_ranks_that_are_out_of_step_are_waited_for_only_once(where):
    run_ranks(2, after_raising_alone, where)

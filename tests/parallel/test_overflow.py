"""A rank that is over capacity where the others cannot see it, as under NCCL. These tests run on gloo."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from tests.parallel.test_failures import CPU
from tests.support.cases import assert_close
from tests.support.ranks import Layout, parallel_layer, recording, run_ranks

CONFIG = mb.MoEConfig(32, 32, 4, 2, shared_intermediate_size=32, dtype=torch.float32)


def two_layers(parallel):
    """Return two parallel layers with different weights, and the same two on a single rank."""
    mock.patch("moe_backends.parallel.capacity.is_free_to_read", return_value=False).start()
    mock.patch("moe_backends.parallel.group.Group.goes_through_host", False).start()
    singles, weights = zip(*(CPU.layer(CONFIG) for _ in range(2)), strict=True)
    layers = [parallel_layer(CPU, CONFIG, each, parallel) for each in weights]
    return torch.nn.Sequential(*layers), torch.nn.Sequential(*singles)


@contextlib.contextmanager
def raises_before_any_collective(kind, message):
    with recording() as calls, pytest.raises(kind, match=message):
        yield
    assert not calls


def overflow(model, single, x):
    if len(x) > 4:
        with pytest.warns(RuntimeWarning, match="5 tokens, more than capacity=4"):
            y = model(x)
        assert y.shape == x.shape
        assert y.isnan().all()
    else:
        assert_close(model(x), single(x))


def carrying_on(layout):
    for parallel in layout.every_way(capacity=4)[1:]:
        (model, single), (own, total) = two_layers(parallel), layout.own_rows(parallel, (5, 2, 1, 0))
        x = torch.randn(total, 32)[own]
        for call in (lambda m=model, x=x: m(x[:4]), model[1].expert_load, lambda m=model: m[0].reserve_adapters(8)):
            overflow(model, single, x)
            if len(x) > 4:
                with raises_before_any_collective(ValueError, "an earlier call .* 5 tokens, more than capacity=4"):
                    call()
                # The other ranks are already in the call that raised here, so no other call may take its place.
                for other in (lambda m=model, x=x: m[1](x[:4]), model[0].expert_load):
                    with raises_before_any_collective(RuntimeError, "repeat that call"):
                        other()
            call()
            assert_close(model(x[:4]), single(x[:4]))


@pytest.mark.parametrize("layout", [Layout(2), Layout(2, 2)], ids=str)
def test_the_overfull_rank_raises_in_its_next_step_and_the_group_carries_on(layout):
    run_ranks(layout.size, carrying_on, layout)


def in_the_second_layer():
    (first, second), single = two_layers(mb.Parallel(dist.group.WORLD, dispatch="all-to-all"))
    x = torch.randn(7, 32).split([5, 2])[dist.get_rank()]
    overflow(lambda x: second(first(x), capacity=4), single, x)
    hidden = first(x[:4])
    if len(x) > 4:
        with raises_before_any_collective(ValueError, "5 tokens"):
            second(hidden, capacity=4)
        with raises_before_any_collective(RuntimeError, "repeat that call"):
            first(x[:4])
    assert_close(second(hidden, capacity=4), single(x[:4]))


def test_a_model_cannot_restart_while_the_other_ranks_wait_in_a_later_layer():
    run_ranks(2, in_the_second_layer)


def with_no_exchange_to_keep_up():
    model, single = two_layers(mb.Parallel(dist.group.WORLD, dispatch="all-gather", capacity=4))
    x = torch.randn(5, 32)
    if dist.get_rank() == 0:
        capturing = mock.patch.object(torch.cpu, "is_current_stream_capturing", create=True, return_value=True)
        with capturing, raises_before_any_collective(ValueError, "5 tokens"):
            model(x)
    assert_close(model(x[:4]), single(x[:4]))

    alone, _ = dist.new_subgroups(1)
    for tensor_group in (None, dist.group.WORLD):  # every rank has the same tokens, so all of them know
        model, single = two_layers(mb.Parallel(alone, tensor_group, "all-gather", capacity=4))
        with pytest.raises(ValueError, match="this rank has 5 tokens"):
            model(x)
        assert_close(model(x[:4]), single(x[:4]))


def test_the_call_itself_raises_during_capture_or_if_all_ranks_share_the_tokens():
    run_ranks(2, with_no_exchange_to_keep_up)

"""Ranks that disagree, fail or die get an error, and never a wrong answer."""

import copy
import dataclasses
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from moe_backends.parallel import migration, recovery
from moe_backends.parallel.group import Group
from tests.support.cases import EVERY_OPTION, Target, assert_close
from tests.support.ranks import Layout, parallel_layer, recording, run_ranks

CPU = Target("portable", torch.device("cpu"))
MOVED = mb.Placement([5, 4, 3, 3, 2, 1, 0, 5], 2)


def built(parallel, config=EVERY_OPTION):
    single, weights = CPU.layer(config)
    x = torch.randn(9, config.hidden_size, dtype=config.dtype)
    return parallel_layer(CPU, config, weights, parallel), weights, x, single(x)


def disagreeing_at_construction():
    groups, is_outlier = tuple(Layout(2, 2).groups()), dist.get_rank() == 3
    for name, value in [("top_k", 2), ("num_redundant_experts", 0), ("quantization", "w8a16"), ("dtype", torch.half)]:
        config = dataclasses.replace(EVERY_OPTION, **{name: value}) if is_outlier else EVERY_OPTION
        with pytest.raises(ValueError, match=f"disagree on {name}: rank 0 has .*, but rank 3 has {value}"):
            mb.MoELayer(config, "cpu", parallel=mb.Parallel(*groups))
    for name, value in [("dispatch", "all-to-all"), ("capacity", 8)]:
        with pytest.raises(ValueError, match=f"disagree on {name}"):
            mb.MoELayer(EVERY_OPTION, "cpu", parallel=mb.Parallel(*groups, **({name: value} if is_outlier else {})))
    with pytest.raises(RuntimeError, match="unknown backend" if is_outlier else r"failed on rank 3: .*unknown backend"):
        mb.MoELayer(EVERY_OPTION, "cpu", "fast" if is_outlier else None, mb.Parallel(*groups))
    for expert_group, tensor_group in [(groups[0], groups[0]), (dist.group.WORLD, groups[1])]:
        with pytest.raises(ValueError, match="two axes of one grid"):
            mb.MoELayer(EVERY_OPTION, "cpu", parallel=mb.Parallel(expert_group, tensor_group))
    with pytest.raises(ValueError, match="4 ranks for 3 slots"):
        mb.MoELayer(mb.MoEConfig(8, 8, 3, 1), "cpu", parallel=mb.Parallel(dist.group.WORLD))
    with pytest.raises(ValueError, match="cannot be sharded 4 ways"):
        mb.MoELayer(mb.MoEConfig(8, 2, 3, 1), "cpu", parallel=mb.Parallel(None, dist.group.WORLD))
    with pytest.raises(ValueError, match="2 dimensions"):
        mb.Parallel(dist.device_mesh.init_device_mesh("cpu", (2, 2)))


def test_all_raise_at_construction():
    run_ranks(4, disagreeing_at_construction)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_group": 2}, "expert_group must be a process group"),
        ({"tensor_group": -100}, "not a member of tensor_group"),
        ({"dispatch": "alltoall"}, "dispatch must be one of"),
        ({"sequence_parallel": True}, "needs dispatch"),
        ({"capacity": 0}, "capacity must be at least 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mb.Parallel(**options)


def disagreeing_at_rebalance():
    parallel, is_outlier = mb.Parallel(*Layout(2, 2).groups()), dist.get_rank() == 3
    (layer, _, x, want), (other, *_) = built(parallel), built(parallel)
    before = layer.placement
    with pytest.raises(ValueError, match="disagree on the placement"):
        layer.rebalance(before if is_outlier else MOVED)
    for twin in (other, copy.deepcopy(layer)):
        with pytest.raises(ValueError, match="disagree on which layer"):
            (twin if is_outlier else layer).rebalance(MOVED)
    with pytest.raises(ValueError if is_outlier else RuntimeError, match="on 1 rank"):
        layer.rebalance(mb.Placement(MOVED.logical_ids) if is_outlier else MOVED)
    with (
        mock.patch.object(migration, "PIECE_BYTES", 2**60 if is_outlier else 2**10),
        pytest.raises(RuntimeError, match="allocate"),
    ):
        layer.rebalance(MOVED)
    assert layer.placement == before
    assert_close(layer(x), want)


def test_all_raise_at_a_rebalance_and_keep_the_old_placement():
    run_ranks(4, disagreeing_at_rebalance)


def interrupted(failing):
    layer, weights, x, want = built(mb.Parallel(dist.group.WORLD))
    swaps, real = iter(range(2 if dist.get_rank() in failing else 99)), dist.all_to_all_single

    def swap(*arguments, **keywords):
        if next(swaps, None) is None:
            raise RuntimeError("the link is down")
        return real(*arguments, **keywords)

    with mock.patch.object(dist, "all_to_all_single", swap), pytest.raises(RuntimeError) as error:
        layer.rebalance(MOVED)
    assert "Load these again: gate_up, down" in error.value.__notes__[0]
    assert layer.experts.gate_up[:, 0, 0].isnan().all()  # so that a captured graph gives NaN too
    if len(failing) == 2:
        with pytest.raises(RuntimeError, match=r"gate_up, down.* not loaded"):
            layer(x)
        layer.load_weights(**weights)
        assert_close(layer(x), want)
    else:  # Loading cannot help: this rank's next collective would be matched with a piece of the move.
        layer.load_weights(**weights)
        with mock.patch.object(recovery, "TIMEOUT", recovery.TIMEOUT / 300), recording() as calls:
            with pytest.raises(RuntimeError, match="out of step"):
                layer(x)
            assert not calls


@pytest.mark.parametrize("failing", [(1,), (0, 1)])
def test_after_an_error_during_the_move_every_rank_refuses_to_run(failing):
    run_ranks(2, interrupted, failing)


def dying(dispatch, how):
    group = dist.new_group(timeout=dist.default_pg_timeout / 1800 * 3)
    layer, _, x, _ = built(mb.Parallel(group, dispatch=dispatch))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out" if how == "stalls" else "peer|Timed out"):
            layer(x)
    elif how == "dies":
        os._exit(0)
    if how == "stalls":
        dist.barrier()


@pytest.mark.parametrize(
    ("dispatch", "how"),
    [("replicated", "dies"), ("all-gather", "dies"), ("all-to-all", "dies"), ("all-to-all", "stalls")],
)
def test_a_dead_rank_gives_an_error(dispatch, how):
    run_ranks(2, dying, dispatch, how)


def carrying_on(dispatch):
    group = dist.new_group(timeout=dist.default_pg_timeout / 1800 * 2)
    (first, _, x, want), (second, *_) = (built(mb.Parallel(group, dispatch=dispatch)) for _ in range(2))
    with pytest.raises(TypeError):  # on all ranks, which stay in step
        second(x.double())
    assert_close(first(x), want)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            second(x)
    else:
        with pytest.raises(TypeError):
            second(x.double())
        with mock.patch.object(recovery, "TIMEOUT", recovery.TIMEOUT / 300):
            for call in (lambda: first(x), first.expert_load, lambda: first.rebalance(MOVED)):
                with pytest.raises(RuntimeError, match="out of step"):
                    call()
    dist.barrier()


@pytest.mark.parametrize("dispatch", ["replicated", "all-to-all"])
def test_a_rank_that_raised_alone_is_not_paired_with_another_layers_call(dispatch):
    run_ranks(2, carrying_on, dispatch)


def call_that_raises(layer, x, point):
    """Call a layer with a mock that raises at `point`. They are listed in the order in which a call reaches them."""
    owner, name = {
        "router": (layer.experts.runner, "route"),
        "physical ids": (layer.expert_map, "to_physical"),
        "inside dispatch": (Group, "all_gather"),
        "shared expert": (layer.shared, "run_term"),  # the all-gather has been started, but not waited for
        "local ids": (layer.expert_map, "to_local"),
        "routed experts": (layer.experts, "run_term"),
        "inside combine": (Group, "all_to_all"),
    }[point]
    with mock.patch.object(owner, name, side_effect=MemoryError(point)), pytest.raises(MemoryError, match=point):
        layer(x)


def raising_in_one_call(points, is_in_step):
    # With a capacity, dispatch does not wait for the other rank. The barrier runs on a group that stays in step.
    group = dist.new_group(timeout=dist.default_pg_timeout / 1800 * 30)
    layer, _, x, want = built(mb.Parallel(group, dispatch="all-gather", capacity=9))
    call_that_raises(layer, x, points[dist.get_rank()])
    if is_in_step:
        assert_close(layer(x), want)
    else:
        with recording() as calls, pytest.raises(RuntimeError, match="out of step"):
            layer(x)
        assert not calls
    dist.barrier()


@pytest.mark.parametrize(
    "points",
    [("router", "shared expert"), ("router", "inside dispatch"), ("routed experts", "inside combine")],
    ids=" and ".join,
)
def test_ranks_that_raise_at_different_steps_of_one_call_are_out_of_step(points):
    run_ranks(2, raising_in_one_call, points, False)


@pytest.mark.parametrize("points", [("router", "physical ids"), ("local ids", "routed experts")], ids=" and ".join)
def test_ranks_that_raise_between_the_same_steps_for_different_reasons_carry_on(points):
    run_ranks(2, raising_in_one_call, points, True)


def in_pieces(quantization):
    config = dataclasses.replace(EVERY_OPTION, intermediate_size=256, quantization=quantization)
    layer, _, x, want = built(mb.Parallel(*Layout(2, 2).groups()), config)
    addresses = [tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())]
    with mock.patch.object(migration, "PIECE_BYTES", 4096), recording() as calls:
        layer.rebalance(MOVED)
    assert 0 < max(t.nbytes for name, arguments in calls if name == "all_to_all" for t in arguments[:2]) <= 4096
    assert addresses == [tensor.data_ptr() for tensor in (*layer.parameters(), *layer.buffers())]
    assert_close(layer(x), want)
    with recording() as calls:
        layer.rebalance(MOVED)
    assert "all_to_all" not in dict(calls)


@pytest.mark.parametrize("quantization", [None, "w8a8-int8"])
def test_a_rebalance_is_in_place_and_through_a_bounded_buffer(quantization):
    run_ranks(4, in_pieces, quantization)


def state_dicts(folder):
    from safetensors.torch import load_file, save_file

    parallel, rank = mb.Parallel(*Layout(2, 2).groups()), dist.get_rank()
    layer, _, x, want = built(parallel)
    layer.rebalance(MOVED)
    save_file(layer.state_dict(), folder / f"{rank}.safetensors")
    dist.barrier()
    restored = mb.MoELayer(EVERY_OPTION, "meta", parallel=parallel)
    with pytest.raises(RuntimeError if rank else ValueError, match="share has the"):
        restored.load_state_dict(load_file(folder / f"{rank or 1}.safetensors"), assign=True)
    restored.load_state_dict(load_file(folder / f"{rank}.safetensors"), assign=True)
    assert restored.placement == MOVED
    assert_close(copy.deepcopy(restored)(x), want)
    assert_close(restored.bfloat16()(x.bfloat16()), layer.bfloat16()(x.bfloat16()))


def test_each_rank_restores_its_own_state_and_no_other(tmp_path):
    run_ranks(4, state_dicts, tmp_path)


def refusing():
    layer, _, x, _ = built(mb.Parallel(dist.group.WORLD))
    with pytest.raises(RuntimeError, match="only first derivatives"):
        torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="whole tensors"):
        layer.read_weights()


def test_second_derivatives_and_whole_weights_are_refused():
    run_ranks(2, refusing)

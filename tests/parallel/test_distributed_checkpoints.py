"""A state dict comes back whole from `torch.distributed.checkpoint`, on any ranks and in any placement."""

import copy
import dataclasses
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_backends as mb
from moe_backends.testing.adapters import random_adapter
from moe_backends.testing.weights import random_tensors
from tests.support.cases import QUANTIZATIONS
from tests.support.ranks import Layout, parallel_layer, run_ranks
from tests.support.training import CONFIG, CPU, assert_near, assert_same, layers, shuffled

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WIDE = mb.MoEConfig(128, 448, 3, 2, num_redundant_experts=1, shared_intermediate_size=256, dtype=torch.float32)
# One format for each way of sharding a tensor, the last of which cannot be sharded.
FORMATS = ["fp8-block", "nvfp4", *QUANTIZATIONS[-5:-2]]
CONFIGS = [CONFIG, *(dataclasses.replace(WIDE, quantization=each) for each in FORMATS)]


def built(config, parallel, seed, placement, target=CPU):
    layer = parallel_layer(target, config, random_tensors(config, CPU.device, seed), parallel)
    if placement:
        layer.rebalance(shuffled(layer, placement))
    return layer


def save_all(folder, layout):
    parallel = mb.Parallel(*layout.groups()) if layout else None
    model = nn.ModuleList([built(config, parallel, 0, number % 3) for number, config in enumerate(CONFIGS)])
    dcp.save(model.state_dict(), checkpoint_id=folder)


def load_all(folder, layout):
    parallel = mb.Parallel(*layout.groups()) if layout else None
    native = dataclasses.replace(CPU, backend="cpu")  # The portable backend saved the checkpoint.
    model = nn.ModuleList(
        [built(config, parallel, 1, 7 * (number % 2), native) for number, config in enumerate(CONFIGS)]
    )
    fresh = nn.ModuleList([mb.MoELayer(config, "cpu", native.backend, parallel) for config in CONFIGS])
    dcp.load(model.state_dict(), checkpoint_id=folder)  # in place, which is enough for a layer that has weights
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder)
    fresh.load_state_dict(state)
    for config, *both in zip(CONFIGS, model, fresh, strict=True):
        want = built(config, parallel, 0, 0, native)
        for layer in both:
            want.rebalance(layer.placement)
            torch.testing.assert_close(layer.state_dict(), want.state_dict(), rtol=0, atol=0, msg=str(config))
            assert torch.equal(layer(x := torch.randn(5, config.hidden_size)), want(x))


def load_and_save(source, target, layout):
    load_all(source, layout)
    save_all(target, layout)


def test_dense_and_quantized_layers_move_between_numbers_of_ranks(tmp_path):
    save_all(tmp_path / "1", None)
    run_ranks(4, load_and_save, tmp_path / "1", tmp_path / "4", Layout(2, 2))
    run_ranks(3, load_and_save, tmp_path / "4", tmp_path / "3", Layout(3))
    load_all(tmp_path / "3", None)


def training_run(wrap, parallel, seed):
    """Return a plain model and one on this rank, both with an adapter, and the latter's wrapper and the optimizers."""
    plain, model = (nn.Sequential(layer) for layer in layers(CONFIG, parallel, seed=seed))
    for each in (plain, model):
        each[0].add_adapter(random_adapter(CONFIG, 2, shared_outer=True, seed=seed), trainable=True)
    wrapped = wrap(model)
    return plain, model, wrapped, [torch.optim.Adam(each.parameters(), 0.01, eps=1e-3) for each in (plain, model)]


def step(model, optimizer, x):
    model[0](x, adapter_ids=torch.zeros(len(x), dtype=torch.int32)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def resuming(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "inner"))

    def shard(model):
        fully_shard(model[0], mesh=mesh["replicas"])
        return model

    def replicate(model):
        return DistributedDataParallel(model, process_group=mesh["replicas"].get_group())

    ways = [
        (lambda model: model, mb.Parallel(mesh["replicas"], mesh["inner"])),
        (shard, mb.Parallel(mesh["inner"])),
        (replicate, mb.Parallel(tensor_group=mesh["inner"])),
        (shard, None),
        (lambda model: model, None),
        (shard, mb.Parallel(tensor_group=mesh["inner"])),
    ]
    plain, _, _, (reference, _) = training_run(*ways[0], 0)
    for number, way in enumerate(ways):
        _, model, wrapped, (_, optimizer) = training_run(*way, number)
        if number % 2:
            model[0].rebalance(shuffled(model[0], number))
        if number:
            state = dict(zip("mo", get_state_dict(wrapped, optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder / str(number - 1))
            set_state_dict(wrapped, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        x = torch.randn(9, CONFIG.hidden_size)
        step(plain, reference, x)
        step(model, optimizer, x)
        model[0].rebalance(shuffled(model[0], 10 + number), optimizer=optimizer)
        assert_same(model[0], plain[0], case=f"run {number}")
        state = dict(zip("mo", get_state_dict(wrapped, optimizer), strict=True))
        place = [
            {"checkpoint_id": folder / str(number)},
            {"storage_writer": dcp.FileSystemWriter(folder / str(number))},
        ]
        dcp.async_save(state, **place[number % 2]).result()


def test_training_resumes_in_another_layout_with_its_optimizer(tmp_path):
    run_ranks(4, resuming, tmp_path)


def own_checkpoints(folder, parallel):
    """Each rank saves under its own key or in its own folder, now and as release 0.1.0 did."""
    config = dataclasses.replace(CONFIG, intermediate_size=64, num_redundant_experts=2)  # so that parts have one shape
    layer, x, rank = built(config, parallel, 0, 1), torch.randn(5, CONFIG.hidden_size), dist.get_rank()
    ways = [
        (lambda rank: f"r{rank}", lambda rank: {"checkpoint_id": folder / "keys"}),
        (lambda rank: "layer", lambda rank: {"checkpoint_id": folder / str(rank), "no_dist": True}),
    ]
    for key, place in ways:
        for state in (layer.state_dict(), {name: each + 0 for name, each in layer.state_dict().items()}):
            dcp.save({key(rank): state}, **place(rank))
            dist.barrier()
            for placement in (0, 2):
                other = built(config, parallel, 1, placement)
                dcp.load({key(rank): (loaded := other.state_dict())}, **place(rank))
                other.load_state_dict(loaded)
                assert other.placement == layer.placement
                assert torch.equal(other(x), layer(x))
            dcp.load({key(1 - rank): (loaded := other.state_dict())}, **place(1 - rank))
            with pytest.raises(ValueError, match="slot range and shard ranges"):
                other.load_state_dict(loaded)


def own_files(folder):
    parallel = mb.Parallel(dist.group.WORLD)
    layer, x = built(CONFIG, parallel, 0, 1), torch.randn(5, CONFIG.hidden_size)
    state, file = layer.state_dict(), io.BytesIO()
    assert state["experts.down"].size() == layer.experts.down.shape
    assert type(state["experts.down"] + 1) is torch.Tensor
    torch.save(state, file)
    for saved in (torch.load(io.BytesIO(file.getvalue())), safetensors.torch.load(safetensors.torch.save(state))):
        assert {type(each) for each in saved.values()} == {torch.Tensor}
        (other := built(CONFIG, parallel, 1, 2)).load_state_dict(saved)
        assert other.placement == layer.placement
        assert torch.equal(other(x), layer(x))
    (other := built(CONFIG, parallel, 1, 2)).load_state_dict(copy.deepcopy(state), assign=True)
    assert type(other.experts.down) is nn.Parameter

    # As when async_save hands the state to another process.
    dcp.save(pickle.loads(ForkingPickler.dumps(copy.deepcopy(state))), checkpoint_id=folder)
    dcp.load((other := built(CONFIG, parallel, 1, 0)).state_dict(), checkpoint_id=folder)
    assert_near(other(x), layer(x))

    for cast in (torch.Tensor.double, lambda each: each.data, lambda each: each.type(torch.float64)):
        dcp.save({k: cast(v) if v.is_floating_point() else v for k, v in state.items()}, checkpoint_id=folder)
        dcp.load((other := built(CONFIG, parallel, 1, 0)).state_dict(), checkpoint_id=folder)
        assert_near(other(x), layer(x))

    optimizer = torch.optim.Adagrad(layer.requires_grad_().parameters())  # it has state before its first step
    dcp.save(get_state_dict(layer, optimizer)[1], checkpoint_id=folder)
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert stored["state.experts.down.sum"].size[0] == CONFIG.counts.num_physical_experts

    for each in (parallel, mb.Parallel(tensor_group=dist.group.WORLD)):
        own_checkpoints(folder, each)

    _, layer = layers(CONFIG, mb.Parallel(tensor_group=dist.group.WORLD))
    optimizer = torch.optim.Adafactor(layer.parameters())
    layer(x).sum().backward()
    optimizer.step()
    with pytest.raises(dcp.CheckpointException, match="not a part of a whole"):
        dcp.save(optimizer.state_dict(), checkpoint_id=folder / "factored")


def test_a_ranks_own_file_has_plain_tensors(tmp_path):
    run_ranks(2, own_files, tmp_path)


def test_a_load_in_place_does_not_move_the_experts_again(tmp_path):
    saved, layer = built(CONFIG, None, 0, 1), built(CONFIG, None, 1, 0)
    dcp.save({key: each + 0 for key, each in saved.state_dict().items()}, checkpoint_id=tmp_path)  # as 0.1.0 did
    dcp.load(state := layer.state_dict(), checkpoint_id=tmp_path)
    layer.load_state_dict(state)
    assert torch.equal(layer(x := torch.randn(5, CONFIG.hidden_size)), saved(x))


def from_the_meta_device(folder):
    source = built(CONFIG, None, 0, 1)
    dcp.save(source.state_dict(), checkpoint_id=folder)
    layer = fully_shard(mb.MoELayer(CONFIG, "meta"), mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
    dcp.load(state := layer.state_dict(), checkpoint_id=folder)
    layer.load_state_dict(state)
    assert_near(layer(x := torch.randn(5, CONFIG.hidden_size)), source(x))


def test_fsdp_loads_a_layer_that_was_built_on_the_meta_device(tmp_path):
    run_ranks(2, from_the_meta_device, tmp_path)

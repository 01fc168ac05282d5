"""Each rank loads its own part of a checkpoint."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import moe_backends as mb
from moe_backends.checkpoints.tensors import TensorFiles
from tests.support.cases import assert_close
from tests.support.ranks import Layout, run_ranks


@pytest.fixture
def folder(tmp_path):
    """A Qwen3-MoE block with a file for each expert."""
    from tests.support import checkpoints  # the ranks import this module, and do not need transformers

    tensors = checkpoints.dense_tensors()
    (checkpoints.write(tmp_path, tensors) / "model.safetensors").unlink()
    files = {name: f"{name.split('.')[5]}.safetensors" for name in tensors}
    for file in set(files.values()):
        safetensors.torch.save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def reads_only_its_part(folder, quantization):
    parallel, real, read = mb.Parallel(*Layout(2, 2).groups()), TensorFiles.read, {}

    def spy(files, name, *arguments):
        read[name] = real(files, name, *arguments)
        return read[name]

    with mock.patch.object(TensorFiles, "read", spy):
        layer = mb.MoELayer.from_pretrained(folder, device="cpu", parallel=parallel, quantization=quantization)
    experts = {name: tensor for name, tensor in read.items() if "experts" in name}
    assert {name.split(".")[5] for name in experts} == [{"0", "1"}, {"2", "3"}][dist.get_rank() // 2]
    width = (256, 128)[dist.get_rank() % 2] if quantization else 192
    assert {tensor.numel() for tensor in experts.values()} == {256 * width}
    x = torch.randn(9, 256, dtype=torch.bfloat16)
    assert_close(layer(x), mb.MoELayer.from_pretrained(folder, device="cpu", quantization=quantization)(x))


@pytest.mark.parametrize("quantization", [None, "fp8-block"])
def test_a_rank_reads_only_its_part(folder, quantization):
    run_ranks(4, reads_only_its_part, folder, quantization)


def damaged_file(folder):
    expected = (RuntimeError, r"failed on rank 1: .*3\.safetensors") if dist.get_rank() == 0 else (ValueError, "trunc")
    with pytest.raises(expected[0], match=expected[1]):
        mb.MoELayer.from_pretrained(folder, device="cpu", parallel=mb.Parallel(dist.group.WORLD))


def test_a_file_that_only_one_rank_opens_fails_all_if_it_is_damaged(folder):
    (folder / "3.safetensors").write_bytes((folder / "3.safetensors").read_bytes()[:-9])
    run_ranks(2, damaged_file, folder)


def different_checkpoints(folders):
    with pytest.raises(ValueError, match="disagree on the checksum of the checkpoint"):
        mb.MoELayer.from_pretrained(folders[dist.get_rank()], device="cpu", parallel=mb.Parallel(dist.group.WORLD))


def test_ranks_with_different_checkpoints_raise(folder, tmp_path_factory):
    from tests.support import checkpoints

    run_ranks(
        2,
        different_checkpoints,
        [folder, checkpoints.write(tmp_path_factory.mktemp("other"), checkpoints.dense_tensors())],
    )


def matches_one_rank(folder):
    single = mb.MoELayer.from_pretrained(folder, device="cpu")
    layer = mb.MoELayer.from_pretrained(folder, device="cpu", parallel=mb.Parallel(dist.group.WORLD))
    assert layer.config.quantization.group_index
    assert_close(layer(x := torch.randn(9, 256, dtype=torch.bfloat16)), single(x))


def test_a_group_index_that_only_one_ranks_experts_need(tmp_path):
    from tests.support import checkpoints

    tensors = checkpoints.dense_tensors()
    for module in checkpoints.MODULES:
        rows, depth = tensors.pop(f"{module}.weight").shape
        columns = torch.randperm(depth) if module == checkpoints.MODULES[0] else torch.arange(depth)
        tensors[f"{module}.g_idx"] = columns.int() // 128
        tensors[f"{module}.qweight"] = torch.randint(-(2**31), 2**31, (depth // 8, rows), dtype=torch.int32)
        tensors[f"{module}.qzeros"] = torch.full((depth // 128, rows // 8), 0x77777777, dtype=torch.int32)
        tensors[f"{module}.scales"] = torch.rand(depth // 128, rows).half() / 64
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True}
    run_ranks(2, matches_one_rank, checkpoints.write(tmp_path, tensors, scheme))


def rebalancing(target, folder):
    options = {"device": target.device, "backend": target.backend, "quantization": "w8a8-int8"}
    single = mb.MoELayer.from_pretrained(folder, **options)
    for parallel in Layout(2).every_way():
        layer = mb.MoELayer.from_pretrained(folder, parallel=parallel, num_redundant_experts=2, **options)
        own, total = Layout(2).own_rows(parallel, (11, 6))
        x, seen = target.randn(total, 256, dtype=torch.bfloat16), {layer.placement}
        for hot in range(4):
            logits = target.randn(total, 4)
            logits[:, hot] += 9
            assert_close(layer(x[own], logits[own]), single(x, logits)[own])
            layer.rebalance(mb.balance(layer.expert_load(reset=True), layer.placement))
            assert_close(layer(x[own]), single(x)[own])
            layer.expert_load(reset=True)
            seen.add(layer.placement)
        assert len(seen) > 2


def test_qwen3_in_int8_with_redundant_experts_rebalanced_between_calls(target, folder):
    run_ranks(2, rebalancing, target, folder)

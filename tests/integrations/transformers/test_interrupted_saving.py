"""A save that fails or is killed leaves a whole checkpoint, and a finished one leaves nothing of the last."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch
from transformers import modeling_utils

import moe_backends as mb
from moe_backends.checkpoints import shards
from moe_backends.checkpoints.model_config import ModelConfig
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.integrations.transformers import accelerating
from tests.support.models import logits, small_model
from tests.support.saved import open_stock

OPERATIONS = [
    *((os, name) for name in ("replace", "link", "unlink", "fsync", "mkdir", "rmdir")),
    (shards, "save_file"),
    (modeling_utils, "safe_save_file"),
]


def model_in(quantization):
    model = small_model("mixtral", num_local_experts=4, num_hidden_layers=1)
    mb.accelerate(model, quantization)
    return model


def contents(folder):
    """Return the checkpoint as our reader sees it: its quantization config and the bytes of its tensors."""
    files, scheme = TensorFiles(folder), ModelConfig.open(folder).scheme()
    tensors = {name: files.whole(name).flatten().view(torch.uint8).numpy().tobytes() for name in files.shards}
    return scheme and scheme.settings, tensors


@contextlib.contextmanager
def before_each_operation(callback):
    def wrap(real):
        return lambda *arguments, **keywords: (callback(), real(*arguments, **keywords))[1]

    with contextlib.ExitStack() as stack:
        for owner, name in OPERATIONS:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


@pytest.mark.parametrize(("old", "new"), [(None, None), (None, "fp8-block"), ("w4a16", None)])
def test_failing_each_file_operation_in_turn(old, new, tmp_path):
    model, folder = model_in(new), tmp_path / "folder"
    model_in(old).save_pretrained(tmp_path / "old", max_shard_size="60KB")
    model.save_pretrained(tmp_path / "new", max_shard_size="60KB")
    states, seen = [contents(tmp_path / name) for name in ("old", "new")], []
    for failing in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        fail = mock.Mock(side_effect=itertools.chain([None] * failing, [OSError("full")], itertools.repeat(None)))
        with contextlib.suppress(OSError), before_each_operation(fail):
            model.save_pretrained(folder, max_shard_size="60KB")
        seen.append(states.index(contents(folder)))
        if fail.call_count <= failing:
            break
    assert set(seen) == {0, 1}
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "new"))


def test_transformers_and_load_model_can_open_the_folder_at_every_moment(tmp_path):
    """A killed process leaves the folder as it was before one of its operations."""
    old, new, seen = model_in(None), model_in("fp8-block"), {}
    old.save_pretrained(folder := tmp_path / "folder")

    def keep_a_copy():
        state = (folder / "config.json").read_text(), *sorted(path.name for path in folder.glob("model*"))
        if state not in seen:
            seen[state] = tmp_path / str(len(seen))
            shutil.copytree(folder, seen[state])

    with before_each_operation(keep_a_copy):
        new.save_pretrained(folder)
    assert len(seen) > 4
    dequantized = open_stock(folder)
    for index, copy in enumerate(seen.values()):
        assert torch.equal(logits(mb.load_model(copy, "cpu")), logits(new if index else old))
        torch.testing.assert_close(logits(open_stock(copy)), logits(dequantized if index else old))
    old.save_pretrained(copy)
    assert sorted(os.listdir(copy)) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("has_links", [True, False])
def test_stale_files_go_and_others_stay(has_links, tmp_path, monkeypatch):
    stale = ["hf_quant_config.json", "quant_model_weights.safetensors", "model.safetensors-00001-of-00002.safetensors"]
    model_in(None).save_pretrained(tmp_path)
    for name in (*stale, "tokenizer.json", "adapter_model.safetensors"):
        (tmp_path / name).write_text("{}")
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    (model := model_in("w4a16")).save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [
        "adapter_model.safetensors", "config.json", "generation_config.json", "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors", "model.safetensors.index.json", "tokenizer.json",
    ]  # fmt: skip
    assert torch.equal(logits(mb.load_model(tmp_path, "cpu")), logits(model))


def test_a_half_converted_model_is_not_saved(tmp_path):
    model, effects = small_model("mixtral"), [mock.DEFAULT, KeyboardInterrupt]
    failing = mock.patch.object(accelerating, "install", wraps=accelerating.install, side_effect=effects)
    with failing, pytest.raises(KeyboardInterrupt):
        mb.accelerate(model, "w4a16")
    with pytest.raises(RuntimeError, match="accelerate was interrupted"):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)

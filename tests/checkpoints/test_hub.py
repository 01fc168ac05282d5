"""The hub's arguments, with a cache that the test lays out and a stand-in for the hub. GGUF files are refused."""

import json
import warnings
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError

import moe_backends as mb
from moe_backends.checkpoints.schemes import SIDE_FILES
from tests.support.models import logits, small_model

NAME, OLD, NEW = "owner/tiny", "a" * 40, "b" * 40
ENTRY_POINTS = [mb.load_model, mb.MoELayer.from_pretrained, mb.MoEConfig.from_pretrained]


@pytest.fixture
def repo(tmp_path):
    """A cached repository whose branch main has 8 experts, and whose tag v1 has 4."""
    folder = tmp_path / "models--owner--tiny"
    (folder / "refs").mkdir(parents=True)
    for ref, commit, experts in [("v1", OLD, 4), ("main", NEW, 8)]:
        small_model("mixtral", num_local_experts=experts).save_pretrained(folder / "snapshots" / commit)
        (folder / "refs" / ref).write_text(commit)
    return folder


def offline(repo, **options):
    return {"cache_dir": repo.parent, "local_files_only": True, **options}


@pytest.mark.parametrize(("revision", "commit", "experts"), [(None, NEW, 8), ("v1", OLD, 4), (OLD, OLD, 4)])
def test_a_revision_is_read_from_the_cache(repo, revision, commit, experts):
    options = offline(repo, revision=revision)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = mb.load_model(NAME, "cpu", **options)
        layer = mb.MoELayer.from_pretrained(NAME, 1, "cpu", **options)
        config = mb.MoEConfig.from_pretrained(NAME, quantization=None, **options)
    assert torch.equal(logits(model), logits(mb.load_model(repo / "snapshots" / commit, "cpu")))
    assert model.name_or_path == NAME
    assert layer.config.num_logical_experts == config.num_logical_experts == experts


@pytest.mark.parametrize("load", ENTRY_POINTS)
def test_the_revision_is_resolved_once_and_the_token_is_passed(repo, load, monkeypatch):
    revisions = []

    def download(name, file, revision, token, cache_dir, local_files_only):
        assert (name, token, cache_dir, local_files_only) == (NAME, "secret", None, False)
        commit = revision if revision != "main" else NEW if revisions else OLD  # the branch moves after one request
        revisions.append(revision)
        if not (path := repo / "snapshots" / commit / file).exists():
            raise EntryNotFoundError(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    load(NAME, revision="main", token="secret")
    assert (revisions[0], set(revisions[1:])) == ("main", {OLD})


def test_a_file_that_is_not_cached_is_not_taken_to_be_absent(repo):
    with pytest.warns(UserWarning, match=r"taken to be dense.*hf_quant_config.json"):
        mb.MoEConfig.from_pretrained(NAME, **offline(repo))
    (records := repo / ".no_exist" / NEW).mkdir(parents=True)
    for name in SIDE_FILES:
        (records / name).touch()
    with warnings.catch_warnings(action="error"):
        assert mb.MoEConfig.from_pretrained(NAME, **offline(repo)).quantization is None

    (repo / "snapshots" / OLD / "hf_quant_config.json").write_text(json.dumps({"quant_algo": "NVFP4"}))
    assert mb.MoEConfig.from_pretrained(NAME, **offline(repo, revision="v1")).quantization == "nvfp4"

    (repo / "snapshots" / NEW / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match="the cache has no generation_config.json"):
        mb.load_model(NAME, "cpu", **offline(repo))
    (repo / "snapshots" / NEW / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model.safetensors.*not in the cache"):
        mb.load_model(NAME, "cpu", **offline(repo))


@pytest.mark.parametrize("load", ENTRY_POINTS)
def test_gguf_is_refused_with_advice(load, tmp_path, monkeypatch):
    for name in ("tiny.gguf", "sha256-0"):
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=EntryNotFoundError("absent")))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", mock.Mock(return_value=["README.md", "Q4/tiny.gguf"]))
    for model in (tmp_path / "tiny.gguf", tmp_path / "sha256-0", tmp_path, NAME, "absent.gguf"):
        with pytest.raises(ValueError, match=r"GGUF format.*safetensors checkpoint.*moe-backends quantize"):
            load(model)


def test_a_config_beside_gguf_weights_is_read_but_the_weights_are_refused(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path)
    (tmp_path / "tiny.gguf").touch()
    mb.load_model(tmp_path, "cpu")
    (tmp_path / "model.safetensors").unlink()
    mb.MoEConfig.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="GGUF format"):
        mb.load_model(tmp_path, "cpu")


def test_config_json_may_name_the_weights_but_not_outside_its_folder(tmp_path):
    (model := small_model("mixtral")).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"transformers_weights": "other.safetensors"}))
    torch.testing.assert_close(logits(mb.load_model(tmp_path, "cpu")), logits(model))
    path.write_text(json.dumps(config | {"transformers_weights": "../other.safetensors"}))
    with pytest.raises(ValueError, match="must be a safetensors file or index in that folder"):
        mb.load_model(tmp_path, "cpu")

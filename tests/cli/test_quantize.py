"""`moe-backends quantize`."""

import json
import os

import pytest
import torch
from typer.testing import CliRunner

import moe_backends as mb
from moe_backends_command import app
from tests.support.models import logits, small_model
from tests.support.saved import settings_in, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:only moe_backends will open", "ignore:transformers has no rule")


def quantize(*words, status=0):
    result = CliRunner().invoke(app, ["quantize", *map(str, words), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def assert_same(got, source, **options):
    want = mb.load_model(source, "cpu", **options)
    torch.testing.assert_close(mb.load_model(got, "cpu").state_dict(), want.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(mb.load_model(got, "cpu")), logits(want))
    return want


@pytest.fixture
def source(tmp_path):
    small_model("qwen2_moe").save_pretrained(tmp_path / "source", max_shard_size="200KB")
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "w4a16"), ("deepseek_v3", "fp8-block"), ("granitemoehybrid", "w8a16"), ("gpt_oss", "w8a8-int8"),
        ("llama4_text", "mxfp4"), ("nemotron_h", "nvfp4"), ("gemma4_text", "w4a8"), ("step3p5", "w8a8-fp8"),
    ],
)  # fmt: skip
def test_it_writes_what_quantizing_in_memory_and_saving_would(family, name, tmp_path):
    small_model(family).save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "out", "--quantization", name)
    assert_same(tmp_path / "out", tmp_path / "source", quantization=name).save_pretrained(tmp_path / "saved")
    assert settings_in(tmp_path / "out") == settings_in(tmp_path / "saved")
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "saved").keys()


def test_it_shows_progress_and_sizes_and_copies_the_other_files(source, tmp_path):
    (source / "templates").mkdir()
    for name in ("tokenizer.json", "templates/tools.jinja", "pytorch_model.bin", "quantize_config.json", ".hidden"):
        (source / name).write_text(name)
    result = quantize(source, out := tmp_path / "out", "--quantization", "w4a16", "--max-shard-size", "50KB")
    assert "quantizing: 100%" in result.stderr
    assert all(word in result.stdout for word in ("w4a16 in 2 layers", "before", "after"))
    shards = list(out.glob("model-*.safetensors"))
    others = {"config.json", "generation_config.json", "model.safetensors.index.json", "templates", "tokenizer.json"}
    assert set(os.listdir(out)) == others | {path.name for path in shards}
    assert len(shards) > 2
    assert (out / "templates/tools.jinja").read_text() == "templates/tools.jinja"

    facts = json.loads(quantize(source, out, "--quantization", "w8a16", "--json").stdout)
    assert facts["bytes_before"] == sum(path.stat().st_size for path in source.glob("*.safetensors"))
    assert facts["bytes_after"] == (out / "model.safetensors").stat().st_size
    assert facts["layers"] == {"0": "w8a16", "1": "w8a16"}


@pytest.mark.filterwarnings("ignore:.*(trainable adapter|trained adapter|earlier save)")
def test_a_trained_adapter_is_copied_and_a_stale_one_stays_stale(tmp_path):
    mb.accelerate(model := small_model("qwen3_moe"))
    mb.lora.add_trainable(model, 2)
    for factor in (each for each in model.parameters() if each.requires_grad and not each.any()):
        torch.nn.init.normal_(factor)
    model.save_pretrained(source := tmp_path / "source")
    quantize(source, out := tmp_path / "out", "--quantization", "w8a16")
    got, want = mb.load_model(out, "cpu"), mb.load_model(source, "cpu", quantization="w8a16")
    without = logits(got)
    mb.load_adapter(got, out)
    mb.load_adapter(want, source)
    assert torch.equal(logits(got), logits(want))
    assert not torch.equal(logits(got), without)

    small_model("qwen3_moe", vocab_size=96).save_pretrained(source)
    quantize(source, out, "--quantization", "w8a16")
    with pytest.raises(ValueError, match="earlier save"):
        mb.load_adapter(mb.load_model(out, "cpu"), out)


@pytest.mark.parametrize(
    ("words", "formats"),
    [
        ("--quantization w4a16 --layer 0=w8a16", {0: "w8a16", 1: "w4a16"}),
        ("--quantization w4a16 --layer 0-0=none", {1: "w4a16"}),
        ("--layer 0=w4a16 --layer 1=mxfp8 --group-size 32", {0: mb.Quantization("w4a16", group_size=32), 1: "mxfp8"}),
    ],
)
def test_a_format_for_each_layer(words, formats, source, tmp_path):
    quantize(source, tmp_path / "out", *words.split())
    assert_same(tmp_path / "out", source, quantization=formats)


def test_requantizing_must_be_asked_for(source, tmp_path):
    quantize(source, fp8 := tmp_path / "fp8", "--quantization", "fp8-block")
    assert "--requantize" in quantize(fp8, tmp_path / "out", "--quantization", "w4a16", status=1).stderr
    quantize(fp8, tmp_path / "out", "--layer", "1=w4a16", "--requantize")
    assert_same(tmp_path / "out", fp8, quantization={1: "w4a16"}, requantize=True)


def test_it_never_writes_to_its_input(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    (repo := tmp_path / "cache/models--owner--tiny").mkdir(parents=True)
    for folder in (linked := tmp_path / "linked", snapshot := repo / "snapshots" / ("a" * 40)):
        folder.mkdir(parents=True)
        for path in source.iterdir():
            (folder / path.name).symlink_to((source if folder == linked else linked) / path.name)
    cached = ["--cache-dir", repo.parent, "--revision", snapshot.name, "--local-files-only"]
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for words, reason in [
        ([source, source], "own folder"),
        ([source / "config.json", source / "inside"], "own folder"),
        ([source, tmp_path / "link/absent/.."], "own folder"),
        ([linked, source], "is a link into"),
        ([snapshot, linked], "is a link into"),
        (["owner/tiny", snapshot, *cached], "own folder"),
        (["owner/tiny", repo / "blobs", *cached], "hub's cache"),
    ]:
        assert reason in quantize(*words, "--quantization", "w4a16", status=1).stderr
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    assert "only cached ones" in quantize("owner/tiny", tmp_path / "out", *cached, "--quantization", "w4a16").stderr
    assert_same(tmp_path / "out", source, quantization="w4a16")
    assert not (tmp_path / "out/generation_config.json").is_symlink()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a format"),
        ("--quantization none", "nothing to quantize"),
        ("--quantization w3", "--quantization"),
        ("--layer w4a16", "--layer must give layers and a format"),
        ("--layer 7=w4a16", "the layers with experts are: 0, 1"),
        ("--quantization mxfp4 --group-size 64", "--group-size applies only to w8a16, w4a16, w4a8"),
        ("--quantization w4a16 --max-shard-size big", "--max-shard-size must be"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(words, message, source, tmp_path):
    assert message in quantize(source, tmp_path / "out", *words.split(), status=1).stderr
    assert not (tmp_path / "out").exists()

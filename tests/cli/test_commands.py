import dataclasses
import importlib.metadata
import json

import pytest
import torch
import transformers

import moe_backends as mb
from moe_backends.portable.experts import PortableExperts
from moe_backends.testing.adapters import random_adapter
from tests.cli.models import SIZES, save_model


def test_version(command):
    assert command("--version").out.strip() == importlib.metadata.version("moe-backends")


def test_doctor(command):
    report = json.loads(command("doctor", "--json").out)
    cpu = report["devices"][-1]
    assert (cpu["device"], cpu["chosen"], report["versions"]["torch"]) == ("cpu", "cpu", torch.__version__)
    assert "runs on cuda devices" in command("doctor").out


def test_check_names_a_failing_case_and_still_writes_its_report(command, monkeypatch, tmp_path):
    monkeypatch.setattr(PortableExperts, "run", lambda self, weights, batch, routes: torch.zeros_like(batch.x))
    options = "--backend", "portable", "--device", "cpu", "-k", "output", "--junit", tmp_path / "junit.xml"
    output = command("check", *options, status=1)
    assert "FAILS" in output.out
    assert "dense: output: the output for 1 tokens differs from the reference by 1 " in output.err
    assert "<failure" in (tmp_path / "junit.xml").read_text()
    assert "no folder" in command("check", "--junit", tmp_path / "absent/junit.xml", status=1).err


def test_doctor_fails_on_a_wrong_variable(command, monkeypatch):
    monkeypatch.setenv("MOE_BACKEND", "cdua")
    assert "unknown backend 'cdua'" in command("doctor", status=1).err


def test_run_with_no_arguments(command):
    result = json.loads(command("run", "--json").out)
    assert result["backend"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert 0 < result["error"] <= 1e-2


def test_run_quantized(command, model):
    result = json.loads(command("run", model, "--quantization", "w8a8-int8", "--backend", "portable", "--json").out)
    assert (result["quantization"], result["passed"]) == ("w8a8-int8", True)


def test_run_fails_on_a_wrong_answer(command, model, monkeypatch):
    monkeypatch.setattr(PortableExperts, "run", lambda self, weights, batch, routes: torch.zeros_like(batch.x))
    assert "from the reference" in command("run", model, "--backend", "portable", status=1).err


def test_bench(command, model):
    results = json.loads(command("bench", model, "--tokens", "1, 5", "--dtype", "fp32", "--json").out)
    assert [(result["tokens"], result["dtype"], result["passed"]) for result in results] == [
        (1, "float32", True),
        (5, "float32", True),
    ]
    assert "TFLOP/s" in command("bench", model, "--tokens", "2").out


def test_generate_streams_what_it_reports(command, model):
    arguments = "generate", model, "w3 w4", "--max-new-tokens", 5, "--backend", "portable"
    result = json.loads(command(*arguments, "--json").out)
    assert (len(result["token_ids"]), result["backend"]) == (5, "portable")
    assert command(*arguments).out.split() == result["text"].split()


def test_generate_with_a_static_cache_gives_the_same_tokens(command, model, monkeypatch):
    arguments, caches = ("generate", model, "w3 w4", "--max-new-tokens", 5, "--device", "cpu", "--json"), []
    build = transformers.StaticCache.__init__
    monkeypatch.setattr(transformers.StaticCache, "__init__", lambda *a, **k: caches.append(build(*a, **k)))
    want = json.loads(command(*arguments).out)["token_ids"]
    assert not caches
    assert json.loads(command(*arguments, "--static-cache").out)["token_ids"] == want
    assert caches


def test_generate_quantizes(command, model):
    output = command("generate", model, "w3", "--max-new-tokens", 2, "--quantization", "w8a16", "--device", "cpu")
    assert "whole block on cpu in w8a16" in output.err


def test_generate_plans_the_memory_with_offload(command, model):
    arguments = "generate", model, "w3", "--max-new-tokens", 2, "--device", "cpu", "--offload"
    assert "nothing is offloaded" in command(*arguments).err
    assert "on the host" in command(*arguments, "--max-memory", "cpu=1KiB", status=1).err


def test_generate_applies_an_adapter(command, model):
    adapter = random_adapter(mb.MoEConfig.from_pretrained(model), 4)
    mb.lora.Adapter({0: dataclasses.replace(adapter, name="model.layers.0.mlp")}).save(model / "adapter", "per-expert")
    loaded = mb.load_model(model)
    mb.load_adapter(loaded, model / "adapter")
    want = loaded.generate(torch.tensor([[3, 4]], device=loaded.device), max_new_tokens=8)[0, 2:].tolist()
    arguments = "generate", model, "w3 w4", "--max-new-tokens", 8, "--json"
    assert json.loads(command(*arguments, "--adapter", model / "adapter").out)["token_ids"] == want
    assert json.loads(command(*arguments).out)["token_ids"] != want
    assert command(*arguments, "--adapter", "./absent", status=1).err.startswith("error: there is no folder ./absent")


def test_generate_refuses_a_model_with_no_experts(command, tmp_path):
    folder = save_model(tmp_path, transformers.LlamaConfig(**SIZES))
    assert "has no experts" in command("generate", folder, "w1", status=1).err


@pytest.mark.parametrize("change", [{"hidden_size": "32"}, {"hidden_act": "none"}, {"num_attention_heads": 0}])
def test_generate_reports_a_bad_config(command, model, change):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert f"error: {model / 'config.json'}" in command("generate", model, "w1", status=1).err


def test_generate_reports_a_missing_tokenizer(command, model):
    for file in model.glob("tokenizer*"):
        file.unlink()
    assert "error: the tokenizer of" in command("generate", model, "w1", status=1).err


def test_generate_reports_damaged_weights(command, model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:200])
    assert "model.safetensors is truncated or damaged" in command("generate", model, "w1", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "granit"], "unknown shape 'granit'"),
        (["run", "--dtype", "int4"], "--dtype must be one of"),
        (["run", "--quantization", "int4"], "--quantization must be one of"),
        (["run", "--device", "tpu"], "device must be"),
        (["run", "--backend", "fast"], "unknown backend"),
        (["run", "--device", "cpu", "--tokens", 10**12], "--tokens must be at most 16777216"),
        (["bench", "--tokens", "1;2"], "--tokens must be"),
        (["generate", "./absent", "hello"], "no folder ./absent"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, message):
    output = command(*arguments, status=1)
    assert output.err.startswith("error: ")
    assert message in output.err
    assert len(output.err.splitlines()) == 1


def test_balance_charts_and_saves_one_layer(command, tmp_path):
    loads, saved, plot = (tmp_path / name for name in ("loads.json", "placement.json", "loads.png"))
    loads.write_text("[30, 30, 10, 10]")
    shown = command("balance", loads, "--ranks", 2, "--output", saved, "--plot", plot).out
    assert [line.split()[2::2] for line in shown.splitlines() if "█" in line] == [["60", "40"], ["20", "40"]]
    assert shown.split()[-4:] == ["0", "50.0%", "0.0%", "2"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    (again,) = json.loads(command("balance", loads, "--previous", saved, "--json").out)
    assert (again["before"], again["moved"]) == ([40, 40], 0)


def test_balance_takes_many_layers(command, tmp_path):
    (tmp_path / "loads.json").write_text("[[1, 1, 1, 1], [1, 1, 90, 1]]")
    arguments = "balance", tmp_path / "loads.json", "--output", tmp_path / "placements"
    assert "layer 1, the most imbalanced" in command(*arguments, "--ranks", 2, "--redundant", 2).out
    layers = json.loads(command(*arguments, "--previous", tmp_path / "placements", "--json").out)
    assert [(layer["placement"].count(2), layer["moved"]) for layer in layers] == [(1, 0), (2, 0)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[1, 2]", [], "pass --ranks"),
        ("[1, 2]", ["--ranks", 3], "--ranks must be at most 2"),
        ("[[1, 2], [1, -2]]", ["--ranks", 2], "layer 1: load must be"),
        ('["1", "2"]', ["--ranks", 2], "a number for each"),
        ("[1, 2]", ["--previous", "."], "must be a file"),
        ('{"a": 1}', ["--ranks", 2], "must hold a list"),
        ("[1, 2", ["--ranks", 2], "not valid JSON"),
        ("[1, 2]", ["--ranks", 2, "--plot", "loads.json"], "would replace the loads"),
        ("[1, 2]", ["--ranks", 2, "--plot", "chart.doc"], "'doc' is not supported"),
    ],
)
def test_balance_writes_nothing_for_bad_input(command, tmp_path, monkeypatch, text, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loads.json").write_text(text)
    assert message in command("balance", "loads.json", "--output", "out", *options, status=1).err
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]

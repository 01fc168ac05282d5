"""Paths, text files and bad values as people give them, through the functions and the commands."""

import json
import os

import pytest
import torch
import transformers

import moe_backends as mb
from moe_backends.base.storage import cache_folder
from moe_backends.cli import workload
from tests.cli.models import SIZES, save_model

OPENERS = [mb.MoEConfig.from_pretrained, mb.MoELayer.from_pretrained, mb.load_model]
QUANTIZE = "--quantization", "w8a16"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The home folder. The current folder is another one, and must stay empty."""
    for name in ("home", "current"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "current")
    yield tmp_path / "home"
    assert not os.listdir()


@pytest.fixture
def model(home):
    return save_model(home / "model", transformers.MixtralConfig(**SIZES, num_local_experts=4))


@pytest.fixture
def generated(command):
    return lambda model: json.loads(command("generate", model, "w3", "--max-new-tokens", 4, "--json").out)["token_ids"]


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_a_single_file_wins_over_the_index_of_an_earlier_save(model):
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    tokens = torch.arange(5)[None]
    torch.testing.assert_close(mb.load_model(model, "cpu")(tokens).logits, stock(tokens).logits)
    assert torch.equal(mb.MoELayer.from_pretrained(model, 0, "cpu").read_weights()["router"],
                       stock.model.layers[0].mlp.gate.weight)  # fmt: skip


def test_config_json_gives_the_generation_settings_if_no_other_file_does(model):
    (model / "generation_config.json").unlink()
    change(model / "config.json", repetition_penalty=1.5)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert (
        mb.load_model(model).generation_config.repetition_penalty == stock.generation_config.repetition_penalty == 1.5
    )


def test_an_adapter_in_a_models_folder_is_not_ignored_silently(model):
    (model / "adapter_config.json").write_text("{}")
    for open_model in OPENERS[1:]:
        with pytest.warns(UserWarning, match="also holds an adapter"):
            open_model(model)
    (model / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="it is an adapter"):
        mb.load_model(model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_byte_order_mark(command, generated, model, home, encoding):
    (model / "chat_template.jinja").write_text("{{ messages[0].content }} w9")
    change(model / "generation_config.json", repetition_penalty=9.0)
    want = generated(model)
    command("quantize", model, home / "clean", *QUANTIZE)
    for path in (*model.glob("*.json"), model / "chat_template.jinja"):
        path.write_bytes(path.read_text().encode(encoding))
    assert generated(model) == want
    command("quantize", model, home / "marked", *QUANTIZE)
    clean, marked = ({path.name: path.read_bytes() for path in (home / name).iterdir()} for name in ("clean", "marked"))
    assert marked == clean


def test_a_tilde_in_a_models_path(command, generated, model, home):
    assert generated("~/model/") == generated("~/model/config.json") == generated(model)
    mb.load_model("~/model").save_pretrained("~/saved/")
    command("quantize", "~/saved", "~/small/", *QUANTIZE)
    assert (home / "small" / "config.json").exists()


def test_a_tilde_in_other_paths(command, home, monkeypatch):
    (home / "loads.json").write_text("[3, 3, 1, 1]")
    command("balance", "~/loads.json", "--ranks", 2, "--output=~/p.json")
    command("balance", "~/loads.json", "--previous=~/p.json")
    mb.Placement.load("~/p.json").save("~/q.json")
    assert (home / "q.json").read_text() == (home / "p.json").read_text()
    monkeypatch.setenv("MOE_BACKENDS_CACHE", "~/cache")
    assert cache_folder() == home / "cache"
    monkeypatch.delenv("MOE_BACKENDS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/xdg")
    assert cache_folder() == home / "xdg" / "moe_backends"


def test_a_file_in_place_of_its_folder(command, model):
    (model / "README.md").write_text("# A model")
    for name in ("model.safetensors", "generation_config.json", "tokenizer.json", "README.md"):
        for open_model in OPENERS:
            with pytest.raises(ValueError, match=f"name its folder, {model}$"):
                open_model(model / name)
        assert "name its folder" in command("generate", model / name, "w1", status=1).err


@pytest.mark.parametrize("name", ["mixtral-v0.1", "MIXTRAL.JSON", "mixtral.json.txt"])
def test_a_config_file_may_have_any_name(model, name):
    (model / name).write_text((model / "config.json").read_text(), encoding="utf-16")
    assert mb.MoEConfig.from_pretrained(model / name) == mb.MoEConfig.from_pretrained(model)
    assert mb.load_model(model / name).config.num_local_experts == 4


def test_a_trailing_slash_means_a_folder(command, home):
    (loads := home / "loads.json").write_text("[3, 3, 1, 1]")
    command("balance", loads, "--ranks", 2, "--output", f"{home}/new/")
    command("balance", loads, "--previous", f"{home}/new/")
    assert os.listdir(home / "new") == ["0.json"]
    assert "ends with a slash" in command("check", "--junit", "report/", status=1).err
    with pytest.raises(IsADirectoryError, match="ends with a slash"):
        mb.Placement([0, 1]).save("placement/")


def test_balance_deletes_only_its_own_earlier_placements(command, home):
    (loads := home / "loads.json").write_text(json.dumps([[1, 2]] * 5))
    command("balance", loads, "--ranks", 2, "--output", out := home / "out")
    (out / "7.json").write_text("[[1, 2]]")
    (out / "best.json").write_text((out / "4.json").read_text())
    loads.write_text(json.dumps([[1, 2]] * 2))
    command("balance", loads, "--ranks", 2, "--output", out)
    assert sorted(os.listdir(out)) == ["0.json", "1.json", "7.json", "best.json"]
    loads.replace(out / "0.json")
    assert "would replace the loads" in command("balance", out / "0.json", "--ranks", 2, "--output", out, status=1).err


def test_quantize_names_another_models_files_in_its_output(command, model, home):
    (home / "out").mkdir()
    (home / "out" / "chat_template.jinja").write_text("old")
    assert "already had chat_template.jinja" in command("quantize", model, home / "out", *QUANTIZE).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[1, 2], [3, "many"]]', "expert 1 has 'many'"),
        ("[1, true]", "expert 1 has True"),
        (f"[{10**400}, 1]", "expert 0 has 1000"),
        ("\ufeffexpert;load\r\n0;30\r\n1;10\r\n", "CSV is not read"),
        ("30,10\n", "CSV is not read"),
        (json.dumps([[1, 2]] * 4097), "layers must be at most 4096"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_loads_get_one_line(command, home, text, message):
    (home / "loads").write_bytes(text.encode())
    (line,) = command("balance", home / "loads", "--ranks", 2, "--output", "out", status=1).err.splitlines()
    assert line.startswith(f"error: {home / 'loads'}")
    assert message in line


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", 10**400), ("intermediate_size", -1), ("num_local_experts", 5000), ("num_experts_per_tok", 5),
        ("num_experts_per_tok", 0), ("num_hidden_layers", "1"), ("num_hidden_layers", 4097), ("dtype", "float64"),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_every_entry_point_refuses_a_bad_value_in_the_same_words(command, model, key, value):
    change(model / "config.json", **{key: value})
    messages = set()
    for open_model in OPENERS:
        with pytest.raises(ValueError, match=f"config.json: {key} must") as caught:
            open_model(model)
        messages.add(f"error: {caught.value}")
    for arguments in (["run", model], ["generate", model, "w1"], ["quantize", model, "out", *QUANTIZE]):
        messages.add(command(*arguments, status=1).err.splitlines()[-1])
    assert len(messages) == 1


def test_accelerate_refuses_a_bad_value_too():
    stock = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_experts_per_tok=9))
    with pytest.raises(ValueError, match="config: num_experts_per_tok must be at most 8"):
        mb.accelerate(stock)


@pytest.mark.parametrize("values", [{"eos_token_id": ["2"]}, {"bos_token_id": "1"}, {"temperature": "0,7"}], ids=str)
def test_a_bad_generation_setting(command, model, values):
    change(model / "generation_config.json", **values)
    for arguments in (["generate", model, "w1"], ["quantize", model, "out", *QUANTIZE]):
        assert f"generation_config.json: {min(values)} must be" in command(*arguments, status=1).err


def test_generation_settings_that_transformers_runs_with_are_accepted(generated, model):
    want = generated(model)
    change(model / "generation_config.json", max_length=1e6, use_cache=1, do_sample=0)
    assert generated(model) == want


def test_more_layers_than_the_checkpoint_has_are_refused_before_a_model_is_built(model, monkeypatch):
    monkeypatch.setattr(transformers.MixtralForCausalLM, "_from_config", None)
    for count, message in [(10**6, "must be at most 4096"), (2, "is 2, but model.safetensors has only 1")]:
        change(model / "config.json", num_hidden_layers=count)
        with pytest.raises(ValueError, match=f"config.json: num_hidden_layers {message}"):
            mb.load_model(model)


def test_the_memory_estimate_includes_the_logits(command, monkeypatch):
    monkeypatch.setattr(workload, "host_memory", lambda: 64 * 2**30)
    with pytest.raises(MemoryError, match=r"needs about \d{3} GiB"):
        workload.check_memory(mb.MoEConfig(32, 16, 4096, 2), 10**7, torch.device("cpu"))
    assert "GiB and the machine has 64" in command("run", "--device", "cpu", "--tokens", 2**24, status=1).err


def test_a_count_of_tokens_above_the_limit(command, model):
    for arguments in (["bench", "--tokens"], ["generate", model, "w1", "--max-new-tokens"]):
        assert "must be at most 16777216" in command(*arguments, 10**400, status=1).err


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("config.json", {"hidden_act": "SILU"}, "hidden_act is 'SILU'"),
        ("config.json", {"attention_dropout": "n/a"}, "attention_dropout"),
        ("tokenizer_config.json", {"model_max_length": "512"}, "model_max_length"),
        ("tokenizer_config.json", None, "not valid JSON"),
    ],
)
def test_a_value_that_only_transformers_reads_gets_one_line(command, model, file, values, message):
    if values:
        change(model / file, **values)
    else:
        (model / file).write_text("{,}")
    line = command("generate", model, "w1", status=1).err.splitlines()[-1]
    assert line.startswith("error: ")
    assert file in line
    assert message in line

"""Sampling, streaming and the loading options of `generate`."""

import json

import pytest
import torch
import transformers

from moe_backends.cli import generate


@pytest.fixture
def token_ids(command, model):
    arguments = "generate", model, "w3 w4", "--max-new-tokens", 12, "--json"
    return lambda *options: json.loads(command(*arguments, *options).out)["token_ids"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"temperature": 0.02},
        {"top_p": 0.3},
        {"top_k": 3},
        {"min_p": 0.9},
        {"temperature": 0.1, "repetition_penalty": 9.0},
    ],
    ids=str,
)
def test_sampling_gives_the_stock_models_tokens(token_ids, model, keywords):
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    torch.manual_seed(7)
    want = stock.generate(torch.tensor([[3, 4]]), max_new_tokens=12, do_sample=True, **keywords)[0, 2:].tolist()
    options = [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
    assert token_ids(*options, "--seed", 7, "--device", "cpu") == want


def test_decoding_is_greedy_unless_an_option_asks_for_sampling(token_ids, model):
    greedy = token_ids()
    transformers.GenerationConfig(do_sample=True, temperature=5.0).save_pretrained(model)
    assert token_ids() == token_ids("--temperature", 0, "--top-p", 0.9) == token_ids("--seed", 1) == greedy
    assert token_ids("--top-k", 0) != token_ids("--top-k", 0)


@pytest.mark.parametrize(("models", "given", "used"), [(None, None, 0), (20, None, 20), (20, 0, 0)])
def test_top_k_is_the_users_or_the_models_or_off(models, given, used):
    config = transformers.GenerationConfig(do_sample=True, top_k=models)
    assert generate.Sampling(1.0, None, given, None, None, None).keywords(config)["top_k"] == used


def test_text_appears_as_it_is_produced_and_ctrl_c_ends_the_line(command, model, monkeypatch, capsys):
    load_model, printed = generate.load_model, []

    def interrupt_the_fourth_step(module, arguments):
        printed.append(capsys.readouterr())
        if len(printed) == 4:
            raise KeyboardInterrupt

    def load_and_hook(*arguments, **keywords):
        loaded = load_model(*arguments, **keywords)
        loaded.register_forward_pre_hook(interrupt_the_fourth_step)
        return loaded

    monkeypatch.setattr(generate, "load_model", load_and_hook)
    last = command("generate", model, "w3", status=130)
    assert (printed[0].out, "Loading experts" in printed[0].err) == ("", True)
    assert printed[3].out.strip()
    assert len("".join(each.out for each in [*printed, last]).split()) == 3
    assert last.out.endswith("\n")


@pytest.mark.parametrize(
    "options",
    [["auto", "--max-memory", "cpu=1KiB"], ['{"model": "disk", "lm_head": "cpu"}']],
    ids=["max_memory", "json"],
)
def test_offloading_to_disk_gives_the_same_tokens(token_ids, tmp_path, options, monkeypatch):
    want = token_ids("--device", "cpu")
    run, offloaded = generate._generate, []
    monkeypatch.setattr(generate, "_generate", lambda *a: offloaded.extend(tmp_path.glob("offload/*/*")) or run(*a))
    assert token_ids("--device-map", *options, "--offload-folder", tmp_path / "offload") == want
    assert offloaded
    assert not list((tmp_path / "offload").iterdir())


def test_requantize_reaches_load_model(token_ids, monkeypatch):
    load_model, seen = generate.load_model, {}
    monkeypatch.setattr(generate, "load_model", lambda *a, **k: seen.update(k) or load_model(*a, **k))
    token_ids("--quantization", "w8a16", "--requantize")
    assert seen["requantize"] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--temperature -1", "--temperature must be"),
        ("--temperature nan", "--temperature must be"),
        ("--top-p 0", "--top-p must be"),
        ("--top-p 1.5", "--top-p must be"),
        ("--top-k -1", "--top-k must be"),
        ("--min-p 2", "--min-p must be"),
        ("--repetition-penalty 0", "--repetition-penalty must be"),
        (f"--seed {2**64}", "--seed must be"),
        ("--requantize", "--requantize needs a --quantization"),
        ("--device cpu --device-map auto", "pass --device or --device-map"),
        ("--device-map atuo", "--device-map must be"),
        ('--device-map {"model":', "--device-map must be"),
        ('--device-map {"model":null}', "--device-map must be"),
        ("--max-memory cpu=1GiB", "--max-memory needs"),
        ("--offload --device-map auto", "pass --offload or --device-map"),
        ("--device-map auto --max-memory 20GiB", "--max-memory must be"),
        ("--device-map auto --max-memory 99=1GiB", "--max-memory names GPU 99"),
        ("--offload-folder offload", "--offload-folder needs"),
    ],
)
def test_a_bad_option_gets_one_line_before_the_model_is_opened(command, options, message):
    (line,) = command("generate", "./absent", "hello", *options.split(), status=1).err.splitlines()
    assert line.startswith(f"error: {message}")

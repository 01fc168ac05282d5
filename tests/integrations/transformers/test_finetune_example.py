"""examples/finetune_granite.py, on a small model of Granite's family."""

import json
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import moe_backends as mb
from tests.support.cases import assert_close
from tests.support.models import logits, small_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|not applied here)")

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune_granite.py"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    small_model("granitemoe", hidden_size=128, intermediate_size=128, num_local_experts=6).save_pretrained(folder)
    words = ["pad", "unknown", *" ".join(" ".join(line.values()) for line in EXAMPLE["LINES"]).split()]
    vocabulary = {word: index for index, word in enumerate(list(dict.fromkeys(words))[:64])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "unknown"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad", chat_template=template)
    wrapped.save_pretrained(folder)
    return folder


def finetune(mode, base, output, *words):
    words = [mode, "--model", base, "--output", output, "--steps", 4, "--dtype", "float32", *words]
    trainer = EXAMPLE["finetune"](EXAMPLE["parse"](list(map(str, words))))
    return trainer.model.eval(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_full_run_follows_stocks(base, tmp_path):
    options = "--batch-size", 8, "--learning-rate", 1e-3
    (model, losses), (_, want) = (finetune(mode, base, tmp_path / mode, *options) for mode in ("full", "stock"))
    assert losses == pytest.approx(want, rel=1e-3)
    assert losses[-1] < 0.9 * losses[0]
    assert_close(logits(mb.load_model(tmp_path / "full")), logits(model))


def test_the_lora_runs_adapter_is_served_and_opened_by_peft(base, tmp_path):
    lines = [{"text": "What is an expert?"}, {"messages": [{"role": "user", "content": "What is a router?"}]}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    model, losses = finetune("lora", base, tmp_path, "--data", tmp_path / "data.jsonl", "--gradient-checkpointing")
    assert losses[-1] < 0.9 * losses[0]

    served = mb.load_model(base, dtype=torch.float32, quantization="w4a16")
    mb.load_adapter(served, tmp_path / "adapter")
    assert_close(logits(peft.PeftModel.from_pretrained(served, tmp_path / "adapter")), logits(model))
    mb.restore(dequantized := mb.load_model(base, dtype=torch.float32, quantization="w4a16"))
    assert_close(logits(peft.PeftModel.from_pretrained(dequantized, tmp_path / "adapter")), logits(model), 1e-4)


def test_data_is_read_as_jsonl_and_errors_name_the_line(base, tmp_path):
    tokenizer, path = transformers.AutoTokenizer.from_pretrained(base), tmp_path / "data.jsonl"
    path.write_bytes('\ufeff{"text": "a\u2028b\x85c"}\r\n\r\n{"question": "d", "answer": "e", "text": null}'.encode())
    assert EXAMPLE["read_texts"](path, tokenizer) == ["a\u2028b\x85c", "d e "]
    for line, message in [
        (b'{"text": "a"},', ", column 14: bad JSON"),
        (b'{"text": "\xe9"}', ": it is not UTF-8"),
        (b'[{"text": "a"}]', ": each line must be a JSON object"),
        (b'{"text": null}', ": it needs .* not null"),
        (b'{"text": " "}', ': "text" must be a string that is not empty'),
        (b'{"question": "a", "answer": 1}', ': "answer" must be a string'),
        (b'{"messages": []}', ': "messages" must be a list'),
        (b'{"messages": [{"role": "user", "content": null}]}', ': each message needs "content"'),
    ]:
        path.write_bytes(b'{"text": "a"}\n\n' + line + b"\n")
        with pytest.raises(SystemExit, match=f"data.jsonl, line 3{message}"):
            EXAMPLE["read_texts"](path, tokenizer)
    path.write_text("\n")
    for data, message in [(path, "data.jsonl is empty"), (tmp_path / "absent", "cannot read .*absent")]:
        with pytest.raises(SystemExit, match=message):
            finetune("lora", base, tmp_path, "--data", data)

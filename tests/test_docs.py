"""The examples in the docs run and give the right results, and the reference pages match the code."""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from statistics import geometric_mean

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import typer
from typer.testing import CliRunner

import moe_backends as mb
from benchmarks.chart import draw
from benchmarks.grid import OTHER_TOKENS, SHAPES, TOKENS, WITH_PEERS
from benchmarks.perplexity import take_weights
from benchmarks.report import Results, report, summary
from moe_backends.testing.adapters import mixed_reference, random_adapter
from moe_backends_command import app
from tests.support.cases import assert_close
from tests.support.models import logits, small_model
from tests.support.processes import torchrun
from tests.support.ranks import run_ranks
from tests.support.saved import restoring_conversion_rules

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
VLLM_PAGE = "docs/vllm.md"  # its examples need vLLM's environment, so tests/integrations/vllm runs them
GRANITE, QWEN = "ibm-granite/granite-3.1-1b-a400m-instruct", "Qwen/Qwen3-30B-A3B-FP8"
CHECKS = {}


def blocks(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("moe-backends ")]


class Examples:
    """A page's Python blocks. Each method runs the next one, and `unrun` holds those that remain."""

    def __init__(self, page):
        self.unrun, self.printed, self._names = blocks(page), "", {}

    def run(self):
        """Return the variables of the blocks so far. `printed` gets this block's output."""
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(self.unrun.pop(0), self._names)
        self.printed = output.getvalue()
        return self._names

    def run_as_script(self, ending):
        """Return what two ranks print under torchrun, with the code `ending` added to the block."""
        Path("example.py").write_text(self.unrun.pop(0) + ending)
        return torchrun(2, "example.py").stdout

    def run_on_ranks(self, given, check):
        """On each of two ranks, start from the variables that `given()` returns, and pass the result to `check`."""
        run_ranks(2, _run_on_rank, self.unrun.pop(0), given, check)


def _run_on_rank(block, given, check):
    exec(block, names := given())
    check(names)
    torch.distributed.barrier()  # or a rank may exit while the other is still connecting to a new group


def checks(page):
    """Register a function that runs a page's `Examples` and checks their results."""
    return lambda function: CHECKS.setdefault(page, function)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with small models, adapters and loads, under the names that the examples open."""
    folder = tmp_path_factory.mktemp("stand-ins")
    torch.manual_seed(0)
    small_model("granitemoe", num_hidden_layers=4, eos_token_id=None).save_pretrained(folder / GRANITE)
    words = {word: index for index, word in enumerate(["?", "!", ".", "The", "sky", "is", "blue", "because"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / GRANITE)

    small_model("qwen3_moe").save_pretrained(folder / QWEN)
    config = mb.MoEConfig.from_pretrained(folder / QWEN)
    (folder / "adapters").mkdir()
    for seed, name in enumerate(["my-adapter", "adapters/legal", "adapters/medical"]):
        adapter = mb.lora.Adapter({0: random_adapter(config, 2, shared_outer=True, seed=seed)})
        adapter.save(folder / name, "shared-outer")
    (folder / "loads.json").write_text(json.dumps(list(range(1, 65))))
    return folder


@pytest.fixture
def files(stand_ins, tmp_path, monkeypatch):
    """Work in a copy of the stand-ins."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "files"))


def stock(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, experts_implementation="eager")


def updates(adapter):
    """Return what a `LayerAdapter` adds to the gate, up and down matrices."""
    return [factors.scale * factors.b @ factors.a for factors in (adapter.gate, adapter.up, adapter.down)]


@torch.no_grad()
def stock_with_adapter(folder):
    model, (gate, up, down) = stock(QWEN), updates(mb.lora.load(folder).layers[0])
    experts = model.model.layers[0].mlp.experts
    experts.gate_up_proj += torch.cat([gate, up], 1)
    experts.down_proj += down
    return model


def assert_accelerated(model, want):
    assert sum(isinstance(module, mb.MoELayer) for module in model.modules()) == model.config.num_hidden_layers
    assert_close(logits(model), logits(want), 1e-4)


@checks("README.md")
def check_readme(examples):
    assert_accelerated(examples.run()["model"], stock(GRANITE))


@checks("docs/transformers.md")
def check_transformers(examples):
    names, granite = examples.run(), stock(GRANITE)
    assert_accelerated(names["model"], granite)
    assert torch.equal(names["tokens"], granite.generate(names["prompt"], max_new_tokens=8))
    printed = examples.printed.splitlines()[0].replace("{0-3}", "{0-23}").replace("float32", "bfloat16")
    assert f"# {printed}\n" in blocks("docs/transformers.md")[0]  # the real model's depth and dtype

    assert_accelerated(examples.run()["model"], stock(QWEN))

    mapped = examples.run()["model"]
    assert_accelerated(mapped, take_weights(stock(GRANITE), mapped))

    want = granite.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4).tolist()
    assert examples.run_as_script(f"print(tokens.tolist() == {want}, end='')") == "TrueTrue"

    assert torch.equal(logits(examples.run()["policy"]), logits(mb.load_model(GRANITE, quantization="w8a16")))

    hooked = examples.run()["model"]
    assert hooked.config._experts_implementation == "moe_backends"
    assert_close(logits(hooked), logits(granite), 1e-4)


@checks("docs/quantization.md")
def check_quantization(examples):
    model = examples.run()["model"]
    assert all(entry.format.startswith("w4a16") for entry in model.moe_report.entries)
    assert_accelerated(model, take_weights(stock(GRANITE), model))

    (words,) = commands("docs/quantization.md")
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    assert torch.equal(logits(examples.run()["model"]), logits(model))
    assert transformers.AutoTokenizer.from_pretrained("granite-w4a16")("sky is blue").input_ids == [4, 5, 6]

    names = examples.run()
    assert [entry.format for entry in names["reopened"].moe_report.entries] == ["float32", "w8a16", "w4a16", "float32"]
    assert torch.equal(logits(names["reopened"]), logits(names["model"]))

    names = examples.run()
    assert_close(names["y"], mb.reference.forward(names["config"], names["layer"].read_weights(), names["x"]))


@checks("docs/layer.md")
def check_layer(examples):
    names = examples.run()
    config, weights, x = names["config"], names["weights"], names["x"]
    assert_close(names["y"], mb.reference.forward(config, weights, x))

    block, granite = examples.run()["block"], stock(GRANITE).model.layers[3].block_sparse_moe
    assert block.config.quantization == "w4a16"
    dequantized, tokens = block.read_weights(), torch.randn(1, 5, block.config.hidden_size)
    assert_close(dequantized["down"], granite.experts.down_proj, 0.15)  # 4-bit weights are off by about 0.1
    granite.experts.load_state_dict({"gate_up_proj": dequantized["gate_up"], "down_proj": dequantized["down"]})
    assert_close(block(tokens.to(block.device)), granite(tokens))

    want = mb.reference.forward(config, weights, x, router_logits=examples.run()["logits"])
    assert_close(names["from_logits"], want)
    assert_close(names["from_routes"], want)
    assert_close(examples.run()["from_tensors"], want)

    examples.run()
    assert examples.printed.splitlines()[0] == names["layer"].backend.name


@checks("docs/offload.md")
def check_offload(examples):
    names = examples.run()
    assert torch.equal(names["tokens"].cpu(), stock(QWEN).generate(names["prompt"].cpu(), max_new_tokens=8))

    layer, x = examples.run()["layer"], names["x"]
    weights = {name: tensor.cpu() for name, tensor in layer.read_weights().items()}
    assert_close(names["y"], mb.reference.forward(layer.config, weights, x.cpu()))
    load = layer.expert_load()
    assert load[list(layer.resident_experts)].sum() == load.topk(8).values.sum()


@checks("docs/engines.md")
def check_engines(examples):
    examples.run()
    names = examples.run()
    config, weights, tokens = names["config"], names["weights"], names["tokens"]
    assert_close(names["y"], mb.reference.forward(config, weights, tokens))
    assert not names["output"][len(tokens) :].any()
    assert names["layer"].expert_load().sum() == (3 + 8 + 5) * config.top_k

    examples.run()
    assert_close(names["from_packed"], names["quantized"](tokens, routes=names["routes"]))


@checks("docs/parallel.md")
def check_parallel(examples):
    error = "mb.reference.relative_error(y, mb.reference.forward(config, weights, x))"
    printed = examples.run_as_script(f"assert {error} <= 1e-5\nprint(f'{{len(y)}} ', end='')")
    assert sorted(printed.split()) == ["23", "3"]


@checks("docs/distributed-training.md")
def check_distributed_training(examples):
    ending = """
whole = mb.MoELayer(config, "cpu")
dcp.load({"model": (saved := whole.state_dict())}, checkpoint_id="checkpoint")
whole.load_state_dict(saved)
assert mb.reference.relative_error(y, whole(x)) <= 1e-5
assert not torch.equal(whole.read_weights()["down"], weights["down"])
print(f"{len(y)} ", end="")
"""
    assert sorted(examples.run_as_script(ending).split()) == ["23", "3"]
    examples.run_on_ranks(_stock_model, _check_sharded_model)


def _stock_model():
    return {"model": small_model("qwen2_moe"), "dist": dist, "mb": mb}


def _check_sharded_model(names):
    torch.manual_seed(0)
    assert_close(logits(names["model"]), logits(small_model("qwen2_moe")), 0.1)  # in bfloat16


@checks("docs/training.md")
def check_training(examples):
    names = examples.run()
    before = {name: tensor.double().requires_grad_() for name, tensor in names["weights"].items()}
    y = mb.reference.forward(names["config"], before, names["x"].cpu())
    torch.nn.functional.mse_loss(y, names["target"].cpu().double()).backward()
    after, rate = names["layer"].read_weights(), names["optimizer"].defaults["lr"]
    for name, tensor in before.items():
        assert_close(tensor - after[name].cpu(), rate * tensor.grad, 1e-3)  # a small step, stored in float32

    names, granite = examples.run(), stock(GRANITE)
    tokens = granite.generate(names["prompt"].cpu(), max_new_tokens=4)
    assert torch.equal(names["tokens"].cpu(), tokens)
    assert [list(ids.shape) for ids in names["ids"].values()] == [[1, 6, granite.config.num_experts_per_tok]] * 4
    assert_close(names["logits"], granite(tokens[:, :-1]).logits, 1e-4)


@checks("docs/lora.md")
def check_lora(examples):
    names = examples.run()
    layer, x, slot = names["layer"], names["x"], names["slot"]
    weights, adapters = layer.read_weights(), {slot: mb.lora.LayerAdapter(8, down=names["factors"])}
    router_logits, ids = x.float() @ weights["router"].T, torch.tensor([slot, -1, slot])
    assert_close(names["y"], mixed_reference(layer.config, weights, adapters, x, router_logits, ids))

    model, tokens = examples.run()["model"], torch.tensor([[5, 6, 7, 8]] * 3)
    merged = stock_with_adapter("adapters/legal"), stock(QWEN), stock_with_adapter("adapters/medical")
    assert_close(model(tokens.to(model.device)).logits, torch.cat([each(tokens[:1]).logits for each in merged]), 1e-4)

    assert_accelerated(examples.run()["model"], stock(QWEN))

    shutil.rmtree("adapters")  # the remaining examples must work for a reader who has no adapters yet
    trained = examples.run()["model"]
    assert_close(logits(examples.run()["served"]), whole := logits(trained))

    def with_peft_alone(model):
        return logits(names["peft"].PeftModel.from_pretrained(model, "tuned"))

    mb.select_adapters(trained, -1)
    without_experts = logits(trained)
    assert mb.reference.relative_error(without_experts, whole) > 1e-3
    quantized = mb.load_model(GRANITE, quantization="w4a16")
    assert_close(with_peft_alone(take_weights(stock(GRANITE), quantized)), whole, 1e-4)
    assert_close(with_peft_alone(quantized), without_experts)


def given_for_streaming():
    config, own = mb.MoEConfig(8, 4, 4, 1), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    whole = random_adapter(config, 2, shared_outer=True)
    layer = mb.MoELayer(config, "cpu", parallel=mb.Parallel(dist.group.WORLD))
    factors = {
        name: mb.lora.Factors(*(tensor if len(tensor) == 1 else tensor[own] for tensor in (each.a, each.b)), each.scale)
        for name, each in whole.projections.items()
    }
    return {"mb": mb, "local_slots": 2, "group": dist.group.WORLD, "layer": layer, "whole": whole, **factors}


def check_streaming(names):
    """Each rank gets what one process exports from the whole adapter."""
    whole = mb.lora.Adapter({0: dataclasses.replace(names["whole"], name="model.layers.0.mlp")})
    want = dict(mb.lora.export_adapter_weights(whole, moe_shared_loras=True))
    assert want["model.layers.0.mlp.experts.w1.lora_B.weight"].shape == (4, 4, 2)
    torch.testing.assert_close(dict(names["pairs"]), want, rtol=0, atol=0)


@checks("docs/lora-files.md")
def check_lora_files(examples):
    original, converted = examples.run()["adapter"], mb.lora.load("for-vllm")
    assert converted.layout == mb.lora.Layout.MOE_SHARED_LORAS
    torch.testing.assert_close(updates(converted.layers[0]), updates(original.layers[0]), rtol=0, atol=0)

    examples.run_on_ranks(given_for_streaming, check_streaming)


def given_for_fused_exchange():
    return {"mb": mb, "dist": dist, "expert_group": dist.group.WORLD, "expert_ranks": [0, 1]}


def check_fused_exchange(names):
    """The example computes nothing. tests/backends/ascend compares this dispatcher's output with the reference."""
    assert isinstance(names["parallel"].dispatch, names["FusedExchange"])


@checks("docs/backends.md")
def check_backends(examples):
    examples.run_on_ranks(given_for_fused_exchange, check_fused_exchange)


@checks("docs/formats.md")
def check_formats(examples):
    quantization = examples.run()["config"].quantization
    assert (quantization.name, quantization.group_size, quantization.zero_points) == ("w4a16", 32, True)

    (model := mb.load_model(GRANITE, "cpu", quantization="fp8-block")).save_pretrained("granite-fp8")
    mb.restore(model)
    with restoring_conversion_rules():
        assert_close(logits(examples.run()["model"]), logits(model), 1e-4)


@checks("docs/writing-a-backend.md")
def check_tutorial(examples):
    """Its blocks are the files of the example package, which tests/testing installs and runs."""
    files = [path.read_text() for path in (ROOT / "examples/backend/moe_backends_example").glob("*.py")]
    assert sorted(examples.unrun) == sorted(files)
    examples.unrun.clear()


@checks("docs/api.md")
def check_api(examples):
    examples.run()
    assert inspect.getdoc(mb.MoELayer.load_weights).splitlines()[0] in examples.printed


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("page", [page for page in PAGES if page in CHECKS or (blocks(page) and page != VLLM_PAGE)])
def test_every_example_runs_and_gives_the_right_result(page):
    assert page in CHECKS, f"no test runs the examples of {page}; add a function with @checks({page!r})"
    CHECKS[page](examples := Examples(page))
    assert examples.unrun == []


def test_no_example_is_labelled_so_that_these_tests_miss_it():
    assert not [page for page in PAGES if blocks(page, "(?:py|py3|python3|pycon|text|bash|shell|console)")]


def test_the_entry_point_is_that_of_the_example_backend():
    (shown,) = blocks("docs/writing-a-backend.md", "toml")
    real = tomllib.loads((ROOT / "examples/backend/pyproject.toml").read_text())
    assert tomllib.loads(shown) == real


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("page", ["docs/lora-files.md", "docs/parallel.md"])
def test_the_commands_on_files_run(page):
    assert {CliRunner().invoke(app, words, catch_exceptions=False).exit_code for words in commands(page)} == {0}


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_every_command_parses(words):
    """This only parses them. Commands that need minutes or a GPU have their own tests, on smaller layers."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    assert not command.make_context("moe-backends", list(words)).args


def test_the_reference_has_every_public_name_with_its_arguments():
    entries = dict(re.findall(r"`mb\.([\w.]+)(?:\((.*?)\))?`", (ROOT / "docs/api.md").read_text()))
    public = {*mb.__all__, *(f"lora.{name}" for name in mb.lora.__all__)} - {"lora", "reference"}
    methods = {name for name, member in inspect.getmembers(mb.MoELayer, inspect.isroutine) if name[0] != "_"}
    assert public | {f"MoELayer.{name}" for name in methods - set(dir(torch.nn.Module))} <= set(entries)
    for name, arguments in entries.items():
        member = functools.reduce(getattr, name.split("."), mb)
        if arguments:
            real = {n: p for n, p in inspect.signature(member).parameters.items() if n != "self" and n[0] != "_"}
            written, positional = re.findall(r"\w+", arguments), re.findall(r"\w+", arguments.split("*")[0])
            assert written == list(real)[: len(written) if arguments.endswith("...") else None], name
            assert positional == [n for n in written if real[n].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD], name


def test_every_link_has_a_target():
    for page in [*PAGES, "CONTRIBUTING.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], (
                    page,
                    anchor,
                )


def test_the_published_figures_are_those_of_the_results():
    text, page = (ROOT / "docs/results.csv").read_text(), " ".join((ROOT / "docs/performance.md").read_text().split())
    tables = re.split(r"\n\n(?=\|)", report(text))[1:]  # each with the mean that follows it
    assert [table for table in tables if " ".join(table.split()) not in page] == []
    for axes in draw(text).axes:
        assert axes.get_title() in (ROOT / "docs/speed.svg").read_text()
        assert f"{axes.get_title().split()[1]} in" in (ROOT / "README.md").read_text()


def test_the_published_means_on_an_h100_are_those_of_its_results():
    table = summary((ROOT / "docs/results-h100.csv").read_text())
    assert f"\n\n{table}\n\n" in (ROOT / "docs/performance.md").read_text()


def test_the_report_has_a_table_for_the_held_out_shapes_from_hidden_states():
    rows = [
        f"trinity-mini,bf16,{tokens},{layer},10,5,0.01,1,{us}"
        for tokens in OTHER_TOKENS
        for layer, us in [("vllm_triton", 30), ("moe_backends", 20)]
    ]
    text = report("\n".join([*(ROOT / "docs/results.csv").read_text().splitlines()[:2], *rows]))
    assert "| trinity-mini" + " | 20 (1.50x)" * 4 in text
    assert "in these 4 cells is 1.50x" in text


def test_the_published_distances_from_the_floor_are_those_of_the_results():
    results = Results((ROOT / "docs/results.csv").read_text().splitlines()[1:])
    section = (ROOT / "docs/performance.md").read_text().split("### Distance from the floor")[1].split("Profiles")[0]

    def ratio(*cell):
        return results.value(*cell) / results.value(*cell, column="floor_us")

    means = [geometric_mean(ratio(shape, label, n) for shape in SHAPES for n in TOKENS) for label in WITH_PEERS]
    assert re.findall(r"\d\.\d\d", section) == [f"{mean:.2f}" for mean in means]

"""The examples in the docs run, and the reference matches the code."""

import functools
import inspect
import json
import re
import shlex
from pathlib import Path
from statistics import geometric_mean

import pytest
import torch
import typer
from typer.testing import CliRunner

import moe_backends as mb
from benchmarks.chart import draw
from benchmarks.grid import SHAPES, TOKENS
from benchmarks.report import Results, report
from moe_backends.cli.app import app
from moe_backends.testing.adapters import random_adapter
from tests.support.models import small_model
from tests.support.processes import torchrun
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
IN_ORDER = {"docs/usage.md": "y", "docs/quantization.md": "y", "docs/transformers.md": "ids", "docs/lora.md": "medical"}


def examples(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(examples(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("moe-backends ")]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Small stand-ins for what the examples open, in the working folder."""
    monkeypatch.chdir(tmp_path)
    small_model("qwen3_moe").save_pretrained("Qwen/Qwen3-30B-A3B-FP8")
    config = mb.MoEConfig.from_pretrained("Qwen/Qwen3-30B-A3B-FP8")
    Path("adapters").mkdir()
    for folder in ("my-adapter", "adapters/legal", "adapters/medical"):
        mb.lora.Adapter({0: random_adapter(config, 2, shared_outer=True)}).save(folder, "shared-outer")
    Path("loads.json").write_text(json.dumps(list(range(1, 65))))


def test_no_page_has_examples_that_no_test_runs():
    elsewhere = {"README.md": 3, "docs/parallel.md": 1, "docs/lora-files.md": 2, "docs/backends.md": 1}
    assert {page: len(examples(page)) for page in PAGES if examples(page) and page not in IN_ORDER} == elsewhere
    assert not [page for page in PAGES if examples(page, "text")]


def test_the_parallel_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(examples("docs/parallel.md")[0] + "print(f'{len(y)} ', end='')")
    assert sorted(torchrun(2, tmp_path / "example.py").stdout.split()) == ["23", "3"]


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("page", "result"), [pytest.param("README.md", "model", marks=pytest.mark.granite), *IN_ORDER.items()]
)
def test_the_examples_run_in_order(page, result):
    names = {}
    for example in examples(page):
        exec(example, names)
    assert result in names
    assert names["y"].isfinite().all()


@pytest.mark.usefixtures("files")
def test_the_example_of_converting_an_adapter_runs():
    exec(examples("docs/lora-files.md")[0], {})
    assert mb.lora.load("for-vllm").layout == mb.lora.Layout.MOE_SHARED_LORAS


def examples_with_a_group():
    group, config = torch.distributed.group.WORLD, mb.MoEConfig(8, 4, 2, 1)
    own, layer = (
        random_adapter(config, 2, shared_outer=True),
        mb.MoELayer(mb.MoEConfig(8, 4, 4, 1), "cpu", parallel=mb.Parallel(group)),
    )
    names = {
        "mb": mb,
        "local_slots": 2,
        "gate": own.gate,
        "up": own.up,
        "down": own.down,
        "group": group,
        "layer": layer,
    }
    exec(examples("docs/lora-files.md")[1], names)
    assert dict(names["pairs"])["model.layers.0.mlp.experts.w1.lora_B.weight"].shape == (4, 4, 2)

    names = {"mb": mb, "dist": torch.distributed, "expert_group": group, "expert_ranks": [0, 1]}
    exec(examples("docs/backends.md")[0], names)
    assert isinstance(names["parallel"].dispatch, names["FusedExchange"])


def test_the_examples_that_need_a_group_run():
    run_ranks(2, examples_with_a_group)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("page", ["docs/lora-files.md", "docs/parallel.md"])
def test_the_commands_on_files_run(page):
    assert {CliRunner().invoke(app, words, catch_exceptions=False).exit_code for words in commands(page)} == {0}


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_every_command_is_understood(words):
    """Those that take minutes or a GPU have tests of their own, on smaller layers."""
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
            written, real = (
                re.findall(r"\w+", arguments),
                [p for p in inspect.signature(member).parameters if p != "self"],
            )
            assert written == (real[: len(written)] if arguments.endswith("...") else real), name


def test_every_link_leads_somewhere():
    for page in PAGES:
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
    assert [part for part in report(text).split("\n\n")[1:] if " ".join(part.split()) not in page] == []
    for axes in draw(text).axes:
        assert axes.get_title() in (ROOT / "docs/speed.svg").read_text()
        assert f"{axes.get_title().split()[1]} in" in (ROOT / "README.md").read_text()


def test_the_figures_of_the_h100_are_those_of_its_results():
    results = Results((ROOT / "docs/results-h100.csv").read_text().splitlines()[1:])
    section = (ROOT / "docs/performance.md").read_text().split("### On an H100")[1].split("###")[0]
    leads = [
        [results.lead(shape, label, tokens) for shape in SHAPES for tokens in TOKENS] for label in ("bf16", "fp8-block")
    ]
    want = [f"{summary(cells):.2f}" for cells in leads for summary in (geometric_mean, min)]
    assert re.findall(r"(\d\.\d\d)x", section) == want

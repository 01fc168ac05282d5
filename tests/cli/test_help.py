"""Help and usage errors, which must not wait for torch."""

import pytest
from typer.testing import CliRunner

import moe_backends_command as declared
from moe_backends.cli.setup import DTYPES
from moe_backends.cli.shapes import SHAPES
from moe_backends.lora import Layout
from moe_backends.quantization.formats import FORMATS
from tests.release.surface import commands
from tests.support.processes import python

COMMANDS = [name.split()[1:] for name in commands()]
CALLS = """
import sys
from moe_backends_command import main

for words, status in {calls}:
    sys.argv[1:] = words
    try:
        main()
    except SystemExit as exit:
        assert exit.code == status, words
    assert not {{"torch", "transformers", "numpy", "moe_backends"}} & set(sys.modules), words
"""


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_short_flag_shows_the_same_help(words):
    short, long = (CliRunner().invoke(declared.app, [*words, flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.output) == (0, long.output)
    assert "Usage" in short.output


def test_help_and_usage_errors_import_neither_torch_nor_transformers():
    mistakes = [[], ["absent"], ["lora"], ["generate"], ["run", "--tokens", "0"], ["lora", "inspect", "--absent"]]
    calls = [([*words, "-h"], 0) for words in COMMANDS] + [(["--version"], 0)] + [(words, 2) for words in mistakes]
    python("-c", CALLS.format(calls=calls))


@pytest.mark.parametrize(
    ("listed", "real"),
    [(declared.SHAPES, SHAPES), (declared.FORMATS, FORMATS), (declared.DTYPES, DTYPES), (declared.LAYOUTS, Layout)],
)
def test_help_lists_the_real_names(listed, real):
    assert list(listed) == list(real)

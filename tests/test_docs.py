"""The Python in the docs runs."""

import re
from pathlib import Path

import pytest

from tests.support.processes import torchrun

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_parallel_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(examples("docs/parallel.md")[0] + "print(f'{len(y)} ', end='')")
    assert sorted(torchrun(2, tmp_path / "example.py").stdout.split()) == ["23", "3"]


@pytest.mark.parametrize(
    ("page", "result"),
    [
        pytest.param("README.md", "model", marks=pytest.mark.granite),
        ("docs/usage.md", "y"),
        ("docs/quantization.md", "y"),
        ("docs/transformers.md", "ids"),
        ("docs/lora.md", "slot"),
    ],
)
def test_the_examples_run_in_order(page, result):
    names = {}
    for example in examples(page):
        exec(example, names)
    assert result in names
    assert names["y"].isfinite().all()

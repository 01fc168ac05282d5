"""The Python in the docs runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "result"),
    [
        pytest.param("README.md", "model", marks=pytest.mark.granite),
        ("docs/usage.md", "y"),
        ("docs/quantization.md", "y"),
    ],
)
def test_the_examples_run_in_order(page, result):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, names)
    assert result in names
    assert names["y"].isfinite().all()

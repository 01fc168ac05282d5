"""What users install runs from outside the checkout."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import python

ROOT = Path(__file__).parents[1]
PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def sources(tmp_path):
    copy = tmp_path / "sources"
    for name in ("moe_backends", "backends"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "moe_backends_command.py", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def check_installing(requirement, folder):
    site = folder / "site"
    python(*PIP, "install", *OFFLINE, "--target", site, requirement)
    names = "moe_backends.kernels, moe_backends_ascend, moe_backends_cuda, moe_backends_rocm"
    found = python("-c", f"import {names}\nfor each in {names}: print(each.__file__)", path=site, cwd=folder)
    assert [Path(line).is_relative_to(site) for line in found.stdout.splitlines()] == [True] * 4
    assert json.loads(python(site / "bin/moe-backends", "run", "--json", path=site, cwd=folder).stdout)["passed"]
    assert (site / "moe_backends/testing/test_conformance.py").is_file()


def test_a_wheel(sources, tmp_path):
    python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, sources)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    check_installing(wheel, tmp_path)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url(sources, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the sources"]):
        subprocess.run(["git", *arguments], cwd=sources, check=True, capture_output=True)
    check_installing(f"git+{sources.as_uri()}", tmp_path)

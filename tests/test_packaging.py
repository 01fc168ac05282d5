"""What users install runs from outside the checkout."""

import json
import shutil
import subprocess
import zipfile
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
    names = "moe_backends.kernels, moe_backends_ascend, moe_backends_cpu, moe_backends_cuda, moe_backends_rocm"
    found = python("-c", f"import {names}\nfor each in {names}: print(each.__file__)", path=site, cwd=folder)
    assert [Path(line).is_relative_to(site) for line in found.stdout.splitlines()] == [True] * 5
    assert json.loads(python(site / "bin/moe-backends", "run", "--json", path=site, cwd=folder).stdout)["passed"]
    assert (site / "moe_backends/testing/test_conformance.py").is_file()


def files_to_ship(sources):
    """Return the path in a wheel of every file in the packages: modules, py.typed and the native kernels' sources."""
    packages = [sources / "moe_backends", *sources.glob("backends/*/moe_backends_*")]
    return {
        path.relative_to(package.parent).as_posix()
        for package in packages
        for path in package.rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }


def test_a_wheel(sources, tmp_path):
    expected = files_to_ship(sources)
    assert "moe_backends_cuda/hopper/source/gemm.cu" in expected
    python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, sources)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(expected - set(archive.namelist())) == []
    check_installing(wheel, tmp_path)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url(sources, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the sources"]):
        subprocess.run(["git", *arguments], cwd=sources, check=True, capture_output=True)
    check_installing(f"git+{sources.as_uri()}", tmp_path)

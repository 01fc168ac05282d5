import functools
import json

import pytest

from moe_backends import lora
from tests.lora import files
from tests.lora.test_loading import base_folder, fused


@pytest.fixture
def command(command):
    return functools.partial(command, "lora")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_convert_and_inspect(command, tmp_path):
    adapter = files.uneven()
    adapter.save(tmp_path / "in", "stacked-3d")
    command("convert", tmp_path / "in", tmp_path / "out", "--layout", "moe_shared_loras")
    files.assert_same(lora.load(tmp_path / "out"), adapter)
    report = json.loads(command("inspect", tmp_path / "out", "--json").out)
    assert (report["layout"], report["others"]) == ("moe-shared-loras", list(adapter.others))
    down = {"rank": 5, "scale": 3.0, "shape": [files.H, files.WIDTH], "dtype": "float32", "shared": ["B"]}
    assert report["layers"]["0"]["projections"]["down"] == down
    assert "0 down B float32 4 5 3" in " ".join(command("inspect", tmp_path / "out").out.split())


def test_the_base_may_be_named(command, tmp_path):
    files.write(tmp_path / "in", fused())
    command(
        "convert",
        tmp_path / "in",
        tmp_path / "out",
        "--to",
        "per-expert",
        "--base",
        base_folder(tmp_path, model_type="gpt_oss"),
    )
    files.assert_same(lora.load(tmp_path / "out"), lora.load(tmp_path / "in", interleaved=True))


def test_missing_parent_folders_are_created(command, tmp_path):
    files.adapter(files.layer(shared=False)).save(source := tmp_path / "a/b/in", "per-expert")
    command("convert", source, tmp_path / "c/d/out", "--layout", "fused")
    assert contents(tmp_path / "c/d/out")
    (tmp_path / "file").touch()
    assert "cannot write" in command("convert", source, tmp_path / "file/out", "--layout", "fused", status=1).err


@pytest.mark.parametrize(
    ("output", "layout", "message"),
    [
        ("out", "shared-outer", "differs between experts"),
        ("out", "stacked", "layout must be one of"),
        ("in", "fused", "is never changed"),
        ("in/out", "fused", "is never changed"),
        (".", "fused", "exists already"),
        ("missing/out", "shared-outer", "differs between experts"),
    ],
)
def test_a_failed_conversion_changes_nothing(command, tmp_path, output, layout, message):
    files.adapter(files.layer(shared=False)).save(tmp_path / "in", "per-expert")
    before = contents(tmp_path)
    assert message in command("convert", tmp_path / "in", tmp_path / output, "--layout", layout, status=1).err
    assert contents(tmp_path) == before

"""Temporary files are gone after an error, and after a killed writer's next run, but never while they are in use."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from moe_backends.base import storage
from moe_backends.checkpoints.staging import staged

# It imports the module without the package, whose import of torch takes seconds.
STALLED_WRITER = """
import os, pathlib, sys, types
sys.modules["moe_backends"] = package = types.ModuleType("moe_backends")
package.__path__ = [str(pathlib.Path(sys.argv[1]).parents[1])]
from moe_backends.base.storage import write_atomically
os.fsync = lambda file: (print(flush=True), sys.stdin.read())
write_atomically(pathlib.Path(sys.argv[2]), b"half")
"""


def test_a_writers_files_are_deleted_only_once_it_is_dead(tmp_path):
    own = {".p.json.swp", ".moe-backends-notes", "p.json"}
    for name in own:
        (tmp_path / name).touch()
    arguments = [sys.executable, "-c", STALLED_WRITER, storage.__file__, tmp_path / "p.json"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        in_use = set(tmp_path.rglob("*"))
        storage.write_atomically(tmp_path / "p.json", b"first")
        assert set(tmp_path.rglob("*")) == in_use
        assert len(in_use) > len(own)
        writer.kill()
    storage.write_atomically(tmp_path / "p.json", b"second")
    assert set(os.listdir(tmp_path)) == own


def test_a_full_disk_replaces_no_file_of_several(tmp_path):
    storage.write_files(tmp_path, {"a": b"old", "b": b"old"})
    with mock.patch.object(os, "fsync", side_effect=[None, OSError("full")]), pytest.raises(OSError, match="full"):
        storage.write_files(tmp_path, {"a": b"new", "b": b"new"})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old", b"old"]


def test_a_save_spares_another_saves_files_and_the_users(tmp_path):
    (tmp_path / ".saving-notes").mkdir()
    with staged(tmp_path) as first:
        (first / "config.json").write_text("{}")
        with staged(tmp_path) as second:
            (second / "config.json").write_text("{}")
    assert sorted(os.listdir(tmp_path)) == [".saving-notes", "config.json"]


def test_a_failed_save_leaves_no_new_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "new" / "model"):
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)

"""`check -k`, `check --report`, and the line that runs a failing case again."""

import json
import re
import shlex

import pytest
import torch

import moe_backends as mb
from moe_backends.cli.shapes import SHAPES
from moe_backends.kernels.backend import FEATURES
from moe_backends.portable.experts import PortableExperts
from moe_backends.testing.cases import cases_for, matching

CHECK = "check", "--backend", "portable", "--device", "cpu"


def names(result):
    return [f"{case['feature']}: {case['title']}" for case in result["cases"]]


def test_every_case_can_be_run_alone():
    cases = cases_for(FEATURES)
    assert [case.name for case in cases if matching(cases, case.name) != [case]] == []


def test_patterns_select_cases(command):
    result = json.loads(command(*CHECK, "--json", "-k", "W4A16*odd routes", "-k", "dense: output").out)
    assert names(result) == ["dense: output", "quantization=w4a16: odd routes"]
    assert result["support"] == {"dense": "yes (1 passed)", "quantization=w4a16": "yes (1 passed)"}
    assert "matches '[a-z'" in command(*CHECK, "-k", "dense", "-k", "[a-z", status=1).err
    assert "because: too slow on a CPU" in command(*CHECK, "-k", "dense: model size", status=1).err


def test_a_failing_case_prints_the_command_that_runs_it_alone(command, monkeypatch):
    monkeypatch.setattr(PortableExperts, "run", lambda self, weights, batch, routes: torch.zeros_like(batch.x))
    (line,) = re.findall("to run it alone: moe-backends (.*)", command(*CHECK, "-k", "dense: a bias", status=1).err)
    again = json.loads(command(*shlex.split(line), "--json", status=1).out)
    assert names(again) == ["dense: a bias, and the weight on the input"]


def test_the_report_has_versions_errors_and_timings(command, monkeypatch, tmp_path):
    monkeypatch.setitem(SHAPES, "granite-1b", mb.MoEConfig(32, 32, 4, 2))
    command(*CHECK, "-k", "w4a16: output", "-k", "dense: graph replay", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], report["running"], report["backend"]) == (True, None, "portable")
    assert report["versions"]["torch"] == torch.__version__
    assert report["device_name"].endswith(torch.backends.cpu.get_cpu_capability())
    skipped, passed = report["cases"]
    assert (skipped["status"], skipped["error"], passed["status"]) == ("skipped", None, "passed")
    assert 1e-4 < passed["error"] < 1e-2
    assert [(each["quantization"], each["tokens"]) for each in report["timings"]] == [("w4a16", 1), ("w4a16", 128)]
    assert "no folder" in command(*CHECK, "--report", tmp_path / "absent/report.json", status=1).err


def test_the_report_names_the_case_in_which_the_process_died(command, monkeypatch, tmp_path):
    class Killed(BaseException):
        pass

    def run(self, weights, batch, routes, run=PortableExperts.run):
        if self.spec.quantization:
            raise Killed
        return run(self, weights, batch, routes)

    monkeypatch.setattr(PortableExperts, "run", run)
    with pytest.raises(Killed):
        command(*CHECK, "-k", "dense: output", "-k", "w4a16: output", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (names(report), report["running"], report["passed"]) == (
        ["dense: output"],
        "quantization=w4a16: output",
        False,
    )

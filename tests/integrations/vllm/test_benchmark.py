"""The processes in which `benchmarks.engine` compares stock vLLM with the plugin, with a stand-in for the engine."""

import argparse
import contextlib
import multiprocessing
import os

from benchmarks.engine_sides import both_sides


class Engine:
    def __init__(self, arguments, case):
        print(f"moe_backends takes {case} MoE layers")

    def setting(self):
        return os.environ["MOE_BACKENDS_VLLM"]


def test_both_sides_stay_up_and_a_plugin_that_left_a_layer_is_not_measured(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.engine_sides.taking_turns", lambda limit: contextlib.nullcontext(lambda: None))
    before = set(multiprocessing.active_children())
    with both_sides(Engine, ["2 of 2", "2 of 22"], argparse.Namespace(logs=tmp_path, start_limit=600)) as cases:
        assert list(cases) == ["2 of 2"]
        assert [side.call("setting") for side in cases["2 of 2"] * 2] == ["0", "1", "0", "1"]
    assert "2 of 22-plugin failed: the plugin did not take every layer" in capsys.readouterr().out
    assert set(multiprocessing.active_children()) <= before

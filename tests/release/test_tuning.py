"""Tuning tables of earlier releases still choose the tiles. Nothing is compiled, and no GPU is needed."""

import json
import shutil
import warnings

import pytest

from tests.release import internals
from tests.release.stored import find, make_config

pytest.importorskip("triton")

CASES = [
    pytest.param(path.parent, case, id=f"{path.parent.name}/{case['table']}")
    for path in find("tuning.json")
    for case in json.loads(path.read_text())
]


@pytest.mark.parametrize(("release", "case"), CASES)
def test_a_table_overrides_the_rules(release, case, tmp_path, monkeypatch):
    shutil.copytree(release / "tuning", tmp_path / "tuning")
    monkeypatch.setenv("MOE_BACKENDS_CACHE", str(tmp_path))
    tuning, platform = internals.tuning_module(), internals.make_platform(**case["platform"])
    config, choose = make_config(case["config"]), tuning.Chooser(platform)
    for routes, entry in json.loads((release / case["table"]).read_text())["tiles_by_routes"].items():
        problem = internals.make_problem(platform, config, case["interleaved"], int(routes) // config.top_k)
        with warnings.catch_warnings(action="error"):  # An ignored table or entry only warns.
            chosen = choose(problem)
        with monkeypatch.context() as patch:  # The rules may have come to agree with the table.
            patch.setattr(platform, "tiles", lambda problem: "the rules")
            assert choose(problem) == ("the rules" if entry is None else chosen)
        if entry is None:
            assert chosen == platform.tiles(problem)
        else:
            assert tuning.record(chosen) == entry

"""`balance` and saved placements."""

import json
import os
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_backends as mb
from benchmarks.balancing import CASES, steps
from moe_backends.balancing.policy import moved_slots, rank_loads
from moe_backends.parallel.placement import default_placement, divide


@pytest.mark.parametrize("case", CASES, ids=str)
def test_log_normal_loads_are_balanced_and_a_drift_moves_few_experts(case):
    for seed in range(20):
        first, second = steps(*case, seed)
        assert max(first.excess, second.excess) <= 0.01
        assert second.moved <= 0.1


def test_rank_loads_and_moved_slots():
    placement = mb.Placement([0, 1, 2, 0, 0], 2)
    assert rank_loads([9, 1, 2], placement).tolist() == [6, 6]
    assert moved_slots(placement, mb.Placement([2, 0, 0, 1, 0], 2)) == 2


def test_a_hot_expert_takes_the_redundant_slots_and_nothing_else_moves():
    previous = mb.Placement([0, 1, 2, 3, 0, 1], 2)
    assert mb.balance(torch.tensor([1, 1, 100, 1]), previous).logical_ids in [(0, 1, 2, 3, 2, 1), (0, 1, 2, 3, 0, 2)]


@pytest.mark.parametrize("hot", [1, 2, 8, 16])
def test_a_few_experts_with_nearly_all_the_load(hot):
    load = np.full(256, 0.01 * hot / 256)
    load[100 : 100 + hot] = 1
    totals = rank_loads(load, mb.balance(load, default_placement(mb.ExpertCounts(256, 32), 32)))
    assert totals.max() <= 1.01 * totals.mean()


@pytest.mark.parametrize("load", [[0] * 4, [5] * 4, [100, 0, 0, 0]])
def test_nothing_moves_for_no_gain(load):
    previous = mb.Placement([2, 0, 3, 1], 2)
    assert mb.balance(load, previous) == previous


@settings(max_examples=200)
@given(st.data())
def test_any_load_gives_a_valid_placement_that_is_no_worse(data):
    load = data.draw(st.lists(st.integers(0, 1000), min_size=1, max_size=12))
    ids = [*range(len(load)), *data.draw(st.lists(st.integers(0, len(load) - 1), max_size=14))]
    previous = mb.Placement(data.draw(st.permutations(ids)), data.draw(st.integers(1, len(ids))))
    placement = mb.balance(load, previous)
    assert placement == mb.balance(np.array(load), previous) == mb.balance(load, placement)
    assert (len(placement.logical_ids), set(placement.logical_ids)) == (len(ids), set(ids))
    assert rank_loads(load, placement).max() <= rank_loads(load, previous).max()
    changed = sum(old != new for old, new in zip(previous.logical_ids, placement.logical_ids, strict=True))
    assert changed == moved_slots(previous, placement)


@pytest.mark.parametrize(("redundant", "nodes"), [(32, 4), (0, 2), (35, 4), (32, 8)])
def test_groups_stay_within_a_node(redundant, nodes):
    random, placement = np.random.default_rng(0), default_placement(mb.ExpertCounts(256, redundant), 32)
    for _ in range(3):
        load = random.lognormal(0, 1, 256)
        placement = mb.balance(load, placement, num_nodes=nodes, num_groups=8)
        spans = divide(range(256 + redundant), 32)
        homes = {(placement.logical_ids[s] // 32, rank * nodes // 32) for rank, span in enumerate(spans) for s in span}
        assert Counter(node for _, node in homes) == dict.fromkeys(range(nodes), 8 // nodes)
        assert set(placement.logical_ids) == set(range(256))
        if redundant:
            totals = rank_loads(load, placement).reshape(nodes, -1)
            assert (totals.max(1) <= 1.03 * totals.mean(1)).all()
        assert mb.balance(load, placement, num_nodes=nodes, num_groups=8) == placement


def test_heavy_groups_go_to_different_nodes():
    placement = mb.balance([9, 9, 9, 9, 1, 1, 1, 1], mb.Placement(range(8), 2), num_nodes=2, num_groups=4)
    assert rank_loads([9, 9, 9, 9, 1, 1, 1, 1], placement).tolist() == [20, 20]


@pytest.mark.parametrize(
    ("load", "options", "message"),
    [
        ([1] * 6, {}, r"shape \[6\].*\[4\]"),
        ([1, 2, -1, 0], {}, "not negative"),
        ([1, 2, float("nan"), 0], {}, "finite"),
        (["many"] * 4, {}, "a number for each"),
        ([1] * 4, {"num_nodes": 2}, "set num_groups"),
        ([1] * 4, {"num_nodes": 4, "num_groups": 4}, "the 2 ranks"),
        ([1] * 4, {"num_groups": 3}, "4 logical experts"),
        ([1] * 4, {"tolerance": 0}, "tolerance"),
    ],
)
def test_bad_input(load, options, message):
    with pytest.raises(ValueError, match=message):
        mb.balance(load, mb.Placement([0, 1, 2, 3, 0, 0], 2), **options)


VERSION_1 = {"format": "moe_backends.placement", "version": 1, "num_ranks": 2, "logical_ids": [1, 0, 2, 0]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens_and_is_what_is_saved(tmp_path, encoding):
    (tmp_path / "old.json").write_text(json.dumps(VERSION_1, indent=1), encoding, newline="\r\n")
    placement = mb.Placement.load(tmp_path / "old.json")
    assert placement == mb.Placement([1, 0, 2, 0], 2)
    placement.save(tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == VERSION_1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(VERSION_1)[:-5], "not valid JSON"),
        ("{}", "is not a placement"),
        (json.dumps(VERSION_1 | {"version": 2}), "version 2"),
        (json.dumps(VERSION_1 | {"logical_ids": [0, 2]}), "expert 1 no slot"),
        (json.dumps(VERSION_1 | {"logical_ids": "01"}), "must be a list"),
        (json.dumps(VERSION_1 | {"num_ranks": 5}), "num_ranks"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, text, message):
    (tmp_path / "placement.json").write_text(text)
    with pytest.raises(ValueError, match=rf"placement\.json.*{message}"):
        mb.Placement.load(tmp_path / "placement.json")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    mb.Placement([0, 1]).save(tmp_path / "placement.json")
    monkeypatch.setattr(os, "fsync", lambda file: os.close(-1))
    with pytest.raises(OSError, match="descriptor"):
        mb.Placement([1, 0]).save(tmp_path / "placement.json")
    assert [mb.Placement.load(path) for path in tmp_path.iterdir()] == [mb.Placement([0, 1])]

"""`moe-backends tune`, and layers picking up its tables."""

import copy
import dataclasses
import itertools
import json
import warnings

import pytest
import torch

import moe_backends as mb
from moe_backends.backend import BackendError
from moe_backends.cli import tune
from moe_backends.cli.setup import Setup
from moe_backends.cli.shapes import SHAPES
from moe_backends.parallel.options import DISPATCHERS
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import experts_specs
from moe_backends_cuda.card import Card
from tests.support.cases import Target
from tests.support.hopper import problem_of
from tests.support.ranks import Layout, run_ranks

pytest.importorskip("triton")
from moe_backends.cli import search
from moe_backends.kernels import experts
from moe_backends.kernels.launch import tuning
from moe_backends.kernels.launch.platform import FewTokenTiles, GroupedTiles, MatrixTile, TileWithdrawnError
from moe_backends_cuda.platform import CudaPlatform

CONFIG = mb.MoEConfig(64, 32, 4, 2, dtype=torch.float32)
(SPEC,) = experts_specs(CONFIG)


@pytest.fixture(autouse=True)
def _cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_BACKENDS_CACHE", str(tmp_path))
    monkeypatch.setitem(SHAPES, "tiny", CONFIG)


@pytest.fixture
def path(kernels):
    return tuning.table_path(SPEC, kernels.backend.platform(kernels.device))


@pytest.fixture
def used(monkeypatch):
    """The tiles of each path that is built."""
    built, build = [], experts.TritonExperts._build_path
    monkeypatch.setattr(experts.TritonExperts, "_build_path", lambda *args: built.append(args[-1]) or build(*args))
    return built


@pytest.fixture
def run(kernels, monkeypatch, capsys):
    """Tunes by a clock on which taller tiles are quicker."""

    def clock(calls, device):
        tiles = calls[0].args[0]
        return 1000 / tiles.down.rows if isinstance(tiles, GroupedTiles) else 1000

    def run(tokens, tensor_ranks=1, expert_ranks=1):
        setup = Setup(None, kernels.device, kernels.backend, None)
        tune.run(tune.Request(["tiny"], tokens, tensor_ranks, expert_ranks), setup, as_json=True)
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(tune, "graph_us", clock)
    return run


def rows_in_a_new_layer(kernels, used, tokens):
    """The layer's output is checked too."""
    Target(copy.copy(kernels.backend), kernels.device).check(CONFIG, tokens)
    return used[-1].down.rows


def test_a_layer_picks_up_what_was_quickest_near_its_batch(kernels, used, run, path):
    assert rows_in_a_new_layer(kernels, used, 20) == 16
    (result,) = run("20")
    assert (result["default_us"], result["tuned_us"], result["table"]) == (1000 / 16, 1000 / 32, str(path))
    assert [rows_in_a_new_layer(kernels, used, tokens) for tokens in (20, 15, 29, 12)] == [32, 32, 32, 16]


def test_a_second_run_keeps_the_first_and_notes_where_the_rules_stand(run, path):
    run("20")
    run("40")
    assert {routes: tiles and tiles["down"]["rows"] for routes, tiles in tuning.read_table(path).items()} == {
        40: 32,
        80: None,
    }


def test_a_rank_gets_the_table_for_its_share(kernels, run):
    run("20", tensor_ranks=2, expert_ranks=4)
    problem = problem_of(CONFIG, 20, intermediate_size=16, num_local_experts=1, local_route_fraction=0.25)
    assert tuning.Chooser(kernels.backend.platform(kernels.device))(problem).down.rows == 32
    with pytest.raises(ValueError, match="5 ranks for 4 slots"):
        run("20", expert_ranks=5)


def tuned_specs_are_the_ranks_own():
    layout = Layout(2, 2)
    groups = layout.groups()
    for name, dispatch, rounds in itertools.product((None, "fp8-block", "w8a8-int8"), DISPATCHERS, (False, True)):
        config = mb.MoEConfig(128, 384, 5, 2, shared_intermediate_size=512, quantization=name)
        layer = mb.MoELayer(config, "cpu", parallel=mb.Parallel(*groups, dispatch, round_per_shard=rounds))
        held = [None] * layout.size
        torch.distributed.all_gather_object(held, [bank.runner.spec for bank in (layer.experts, layer.shared)])
        tuned = tune.specs_of_ranks(config, tune.Request([], None, 2, 2, dispatch, rounds))
        assert set(tuned) == {spec for specs in held for spec in specs}


def test_the_shapes_that_are_tuned_are_those_of_real_ranks():
    run_ranks(4, tuned_specs_are_the_ranks_own)


def test_experts_with_different_menus_have_different_tables():
    platform, by_tensor = CudaPlatform(Card.of("card", (9, 0))), mb.Quantization("w8a8-fp8", group_size="tensor")
    changes = [{}, {"interleaved": True}, {"top_k": 1}, {"quantization": by_tensor}]
    changes += [{"quantization": mb.Quantization(name)} for name in FORMATS]
    assert len({tuning.table_path(dataclasses.replace(SPEC, **c), platform) for c in changes}) == len(changes)


def test_a_withdrawn_tile_is_left_out_of_the_search_and_the_table(kernels, used, run, monkeypatch):
    kind, withdrawn = type(kernels.backend.platform(kernels.device)), []
    rules = kind.tiles

    def own_gemm(self, projection, tile, staging):
        if tile.rows == 32:
            withdrawn.append(tile)
            raise TileWithdrawnError

    run("20")
    monkeypatch.setattr(kind, "own_gemm", own_gemm)
    monkeypatch.setattr(kind, "alternatives", lambda self, p: ())  # or a Hopper card would still offer it there
    monkeypatch.setattr(
        kind, "tiles", lambda self, p: rules(self, dataclasses.replace(p, tokens=20) if withdrawn else p)
    )
    with pytest.warns(UserWarning, match="not offered here"):
        assert rows_in_a_new_layer(kernels, used, 20) == 16
    withdrawn.clear()
    assert run("20")[0]["tuned_us"] == 1000 / 16


@pytest.mark.parametrize(
    "text",
    [
        b"", b"{", b"\xff\xfe\x00", b"[]", b"[" * 100_000, b'{"version": 1}', b'{"version": 1, "tiles_by_routes": []}',
        b'{"version": 1, "tiles_by_routes": {"0": null}}', b'{"version": 1, "tiles_by_routes": {"40": 3}}',
        b'{"version": 1, "tiles_by_routes": {"40": {"kind": "GroupedTiles", "down": {"rows": 7}}}}',
        b'{"version": 2}',
    ],
    ids=lambda text: repr(text[:60]),
)  # fmt: skip
def test_a_damaged_table_is_ignored_with_a_warning(kernels, used, path, text):
    path.parent.mkdir(parents=True)
    path.write_bytes(text)
    with pytest.warns(UserWarning, match=f"ignoring .*{path.name}"):
        assert rows_in_a_new_layer(kernels, used, 20) == 16


def test_tuning_loses_no_file(run, path):
    path.parent.mkdir(parents=True)
    path.write_text('{"version": 2}')
    with pytest.raises(ValueError, match=r"will not overwrite .* version 2"):
        run("20")
    assert path.read_text() == '{"version": 2}'
    path.write_text("{ oops")
    run("20")
    assert (path.with_suffix(".damaged-1").read_text(), list(tuning.read_table(path))) == ("{ oops", [40])


def test_tiles_that_change_the_output_are_not_saved(run, path, monkeypatch):
    monkeypatch.setattr(search.reference, "relative_error", lambda got, want: 0.5)
    with pytest.raises(ValueError, match=r"changes the output by 5\.0e-01"):
        run("20")
    assert not tuning.read_table(path)


def test_a_backend_with_no_tiles_says_so():
    with pytest.raises(BackendError, match="backend portable on cpu has no tiles to tune"):
        tune.run(tune.Request(["tiny"], "4", 1, 1), Setup.parse(None, "cpu", None), as_json=False)


def test_vector_tiles_never_serve_a_long_batch():
    platform, problem = CudaPlatform(Card.of("card", (9, 0))), problem_of(SHAPES["olmoe"], 1)
    vectors = platform.tiles(problem)
    assert isinstance(vectors, FewTokenTiles)
    tuning.write_table(tuning.table_path(problem.spec, platform), dict.fromkeys((64, 8000), tuning.record(vectors)))
    assert tuning.Chooser(platform)(dataclasses.replace(problem, tokens=8)) == vectors
    assert isinstance(tuning.Chooser(platform)(dataclasses.replace(problem, tokens=1000)), GroupedTiles)


def test_a_table_of_version_1_still_opens(tmp_path):
    tile = {"kind": "MatrixTile", "rows": 32, "columns": 128, "depth": 128, "warps": 4, "stages": 3, "described": True}
    path = tmp_path / "tuning" / "NVIDIA-A-card" / "64x2048x1024-top8-bfloat16.json"
    path.parent.mkdir(parents=True)
    entries = {"128": {"kind": "GroupedTiles", "gate_up": tile, "down": tile}, "256": None}
    path.write_text(json.dumps({"version": 1, "tiles_by_routes": entries}))
    with warnings.catch_warnings(action="error"):
        found = tuning.Chooser(CudaPlatform(Card.of("NVIDIA A card", (9, 0))))(problem_of(SHAPES["olmoe"], 16))
    assert found == GroupedTiles(*[MatrixTile(32, 128, 128, 4, 3, described=True)] * 2)


def test_an_amd_card_is_tuned_and_reads_its_table(rocm, monkeypatch, used):
    target = rocm("gfx90a")
    platform, problem = target.backend.platform(target.device), problem_of(CONFIG, 20)
    default = platform.tiles(problem)
    monkeypatch.setattr(tune, "graph_us", lambda calls, device: 2 if calls[0].args[0] == default else 1)
    tune.run(tune.Request(["tiny"], "20"), Setup(None, target.device, target.backend, None), as_json=True)
    Target(copy.copy(target.backend), target.device).check(CONFIG, 20)
    assert used[-1] != default
    assert tuning.record(used[-1]) == tuning.read_table(tuning.table_path(SPEC, platform))[40]

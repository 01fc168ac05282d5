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
from moe_backends_cuda.gpu_info import GpuInfo
from tests.support.cases import Target
from tests.support.hopper import problem_of
from tests.support.ranks import Layout, run_ranks

pytest.importorskip("triton")
from moe_backends.cli import search
from moe_backends.kernels import experts
from moe_backends.kernels.launch import tuning
from moe_backends.kernels.launch.platform import TileUnavailableError
from moe_backends.kernels.launch.tiles import DecodeConfig, GemmConfig, GroupedConfig
from moe_backends_cuda.hopper.plan import HopperGemmConfig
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
    """Return a list that receives the tiles of each pipeline that is built."""
    built, build = [], experts.TritonExperts._build_pipeline
    monkeypatch.setattr(experts.TritonExperts, "_build_pipeline", lambda *args: built.append(args[4]) or build(*args))
    return built


@pytest.fixture
def run(kernels, monkeypatch, capsys):
    """Return a function that runs `tune` with a mock timer on which a larger `block_m` is faster."""

    def clock(calls, device):
        tiles = calls[0].args[0]
        return 1000 / tiles.down.block_m if isinstance(tiles, GroupedConfig) else 1000

    def run(tokens, tensor_ranks=1, expert_ranks=1):
        setup = Setup(None, kernels.device, kernels.backend, None)
        tune.run(tune.Request(["tiny"], tokens, tensor_ranks, expert_ranks), setup, as_json=True)
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(tune, "graph_us", clock)
    return run


def block_m_of_a_new_layer(kernels, used, tokens):
    """Return the `block_m` that a new layer uses, after checking its output."""
    Target(copy.copy(kernels.backend), kernels.device).check(CONFIG, tokens)
    return used[-1].down.block_m


def test_a_layer_picks_up_the_fastest_tiles_near_its_batch_size(kernels, used, run, path):
    assert block_m_of_a_new_layer(kernels, used, 20) == 16
    (result,) = run("20")
    assert (result["default_us"], result["tuned_us"], result["table"]) == (1000 / 16, 1000 / 32, str(path))
    assert [block_m_of_a_new_layer(kernels, used, tokens) for tokens in (20, 15, 29, 12)] == [32, 32, 32, 16]


def test_a_second_run_keeps_the_first_and_stores_null_where_the_defaults_win(run, path):
    run("20")
    run("40")
    assert {routes: tiles and tiles["down"]["rows"] for routes, tiles in tuning.read_table(path).items()} == {
        40: 32,
        80: None,
    }


def test_a_rank_gets_the_table_for_its_shard(kernels, run):
    run("20", tensor_ranks=2, expert_ranks=4)
    problem = problem_of(CONFIG, 20, intermediate_size=16, num_local_experts=1, local_route_fraction=0.25)
    assert tuning.TileSelector(kernels.backend.platform(kernels.device))(problem).down.block_m == 32
    with pytest.raises(ValueError, match="5 ranks for 4 slots"):
        run("20", expert_ranks=5)


@pytest.mark.parametrize("group_size", [32, "channel"])
def test_a_checkpoint_with_float16_scales_uses_the_table_that_was_tuned_from_its_config(kernels, group_size):
    platform = kernels.backend.platform(kernels.device)
    declared, loaded = (
        problem_of(mb.MoEConfig(64, 32, 4, 2, quantization=mb.Quantization("w4a16", group_size=group_size, **own)), 20)
        for own in ({}, {"scale_dtype": torch.float16})
    )
    first, second, *_ = (
        tiles
        for tiles in tuning.candidates(loaded, platform)
        if isinstance(tiles, GroupedConfig) and tiles != platform.tiles(loaded)
    )
    for problem, tiles in ((declared, first), (loaded, second)):  # a table for its own scale dtype comes first
        tuning.write_table(tuning.table_path(problem.spec, platform), {40: tuning.record(tiles)})
        assert tuning.TileSelector(platform)(loaded) == tiles


def tuned_specs_are_the_ranks_own():
    layout = Layout(2, 2)
    groups = layout.groups()
    for name, dispatch, rounds in itertools.product((None, "fp8-block", "w8a8-int8"), DISPATCHERS, (False, True)):
        config = mb.MoEConfig(128, 384, 5, 2, shared_intermediate_size=512, quantization=name)
        layer = mb.MoELayer(config, "cpu", parallel=mb.Parallel(*groups, dispatch, round_per_shard=rounds))
        held = [None] * layout.size
        torch.distributed.all_gather_object(held, [module.runner.spec for module in (layer.experts, layer.shared)])
        tuned = tune.specs_of_ranks(config, tune.Request([], None, 2, 2, dispatch, rounds))
        assert set(tuned) == {spec for specs in held for spec in specs}


def test_the_shapes_that_are_tuned_are_those_of_real_ranks():
    run_ranks(4, tuned_specs_are_the_ranks_own)


def test_experts_with_different_candidates_have_different_tables():
    platform, by_tensor = CudaPlatform(GpuInfo.of("card", (9, 0))), mb.Quantization("w8a8-fp8", group_size="tensor")
    changes = [{}, {"interleaved": True}, {"top_k": 1}, {"quantization": by_tensor}]
    changes += [{"quantization": mb.Quantization(name)} for name in FORMATS]
    assert len({tuning.table_path(dataclasses.replace(SPEC, **c), platform) for c in changes}) == len(changes)


def test_an_unavailable_tile_is_left_out_of_the_search_and_the_table(kernels, used, run, monkeypatch):
    platform, failed = kernels.backend.platform(kernels.device), []

    class FailingProvider(type(platform)):
        def native_gemm(self, projection, tile, input_prep):
            if tile.block_m == 32:
                failed.append(tile)
                raise TileUnavailableError

        def tiles(self, problem):
            return super().tiles(dataclasses.replace(problem, tokens=20) if failed else problem)

        def alternatives(self, problem):  # a Hopper GPU would otherwise still offer the tile here
            return ()

    run("20")
    platform.__class__ = FailingProvider
    monkeypatch.setattr(type(kernels.backend), "platform", lambda self, device: platform)
    with pytest.warns(UserWarning, match="not offered here"):
        assert block_m_of_a_new_layer(kernels, used, 20) == 16
    failed.clear()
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
        assert block_m_of_a_new_layer(kernels, used, 20) == 16


def test_a_tile_that_does_not_fit_the_gpu_is_passed_over(run, monkeypatch):
    def launch(self, tiles, *batch, launch=search.Search._run):
        if tiles.down.block_m == 32:
            raise search.OutOfResources(70_000, 65_536, "shared memory")
        return launch(self, tiles, *batch)

    monkeypatch.setattr(search.Search, "_run", launch)
    assert run("20")[0]["tuned_us"] == 1000 / 16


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
        tune.run(tune.Request(["tiny"], "4", 1, 1), Setup.parse(None, "cpu", "portable"), as_json=False)


def test_gemv_tiles_never_serve_a_long_batch():
    platform, problem = CudaPlatform(GpuInfo.of("card", (9, 0))), problem_of(SHAPES["olmoe"], 1)
    decode = platform.tiles(problem)
    assert isinstance(decode, DecodeConfig)
    tuning.write_table(tuning.table_path(problem.spec, platform), dict.fromkeys((64, 8000), tuning.record(decode)))
    assert tuning.TileSelector(platform)(dataclasses.replace(problem, tokens=8)) == decode
    assert isinstance(tuning.TileSelector(platform)(dataclasses.replace(problem, tokens=1000)), GroupedConfig)


def test_a_table_of_version_1_still_opens(tmp_path):
    tile = {"kind": "MatrixTile", "rows": 32, "columns": 128, "depth": 128, "warps": 4, "stages": 3, "described": True}
    path = tmp_path / "tuning" / "NVIDIA-A-card" / "64x2048x1024-top8-bfloat16.json"
    path.parent.mkdir(parents=True)
    entries = {"128": {"kind": "GroupedTiles", "gate_up": tile, "down": tile}, "256": None}
    path.write_text(json.dumps({"version": 1, "tiles_by_routes": entries}))
    with warnings.catch_warnings(action="error"):
        found = tuning.TileSelector(CudaPlatform(GpuInfo.of("NVIDIA A card", (9, 0))))(problem_of(SHAPES["olmoe"], 16))
    assert found == GroupedConfig(*[GemmConfig(32, 128, 128, 4, 3, use_tma=True)] * 2)


def test_fields_that_no_heuristic_sets_keep_their_stored_names():
    tile = HopperGemmConfig(64, 128, 128, loader_warps=1)
    assert tuning.record(tile) == {"kind": "HopperTile", "rows": 64, "columns": 128, "depth": 128, "loaders": 1}


def test_an_amd_gpu_is_tuned_and_reads_its_table(rocm, monkeypatch, used):
    target = rocm("gfx90a")
    platform, problem = target.backend.platform(target.device), problem_of(CONFIG, 20)
    default = platform.tiles(problem)
    monkeypatch.setattr(tune, "graph_us", lambda calls, device: 2 if calls[0].args[0] == default else 1)
    tune.run(tune.Request(["tiny"], "20"), Setup(None, target.device, target.backend, None), as_json=True)
    Target(copy.copy(target.backend), target.device).check(CONFIG, 20)
    assert used[-1] != default
    assert tuning.record(used[-1]) == tuning.read_table(tuning.table_path(SPEC, platform))[40]

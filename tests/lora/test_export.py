import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import moe_backends as mb
from moe_backends import lora
from moe_backends.lora import Layout
from tests.lora import files
from tests.lora.files import QUERY, WIDTH, E, R, assert_close, assert_same, read_config, update
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:the modules differ in scale")
EXPERTS = "model.layers.0.mlp.experts"


def shared_a_layer():
    layer = files.layer(dtype=torch.bfloat16)
    return dataclasses.replace(layer, up=dataclasses.replace(layer.up, a=layer.gate.a))


def exported(adapter, **flags):
    pairs = lora.export_adapter_weights(adapter, **flags)
    return {name.removeprefix(f"{EXPERTS}.").removesuffix(".weight"): tensor for name, tensor in pairs}


ADAPTERS = {
    "two-a": files.adapter,
    "one-a-interleaved": lambda: files.adapter(shared_a_layer(), interleaved=True),
    "uneven": files.uneven,
    "uneven-bfloat16": lambda: dataclasses.replace(files.uneven(torch.bfloat16), interleaved=True),
    "partial-targets": lambda: files.adapter(*(files.layer([role]) for role in ("gate", "up", "down"))),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_every_layout_round_trips_exactly(tmp_path, kind):
    first = adapter = ADAPTERS[kind]()
    for index, (uniform, layout) in enumerate([*itertools.product([False], Layout), (True, Layout.FUSED)]):
        adapter.save(tmp_path / str(index), layout, uniform=uniform)
        adapter = lora.load(tmp_path / str(index))
        assert adapter.layout is layout
        assert_same(adapter, first)
        assert (adapter.layers[0].gate.a is getattr(adapter.layers[0].up, "a", None)) == kind.startswith("one-a")


@pytest.mark.parametrize("layout", [Layout.PER_EXPERT, Layout.FUSED, Layout.STACKED_3D])
@pytest.mark.parametrize("roles", [("gate", "up", "down"), ("up", "down")], ids=["gated", "ungated"])
def test_unshared_factors_round_trip(tmp_path, layout, roles):
    adapter = files.adapter(files.layer(roles, shared=False))
    adapter.save(tmp_path, layout)
    assert_same(lora.load(tmp_path), adapter)


def test_skipped_experts_stay_skipped(tmp_path):
    tensors = {"experts.3.down_proj.lora_A": torch.randn(R, 3), "experts.3.down_proj.lora_B": torch.randn(5, R)}
    adapter = lora.load(files.write(tmp_path / "in", tensors))
    adapter.save(tmp_path / "out", "per_expert")
    assert_same(lora.load(tmp_path / "out"), adapter)
    with pytest.raises(ValueError, match="skips experts"):
        adapter.save(tmp_path / "fused", "fused")


def test_each_flag_gives_its_layout():
    adapter = files.adapter(layer := shared_a_layer())
    gate, up, down = layer.projections.values()
    inner = {"gate_proj.lora_B": gate.b, "up_proj.lora_B": up.b, "down_proj.lora_A": down.a}
    outer = {"gate_proj.lora_A": gate.a, "up_proj.lora_A": up.a, "down_proj.lora_B": down.b}
    by_expert = {f"{e}.{name}": stack[e % len(stack)] for name, stack in (inner | outer).items() for e in range(E)}
    wanted = {
        "stack_3d_moe": {
            "base_layer.lora_A": gate.a.repeat(E, 1, 1),
            "base_layer.lora_B": torch.cat([gate.b, up.b], 1).permute(1, 2, 0),
            "lora_A": down.a,
            "lora_B": down.b.repeat(E, 1, 1).permute(1, 2, 0),
        },
        "moe_shared_loras": {
            f"{name}.lora_{side}": stack
            for name, each in (("w1", gate), ("w3", up), ("w2", down))
            for side, stack in (("A", each.a), ("B", each.b))
        },
        "expand_shared_outer": by_expert,
    }
    sglang = outer | {name: tensor for name, tensor in by_expert.items() if name[2:] in inner}
    for values in itertools.product([False, True], repeat=3):
        flags = dict(zip(wanted, values, strict=True))
        tensors = next((wanted[flag] for flag in wanted if flags[flag]), sglang)
        torch.testing.assert_close(exported(adapter, **flags), tensors, rtol=0, atol=0)


def test_an_export_for_engines_is_right_under_one_rank_and_alpha(tmp_path):
    adapter = files.uneven()
    adapter.save(tmp_path, Layout.MOE_SHARED_LORAS)
    config, tensors = read_config(tmp_path), load_file(tmp_path / "adapter_model.safetensors")
    assert config == adapter.config(Layout.MOE_SHARED_LORAS)
    a, b = adapter.others.values()
    wanted = {QUERY: b.double() @ a.double() / 3}
    for leaf, each in zip(("w1", "w3", "w2"), adapter.layers[0].projections.values(), strict=True):
        wanted[f"{files.BLOCK}.experts.{leaf}"] = update(each)
    for module, change in wanted.items():
        a, b = (tensors[f"{module}.lora_{side}.weight"].double() for side in "AB")
        assert a.shape[-2] == config["r"]
        assert_close(config["lora_alpha"] / config["r"] * b @ a, change)
    with pytest.warns(UserWarning, match="differ in scale.*uniform"):
        adapter.save(tmp_path / "peft", Layout.PER_EXPERT)


@pytest.mark.parametrize("role", ["gate", "up", "down"])
def test_outer_factors_that_differ_are_never_reduced_to_the_first(tmp_path, role):
    adapter = files.adapter(dataclasses.replace(files.layer(), **{role: files.factors(role, shared=False)}))
    with pytest.raises(ValueError, match=f"of {role} differs between experts"):
        lora.export_adapter_weights(adapter, moe_shared_loras=True)
    with pytest.raises(ValueError, match=f"of {role} differs between experts"):
        adapter.save(tmp_path / "out", Layout.SHARED_OUTER)
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(exported(adapter), exported(adapter, expand_shared_outer=True), rtol=0, atol=0)


def test_ungated_experts_have_no_w1_and_w3():
    with pytest.raises(ValueError, match="ungated"):
        lora.export_adapter_weights(files.adapter(files.layer(["up", "down"])), moe_shared_loras=True)


def test_a_guessed_order_is_recorded_and_can_be_corrected(tmp_path):
    tensors = exported(files.adapter(shared_a_layer(), interleaved=True), stack_3d_moe=True)
    source = files.write(tmp_path / "in", {f"experts.{name}": tensor for name, tensor in tensors.items()})
    with pytest.warns(UserWarning, match="split on the guess"):
        lora.load(source).save(tmp_path / "out", Layout.PER_EXPERT)
    assert lora.load(tmp_path / "out").layers[0].order_is_guessed
    assert_same(lora.load(tmp_path / "out", interleaved=True), lora.load(source, interleaved=True))
    with pytest.warns(UserWarning, match="base is unknown"):
        files.adapter(interleaved=None).save(tmp_path / "fused", Layout.FUSED)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    adapter = files.adapter()
    adapter.layers[0].up.b[1, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="factors of up hold NaN"):
        adapter.save(tmp_path, Layout.FUSED)


def test_a_failed_save_leaves_nothing(tmp_path):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with (
        mock.patch("moe_backends.lora.formats.writing.save_file", fill_the_disk),
        pytest.raises(OSError, match="No space"),
    ):
        files.adapter().save(tmp_path / "out", Layout.FUSED)
    assert not list(tmp_path.iterdir())


def own_slots(layer, ids):
    def own(stack):
        return stack if len(stack) == 1 else stack[ids]

    projections = {role: lora.Factors(own(f.a), own(f.b), f.scale) for role, f in layer.projections.items()}
    return files.adapter(lora.LayerAdapter(len(ids), **projections))


def gather_on_each_rank():
    rank, group, layer = dist.get_rank(), dist.group.WORLD, files.layer(dtype=torch.bfloat16)
    placement = mb.Placement([2, 0, 3, 1, 2], 2)
    for ids, given in (([[2, 0, 3], [1, 2]], placement), ([[0, 1, 2], [3]], None)):
        for flags in ({"moe_shared_loras": True}, {"stack_3d_moe": True}):
            found = exported(own_slots(layer, ids[rank]), expert_group=group, placement=given, **flags)
            torch.testing.assert_close(found, exported(files.adapter(layer), **flags), rtol=0, atol=0)
    drifted = dataclasses.replace(layer, up=dataclasses.replace(layer.up, a=layer.up.a + rank))
    wider = dataclasses.replace(layer, down=files.factors("down", R + rank))
    for own, ids, given, message in (
        (layer, [[2, 0, 3], [1, 0]], {0: placement}, "both hold expert 2"),
        (layer, [[2, 0], [3, 1, 2]], placement, r"gives the ranks \[3, 2\] slots"),
        (drifted, [[0, 1], [2, 3]], None, "lora_A of up differs between experts"),
        (wider, [[0, 1], [2, 3]], None, "ranks 0 and 1 disagree on layer 0"),
    ):
        with pytest.raises(ValueError, match=message):
            exported(own_slots(own, ids[rank]), expert_group=group, placement=given, moe_shared_loras=True)


def test_shards_are_gathered_in_logical_order_with_replicas_once():
    run_ranks(2, gather_on_each_rank)


def test_slots_return_to_logical_order_on_a_single_rank():
    layer = files.layer()
    tensors = exported(
        own_slots(layer, [3, 1, 0, 2, 1]), placement=mb.Placement([3, 1, 0, 2, 1]), moe_shared_loras=True
    )
    assert tensors["w3.lora_B"].shape == (E, WIDTH, R)
    assert torch.equal(tensors["w3.lora_B"], layer.up.b)

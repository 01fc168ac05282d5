"""The public names, commands and plugin protocols of earlier releases may only gain additions."""

import dataclasses
import json

import pytest
import torch

import moe_backends as mb
from tests.release import surface
from tests.release.stored import find, make_model


def entries(section):
    return [
        pytest.param(name, entry, id=f"{path.parent.name}-{name}")
        for path in find("surface.json")
        for name, entry in json.loads(path.read_text())[section].items()
    ]


def check(name, value, old):
    aliases = {member for owner, member in surface.ALIASES if owner == name}
    if "parameters" in old:
        before = {key: entry for key, entry in old["parameters"].items() if key not in aliases}
        assert not surface.breaking_changes(before, surface.parameters(value))
    if "members" in old:
        assert set(old["members"]) - aliases - set(old["methods"]) <= surface.members(value)
        for method, before in old["methods"].items():
            assert not surface.breaking_changes(before, surface.parameters(getattr(value, method))), method
    if "value" in old:
        assert value == old["value"]
    for member, text in old.get("values", {}).items():
        assert value[member].value == text


@pytest.fixture(scope="module")
def returned_classes():
    return surface.returned_classes(make_model(json.loads(find("models/qwen2-moe.json")[0].read_text())["config"]))


@pytest.fixture(scope="module")
def commands():
    return surface.commands()


@pytest.mark.parametrize(("name", "old"), entries("names"))
def test_a_name_is_kept(name, old):
    check(name, surface.resolve(name), old)


@pytest.mark.parametrize(("name", "old"), entries("returned"))
def test_a_returned_object_keeps_its_members(name, old, returned_classes):
    check(name, returned_classes[name], old)


@pytest.mark.parametrize(("name", "old"), entries("commands"))
def test_a_command_keeps_its_arguments_and_flags(name, old, commands):
    assert not surface.breaking_changes(old, commands[name])


def test_a_layer_keeps_its_attributes():
    layer = mb.MoELayer(config := mb.MoEConfig(8, 8, 2, 1), "cpu", "portable")
    assert isinstance(layer, torch.nn.Module)
    assert (layer.config, layer.device, layer.backend.name) == (config, torch.device("cpu"), "portable")
    assert layer.placement == mb.Placement([0, 1])


def test_live_share_works_as_an_attribute_and_as_an_argument():
    from moe_backends.specs import ExpertsSpec

    required = 8, 8, 2, 1, torch.float32, mb.Activation("silu")
    spec = ExpertsSpec(*required, live_share=0.25)
    assert (ExpertsSpec(*required).live_share, spec.live_share) == (1, 0.25)
    assert ExpertsSpec(*required, False, False, False, False, None, 0.25) == spec
    assert dataclasses.replace(spec, live_share=0.5).live_share == 0.5
    assert dataclasses.replace(spec, top_k=2).live_share == 0.25


def test_grid_is_the_class_of_a_formats_weights_and_inputs():
    from moe_backends.quantization.formats import Grid

    found = mb.Quantization("fp8-block").format
    assert (found.weights, found.inputs) == (Grid("e4m3", 128, group_rows=128), Grid(element="e4m3", group_size=128))


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_additions_pass_the_comparison(function, is_compatible):
    old = surface.parameters(lambda a, b=1, *, c=2: None)
    assert is_compatible == (not surface.breaking_changes(old, surface.parameters(function)))

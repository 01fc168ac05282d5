"""State dicts, placements and adapters of earlier releases open and give the outputs that they gave then."""

import json

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from tests.release.stored import assert_close, case_id, describe_adapter, find, make_layer, make_model, read_case
from tests.support.ranks import run_ranks


def open_layer(path):
    case, state, call = read_case(path)
    layer = make_layer(case)
    layer.load_state_dict(state)
    assert list(layer.placement.logical_ids) == case["logical_ids"]
    return layer, case, call


@pytest.mark.parametrize("path", find("layers/*.json"), ids=case_id)
def test_a_layer_gives_its_stored_output(path):
    layer, case, call = open_layer(path)
    assert_close(layer(call["x"]), call["y"], case["tolerance"])


@pytest.mark.parametrize("path", find("without-router.json"), ids=case_id)
def test_a_router_that_was_never_loaded_is_still_missing(path):
    layer, case, call = open_layer(path)
    with pytest.raises(RuntimeError, match=r"router.* not loaded"):
        layer(call["x"])
    assert_close(layer(call["x"], router_logits=call["router_logits"]), call["y"], case["tolerance"])


def open_ranks(folders):
    for folder in folders:
        try:
            layer, case, call = open_layer(folder / f"rank{dist.get_rank()}.json")
            assert_close(layer(call["x"]), call["y"], case["tolerance"])
            _, other_state, _ = read_case(folder / f"rank{1 - dist.get_rank()}.json")
            with pytest.raises(ValueError, match=r"share|shape"):
                make_layer(case).load_state_dict(other_state)
        except BaseException as error:
            raise AssertionError(f"{case_id(folder)} failed") from error


def test_each_rank_opens_its_own_state_dict_and_refuses_the_other():
    run_ranks(2, open_ranks, find("ranks/*"))


@pytest.mark.parametrize("path", find("models/*.json"), ids=case_id)
def test_an_accelerated_model_keeps_its_names_and_its_output(path):
    case, state, call = read_case(path)
    model = make_model(case["config"])
    report = mb.accelerate(model, case["quantization"], backend="portable")
    for entry, old in zip(report.entries, case["report"], strict=True):
        assert all(getattr(entry, name) == old[name] for name in ("name", "taken", "backend", "format"))
    assert [name for name, module in model.named_modules() if isinstance(module, mb.MoELayer)] == case["layers"]

    model.load_state_dict(state)
    with torch.no_grad(), mb.record_routes(model) as routes:
        assert_close(model(call["tokens"], use_cache=False).logits, call["logits"], case["tolerance"])
    assert list(routes) == case["route_keys"]
    assert all(torch.equal(calls[0].ids, call[f"ids/{name}"]) for name, calls in routes.items())


@pytest.mark.parametrize("folder", find("placement"), ids=case_id)
def test_a_placement_opens(folder):
    expected = json.loads((folder / "expected.json").read_text())
    assert mb.Placement.load(folder / "placement.json") == mb.Placement(**expected)


@pytest.mark.parametrize("path", find("adapters/*.json"), ids=case_id)
def test_an_adapter_with_our_key_gives_its_stored_output(path):
    layer, case, call = open_layer(path)
    adapter = mb.lora.load(path.with_suffix(""))
    assert describe_adapter(adapter) == case["adapter"]
    (block,) = adapter.layers.values()
    ids = torch.full((len(call["x"]),), layer.add_adapter(block))
    assert_close(layer(call["x"], adapter_ids=ids), call["y"], case["tolerance"])

"""`moe-backends lora`: describing and converting adapters."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from moe_backends.base.layer_ranges import layer_ranges
from moe_backends.base.storage import user_path
from moe_backends.cli.output import note, print_json, print_table
from moe_backends.lora import Adapter, LayerAdapter, Layout, load
from moe_backends.lora.formats.writing import check_new_folder


def inspect(adapter: str, base: str | None, interleaved: bool | None, as_json: bool) -> None:
    report = _describe(load(adapter, base=base, interleaved=interleaved))
    if as_json:
        print_json(report)
        return
    order = {True: "interleaved", False: "not interleaved", None: "unknown"}[report["interleaved"]]
    if any(layer["order_is_guessed"] for layer in report["layers"].values()):
        order = "assumed not to be interleaved; specify it with --base, --interleaved or --no-interleaved"
    facts = [
        ("layout", report["layout"] or "none: it has no factors for routed experts"),
        ("base", str(report["base_model"] or "not named")),
        ("base's gate and up", order),
        ("other tensors", str(len(report["others"]))),
    ]
    print_table(adapter, (), facts)
    layers_by_row = defaultdict(list)
    for number, layer in report["layers"].items():
        experts = f"{layer['experts']}{' or more' * layer['is_partial']}"
        for role, each in layer["projections"].items():
            shared = " and ".join(each["shared"]) or "-"
            layers_by_row[role, shared, each["dtype"], experts, str(each["rank"]), f"{each['scale']:g}"].append(number)
    if rows := [(", ".join(layer_ranges(numbers)), *row) for row, numbers in layers_by_row.items()]:
        print_table("Routed experts", ("layers", "projection", "shared", "dtype", "experts", "rank", "scale"), rows, 4)


def convert(adapter: str, output: Path, layout: str, base: str | None, interleaved: bool | None, uniform: bool) -> None:
    wanted, output, source = Layout(layout), user_path(output), user_path(adapter)
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"cannot write {output}: the input {source} is never changed; name a folder outside it")
    check_new_folder(output)
    loaded = load(adapter, base=base, interleaved=interleaved)
    loaded.save(output, wanted, uniform=uniform)
    note(f"wrote {output}: {len(loaded.layers)} layer(s) as {wanted}, and {len(loaded.others)} other tensor(s)")


def _describe(adapter: Adapter) -> dict[str, Any]:
    return {
        "layout": adapter.layout,
        "base_model": adapter.source_config.get("base_model_name_or_path"),
        "interleaved": adapter.interleaved,
        "layers": {number: _describe_layer(layer) for number, layer in adapter.layers.items()},
        "others": list(adapter.others),
    }


def _describe_layer(layer: LayerAdapter) -> dict[str, Any]:
    projections = {
        role: {
            "rank": each.rank,
            "scale": each.scale,
            "shape": [each.b.shape[1], each.a.shape[2]],
            "dtype": str(each.a.dtype).removeprefix("torch."),
            "shared": [
                side for side, stack in (("A", each.a), ("B", each.b)) if len(stack) < layer.num_logical_experts
            ],
        }
        for role, each in layer.projections.items()
    }
    facts = {"is_partial": layer.is_partial, "order_is_guessed": layer.order_is_guessed}
    return {"name": layer.name, "experts": layer.num_logical_experts, **facts, "projections": projections}

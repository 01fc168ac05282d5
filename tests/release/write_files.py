"""Writes the files that pin a release. It is run once, at that release, with the new folder as its argument:

    python -m tests.release.write_files tests/release/v0_1_0

The files show what that release wrote, so later code must never write them again. The plugins are written by hand.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import moe_backends as mb
from moe_backends.quantization.formats import FORMATS
from moe_backends.testing.weights import random_tensors
from tests.release import internals, stored, surface
from tests.support.models import small_model
from tests.support.ranks import run_ranks


def sizes(hidden, intermediate, experts, top_k, **keywords):
    names = "hidden_size", "intermediate_size", "num_logical_experts", "top_k"
    return dict(zip(names, (hidden, intermediate, experts, top_k), strict=True)) | keywords


def quantized(name, **options):
    return {"quantization": {"name": name, **options}}


EVERY_TENSOR = {
    "num_redundant_experts": 2,
    "shared_intermediate_size": 64,
    "shared_expert_gate": True,
    "expert_bias": True,
    "router": {"scoring": "sigmoid", "scale": 2.5, "selection_bias": True, "logit_bias": True},
}
ZERO_POINTS = quantized("w4a16", group_size=32, zero_points=True, scale_dtype="float16")
STATIC = quantized("w8a8-fp8", group_size="tensor", static_activations=True)
GROUP_INDEX = quantized("w4a16", group_size=32, zero_points=True, group_index=True)

# A hidden size of 160 ends in a partial group of 128.
LAYERS = {
    "dense": sizes(32, 16, 4, 2),
    "dense-every-tensor": sizes(32, 16, 4, 2, dtype="float32", num_zero_experts=1, **EVERY_TENSOR),
    "dense-ungated": sizes(32, 16, 4, 2, dtype="float16", activation="relu2"),
    **{name: sizes(160, 32, 3, 2, quantization=name) for name in FORMATS},
    "fp8-block": sizes(160, 144, 2, 2, quantization="fp8-block"),
    "zero-points-every-tensor": sizes(64, 64, 3, 2, **ZERO_POINTS, **EVERY_TENSOR),
    "static-activations": sizes(32, 32, 3, 2, shared_intermediate_size=32, **STATIC),
    "group-index": sizes(96, 64, 3, 2, **GROUP_INDEX),
    "by-channel-dense-shared": sizes(
        32, 32, 3, 2, shared_intermediate_size=16, shared_quantization=None, **quantized("w8a16", group_size="channel")
    ),
}
PARALLEL_LAYERS = {
    "dense": sizes(16, 16, 3, 2, dtype="float32", **EVERY_TENSOR),
    "w4a16": sizes(32, 64, 3, 2, **ZERO_POINTS, **EVERY_TENSOR),
    # This format has one activation scale per token, so tensor ranks hold whole experts rather than shards.
    "w8a8-int8": sizes(32, 32, 4, 2, quantization="w8a8-int8"),
}
# Only the routed experts of phimoe are replaced, which gives its layers other names.
MODELS = {
    "qwen2-moe": ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 8}, None),
    "qwen2-moe-w4a16": ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 32}, "w4a16"),
    "phimoe": ("phimoe", {"num_local_experts": 4, "intermediate_size": 8}, None),
}

H200 = {"kind": "hopper", "name": "NVIDIA H200", "capability": [9, 0]}
H100 = {"kind": "cuda", "name": "NVIDIA H100 80GB HBM3", "capability": [9, 0]}
A100 = {"kind": "cuda", "name": "NVIDIA A100-SXM4-80GB", "capability": [8, 0]}
GFX90A, GFX942, GFX950 = ({"kind": "rocm", "name": name} for name in ("gfx90a", "gfx942", "gfx950"))
TABLES = [
    (H200, sizes(2048, 1024, 64, 8), False),
    (H200, sizes(7168, 2048, 256, 8, quantization="fp8-block"), False),
    (H200, sizes(2048, 768, 128, 8, quantization="w4a16"), False),
    (H200, sizes(2048, 768, 128, 8, **ZERO_POINTS), False),
    (H100, sizes(7168, 2048, 256, 8, quantization="fp8-block"), False),
    (H100, sizes(2880, 2880, 32, 4), True),
    (H100, sizes(2048, 1024, 64, 8, **STATIC), False),
    (A100, sizes(2048, 1024, 64, 8, activation="relu2", dtype="float16"), False),
    (A100, sizes(2048, 1024, 64, 8, **GROUP_INDEX), False),
    (GFX90A, sizes(2048, 1024, 64, 8), False),
    (GFX942, sizes(7168, 2048, 256, 8, quantization="fp8-block"), False),
    (GFX950, sizes(2880, 2880, 32, 4, quantization="w4a4-mxfp4"), False),
]

PLUGIN_NAMES = {
    "backend": """Addend Backend BackendError Batch CanonicalExperts Capabilities DiagnosingBackend Experts
        FusableExperts OverlappingStep RouteAndRun Router Routing RoutingBackend Weights""",
    "specs": "ADAPTER_RANK_STEP MAX_ADAPTER_RANK ExpertsSpec RouterSpec experts_specs router_spec",
    "routes": "OVERFLOW SKIP STRAY LocalRoutes LogicalRoutes PhysicalRoutes",
    "parallel.protocol": "DispatchSpec Dispatcher Exchange",
    "config": "Activation RouterConfig",
    "quantization.formats": "Format Grid Quantization",
    "quantization.packing": "Layout Matrix",
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_case(path, case, state, **call):
    write_json(path, case)
    tensors = {f"state/{key}": tensor for key, tensor in state.items()}
    tensors |= {f"call/{key}": tensor for key, tensor in call.items()}
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path.with_suffix(".safetensors"))


def loaded_layer(case, without=()):
    """Returns a layer with random weights, an input for it, and the case with its placement and tolerance."""
    torch.manual_seed(0)
    layer = stored.make_layer(case)
    config, weights = layer.config, random_tensors(layer.config, layer.device)
    layer.load_weights(**{name: tensor for name, tensor in weights.items() if name not in without})
    for key, index in layer.state_dict().items():
        if key.endswith("_group_index"):  # The quantizer writes groups in order, which would hide an ignored index.
            index.copy_(index.gather(-1, torch.rand(index.shape).argsort(-1)))
    if config.num_redundant_experts:
        ids = [2, 1, 2, *range(3, config.num_logical_experts), 0, 1]
        layer.rebalance(mb.Placement(ids, layer.placement.num_ranks))
    # Two releases may each be as far from the reference as the tolerance allows.
    case = case | {"logical_ids": layer.placement.logical_ids, "tolerance": 2 * mb.reference.tolerance(config)}
    return layer, torch.randn(12, config.hidden_size).to(config.dtype), case


def write_layer(path, case):
    layer, x, case = loaded_layer(case)
    write_case(path, case, layer.state_dict(), x=x, y=layer(x))


def write_rank(folder):
    for name, config in PARALLEL_LAYERS.items():
        for short, group in (("ep", "expert_group"), ("tp", "tensor_group")):
            write_layer(folder / f"{short}-{name}" / f"rank{dist.get_rank()}.json", {"config": config, "group": group})


def write_layer_without_router(path):
    layer, x, case = loaded_layer({"config": LAYERS["dense"]}, without=["router"])
    logits = torch.randn(len(x), layer.config.num_logical_experts)
    write_case(path, case, layer.state_dict(), x=x, router_logits=logits, y=layer(x, router_logits=logits))


def write_placement(folder):
    placement = mb.balance(torch.tensor([5, 90, 10, 40]), mb.Placement([0, 1, 2, 3, 0, 1], 2))
    write_json(folder / "expected.json", {"logical_ids": placement.logical_ids, "num_ranks": placement.num_ranks})
    placement.save(folder / "placement.json")


def write_adapter(folder, layout):
    """Only our key records that this adapter's base is interleaved, and the scales that it had before saving."""
    layer, x, case = loaded_layer({"config": sizes(32, 16, 4, 2, dtype="float32")})

    def factors(rows, columns, rank, scale):
        return mb.lora.Factors(torch.randn(4, rank, columns) / columns**0.5, torch.randn(4, rows, rank), scale)

    block = mb.lora.LayerAdapter(4, factors(16, 32, 2, 0.5), factors(16, 32, 2, 0.5), factors(32, 16, 3, 2.0))
    folder.parent.mkdir(exist_ok=True)
    mb.lora.Adapter({1: block}, interleaved=True).save(folder, layout, uniform=True)
    assert json.loads((folder / "adapter_config.json").read_text())["moe_backends"]["originals"]
    state, case = layer.state_dict(), case | {"adapter": stored.describe_adapter(mb.lora.load(folder))}
    y = layer(x, adapter_ids=torch.full((len(x),), layer.add_adapter(block)))
    write_case(folder.with_suffix(".json"), case, state, x=x, y=y)


def write_model(path, family, options, quantization):
    torch.manual_seed(0)
    model, tokens = small_model(family, **options), torch.randint(3, 64, (2, 7))
    config = json.loads(model.config.to_json_string())
    report = mb.accelerate(model, quantization, backend="portable")
    with mb.record_routes(model) as routes:
        logits = model(tokens, use_cache=False).logits
    case = {
        "config": config,
        "quantization": quantization,
        "report": [dataclasses.asdict(entry) for entry in report.entries],
        "layers": [name for name, module in model.named_modules() if isinstance(module, mb.MoELayer)],
        "route_keys": list(routes),
        "tolerance": 1e-4,
    }
    ids = {f"ids/{name}": calls[0].ids for name, calls in routes.items()}
    write_case(path, case, model.state_dict(), tokens=tokens, logits=logits, **ids)


def stored_words(record, prefix=""):
    """Returns the kinds and the field names in a table's entry."""
    words = {f"{prefix}{record['kind']}.{name}" for name in record}
    return words.union(*(stored_words(value, name) for name, value in record.items() if isinstance(value, dict)))


def write_table(folder, gpu, keywords, interleaved):
    """Writes enough tiles to name every field that the menu sets, each at a size where the rules give another."""
    tuning, platform, config = internals.tuning_module(), internals.make_platform(**gpu), stored.make_config(keywords)

    def problem(tokens):
        return internals.make_problem(platform, config, interleaved, tokens)

    entries, covered = {}, set()
    for tiles in tuning.menu(problem(1), platform):
        record = tuning.record(tiles)
        if not stored_words(record) <= covered:
            counts = [8, 7, 6, 5] if record["kind"] == "FewTokenTiles" else [2**power for power in range(4, 20)]
            entries[next(n for n in counts if n not in entries and platform.tiles(problem(n)) != tiles)] = record
            covered |= stored_words(record)
    entries[max(entries) * 5 // 4] = None  # The entry before would serve this size if the null were dropped.
    path = tuning.table_path(problem(1).spec, platform)
    tuning.write_table(path, {tokens * config.top_k: record for tokens, record in entries.items()})
    case = {"platform": gpu, "config": keywords, "interleaved": interleaved}
    return case | {"table": path.relative_to(folder).as_posix()}


def describe_class(cls, names):
    methods = {name for name in names if inspect.isroutine(getattr(cls, name, None))}
    return {"members": sorted(names), "methods": {n: surface.parameters(getattr(cls, n)) for n in sorted(methods)}}


def own_members(cls):
    inherited = set().union(*(surface.members(base) for base in cls.__bases__))
    has_call = inspect.isfunction(vars(cls).get("__call__"))
    return (surface.members(cls) - inherited) | ({"__call__"} if has_call else set())


def describe_name(path, is_for_plugins):
    """Plugins may use every member of a class. Of other classes, only fields and documented members are public."""
    value = surface.resolve(path)
    if isinstance(value, int):
        return {"value": value}
    if inspect.isroutine(value):
        return {"parameters": surface.parameters(value)}
    if not inspect.isclass(value) or issubclass(value, Exception):
        return {}
    if issubclass(value, enum.Enum):
        return {"values": {member.name: member.value for member in value}}
    entry = describe_class(value, own_members(value) if is_for_plugins else surface.fields(value))
    return entry if getattr(value, "_is_protocol", False) else entry | {"parameters": surface.parameters(value)}


def write_surface(path):
    documented = re.findall(r"`mb\.([\w.]+)", (stored.ROOT.parents[1] / "docs/api.md").read_text())
    documented += ["ExpertCounts.num_physical_experts", "ExpertCounts.num_router_columns"]
    for_plugins = [f"{module}.{name}" for module, names in PLUGIN_NAMES.items() for name in names.split()]
    names = {f"moe_backends.{name}": name in for_plugins for name in (*documented, *for_plugins)}
    returned = surface.returned_classes(small_model("qwen2_moe"))
    content = {
        "names": {name: describe_name(name, is_for_plugins) for name, is_for_plugins in names.items()},
        "returned": {name: describe_class(cls, own_members(cls)) for name, cls in returned.items()},
        "commands": surface.commands(),
    }
    write_json(path, content)


@torch.no_grad()
def main(folder):
    if (folder / "surface.json").exists():
        sys.exit(f"{folder} already holds a release, whose files must not be written again")
    for name, config in LAYERS.items():
        write_layer(folder / "layers" / f"{name}.json", {"config": config})
    write_layer_without_router(folder / "without-router.json")
    run_ranks(2, write_rank, folder / "ranks")
    for name, arguments in MODELS.items():
        write_model(folder / "models" / f"{name}.json", *arguments)
    write_placement(folder / "placement")
    for layout in ("fused", "per-expert"):
        write_adapter(folder / "adapters" / layout, layout)
    os.environ["MOE_BACKENDS_CACHE"] = str(folder)
    write_json(folder / "tuning.json", [write_table(folder, *table) for table in TABLES])
    write_surface(folder / "surface.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
